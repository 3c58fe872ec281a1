"""Notebook 07's experiment: one shape, trained to sort under each objective, and decoded in every way."""

import re
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from forge_lab import hardware
from forge_lab.data.diffusion import diffusion_data, mask_id_of
from forge_lab.data.examples import TrainingData
from forge_lab.data.sorting import sorting_data, sorting_problem
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding import Denoising, denoise
from forge_lab.decoding.comparison import Score, compare, strategies
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig, Transformer
from forge_lab.recipes.generate import complete
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import DenoiseSettings, GenerateSettings, SortingSettings
from forge_lab.training.plan import fill_settings

Objective = Literal["diffusion", "autoregressive"]
LLADA = "GSAI-ML/LLaDA-8B-Instruct"
LLADA_NEEDS_GB = 19  # 16 for its weights in bf16, and room to compute

_TRAINING = {
    "max_steps": 4000,
    "batch_size": 16,
    "grad_accum": 1,
    "max_lr": 1e-3,
    "min_lr": 1e-5,
    "warmup_steps": 50,
    "log_every": 25,
    "val_every": 250,
    "val_examples": 320,
    "save_every": 1000,
    "num_workers": 0,
    "dtype": "fp32",  # at this size, neither bf16 nor compiling is faster
    "compile": False,
}
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": _TRAINING
    | {"digits": 8, "max_steps": 150, "warmup_steps": 10, "val_every": 50, "val_examples": 64},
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
    if workspace.preset == "gpu" and not is_problem(settings.prompt):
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


class Solution(NamedTuple):
    """How the model sorted a prompt: its decoding, the ids that it read, and a sentence on the answer."""

    decoding: Denoising
    ids: list[int]
    verdict: str


def is_problem(prompt: str) -> bool:
    """Whether a prompt is digits to sort, with or without a final `=`."""
    return re.fullmatch(r"\s*[0-9][0-9\s]*=?\s*", prompt) is not None


def solve(model: Transformer, tokenizer: Tokenizer, prompt: str, settings: GenerateSettings) -> Solution:
    """Sort the digits of `prompt`. `settings.gen_length` is the number of digits that the model was trained on.

    The model knows only that length. Fewer digits are padded with further ones, which are taken out of its answer.
    """
    digits, length = re.sub(r"\D", "", prompt), settings.gen_length
    if not is_problem(prompt) or len(digits) > length:
        raise ForgeError(
            f"This model sorts up to {length} digits, such as 31415926=. For more, raise digits."
        )
    padding = "".join(str(7 * index % 10) for index in range(length - len(digits)))
    ids = tokenizer.encode(f"{digits}{padding}=")
    [decoding] = denoise(model, [ids], settings)
    answer = tokenizer.decode(decoding.tokens)
    for digit in padding:
        answer = answer.replace(digit, "", 1)
    right = "".join(sorted(digits))
    verdict = f"{digits} sorts to {answer}, says the model. "
    verdict += "That is right." if answer == right else f"The right answer is {right}."
    if padding:
        verdict += f" It knows only problems of {length} digits, so {padding} was added and taken out again."
    return Solution(decoding, ids, verdict)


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
