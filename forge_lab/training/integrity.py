"""Falling back to a run's newest checkpoint that is intact."""

import functools
import itertools
import logging
from pathlib import Path

from forge_lab.checksums import find_damage
from forge_lab.errors import ForgeError
from forge_lab.runs import Run

logger = logging.getLogger(__name__)


def latest_valid_checkpoint(run: Run, *, weights_only: bool = False) -> Path | None:
    """Return the newest undamaged checkpoint, and warn of each newer one that is damaged.

    Returns None if the run has no checkpoint, and raises if all are damaged. `weights_only` skips the
    optimizer's files.
    """
    problems: list[str] = []
    for folder in reversed(run.checkpoints()):
        if not (problem := find_damage(folder, weights_only=weights_only)):
            for passed_over in problems:
                warn_once(f"{passed_over} Falling back to {folder}.")
            return folder
        problems.append(problem)
    if problems:
        raise ForgeError(
            f"{problems[0]} {run.path} has no whole checkpoint to fall back to. Restore the file from a copy, "
            f"or choose a new {run.chosen_by}."
        )
    return None


def set_aside_after(run: Run, checkpoint: Path) -> None:
    """Rename the damaged checkpoints that follow a valid one, since their steps will be saved again."""
    folders = run.checkpoints()
    for folder in folders[folders.index(checkpoint) + 1 :]:
        names = (folder.with_name(f"{folder.name}.damaged{n or ''}") for n in itertools.count())
        kept = folder.rename(next(name for name in names if not name.exists()))
        logger.warning("The damaged checkpoint is kept as %s.", kept)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
