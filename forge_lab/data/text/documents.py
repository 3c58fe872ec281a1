"""What a record holds: a text, a conversation, or a row that is already tokenised."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from forge_lab.data.formats.token_file import Row, check_row
from forge_lab.data.shards import LARGEST_VOCABULARY
from forge_lab.errors import ForgeError

TEXT_KEYS = ("text", "content", "code")
_TURN_KEYS = ("conversations", "messages")
_ANSWER_KEYS = ("output", "response")
_ROLES = {
    **{"system": "system", "developer": "system", "human": "user", "user": "user", "tool": "tool"},
    **{"gpt": "assistant", "chatgpt": "assistant", "assistant": "assistant", "model": "assistant"},
}


class Turn(NamedTuple):
    """`role` is system, user, assistant, tool, or input: the material that goes with the instruction before it."""

    role: str
    content: str
    trained: bool = False


Conversation = list[Turn]
Document = str | Conversation | Row


@lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """A key as we compare it: letter case and surrounding space do not count."""
    return str(key).strip().lower().replace(" ", "_")


def has_known_fields(keys: Iterable[str], text_key: str | None) -> bool:
    names = {field_name(key) for key in keys}
    if text_key:
        return field_name(text_key) in names
    return not names.isdisjoint(("input_ids", "instruction", *_TURN_KEYS, *TEXT_KEYS))


def wanted_fields(text_key: str | None) -> str:
    return text_key or "text, content, code, messages, conversations, instruction or input_ids"


def document_of(record: Any, place: str, text_key: str | None) -> Document:
    """`place` locates the record in messages."""
    if not isinstance(record, Mapping):
        return _text(record, place)
    fields = _fields(record, place)
    if not has_known_fields(fields, text_key):
        raise ForgeError(
            f"{place} has no field {wanted_fields(text_key)}; it has {', '.join(map(str, record)) or 'none'}. "
            "Name the one that holds the text with text_key."
        )
    if text_key:
        return _text(fields[field_name(text_key)], place)
    if "input_ids" in fields:
        return _row(fields, place)
    if turns := next((key for key in _TURN_KEYS if fields.get(key)), None):
        system = [Turn("system", _text(fields["system"], place))] if fields.get("system") else []
        return system + [_turn(turn, place) for turn in _list(fields[turns], turns, place)]
    if "instruction" in fields:
        return _exchange(fields, place)
    return _text(next((fields[key] for key in TEXT_KEYS if key in fields), None), place)


def _fields(record: Mapping[str, Any], place: str) -> dict[str, Any]:
    fields = {field_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        names = [field_name(key) for key in record]
        twice = next(name for name in names if names.count(name) > 1)
        raise ForgeError(f"{place} has the field {twice} twice, in different spellings. Rename one of them.")
    return fields


def _exchange(fields: dict[str, Any], place: str) -> Conversation:
    if (answer_key := next((key for key in _ANSWER_KEYS if key in fields), None)) is None:
        raise ForgeError(
            f"{place} has an instruction but no field output. Add it, or name a text with text_key."
        )
    parts = {
        "system": fields.get("system"),
        "user": fields["instruction"],
        "input": fields.get("input", fields.get("context")),
        "assistant": fields[answer_key],
    }
    # A spreadsheet turns the answer "42" into a number.
    texts = {role: str(v) if isinstance(v, (int, float)) else _text(v, place) for role, v in parts.items()}
    turns = [
        Turn(role, text, role == "assistant")
        for role, text in texts.items()
        if text.strip() or role == "user"
    ]
    earlier = []  # Alpaca's history: pairs of a question and its answer
    for pair in _list(fields["history"], "history", place) if fields.get("history") else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ForgeError(f"{place} should have [question, answer] pairs in history. Mend that record.")
        earlier += [Turn("user", _text(pair[0], place)), Turn("assistant", _text(pair[1], place), True)]
    system = int(turns[0].role == "system")
    return turns[:system] + earlier + turns[system:]


def _turn(turn: Any, place: str) -> Turn:
    fields = _fields(turn, place) if isinstance(turn, Mapping) else {}
    speaker = fields.get("role") or fields.get("from")
    if speaker is None or ("content" not in fields and "value" not in fields):
        raise ForgeError(f"{place} has a turn without role and content (or from and value). Add them.")
    if (role := _ROLES.get(field_name(str(speaker)))) is None:
        raise ForgeError(f"{place} has the unknown speaker {speaker!r}. Use one of {', '.join(_ROLES)}.")
    if fields.get("tool_calls"):
        raise ForgeError(f"{place} has tool_calls, which would be lost. Write them into the turn's content.")
    content = fields.get("content") or fields.get("value")
    if isinstance(content, list) and all(isinstance(p, Mapping) and p.get("type") == "text" for p in content):
        content = "".join(_text(part.get("text"), place) for part in content)
    text = _text(content, place)
    return Turn(role, text, role == "assistant" and fields.get("weight") != 0 and bool(text.strip()))


def _row(fields: dict[str, Any], place: str) -> Row:
    columns = {}
    for name in ("input_ids", "labels", "attention_mask"):
        if name == "input_ids" or fields.get(name) is not None:
            values = _list(fields[name], name, place)
            if not all(type(value) is int and abs(value) < 2**63 for value in values):
                raise ForgeError(f"{place} has something other than integers in {name}. Mend that record.")
            columns[name] = np.array(values, np.int64)
            if len(values) != len(columns["input_ids"]):
                raise ForgeError(
                    f"{place} has {len(columns['input_ids'])} input_ids, but {len(values)} in {name}. Mend that record."
                )
    real = columns.pop("attention_mask") != 0 if "attention_mask" in columns else slice(None)
    row = Row(*(column[real] for column in columns.values()))
    check_row(row, LARGEST_VOCABULARY, place)
    return row


def _list(value: Any, name: str, place: str) -> list[Any]:
    if isinstance(value, str):  # a table holds a list as JSON in a cell
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list):
        raise ForgeError(f"{place} should have a list in {name}. Mend that record.")
    return value


def _text(value: Any, place: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ForgeError(
            f"{place} has {type(value).__name__} where text should be. Mend it, or check text_key."
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ForgeError(
                f"{place} holds half of a character ({value[error.start]!a}). Mend or remove that record."
            ) from None
    return value
