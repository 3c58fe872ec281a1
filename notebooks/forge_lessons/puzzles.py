"""Two tasks that a very small model learns in minutes, and whose answers can be checked. A character is a token."""

import math
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from forge_lab.data import IGNORE, Example, Tokenizer, TrainingData
from forge_lab.data.diffusion import MaskedExamples
from forge_lab.data.tokenizer import RESERVED
from forge_lab.errors import ForgeError

Split = Literal["train", "val", "test"]

# No two words have the same letter in the same position, so any one letter of an answer determines its word.
WORDS = {
    word[0]: word
    for word in (
        *("Atomic", "Buying", "Clucks", "Django", "Ginger", "Hyssop", "Infest", "Lambda"),
        *("Methyl", "Nozzle", "Occupy", "Prefab", "Switch", "Thrown", "Upward"),
    )
}
WORD_LENGTH = 6


class Problem(NamedTuple):
    prompt: str
    answer: str  # one right answer; a task may have others


@dataclass(frozen=True)
class Sorting:
    """Sort digits: `3141=` has the one right answer `1134`."""

    digits: int
    right_answers = 1
    example = "31415926="

    def __str__(self) -> str:
        return f"sorting {self.digits} digits"

    @property
    def prompt_length(self) -> int:
        return self.digits + 1

    @property
    def answer_length(self) -> int:
        return self.digits

    @property
    def block_size(self) -> int:
        return self.digits // 2

    def draw(self, generator: np.random.Generator) -> Problem:
        drawn = "".join(map(str, generator.integers(10, size=self.digits).tolist()))
        return Problem(f"{drawn}=", "".join(sorted(drawn)))

    def is_right(self, prompt: str, answer: str) -> bool:
        return answer == _sorted_items(prompt)

    def prompt_for(self, typed: str) -> str:
        """Return the prompt for what a reader typed. Too few digits are padded to the trained length."""
        digits = re.sub(r"\D", "", typed)
        if not is_digits(typed) or len(digits) > self.digits:
            raise ForgeError(
                f"This model sorts up to {self.digits} digits, such as {self.example}. For more, raise digits."
            )
        return digits + "".join(str(7 * index % 10) for index in range(self.digits - len(digits))) + "="

    def verdict(self, typed: str, answer: str) -> str:
        """Say whether the answer to `prompt_for(typed)` is right, once the padding is taken out."""
        digits = re.sub(r"\D", "", typed)
        padding, right = self.prompt_for(typed)[len(digits) : -1], _sorted_items(digits)
        for digit in padding:
            answer = answer.replace(digit, "", 1)
        verdict = f"{digits} sorts to {answer}, says the model. "
        verdict += "That is right." if answer == right else f"The right answer is {right}."
        if padding:
            verdict += f" It knows only problems of {self.digits} digits, so {padding} was added and taken out again."
        return verdict


@dataclass(frozen=True)
class Words:
    """Write out five words from their initials, in any order: `AGLNS=` may be `LambdaSwitchAtomicNozzleGinger`.

    Tokens depend on each other: a word's letters must agree, and no word may come twice.
    """

    count = 5
    right_answers = math.factorial(count)
    example = "AGLNS="
    prompt_length, answer_length = count + 1, count * WORD_LENGTH
    block_size = 2 * WORD_LENGTH  # a row is three blocks, and the prompt is half of the first

    def __str__(self) -> str:
        return f"{self.count} words in any order"

    def draw(self, generator: np.random.Generator) -> Problem:
        initials = generator.permutation(list(WORDS))[: self.count].tolist()
        return Problem(f"{''.join(initials)}=", _spell(generator.permutation(initials).tolist()))

    def is_right(self, prompt: str, answer: str) -> bool:
        initials = answer[::WORD_LENGTH]
        return "".join(sorted(initials)) == _sorted_items(prompt) and answer == _spell(initials)

    def prompt_for(self, typed: str) -> str:
        """Return the prompt for the initials that a reader typed."""
        initials = re.sub(r"[\s=]", "", typed).upper()
        if not len(initials) == len(set(initials) & WORDS.keys()) == self.count:
            raise ForgeError(
                f"This model takes {self.count} different initials out of {''.join(WORDS)}, such as {self.example}. "
                "To sort digits, set task to sorting."
            )
        return f"{initials}="

    def verdict(self, typed: str, answer: str) -> str:
        """Say whether the answer to `prompt_for(typed)` is right."""
        initials = self.prompt_for(typed).removesuffix("=")
        words = ", ".join(WORDS[initial] for initial in initials)
        verdict = (
            "That is right." if self.is_right(initials, answer) else f"A right answer has {words}, each once."
        )
        return f"{initials} gives {answer}, says the model. {verdict}"


Task = Sorting | Words


def is_digits(prompt: str) -> bool:
    """Return whether a prompt is a sorting problem, such as `3141=`."""
    return re.fullmatch(r"\s*[0-9][0-9\s]*=?\s*", prompt) is not None


def is_problem(prompt: str) -> bool:
    """Return whether a prompt is meant for either task: digits, or initials such as `AGLNS=`."""
    return is_digits(prompt) or re.fullmatch(r"\s*[A-Za-z]+=\s*", prompt) is not None


def _sorted_items(prompt: str) -> str:
    return "".join(sorted(prompt.removesuffix("=")))


def _spell(initials: Iterable[str]) -> str:
    return "".join(WORDS[initial] for initial in initials)


def draw_problem(task: Task, index: int, split: Split, seed: int = 0) -> Problem:
    """Return a split's problem number `index`.

    A hash of the prompt's sorted items decides the split, so no order of a test problem's items is ever trained on.
    """
    generator = np.random.default_rng([seed, index, zlib.crc32(split.encode())])
    while True:
        problem = task.draw(generator)
        bucket = zlib.crc32(_sorted_items(problem.prompt).encode()) % 16
        if {0: "test", 1: "val"}.get(bucket, "train") == split:
            return problem


class PuzzleExamples:
    """Next-token examples in which only the answer is a target.

    With `head_starts`, every other example has a random beginning of the answer in its prompt. Decoding in
    blocks sees an unmasked beginning followed by masks, which uniform random masking almost never produces.
    """

    def __init__(self, task: Task, tokenizer: Tokenizer, split: Split, seed: int, head_starts: bool) -> None:
        self._ids = {chr(code): tokenizer.encode(chr(code))[0] for code in range(128)}
        self._task, self._split, self._seed, self._head_starts = task, split, seed, head_starts

    def __len__(self) -> int:
        return 2**40

    def __getitem__(self, index: int) -> Example:
        prompt, answer = draw_problem(self._task, index, self._split, self._seed)
        ids = np.array([self._ids[letter] for letter in prompt + answer], dtype=np.int64)
        given = len(prompt)
        if self._head_starts and index % 2:
            given += zlib.crc32(prompt.encode()) % len(answer)
        targets = np.full_like(ids, IGNORE)
        targets[given - 1 : -1] = ids[given:]
        return Example(ids, targets)


class MaskedWords(MaskedExamples):
    """Masked examples of the words task. Every other example masks complete words.

    Uniform random masking seldom hides all of a word, so a model would be slow to learn which words are unused. In
    half of those examples one masked word keeps a single letter, as after the sampler has chosen a word.
    """

    def __getitem__(self, index: int) -> Example:
        if index % 2 == 0:
            return super().__getitem__(index)
        ids = self._examples[index].input_ids
        generator = np.random.default_rng([self._seed, index, self.mask_id])
        hidden = generator.permutation(Words.count)[: generator.integers(Words.count) + 1]
        weights = np.zeros(len(ids), dtype=np.float32)
        by_word = weights[Words.prompt_length :].reshape(Words.count, WORD_LENGTH)  # a view
        by_word[hidden] = Words.count / len(hidden)
        if index % 4 == 1:
            by_word[hidden[0], generator.integers(WORD_LENGTH)] = 0
        targets = np.where(np.arange(len(ids)) < Words.prompt_length, IGNORE, ids)
        return Example(np.where(weights > 0, self.mask_id, ids), targets, weights)


def puzzle_data(task: Task, seed: int, *, head_starts: bool = False) -> TrainingData:
    """Return the task's training and validation examples, with a tokenizer of single bytes."""
    tokenizer = Tokenizer.train([], 256 + len(RESERVED))
    return TrainingData(
        train=PuzzleExamples(task, tokenizer, "train", seed, head_starts),
        val=PuzzleExamples(task, tokenizer, "val", 0, head_starts=False),
        vocab_size=tokenizer.vocab_size,
        tokenizer=tokenizer,
        fingerprint=str(task),
    )
