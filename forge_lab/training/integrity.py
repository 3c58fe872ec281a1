"""Detecting damaged checkpoints, and falling back to the newest one that is intact."""

import functools
import itertools
import logging
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from forge_lab.errors import ForgeError, NewerFormatError
from forge_lab.runs import Run
from forge_lab.storage import read_json, read_versioned

logger = logging.getLogger(__name__)
FORMAT = "forge_lab.checkpoint"
FORMAT_VERSION = 1
STATE_FILE = "training_state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
_STATE_KEYS = ("loss_scaler", "step", "elapsed_s", "dropped_steps", "val_loss")
_DEFAULT_FILES = ("config.json", "model.safetensors", OPTIMIZER_FILE)  # if the state lists no `files`


def read_state(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's training_state.json."""
    return read_versioned(folder / STATE_FILE, FORMAT, FORMAT_VERSION, _STATE_KEYS)


def list_files(folder: Path) -> dict[str, int | None]:
    """Map each file's name to its CRC-32, or to None if it holds no tensors: those files may be edited."""
    paths = sorted(path for path in folder.iterdir() if path.is_file())
    with ThreadPoolExecutor() as pool:
        sums = pool.map(lambda path: _crc32(path) if path.suffix in (".safetensors", ".pt") else None, paths)
    return {path.name: crc for path, crc in zip(paths, sums, strict=True)}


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


def find_damage(folder: Path, *, weights_only: bool = False) -> str | None:
    """Describe a checkpoint's first damaged file, or return None. `weights_only` skips the optimizer's files."""
    # A job asks several times before it starts. The answer is cached until a file's size or time changes.
    stamp = tuple((path, *_stamp(path)) for path in sorted(folder.glob("*")))
    return _check_files(folder, stamp, weights_only)


def set_aside_after(run: Run, checkpoint: Path) -> None:
    """Rename the damaged checkpoints that follow a valid one, since their steps will be saved again."""
    folders = run.checkpoints()
    for folder in folders[folders.index(checkpoint) + 1 :]:
        names = (folder.with_name(f"{folder.name}.damaged{n or ''}") for n in itertools.count())
        kept = folder.rename(next(name for name in names if not name.exists()))
        logger.warning("The damaged checkpoint is kept as %s.", kept)


@functools.cache
def _check_files(folder: Path, _stamp: object, weights_only: bool) -> str | None:
    path = folder / STATE_FILE
    try:
        files = _stored_checksums(folder) if path.exists() or not weights_only else {}
        for name, crc in files.items():
            path = folder / Path(name).name
            if name.startswith("optimizer") and weights_only:
                continue
            if path.suffix == ".json":
                read_json(path)
            elif path.suffix == ".safetensors":
                with safe_open(path, "np"):  # checks the header
                    pass
            if crc is not None and _crc32(path) != crc:
                return f"{path} has changed since it was saved."
    except (NewerFormatError, PermissionError):
        raise
    except (ForgeError, SafetensorError, OSError):
        return f"{path} is {'damaged' if path.exists() else 'missing'}."
    return None


def _stored_checksums(folder: Path) -> dict[str, int | None]:
    files = read_state(folder).get("files")
    return files if isinstance(files, dict) else dict.fromkeys(_DEFAULT_FILES)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_size, status.st_ctime_ns


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
