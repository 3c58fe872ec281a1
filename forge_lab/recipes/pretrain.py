"""Pretraining: builds the data, model and objective from settings."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from forge_lab import hardware
from forge_lab.data.examples import SyntheticExamples, TrainingData
from forge_lab.data.fim.sentinels import Sentinels, with_sentinels
from forge_lab.data.loaders.diffusion import MaskedExamples, diffusion_data, mask_id_of
from forge_lab.data.loaders.mix import mixed_data
from forge_lab.data.loaders.padded_rows import padded_row_data
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer, tokenizer_in, vocabularies_differ
from forge_lab.data.windows import next_token_data
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.diffusion import to_diffusion
from forge_lab.models.ternary import unpack
from forge_lab.recipes import modern
from forge_lab.recipes.loading import absolute_source, model_folder
from forge_lab.recipes.preset_data import preset_shards
from forge_lab.recipes.resumed_data import as_the_run_began
from forge_lab.recipes.shape import check_config_file, model_config, resolve_shape
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import PretrainSettings
from forge_lab.training import CrossEntropy, FitResult, fit, memory
from forge_lab.training.parallel import build_device
from forge_lab.training.resume import fill_settings, resumed_checkpoint

logger = logging.getLogger(__name__)
RUN_NAME = "sllm"
PRESET_FIM_RATE = 0.5
# Limits on the default context: a published model's own may be far too long to train on.
INIT_CONTEXT = 1024
NEW_CONTEXT = 2048
VERIFY_UP_TO = 1_000_000_000  # tokens; more would delay every start, and `forge-lab inspect` checks any size

PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {
        "config": "tiny",
        "context": 64,
        "max_steps": 30,
        "batch_size": 8,
        "grad_accum": 1,
        "compile": False,
        "log_every": 2,
        "val_every": 10,
        "val_examples": 32,
    },
    "cpu": {
        "config": "tiny",
        "max_steps": 600,
        "batch_size": 4,
        "grad_accum": 1,
        "val_every": 100,
        "save_every": 200,
    },
    "gpu": {"config": "100M", "max_steps": 10_000, "batch_size": 8, "grad_accum": 8, "val_examples": 160},
}


def pretrain(settings: PretrainSettings) -> FitResult:
    """Pretrain a model as `settings` say, or resume doing so. Notebook 04 takes the same steps one at a time."""
    settings = resolve(settings)
    data = load_data(settings)
    return fit(CrossEntropy(build_model(settings, data)), data, settings)


def resolve(settings: PretrainSettings, workspace: Workspace | None = None) -> PretrainSettings:
    """Return `settings` with every default filled in.

    Args:
        settings: What the user set. The rest comes from the run being resumed, then the preset, then the recipe.
        workspace: A notebook's work folder. It supplies the preset and the default `run_dir` and shards, which
            are made if they are missing.
    """
    preset: dict[str, Any] = {}
    if workspace:
        if settings.run_dir is None:
            settings = settings.replace(run_dir=workspace.run_dir(settings.run_name or RUN_NAME))
        preset = _preset(settings, workspace.preset)
    # Pretrained weights mostly come from AdamW, and the modern initial weights are tuned for Muon.
    if settings.init or settings.given().get("optimizer") == "adamw":
        preset["recipe"] = "classic"
    given, settings = settings, fill_settings(settings, preset)
    if settings.tokenizer:
        settings = settings.replace(tokenizer=absolute_source(settings.tokenizer))
    settings = _resolve_init(settings) if settings.init else resolve_shape(settings, settings.device)
    config = _config(settings)
    if settings.init and config.bidirectional and settings.objective != "diffusion":
        raise ForgeError(f"{_source(settings)} is a diffusion model. Set objective to diffusion.")
    if (settings.block_size or settings.shifted_logits) and settings.objective != "diffusion":
        raise ForgeError(
            "block_size and shifted_logits are for diffusion models. Set objective to diffusion."
        )
    usual_context = min(config.max_position_embeddings, INIT_CONTEXT if settings.init else NEW_CONTEXT)
    settings = settings.replace(context=settings.context or usual_context)
    if (settings.block_size or 0) > (settings.context or 0):
        raise ForgeError(
            f"block_size ({settings.block_size:,}) exceeds the context ({settings.context:,}). Lower it, or set "
            "it to 0 to attend everywhere."
        )
    own = modern.default_settings(settings, config)
    settings = settings.replace(**fill_settings(given, own | preset).model_dump(include=set(own)))
    if settings.init and "embedding_lr" not in settings.given() and not resumed_checkpoint(settings):
        settings = settings.replace(embedding_lr=modern.embedding_lr_for(_source(settings), settings.max_lr))
    if not workspace:
        return settings
    if not (settings.data_dir or settings.mix or settings.synthetic):
        settings = settings.replace(data_dir=preset_shards(workspace).path)
    if "fim_rate" not in settings.given() and _allows_fim(settings):
        settings = settings.replace(fim_rate=PRESET_FIM_RATE)
    if given.given().keys() & {"batch_size", "grad_accum"} or resumed_checkpoint(settings):
        return settings
    return _with_gpu_batch_size(settings)


def load_data(settings: PretrainSettings) -> TrainingData:
    """Return the training and validation examples of `settings.objective`, from `data_dir`, `mix` or `synthetic`."""
    settings = resolve(settings)
    if len(sources := [name for name in ("data_dir", "mix", "synthetic") if getattr(settings, name)]) > 1:
        raise ForgeError(f"Give {sources[0]} or {sources[1]}, not both.")
    return as_the_run_began(settings, lambda legacy: _load_data(settings, legacy))


def _load_data(settings: PretrainSettings, legacy: bool) -> TrainingData:
    data = _synthetic_data(settings) if settings.synthetic else _shard_data(settings, legacy)
    if settings.objective == "autoregressive":
        return data
    known = _config(settings).mask_token_id
    mask_id = mask_id_of(data) if known is None else known
    return diffusion_data(data, mask_id, settings.seed, **_diffusion_fields(settings))


def build_model(settings: PretrainSettings, data: TrainingData) -> Transformer:
    """Return a new model with the data's vocabulary, or the model that `init` names.

    For a run being resumed it has only the right shape: `fit` loads the weights.

    Args:
        settings: The run's settings. They are resolved here if they are not yet.
        data: The result of `load_data`.
    """
    settings = resolve(settings)
    mask_id = data.train.mask_id if isinstance(data.train, MaskedExamples) else None
    if checkpoint := resumed_checkpoint(settings):
        check_config_file(settings, trained := ModelConfig.from_pretrained(checkpoint))
        with build_device(settings):
            return Transformer(trained, seed=settings.seed)
    if settings.init:
        return _continued_model(settings, data, mask_id)
    config = _config(settings)
    config = replace(
        config,
        vocab_size=data.vocab_size,
        max_position_embeddings=int(settings.context or 0),
        rope_theta=settings.rope_theta or config.rope_theta,
        eos_token_id=data.tokenizer.eos_id if data.tokenizer else None,
        mask_token_id=mask_id,
        **_diffusion_fields(settings),
    )
    with build_device(settings):
        model = Transformer(config, seed=settings.seed)
    return modern.initialise(model) if settings.recipe == "modern" else model


def _preset(settings: PretrainSettings, name: str) -> dict[str, Any]:
    """Return a preset's sizes, without a shape if the user has chosen one."""
    shaped = settings.init or settings.depth
    return {key: value for key, value in PRESETS[name].items() if not (shaped and key == "config")}


def _with_gpu_batch_size(settings: PretrainSettings) -> PretrainSettings:
    """Split the same step into the largest micro-batches that suit the GPU. A CPU keeps its batch size."""
    device = hardware.pick_device(settings.device)
    config = _config(settings)
    if settings.objective == "diffusion":  # blocks double the activations
        config = replace(config, mask_token_id=0, sliding_window=None, **_diffusion_fields(settings))
    with torch.device("meta"):
        outline = CrossEntropy(Transformer(config))
    size = memory.largest_batch_size(outline, settings, int(settings.context or 0), device)
    return settings.replace(batch_size=size, grad_accum=settings.examples_per_step // size)


def _resolve_init(settings: PretrainSettings) -> PretrainSettings:
    if names := settings.shape_given():
        raise ForgeError(f"init brings its own shape. Leave out {', '.join(names)}, or init.")
    return settings.replace(init=absolute_source(str(settings.init)))


def _source(settings: PretrainSettings) -> Path:
    """Return the run's own checkpoint or, until it has one, the folder of `init`."""
    return resumed_checkpoint(settings) or model_folder(str(settings.init))


def _config(settings: PretrainSettings) -> ModelConfig:
    """Return the model's shape. Once a run has a checkpoint, its `init` or its config.json may be deleted."""
    if settings.init or (str(settings.config).lower().endswith(".json") and resumed_checkpoint(settings)):
        return ModelConfig.from_pretrained(_source(settings))
    return model_config(settings)


def _diffusion_fields(settings: PretrainSettings) -> dict[str, Any]:
    """Return the model's `block_size` and `shifted_logits`: those that are set, or else those of `init`."""
    config = _config(settings)
    return {
        "block_size": config.block_size if settings.block_size is None else settings.block_size or None,
        "shifted_logits": config.shifted_logits
        if settings.shifted_logits is None
        else settings.shifted_logits,
    }


def _continued_model(settings: PretrainSettings, data: TrainingData, mask_id: int | None) -> Transformer:
    """Load `init`, and give it what this run adds: FIM sentinels, a longer context or a mask token."""
    folder, config = _source(settings), _config(settings)
    new_ids = []
    if settings.fim_rate and data.tokenizer:
        known = min(config.vocab_size, (tokenizer_in(folder) or config).vocab_size)
        sentinels = Sentinels.find(data.tokenizer, settings.fim_extra_tokens)
        new_ids = sorted({token for token in sentinels if token >= known})
    converted = mask_id not in (None, config.mask_token_id)
    # These edits need real weights, so the model cannot be built on the meta device.
    edited = new_ids or converted or config.ternary == "packed"
    model = unpack(Transformer.from_pretrained(folder, device="cpu" if edited else build_device(settings)))
    if new_ids:
        logger.info("%s lacks the FIM sentinels, so they are added as the ids %s.", settings.init, new_ids)
        model.add_tokens(new_ids)
    if (settings.context or 0) > config.max_position_embeddings:
        logger.warning(
            "The context grows from %d to %d tokens. The loss will be high at the new positions until the model "
            "has learnt them, and a larger rope_theta can help.",
            *(config.max_position_embeddings, settings.context),
        )
        model.update_config(max_position_embeddings=settings.context)
    if settings.rope_theta:
        model.update_config(rope_theta=settings.rope_theta)
    if converted and mask_id is not None:
        return to_diffusion(model, mask_id, **_diffusion_fields(settings))
    model.update_config(**_diffusion_fields(settings))
    return model


def _synthetic_data(settings: PretrainSettings) -> TrainingData:
    if settings.fim_rate:
        raise ForgeError("Synthetic ids have no text to cut. Set fim_rate to 0.")
    config, context = _config(settings), int(settings.context or 0)
    size = config.vocab_size - (config.mask_token_id == config.vocab_size - 1)  # without an added mask
    return TrainingData(
        train=SyntheticExamples(size, context, [0, settings.seed]),
        val=SyntheticExamples(size, context, [1, 0]),
        vocab_size=config.vocab_size if settings.init else size,
        tokenizer=tokenizer_in(_source(settings)) if settings.init else None,
        fingerprint="synthetic",
    )


def _shard_data(settings: PretrainSettings, legacy: bool) -> TrainingData:
    folders = _open_shards(settings, legacy)
    for shards in folders:
        shards.verify(up_to=VERIFY_UP_TO)
    tokenizer = _tokenizer(settings, folders)
    # In a mix of text and instructions, only the text is rearranged.
    has_text = not all(shards.labelled for shards in folders)
    parts = {
        shards.path: _examples_of(
            shards, settings.replace(fim_rate=0) if shards.labelled and has_text else settings, tokenizer
        )
        for shards in folders
    }
    if settings.mix:
        data = mixed_data(parts, {Path(folder): weight for folder, weight in settings.mix.items()})
    else:
        [data] = parts.values()
    if not settings.init:
        return data
    size = _config(settings).vocab_size
    if settings.fim_rate and tokenizer:
        size = max(size, max(Sentinels.find(tokenizer, settings.fim_extra_tokens)) + 1)
    return replace(data, vocab_size=size, tokenizer=tokenizer)


def _examples_of(shards: Shards, settings: PretrainSettings, tokenizer: Tokenizer | None) -> TrainingData:
    context, diffusion = int(settings.context or 0), settings.objective == "diffusion"
    if diffusion and shards.labelled and not settings.fim_rate:
        block_size = _diffusion_fields(settings)["block_size"]
        return padded_row_data(
            shards, context, settings.seed, full_width=bool(settings.mix), block_size=block_size
        )
    data = next_token_data(shards, context, settings.seed, settings, tokenizer)
    if not shards.count_documents("val"):
        logger.warning("%s has no validation documents, so its last tokens are held out.", shards.path)
    if diffusion and settings.mix and len(data.val[0].input_ids) < context:  # it would attend to the padding
        raise ForgeError(
            f"{shards.path} has less than one context of validation tokens, which a diffusion mix needs. "
            "Convert it with a larger val_fraction, or set a shorter context."
        )
    return data


def _open_shards(settings: PretrainSettings, legacy: bool = False) -> list[Shards]:
    if not (settings.data_dir or settings.mix):
        raise ForgeError(
            "There is no data_dir. Give a folder of shards from `forge-lab convert`, a mix, or set synthetic."
        )
    named = Tokenizer.from_pretrained(settings.tokenizer) if settings.tokenizer else None
    return [Shards(folder, named, legacy=legacy) for folder in settings.mix or [str(settings.data_dir)]]


def _tokenizer(settings: PretrainSettings, folders: list[Shards]) -> Tokenizer | None:
    """Return the tokenizer that the run trains with, having checked that the shards and `init` agree on it."""
    first, *others = sorted(folders, key=lambda shards: shards.fingerprint)  # whatever the order of the mix
    for other in others:
        if vocabularies_differ(first.tokenizer, other.tokenizer):
            raise ForgeError(
                f"{first.path} and {other.path} were made with different tokenizers. "
                f"Convert the second one's text again with `--tokenizer {first.path}`."
            )
        if not settings.init and (first.tokenizer is None) != (other.tokenizer is None):
            raise ForgeError(
                f"Only one of {first.path} and {other.path} brings a tokenizer. If both were made with it, "
                "name that folder in tokenizer."
            )
    if not settings.init:
        return first.tokenizer
    model, size = _source(settings), _config(settings).vocab_size
    brought = next((shards.tokenizer for shards in (first, *others) if shards.tokenizer), None)
    tokenizer = tokenizer_for(model, brought)
    for shards in folders:
        shards.check_embedding(size, model)
    if tokenizer and settings.fim_rate and settings.objective == "autoregressive":
        return with_sentinels(tokenizer, settings.fim_extra_tokens)
    return tokenizer


def tokenizer_for(model: Path, of_shards: Tokenizer | None) -> Tokenizer | None:
    """Return the tokenizer with which to train the model in this folder on shards, or raise if they do not match.

    That is the shards' own, unless they bring none or the model's has since gained special tokens.
    """
    of_model = tokenizer_in(model)
    if not (of_model and of_shards and vocabularies_differ(of_model, of_shards)):
        return of_shards or of_model
    added = of_model.backend.get_added_tokens_decoder().keys()
    vocabulary = of_model.backend.get_vocab().items()
    older = {token: id_ for token, id_ in vocabulary if id_ < of_shards.vocab_size or id_ not in added}
    if older != of_shards.backend.get_vocab():
        raise ForgeError(
            f"The shards have another vocabulary than {model}. Convert them again with `--tokenizer {model}`."
        )
    return of_model


def _allows_fim(settings: PretrainSettings) -> bool:
    """Return whether the data has plain text whose tokenizer has the sentinels. Diffusion needs no FIM."""
    if settings.objective == "diffusion" or settings.synthetic:
        return False
    text = [shards for shards in _open_shards(settings) if not shards.labelled]
    if not text or text[0].tokenizer is None:
        return False
    try:
        Sentinels.find(text[0].tokenizer, settings.fim_extra_tokens)
    except ForgeError:
        return False
    return True
