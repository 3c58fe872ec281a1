"""A checkpoint's record of its own files, and the check against it that precedes every load."""

import functools
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from forge_lab.errors import ForgeError, NewerFormatError
from forge_lab.storage import check_types, read_json, read_versioned
from forge_lab.upgrade import upgrade

FORMAT = "forge_lab.checkpoint"
FORMAT_VERSION = 1
STATE_FILE = "training_state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
_CONFIGS = ("config.json", "adapter_config.json")
_STATE_KEYS = ("loss_scaler", "step", "elapsed_s", "dropped_steps", "val_loss")
_STATE_TYPES = {
    "loss_scaler": dict,
    "step": int,
    "elapsed_s": int | float,
    "dropped_steps": int,
    "val_loss": int | float | None,
    "tokens": int | None,
    "files": dict,
}


def read_state(folder: Path) -> dict[str, Any]:
    """Read a checkpoint's training_state.json."""
    state = read_versioned(folder / STATE_FILE, FORMAT, FORMAT_VERSION, _STATE_KEYS)
    check_types(folder / STATE_FILE, state, _STATE_TYPES, "Restore it from a copy.")
    return upgrade("checkpoint", state)


def stored_code(folder: Path) -> dict[str, str]:
    """Return the description of the user's code that trained a checkpoint. Any other folder has none."""
    return (_is_checkpoint(folder) and read_state(folder).get("code")) or {}


def list_files(folder: Path) -> dict[str, int | None]:
    """Map each file's name to its CRC-32, or to None if it holds no tensors: those files may be edited."""
    paths = sorted(path for path in folder.iterdir() if path.is_file())
    with ThreadPoolExecutor() as pool:
        sums = pool.map(lambda path: _crc32(path) if path.suffix in (".safetensors", ".pt") else None, paths)
    return {path.name: crc for path, crc in zip(paths, sums, strict=True)}


def refuse_damaged(path: Path) -> None:
    """Raise `ForgeError` if `path` is a damaged checkpoint, a file in one, or a folder of links into one."""
    files = path.glob("*.safetensors") if path.is_dir() else [path]
    for folder in {path.resolve(), *(file.resolve().parent for file in files)}:
        if _is_checkpoint(folder) and (problem := find_damage(folder, weights_only=True)):
            raise ForgeError(
                f"{problem} Restore it from a copy, or use another checkpoint. If you changed it on purpose, "
                f"remove `files` from {STATE_FILE}."
            )


def find_damage(folder: Path, *, weights_only: bool = False) -> str | None:
    """Describe a checkpoint's first damaged file, or return None. `weights_only` skips what only a resume reads."""
    path = folder / STATE_FILE
    try:
        if weights_only and not path.exists():
            return None
        for name, crc in (read_state(folder).get("files") or dict.fromkeys(_essential_files(folder))).items():
            path = folder / Path(name).name
            if weights_only and name.startswith(("optimizer", "objective")):
                continue
            status = path.stat()
            if problem := _check_file(path, crc, (status.st_ino, status.st_size, status.st_ctime_ns)):
                return problem
    except (NewerFormatError, PermissionError):
        raise
    except (ForgeError, SafetensorError, OSError, ValueError, TypeError):
        return f"{path} is {'damaged' if os.path.exists(path) else 'missing'}."  # noqa: PTH110 (Path can raise)
    return None


def is_plain_checkpoint(folder: Path) -> bool:
    """Return whether the folder is a checkpoint without a config."""
    return _is_checkpoint(folder) and not any((folder / name).exists() for name in _CONFIGS)


def _is_checkpoint(folder: Path) -> bool:
    """Return whether the folder has our training state. Other software uses the same file name."""
    try:
        state = read_json(folder / STATE_FILE)
    except (ForgeError, OSError):
        return (folder / STATE_FILE).exists()
    return state.get("format") == FORMAT or "loss_scaler" in state


def _essential_files(folder: Path) -> list[str]:
    """Return what a checkpoint that lists no `files` must hold."""
    kind = "adapter_" if any(folder.glob("adapter_*")) else ""
    stems = (f"{kind}model", "optimizer")
    parts = [
        [path.name for path in folder.glob(f"{stem}-*.safetensors")] or [f"{stem}.safetensors"]
        for stem in stems
    ]
    return [f"{kind}config.json", *parts[0], *parts[1]]


@functools.cache  # a job asks several times before it starts
def _check_file(path: Path, crc: int | None, _stamp: object) -> str | None:
    if path.suffix == ".json":
        read_json(path)
    elif path.suffix == ".safetensors":
        with safe_open(path, "np"):  # checks the header
            pass
    return None if crc is None or _crc32(path) == crc else f"{path} has changed since it was saved."


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            crc = zlib.crc32(block, crc)
    return crc
