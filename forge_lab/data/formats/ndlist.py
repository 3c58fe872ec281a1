"""Reading and writing DJL's .ndlist. Headers are big-endian, and a string is a 16-bit length and UTF-8 bytes."""

import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from forge_lab.data.formats.matrices import from_named_arrays
from forge_lab.data.formats.token_file import TokenFile, damaged, mapped
from forge_lab.storage import atomic_write

MAGIC = b"\0\x04NDAR"  # after the count of arrays
MAX_CELLS = (2**31 - 1) // 8  # an array's byte count is a signed 32-bit number
_TYPES = {
    f"{sign}INT{bits}": f"{kind}{bits // 8}"
    for sign, kind in (("", "i"), ("U", "u"))
    for bits in (8, 16, 32, 64)
}
_TYPES |= {"BOOLEAN": "u1", "FLOAT32": "f4"}  # an attention mask may be either


def read_ndlist(path: Path) -> TokenFile:
    """Memory-map the ids and labels of an .ndlist file."""
    with path.open("rb") as file:
        reader = _Reader(path, file)
        arrays = dict(reader.array(number) for number in range(reader.number(">i")))
        if file.tell() != reader.size:
            raise damaged(path, f"{reader.size - file.tell():,} bytes follow its last array")
    return from_named_arrays(path, "ndlist", arrays)


def write_ndlist(path: Path, shape: tuple[int, int], arrays: Mapping[str, Iterable[np.ndarray]]) -> None:
    """Write version 3 of the format. Each of `arrays` has `shape`, and yields rows of little-endian int64."""
    with atomic_write(path) as file:
        file.write(struct.pack(">i", len(arrays)))
        for name, rows in arrays.items():
            file.write(MAGIC + struct.pack(">iB", 3, 1) + _string(name) + _string("DENSE") + _string("INT64"))
            file.write(struct.pack(">iqqiHHci", 2, *shape, 2, ord("?"), ord("?"), b"<", 8 * math.prod(shape)))
            file.writelines(row.tobytes() for row in rows)


def _string(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()


class _Reader:
    """Parses an .ndlist, checking every length in its headers against the file's size."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file, self.size = path, file, path.stat().st_size

    def array(self, number: int) -> tuple[str, np.ndarray]:
        """Parse the next array, and return its name and its memory-mapped values. `number` names an unnamed one."""
        if self._read(len(MAGIC)) != MAGIC:
            raise damaged(self._path, f"array {number} does not begin with NDAR")
        if (version := self.number(">i")) not in (1, 2, 3):
            raise damaged(self._path, f"array {number} has version {version}, and only 1 to 3 are known")
        name = (self._text() if version >= 2 and self.number("B") else "") or str(number)
        storage, type_name = self._text(), self._text()
        shape = np.frombuffer(self._read(8 * self.number(">i")), ">i8").tolist()
        self._read(2 * self.number(">i"))  # the layout: a letter for each axis
        order = self._read(1) if version == 3 else b"<"  # earlier versions have the machine's own order
        start = self._skip(size := self.number(">i"))
        if storage != "DENSE" or order not in (b"<", b">"):
            raise damaged(self._path, f"{name} is {storage!r} in the byte order {order!r}")
        if type_name not in _TYPES:
            return name, np.empty(0, "f4")  # rejected later as non-integer, if this array is needed
        dtype = np.dtype(order.decode() + _TYPES[type_name])
        if (
            len(shape) > 8
            or not all(0 <= side < 2**31 for side in shape)
            or math.prod(shape) * dtype.itemsize != size
        ):
            raise damaged(self._path, f"{name} has {size:,} bytes, which is not {type_name} {shape[:8]}")
        return name, mapped(self._path, dtype, start, math.prod(shape)).reshape(shape)

    def number(self, layout: str) -> Any:
        """Read one number in the `struct` format `layout`."""
        return struct.unpack(layout, self._read(struct.calcsize(layout)))[0]

    def _text(self) -> str:
        return self._read(self.number(">H")).decode(errors="replace")

    def _read(self, count: int) -> bytes:
        self._file.seek(self._skip(count))
        return self._file.read(count)

    def _skip(self, count: int) -> int:
        """Skip `count` bytes, and return the offset before them. Raise if the file is too short."""
        start = self._file.tell()
        if not 0 <= count <= self.size - start:
            raise damaged(
                self._path, f"it claims {count:,} bytes at offset {start:,}, and has {self.size:,} in all"
            )
        self._file.seek(start + count)
        return start
