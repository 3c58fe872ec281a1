"""Detecting a token file's format from its content."""

import re
from collections.abc import Callable
from pathlib import Path

from forge_lab.data.formats import flat, matrices, megatron, ndlist, torch_lists
from forge_lab.data.formats.token_file import TokenFile, damaged
from forge_lab.errors import ForgeError
from forge_lab.paths import refuse_pointer

# In order of preference, for a shard that a folder holds in several formats.
_READERS: dict[str, Callable[[Path], TokenFile]] = {
    "megatron": megatron.read_megatron,
    "npy": matrices.read_npy,
    "ndlist": ndlist.read_ndlist,
    "llm.c": flat.read_llmc,
    "nanogpt": flat.read_nanogpt,
    "safetensors": matrices.read_safetensors,
    "npz": matrices.read_npz,
    "pt": torch_lists.read_torch_lists,
}
IN_MEMORY = ("safetensors", "npz", "pt")  # the others are memory-mapped
FORMATS = tuple(_READERS)


def open_token_file(path: Path) -> TokenFile:
    """Open a shard in any format. For a shard of several files, `path` may be any of them."""
    path = main_file_of(path)
    if (format := format_of(path)) is not None:
        return _READERS[format](path)
    if not path.is_file():
        raise ForgeError(f"{path} is missing. Copy it back, or convert the source again.")
    refuse_pointer(path, _head(path))
    if _head(path).startswith(b"\x80"):
        raise ForgeError(
            f"{path} is a bare pickle, as torch wrote before 1.6. Save it again with a newer torch."
        )
    raise damaged(path, "it does not begin as any known format of token shards does")


def format_of(path: Path) -> str | None:
    """Return the format of a token file, or None for any other file."""
    path = main_file_of(path)
    head = _head(path)
    if head.startswith(megatron.MAGIC) or (path.suffix == ".idx" and path.with_suffix(".bin").is_file()):
        return "megatron"
    if head.startswith(b"\x93NUMPY") or path.name.endswith(matrices.IDS):
        return "npy"
    if head[4:].startswith(ndlist.MAGIC):
        return "ndlist"
    if head[:4] in flat.LLMC:
        return "llm.c"
    if head.startswith(b"PK\x03\x04"):  # a zip archive, whose first member's name follows its header
        first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "npz" if first.endswith(b".npy") else "pt" if first.endswith(b".pkl") else None
    if head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    # nanoGPT's files have no header. They are whatever else is called .bin and is not plainly text or Parquet.
    plain = re.fullmatch(rb"[\t\n\r -~]{16,}", head) or head.startswith(b"PAR1")
    return "nanogpt" if path.suffix.lower() == ".bin" and not plain else None


def main_file_of(path: Path) -> Path:
    """Return the file that identifies a shard of several files: the .idx, or the .npy of ids."""
    name = re.sub(r"\.labels\.(bin|idx)$", ".idx", path.name)
    name = re.sub(r"\.labels\.npy$", ".npy", name)
    if name.endswith(matrices.LABELS):
        name = name.removesuffix(matrices.LABELS) + matrices.IDS
    # Megatron's own tool ends its names in _document. Without its index, such a file is not nanoGPT's.
    if name.endswith("_document.bin") or (name.endswith(".bin") and path.with_suffix(".idx").is_file()):
        name = name.removesuffix(".bin") + ".idx"
    return path.with_name(name)


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(512)
