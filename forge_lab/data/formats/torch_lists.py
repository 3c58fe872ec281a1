"""Reading a .pt shard: a dict whose `input_ids` and `labels` are lists of 1-D tensors."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from forge_lab.data.formats.matrices import MASK, NAMES, from_named_arrays, open_zip
from forge_lab.data.formats.token_file import TokenFile, boundaries_of, damaged
from forge_lab.errors import ForgeError, first_line


def read_torch_lists(path: Path) -> TokenFile:
    """Load a .pt shard into memory, without running any code from it."""
    content = _load(path)
    if not isinstance(content, dict):
        content = {}
    content = {str(key).lower(): value for key, value in content.items() if value is not None}
    if "input_ids" not in content:
        raise ForgeError(f"{path} is not a dict with input_ids, so it is not a shard. Check the path.")
    columns = {name: _column(content[name], name, path) for name in (*NAMES, MASK) if name in content}
    ids = columns["input_ids"]
    if any(isinstance(column, list) != isinstance(ids, list) for column in columns.values()):
        raise damaged(path, f"{' and '.join(columns)} should all be lists of tensors")
    if not isinstance(ids, list):
        return from_named_arrays(path, "pt", columns)
    for name, column in columns.items():
        if len(column) != len(ids):
            raise damaged(path, f"it has {len(ids):,} rows of input_ids, but {len(column):,} of {name}")
        for number, (row, other) in enumerate(zip(ids, column, strict=True)):
            if len(row) != len(other):
                raise damaged(path, f"row {number} has {len(row):,} input_ids, but {len(other):,} {name}")
    if masks := columns.pop(MASK, None):
        columns = {
            name: [row[mask != 0] for row, mask in zip(rows, masks, strict=True)]
            for name, rows in columns.items()
        }
    labels = _concatenate(columns["labels"]) if "labels" in columns else None
    ids = columns["input_ids"]
    return TokenFile(path, "pt", _concatenate(ids), labels, boundaries_of([len(row) for row in ids]))


def _load(path: Path) -> Any:
    """Load a .pt file with `weights_only=True`, and turn any failure into a `ForgeError`."""
    import torch  # only this format needs torch

    open_zip(path).close()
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
        if array.ndim != 1 or (array.size and array.dtype.kind not in ("biuf" if name == MASK else "iu")):
            raise damaged(
                path, f"row {number} of {name} is {array.dtype} {list(array.shape)}, not 1-D integers"
            )
    return arrays if several else arrays[0]


def _concatenate(rows: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *rows], dtype=np.int64, casting="unsafe")
