"""Ternary training: builds the data, model and objective from settings. Stage 1 is on text, stage 2 on instructions."""

import copy
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from forge_lab import hardware
from forge_lab.data.examples import TrainingData
from forge_lab.data.loaders.instructions import InstructionExamples
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer, tokenizer_in
from forge_lab.data.windows import next_token_data
from forge_lab.errors import ForgeError
from forge_lab.hardware import processes
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.ternary import calibrate_sub_norms, ternarize, unpack, warm_up
from forge_lab.recipes import origins
from forge_lab.recipes.loading import absolute_source, find_model, model_folder
from forge_lab.recipes.modern import embedding_lr_for
from forge_lab.recipes.pretrain import VERIFY_UP_TO, tokenizer_for
from forge_lab.recipes.resumed_data import as_the_run_began
from forge_lab.recipes.shape import check_config_file, model_config, resolve_shape
from forge_lab.runs import STAGE_2_DIR, Run
from forge_lab.settings import QatSettings
from forge_lab.training import CrossEntropy, Distillation, FitResult, fit, memory
from forge_lab.training.parallel import build_device
from forge_lab.training.resume import fill_settings, record_if_used, resumed_checkpoint, resumes, run_of

logger = logging.getLogger(__name__)
LONGEST_CONTEXT = 2048
LONGEST_WARM_UP = 1000
STAGE_2_LR = 3e-4  # up to a width of STAGE_2_WIDTH. It falls in proportion for a wider model.
STAGE_2_WIDTH = 256
_STAGE_1_RATES = ("warmup_steps", "lambda_steps")
_BATCH_SETTINGS = {"batch_size", "grad_accum"}
_OTHER_ORDER = 2**63  # added to the seed, or stage 1 would replay the windows that pretraining just saw


def qat(settings: QatSettings) -> FitResult:
    """Train a ternary model as `settings` say, or resume doing so. Notebook 05 takes the same steps one at a time."""
    settings = resolve(settings)
    data = load_data(settings)
    return train(build_objective(settings, data), data, settings)


def resolve(settings: QatSettings, defaults: Mapping[str, Any] | None = None) -> QatSettings:
    """Return `settings` with every default filled in: from the resumed run, then `defaults`, then the stage's own."""
    defaults, folder = dict(defaults or {}), run_of(settings).path
    preset_batch = "grad_accum" in defaults and not settings.given().keys() & _BATCH_SETTINGS
    if settings.stage == 2 and _holds_stage_1(folder):
        settings = settings.replace(run_dir=folder / STAGE_2_DIR)
        if settings.random_init:
            raise ForgeError(
                f"{folder} holds a stage 1, which random weights would hide. Choose a new {Run(folder).chosen_by}."
            )
        settings = settings.with_defaults({"init": folder})
    if settings.init:
        settings = settings.replace(
            init=absolute_source(settings.init, _recorded_settings(settings).get("init"))
        )
    if (filled := fill_settings(settings, {})).stage == 2:
        _refuse_outdated(settings)
        if (source := _weights_folder(filled)) and not _read_config(source).ternary:
            # A tuned dense model still has to become ternary, which takes stage 1's rates and λ's warm-up.
            defaults = {k: v for k, v in settings.STAGE_2.items() if k not in _STAGE_1_RATES} | defaults
        else:
            if settings.lambda_steps and settings.lambda_steps != _recorded_settings(settings).get(
                "lambda_steps"
            ):
                raise ForgeError("In stage 2, λ is 1 throughout. Leave lambda_steps out.")
            shape = _read_config(source) if source else model_config(resolve_shape(filled, filled.device))
            rate = float(f"{STAGE_2_LR * min(STAGE_2_WIDTH / shape.hidden_size, 1):.3g}")
            defaults = {**settings.STAGE_2, "max_lr": rate, **defaults}
            defaults["min_lr"] = settings.given().get("max_lr", defaults["max_lr"])  # a constant rate
        if "epochs" in settings.given():
            settings = settings.with_defaults({"max_steps": None})  # rather than the resumed run's
    settings = fill_settings(settings, defaults)
    _check_settings(settings)

    if settings.stage == 1:  # stage 2's length may depend on its data, so `train` does this
        settings = _with_lambda_steps(settings)
    if settings.init is None:
        settings = resolve_shape(settings, settings.device)
    if settings.distill:
        settings = settings.replace(teacher=_pinned_teacher(settings))
    source = _weights_folder(settings)
    longest = (_read_config(source) if source else model_config(settings)).max_position_embeddings
    if source and (settings.context or 0) > longest:
        raise ForgeError(f"{source} has a context of {longest:,} tokens. Set context to that, or less.")
    settings = settings.replace(context=settings.context or min(longest, LONGEST_CONTEXT))
    if recorded := _recorded_settings(settings):
        return settings.with_defaults({"embedding_lr": recorded.get("embedding_lr")})
    if source:
        settings = settings.with_defaults({"embedding_lr": embedding_lr_for(source, settings.max_lr)})
    return _with_gpu_batch_size(settings, source) if preset_batch and settings.stage == 1 else settings


def load_data(settings: QatSettings) -> TrainingData:
    """Return stage 1's windows of text, or stage 2's rows. Shards without a tokenizer get the model's."""
    return as_the_run_began(settings, lambda legacy: _load_data(settings, legacy))


def _load_data(settings: QatSettings, legacy: bool) -> TrainingData:
    if settings.data_dir is None:
        raise ForgeError("There is no data_dir. Give a folder of shards from `forge-lab convert`.")
    shards = Shards(settings.data_dir, legacy=legacy)
    source, context = _weights_folder(settings), int(settings.context or 0)
    tokenizer = tokenizer_for(source, shards.tokenizer) if source else shards.tokenizer
    size = _read_config(source).vocab_size if source else shards.vocab_size
    if settings.stage == 1:
        shards.check_embedding(size, source)
        shards.verify(up_to=VERIFY_UP_TO)
        data = next_token_data(shards, context, settings.seed + _OTHER_ORDER)
        if source and tokenizer and not shards.labelled:
            tokenizer = _with_template_of(source, tokenizer)
        return replace(data, vocab_size=size, tokenizer=tokenizer)
    if not shards.labelled:
        raise ForgeError(
            f"{shards.path} has no labels, so it is text for stage 1. Make stage 2's shards from instruction "
            "data with `forge-lab convert`."
        )
    rows = InstructionExamples(
        shards.paths["train"],
        context=context,
        vocab_size=size,
        step_size=settings.examples_per_step,
        seed=settings.seed,
        validation=shards.rows("val"),
        legacy=legacy,
    )
    return TrainingData(rows, rows.val, size, tokenizer, rows.fingerprint)


def build_objective(settings: QatSettings, data: TrainingData) -> CrossEntropy:
    """Build the ternary model and its loss. One that cannot fit in memory is refused before it is allocated."""
    source, device = _weights_folder(settings), hardware.pick_device(settings.device)
    config = _student_config(settings, data, source)
    teacher = _origin(settings, "teacher")
    if teacher:
        _check_same_teacher(settings, teacher)
        tokenizer_for(teacher, data.tokenizer)
        if (size := _read_config(teacher).vocab_size) != config.vocab_size:
            raise ForgeError(
                f"The teacher has {size:,} token ids and the student {config.vocab_size:,}. "
                "Give a teacher with the student's tokenizer."
            )

    outline = _meta_objective(config, teacher, settings)
    context = int(settings.context or 0)
    needed = memory.check_fits(outline, settings, context, device)
    logger.info("Training needs %s.", needed)

    logger.info("The weights come from %s.", source or "a random draw")
    stored = _read_config(source) if source else config
    new_norms = config.sub_norms and not stored.sub_norms
    # Unpacking and calibrating need the weights at once. Otherwise FSDP may read them a shard at a time.
    place = torch.device("cpu") if new_norms or stored.ternary == "packed" else build_device(settings)
    if source:
        model = unpack(Transformer.from_pretrained(source, device=place))
    else:
        with place:
            model = Transformer(config, seed=settings.seed)
    if not model.config.ternary:
        ternarize(model, sub_norms=config.sub_norms)
        if new_norms:
            calibrate_sub_norms(model, torch.tensor(data.train[0].input_ids)[None])
    dense = Transformer.from_pretrained(teacher, device=build_device(settings)) if teacher else None
    _pin_origins(settings, source, teacher)
    return Distillation(model, dense, settings.distill) if dense else CrossEntropy(model)


def build_twin(settings: QatSettings, data: TrainingData) -> Transformer:
    """Return the model that `build_objective` starts from, left dense, as a baseline for the ternary run."""
    if source := _weights_folder(settings):
        return Transformer.from_pretrained(source)
    config = replace(_student_config(settings, data, None), ternary=None, sub_norms=False)
    return Transformer(config, seed=settings.seed)


def train(objective: CrossEntropy, data: TrainingData, settings: QatSettings) -> FitResult:
    """Call `fit` while λ, the share of the ternary weights in the forward pass, rises to 1.

    Stage 2 also saves after each shard.

    Args:
        objective: The result of `build_objective`.
        data: The result of `load_data`.
        settings: The result of `resolve`.
    """
    if isinstance(data.train, InstructionExamples):
        settings = settings.with_defaults({"val_examples": len(data.val)})
        if settings.max_steps is None and settings.extra_steps is None:
            settings = settings.replace(max_steps=settings.epochs * data.train.steps_per_epoch)
        settings = _with_lambda_steps(settings)

    def is_milestone(step: int) -> bool:
        return isinstance(data.train, InstructionExamples) and data.train.ends_shard(step)

    return fit(
        objective,
        data,
        settings,
        before_step=warm_up(objective, settings.lambda_steps or 0),
        is_milestone=is_milestone,
    )


def starting_point(source: str | Path) -> Path:
    """Return a run's best checkpoint, or the folder of any other model."""
    return model_folder(source, best=True)


def _origin(settings: QatSettings, role: origins.Role) -> Path | None:
    """Return the folder of `init` or `teacher`. A run that has begun reads its own copy of a checkpoint."""
    if not (source := getattr(settings, role)):
        return None
    record = record_if_used(run := run_of(settings))
    unchanged = record and record["settings"].get(role) == source
    return (origins.kept(run, role) if unchanged else None) or starting_point(source)


def _pin_origins(settings: QatSettings, source: Path | None, teacher: Path | None) -> None:
    """Keep the weights that a run begins from and learns from, which their own runs may prune."""
    run = run_of(settings)
    if processes.rank():
        return
    if source and not run.checkpoints():
        origins.pin(run, "init", source)
    if teacher and (not run.checkpoints() or _recorded_settings(settings).get("teacher")):
        origins.pin(run, "teacher", teacher)


def _refuse_outdated(settings: QatSettings) -> None:
    """Raise if this stage 2 began from earlier weights of its stage 1. One from an earlier release still resumes."""
    run = run_of(settings)
    if origins.is_outdated(run) and (origins.pinned(run, "init") or not resumes(settings)):
        raise ForgeError(
            f"{run.path} began from earlier weights: its stage 1 has been trained further since. Rename that "
            "folder, and give this command again for a new stage 2. The renamed run can still be resumed."
        )


def _recorded_settings(settings: QatSettings) -> dict[str, Any]:
    """Return the settings that the run in `run_dir` has stored, if it has a checkpoint."""
    run = run_of(settings)
    return (run.record() or {}).get("settings", {}) if run.checkpoints() else {}


def _meta_objective(config: ModelConfig, teacher: Path | None, settings: QatSettings) -> CrossEntropy:
    """Build the objective on the meta device, to estimate its memory."""
    with torch.device("meta"):
        if teacher:
            return Distillation(Transformer(config), Transformer(_read_config(teacher)), settings.distill)
        return CrossEntropy(Transformer(config))


def _with_gpu_batch_size(settings: QatSettings, source: Path | None) -> QatSettings:
    """Split a preset's step into the largest micro-batches that suit the GPU."""
    if (device := hardware.pick_device(settings.device)).type != "cuda":
        return settings
    config = replace(_read_config(source) if source else model_config(settings), ternary="latent")
    outline = _meta_objective(config, _origin(settings, "teacher"), settings)
    size = memory.largest_batch_size(outline, settings, int(settings.context or 0), device)
    return settings.replace(batch_size=size, grad_accum=settings.examples_per_step // size)


def _with_lambda_steps(settings: QatSettings) -> QatSettings:
    """Default `lambda_steps` to a fifth of the run, and at most `LONGEST_WARM_UP`."""
    if settings.lambda_steps is not None:
        return settings
    length = settings.schedule_steps or settings.max_steps or settings.extra_steps or math.inf
    return settings.replace(lambda_steps=int(min(length / 5, LONGEST_WARM_UP)))


def _pinned_teacher(settings: QatSettings) -> str:
    """Return the teacher as a checkpoint rather than a run, so that it stays the same if its run continues."""
    before = _recorded_settings(settings).get("teacher")
    teacher = absolute_source(str(settings.teacher or settings.init), before)
    if not Path(teacher).is_absolute():  # a name on the Hub
        return teacher
    if before and (teacher == before or Path(before).parent == Run(teacher).checkpoints_dir):
        return before  # even if it has been pruned: the run has a copy
    # The teacher's run may have moved since, and its best checkpoint may have changed.
    if before and (same_step := Run(teacher).checkpoints_dir / Path(before).name).is_dir():
        return str(same_step)
    return str(starting_point(teacher))


def _check_same_teacher(settings: QatSettings, teacher: Path) -> None:
    """Raise if a resumed run began with other teacher weights than those in `teacher`."""
    run, before = run_of(settings), _recorded_settings(settings).get("teacher")
    if not before:
        return
    # Earlier releases did not always record more than the path.
    expected = origins.pinned(run, "teacher") or find_model(before, best=True).fingerprint
    if find_model(teacher).fingerprint != expected:
        raise ForgeError(
            f"{run.path} was trained with another teacher than {teacher}. Give the one that it began with, "
            f"or choose a new {run.chosen_by}."
        )


def _holds_stage_1(folder: Path) -> bool:
    record = Run(folder).record()
    return record["settings"].get("stage") == 1 if record else (folder / STAGE_2_DIR).is_dir()


def _weights_folder(settings: QatSettings) -> Path | None:
    """Return the folder to read the weights from: the resumed run's checkpoint, else `init`, else None."""
    if checkpoint := resumed_checkpoint(settings):
        return checkpoint
    source = _origin(settings, "init")
    if settings.stage == 2 and not settings.random_init and not (source and _can_begin_stage_2(source)):
        raise ForgeError(
            f"Stage 2 starts from stage 1, and {source or settings.run_dir} holds no ternary model. Run stage 1 "
            "or `forge-lab tune --full` first and give its folder as init, or set random_init."
        )
    return source


def _can_begin_stage_2(folder: Path) -> bool:
    """Return whether a model is ternary, or was tuned to chat, as its chat template shows."""
    return bool(_read_config(folder).ternary or _chat_template(folder))


def _chat_template(folder: Path) -> Any:
    tokenizer = tokenizer_in(folder)
    return tokenizer and tokenizer.config.get("chat_template")


def _with_template_of(model: Path, tokenizer: Tokenizer) -> Tokenizer:
    """Return `tokenizer` with the model's chat template, which the tokenizer of plain text shards may lack."""
    if template := _chat_template(model):
        tokenizer = copy.copy(tokenizer)
        tokenizer.config["chat_template"] = template
    return tokenizer


def _read_config(folder: Path) -> ModelConfig:
    config = ModelConfig.from_pretrained(folder)
    if config.bidirectional:
        raise ForgeError(f"{folder} is a diffusion model. Ternary training takes an autoregressive one.")
    return config


def _student_config(settings: QatSettings, data: TrainingData, source: Path | None) -> ModelConfig:
    """Return the ternary model's config: that of `source`, or the shape in `settings` for random weights."""
    if source:
        config = _read_config(source)
        if not settings.init:  # `source` is the checkpoint of a run that began with random weights
            check_config_file(settings, config)
        named = model_config(settings) if settings.init and settings.config else config
        if (named.hidden_size, named.num_hidden_layers) != (config.hidden_size, config.num_hidden_layers):
            raise ForgeError(
                f"{source} brings its own shape, which is not {settings.config}. Leave config out."
            )
    else:
        config = model_config(
            settings,
            vocab_size=data.vocab_size,
            max_position_embeddings=settings.context,
            eos_token_id=data.tokenizer.eos_id if data.tokenizer else None,
        )
    if config.ternary and settings.sub_norms and not config.sub_norms:
        raise ForgeError(
            f"{source} was made ternary without sub_norms. Leave them off, or start from a dense model."
        )
    return replace(config, ternary="latent", sub_norms=config.sub_norms or settings.sub_norms)


def _check_settings(settings: QatSettings) -> None:
    if settings.init and settings.random_init:
        raise ForgeError("init and random_init both say where the weights come from. Leave one out.")
    if settings.init and (names := [name for name in settings.shape_given() if name != "config"]):
        raise ForgeError(f"init brings its own shape. Leave out {', '.join(names)}, or init.")
    if settings.distill and not (settings.teacher or settings.init):
        raise ForgeError("distill needs a model to learn from. Give init or teacher.")
    if settings.teacher and not settings.distill:
        raise ForgeError("A teacher has no effect while distill is 0. Set distill, for example to 0.5.")
    if settings.stage == 1 and settings.epochs != 1:
        raise ForgeError("epochs is for stage 2. Give stage 1 its length with max_steps.")
