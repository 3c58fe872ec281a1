"""Training examples from labelled shards: one shard after another, shuffled within each."""

import bisect
import hashlib
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from forge_lab.data.examples import EMPTY, IGNORE, Example, Row, shuffled
from forge_lab.data.formats.recognise import open_token_file
from forge_lab.data.formats.token_file import TokenFile, check_row
from forge_lab.errors import ForgeError

logger = logging.getLogger(__name__)
VAL_SHARE, VAL_SEED = 0.05, 42


class InstructionExamples:
    """The training rows of labelled shards, with one shard open at a time.

    `val` holds the rows of `validation`, or else 5% of the first shard. Neither they nor their duplicates are trained
    on. No step spans two shards: a shard's last step is filled with empty examples. `cut` counts the rows that were
    truncated, and `left_out` those that then had no target.

    Args:
        paths: The shards, in order.
        context: The maximum number of tokens in an example.
        vocab_size: An id at or above this raises `ForgeError`.
        step_size: Examples in one optimizer step.
        seed: Decides the order within each shard.
        validation: The rows of the shards' own validation split.
        legacy: Ignore `validation` and train on duplicates, as runs of earlier releases do.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        context: int,
        vocab_size: int,
        step_size: int,
        seed: int,
        validation: Iterable[Row] = (),
        legacy: bool = False,
    ) -> None:
        if not paths:
            raise ForgeError("The shards have only validation and test splits. Add the training split.")
        self._paths, self._context, self._step_size, self._seed = paths, context, step_size, seed
        self._open: dict[int, TokenFile] = {}
        self._legacy = legacy
        self.cut = self.left_out = 0
        self.val = [] if legacy else _own_validation(validation, context, vocab_size)
        digest = hashlib.sha256(b"".join(map(content_of, self.val)))
        self._rows = [self._scan(shard, vocab_size, digest) for shard in range(len(paths))]
        self.fingerprint = digest.hexdigest()
        self._ends = list(itertools.accumulate(math.ceil(len(rows) / step_size) for rows in self._rows))
        if not any(self._ends):
            raise ForgeError(
                f"{paths[0].parent} leaves no row to train on: {len(self.val)} held out for validation, and "
                f"{self.left_out:,} without a label in the first {context:,} tokens. "
                "Give more rows, or a longer context."
            )
        if self.cut or self.left_out:
            logger.info(
                "%d rows are cut to the context of %d tokens, and %d without a label there are left out.",
                *(self.cut, context, self.left_out),
            )

    @property
    def steps_per_epoch(self) -> int:
        return self._ends[-1]

    def ends_shard(self, step: int) -> bool:
        """Return whether this step, counted from 1, is the last of a shard."""
        return (step - 1) % self.steps_per_epoch + 1 in self._ends

    def __len__(self) -> int:
        return self.steps_per_epoch * self._step_size

    def __getitem__(self, index: int) -> Example:
        epoch, index = divmod(index, len(self))
        shard = bisect.bisect_right(self._ends, index // self._step_size)
        rows, place = self._rows[shard], index - (self._ends[shard - 1] if shard else 0) * self._step_size
        if place >= len(rows):
            return EMPTY
        turn = epoch * len(self._rows) + shard  # so that no two shards or epochs share an order
        number = rows[shuffled(turn * len(rows) + place, len(rows), self._seed)]
        return next_token_example(self._file(shard)[number], self._context)

    def _file(self, shard: int) -> TokenFile:
        if shard not in self._open:
            self._open.clear()  # before opening the next, or two shards would be in memory
            self._open[shard] = open_token_file(self._paths[shard])
        return self._open[shard]

    def _scan(self, shard: int, vocab_size: int, digest: Any) -> np.ndarray:
        """Return the indices of a shard's training rows. The first shard that has any also supplies `val`."""
        file, usable = self._file(shard), {}
        if file.labels is None:
            raise ForgeError(f"{file.path} has no labels, so its prompts would be trained on. Move it away.")
        file.check(vocab_size)
        for number, row in enumerate(file):
            example = next_token_example(row, self._context)
            if (example.targets != IGNORE).any():
                usable[number] = content_of(example)
                self.cut += len(row.input_ids) > self._context + 1
                digest.update(b"%d %b %b" % (shard, example.input_ids.tobytes(), example.targets.tobytes()))
        self.left_out += len(file) - len(usable)
        if usable and not self.val:
            numbers = list(usable)
            for place in validation_indices(max(int(VAL_SHARE * len(numbers)), 1), len(numbers)):
                self.val.append(next_token_example(file[numbers[place]], self._context))
                del usable[numbers[place]]
        held_out = set() if self._legacy else set(map(content_of, self.val))
        rows = [number for number, content in usable.items() if content not in held_out]
        if duplicates := len(usable) - len(rows):
            digest.update(b"%d duplicates" % duplicates)
        return np.array(rows, np.int64)


def _own_validation(rows: Iterable[Row], context: int, vocab_size: int) -> list[Example]:
    """Return the examples that have a target, shuffled, because a run may validate on only the first ones."""
    examples = []
    for row in rows:
        check_row(row, vocab_size, "The validation split")
        if row.labels is not None and ((example := next_token_example(row, context)).targets != IGNORE).any():
            examples.append(example)
    return [examples[place] for place in validation_indices(len(examples), len(examples))]


def content_of(example: Example) -> bytes:
    """Return a digest that duplicates share."""
    return hashlib.blake2b(example.input_ids.tobytes() + example.targets.tobytes(), digest_size=12).digest()


def next_token_example(row: Row, context: int) -> Example:
    """Shift a row into inputs and targets, each [at most context]. They are copies, so the shard can be freed."""
    end = context + 1
    return Example(row.input_ids[:end][:-1].astype(np.int64), row.labels_or_ids()[1:end].astype(np.int64))


def validation_indices(count: int, total: int) -> list[int]:
    """Choose which `count` of `total` rows are held out. The choice does not depend on a run's seed."""
    return [shuffled(index, total, VAL_SEED) for index in range(count)]
