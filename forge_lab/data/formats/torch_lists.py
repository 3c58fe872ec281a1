"""A .pt shard: a dict whose `input_ids` and `labels` are lists of 1-D tensors. It is loaded whole."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from forge_lab.data.formats.matrices import NAMES, open_zip
from forge_lab.data.formats.token_file import TokenFile, boundaries_of, damaged
from forge_lab.errors import ForgeError, first_line


def read_torch_lists(path: Path) -> TokenFile:
    content = _load(path)
    if not isinstance(content, dict) or "input_ids" not in content:
        raise ForgeError(f"{path} is not a dict with input_ids, so it is not a shard. Check the path.")
    columns = [_column(content[name], name, path) for name in NAMES if content.get(name) is not None]
    if not columns or any(isinstance(column, list) != isinstance(columns[0], list) for column in columns):
        raise damaged(path, "input_ids and labels should both be lists of tensors")
    ids, labels = columns[0], columns[1] if len(columns) > 1 else None
    if not isinstance(ids, list):
        return TokenFile.from_matrices(path, "pt", ids, labels)
    if labels is not None:
        if len(labels) != len(ids):
            raise damaged(path, f"it has {len(ids):,} rows of input_ids, but {len(labels):,} of labels")
        for number, (row, its_labels) in enumerate(zip(ids, labels, strict=True)):
            if len(row) != len(its_labels):
                raise damaged(
                    path, f"row {number} has {len(row):,} input_ids, but {len(its_labels):,} labels"
                )
    lengths = [len(row) for row in ids]
    return TokenFile(
        path, "pt", _joined(ids), None if labels is None else _joined(labels), boundaries_of(lengths)
    )


def _load(path: Path) -> Any:
    import torch  # the other formats need none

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
    """A list of 1-D arrays, or one matrix."""
    several = isinstance(value, (list, tuple))
    try:
        arrays = [np.asarray(row) for row in (value if several else [value])]
    except (ValueError, TypeError, RuntimeError) as error:
        raise damaged(path, f"{name} is not made of integers ({first_line(error)})") from None
    if (
        sum(array.size for array in arrays) > 64 * path.stat().st_size
    ):  # rows may share storage, within reason
        raise damaged(path, f"{name} claims far more numbers than the file has bytes")
    for number, array in enumerate(arrays if several else []):
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise damaged(
                path, f"row {number} of {name} is {array.dtype} {list(array.shape)}, not 1-D integers"
            )
    return arrays if several else arrays[0]


def _joined(rows: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *rows], dtype=np.int64, casting="unsafe")
