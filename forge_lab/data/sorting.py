"""A task that a very small model learns in minutes, and whose answers can be checked: sorting digits."""

import zlib
from typing import Literal, NamedTuple

import numpy as np

from forge_lab.data.examples import IGNORE, Example, TrainingData
from forge_lab.data.tokenizer import RESERVED, Tokenizer

Split = Literal["train", "val", "test"]


class Problem(NamedTuple):
    prompt: str  # such as 3141=
    answer: str  # such as 1134


def sorting_problem(index: int, digits: int, split: Split, seed: int = 0) -> Problem:
    """A hash of the answer decides the split, so no order of a test problem's digits is ever trained on."""
    generator = np.random.default_rng([seed, index, zlib.crc32(split.encode())])
    while True:
        drawn = "".join(map(str, generator.integers(10, size=digits).tolist()))
        answer = "".join(sorted(drawn))
        if {0: "test", 1: "val"}.get(zlib.crc32(answer.encode()) % 16, "train") == split:
            return Problem(f"{drawn}=", answer)


class SortingExamples:
    """Next-token examples in which only the answer is a target.

    With `head_starts`, every other example has a random beginning of the answer in its prompt. Decoding in
    blocks leaves a clean beginning before a run of masks, which masking at one rate almost never does.
    """

    def __init__(
        self, tokenizer: Tokenizer, digits: int, split: Split, seed: int, head_starts: bool = False
    ) -> None:
        self._ids = {letter: tokenizer.encode(letter)[0] for letter in "0123456789="}
        self._digits, self._split, self._seed, self._head_starts = digits, split, seed, head_starts

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, index: int) -> Example:
        prompt, answer = sorting_problem(index, self._digits, self._split, self._seed)
        ids = np.array([self._ids[letter] for letter in prompt + answer], dtype=np.int64)
        given = len(prompt)
        if self._head_starts and index % 2:
            given += zlib.crc32(prompt.encode()) % self._digits
        targets = np.full_like(ids, IGNORE)
        targets[given - 1 : -1] = ids[given:]
        return Example(ids, targets)


def sorting_data(digits: int, seed: int, *, head_starts: bool = False) -> TrainingData:
    """Problems of `digits` digits, a token each."""
    tokenizer = Tokenizer.train([], 256 + len(RESERVED))  # bytes, with no merges
    return TrainingData(
        train=SortingExamples(tokenizer, digits, "train", seed, head_starts),
        val=SortingExamples(tokenizer, digits, "val", 0),
        vocab_size=tokenizer.vocab_size,
        tokenizer=tokenizer,
        fingerprint=f"sorting {digits} digits",
    )
