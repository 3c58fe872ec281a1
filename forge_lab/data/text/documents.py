"""What a record holds: a text, a conversation, or a row that is already tokenised."""

import json
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from forge_lab.data.formats.token_file import Row, check_row
from forge_lab.data.shards import LARGEST_VOCABULARY
from forge_lab.errors import ForgeError

TEXT_KEYS = ("text", "content", "code")
_TURN_KEYS = ("conversations", "messages")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
# The fields of a question and its answer, in the layouts other than Alpaca's. The first pair that fits is read.
_PAIRS = (
    *product(("prompt", "question", "query", "input"), ("completion", "response", "answer", "output")),
    ("problem", "solution"),
)
_SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "ipython", "observation"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A turn's fields that reach the chat template unchanged. Each is read by some model's template.
_TURN_FIELDS = ("name", "tool_call_id", "tool_plan", "tools", "functions", "function_calls", *_REASONING_KEYS)
_TEMPLATE_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort")


class Turn(NamedTuple):
    """One message of a conversation.

    Attributes:
        role: system, user, assistant or tool. Also input, for material that goes with the instruction before it,
            and options, for an empty first turn whose `fields` are the chat template's arguments (`tools`).
        content: The text.
        trained: Whether it carries loss.
        fields: What else the chat template is given, such as `tool_calls` and `reasoning_content`.
    """

    role: str
    content: str
    trained: bool = False
    fields: dict[str, Any] | None = None


Conversation = list[Turn]
Document = str | Conversation | Row


@lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """A key as we compare it: letter case and surrounding space do not count."""
    return str(key).strip().lower().replace(" ", "_")


def has_known_fields(keys: Iterable[str], text_key: str | None) -> bool:
    """Whether a record with these keys can be read."""
    names = {field_name(key) for key in keys}
    if text_key:
        return field_name(text_key) in names
    single = ("input_ids", "instruction", "conversation", *_TURN_KEYS, *TEXT_KEYS)
    return not names.isdisjoint(single) or any(map(names.issuperset, _PAIRS))


def is_turn(value: Any) -> bool:
    """Whether a JSON value is one message of a conversation, rather than a record."""
    if not isinstance(value, Mapping):
        return False
    fields = {field_name(key): inner for key, inner in value.items()}
    speaker = field_name(str(fields.get("role") or fields.get("from")))
    return speaker in _ROLES and not fields.keys().isdisjoint(("content", "value", "tool_calls"))


def is_record(value: Any, text_key: str | None) -> bool:
    """Whether a JSON value is a record that can be read: an object with known fields, or a list of turns."""
    return has_known_fields(value, text_key) if isinstance(value, Mapping) else _holds_turns(value)


def wanted_fields(text_key: str | None) -> str:
    return text_key or (
        "text, content, code, messages, conversations, instruction, prompt and completion, question and answer, "
        "or input_ids"
    )


def document_of(record: Any, place: str, text_key: str | None) -> Document:
    """Read one record. `place` locates it in error messages, and `text_key` names a field to take as text."""
    if isinstance(record, list) and record and isinstance(record[0], Mapping):
        return _turns(record, "the record", place)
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
        return _preamble(fields, place) + _turns(fields[turns], turns, place)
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
        return _text(next((fields[key] for key in TEXT_KEYS if fields.get(key)), fields[text]), place)
    if fields.get("conversation"):
        return _preamble(fields, place) + _turns(fields["conversation"], "conversation", place)
    pairs = [pair for pair in _PAIRS if fields.keys() >= set(pair)]
    return _exchange(fields, *next((p for p in pairs if fields[p[1]]), pairs[0]), place) if pairs else ""


def texts_in(document: Document) -> list[str]:
    """A document's text, or that of each turn followed by its reasoning and tool calls."""
    if isinstance(document, Row):
        return []
    if isinstance(document, str):
        return [document]
    return [str(text) for turn in document for text in (turn.content, *(turn.fields or {}).values())]


def _fields(record: Mapping[str, Any], place: str) -> dict[str, Any]:
    """The record by `field_name`. NaN, which pandas writes for a missing value, becomes None."""
    fields = {field_name(key): None if _is_missing(value) else value for key, value in record.items()}
    if len(fields) < len(record):
        names = sorted(map(field_name, record))
        twice = next(name for name, following in pairwise(names) if name == following)
        raise ForgeError(f"{place} has the field {twice} twice, in different spellings. Rename one of them.")
    return fields


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _preamble(fields: dict[str, Any], place: str) -> Conversation:
    """The turns for what a record holds beside its messages: template arguments, and a system prompt."""
    options = {}
    if tools := fields.get("tools") or fields.get("functions"):
        listed = [_parsed(tool) for tool in _list(tools, "tools", place)]
        if not all(isinstance(tool, Mapping) for tool in listed):
            raise ForgeError(
                f"{place} should have JSON schemas in tools. Fix that record, or remove the field."
            )
        options["tools"] = listed or None
    if isinstance(documents := fields.get("documents"), list) and all(
        isinstance(d, Mapping) for d in documents
    ):
        options["documents"] = documents or None
    if isinstance(switches := _parsed(fields.get("chat_template_kwargs")), Mapping):
        options |= {name: switches.get(name) for name in _TEMPLATE_SWITCHES}
    turns = [Turn("options", "", fields=given)] if (given := _template_fields(options, place)) else []
    system = _message_text(fields.get("system") or fields.get("system_prompt"), place)
    return [*turns, Turn("system", system)] if system.strip() else turns


def _exchange(fields: dict[str, Any], question: str, answer: str, place: str) -> Conversation:
    """A record of one question and its answer, either of which may be a list of turns."""
    turns = _preamble(fields, place)
    for pair in _list(fields["history"], "history", place) if fields.get("history") else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ForgeError(f"{place} should have [question, answer] pairs in history. Fix that record.")
        asked, answered = (_text(text, place) for text in pair)
        turns += [Turn("user", asked), Turn("assistant", answered, bool(answered.strip()))]
    if _holds_turns(fields[question]):  # answers inside a prompt are context, and carry no loss
        turns += [turn._replace(trained=False) for turn in _turns(fields[question], question, place)]
    else:
        turns.append(Turn("user", _message_text(fields[question], place)))
    materials = (_message_text(fields.get(key), place) for key in ("input", "context") if key != question)
    if material := next((text for text in materials if text.strip()), None):
        turns.append(Turn("input", material))
    if _holds_turns(fields[answer]):
        return turns + _turns(fields[answer], answer, place)
    text, reasoning = _message_text(fields[answer], place), fields.get("reasoning_content")
    extra = {"reasoning_content": _text(reasoning, place)} if reasoning else None
    return [*turns, Turn("assistant", text, True, extra)] if text.strip() else turns


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def _turns(value: Any, name: str, place: str) -> Conversation:
    return [_turn(turn, place) for turn in _list(value, name, place)]


def _turn(turn: Any, place: str) -> Turn:
    fields = _fields(turn, place) if isinstance(turn, Mapping) else {}
    speaker = fields.get("role") or fields.get("from")
    if speaker is None or fields.keys().isdisjoint(("content", "value", "tool_calls", "function_call")):
        raise ForgeError(f"{place} has a turn without role and content (or from and value). Add them.")
    if (role := _ROLES.get(speaker := field_name(str(speaker)))) is None:
        raise ForgeError(f"{place} has the unknown speaker {speaker!r}. Use one of {', '.join(_ROLES)}.")
    content = fields["content"] if fields.get("content") not in (None, "") else fields.get("value")
    reasoning = next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker == "function_call":  # LLaMA-Factory's ShareGPT files have the call as the turn's text
        content, calls = None, content
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list) and (thoughts := [part for part in content if _type_of(part) == "thinking"]):
        reasoning = "".join(
            _message_text(part.get("thinking") or part.get("text"), place) for part in thoughts
        )
        content = [part for part in content if _type_of(part) != "thinking"]
    text = _message_text(content, place)
    extra = {key: fields.get(key) for key in _TURN_FIELDS}
    extra["tool_calls"] = _tool_calls(calls, place) or None if calls else None
    extra["reasoning_content"] = _message_text(reasoning, place) or None
    trained = role == "assistant" and fields.get("weight") != 0 and bool(text.strip() or extra["tool_calls"])
    return Turn(role, text, trained, _template_fields(extra, place))


def _tool_calls(value: Any, place: str) -> list[Any]:
    """Calls as chat templates expect them. OpenAI's older `function_call` is a single one, without a wrapper."""
    if not isinstance(calls := _parsed(value), list):
        calls = [calls]
    wrapped = [
        c if isinstance(c, Mapping) and "function" in c else {"type": "function", "function": c}
        for c in calls
    ]
    if not all(
        isinstance(c["function"], Mapping) and isinstance(c["function"].get("name"), str) for c in wrapped
    ):
        raise ForgeError(f"{place} has a tool call without a function's name. Fix that record.")
    return wrapped


def _template_fields(fields: dict[str, Any], place: str) -> dict[str, Any] | None:
    """The fields that have a value, checked to hold only text that can be tokenised."""
    if given := {key: value for key, value in fields.items() if value is not None}:
        _text(json.dumps(given, ensure_ascii=False, default=str), place)
    return given or None


def _row(fields: dict[str, Any], place: str) -> Row:
    columns = {}
    for name in ("input_ids", "labels", "attention_mask"):
        if name == "input_ids" or fields.get(name) is not None:
            values = _list(fields[name], name, place)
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


def _parsed(value: Any) -> Any:
    """A table holds a list or an object as JSON in a cell. Returns None for a cell that is not JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def _list(value: Any, name: str, place: str) -> list[Any]:
    if not isinstance(value := _parsed(value), list):
        raise ForgeError(
            f"{place} should have a list in {name} (in a table, written as JSON). Fix that record."
        )
    return value


def _type_of(part: Any) -> Any:
    return part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__


def _message_text(value: Any, place: str) -> str:
    """Text, a list of text parts, or a number: a spreadsheet turns the answer "42" into one."""
    if isinstance(value, (int, float)) and not _is_missing(value):
        return str(value)
    if not isinstance(value, list):
        return _text(value, place)
    for part in value:
        if _type_of(part) not in ("text", "input_text", "output_text") or "text" not in part:
            raise ForgeError(
                f"{place} has a list with a part of type {_type_of(part)} where text should be. Only parts such as "
                '{"type": "text", "text": "..."} can be trained on. Fix or remove that record.'
            )
    return "".join(_text(part["text"], place) for part in value)


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        if _is_missing(value):
            return ""
        raise ForgeError(
            f"{place} has {type(value).__name__} where text should be. Fix it, or check text_key."
        )
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ForgeError(
                f"{place} holds half of a character ({value[error.start]!a}). Fix or remove that record."
            ) from None
    return value
