"""Training data for preferences and for a reward, in TRL's forms: pairs of answers, and prompts alone.

As in TRL, messages get the chat template, and a text `prompt` is continued as it is.
"""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.conversations.chat_template import matching_copy
from forge_lab.data.examples import IGNORE, TrainingData
from forge_lab.data.instructions import content_of, split_data
from forge_lab.data.prompts import Prompt, prompt_of, read_prompts
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.files import MAX_DOCUMENT_CHARS
from forge_lab.data.text.private import holds_private_key
from forge_lab.data.text.records import (
    PROMPT_KEYS,
    Conversation,
    as_turns,
    fields_of,
    holds_turns,
    is_preference,
    parse_json_cell,
    preamble,
    texts_in,
)
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError, warn_once
from forge_lab.settings import TuneSettings

logger = logging.getLogger(__name__)
Ids = Sequence[int]


class Fork(NamedTuple):
    """A prompt and several answers to it in one row, so that the prompt is computed once.

    Attributes:
        input_ids: [tokens]: the prompt without its last token, and then each answer after a copy of that token.
        targets: [tokens]: the answers' ids, and `IGNORE` in the prompt.
        branches: [tokens]: 0 in the prompt, 1 in the first answer, 2 in the second, and so on.
        scores: For DPO, [2]: the reference's log-probability of each answer. For GRPO, [tokens]: the advantage.
    """

    input_ids: np.ndarray
    targets: np.ndarray
    branches: np.ndarray
    scores: np.ndarray | None = None

    @classmethod
    def of(cls, prompt: Ids, answers: Sequence[Ids]) -> "Fork":
        *shared, last = prompt
        parts = [(shared, [IGNORE] * len(shared)), *(([last, *answer[:-1]], answer) for answer in answers)]
        ids, targets = (np.concatenate(column).astype(np.int64) for column in zip(*parts, strict=True))
        return cls(ids, targets, np.repeat(np.arange(len(parts)), [len(part) for part, _ in parts]))


class Question(NamedTuple):
    """A prompt that has no answer yet, and so no `targets`. A reward is given its `prompt` and its `columns`."""

    input_ids: np.ndarray
    targets: np.ndarray
    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]


class _LeftOutError(Exception):
    """A row cannot be trained on. The message says which kind of row it is."""


def first_fields(dataset: str) -> dict[str, Any]:
    """Return the fields of the data set's first record, or none if it is no object or cannot be read."""
    with suppress(ForgeError):
        for record, place in Corpus([dataset]).records("train"):
            return fields_of(record, place) if isinstance(record, dict) else {}
    return {}


def preference_data(tokenizer: Tokenizer, settings: TuneSettings) -> TrainingData:
    """Tokenise the pairs of `settings.dataset` into `Fork`s, whose first answer is the chosen one."""
    corpus, encoder = Corpus([str(settings.dataset)]), _Encoder(tokenizer, settings)
    return encoder.data(corpus.records, lambda found: encoder.pair(*found), _prompt_in)


def question_data(tokenizer: Tokenizer, settings: TuneSettings) -> TrainingData:
    """Tokenise the prompts of `settings.dataset` into `Question`s. A column that a row lacks is None there."""
    encoder = _Encoder(tokenizer, settings)
    data = encoder.data(lambda split: read_prompts(str(settings.dataset), split, bare=True), encoder.question)
    questions: list[Any] = [*data.train.examples, *data.val]  # type: ignore[attr-defined, misc]
    names = {name: None for question in questions for name in question.columns}
    for question in questions:
        question.columns.update(names | question.columns)
    return replace(data, fingerprint=digest_of(questions, data.fingerprint))


def digest_of(questions: Iterable[Question], *more: object) -> str:
    """Hash the prompts and their columns, which may hold the right answers, with anything `more`."""
    content = [[(each.input_ids.tolist(), sorted(each.columns.items())) for each in questions], more]
    return hashlib.sha256(json.dumps(content, default=repr).encode()).hexdigest()


class _Encoder:
    """Tokenises rows, and counts those that it cuts or leaves out."""

    def __init__(self, tokenizer: Tokenizer, settings: TuneSettings) -> None:
        self._tokenizer, self._settings, self._layout = tokenizer, settings, Layout(tokenizer)
        self._backend, self._context = matching_copy(tokenizer.backend), int(settings.context or 0)
        self._notes: Counter[str] = Counter()

    def data(
        self,
        rows: Callable[[str], Iterable[Any]],
        encode: Callable[[Any], Any],
        key: Callable[[Any], Hashable] = content_of,
    ) -> TrainingData:
        """Encode the `rows` of each split. No copy of a validation or test row is trained on.

        If rows must be held out, those with one `key` stay on one side.
        """

        def encoded(split: str) -> Iterator[Any]:
            for row in rows(split):
                try:
                    yield encode(row)
                except _LeftOutError as reason:
                    self._notes[f"{reason} left out"] += 1

        test: list[Any] = []
        with suppress(ForgeError):  # a test split may lack its answers
            test.extend(encoded("test"))
        self._notes.clear()
        train, val = list(encoded("train")), list(encoded("val"))
        unseen = set(map(content_of, (*val, *test)))
        kept = [example for example in train if content_of(example) not in unseen]
        self._notes["copies of validation or test rows left out"] += len(train) - len(kept)
        notes = [f"{count:,} {note}" for note, count in (self._notes + self._layout.format.notes).items()]
        if not kept:
            raise ForgeError(
                f"{self._settings.dataset} leaves no row to train on: {'; '.join(notes) or 'it is empty'}. "
                "Give other rows, or a longer context."
            )
        for note in notes:
            logger.warning("%s: %s.", self._settings.dataset, note)
        return split_data(kept, val, self._tokenizer, self._settings, key)

    def question(self, prompt: Prompt) -> Question:
        _screen(prompt.turns)
        text = None if self._settings.chat else prompt.text
        ids = self._layout.prompt_ids(prompt.turns) if text is None else self._plain(text)
        self._check_room(len(ids))
        columns = {str(name): value for name, value in prompt.row.items() if name != "prompt"}
        shown = (
            next(t.content for t in prompt.turns[::-1] if t.role == "user")
            if prompt.is_text
            else prompt.messages()
        )
        return Question(np.array(ids), np.full(len(ids), IGNORE), shown, columns)

    def pair(self, record: Any, place: str) -> Fork:
        """Return a pair's row. Each answer, with the prompt, keeps its first `context` tokens."""
        if not is_preference(fields := fields_of(record, place) if isinstance(record, dict) else record):
            raise ForgeError(
                f"{place} lacks chosen or rejected, which every row of preferences needs. Add them, or remove that row."
            )
        prompt = prompt_of(record, place) if any(map(fields.get, PROMPT_KEYS)) else None
        answers = [as_turns(fields[side], side, place) for side in ("chosen", "rejected")]
        if not all(answers):
            raise _LeftOutError("pairs with an empty answer")
        for turns in answers:
            _screen([*(prompt.turns if prompt else []), *turns])
        texts = [fields[side] for side in ("chosen", "rejected")]
        is_text = all(isinstance(text, str) and not holds_turns(parse_json_cell(text)) for text in texts)
        if is_text and not (self._settings.chat or (prompt and prompt.text is None)):
            start, rows = self._plain_pair(prompt and prompt.text, texts)
        else:
            start, rows = self._chat_pair(prompt.turns if prompt else [], answers, fields, place)
        self._check_room(start)
        chosen, rejected = (ids[start : self._context] for ids in rows)
        if chosen == rejected or not (chosen and rejected):
            raise _LeftOutError("pairs whose answers do not differ within the context")
        if max(map(len, rows)) > self._context:
            self._notes[f"pairs cut to the context of {self._context:,} tokens"] += 1
        if start <= len(self._tokenizer.begin_ids):
            self._notes["pairs without a prompt (it belongs in the column prompt)"] += 1
        # Where nothing precedes the answers, they follow the token that precedes every document in pretraining.
        return Fork.of(rows[0][:start] or [self._tokenizer.eos_id], [chosen, rejected])

    def _plain_pair(self, prompt: str | None, answers: list[str]) -> tuple[int, list[list[int]]]:
        """Return the prompt's length and both rows. Without a prompt, it is the start that the answers share."""
        end = self._tokenizer.config["eos_token"]
        rows = [self._plain((prompt or "") + answer.removesuffix(end) + end) for answer in answers]
        if prompt is None:  # each answer keeps a character, and the space before it
            prompt = answers[0][: _shared_length(*(answer[:-1] for answer in answers))].removesuffix(" ")
        return _shared_length(self._plain(prompt), *rows), rows

    def _chat_pair(
        self, prompt: Conversation, answers: list[Conversation], fields: dict[str, Any], place: str
    ) -> tuple[int, list[list[int]]]:
        """Return the prompt's length and both rows. Answers that hold whole conversations bring their own prompt."""
        if all(turns[0].role != "assistant" for turns in answers):
            shared = _shared_length(*(turns[:-1] for turns in answers))
            prompt, answers = preamble(fields, place) + answers[0][:shared], [t[shared:] for t in answers]
        if not prompt or any(turns[0].role != "assistant" for turns in answers):
            raise ForgeError(
                f"{place} should have one prompt, and an assistant's turn after it in both chosen and rejected. "
                "Fix or remove that row."
            )
        context = [turn._replace(trained=False) for turn in prompt]
        rows = self._layout.format.encode_batch(
            [context + [turn._replace(trained=turn.role == "assistant") for turn in t] for t in answers]
        )
        starts = [int((row.labels_or_ids() != IGNORE).argmax()) for row in rows]
        ids = [row.input_ids.tolist() for row in rows]
        return _shared_length(ids[0][: min(starts)], ids[1]), ids

    def _plain(self, text: str) -> list[int]:
        """Encode a text that may be laid out already, with special tokens. It gets one begin token."""
        ids, begin = self._backend.encode(text, add_special_tokens=False).ids, self._tokenizer.begin_ids
        if self._layout.templated and text and self._layout.end_id not in ids:
            warn_once(
                f"{self._settings.dataset} has plain texts, which are continued as they are, as in TRL. To put them "
                "in the model's chat template, set chat, or give lists of messages."
            )
        return ids if ids[: len(begin)] == begin else begin + ids

    def _check_room(self, length: int) -> None:
        if length >= self._context:
            raise _LeftOutError(f"rows whose prompt fills the context of {self._context:,} tokens")


def _prompt_in(pair: Any) -> Hashable:
    """Return what the pairs of one prompt have in common. A pair without a prompt has only itself."""
    length = int((pair.branches == 0).sum()) + 1
    return pair.input_ids[:length].tobytes() if length > 1 else content_of(pair)


def _screen(turns: Conversation) -> None:
    texts = texts_in(turns)
    if sum(map(len, texts)) > MAX_DOCUMENT_CHARS:  # tokenising it would take gigabytes
        raise _LeftOutError(f"rows of more than {MAX_DOCUMENT_CHARS:,} characters")
    if any(map(holds_private_key, texts)):
        raise _LeftOutError("rows with a private key")


def _shared_length(*rows: Sequence[Any]) -> int:
    """Return how many items all rows begin with."""
    differing = (n for n, items in enumerate(zip(*rows, strict=False)) if items.count(items[0]) < len(items))
    return next(differing, min(map(len, rows)))
