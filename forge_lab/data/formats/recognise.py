"""Detecting a token file's format from its content, and finding the token files in a folder."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from forge_lab.data.formats import matrices, streams
from forge_lab.data.formats.token_file import TokenFile, damaged
from forge_lab.errors import ForgeError
from forge_lab.paths import refuse_pointer

# In order of preference, for a shard that a folder holds in several formats.
_READERS: dict[str, Callable[[Path], TokenFile]] = {
    "megatron": streams.read_megatron,
    "npy": matrices.read_npy,
    "ndlist": matrices.read_ndlist,
    "llm.c": streams.read_llmc,
    "nanogpt": streams.read_nanogpt,
    "safetensors": matrices.read_safetensors,
    "npz": matrices.read_npz,
    "pt": matrices.read_pt,
}
IN_MEMORY = ("safetensors", "npz", "pt")  # the others are memory-mapped
FORMATS = tuple(_READERS)
_ENDINGS = re.compile(r"(\.(pt|ids|lbl|labels|npy|npz|ndlist|safetensors|bin|idx))+$", re.IGNORECASE)
_SUBFOLDERS = ("train", "val", "valid", "validation", "dev", "test", "data")
_DOCUMENTATION = re.compile(
    r"(readme([-_.]\w+)?|(data_)?licen[cs]e([-_]\w+)?|notice|copying|citation|changelog|contributing|datasheet"
    r"|(data|dataset|model)[-_]?card)(\.(md|txt|rst|html|pdf|cff|bib))?|requirements\.txt"
    r"|(dataset_infos?|dataset_dict|tokenizer\w*)\.json|.*\.pkl",
    re.IGNORECASE,
)
_CLUTTER = re.compile(
    r"_(SUCCESS|(common_)?metadata|(committed|started)_\d+)|__MACOSX|__pycache__|desktop\.ini|Thumbs\.db|~\$.*"
    r"|(sha\d+|md5|check)sums?(\.txt)?|.*\.(sha\d+|md5|crc)|.*:Zone\.Identifier|cache-\w+\.arrow|nohup\.out",
    re.IGNORECASE,
)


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
    if head.startswith(streams.MEGATRON_MAGIC) or (
        path.suffix == ".idx" and path.with_suffix(".bin").is_file()
    ):
        return "megatron"
    if head.startswith(b"\x93NUMPY") or path.name.endswith(matrices.IDS):
        return "npy"
    if head[4:].startswith(matrices.NDLIST_MAGIC):
        return "ndlist"
    if head[:4] in streams.LLMC:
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


def find_token_files(path: Path) -> list[Path]:
    """Return the shards that a file, a Megatron prefix or a folder holds.

    A .bin or .pt beside text or code may be anything, so at least one file there must be unmistakably a shard.
    """
    if (index := Path(f"{path}.idx")).is_file() and not path.exists():
        return [index]
    if not path.is_dir():
        is_shard = path.is_file() and (
            format_of(path) or path.suffix in (".pt", ".npy", ".npz", ".ndlist", ".idx")
        )
        return [main_file_of(path)] if is_shard else []
    shards, others = partition_entries(path)
    if others:
        shards = [shard for shard in shards if format_of(shard) not in IN_MEMORY or _is_surely_a_shard(shard)]
    return one_of_each(shards) if not others or any(map(_is_surely_a_shard, shards)) else []


def partition_entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Split a folder's entries into possible shards and the rest, ignoring READMEs and clutter.

    Subfolders that are named after a split are searched too.
    """
    entries = [
        entry
        for entry in folder.iterdir()
        if not (entry.name[0] == "." or is_documentation(entry) or is_clutter(entry))
    ]
    shards = [main_file_of(entry) for entry in entries if entry.is_file() and _ENDINGS.search(entry.name)]
    others = [entry for entry in entries if not (entry.is_file() and _ENDINGS.search(entry.name))]
    for inner in (
        [] if shards else [entry for entry in others if entry.is_dir() and entry.name in _SUBFOLDERS]
    ):
        # Among code, data/ and test/ hold the code's own data.
        if all(entry.name in _SUBFOLDERS for entry in others) and (found := partition_entries(inner))[0]:
            shards += found[0]
            others = [*(entry for entry in others if entry != inner), *found[1]]
    return shards, others


def one_of_each(paths: Iterable[Path]) -> list[Path]:
    """Return each shard once, in its preferred format, ordered by the numbers in its name."""
    ranks = {name: rank for rank, name in enumerate(FORMATS)}
    best: dict[Path, Path] = {}
    for path in sorted(set(paths), key=lambda path: (ranks.get(format_of(path) or "", len(ranks)), path)):
        best.setdefault(path.with_name(_ENDINGS.sub("", path.name) or path.name), path)
    return [
        best[key] for key in sorted(best, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(20), str(key)))
    ]


def is_documentation(path: Path) -> bool:
    """Return whether a file describes a data set without being part of it, like a README or a licence."""
    return bool(_DOCUMENTATION.fullmatch(path.name))


def is_clutter(path: Path) -> bool:
    """Return whether a tool left this file behind: a checksum, a cache, or a marker such as _SUCCESS."""
    return bool(_CLUTTER.fullmatch(path.name))


def _is_surely_a_shard(path: Path) -> bool:
    """Return whether a file's name or content rules out anything but a token shard."""
    if format_of(path) in IN_MEMORY:  # these name their arrays near one end of the file
        with path.open("rb") as file:
            head = file.read(1 << 16)
            file.seek(max(path.stat().st_size - 4096, 0))
            return b"input_ids" in (head + file.read()).lower()
    named = path.name == "train.bin" or path.name.endswith((matrices.IDS, ".ndlist"))
    return named or format_of(path) in ("megatron", "llm.c")
