"""Pretraining: builds the data, model and objective from settings."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from forge_lab import hardware, presets
from forge_lab.data.diffusion import MaskedExamples, diffusion_data, mask_id_of, padded_row_data
from forge_lab.data.examples import SyntheticExamples, TrainingData
from forge_lab.data.fim import Sentinels, with_sentinels
from forge_lab.data.mix import mixed_data
from forge_lab.data.old_rules import Rules, as_recorded
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer, tokenizer_for, tokenizer_in, vocabularies_differ
from forge_lab.data.windows import next_token_data
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.diffusion import to_diffusion
from forge_lab.models.interface import Builder
from forge_lab.recipes import distillation, modern, origins, shape
from forge_lab.recipes.loading import absolute_source, model_folder
from forge_lab.recipes.preset_data import preset_shards
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import PretrainSettings
from forge_lab.training import CrossEntropy, FitResult, memory
from forge_lab.training.parallel import build_device
from forge_lab.training.resume import recorded_fingerprint, resumed_checkpoint, settle

logger = logging.getLogger(__name__)
RUN_NAME = "sllm"
PRESET_FIM_RATE = 0.5
# Limits on the default context: a published model's own may be far too long to train on.
INIT_CONTEXT = 1024
NEW_CONTEXT = 2048
VERIFY_UP_TO = 1_000_000_000  # tokens; more would delay every start, and `forge-lab inspect` checks any size


def pretrain(settings: PretrainSettings, build: Builder | None = None) -> FitResult:
    """Pretrain a model as `settings` say, or resume doing so. Notebook 04 takes the same steps one at a time."""
    settings = resolve(settings)
    data = _data(settings)
    return distillation.train(_model(settings, data, build), data, settings, build)


def resolve(settings: PretrainSettings, workspace: Workspace | None = None) -> PretrainSettings:
    """Return `settings` with every default filled in.

    Args:
        settings: What the user set. The rest comes from the run being resumed, then the preset, then the recipe.
        workspace: A notebook's work folder. It supplies the preset and the default `run_dir` and shards, which
            are made if they are missing.
    """
    paths = {
        name: absolute_source(path) for name in ("init", "tokenizer") if (path := getattr(settings, name))
    }
    given = settings.replace(**paths)
    if not workspace:
        return settle(given, {}, _with_model_defaults)
    given = workspace.with_run_dir(given, given.run_name or RUN_NAME)
    preset = dict(presets.PRETRAIN[workspace.preset])
    if given.init or given.depth:
        del preset["config"]
    settings = settle(given, preset, _with_model_defaults)
    if not (settings.data_dir or settings.mix or settings.synthetic):
        settings = settings.replace(data_dir=preset_shards(workspace).path)
    if "fim_rate" not in settings.given() and _allows_fim(settings):
        settings = settings.replace(fim_rate=PRESET_FIM_RATE)
    if given.sets_batch or resumed_checkpoint(settings):
        return settings
    return memory.with_largest_batch(_outline(settings), settings, int(settings.context or 0))


def load_data(settings: PretrainSettings) -> TrainingData:
    """Return the training and validation examples of `settings.objective`, from `data_dir`, `mix` or `synthetic`.

    The settings are resolved if they are not yet.
    """
    return _data(resolve(settings))


def build_model(settings: PretrainSettings, data: TrainingData, build: Builder | None = None) -> Any:
    """Return a new model with the data's vocabulary, or the model that `init` names.

    For a run being resumed it has only the right shape: `fit` loads the weights.

    Args:
        settings: The run's settings. They are resolved if they are not yet.
        data: The result of `load_data`.
        build: Returns a model of your own in its place. It takes that model, or no argument.
    """
    return _model(resolve(settings), data, build)


def check_model(settings: PretrainSettings, data: TrainingData) -> None:
    """Raise `ForgeError` if the standard model of resolved `settings` cannot be trained here. Loads no weights."""
    distillation.check_teacher(settings, data)
    outline = _outline(settings, vocab_size=data.vocab_size)
    memory.check_fits(outline, settings, int(settings.context or 0), hardware.pick_device(settings.device))


# Settings


def _with_model_defaults(settings: PretrainSettings) -> PretrainSettings:
    """Add the defaults that follow from the model: its shape and context, and the recipe's rates."""
    shape.check_no_shape_with_init(settings)
    settings = settings if settings.init else shape.resolve_shape(settings, settings.device)
    config = _config(settings)
    longest = min(config.max_position_embeddings, INIT_CONTEXT if settings.init else NEW_CONTEXT)
    settings = settings.replace(context=settings.context or longest)
    _check_objective(settings, config)
    settings = modern.with_recipe(distillation.with_teacher(settings), config)
    return origins.with_embedding_lr(settings, _source(settings)) if settings.init else settings


def _check_objective(settings: PretrainSettings, config: ModelConfig) -> None:
    if settings.objective != "diffusion" and settings.init and config.bidirectional:
        raise ForgeError(f"{_source(settings)} is a diffusion model. Set objective to diffusion.")
    if settings.objective == "diffusion" and settings.teacher:
        raise ForgeError(
            "A teacher predicts the next token, which diffusion does not. Leave one of them out."
        )
    if settings.objective != "diffusion" and (settings.block_size or settings.shifted_logits):
        raise ForgeError(
            "block_size and shifted_logits are for diffusion models. Set objective to diffusion."
        )
    if (settings.block_size or 0) > (settings.context or 0):
        raise ForgeError(
            f"block_size ({settings.block_size:,}) exceeds the context ({settings.context:,}). Lower it, or set "
            "it to 0 to attend everywhere."
        )


def _source(settings: PretrainSettings) -> Path:
    """Return the run's own checkpoint or, until it has one, the folder of `init`."""
    return resumed_checkpoint(settings) or model_folder(str(settings.init))


def _config(settings: PretrainSettings) -> ModelConfig:
    """Return the model's shape. Once a run has a checkpoint, its `init` or its config.json may be deleted."""
    if settings.init or (str(settings.config).lower().endswith(".json") and resumed_checkpoint(settings)):
        return shape.stored_shape(_source(settings))
    return shape.model_config(settings)


def _diffusion_fields(settings: PretrainSettings) -> dict[str, Any]:
    """Return the model's `block_size` and `shifted_logits`: those that are set, or else those of `init`."""
    config, size, shifted = _config(settings), settings.block_size, settings.shifted_logits
    return {
        "block_size": config.block_size if size is None else size or None,
        "shifted_logits": config.shifted_logits if shifted is None else shifted,
    }


# The model


def _outline(settings: PretrainSettings, **changes: Any) -> CrossEntropy:
    """Build the objective on the meta device, to estimate its memory. `changes` apply to the model's config."""
    config = replace(_config(settings), **{} if settings.init else changes)
    if settings.objective == "diffusion":  # blocks double the activations
        config = replace(config, mask_token_id=0, sliding_window=None, **_diffusion_fields(settings))
    return distillation.outline(config, settings)


def _model(settings: PretrainSettings, data: TrainingData, build: Builder | None) -> nn.Module:
    distillation.check_teacher(settings, data)
    mask_id = data.train.mask_id if isinstance(data.train, MaskedExamples) else None
    checkpoint = resumed_checkpoint(settings)
    if settings.init and not checkpoint:
        return _continued_model(settings, data, mask_id, build)
    if checkpoint and build and origins.was_built(checkpoint):
        return origins.load(checkpoint, settings, build)
    if checkpoint:
        shape.check_config_file(settings, config := shape.stored_shape(checkpoint))
    else:
        config = shape.new_config(settings, data, mask_token_id=mask_id, **_diffusion_fields(settings))
        config = replace(config, rope_theta=settings.rope_theta or config.rope_theta)

    def standard() -> Transformer:
        with torch.device("cpu") if build else build_device(settings):
            model = Transformer(config, seed=settings.seed)
        return modern.initialise(model) if settings.recipe == "modern" and not checkpoint else model

    return origins.built(build, standard, settings.seed)


def _continued_model(
    settings: PretrainSettings, data: TrainingData, mask_id: int | None, build: Builder | None
) -> nn.Module:
    """Load `init`, and give it what this run adds: FIM sentinels, a longer context or a mask token."""
    folder, config = _source(settings), _config(settings)
    new_ids = []
    if settings.fim_rate and data.tokenizer:
        known = min(config.vocab_size, (tokenizer_in(folder) or config).vocab_size)
        sentinels = Sentinels.find(data.tokenizer, settings.fim_extra_tokens)
        new_ids = sorted({token for token in sentinels if token >= known})
    converted = mask_id not in (None, config.mask_token_id)
    model = origins.load(folder, settings, build, lazily=not (new_ids or converted))
    if not isinstance(model, Transformer):
        if new_ids or converted or settings.rope_theta:
            raise ForgeError(
                f"Only a Transformer can be given new tokens or another rope_theta, and {settings.init} is a "
                f"{type(model).__name__}. Leave out fim_rate, objective and rope_theta."
            )
        return model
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


# The data


def _data(settings: PretrainSettings) -> TrainingData:
    """Return the examples of resolved settings. A stored run gets those that it began with."""
    if len(sources := [name for name in ("data_dir", "mix", "synthetic") if getattr(settings, name)]) > 1:
        raise ForgeError(f"Give {sources[0]} or {sources[1]}, not both.")

    def load(rules: Rules) -> TrainingData:
        data = _synthetic_data(settings) if settings.synthetic else _shard_data(settings, rules)
        if settings.objective == "autoregressive":
            return data
        known = _config(settings).mask_token_id
        mask_id = mask_id_of(data) if known is None else known
        return diffusion_data(data, mask_id, settings.seed, **_diffusion_fields(settings))

    return as_recorded(recorded_fingerprint(settings), load)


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


def _shard_data(settings: PretrainSettings, rules: Rules) -> TrainingData:
    folders = _open_shards(settings, rules)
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


def _open_shards(settings: PretrainSettings, rules: Rules) -> list[Shards]:
    if not (settings.data_dir or settings.mix):
        raise ForgeError(
            "There is no data_dir. Give a folder of shards from `forge-lab convert`, a mix, or set synthetic."
        )
    named = Tokenizer.from_pretrained(settings.tokenizer) if settings.tokenizer else None
    return [rules.shards(folder, named) for folder in settings.mix or [str(settings.data_dir)]]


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


def _allows_fim(settings: PretrainSettings) -> bool:
    """Return whether the data has plain text whose tokenizer has the sentinels. Diffusion needs no FIM."""
    if settings.objective == "diffusion" or settings.synthetic:
        return False
    text = [shards for shards in _open_shards(settings, Rules()) if not shards.labelled]
    if not text or text[0].tokenizer is None:
        return False
    try:
        Sentinels.find(text[0].tokenizer, settings.fim_extra_tokens)
    except ForgeError:
        return False
    return True
