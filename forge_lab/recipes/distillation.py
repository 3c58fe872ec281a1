"""The teacher of a pretraining, QAT or tuning run: finding it, checking it, loading it, and fading it out."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from forge_lab.data.examples import TrainingData
from forge_lab.data.tokenizer import extends, tokenizer_in
from forge_lab.errors import ForgeError
from forge_lab.hardware import processes
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.adapter import Adapter
from forge_lab.models.causal import longest_context, read_config
from forge_lab.models.files import ModelFiles
from forge_lab.models.interface import Builder
from forge_lab.recipes import origins
from forge_lab.recipes.loading import (
    absolute_source,
    base_of,
    find_model,
    load_causal,
    model_folder,
    origin_folder,
    own_config,
)
from forge_lab.recipes.shape import stored_shape
from forge_lab.runs import Run, run_of
from forge_lab.settings import PretrainSettings, QatSettings, TrainSettings, TuneSettings
from forge_lab.training import CrossEntropy, Distillation, FitResult, fit
from forge_lab.training.objectives import as_objective, balances_experts
from forge_lab.training.plan import make_plan
from forge_lab.training.resume import recorded_settings

Hook = Callable[[int], Mapping[str, float]]
Taught = PretrainSettings | QatSettings | TuneSettings
T = TypeVar("T", PretrainSettings, TuneSettings)
DENSE_SHARE = 0.5  # the default `distill` of a dense student


def with_teacher(settings: T) -> T:
    """Pin the teacher of `pretrain` or `tune`, and default `distill`. Without one, return `settings` as they are."""
    if not settings.teacher:
        if settings.distill or settings.distill_steps:
            raise ForgeError("distill needs a model to learn from. Give teacher.")
        return settings
    if (recorded := recorded_settings(settings)) and not recorded.get("teacher"):
        run = run_of(settings)
        raise ForgeError(
            f"{run.path} began without a teacher. Leave it out, or choose a new {run.chosen_by}."
        )
    settings = settings.with_defaults({"distill": DENSE_SHARE})
    return settings.replace(teacher=pinned_name(settings, str(settings.teacher)))


def pinned_name(settings: Taught, source: str) -> str:
    """Return the teacher as a checkpoint rather than a run, so that it stays the same if its run continues."""
    before = recorded_settings(settings).get("teacher")
    teacher = absolute_source(source, before)
    if not Path(teacher).is_absolute():  # a name on the Hub
        return teacher
    if before and (teacher == before or Path(before).parent == Run(teacher).checkpoints_dir):
        return before  # even if it has been pruned: the run has a copy
    # The teacher's run may have moved since, and its best checkpoint may have changed.
    if before and (same_step := Run(teacher).checkpoints_dir / Path(before).name).is_dir():
        return str(same_step)
    return str(model_folder(teacher, best=True))


def check_teacher(settings: Taught, data: TrainingData) -> None:
    """Raise if the teacher cannot read `data`, or is not the one that the run began with. Loads no weights."""
    if not (settings.teacher and settings.distill):
        return
    run, files, name = run_of(settings), _files(settings), settings.teacher
    if before := recorded_settings(settings).get("teacher"):
        if files.fingerprint != (origins.pinned(run, "teacher") or find_model(before, best=True).fingerprint):
            raise ForgeError(
                f"{run.path} was trained with another teacher than {name}. Give the one that it began with, "
                f"or choose a new {run.chosen_by}."
            )
        return
    base = base_of(Adapter.open(files.folder)) if files.is_adapter else files
    if config := _shape(base):
        if config.bidirectional:
            raise ForgeError(f"{name} is a diffusion model. Give a teacher that predicts the next token.")
        size, context = config.vocab_size, config.max_position_embeddings
    if not config or files.is_adapter:
        theirs = read_config(base, _trusted(settings))
        size, context = theirs.get_text_config().vocab_size, longest_context(theirs)
    remedy = "Give a teacher with the student's tokenizer."
    tokenizer = tokenizer_in(files.folder, _trusted(settings)) or tokenizer_in(
        base.folder, _trusted(settings)
    )
    if tokenizer and data.tokenizer:
        if not extends(tokenizer, data.tokenizer):
            raise ForgeError(f"The teacher, {name}, has another vocabulary than the student. {remedy}")
        data.tokenizer.check_embedding(_inputs(settings, data), size, name)
    elif size != data.vocab_size:  # only the tokenizers could show that the difference is padding
        raise ForgeError(f"The teacher has {size:,} token ids and the student {data.vocab_size:,}. {remedy}")
    if any(len(ids) > context for ids in _inputs(settings, data)):
        raise ForgeError(f"The teacher, {name}, takes {context:,} tokens. Set context to that, or less.")


def outline(student: ModelConfig, settings: Taught) -> CrossEntropy:
    """Build the objective on the meta device, to estimate its memory. `fit` counts a teacher of another family."""
    teacher = _shape(_files(settings)) if settings.teacher and settings.distill else None
    with torch.device("meta"):
        model = Transformer(student)
        return Distillation(model, Transformer(teacher), settings.distill) if teacher else CrossEntropy(model)


def load_teacher(settings: Taught, build: Builder | None = None) -> nn.Module:
    """Load the teacher in fp32. `build` is the student's, and is used only if the teacher needs one."""
    files = ModelFiles.open(str(origin_folder(settings, "teacher")))
    if files.needs_builder:  # copied, because `build` may return the same module for the student
        return copy.deepcopy(origins.load(files.folder, settings, build))
    if own_config(files):
        return origins.load(files.folder, settings)
    return load_causal(files, torch.device("cpu"), _trusted(settings), to_export=torch.float32)[0]


def keep_teacher(settings: Taught, *, always: bool = False) -> None:
    """Record the teacher's fingerprint, and keep its weights if its own run may prune them, or `always`."""
    run = run_of(settings)
    if not processes.rank() and (not run.checkpoints() or recorded_settings(settings).get("teacher")):
        origins.pin(run, "teacher", Path(str(origin_folder(settings, "teacher"))), always_keep=always)


def fading(objective: nn.Module, settings: Taught, hook: Hook = lambda step: {}) -> Hook:
    """Return a `before_step` for `fit` that calls `hook`, and lowers the teacher's share to 0 over `distill_steps`.

    At a constant share, a teacher that the student has overtaken would hold it back for good.
    """
    if not (isinstance(objective, Distillation) and (steps := settings.distill_steps)):
        return hook

    @wraps(hook)  # so that `fit` still notices an edit to the user's hook
    def before_step(step: int) -> Mapping[str, float]:
        share = settings.distill * max(1 - step / steps, 0)
        objective.share = share and torch.full((), share, device=next(objective.parameters()).device)
        return {"distill": share, **hook(step)}

    return before_step


def train(
    objective: nn.Module,
    data: TrainingData,
    settings: TrainSettings,
    build: Builder | None = None,
    **options: Any,
) -> FitResult:
    """Call `fit` with `options`. If resolved `settings` name a teacher, it is loaded, and the model learns from it."""
    if not (isinstance(settings, Taught) and settings.teacher and settings.distill):
        return fit(objective, data, settings, **options)
    objective = as_objective(objective)
    if not isinstance(objective, Distillation):
        if type(objective).forward is not CrossEntropy.forward:
            raise ForgeError("Your loss takes the place of distillation. Leave teacher out.")
        if balances_experts(objective):
            raise ForgeError("Distillation leaves out the experts' balancing loss. Set balance_weight to 0.")
        check_teacher(settings, data)
        make_plan(settings, data)  # refuses a run_dir before anything is put there
        objective = Distillation(objective.model, load_teacher(settings, build), settings.distill)
        keep_teacher(settings)
    hook = fading(objective, settings, options.pop("before_step", lambda step: {}))
    return fit(objective, data, settings, before_step=hook, **options)


def _files(settings: Taught) -> ModelFiles:
    """Return the teacher's files. Of one on the Hub, no weights are fetched."""
    source = str(settings.teacher)
    return ModelFiles.open(str(origin_folder(settings, "teacher")) if Path(source).is_absolute() else source)


def _shape(files: ModelFiles) -> ModelConfig | None:
    return stored_shape(files.folder) if files.needs_builder else own_config(files)


def _inputs(settings: Taught, data: TrainingData) -> Iterable[np.ndarray]:
    """Yield the ids of every example of tuning. Shards are too large for that, and one example stands for them."""
    for index in range(len(data.train) if isinstance(settings, TuneSettings) else 1):
        yield data.train[index].input_ids


def _trusted(settings: Taught) -> bool:
    return isinstance(settings, TuneSettings) and settings.trust_remote_code
