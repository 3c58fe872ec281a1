"""The model that a run starts from: loading it, keeping it from pruning, and noticing when its run has a better one."""

import copy
import functools
import glob
import math
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from forge_lab.checksums import STATE_FILE
from forge_lab.errors import ForgeError
from forge_lab.models import Transformer, as_model
from forge_lab.models.custom_modules import BUILT_FROM
from forge_lab.models.files import ModelFiles
from forge_lab.models.interface import Builder, WrappedModel, apply_builder
from forge_lab.models.own_model import load_built
from forge_lab.models.ternary import unpack
from forge_lab.recipes.modern import embedding_lr_for
from forge_lab.recipes.shape import stored_shape
from forge_lab.runs import STAGE_2_DIR, Run
from forge_lab.settings import TrainSettings
from forge_lab.storage import atomic_folder, read_json, write_json
from forge_lab.training.checkpoints import best_checkpoint
from forge_lab.training.parallel import build_device
from forge_lab.training.resume import record_if_used, recorded_settings

Role = Literal["init", "teacher"]
T = TypeVar("T", bound=TrainSettings)


def load(folder: Path, settings: TrainSettings, build: Builder | None = None, *, lazily: bool = True) -> Any:
    """Load a model for training. A packed ternary one is unpacked.

    Args:
        folder: A checkpoint, or a model's folder.
        settings: The run's settings.
        build: Builds the model that `folder` holds. If no builder made that model, it is given to `build` to change.
        lazily: Under FSDP, leave the weights to be read a shard at a time. Turn it off to edit them first.
    """
    if is_own(folder) or (build and was_built(folder)):
        return unpack(load_built(folder, build))
    at_once = build or not lazily or stored_shape(folder).ternary == "packed"
    device = "cpu" if at_once else build_device(settings)
    standard = functools.cache(lambda: unpack(Transformer.from_pretrained(folder, device=device)))
    model = built(build, standard, settings.seed)
    if not standard.cache_info().misses:  # `build` made its own model, which lacks the weights
        as_model(model).load_weights(folder)
    return model


def is_own(folder: Path) -> bool:
    """Return whether a folder holds a model that only the user's function can build."""
    return ModelFiles.open(folder).needs_builder


def was_built(folder: Path) -> bool:
    """Return whether a user's function made the model in a folder. The result may still be a standard model."""
    files = ModelFiles.open(folder)
    return files.needs_builder or BUILT_FROM in files.stored_config()


def built(build: Builder | None, standard: Callable[[], nn.Module], seed: int) -> Any:
    """Return the standard model, or the user's. `seed` decides the weights that the user's function draws."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return apply_builder(build, standard) if build else standard()


def store(model: nn.Module, tokenizer: Any, run: Run) -> tuple[Path, Builder | None]:
    """Save a model that is in memory into `run`, so that the job can start from a folder, in any process.

    Returns that folder, and a function that builds the model if it is the user's own. The model is left as it is.
    """
    model = copy.deepcopy(model).cpu().float()
    run.path.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=run.path) as scratch:
        as_model(model).save_pretrained(aside := Path(scratch, "base"))
        if tokenizer:
            tokenizer.save_pretrained(aside)
        if not (folder := _copy_folder(run, ModelFiles.open(aside).fingerprint)).exists():
            with suppress(OSError):  # another rank came first
                aside.rename(folder)
    module = model.network if isinstance(model, WrappedModel) else model  # as the user's builder returns it
    return folder, (lambda: module) if is_own(folder) else None


def with_embedding_lr(settings: T, folder: Path) -> T:
    """Default `embedding_lr` to the rate that the run has recorded, or else to one that suits the model in `folder`."""
    if "embedding_lr" in settings.given():
        return settings
    recorded = recorded_settings(settings)
    return settings.replace(
        embedding_lr=recorded["embedding_lr"] if recorded else embedding_lr_for(folder, settings.max_lr)
    )


def keep_base_in(run: Run, base: ModelFiles, *, always: bool = False) -> ModelFiles:
    """Hard-link or copy `base` into `run` if it is a checkpoint, which its own run may delete later, or if `always`."""
    is_checkpoint = (base.folder / STATE_FILE).is_file()
    if not (always or is_checkpoint):
        return base
    # Any other folder may hold more than its model, even `run`.
    unrelated = [] if is_checkpoint else [glob.escape(p.name) for p in base.folder.iterdir() if p.is_dir()]
    folder = _copy_folder(run, base.fingerprint)
    try:
        if not folder.exists():
            with atomic_folder(folder) as aside:
                ignore = shutil.ignore_patterns("optimizer*", "objective*", STATE_FILE, *unrelated)
                shutil.copytree(
                    base.folder, aside, ignore=ignore, copy_function=_link_or_copy, dirs_exist_ok=True
                )
    except OSError as error:
        if not folder.exists():  # else another rank came first
            raise ForgeError(f"Cannot copy the base to {folder} ({error}). Make room on the disk.") from None
    return ModelFiles.open(folder)


def pin(run: Run, role: Role, folder: Path, *, always_keep: bool = False) -> None:
    """Record the model in `folder` as the run's `init` or `teacher`, and keep it. A begun run keeps its first."""
    model, known = ModelFiles.open(folder), pinned(run, role)
    if known in (None, model.fingerprint) or not (record_if_used(run) or run.status()["state"] == "running"):
        run.path.mkdir(parents=True, exist_ok=True)
        keep_base_in(run, model, always=always_keep)
        if known != model.fingerprint:
            write_json(run.path / f"{role}.json", {"fingerprint": model.fingerprint})


def pinned(run: Run, role: Role) -> str | None:
    """Return the fingerprint that `pin` recorded, or None."""
    path = run.path / f"{role}.json"
    return read_json(path, "Delete it.").get("fingerprint") if path.is_file() else None


def kept(run: Run, role: Role) -> Path | None:
    """Return the run's own copy of the checkpoint that `pin` recorded, or None."""
    fingerprint = pinned(run, role)
    return folder if fingerprint and (folder := _copy_folder(run, fingerprint)).is_dir() else None


def began_from(run: Run, checkpoint: Path) -> bool:
    """Return whether `run` began from this checkpoint. If it pinned no weights, whether the checkpoint is older."""
    if fingerprint := pinned(run, "init"):
        return fingerprint == ModelFiles.open(checkpoint).fingerprint
    trainer = Run(checkpoint.parent.parent)
    return trainer.status().get("started", 0) <= run.status().get("started", math.inf)


def is_outdated(run: Run) -> bool:
    """Return whether `run` is the stage 2 in a stage 1's folder, and began from weights that are no longer its best."""
    first = Run(run.path.absolute().parent.resolve())
    with suppress(ForgeError):  # a stage 1 that is damaged or has no checkpoint has nothing better
        record = record_if_used(run) if run.path.name == STAGE_2_DIR else None
        if record and record["settings"].get("init") == str(first.path):
            return not began_from(run, best_checkpoint(first))
    return False


def _copy_folder(run: Run, fingerprint: str) -> Path:
    return run.path / f"base_{fingerprint[:8]}"


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
