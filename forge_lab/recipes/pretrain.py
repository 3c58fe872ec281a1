"""Pretraining a small language model: settings to data, model and objective."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from forge_lab import hardware
from forge_lab.data.diffusion import MaskedExamples, diffusion_data, mask_id_of
from forge_lab.data.examples import SyntheticExamples, TrainingData
from forge_lab.data.padded_rows import padded_row_data
from forge_lab.data.sentinels import Sentinels
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer, tokenizer_in, vocabularies_differ
from forge_lab.data.windows import next_token_data
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig, Transformer, named_config
from forge_lab.models.diffusion import to_diffusion
from forge_lab.recipes.generate import model_folder
from forge_lab.recipes.preset_data import preset_shards
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import PretrainSettings
from forge_lab.training import CrossEntropy, FitResult, fit
from forge_lab.training.plan import fill_settings, resumed_checkpoint, run_of

logger = logging.getLogger(__name__)
RUN_NAME = "sllm"
PRESET_FIM_RATE = 0.5
INIT_CONTEXT = 1024  # the default with init, whose own context may be far too long to train on
VERIFY_UP_TO = 1_000_000_000  # tokens; more would delay every start, and `forge-lab inspect` checks any size

PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {
        **{"config": "tiny", "context": 64, "max_steps": 30, "batch_size": 8, "grad_accum": 1},
        **{"max_lr": 2e-3, "min_lr": 1e-4, "warmup_steps": 5},
        **{"log_every": 2, "val_every": 10, "val_steps": 4},
    },
    "cpu": {
        **{"config": "tiny", "max_steps": 600, "batch_size": 4, "grad_accum": 1, "schedule": "wsd"},
        **{"max_lr": 1.5e-3, "min_lr": 1e-4, "warmup_steps": 40, "val_every": 100, "save_every": 200},
    },
    "gpu": {
        **{"config": "100M", "max_steps": 10_000, "batch_size": 8, "grad_accum": 8},
        **{"max_lr": 1e-3, "min_lr": 1e-4, "warmup_steps": 300},
    },
}
MUON_PRESETS: dict[str, dict[str, Any]] = {"cpu": {"max_lr": 3e-3}}  # where its best rate is known to differ


def pretrain(settings: PretrainSettings) -> FitResult:
    """The whole job, as notebook 04 does it step by step."""
    settings = resolve(settings)
    data = load_data(settings)
    return fit(CrossEntropy(build_model(settings, data)), data, settings)


def resolve(settings: PretrainSettings, workspace: Workspace | None = None) -> PretrainSettings:
    """Fill what the user did not set: from the run being resumed, then from a notebook's preset.

    With a workspace, the run and its shards lie there by default, and missing shards are made.
    """
    defaults: dict[str, Any] = {}
    if workspace:
        if settings.run_dir is None:
            settings = settings.replace(run_dir=workspace.run_dir(settings.run_name or RUN_NAME))
        defaults = _preset(settings, workspace.preset)
    settings = fill_settings(settings, defaults)
    if workspace and settings.data_dir is None and not settings.synthetic:
        settings = settings.replace(data_dir=preset_shards(workspace).path)
    if workspace and "fim_rate" not in settings.given() and _allows_fim(settings):
        settings = settings.replace(fim_rate=PRESET_FIM_RATE)
    if settings.init:
        return _resolve_init(settings)
    name = settings.config or ("100M" if hardware.pick_device(settings.device).type == "cuda" else "tiny")
    return settings.replace(
        config=name, context=settings.context or named_config(name).max_position_embeddings
    )


def load_data(settings: PretrainSettings) -> TrainingData:
    """The examples of the chosen objective."""
    settings = resolve(settings)
    data = _next_token_data(settings)
    if settings.init:
        data = _with_vocabulary_of(_source(settings), data)
    if settings.objective == "autoregressive":
        return data
    return diffusion_data(data, _mask_id(settings, data), settings.seed)


def _next_token_data(settings: PretrainSettings) -> TrainingData:
    config, context = _config(settings), int(settings.context or 0)
    if settings.synthetic:
        if settings.data_dir:
            raise ForgeError("Give data_dir or synthetic, not both.")
        if settings.fim_rate:
            raise ForgeError("Synthetic ids have no text to cut. Set fim_rate to 0.")
        size = config.vocab_size - (config.mask_token_id == config.vocab_size - 1)  # without an added mask
        train, val = (
            SyntheticExamples(size, context, [0, settings.seed]),
            SyntheticExamples(size, context, [1, 0]),
        )
        return TrainingData(train, val, size, tokenizer=None, fingerprint="synthetic")
    shards = _open_shards(settings)
    shards.verify(up_to=VERIFY_UP_TO)
    if settings.objective == "diffusion" and shards.labelled and not settings.fim_rate:
        return padded_row_data(shards, context, settings.seed)
    data = next_token_data(shards, context, settings.seed, fim=settings)
    if not shards.count_documents("val"):
        logger.warning("%s has no validation documents, so its last tokens are held out.", shards.path)
    return data


def build_model(settings: PretrainSettings, data: TrainingData) -> Transformer:
    """A new model with the data's vocabulary, or `init`. Of a run being resumed, the shape: `fit` loads its weights."""
    settings = resolve(settings)
    if checkpoint := resumed_checkpoint(settings):
        return Transformer(ModelConfig.from_pretrained(checkpoint), seed=settings.seed)
    mask_id = data.train.mask_id if isinstance(data.train, MaskedExamples) else None
    if settings.init:
        model = Transformer.from_pretrained(_source(settings))
        return (
            model
            if mask_id == model.config.mask_token_id or mask_id is None
            else to_diffusion(model, mask_id)
        )
    eos_id = data.tokenizer.eos_id if data.tokenizer else None
    config = replace(
        _config(settings), vocab_size=data.vocab_size, eos_token_id=eos_id, mask_token_id=mask_id
    )
    return Transformer(config, seed=settings.seed)


def _preset(settings: PretrainSettings, name: str) -> dict[str, Any]:
    """A run keeps the optimizer that it began with, and weights from `init` are used to AdamW."""
    if "optimizer" in settings.given():
        optimizer: str = settings.optimizer
    elif record := run_of(settings).record():
        optimizer = record["settings"].get("optimizer", "adamw")
    else:
        optimizer = "adamw" if settings.init else "muon"
    preset = (
        PRESETS[name] | {"optimizer": optimizer} | (MUON_PRESETS.get(name, {}) if optimizer == "muon" else {})
    )
    return preset | ({"config": None} if settings.init else {})


def _config(settings: PretrainSettings) -> ModelConfig:
    if settings.init:
        return ModelConfig.from_pretrained(_source(settings))
    return named_config(str(settings.config), max_position_embeddings=settings.context)


def _source(settings: PretrainSettings) -> Path:
    """`init`, until the run has a checkpoint of its own. From then on, `init` may be deleted."""
    return resumed_checkpoint(settings) or model_folder(str(settings.init))


def _resolve_init(settings: PretrainSettings) -> PretrainSettings:
    if settings.config:
        raise ForgeError("init brings its own shape. Leave out config, or init.")
    if (path := Path(str(settings.init)).expanduser()).exists():
        settings = settings.replace(init=path.resolve())
    config = _config(settings)
    if config.bidirectional and settings.objective != "diffusion":
        raise ForgeError(f"{_source(settings)} is a diffusion model. Set objective to diffusion.")
    longest = config.max_position_embeddings
    if (settings.context or 0) > longest:
        raise ForgeError(f"{settings.init} has a context of {longest:,}. Set context to that, or less.")
    return settings.replace(context=settings.context or min(longest, INIT_CONTEXT))


def _with_vocabulary_of(model: Path, data: TrainingData) -> TrainingData:
    """Shards that bring no tokenizer are taken to have the model's."""
    size = ModelConfig.from_pretrained(model).vocab_size
    its = tokenizer_in(model)
    if vocabularies_differ(its, data.tokenizer) or data.vocab_size > size:
        raise ForgeError(f"The shards have another vocabulary than {model}. Convert them with its tokenizer.")
    return replace(data, vocab_size=size, tokenizer=data.tokenizer or its)


def _mask_id(settings: PretrainSettings, data: TrainingData) -> int:
    known = _config(settings).mask_token_id
    return mask_id_of(data) if known is None else known


def _open_shards(settings: PretrainSettings) -> Shards:
    if settings.data_dir is None:
        raise ForgeError(
            "There is no data_dir. Give a folder of shards from `forge-lab convert`, or set synthetic."
        )
    return Shards(
        settings.data_dir, Tokenizer.from_pretrained(settings.tokenizer) if settings.tokenizer else None
    )


def _allows_fim(settings: PretrainSettings) -> bool:
    """Whether the data is plain text whose tokenizer has the sentinels. A diffusion model needs no FIM."""
    if settings.objective == "diffusion":
        return False
    if settings.synthetic or (shards := _open_shards(settings)).labelled or shards.tokenizer is None:
        return False
    try:
        Sentinels.find(shards.tokenizer, settings.fim_extra_tokens)
    except ForgeError:
        return False
    return True
