"""Ternary training: builds the data, model and objective from settings. Stage 1 is on text, stage 2 on instructions."""

import copy
import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from forge_lab import hardware, presets
from forge_lab.data.examples import TrainingData
from forge_lab.data.instructions import InstructionExamples
from forge_lab.data.old_rules import Rules, as_recorded
from forge_lab.data.tokenizer import Tokenizer, tokenizer_for, tokenizer_in
from forge_lab.data.windows import next_token_data
from forge_lab.errors import ForgeError
from forge_lab.hardware import processes
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.interface import Builder
from forge_lab.models.ternary import calibrate_sub_norms, ternarize, ternary_layers, warm_up
from forge_lab.recipes import distillation, origins, shape
from forge_lab.recipes.distillation import Hook
from forge_lab.recipes.loading import absolute_source, model_folder, origin_folder
from forge_lab.recipes.modern import rounded
from forge_lab.recipes.preset_data import preset_instructions, preset_shards
from forge_lab.recipes.pretrain import VERIFY_UP_TO
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import STAGE_2_DIR, run_of
from forge_lab.settings import QatSettings
from forge_lab.training import CrossEntropy, Distillation, FitResult, fit, memory
from forge_lab.training.parallel import build_device
from forge_lab.training.resume import (
    recorded_fingerprint,
    recorded_settings,
    resumed_checkpoint,
    resumes,
    settle,
)

logger = logging.getLogger(__name__)
RUN_NAME = "qat"
LONGEST_CONTEXT = 2048
LONGEST_FADE = 5000  # steps; λ's warm-up takes a fifth of them
TUNED_WIDTH = 256  # the rates are for this width
STAGE_2 = {
    "batch_size": 2,
    "grad_accum": 5,
    "weight_decay": 1e-4,
    "save_every": 1000,
    "val_every": 1000,
    "num_workers": 0,  # each worker would load its own copy of a shard
}
STAGE_2_FROM_TERNARY = {"optimizer": "adamw", "schedule": "cosine", "decay_share": 0.2, "warmup_steps": 0}
STAGE_2_LR = 3e-4  # it falls in proportion for a wider model
_OTHER_ORDER = 2**63  # added to the seed, or stage 1 would replay the windows that pretraining just saw


def qat(settings: QatSettings, build: Builder | None = None) -> FitResult:
    """Train a ternary model as `settings` say, or resume doing so. Notebook 05 takes the same steps one at a time."""
    settings = resolve(settings, own_model=bool(build))
    data = load_data(settings)
    return train(build_objective(settings, data, build), data, settings)


def resolve(
    settings: QatSettings, workspace: Workspace | None = None, *, own_model: bool = False, **defaults: Any
) -> QatSettings:
    """Return `settings` with every default filled in.

    Args:
        settings: What the user set. The rest comes from the run being resumed, then the preset, then the stage.
        workspace: A notebook's work folder. It supplies the preset and the default `run_dir` and shards, which
            are made if they are missing.
        own_model: Whether `build_objective` will be given a `build`.
        **defaults: Values to add to the preset's.
    """
    if workspace:
        name = f"{settings.run_name}_{RUN_NAME}" if settings.run_name else RUN_NAME
        settings = workspace.with_run_dir(settings, name)
        defaults = (presets.QAT_STAGE_1, presets.QAT_STAGE_2)[settings.stage - 1][workspace.preset] | defaults
    given = _in_own_folder(settings)
    if given.init:
        given = given.replace(init=absolute_source(given.init, recorded_settings(given).get("init")))
    if "epochs" in given.given() and settle(given).stage == 2:  # they replace the resumed run's length
        given = given.with_defaults({"max_steps": None})
    settings = settle(given, defaults, partial(_with_stage_defaults, own_model=own_model))
    if workspace and not settings.data_dir:
        shards = preset_shards(workspace) if settings.stage == 1 else preset_instructions(workspace)
        settings = settings.replace(data_dir=shards.path)
    if "grad_accum" not in defaults or given.sets_batch or settings.stage == 2 or recorded_settings(settings):
        return settings
    outline = distillation.outline(replace(_start_config(settings), ternary="latent"), settings)
    return memory.with_largest_batch(outline, settings, int(settings.context or 0))


def load_data(settings: QatSettings) -> TrainingData:
    """Return stage 1's windows of text, or stage 2's rows. Shards without a tokenizer get the model's."""
    return as_recorded(recorded_fingerprint(settings), lambda rules: _load_data(settings, rules))


def build_objective(settings: QatSettings, data: TrainingData, build: Builder | None = None) -> CrossEntropy:
    """Build the ternary model and its loss. One that cannot fit in memory is refused before it is allocated.

    Args:
        settings: The result of `resolve`.
        data: The result of `load_data`.
        build: Builds a model of your own, whose linear layers must have a Llama's names.
    """
    source, config, needed = check_model(settings, data)
    logger.info("Training needs %s.", needed)
    logger.info("The weights come from %s.", source or "a random draw")

    teacher = distillation.load_teacher(settings, build) if settings.teacher else None
    new_norms = bool(source and config.sub_norms and not _read_config(source).sub_norms)
    if source:
        model = origins.load(source, settings, build, lazily=not new_norms)  # calibrating needs the weights
    else:
        with torch.device("cpu") if build else build_device(settings):
            model = origins.built(build, lambda: Transformer(config, seed=settings.seed), settings.seed)
    if not ternary_layers(model):
        ternarize(model, sub_norms=config.sub_norms)
        if new_norms:
            calibrate_sub_norms(model, torch.tensor(data.train[0].input_ids)[None])
    _pin_origins(settings, source)
    return Distillation(model, teacher, settings.distill) if teacher else CrossEntropy(model)


def check_model(
    settings: QatSettings, data: TrainingData
) -> tuple[Path | None, ModelConfig, memory.Estimate]:
    """Return the folder of the first weights, the student's shape, and the memory needed.

    Raise `ForgeError` if that is too much, or if the teacher does not suit. Loads no weights.
    """
    source = _weights_folder(settings)
    config = _student_config(settings, data, source)
    distillation.check_teacher(settings, data)
    device = hardware.pick_device(settings.device)
    outline = distillation.outline(config, settings)
    needed = memory.check_fits(outline, settings, int(settings.context or 0), device)
    return source, config, needed


def build_twin(settings: QatSettings, data: TrainingData) -> Transformer:
    """Return the model that `build_objective` starts from, left dense, as a baseline for the ternary run."""
    if source := _weights_folder(settings):
        return Transformer.from_pretrained(source)
    return Transformer(replace(shape.new_config(settings, data), sub_norms=False), seed=settings.seed)


def schedule(settings: QatSettings, data: TrainingData) -> QatSettings:
    """Return `settings` with what follows from the size of stage 2's data: its length, ramps and validation."""
    if not isinstance(rows := data.train, InstructionExamples):
        return settings
    settings = settings.with_defaults({"val_examples": len(data.val)})
    if settings.max_steps is None and settings.extra_steps is None:
        settings = settings.replace(max_steps=settings.epochs * rows.steps_per_epoch)
    return _with_ramp_steps(settings)


def train(objective: torch.nn.Module, data: TrainingData, settings: QatSettings, **options: Any) -> FitResult:
    """Call `fit` with `ramps`. Stage 2 also saves after each shard.

    Args:
        objective: The result of `build_objective`.
        data: The result of `load_data`.
        settings: The result of `resolve`.
        **options: Further arguments of `fit`. A `before_step` takes the place of λ's warm-up.
    """
    settings = schedule(settings, data)
    if isinstance(data.train, InstructionExamples):
        options.setdefault("is_milestone", data.train.ends_shard)
    options["before_step"] = ramps(objective, settings, options.get("before_step"))
    return fit(objective, data, settings, **options)


def ramps(objective: torch.nn.Module, settings: QatSettings, hook: Hook | None = None) -> Hook:
    """Return a `before_step` for `fit` that raises λ to 1, and lowers the teacher's share of the loss to 0.

    `hook` takes the place of λ's warm-up.
    """
    return distillation.fading(objective, settings, hook or warm_up(objective, settings.lambda_steps or 0))


def starting_point(source: str | Path) -> Path:
    """Return a run's best checkpoint, or the folder of any other model."""
    return model_folder(source, best=True)


# Settings


def _in_own_folder(settings: QatSettings) -> QatSettings:
    """If a stage 2 is given the folder of a stage 1, start it from that run, and in a subfolder."""
    run = run_of(settings)
    record = run.record()
    holds_stage_1 = record["settings"].get("stage") == 1 if record else (run.path / STAGE_2_DIR).is_dir()
    if settings.stage == 1 or not holds_stage_1:
        return settings
    if settings.random_init:
        raise ForgeError(
            f"{run.path} holds a stage 1, which random weights would hide. Choose a new {run.chosen_by}."
        )
    return settings.replace(run_dir=run.path / STAGE_2_DIR).with_defaults({"init": run.path})


def _with_stage_defaults(settings: QatSettings, own_model: bool) -> QatSettings:
    """Add the defaults that follow from the stage, and from the model that it starts from."""
    if settings.stage == 2:
        _refuse_outdated(settings)
    _check_settings(settings)
    if settings.init is None:
        settings = shape.resolve_shape(settings, settings.device)
    source, config = _weights_folder(settings), _start_config(settings)
    is_dense = source and not config.ternary
    # Distillation takes only a model's logits, so it would leave out any loss that the user's own model adds.
    if not (settings.teacher or (source and is_dense and not (own_model or origins.is_own(source)))):
        settings = settings.with_defaults({"distill": 0})
    if settings.stage == 1 or is_dense:  # a tuned dense model needs stage 1's rates, and λ's warm-up
        # A ternary start has no rounding to repair, and the full rate would undo what it has learnt.
        gently = settings.optimizer == "adamw" or (source and config.ternary)
        rate = QatSettings().max_lr * math.sqrt(TUNED_WIDTH / config.hidden_size)
        settings = settings.with_defaults({"max_lr": rounded(rate / (4 if gently else 1))})
    else:
        if settings.lambda_steps and settings.lambda_steps != recorded_settings(settings).get("lambda_steps"):
            raise ForgeError("In stage 2, λ is 1 throughout. Leave lambda_steps out.")
        rate = rounded(STAGE_2_LR * min(TUNED_WIDTH / config.hidden_size, 1))
        settings = settings.with_defaults({**STAGE_2_FROM_TERNARY, "max_lr": rate, "lambda_steps": 0})
        settings = settings.with_defaults({"min_lr": settings.max_lr})  # a constant rate
    if source and config.ternary:  # a lower λ would undo the rounding that it has learnt to work with
        settings = settings.with_defaults({"lambda_steps": 0})
    # Stage 2's length may depend on its data, so `train` sets its ramps.
    settings = _with_ramp_steps(settings) if settings.stage == 1 else settings.with_defaults(STAGE_2)
    if settings.distill:
        settings = settings.replace(
            teacher=distillation.pinned_name(settings, str(settings.teacher or settings.init))
        )
    longest = config.max_position_embeddings
    if source and (settings.context or 0) > longest:
        raise ForgeError(f"{source} has a context of {longest:,} tokens. Set context to that, or less.")
    settings = settings.replace(context=settings.context or min(longest, LONGEST_CONTEXT))
    return origins.with_embedding_lr(settings, source) if source else settings


def _with_ramp_steps(settings: QatSettings) -> QatSettings:
    """Default `distill_steps` to the run's length, at most `LONGEST_FADE`, and `lambda_steps` to a fifth of that."""
    length = settings.schedule_steps or settings.max_steps or settings.extra_steps or LONGEST_FADE
    length = min(length, LONGEST_FADE)
    steps = {"lambda_steps": length // 5, "distill_steps": length if settings.distill else 0}
    return settings.replace(**{name: n for name, n in steps.items() if getattr(settings, name) is None})


def _check_settings(settings: QatSettings) -> None:
    if settings.init and settings.random_init:
        raise ForgeError("init and random_init both say where the weights come from. Leave one out.")
    shape.check_no_shape_with_init(settings, allowed=("config",))
    if settings.given().get("distill") and not (settings.teacher or settings.init):
        raise ForgeError("distill needs a model to learn from. Give init or teacher.")
    if settings.teacher and not settings.distill:
        raise ForgeError("A teacher has no effect while distill is 0. Leave one of them out.")
    if settings.stage == 1 and settings.epochs != 1:
        raise ForgeError("epochs is for stage 2. Give stage 1 its length with max_steps.")


def _refuse_outdated(settings: QatSettings) -> None:
    """Raise if this stage 2 began from earlier weights of its stage 1. One that pinned no weights may resume."""
    run = run_of(settings)
    if origins.is_outdated(run) and (origins.pinned(run, "init") or not resumes(settings)):
        raise ForgeError(
            f"{run.path} began from earlier weights: its stage 1 has been trained further since. Rename that "
            "folder, and give this command again for a new stage 2. The renamed run can still be resumed."
        )


# The starting model


def _pin_origins(settings: QatSettings, source: Path | None) -> None:
    """Keep the weights that a run begins from and learns from, which their own runs may prune."""
    if source and not (processes.rank() or run_of(settings).checkpoints()):
        origins.pin(run_of(settings), "init", source)
    if settings.teacher:
        # `init` teaches by default, and a user need not know that the run goes on needing it.
        is_local_init = origin_folder(settings, "teacher") == source and Path(settings.teacher).is_absolute()
        distillation.keep_teacher(settings, always=is_local_init)


def _weights_folder(settings: QatSettings) -> Path | None:
    """Return the folder to read the weights from: the resumed run's checkpoint, else `init`, else None."""
    if checkpoint := resumed_checkpoint(settings):
        return checkpoint
    source = origin_folder(settings, "init")
    if settings.stage == 2 and not settings.random_init and not (source and _can_begin_stage_2(source)):
        raise ForgeError(
            f"Stage 2 starts from stage 1, and {source or settings.run_dir} holds no ternary model. Run stage 1 "
            "or `forge-lab tune --full` first and give its folder as init, or set random_init."
        )
    return source


def _can_begin_stage_2(folder: Path) -> bool:
    """Return whether a model is ternary, or was tuned to chat, as its chat template shows."""
    return bool(_read_config(folder).ternary or _chat_template(folder))


def _read_config(folder: Path) -> ModelConfig:
    config = shape.stored_shape(folder)
    if config.bidirectional:
        raise ForgeError(f"{folder} is a diffusion model. Ternary training takes an autoregressive one.")
    return config


def _start_config(settings: QatSettings) -> ModelConfig:
    """Return the shape of the weights that the run starts from."""
    source = _weights_folder(settings)
    return _read_config(source) if source else shape.model_config(settings)


def _student_config(settings: QatSettings, data: TrainingData, source: Path | None) -> ModelConfig:
    """Return the ternary model's config: that of `source`, or the shape in `settings` for random weights."""
    if source:
        config = _read_config(source)
        if not settings.init:  # `source` is the checkpoint of a run that began with random weights
            shape.check_config_file(settings, config)
        named = shape.model_config(settings) if settings.init and settings.config else config
        if (named.hidden_size, named.num_hidden_layers) != (config.hidden_size, config.num_hidden_layers):
            raise ForgeError(
                f"{source} brings its own shape, which is not {settings.config}. Leave config out."
            )
    else:
        config = shape.new_config(settings, data)
    if config.ternary and settings.sub_norms and not config.sub_norms:
        raise ForgeError(
            f"{source} was made ternary without sub_norms. Leave them off, or start from a dense model."
        )
    return replace(config, ternary="latent", sub_norms=config.sub_norms or settings.sub_norms)


# The data


def _load_data(settings: QatSettings, rules: Rules) -> TrainingData:
    if settings.data_dir is None:
        raise ForgeError("There is no data_dir. Give a folder of shards from `forge-lab convert`.")
    shards = rules.shards(settings.data_dir)
    source, context = _weights_folder(settings), int(settings.context or 0)
    tokenizer = tokenizer_for(source, shards.tokenizer) if source else shards.tokenizer
    size = _read_config(source).vocab_size if source else shards.vocab_size
    if settings.stage == 1:
        shards.check_embedding(size, source)
        shards.verify(up_to=VERIFY_UP_TO)
        data = next_token_data(shards, context, settings.seed + _OTHER_ORDER)
        if source and tokenizer and not shards.labelled:
            tokenizer = _with_template_of(source, tokenizer)
    elif shards.labelled:
        step_size = settings.examples_per_step
        data = rules.labelled_data(
            shards, context=context, vocab_size=size, step_size=step_size, seed=settings.seed
        )
    else:
        raise ForgeError(
            f"{shards.path} has no labels, so it is text for stage 1. Make stage 2's shards from instruction "
            "data with `forge-lab convert`."
        )
    return replace(data, vocab_size=size, tokenizer=tokenizer)


def _chat_template(folder: Path) -> Any:
    tokenizer = tokenizer_in(folder)
    return tokenizer and tokenizer.config.get("chat_template")


def _with_template_of(model: Path, tokenizer: Tokenizer) -> Tokenizer:
    """Return `tokenizer` with the model's chat template, which the tokenizer of plain text shards may lack."""
    if template := _chat_template(model):
        tokenizer = copy.copy(tokenizer)
        tokenizer.config["chat_template"] = template
    return tokenizer
