"""Files that survive a crash: atomic writes, locks and versioned JSON."""

import errno
import fcntl
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from forge_lab.errors import ForgeError, NewerFormatError

PARTIAL = ".partial"
LOCK = ".lock"
_DEEPEST = 50  # levels of nesting; code that recurses into a value must not run out of stack


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` once it is complete and on the disk."""
    temporary = path.with_name(path.name + PARTIAL)
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, *, last: str | None = None) -> Iterator[Path]:
    """Yield an empty folder whose content appears at `path` once it is complete and on the disk.

    After an exception `path` is as it was. A killed process leaves only a folder named `*.partial`.

    Args:
        path: A new folder appears by one rename. One that exists is kept, because it may be a mount point or
            the working directory: the files are renamed into it one by one, replacing those of the same name.
        last: The file that is renamed last into an existing folder, so that it marks the content as complete.
    """
    path = path.resolve()
    if path.exists() and not path.is_dir():
        raise ForgeError(f"{path} is a file. Give the path of a folder.")
    existed = path.exists()
    temporary = (path if existed else path.parent) / f"{path.name[:50]}.{uuid.uuid4().hex[:8]}{PARTIAL}"
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            if not written.is_symlink():
                fsync(written)
        if existed:
            _move_into(temporary, path, last)
        else:
            temporary.rename(path)
            fsync(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _move_into(source: Path, target: Path, last: str | None = None) -> None:
    """Rename the contents of `source` into `target`, merging subfolders. The file named `last` goes last."""
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == last):
        destination = target / entry.name
        if all(path.is_dir() and not path.is_symlink() for path in (entry, destination)):
            _move_into(entry, destination)
        else:
            entry.replace(destination)
    fsync(target)


def fsync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path, remedy: str = "Restore it from a copy.") -> dict[str, Any]:
    """Read a JSON object. `remedy` ends the error message if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ForgeError(f"{path} is missing. {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise ForgeError(f"{path} is not valid JSON ({error}). {remedy}") from None
    if not isinstance(content, dict):
        raise ForgeError(f"{path} should hold a JSON object. {remedy}")
    return content


def read_versioned(path: Path, name: str, version: int, keys: Iterable[str]) -> dict[str, Any]:
    """Read a JSON file of the format `name`, in `version` or an older one, that has all of `keys`."""
    content = read_json(path)
    found = content.get("format_version")
    if content.get("format") != name or not isinstance(found, int):
        raise ForgeError(f"{path} is not a {name} file. Check the path.")
    if found > version:
        raise NewerFormatError(
            f"{path} has format version {found}, and this forge_lab reads up to {version}. Upgrade forge_lab."
        )
    if missing := [key for key in keys if key not in content]:
        raise ForgeError(f"{path} is damaged: it lacks {', '.join(missing)}. Restore it from a copy.")
    return content


def check_types(path: Path, content: dict[str, Any], types: Mapping[str, Any], remedy: str) -> None:
    """Refuse the `content` of one of our files if it has a value that we would not have written.

    `types` maps a key to its type, or to such a mapping for an object. Any key may be absent.
    """
    for key, value in content.items():
        if not _fits(value, types.get(key, object)):
            raise ForgeError(f"{path} is damaged: its {key!r} is not valid. {remedy}")


def is_number(value: object) -> bool:
    """Return whether a stored value is a finite float, or an integer that fits in 64 bits."""
    return (isinstance(value, float) and math.isfinite(value)) or (type(value) is int and abs(value) < 2**64)


def _fits(value: Any, kind: Any, depth: int = 0) -> bool:
    inner = kind if isinstance(kind, dict) else {}
    if depth > _DEEPEST or not isinstance(value, dict if inner else kind):
        return False
    if isinstance(value, (dict, list)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return all(_fits(item, inner.get(key, object), depth + 1) for key, item in items)
    is_bounded = isinstance(value, float) or (type(value) is int and kind is not object)
    return not is_bounded or is_number(value)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create `folder` and lock it against other processes. Raise if one already holds the lock.

    A POSIX record lock dies with its process and, unlike `flock`, is not inherited by forked workers.
    """
    if folder.exists() and not folder.is_dir():
        raise ForgeError(f"{folder} is a file. Give the path of a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK).open("a") as file:
        lock_file(file, folder)
        yield


def lock_file(file: IO[Any], name: Path) -> None:
    """Lock an open file until it is closed. Raise if another process holds the lock, and so is writing to `name`."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise ForgeError(
                f"Another process is writing to {name}. Wait for it, stop it, or choose another."
            ) from None
        if error.errno not in (errno.ENOLCK, errno.ENOSYS):  # some cluster file systems have no locks
            raise
