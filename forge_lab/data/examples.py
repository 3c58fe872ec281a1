"""What a trainer is fed. An example is a pure function of the seed and its index, so resuming is exact."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from forge_lab.data.tokenizer import Tokenizer

IGNORE = -100


class Example(NamedTuple):
    """`targets[i]` is what the model should predict at position i, or `IGNORE`. Both are int64.

    `weights` (float32) scale each target's loss. A target of weight 0 still counts in the mean.
    """

    input_ids: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None = None


EMPTY = Example(np.empty(0, np.int64), np.empty(0, np.int64))  # pads a step that has too few examples


class Examples(Protocol):
    """One epoch holds `len` examples. Higher indices run on into later epochs."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


@dataclass(frozen=True)
class TrainingData:
    """Everything that a trainer needs to know about its data."""

    train: Examples
    val: Examples
    vocab_size: int
    tokenizer: Tokenizer | None
    fingerprint: str  # differs when the tokens do; a run refuses to continue on other data
    # Where `val` mixes several sources: the validation examples of each, by name.
    val_sources: Mapping[str, Examples] = field(default_factory=dict)


class SyntheticExamples:
    """Random ids with the skewed frequencies of real text. A model can learn those, and nothing more."""

    def __init__(self, vocab_size: int, context: int, seed: Sequence[int]) -> None:
        self._vocab_size, self._context, self._seed = vocab_size, context, seed

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, index: int) -> Example:
        uniform = np.random.default_rng([*self._seed, index]).random(self._context + 1)
        ids = (self._vocab_size**uniform).astype(np.int64) - 1
        return Example(ids[:-1], ids[1:])


def shuffled(index: int, size: int, seed: int) -> int:
    """The item that comes `index`-th when `size` items are shuffled anew for every epoch.

    A Feistel network permutes the next power of four, and is applied again until it lands below `size`.
    It needs no table however large the corpus is, and does not change with NumPy's version.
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
