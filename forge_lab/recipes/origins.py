"""The weights that a run began from: keeping them from pruning, and noticing when their run has better ones."""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from forge_lab.checksums import STATE_FILE
from forge_lab.errors import ForgeError
from forge_lab.models.files import ModelFiles
from forge_lab.runs import STAGE_2_DIR, Run
from forge_lab.storage import atomic_folder, read_json, write_json
from forge_lab.training.checkpoints import best_checkpoint
from forge_lab.training.resume import record_if_used

Role = Literal["init", "teacher"]


def keep_base_in(run: Run, base: ModelFiles) -> ModelFiles:
    """Hard-link or copy `base` into `run` if it is a checkpoint, which its own run may delete later."""
    if not (base.folder / STATE_FILE).is_file():
        return base
    folder = _copy_folder(run, base.fingerprint)
    try:
        if not folder.exists():
            with atomic_folder(folder) as aside:
                ignore = shutil.ignore_patterns("optimizer*", "objective*", STATE_FILE)
                shutil.copytree(
                    base.folder, aside, ignore=ignore, copy_function=_link_or_copy, dirs_exist_ok=True
                )
    except OSError as error:
        if not folder.exists():  # else another rank came first
            raise ForgeError(f"Cannot copy the base to {folder} ({error}). Make room on the disk.") from None
    return ModelFiles.open(folder)


def pin(run: Run, role: Role, folder: Path) -> None:
    """Record the model in `folder` as the run's `init` or `teacher`, and keep it. A begun run keeps its first."""
    model, known = ModelFiles.open(folder), pinned(run, role)
    if known in (None, model.fingerprint) or not (record_if_used(run) or run.status()["state"] == "running"):
        run.path.mkdir(parents=True, exist_ok=True)
        keep_base_in(run, model)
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


def is_outdated(run: Run) -> bool:
    """Return whether `run` is the stage 2 in a stage 1's folder, and began from weights that are no longer its best."""
    first = Run(run.path.absolute().parent.resolve())
    with suppress(ForgeError):  # a stage 1 that is damaged or has no checkpoint has nothing better
        record = record_if_used(run) if run.path.name == STAGE_2_DIR else None
        if record and record["settings"].get("init") == str(first.path):
            best = ModelFiles.open(best_checkpoint(first))
            if began := pinned(run, "init"):
                return began != best.fingerprint
            # Earlier releases pinned nothing.
            return first.status().get("started", 0) > run.status().get("started", math.inf)
    return False


def _copy_folder(run: Run, fingerprint: str) -> Path:
    return run.path / f"base_{fingerprint[:8]}"


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
