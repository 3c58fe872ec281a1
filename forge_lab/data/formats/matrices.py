"""Padded [documents, length] matrices of ids and labels: a pair of .npy files, an npz or a safetensors file."""

import io
import math
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from forge_lab.data.examples import IGNORE
from forge_lab.data.formats.token_file import PAD_ID, Row, TokenFile, boundaries_of, damaged, mapped
from forge_lab.errors import ForgeError, first_line
from forge_lab.storage import atomic_write

IDS, LABELS = ".ids.npy", ".lbl.npy"
NAMES = ("input_ids", "labels")
MASK = "attention_mask"
_MAX_HEADER_BYTES = 16_384
_MAX_DEFLATE_RATIO = 1_100  # deflate cannot shrink anything more than 1,032 times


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
    with open_zip(path) as archive:
        for name in archive.namelist():
            try:
                content = archive.read(name)
            except Exception as error:  # zipfile, zlib, bz2 and lzma each have their own
                raise damaged(path, f"{name} does not unpack ({first_line(error)})") from None
            shape, order, dtype, offset = _npy_header(io.BytesIO(content), len(content), path)
            array = np.frombuffer(content, dtype, math.prod(shape), offset)
            arrays[name.removesuffix(".npy")] = array.reshape(shape, order=order)
    return from_named_arrays(path, "npz", arrays)


def read_safetensors(path: Path) -> TokenFile:
    """Load the ids and labels of a safetensors file into memory."""
    try:
        with safe_open(path, "np") as file:
            names = file.keys()
            arrays = {
                name: file.get_tensor(name)
                for name in names
                if len(names) <= 2 or name.lower() in (*NAMES, MASK)
            }
    except Exception as error:  # a type that NumPy lacks is not a SafetensorError
        raise damaged(path, first_line(error)) from None
    return from_named_arrays(path, "safetensors", arrays)


def from_named_arrays(path: Path, format: str, arrays: Mapping[str, np.ndarray]) -> TokenFile:
    """Build a `TokenFile` from arrays named input_ids, labels and attention_mask, or numbered 0 and 1."""
    arrays = {name.lower(): array for name, array in arrays.items()}
    if "input_ids" in arrays:
        file = TokenFile.from_matrices(path, format, arrays["input_ids"], arrays.get("labels"))
        if MASK not in arrays:
            return file
        if (real := np.atleast_2d(arrays[MASK]) != 0).shape != file.ids.shape:
            raise damaged(
                path, f"input_ids has the shape {list(file.ids.shape)}, but {MASK} {list(real.shape)}"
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


def open_zip(path: Path) -> zipfile.ZipFile:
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
    with path.open("rb") as file:
        shape, order, dtype, offset = _npy_header(file, path.stat().st_size, path)
    array = mapped(path, dtype, offset, math.prod(shape))
    return array.reshape(shape, order=order)


def _npy_header(
    file: IO[bytes], size: int, path: Path
) -> tuple[tuple[int, ...], Literal["C", "F"], np.dtype, int]:
    """Return the shape, the memory order, the dtype and the data's offset."""
    head = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the spelling of old or damaged headers
            read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read(head)
    except Exception as error:  # the header is parsed as Python source, which can raise many kinds of error
        raise damaged(path, f"its .npy header is not readable ({first_line(error)})") from None
    if dtype.kind not in "biuf" or not all(0 <= side < 2**40 for side in shape):
        raise damaged(path, f"it holds {dtype} {list(shape)}, not a matrix of integers")
    if size != (expected := head.tell() + math.prod(shape) * dtype.itemsize):
        raise damaged(path, f"an array has {size:,} bytes where its header claims {expected:,}")
    return shape, "F" if fortran else "C", dtype, head.tell()
