"""The types of training data. An example depends only on the seed and its index, so resuming is exact."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from forge_lab.data.tokenizer import Tokenizer

IGNORE = -100


class Row(NamedTuple):
    """One document's `input_ids` [length] and `labels` [length]: unshifted, and `IGNORE` where there is no loss."""

    input_ids: np.ndarray
    labels: np.ndarray | None = None  # none: every id is its own label

    def labels_or_ids(self) -> np.ndarray:
        return self.input_ids if self.labels is None else self.labels


class Example(NamedTuple):
    """One row of training data.

    Attributes:
        input_ids: [tokens], int64.
        targets: [tokens], int64: the id to predict at each position, or `IGNORE`.
        weights: [tokens], float32, or None: a factor on each target's loss. A target of weight 0 still counts
            in the mean.
    """

    input_ids: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None = None


EMPTY = Example(np.empty(0, np.int64), np.empty(0, np.int64))  # pads a step that has too few examples


class Examples(Protocol):
    """A data set. One epoch holds `len` examples, and higher indices continue into later epochs."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


@dataclass(frozen=True)
class TrainingData:
    """The data that `fit` takes.

    Attributes:
        train: The training examples, in the order in which they are trained on.
        val: The validation examples. A run uses the first `val_examples` of them.
        vocab_size: The number of token ids that the model needs.
        tokenizer: Saved with each checkpoint, if there is one.
        fingerprint: Changes when the tokens do, so that a run can refuse to resume on other data.
        val_sources: If `val` mixes several sources, each one's validation examples by name.
    """

    train: Examples
    val: Examples
    vocab_size: int
    tokenizer: Tokenizer | None
    fingerprint: str
    val_sources: Mapping[str, Examples] = field(default_factory=dict)


class SyntheticExamples:
    """Random ids with the skewed frequencies of real text. A model can learn those frequencies, and nothing more."""

    def __init__(self, vocab_size: int, context: int, seed: Sequence[int]) -> None:
        self._vocab_size, self._context, self._seed = vocab_size, context, seed

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, index: int) -> Example:
        uniform = np.random.default_rng([*self._seed, index]).random(self._context + 1)
        ids = (self._vocab_size**uniform).astype(np.int64) - 1
        return Example(ids[:-1], ids[1:])


def shuffled(index: int, size: int, seed: int) -> int:
    """Return the item at position `index` when `range(size)` is shuffled anew, from `seed`, for every epoch.

    A Feistel network permutes the numbers below the next power of four, and is applied again until the result
    is below `size`. This needs no table however large the corpus is, and does not depend on NumPy's version.
    """
    epoch, item = divmod(index, size)
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = item >> bits, item & mask
        for turn in range(4):
            digest = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest, "big") & mask)
        item = left << bits | right
        if item < size:
            return item
