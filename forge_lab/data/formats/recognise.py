"""Telling token files apart by their content, and finding the shards in a folder."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from forge_lab.data.formats import flat, matrices, megatron, ndlist, torch_lists
from forge_lab.data.formats.token_file import TokenFile, damaged
from forge_lab.errors import ForgeError

# Best first: where one shard lies there in several formats, the first of them counts.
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
_ENDINGS = re.compile(r"(\.(pt|ids|lbl|labels|npy|npz|ndlist|safetensors|bin|idx))+$", re.IGNORECASE)
_SHARD_NAME = re.compile(r"train|val|test|shard|token|\d$", re.IGNORECASE)


def open_token_file(path: Path) -> TokenFile:
    """Either file of a pair opens the pair."""
    path = _leader(path)
    if (format := format_of(path)) is not None:
        return _READERS[format](path)
    if not path.is_file():
        raise ForgeError(f"{path} is missing. Copy it back, or convert the source again.")
    if _head(path).startswith(b"\x80"):
        raise ForgeError(
            f"{path} is a bare pickle, as torch wrote before 1.6. Save it again with a newer torch."
        )
    raise damaged(path, "it does not begin as any known format of token shards does")


def format_of(path: Path) -> str | None:
    """The format of a token file, or None for anything else."""
    path = _leader(path)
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


def find_token_files(path: Path) -> list[Path]:
    """The shards that a path names: a file, a Megatron prefix, or those directly inside a folder."""
    if (index := Path(f"{path}.idx")).is_file() and not path.exists():
        return [index]
    if not path.is_dir():
        claimed = path.is_file() and (
            format_of(path) or path.suffix in (".pt", ".npy", ".npz", ".ndlist", ".idx")
        )
        return [_leader(path)] if claimed else []
    entries = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    candidates = [entry for entry in entries if entry.is_file() and _ENDINGS.search(entry.name)]
    if len(candidates) < len(entries):  # then a stray firmware.bin or model.pt must not turn code into shards
        candidates = [entry for entry in candidates if _surely_a_shard(entry)]
    return one_of_each(_leader(entry) for entry in candidates)


def one_of_each(paths: Iterable[Path]) -> list[Path]:
    """Each shard once, in its best format, ordered by the numbers in its name."""
    ranks = {name: rank for rank, name in enumerate(_READERS)}
    best: dict[Path, Path] = {}
    for path in sorted(set(paths), key=lambda path: (ranks.get(format_of(path) or "", len(ranks)), path)):
        best.setdefault(path.with_name(shard_name(path)), path)
    return [
        best[key] for key in sorted(best, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(20), str(key)))
    ]


def shard_name(path: Path) -> str:
    """A file's name without the endings that say its format."""
    return _ENDINGS.sub("", path.name) or path.name


def _surely_a_shard(path: Path) -> bool:
    leader = _leader(path)
    certain = format_of(leader) in ("megatron", "llm.c") or leader.name.endswith((matrices.IDS, ".ndlist"))
    return certain or bool(_SHARD_NAME.search(shard_name(path)))


def _leader(path: Path) -> Path:
    """The file by which a shard of several files goes."""
    name = re.sub(r"\.labels\.(bin|idx)$", ".idx", path.name)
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
