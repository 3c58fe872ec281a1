"""Shards that store named arrays of ids and labels: .npy pairs, npz, safetensors, PyTorch's .pt and DJL's .ndlist."""

import io
import math
import struct
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from forge_lab.data.examples import IGNORE, Row
from forge_lab.data.formats.token_file import PAD_ID, TokenFile, boundaries_of, damaged, mapped
from forge_lab.errors import ForgeError, first_line
from forge_lab.storage import atomic_write

IDS, LABELS = ".ids.npy", ".lbl.npy"
NAMES = ("input_ids", "labels")
_MASK = "attention_mask"
_MAX_HEADER_BYTES = 16_384
_MAX_DEFLATE_RATIO = 1_100  # deflate cannot shrink anything more than 1,032 times
NDLIST_MAGIC = b"\0\x04NDAR"  # after the count of arrays
MAX_CELLS = (2**31 - 1) // 8  # a DJL array's byte count is a signed 32-bit number
_DJL_TYPES = {
    f"{sign}INT{bits}": f"{kind}{bits // 8}"
    for sign, kind in (("", "i"), ("U", "u"))
    for bits in (8, 16, 32, 64)
}
_DJL_TYPES |= {"BOOLEAN": "u1", "FLOAT32": "f4"}  # an attention mask may be either


def read_npy(path: Path) -> TokenFile:
    """Memory-map a .npy of ids, and the .npy of labels beside it if there is one."""
    labels = None
    if path.name.endswith(IDS):
        partner = path.with_name(path.name.removesuffix(IDS) + LABELS)
        for half in (path, partner):
            if not half.is_file():
                raise ForgeError(
                    f"{half} is missing. The ids and the labels of a shard must be in the same folder."
                )
        labels = _map_npy(partner)
    elif (partner := path.with_suffix(".labels.npy")).is_file():
        labels = _map_npy(partner)
    return TokenFile.from_matrices(path, "npy", _map_npy(path), labels)


def read_npz(path: Path) -> TokenFile:
    """Load the ids and labels of an npz file into memory."""
    arrays = {}
    with _open_zip(path) as archive:
        for name in archive.namelist():
            try:
                content = archive.read(name)
            except Exception as error:  # zipfile, zlib, bz2 and lzma each have their own
                raise damaged(path, f"{name} does not unpack ({first_line(error)})") from None
            arrays[name.removesuffix(".npy")] = _parse_npy(np.frombuffer(content, "u1"), path)
    return _from_named(path, "npz", arrays)


def read_safetensors(path: Path) -> TokenFile:
    """Load the ids and labels of a safetensors file into memory."""
    try:
        with safe_open(path, "np") as file:
            names = file.keys()
            arrays = {
                name: file.get_tensor(name)
                for name in names
                if len(names) <= 2 or name.lower() in (*NAMES, _MASK)
            }
    except Exception as error:  # a type that NumPy lacks is not a SafetensorError
        raise damaged(path, first_line(error)) from None
    return _from_named(path, "safetensors", arrays)


def _from_named(path: Path, format: str, arrays: Mapping[str, np.ndarray]) -> TokenFile:
    """Build a `TokenFile` from arrays named input_ids, labels and attention_mask, or numbered 0 and 1."""
    arrays = {name.lower(): array for name, array in arrays.items()}
    if "input_ids" in arrays:
        file = TokenFile.from_matrices(path, format, arrays["input_ids"], arrays.get("labels"))
        if _MASK not in arrays:
            return file
        if (real := np.atleast_2d(arrays[_MASK]) != 0).shape != file.ids.shape:
            raise damaged(
                path, f"input_ids has the shape {list(file.ids.shape)}, but {_MASK} {list(real.shape)}"
            )
        labels = None if file.labels is None else file.labels[real]
        return TokenFile(path, format, file.ids[real], labels, boundaries_of(real.sum(1)))
    for prefix in ("", "arr_"):
        if arrays and arrays.keys() <= {f"{prefix}0", f"{prefix}1"} and f"{prefix}0" in arrays:
            return TokenFile.from_matrices(path, format, arrays[f"{prefix}0"], arrays.get(f"{prefix}1"))
    raise ForgeError(f"{path} has no array named input_ids, so it is not a shard. Check the path.")


def write_npy(path: Path, shape: tuple[int, int], rows: Iterable[np.ndarray]) -> None:
    """Write an int64 matrix of `shape`, one row at a time."""
    with atomic_write(path) as file:
        npy.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": shape})
        file.writelines(row.tobytes() for row in rows)


def padded(rows: Iterable[Row], width: int, name: str) -> Iterator[np.ndarray]:
    """Yield the `input_ids` or `labels` of each row as int64 [width], padded on the right."""
    for row in rows:
        values, fill = (row.input_ids, PAD_ID) if name == "input_ids" else (row.labels_or_ids(), IGNORE)
        line = np.full(width, fill, "<i8")
        line[: len(values)] = values
        yield line


def _open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip archive. Raise if its directory claims more data than the file can hold."""
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise damaged(path, f"it is not a complete zip archive ({first_line(error)})") from None
    members, size = archive.infolist(), path.stat().st_size
    if sum(member.compress_size for member in members) > size or any(
        member.file_size > member.compress_size * (_MAX_DEFLATE_RATIO if member.compress_type else 1)
        for member in members
    ):
        archive.close()
        raise damaged(path, f"its directory claims more than its {size:,} bytes can hold")
    return archive


def _map_npy(path: Path) -> np.ndarray:
    return _parse_npy(mapped(path, "u1", 0, path.stat().st_size), path)


def _parse_npy(content: np.ndarray, path: Path) -> np.ndarray:
    """Return a view of the array in the bytes of a .npy file. `np.load` would allocate whatever a header claims."""
    head = io.BytesIO(content[:_MAX_HEADER_BYTES].tobytes())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the spelling of old or damaged headers
            read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read(head)
    except Exception as error:  # the header is parsed as Python source, which can raise many kinds of error
        raise damaged(path, f"its .npy header is not readable ({first_line(error)})") from None
    if dtype.kind not in "biuf" or not all(0 <= side < 2**40 for side in shape):
        raise damaged(path, f"it holds {dtype} {list(shape)}, not a matrix of integers")
    if len(content) != (expected := head.tell() + math.prod(shape) * dtype.itemsize):
        raise damaged(path, f"an array has {len(content):,} bytes where its header claims {expected:,}")
    return content[head.tell() :].view(dtype).reshape(shape, order="F" if fortran else "C")


def read_pt(path: Path) -> TokenFile:
    """Load a .pt shard into memory: a dict whose `input_ids` and `labels` are lists of 1-D tensors, or matrices."""
    items = loaded.items() if isinstance(loaded := _load_pt(path), dict) else ()
    content = {str(key).lower(): value for key, value in items if value is not None}
    if "input_ids" not in content:
        raise ForgeError(f"{path} is not a dict with input_ids, so it is not a shard. Check the path.")
    columns = {name: _column(content[name], name, path) for name in (*NAMES, _MASK) if name in content}
    ids = columns["input_ids"]
    if any(isinstance(column, list) != isinstance(ids, list) for column in columns.values()):
        raise damaged(path, f"{' and '.join(columns)} should all be lists of tensors")
    if not isinstance(ids, list):
        return _from_named(path, "pt", columns)
    for name, column in columns.items():
        if len(column) != len(ids):
            raise damaged(path, f"it has {len(ids):,} rows of input_ids, but {len(column):,} of {name}")
        for number, (row, other) in enumerate(zip(ids, column, strict=True)):
            if len(row) != len(other):
                raise damaged(path, f"row {number} has {len(row):,} input_ids, but {len(other):,} {name}")
    if masks := columns.pop(_MASK, None):
        columns = {
            name: [row[mask != 0] for row, mask in zip(rows, masks, strict=True)]
            for name, rows in columns.items()
        }
    labels = _concatenate(columns["labels"]) if "labels" in columns else None
    ids = columns["input_ids"]
    return TokenFile(path, "pt", _concatenate(ids), labels, boundaries_of([len(row) for row in ids]))


def _load_pt(path: Path) -> Any:
    """Load a .pt file without running any code from it, and turn any failure into a `ForgeError`."""
    import torch  # only this format needs torch

    _open_zip(path).close()
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises nearly anything
        if "weights_only" in str(error):
            raise ForgeError(
                f"{path} is damaged, or holds objects other than tensors, lists and dicts. Those could run code, "
                "and are never loaded. Save the shard as plain tensors."
            ) from None
        raise damaged(path, first_line(error)) from None


def _column(value: Any, name: str, path: Path) -> Any:
    """Convert one entry of the dict to a list of 1-D arrays, or to one matrix."""
    several = isinstance(value, (list, tuple))
    try:
        arrays = [np.asarray(row) for row in (value if several else [value])]
    except (ValueError, TypeError, RuntimeError) as error:
        raise damaged(path, f"{name} is not made of integers ({first_line(error)})") from None
    # Rows may share storage, but a small file must not expand without limit.
    if sum(array.size for array in arrays) > 64 * path.stat().st_size:
        raise damaged(path, f"{name} claims far more numbers than the file has bytes")
    for number, array in enumerate(arrays if several else []):
        if array.ndim != 1 or (array.size and array.dtype.kind not in ("biuf" if name == _MASK else "iu")):
            raise damaged(
                path, f"row {number} of {name} is {array.dtype} {list(array.shape)}, not 1-D integers"
            )
    return arrays if several else arrays[0]


def _concatenate(rows: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *rows], dtype=np.int64, casting="unsafe")


def read_ndlist(path: Path) -> TokenFile:
    """Memory-map the ids and labels of an .ndlist file."""
    with path.open("rb") as file:
        reader = _NdlistReader(path, file)
        arrays = dict(reader.array(number) for number in range(reader.number(">i")))
        if file.tell() != reader.size:
            raise damaged(path, f"{reader.size - file.tell():,} bytes follow its last array")
    return _from_named(path, "ndlist", arrays)


def write_ndlist(path: Path, shape: tuple[int, int], arrays: Mapping[str, Iterable[np.ndarray]]) -> None:
    """Write version 3 of the format. Each of `arrays` has `shape`, and yields rows of little-endian int64."""
    with atomic_write(path) as file:
        file.write(struct.pack(">i", len(arrays)))
        for name, rows in arrays.items():
            file.write(
                NDLIST_MAGIC + struct.pack(">iB", 3, 1) + _string(name) + _string("DENSE") + _string("INT64")
            )
            file.write(struct.pack(">iqqiHHci", 2, *shape, 2, ord("?"), ord("?"), b"<", 8 * math.prod(shape)))
            file.writelines(row.tobytes() for row in rows)


def _string(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()


class _NdlistReader:
    """Parses an .ndlist, checking every length in its headers against the file's size.

    Headers are big-endian, and a string is a 16-bit length and UTF-8 bytes.
    """

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file, self.size = path, file, path.stat().st_size

    def array(self, number: int) -> tuple[str, np.ndarray]:
        """Parse the next array, and return its name and its memory-mapped values. `number` names an unnamed one."""
        if self._read(len(NDLIST_MAGIC)) != NDLIST_MAGIC:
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
        if type_name not in _DJL_TYPES:
            return name, np.empty(0, "f4")  # rejected later as non-integer, if this array is needed
        dtype = np.dtype(order.decode() + _DJL_TYPES[type_name])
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
