"""Megatron's indexed data set: bare tokens in a .bin, and where each document lies in an .idx."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from forge_lab.errors import ForgeError
from forge_lab.storage import replacing

MAGIC = b"MMIDIDX\0\0"
# Magic, version, type code, count of sequences, count of documents + 1.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}


def token_type(vocab_size: int) -> np.dtype:
    """The type in which Megatron stores the ids of such a vocabulary."""
    return _TYPES[8 if vocab_size < 65_500 else 4]


def write_pair(index: Path, documents: Sequence[np.ndarray], dtype: np.dtype) -> None:
    """Write `index` and the .bin beside it, one sequence a document."""
    with replacing(index.with_suffix(".bin")) as file:
        for document in documents:
            file.write(document.astype(dtype, copy=False).tobytes())
    lengths = np.array([len(document) for document in documents], "<i4")
    code = next(code for code, known in _TYPES.items() if known == dtype)
    with replacing(index) as file:
        file.write(_HEADER.pack(MAGIC, 1, code, len(lengths), len(lengths) + 1))
        file.write(lengths.tobytes())
        file.write(((np.cumsum(lengths, dtype="<i8") - lengths) * dtype.itemsize).tobytes())
        file.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())


class MegatronPair:
    """A memory-mapped .bin/.idx pair: `tokens` is all of it, and `pair[i]` is document i."""

    def __init__(self, index: Path) -> None:
        self.index, self.path = index, index.with_suffix(".bin")
        for path in (self.index, self.path):
            if not path.is_file():
                raise ForgeError(f"{path} is missing. Copy it back, or convert the source again.")
        dtype, self.boundaries = self._read_index()
        size, expected = self.path.stat().st_size, int(self.boundaries[-1]) * dtype.itemsize
        if size != expected:
            raise self._damaged(self.path, f"it has {size:,} bytes where its index describes {expected:,}")
        self.tokens: np.ndarray = np.memmap(self.path, dtype, "r") if size else np.empty(0, dtype)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return MegatronPair, (self.index,)  # a spawned worker maps the file; it is not sent the tokens

    def __len__(self) -> int:
        return len(self.boundaries) - 1

    def __getitem__(self, document: int) -> np.ndarray:
        return self.tokens[self.boundaries[document] : self.boundaries[document + 1]]

    def _read_index(self) -> tuple[np.dtype, np.ndarray]:
        """The token type, and the token at which each document starts, followed by the total."""
        with self.index.open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(MAGIC):
                raise self._damaged(self.index, "it does not begin as a Megatron index does")
            _, version, code, sequences, edges = _HEADER.unpack(header)
            if version != 1 or code not in _TYPES:
                raise self._damaged(self.index, f"version {version} with type code {code} holds no token ids")
            size, expected = self.index.stat().st_size, _HEADER.size + 12 * sequences + 8 * edges
            if size not in (expected, expected + sequences):  # a byte of mode for each sequence is optional
                raise self._damaged(self.index, f"it has {size:,} bytes where its header claims {expected:,}")
            lengths = np.fromfile(file, "<i4", sequences)
            offsets = np.fromfile(file, "<i8", sequences)
            firsts = np.fromfile(file, "<i8", edges)
        starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        if (lengths < 0).any() or (offsets != starts[:-1] * _TYPES[code].itemsize).any():
            raise self._damaged(self.index, "its lengths and offsets disagree")
        if not edges or firsts[0] != 0 or firsts[-1] != sequences or (firsts[1:] < firsts[:-1]).any():
            raise self._damaged(self.index, "its documents do not cover its sequences in order")
        return _TYPES[code], starts[firsts]

    @staticmethod
    def _damaged(path: Path, cause: str) -> ForgeError:
        return ForgeError(f"{path} is damaged: {cause}. Copy it again, or convert the source again.")
