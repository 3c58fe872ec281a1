"""Reading a flat stream of ids: nanoGPT's .bin, and llm.c's, which has a header."""

import struct
from pathlib import Path

import numpy as np

from forge_lab.data.formats.token_file import TokenFile, damaged, mapped
from forge_lab.errors import ForgeError

FORMATS = ("nanogpt", "llm.c")
# Each magic number's version and dtype: GPT-2's files, then Llama 3's.
LLMC = {struct.pack("<i", 20240520): (1, "<u2"), struct.pack("<i", 20240801): (7, "<u4")}
_LLMC_HEADER = 1024
_MAX_ROW_TOKENS = 1 << 24  # a stream has no document boundaries, but a row must fit in memory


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
