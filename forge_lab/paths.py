"""What a path refers to: a folder that has moved, a name on the Hub, a Git LFS pointer, or the user's cache."""

import errno
import os
import re
from pathlib import Path

from forge_lab.errors import ForgeError


def user_path(path: str | Path) -> Path:
    """Return a path as the user typed it, with `~` expanded. As in a shell, an unknown `~name` is a plain name.

    Raises `ForgeError` for one that no file can have, since pathlib would raise something else wherever it is used.
    """
    try:
        expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown name)
        expanded.stat()
    except (ValueError, OSError) as error:
        if isinstance(error, ValueError) or error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            reason = getattr(error, "strerror", error)
            raise ForgeError(f"{str(path)[:200]!r} cannot be a path ({reason}). Give another.") from None
    return expanded


def relocate(stored: str, old: str | Path, new: Path) -> str:
    """Follow a stored path after the folder that stored it was moved or copied from `old` to `new`.

    Returns the path that lies relative to `new` as `stored` did to `old`, if it exists. Otherwise the target did not
    move with the folder, or `stored` is a name on the Hub, and it is returned unchanged.
    """
    if not (Path(stored).is_absolute() and Path(old).is_absolute()) or "\0" in stored:
        return stored
    moved = os.path.normpath(new.resolve() / os.path.relpath(stored, old))
    return os.path.realpath(moved) if os.path.exists(moved) else stored  # noqa: PTH110 (Path.exists can raise)


def cache_folder() -> Path:
    """Return the folder for what is kept between processes, and can be computed again."""
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "forge_lab"


def looks_like_hub_name(source: str) -> bool:
    """Return whether `source` has the form `owner/name`, with no folder `owner` or file suffix to make it a path."""
    path = Path(source)
    named = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) is not None
    return named and not path.parent.exists() and path.suffix not in (".txt", ".json", ".jsonl", ".gz")


def refuse_pointer(path: Path, head: bytes) -> None:
    """Raise if `head`, the first bytes of `path`, is the text that Git leaves in place of a file without LFS."""
    if head.startswith(b"version https://git-lfs"):
        raise ForgeError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
