"""Training examples of instruction data: one conversation in each, with a loss on its answers.

`tuning_data` tokenises conversations in memory, and `labelled_data` reads rows that `convert` has tokenised. Both
validate on the source's own validation split, or else on a sample of its rows that does not depend on the seed.
No duplicate of a validation example is trained on.
"""

import bisect
import hashlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from forge_lab.data.conversations.chat import Layout, heading_template
from forge_lab.data.conversations.chat_template import TRAIN_OPENINGS
from forge_lab.data.examples import EMPTY, IGNORE, Example, Examples, Row, TrainingData, shuffled
from forge_lab.data.formats.recognise import open_token_file
from forge_lab.data.formats.token_file import TokenFile, check_row
from forge_lab.data.shards import Shards
from forge_lab.data.text.records import Conversation
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import TuneSettings

logger = logging.getLogger(__name__)
T = TypeVar("T")
MAX_VAL_EXAMPLES = 256  # of conversations
VAL_SHARE = 0.05  # of the first labelled shard
_VAL_SEED = 42
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)


class InstructionExamples:
    """Examples in the order of training: one shard after another, each shuffled anew in every epoch.

    No step spans two shards: a shard's last step is filled with empty examples.

    Args:
        examples: The examples of all shards, in their stored order.
        step_size: The number of examples in one optimizer step.
        seed: Decides the order within each shard.
        shard_sizes: The number of examples in each shard. By default they are all one shard.
        by_length: Sort each step's examples, longest first. The order within a step does not change its gradient,
            and micro-batches of similar lengths need little padding.
        cut: The number of examples that were truncated to the context.
        left_out: The number that the context left no room for.
    """

    def __init__(
        self,
        examples: Examples,
        step_size: int,
        seed: int,
        *,
        shard_sizes: Sequence[int] = (),
        by_length: bool = False,
        cut: int = 0,
        left_out: int = 0,
    ) -> None:
        self.examples, self.cut, self.left_out = examples, cut, left_out
        self._step_size, self._seed, self._by_length = step_size, seed, by_length
        self._sizes = list(shard_sizes) or [len(examples)]
        self._first_steps = [0, *itertools.accumulate(math.ceil(size / step_size) for size in self._sizes)]
        self.steps_per_epoch = self._first_steps[-1]
        self._last: tuple[int, list[Example]] = (-1, [])

    def __len__(self) -> int:
        return self.steps_per_epoch * self._step_size

    def __getitem__(self, index: int) -> Example:
        step, place = divmod(index, self._step_size)
        if self._last[0] != step:
            self._last = step, self._step(step)
        return self._last[1][place] if place < len(self._last[1]) else EMPTY

    def ends_shard(self, step: int) -> bool:
        """Return whether this step, counted from 1, is the last of a shard."""
        return (step - 1) % self.steps_per_epoch + 1 in self._first_steps

    def _step(self, step: int) -> list[Example]:
        """Return the examples of one optimizer step, counted from 0."""
        epoch, step = divmod(step, self.steps_per_epoch)
        shard = bisect.bisect_right(self._first_steps, step) - 1
        first, size = sum(self._sizes[:shard]), self._sizes[shard]
        places = range(size)[(step - self._first_steps[shard]) * self._step_size :][: self._step_size]
        turn = epoch * len(self._sizes) + shard  # so that no two shards or epochs share an order
        chosen = [self.examples[first + shuffled(turn * size + place, size, self._seed)] for place in places]
        return sorted(chosen, key=lambda example: -len(example.input_ids)) if self._by_length else chosen


def content_of(example: Example) -> bytes:
    """Return a digest that duplicates share."""
    return hashlib.blake2b(example.input_ids.tobytes() + example.targets.tobytes(), digest_size=12).digest()


def tuning_data(
    conversations: Iterable[Conversation],
    tokenizer: Tokenizer,
    settings: TuneSettings,
    validation: Iterable[Conversation] = (),
    key: Callable[[Example], Hashable] = content_of,
) -> TrainingData:
    """Tokenise conversations into examples. Those longer than `settings.context` are left out, never cut.

    Args:
        conversations: The training conversations.
        tokenizer: The model's tokenizer, after `settle_layout`.
        settings: Resolved settings.
        validation: The source's own split. If it is empty, `settings.val_fraction` of `conversations` is held out.
        key: Examples with equal keys are duplicates.
    """
    layout, context = Layout(tokenizer), int(settings.context or 0)
    train, too_long = _encode(conversations, layout, context)
    if not train:
        raise ForgeError(
            f"All {len(too_long):,} examples are longer than the context of {context:,} tokens; the shortest has "
            f"{min(too_long):,}. Set a longer context, or give shorter examples."
            if too_long
            else f"{settings.dataset} holds no example. Give records with an instruction and an output."
        )
    if too_long:
        logger.warning(
            "%d of %d examples are longer than the context of %d tokens, and are left out. The longest has %d.",
            *(len(too_long), len(too_long) + len(train), context, max(too_long)),
        )
    val, val_too_long = _encode(validation, layout, context)
    if val_too_long:
        logger.info("%d validation examples are longer than the context, and left out.", len(val_too_long))
    return split_data(train, val, tokenizer, settings, key, left_out=len(too_long))


def split_data(
    train: list[Any],
    val: list[Any],
    tokenizer: Tokenizer,
    settings: TuneSettings,
    key: Callable[[Example], Hashable] = content_of,
    left_out: int = 0,
) -> TrainingData:
    """Return examples as a run's data. If `val` is empty, `settings.val_fraction` of `train` is held out."""
    if not val:
        keys = list(map(key, train))
        distinct = list(dict(zip(keys, train, strict=True)).items())
        count = min(int(settings.val_fraction * len(distinct)), MAX_VAL_EXAMPLES)
        held_out = dict(distinct[place] for place in sorted(_sample(range(len(distinct)), count))[::-1])
        train = [example for own, example in zip(keys, train, strict=True) if own not in held_out]
        val = list(held_out.values())
    if not (val := _sample(val, MAX_VAL_EXAMPLES)):
        logger.info("No example is held out, so there is no validation loss.")
    digest = hashlib.sha256()
    for ids, targets, *_ in (*train, EMPTY, *val):
        digest.update(b"%d %b %b" % (len(ids), ids.tobytes(), targets.tobytes()))
    examples = InstructionExamples(
        train, settings.examples_per_step, settings.seed, by_length=True, left_out=left_out
    )
    return TrainingData(examples, val, tokenizer.vocab_size, tokenizer, digest.hexdigest())


def labelled_data(
    shards: Shards,
    *,
    context: int,
    vocab_size: int,
    step_size: int,
    seed: int,
    key: Callable[[Example], Hashable] = content_of,
) -> TrainingData:
    """Return the rows of labelled shards, cut to the context. Only one shard is in memory at a time.

    Without a validation split, 5% of the first shard is held out.

    Args:
        shards: Instruction data that is tokenised already.
        context: The maximum number of tokens in an example.
        vocab_size: The model's. An id at or above it raises `ForgeError`.
        step_size: The number of examples in one optimizer step.
        seed: Decides the order within each shard.
        key: Examples with equal keys are duplicates.
    """
    if not shards.paths["train"]:
        raise ForgeError("The shards have only validation and test splits. Add the training split.")
    val = list(_own_validation(shards, context, vocab_size))
    val = _sample(val, len(val))
    digest = hashlib.sha256(b"".join(map(content_of, val)))
    train = _ShardRows(shards.paths["train"], context)
    for shard in range(len(shards.paths["train"])):
        keys = train.scan(shard, vocab_size, key, digest)
        if keys and not val:
            for number in _sample(list(keys), max(int(VAL_SHARE * len(keys)), 1)):
                val.append(_example_of(train.file(shard)[number], context))
                del keys[number]
        held_out = set(map(key, val))
        train.numbers.append(np.array([number for number in keys if keys[number] not in held_out], np.int64))
        if duplicates := len(keys) - len(train.numbers[-1]):
            digest.update(b"%d duplicates" % duplicates)
    if not len(train):
        raise ForgeError(
            f"{shards.path} leaves no row to train on: {len(val)} held out for validation, and {train.left_out:,} "
            f"without a label in the first {context:,} tokens. Give more rows, or a longer context."
        )
    if train.cut or train.left_out:
        logger.info(
            "%d rows are cut to the context of %d tokens, and %d without a label there are left out.",
            *(train.cut, context, train.left_out),
        )
    sizes = list(map(len, train.numbers))
    examples = InstructionExamples(
        train, step_size, seed, shard_sizes=sizes, cut=train.cut, left_out=train.left_out
    )
    return TrainingData(examples, val, vocab_size, shards.tokenizer, digest.hexdigest())


def settle_layout(tokenizer: Tokenizer, settings: TuneSettings) -> None:
    """Give the tokenizer the chat template that the run trains with, and saves.

    A template that inserts today's date gets a fixed one, or the run could not resume tomorrow.
    """

    def dated(template: str) -> str:
        return _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)

    config = tokenizer.config
    template = config.pop("chat_template", None)
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if template and settings.chat_template:
        named = isinstance(template, dict)
        config["chat_template"] = {k: dated(v) for k, v in template.items()} if named else dated(template)
    elif settings.full:  # other software needs one to chat
        config["chat_template"] = heading_template(tokenizer)
    if Layout(tokenizer).templated:
        config[TRAIN_OPENINGS] = True


def check_embedding(data: TrainingData, size: int, model: object) -> None:
    """Raise unless `model`, whose embedding has `size` rows, has a row for every id in `tuning_data`'s result."""
    if data.tokenizer:
        examples = (part[index] for part in (data.train, data.val) for index in range(len(part)))
        data.tokenizer.check_embedding((ids for example in examples for ids in example[:2]), size, model)


class _ShardRows:
    """The rows `numbers[shard]` of each shard, as examples. Only the shard that was read last stays open."""

    def __init__(self, paths: Sequence[Path], context: int) -> None:
        self._paths, self._context = paths, context
        self._open: dict[int, TokenFile] = {}
        self.numbers: list[np.ndarray] = []
        self.cut = self.left_out = 0

    def __len__(self) -> int:
        return sum(map(len, self.numbers))

    def __getitem__(self, index: int) -> Example:
        for shard, numbers in enumerate(self.numbers):
            if index < len(numbers):
                return _example_of(self.file(shard)[numbers[index]], self._context)
            index -= len(numbers)
        raise IndexError(index)

    def file(self, shard: int) -> TokenFile:
        if shard not in self._open:
            self._open.clear()  # before opening the next, or two shards would be in memory
            self._open[shard] = open_token_file(self._paths[shard])
        return self._open[shard]

    def scan(
        self, shard: int, vocab_size: int, key: Callable[[Example], Hashable], digest: Any
    ) -> dict[int, Hashable]:
        """Check a shard, and return the key of each row that has a target. Those rows are added to `digest`."""
        file, keys = self.file(shard), {}
        if file.labels is None:
            raise ForgeError(f"{file.path} has no labels, so its prompts would be trained on. Move it away.")
        file.check(vocab_size)
        for number, row in enumerate(file):
            if _has_target(example := _example_of(row, self._context)):
                keys[number] = key(example)
                self.cut += len(row.input_ids) > self._context + 1
                digest.update(b"%d %b %b" % (shard, example.input_ids.tobytes(), example.targets.tobytes()))
        self.left_out += len(file) - len(keys)
        return keys


def _own_validation(shards: Shards, context: int, vocab_size: int) -> Iterator[Example]:
    for row in shards.rows("val"):
        check_row(row, vocab_size, "The validation split")
        if row.labels is not None and _has_target(example := _example_of(row, context)):
            yield example


def _encode(
    conversations: Iterable[Conversation], layout: Layout, context: int
) -> tuple[list[Example], list[int]]:
    """Return the examples that fit the context, and the lengths of the others."""
    examples, too_long, remaining = [], [], iter(conversations)
    while chunk := list(itertools.islice(remaining, 1024)):
        for row in layout.format.encode_batch(chunk):
            if len(row.input_ids) > context:
                too_long.append(len(row.input_ids))
            elif (row.labels_or_ids() != IGNORE).any():
                examples.append(_example_of(row, context))
    for note, count in layout.format.notes.items():
        logger.warning("%d %s.", count, note)
    layout.format.notes.clear()
    return examples, too_long


def _example_of(row: Row, context: int) -> Example:
    """Shift a row into inputs and targets, each [at most context]. They are copies, so the shard can be freed."""
    end = context + 1
    return Example(row.input_ids[:end][:-1].astype(np.int64), row.labels_or_ids()[1:end].astype(np.int64))


def _has_target(example: Example) -> bool:
    return bool((example.targets != IGNORE).any())


def _sample(items: Sequence[T], count: int) -> list[T]:
    """Choose up to `count` items for validation. They come shuffled, since a run may use only the first ones."""
    return [items[shuffled(index, len(items), _VAL_SEED)] for index in range(min(count, len(items)))]
