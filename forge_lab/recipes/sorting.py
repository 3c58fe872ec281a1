"""Notebook 07's experiment: one shape, trained to sort under each objective, and decoded in every way."""

from functools import partial
from typing import Any, Literal

import torch

from forge_lab import hardware
from forge_lab.data.diffusion import diffusion_data, mask_id_of
from forge_lab.data.examples import TrainingData
from forge_lab.data.sorting import sorting_data, sorting_problem
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding.comparison import Score, compare, strategies
from forge_lab.models import ModelConfig, Transformer
from forge_lab.recipes.generate import complete
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import DenoiseSettings, GenerateSettings, SortingSettings
from forge_lab.training.plan import fill_settings

Objective = Literal["diffusion", "autoregressive"]
LLADA = "GSAI-ML/LLaDA-8B-Instruct"
LLADA_NEEDS_GB = 19  # 16 for its weights in bf16, and room to compute

_TRAINING = {
    **{"max_steps": 4000, "batch_size": 16, "grad_accum": 1, "max_lr": 1e-3, "min_lr": 1e-5},
    **{"warmup_steps": 50, "log_every": 25, "val_every": 250, "save_every": 1000, "num_workers": 0},
    **{"dtype": "fp32", "compile": False},  # neither pays at this size
}
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": _TRAINING | {"digits": 8, "max_steps": 150, "warmup_steps": 10, "val_every": 50, "val_steps": 4},
    "cpu": _TRAINING,
    "gpu": _TRAINING,
}


def resolve(settings: SortingSettings, workspace: Workspace, objective: Objective) -> SortingSettings:
    """The settings of one of the two runs, filled from the run being resumed and then from the preset."""
    name = f"{settings.run_name or 'sorting'}_{objective}"
    run_dir = settings.run_dir / objective if settings.run_dir else workspace.run_dir(name)
    return fill_settings(settings.replace(run_dir=run_dir, run_name=name), PRESETS[workspace.preset])


def resolve_decoding(settings: DenoiseSettings, workspace: Workspace) -> DenoiseSettings:
    """Fill what the user did not set. The `gpu` preset takes LLaDA-8B-Instruct, unless the card is too small."""
    defaults: dict[str, Any] = {"cache": "dual"}
    if not settings.given().keys() & {"steps", "factor", "remasking"}:
        defaults["threshold"] = 0.9
    if workspace.preset == "smoke":
        defaults["problems"] = 10
    if workspace.preset == "gpu":
        device = hardware.pick_device(settings.device)
        if device.type == "cpu" or torch.cuda.mem_get_info(device)[1] >= LLADA_NEEDS_GB * 1e9:
            defaults["pretrained"] = LLADA
    settings = settings.with_defaults(defaults)
    return settings.with_defaults({"chat": settings.pretrained == LLADA})


def load_data(settings: SortingSettings, objective: Objective) -> TrainingData:
    data = sorting_data(settings.digits, settings.seed, head_starts=objective == "diffusion")
    return diffusion_data(data, mask_id_of(data), settings.seed) if objective == "diffusion" else data


def build_model(settings: SortingSettings, data: TrainingData, objective: Objective) -> Transformer:
    config = ModelConfig(
        vocab_size=data.vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=2 * settings.digits + 1,
        rope_theta=100.0,  # the usual 10,000 leaves most features too slow to tell so few positions apart
        mask_token_id=mask_id_of(data) if objective == "diffusion" else None,
    )
    return Transformer(config, seed=settings.seed)


def score(
    diffusion: Transformer, autoregressive: Transformer, tokenizer: Tokenizer, digits: int, problems: int
) -> list[Score]:
    """Every strategy, and last autoregressive decoding, on problems that neither model has seen."""
    solvers = {
        name: partial(complete, diffusion, tokenizer, settings=settings)
        for name, settings in strategies(digits, block_length=digits // 2).items()
    }
    solvers["autoregressive"] = partial(
        complete, autoregressive, tokenizer, settings=GenerateSettings(gen_length=digits)
    )
    return compare(solvers, [sorting_problem(index, digits, "test") for index in range(problems)])
