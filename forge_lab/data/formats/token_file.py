"""One shard of token ids, with the same interface for every format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from forge_lab.data.examples import IGNORE, Row
from forge_lab.errors import ForgeError

PAD_ID = 0
_CHUNK = 1 << 22  # numbers scanned at a time, to limit memory


@dataclass(frozen=True, eq=False)
class TokenFile:
    """A shard. Indexing and iterating give its documents as `Row`s.

    Attributes:
        ids: [tokens], or [documents, width] padded on the right.
        labels: Of the same shape, or None if every id is its own label.
        boundaries: [documents + 1]. Where each document starts, and then the total, not counting padding.
    """

    path: Path
    format: str
    ids: np.ndarray
    labels: np.ndarray | None
    boundaries: np.ndarray

    @classmethod
    def from_matrices(cls, path: Path, format: str, ids: np.ndarray, labels: np.ndarray | None) -> TokenFile:
        """Build a shard from [documents, width] matrices. Only a trailing run of (id 0, label -100) is padding."""
        for name, array in (("input_ids", ids), ("labels", labels)):
            if array is not None and (array.dtype.kind not in "iu" or array.ndim not in (1, 2)):
                raise damaged(path, f"{name} is {array.dtype} {list(array.shape)}, not a matrix of integers")
        if labels is not None and labels.shape != ids.shape:
            raise damaged(path, f"input_ids has the shape {list(ids.shape)}, but labels {list(labels.shape)}")
        ids, labels = np.atleast_2d(ids), None if labels is None else np.atleast_2d(labels)
        count, width = ids.shape
        if count and not width:
            raise damaged(path, f"its {count:,} rows have no columns")
        lengths = np.full(count, width)
        if labels is not None and count:
            for start in range(0, count, step := max(_CHUNK // width, 1)):
                rows = slice(start, start + step)
                real = (ids[rows] != PAD_ID) | (labels[rows] != IGNORE)
                lengths[rows] = np.where(real.any(1), width - real[:, ::-1].argmax(1), 0)
        return cls(path, format, ids, labels, boundaries_of(lengths))

    def __len__(self) -> int:
        return len(self.boundaries) - 1

    def __iter__(self) -> Iterator[Row]:
        return (self[document] for document in range(len(self)))

    def __getitem__(self, document: int) -> Row:
        start, stop = self.boundaries[document], self.boundaries[document + 1]
        place = (document, slice(stop - start)) if self.ids.ndim == 2 else slice(start, stop)
        return Row(self.ids[place], None if self.labels is None else self.labels[place])

    @property
    def tokens(self) -> int:
        return int(self.boundaries[-1])

    def read(self, start: int, stop: int) -> Row:
        """Return the tokens from `start` to `stop` of all the documents concatenated."""
        place: slice | tuple[np.ndarray, np.ndarray] = slice(start, stop)
        if self.ids.ndim == 2:
            positions = np.arange(start, min(stop, self.tokens))
            rows = self.boundaries.searchsorted(positions, "right") - 1
            place = rows, positions - self.boundaries[rows]
        return Row(self.ids[place], None if self.labels is None else self.labels[place])

    def check(self, vocab_size: int) -> int:
        """Return the largest id or label. Raise if one is outside the vocabulary."""
        step = _CHUNK if self.ids.ndim == 1 else max(_CHUNK // max(self.ids.shape[1], 1), 1)
        chunks = (slice(start, start + step) for start in range(0, len(self.ids), step))
        rows = (Row(self.ids[chunk], None if self.labels is None else self.labels[chunk]) for chunk in chunks)
        return max((check_row(row, vocab_size, self.path) for row in rows), default=0)


def check_row(row: Row, vocab_size: int, place: Path | str) -> int:
    """Return the largest id or label. Raise if one is outside the vocabulary: on a GPU it would end the process."""
    largest = 0
    labels = None if row.labels is None else row.labels[row.labels != IGNORE]
    for name, values in (("id", row.input_ids), ("label", labels)):
        if values is None or not values.size:
            continue
        low, high = int(values.min()), int(values.max())
        if low < 0 or high >= vocab_size:
            raise ForgeError(
                f"{place} holds the {name} {low if low < 0 else high}, outside the vocabulary of "
                f"{vocab_size:,}. It is damaged, or was made with another tokenizer."
            )
        largest = max(largest, high)
    return largest


def boundaries_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Turn lengths [documents] into start offsets followed by the total, [documents + 1]."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def mapped(path: Path, dtype: np.dtype | str, offset: int, count: int) -> np.ndarray:
    """Memory-map `count` numbers at `offset`. The caller has checked that the file is long enough."""
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)


def damaged(path: Path, cause: str) -> ForgeError:
    """Build the error for a damaged shard."""
    return ForgeError(f"{path} is damaged: {cause}. Copy it again, or make it again from its source.")
