"""Shards that store their ids end to end: Megatron's .bin and .idx, nanoGPT's bare .bin, and llm.c's.

Labels, which Megatron does not have, are a second pair named NAME.labels.bin and NAME.labels.idx.
"""

import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from forge_lab.data.formats.token_file import TokenFile, boundaries_of, damaged, mapped
from forge_lab.errors import ForgeError
from forge_lab.storage import atomic_write

MEGATRON_MAGIC = b"MMIDIDX\0\0"
LABELS = ".labels.idx"
LABEL_TYPE = np.dtype("<i4")
# Magic, version, type code, count of sequences, count of documents + 1.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
FLAT_FORMATS = ("nanogpt", "llm.c")  # one stream, with no document boundaries
# Each magic number's version and dtype: GPT-2's files, then Llama 3's.
LLMC = {struct.pack("<i", 20240520): (1, "<u2"), struct.pack("<i", 20240801): (7, "<u4")}
_LLMC_HEADER = 1024
_MAX_ROW_TOKENS = 1 << 24  # a flat stream is cut into rows that fit in memory


def token_type(vocab_size: int) -> np.dtype:
    """Return the dtype in which Megatron stores the ids of a vocabulary of this size."""
    return np.dtype(_TYPES[8 if vocab_size < 65_500 else 4])


def read_megatron(index: Path) -> TokenFile:
    """Memory-map the shard of an .idx file, with its labels if it has any."""
    ids, boundaries = _read_pair(index)
    labels = None
    if (label_index := index.with_suffix(LABELS)).exists() or label_index.with_suffix(".bin").exists():
        labels, label_boundaries = _read_pair(label_index)
        if not np.array_equal(boundaries, label_boundaries):
            raise damaged(label_index, f"its labels do not have the lengths of the documents in {index.name}")
    return TokenFile(index.with_suffix(".bin"), "megatron", ids, labels, boundaries)


def write_megatron(
    index: Path, lengths: np.ndarray, documents: Iterable[np.ndarray], dtype: np.dtype
) -> None:
    """Write `index` and the .bin beside it. Each of `documents` is one sequence, with its length in `lengths`."""
    with atomic_write(index.with_suffix(".bin")) as file:
        for document in documents:
            file.write(document.astype(dtype, copy=False).tobytes())
    code = next(code for code, name in _TYPES.items() if name == dtype)
    with atomic_write(index) as file:
        file.write(_HEADER.pack(MEGATRON_MAGIC, 1, code, len(lengths), len(lengths) + 1))
        file.write(lengths.astype("<i4").tobytes())
        file.write((boundaries_of(lengths)[:-1] * dtype.itemsize).astype("<i8").tobytes())
        file.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())


def _read_pair(index: Path) -> tuple[np.ndarray, np.ndarray]:
    """Memory-map an .idx and .bin pair. Return the values [tokens] and the boundaries [documents + 1]."""
    data = index.with_suffix(".bin")
    for path in (index, data):
        if not path.is_file():
            raise ForgeError(f"{path} is missing. Copy it back, or convert the source again.")
    dtype, boundaries = _read_index(index)
    size, expected = data.stat().st_size, int(boundaries[-1]) * dtype.itemsize
    if size != expected:
        raise damaged(data, f"it has {size:,} bytes where its index describes {expected:,}")
    return mapped(data, dtype, 0, int(boundaries[-1])), boundaries


def _read_index(index: Path) -> tuple[np.dtype, np.ndarray]:
    """Return the ids' dtype, and the documents' boundaries [documents + 1]."""
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(MEGATRON_MAGIC):
            raise damaged(index, "it does not begin as a Megatron index does")
        _, version, code, sequences, edges = _HEADER.unpack(header)
        if version != 1 or code not in _TYPES:
            raise damaged(index, f"version {version} with type code {code} holds no token ids")
        size, expected = index.stat().st_size, _HEADER.size + 12 * sequences + 8 * edges
        if size not in (expected, expected + sequences):  # a byte of mode for each sequence is optional
            raise damaged(index, f"it has {size:,} bytes where its header claims {expected:,}")
        lengths = np.fromfile(file, "<i4", sequences)
        offsets = np.fromfile(file, "<i8", sequences)
        firsts = np.fromfile(file, "<i8", edges)
    dtype, starts = np.dtype(_TYPES[code]), boundaries_of(lengths)
    if (lengths < 0).any() or (offsets != starts[:-1] * dtype.itemsize).any():
        raise damaged(index, "its lengths and offsets disagree")
    if not edges or firsts[0] != 0 or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
        raise damaged(index, "its documents do not cover its sequences in order")
    return dtype, starts[firsts]


def read_nanogpt(path: Path) -> TokenFile:
    """Memory-map a file of 16-bit ids that has no header."""
    count, odd = divmod(path.stat().st_size, 2)
    if odd or not count:
        raise damaged(path, f"its {2 * count + odd:,} bytes are not a run of 16-bit ids")
    ids = mapped(path, "<u2", 0, count)
    if count >= 16 and count % 2 == 0 and ids[1:8192:2].max() < 4 <= ids[:8192:2].max():
        raise ForgeError(
            f"{path} seems to hold 32-bit ids, and a bare .bin must hold 16-bit ones. "
            "Put its Megatron .idx beside it, or save the ids with numpy.save."
        )
    return _stream(path, "nanogpt", ids)


def read_llmc(path: Path) -> TokenFile:
    """Check an llm.c file's header, and memory-map its ids."""
    with path.open("rb") as file:
        magic, version, count = struct.unpack("<4sii", file.read(12).ljust(12, b"\0"))
    known_version, dtype = LLMC[magic]
    size, expected = path.stat().st_size, _LLMC_HEADER + count * np.dtype(dtype).itemsize
    if version != known_version:
        raise damaged(path, f"its llm.c header has version {version}, not {known_version}")
    if size != expected or count < 0:
        raise damaged(path, f"it has {size:,} bytes where its header claims {expected:,}")
    return _stream(path, "llm.c", mapped(path, dtype, _LLMC_HEADER, count))


def _stream(path: Path, format: str, ids: np.ndarray) -> TokenFile:
    return TokenFile(path, format, ids, None, np.array([*range(0, len(ids), _MAX_ROW_TOKENS), len(ids)]))
