"""Training examples for instruction tuning: one complete conversation in each, grouped by length."""

import hashlib
import logging
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from datetime import date
from itertools import islice

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.conversations.chat_template import TRAIN_OPENINGS
from forge_lab.data.examples import EMPTY, IGNORE, Example, TrainingData, shuffled
from forge_lab.data.loaders.instructions import content_of, next_token_example, validation_indices
from forge_lab.data.text.records import Conversation
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import TuneSettings

logger = logging.getLogger(__name__)
MAX_VAL_EXAMPLES = 256
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)


def settle_layout(tokenizer: Tokenizer, chat_template: bool) -> None:
    """Set the tokenizer's chat template for training: remove it unless `chat_template`, and fix its date.

    With today's date in the examples, a run could not resume tomorrow.
    """
    template = tokenizer.config.pop("chat_template", None)
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if template and chat_template:
        named = isinstance(template, dict)
        tokenizer.config["chat_template"] = (
            {name: _with_fixed_date(text) for name, text in template.items()}
            if named
            else _with_fixed_date(template)
        )


def _with_fixed_date(template: str) -> str:
    return _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)


def check_embedding(data: TrainingData, size: int, model: object) -> None:
    """Raise unless `model`, whose embedding has `size` rows, has a row for every id in `tuning_data`'s result."""
    if data.tokenizer:
        examples = (part[index] for part in (data.train, data.val) for index in range(len(part)))
        data.tokenizer.check_embedding((ids for example in examples for ids in example[:2]), size, model)


class BucketedExamples:
    """Shuffles examples for each epoch, and sorts each step's `step_size` examples by length, longest first.

    The order within a step does not change its gradient, and micro-batches of similar lengths need little
    padding. An epoch's last step is filled with empty examples. `too_long` counts the examples that were left
    out.
    """

    def __init__(self, examples: Sequence[Example], step_size: int, seed: int, too_long: int = 0) -> None:
        self.examples, self.too_long, self._step_size, self._seed = examples, too_long, step_size, seed
        self.steps_per_epoch = math.ceil(len(examples) / step_size)
        self._last: tuple[int, list[Example]] = (-1, [])

    def __len__(self) -> int:
        return self.steps_per_epoch * self._step_size

    def __getitem__(self, index: int) -> Example:
        step, place = divmod(index, self._step_size)
        if self._last[0] != step:
            self._last = step, self._step(step)
        return self._last[1][place] if place < len(self._last[1]) else EMPTY

    def _step(self, step: int) -> list[Example]:
        """Return the examples of one optimizer step, longest first."""
        (epoch, step), count = divmod(step, self.steps_per_epoch), len(self.examples)
        places = range(step * self._step_size, min((step + 1) * self._step_size, count))
        chosen = (self.examples[shuffled(epoch * count + place, count, self._seed)] for place in places)
        return sorted(chosen, key=lambda example: -len(example.input_ids))


def tuning_data(
    conversations: Iterable[Conversation],
    tokenizer: Tokenizer,
    settings: TuneSettings,
    validation: Iterable[Conversation] = (),
    *,
    resumed: str | None = None,
    legacy: bool = False,
) -> TrainingData:
    """Tokenise conversations into examples. Those longer than `settings.context` are left out, never cut.

    Args:
        conversations: The training conversations.
        tokenizer: The model's tokenizer, after `settle_layout`.
        settings: Resolved settings.
        validation: The validation conversations. If there are none, a share of `conversations` is held out.
        resumed: The data fingerprint of the run being resumed. A run of release 0.1 keeps its labels.
        legacy: Hold out examples as runs of earlier releases did: with their duplicates left in training, and with
            training examples standing in if there are too few.
    """
    layout = Layout(tokenizer)
    if layout.templated:
        tokenizer.config[TRAIN_OPENINGS] = True
    if not (resumed and layout.templated):
        return _tuning_data(conversations, validation, layout, settings, legacy)
    conversations, validation = list(conversations), list(validation)
    data = _tuning_data(conversations, validation, layout, settings, legacy)
    if data.fingerprint != resumed:
        tokenizer.config[TRAIN_OPENINGS] = False
        older = _tuning_data(conversations, validation, layout, settings, legacy)
        if older.fingerprint == resumed:
            return older
        tokenizer.config[TRAIN_OPENINGS] = True
    return data


def _tuning_data(
    conversations: Iterable[Conversation],
    validation: Iterable[Conversation],
    layout: Layout,
    settings: TuneSettings,
    legacy: bool,
) -> TrainingData:
    """Tokenise the conversations with `layout`, hold out validation examples, and fingerprint the result."""
    tokenizer, context = layout.tokenizer, int(settings.context or 0)
    examples, too_long = _encode(conversations, layout, context)
    if not examples:
        raise ForgeError(
            f"All {len(too_long):,} examples are longer than the context of {context:,} tokens; the shortest has "
            f"{min(too_long):,}. Set a longer context, or give shorter examples."
            if too_long
            else f"{settings.dataset} holds no example. Give records with an instruction and an output."
        )
    if too_long:
        logger.warning(
            "%d of %d examples are longer than the context of %d tokens, and are left out. The longest has %d.",
            *(len(too_long), len(too_long) + len(examples), context, max(too_long)),
        )
    val, val_too_long = _encode(validation, layout, context)
    if val_too_long:
        logger.info(
            "%d validation examples are longer than the context, and are left out.", len(val_too_long)
        )
    if not val:
        keys = range(len(examples)) if legacy else [content_of(example) for example in examples]
        examples, val = _hold_out(examples, keys, settings.val_fraction)
    if not val and legacy:
        val = examples
    elif not val:
        logger.info("No example is held out, so there is no validation loss.")
    val = [val[place] for place in validation_indices(min(len(val), MAX_VAL_EXAMPLES), len(val))]
    digest = hashlib.sha256()
    for ids, targets, _weights in (*examples, EMPTY, *val):
        digest.update(b"%d %b %b" % (len(ids), ids.tobytes(), targets.tobytes()))
    train = BucketedExamples(examples, settings.examples_per_step, settings.seed, len(too_long))
    return TrainingData(train, val, tokenizer.vocab_size, tokenizer, digest.hexdigest())


def _hold_out(
    examples: list[Example], keys: Sequence[Hashable], share: float
) -> tuple[list[Example], list[Example]]:
    """Return the training and the validation examples. Those with equal keys are duplicates, and never in both."""
    distinct = list(dict(zip(keys, examples, strict=True)).items())
    places = validation_indices(min(int(share * len(distinct)), MAX_VAL_EXAMPLES), len(distinct))
    val = dict(distinct[place] for place in sorted(places, reverse=True))
    return [example for key, example in zip(keys, examples, strict=True) if key not in val], list(
        val.values()
    )


def _encode(
    conversations: Iterable[Conversation], layout: Layout, context: int
) -> tuple[list[Example], list[int]]:
    """Return the examples that fit the context, and the lengths of the others."""
    examples, too_long, remaining = [], [], iter(conversations)
    while chunk := list(islice(remaining, 1024)):
        for row in layout.format.encode_batch(chunk):
            if len(row.input_ids) > context:
                too_long.append(len(row.input_ids))
            elif (row.labels_or_ids() != IGNORE).any():
                examples.append(next_token_example(row, context))
    for note, count in layout.format.notes.items():
        logger.warning("%d %s.", count, note)
    layout.format.notes.clear()
    return examples, too_long
