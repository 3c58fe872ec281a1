"""Reading rows of prompts, which need no answer: for a reward to judge, or for `generate` to answer."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.records import (
    PROMPT_KEYS,
    TEXT_KEYS,
    Conversation,
    fields_of,
    holds_turns,
    parse_json_cell,
    question_turns,
)
from forge_lab.errors import ForgeError
from forge_lab.settings import ReadSettings

_KEYS = (*PROMPT_KEYS, *TEXT_KEYS)


class Prompt(NamedTuple):
    """One row of a data set of prompts.

    Attributes:
        turns: The conversation before the answer. A text is a user's turn. Answers at its end are left out.
        is_text: Whether it is the text of a field `prompt` or `text`.
        row: The row's columns as they are stored. A bare text or list of messages is the column `prompt`.
        place: Its file and line, for error messages.
        key: The field that holds the prompt.
    """

    turns: Conversation
    is_text: bool
    row: dict[str, Any]
    place: str
    key: str = "prompt"

    @property
    def text(self) -> str | None:
        """The text that TRL continues as it is. None unless that is the whole prompt."""
        return self.turns[0].content if self.is_text and len(self.turns) == 1 else None

    def messages(self) -> list[dict[str, Any]]:
        """Return the turns in OpenAI's format."""
        messages: list[dict[str, Any]] = []
        for turn in self.turns:
            if turn.role == "input":
                messages[-1]["content"] += f"\n\n{turn.content}"
            elif turn.role != "options":
                messages.append({"role": turn.role, "content": turn.content, **(turn.fields or {})})
        return messages


def read_prompts(source: str | Path, split: str | None = None, *, bare: bool = False) -> Iterator[Prompt]:
    """Yield the prompts of a file, folder or data set: of its `train`, `val` or `test` split, or by default all.

    A plain text file has a prompt on each line. `bare` is that of `prompt_of`.
    """
    corpus = _corpus_of(source, bare)
    for record, place in corpus.records(split):
        if isinstance(record, str) and place in map(str, corpus.paths):
            yield from (prompt_of(line, place) for line in record.split("\n") if line.strip())
        else:
            yield prompt_of(record, place, bare)


def prompt_of(record: Any, place: str, bare: bool = False) -> Prompt:
    """Convert a record to a `Prompt`. `place` is its file and line.

    With `bare`, nothing but a system prompt is added to a field `prompt`: the other columns may hold a reward's tests.
    """
    row = record if isinstance(record, dict) else {"prompt": record}
    fields = fields_of(row, place)
    empty = ForgeError(f"{place} has an empty prompt. Fill it, or remove that row.")
    if not (key := next((key for key in _KEYS if fields.get(key) not in (None, "", [])), None)):
        if fields.keys() & _KEYS:
            raise empty
        raise ForgeError(
            f"{place} has no prompt; its fields are {', '.join(map(str, row)) or 'none'}. "
            "Give it a field prompt, with a text or a list of messages."
        )
    if holds_turns(parsed := parse_json_cell(fields[key])):
        fields[key] = parsed
    if bare and key == "prompt":
        fields |= dict.fromkeys(("history", "input", "context"))
    turns = question_turns(fields, key, place)
    if key == "prompt" and turns[-1].role == "assistant":
        raise ForgeError(
            f"{place} has a prompt that ends with an assistant's turn. Remove that turn, or to begin the answer "
            "with it, give the prompt as a text that is laid out already."
        )
    while turns and turns[-1].role == "assistant":
        turns.pop()
    if not any(turn.content.strip() for turn in turns):
        raise empty
    return Prompt(turns, key in ("prompt", *TEXT_KEYS) and not holds_turns(fields[key]), row, place, key)


def _corpus_of(source: str | Path, bare: bool) -> Corpus:
    """Open `source`. A table's header is found by its fields, so each name that a prompt may have is tried."""
    for key in (None, *PROMPT_KEYS):
        with suppress(ForgeError):
            corpus = Corpus([source], ReadSettings(text_key=key))
            for record, place in corpus.records():
                prompt_of(record, place, bare)
                return corpus
    return Corpus([source], ReadSettings(text_key="prompt"))  # reading it reports what is wrong
