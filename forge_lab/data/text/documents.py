"""Turning a record into a document: a text, a conversation, or a row that is already tokenised."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from forge_lab.data.formats.token_file import Row, check_row
from forge_lab.data.shards import LARGEST_VOCABULARY
from forge_lab.data.text.fields import as_list, as_text, field_name, fields_of, is_missing, parse_json_cell
from forge_lab.data.text.marks import bad_marks, is_flag
from forge_lab.data.text.turns import (
    Conversation,
    Turn,
    as_turns,
    holds_turns,
    is_turn,
    message_text,
    parse_turns,
    preamble,
)
from forge_lab.errors import ForgeError

TEXT_KEYS = ("text", "content", "code")
_TURN_KEYS = ("conversations", "messages")
_QUESTION_KEYS = ("prompt", "question", "query", "input")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
# The (question, answer) field names of layouts other than Alpaca's. The first pair that a record has is used.
_PAIRS = (
    *product(_QUESTION_KEYS, ("completion", "response", "answer", "output")),
    ("problem", "solution"),
)
_PREFERENCE = ("chosen", "rejected")
_ANSWERED_IN = (*_TURN_KEYS, *_ANSWER_KEYS, "conversation", "completions", "solution")


Document = str | Conversation | Row


def has_known_fields(keys: Iterable[str], text_key: str | None) -> bool:
    """Return whether a record with these keys has a layout that can be read, or the field `text_key`."""
    names = {field_name(key) for key in keys}
    if text_key:
        return field_name(text_key) in names
    single = ("input_ids", "instruction", "conversation", *_TURN_KEYS, *TEXT_KEYS)
    return not names.isdisjoint(single) or any(map(names.issuperset, (*_PAIRS, _PREFERENCE)))


def is_record(value: Any, text_key: str | None) -> bool:
    """Return whether a JSON value is a readable record: an object with known fields, or a list of turns."""
    return has_known_fields(value, text_key) if isinstance(value, Mapping) else holds_turns(value)


def wanted_fields(text_key: str | None) -> str:
    """Describe the fields that a record needs, for an error message."""
    return text_key or (
        "text, content, code, messages, conversations, instruction, prompt and completion, question and answer, "
        "chosen and rejected, or input_ids"
    )


def document_of(record: Any, place: str, text_key: str | None, *, legacy: bool = False) -> Document:
    """Convert one record to a document.

    Args:
        record: A parsed JSON value, or a table's row as a dict.
        place: The record's file and line, for error messages.
        text_key: A field to read as plain text, whatever else the record has.
        legacy: Pass over `chosen` and `rejected`, as earlier releases did.
    """
    if isinstance(record, list) and record and isinstance(record[0], Mapping):
        return parse_turns(record, "the record", place)
    if not isinstance(record, Mapping):
        return as_text(record, place)
    fields = fields_of(record, place)
    if not has_known_fields(fields, text_key):
        raise ForgeError(
            f"{place} has no field {wanted_fields(text_key)}; it has {', '.join(map(str, record)) or 'none'}. "
            "Name the one that holds the text with text_key."
        )
    if text_key:
        return as_text(fields[field_name(text_key)], place)
    if "input_ids" in fields:
        return _token_row(fields, place)
    if not legacy and _is_pair(fields):
        return _chosen(fields, place)
    if turns := next((key for key in _TURN_KEYS if fields.get(key)), None):
        return preamble(fields, place) + parse_turns(fields[turns], turns, place)
    if "instruction" in fields:
        if not (answers := [key for key in _ANSWER_KEYS if key in fields]):
            raise ForgeError(
                f"{place} has an instruction but no field output. Add it, or name a text with text_key."
            )
        answer = next((key for key in answers if fields[key] not in (None, "")), answers[0])
        return _exchange(fields, "instruction", answer, place)
    if is_turn(record):
        raise ForgeError(
            f"{place} is a single turn of a conversation. Put each conversation's turns in one list, "
            "or set text_key to content to read the turns as plain text."
        )
    if text := next((key for key in TEXT_KEYS if key in fields), None):
        return as_text(next((fields[key] for key in TEXT_KEYS if fields.get(key)), fields[text]), place)
    if fields.get("conversation"):
        return preamble(fields, place) + parse_turns(fields["conversation"], "conversation", place)
    pairs = [pair for pair in _PAIRS if fields.keys() >= set(pair)]
    return _exchange(fields, *next((p for p in pairs if fields[p[1]]), pairs[0]), place) if pairs else ""


def is_preference(record: Any) -> bool:
    """Return whether a record's `chosen` and `rejected` are two answers, and not flags on another one."""
    return isinstance(record, Mapping) and _is_pair({field_name(key): value for key, value in record.items()})


def _is_pair(fields: dict[str, Any]) -> bool:
    """Like `is_preference`, for a record whose keys are already normalised."""
    if not fields.keys() >= set(_PREFERENCE):
        return False
    other = any(map(fields.get, (*_ANSWERED_IN, *TEXT_KEYS)))
    return not (other and all(is_missing(fields[key]) or is_flag(fields[key]) for key in _PREFERENCE))


def marks_on(record: Any, place: str, text_key: str | None) -> set[str]:
    """Return the fields that mark a record as bad. Beside plain text or token ids, only a verdict does."""
    if not isinstance(record, Mapping) or field_name(text_key) in (*_QUESTION_KEYS, "instruction", "problem"):
        return set()
    fields = fields_of(record, place)
    if "input_ids" in fields:  # these have a value for each token
        fields |= dict.fromkeys(("labels", "loss_mask", "mask"))
    if _is_pair(fields):  # either answer may be "No" or "0"
        fields |= dict.fromkeys(_PREFERENCE)
    return bad_marks(fields, has_answer=not fields.keys().isdisjoint(_ANSWERED_IN))


def labelled_answers(record: Any, name: str, on_turns: bool) -> Iterator[tuple[Any, str]]:
    """Yield the field `name` with the answer that it belongs to: a record's own, or those of the record's turns."""
    fields = fields_of(record, "A record") if isinstance(record, Mapping) else {"messages": record}
    answer = next((fields[key] for key in (*_ANSWERED_IN, *TEXT_KEYS) if fields.get(key)), "")
    turns = listed if holds_turns(listed := parse_json_cell(answer)) else []
    turns = [fields_of(turn, "A turn") for turn in turns if is_turn(turn)]
    said = [str(turn.get("content") or turn.get("value")) for turn in turns]
    if not on_turns:
        yield fields.get(name), said[-1] if said else str(answer)
    else:
        yield from ((turn.get(name), text) for turn, text in zip(turns, said, strict=True))


def texts_in(document: Document) -> list[str]:
    """Return a document's text, or each turn's text followed by its reasoning and tool calls."""
    if isinstance(document, Row):
        return []
    if isinstance(document, str):
        return [document]
    return [str(text) for turn in document for text in (turn.content, *(turn.fields or {}).values())]


def _exchange(fields: dict[str, Any], question: str, answer: str, place: str) -> Conversation:
    """Build the conversation of a record with a question and an answer. Either may be a list of turns."""
    turns = preamble(fields, place)
    for pair in as_list(fields["history"], "history", place) if fields.get("history") else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ForgeError(f"{place} should have [question, answer] pairs in history. Fix that record.")
        asked, answered = (as_text(text, place) for text in pair)
        turns += [Turn("user", asked), Turn("assistant", answered, bool(answered.strip()))]
    if holds_turns(fields[question]):  # answers inside a prompt are context, and carry no loss
        turns += [turn._replace(trained=False) for turn in parse_turns(fields[question], question, place)]
    else:
        turns.append(Turn("user", message_text(fields[question], place)))
    materials = (message_text(fields.get(key), place) for key in ("input", "context") if key != question)
    if material := next((text for text in materials if text.strip()), None):
        turns.append(Turn("input", material))
    if holds_turns(fields[answer]):
        return turns + parse_turns(fields[answer], answer, place)
    text, reasoning = message_text(fields[answer], place), fields.get("reasoning_content")
    extra = {"reasoning_content": as_text(reasoning, place)} if reasoning else None
    return [*turns, Turn("assistant", text, True, extra)] if text.strip() else turns


def _chosen(fields: dict[str, Any], place: str) -> Document:
    """Build the document of a preference pair's better answer, which may include its prompt."""
    chosen = as_turns(fields["chosen"], "chosen", place)
    if any(turn.role == "user" for turn in chosen):
        return preamble(fields, place) + chosen
    if key := next((key for key in (*_TURN_KEYS, "conversation") if fields.get(key)), None):
        turns = parse_turns(fields[key], key, place)
        if turns and turns[-1].role == "assistant":
            rejected = as_turns(fields["rejected"], "rejected", place)[-1:]
            if turns[-1].content.strip() not in (turn.content.strip() for turn in rejected):
                return preamble(fields, place) + turns
            turns.pop()
        return preamble(fields, place) + [turn._replace(trained=False) for turn in turns] + chosen
    if key := next((key for key in ("instruction", *_QUESTION_KEYS, "problem") if fields.get(key)), None):
        return _exchange(fields | {"chosen": None}, key, "chosen", place) + chosen
    return as_text(fields["chosen"], place)


def _token_row(fields: dict[str, Any], place: str) -> Row:
    """Convert a tokenised record to a `Row`, without the positions that its attention mask hides."""
    columns = {}
    for name in ("input_ids", "labels", "attention_mask"):
        if name == "input_ids" or fields.get(name) is not None:
            values = as_list(fields[name], name, place)
            if not all(type(value) is int and abs(value) < 2**63 for value in values):
                raise ForgeError(f"{place} has something other than integers in {name}. Fix that record.")
            columns[name] = np.array(values, np.int64)
            if len(values) != len(columns["input_ids"]):
                raise ForgeError(
                    f"{place} has {len(columns['input_ids'])} input_ids, but {len(values)} in {name}. Fix that record."
                )
    real = columns.pop("attention_mask") != 0 if "attention_mask" in columns else slice(None)
    row = Row(*(column[real] for column in columns.values()))
    check_row(row, LARGEST_VOCABULARY, place)
    return row
