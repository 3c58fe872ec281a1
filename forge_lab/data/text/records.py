"""Turning a record into a document: a text, a conversation, or a row that is already tokenised."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from forge_lab.data.examples import Row
from forge_lab.data.formats.token_file import check_row
from forge_lab.data.shards import LARGEST_VOCABULARY
from forge_lab.data.text.marks import bad_marks, is_flag
from forge_lab.errors import ForgeError

TEXT_KEYS = ("text", "content", "code")
_TURN_KEYS = ("conversations", "messages")
_QUESTION_KEYS = ("prompt", "question", "query", "input")
# Where a record has its prompt. The first that it fills is used.
PROMPT_KEYS = ("prompt", *_TURN_KEYS, "conversation", "instruction", "question", "query", "problem", "input")
_ANSWER_KEYS = ("output", "response", "completion", "answer")
# The (question, answer) field names of layouts other than Alpaca's. The first pair that a record has is used.
_PAIRS = (
    *product(_QUESTION_KEYS, ("completion", "response", "answer", "output")),
    ("problem", "solution"),
)
_PREFERENCE = ("chosen", "rejected")
_ANSWERED_IN = (*_TURN_KEYS, *_ANSWER_KEYS, "conversation", "completions", "solution")
# Beside `prompt` and `completion`, the fields that would be read in their place, and those that add to the prompt.
READ_AS_ANSWER = (
    *_TURN_KEYS,
    *TEXT_KEYS,
    *_ANSWER_KEYS[:3],
    "conversation",
    "input_ids",
    "reasoning_content",
)
READ_AS_PROMPT = ("system", "system_prompt", "history", "input", "context")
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
        role: system, user, assistant or tool. Also `input`, for Alpaca's input to the preceding instruction,
            and `options`, for an empty first turn whose `fields` are the chat template's arguments (`tools`).
        content: The text.
        trained: Whether its tokens count in the loss.
        fields: Other fields for the chat template, such as `tool_calls` and `reasoning_content`.
        marks: Its fields that mark it as not to be learnt. `Corpus` then turns `trained` off.
    """

    role: str
    content: str
    trained: bool = False
    fields: dict[str, Any] | None = None
    marks: frozenset[str] = frozenset()


Conversation = list[Turn]
Document = str | Conversation | Row


@lru_cache(maxsize=1024)
def field_name(key: object) -> str:
    """Normalise a key for comparison: lower case, stripped, with underscores for spaces."""
    return str(key).strip().lower().replace(" ", "_")


def fields_of(record: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Return the record with normalised keys. NaN, which pandas writes for a missing value, becomes None."""
    fields = {field_name(key): None if is_missing(value) else value for key, value in record.items()}
    if len(fields) < len(record):
        names = sorted(map(field_name, record))
        twice = next(name for name, following in pairwise(names) if name == following)
        raise ForgeError(f"{place} has the field {twice} twice, in different spellings. Rename one of them.")
    return fields


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def parse_json_cell(value: Any) -> Any:
    """Parse a string as JSON, which is how tables store lists and objects. Return None if it is not JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def as_list(value: Any, name: str, place: str) -> list[Any]:
    if not isinstance(value := parse_json_cell(value), list):
        raise ForgeError(
            f"{place} should have a list in {name} (in a table, written as JSON). Fix that record."
        )
    return value


def as_text(value: Any, place: str) -> str:
    """Check that `value` is valid text, and return it. A missing value gives the empty string."""
    if not isinstance(value, str):
        if is_missing(value):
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


def is_turn(value: Any) -> bool:
    """Return whether a JSON value is one message of a conversation, rather than a record."""
    if not isinstance(value, dict):
        return False
    fields = {field_name(key): inner for key, inner in value.items()}
    speaker = field_name(str(fields.get("role") or fields.get("from")))
    return speaker in _ROLES and not fields.keys().isdisjoint(("content", "value", "tool_calls"))


def preamble(fields: dict[str, Any], place: str) -> Conversation:
    """Build the turns that precede a record's messages: the template's arguments, and a system prompt."""
    options = {}
    if tools := fields.get("tools") or fields.get("functions"):
        listed = [parse_json_cell(tool) for tool in as_list(tools, "tools", place)]
        if not all(isinstance(tool, dict) for tool in listed):
            raise ForgeError(
                f"{place} should have JSON schemas in tools. Fix that record, or remove the field."
            )
        options["tools"] = listed or None
    if isinstance(documents := fields.get("documents"), list) and all(isinstance(d, dict) for d in documents):
        options["documents"] = documents or None
    if isinstance(switches := parse_json_cell(fields.get("chat_template_kwargs")), Mapping):
        options |= {name: switches.get(name) for name in _TEMPLATE_SWITCHES}
    turns = [Turn("options", "", fields=given)] if (given := _template_fields(options, place)) else []
    system = message_text(fields.get("system") or fields.get("system_prompt"), place)
    return [*turns, Turn("system", system)] if system.strip() else turns


def as_turns(answer: Any, name: str, place: str) -> Conversation:
    """Return the turns of an answer that is a text, one message or a list of messages."""
    parsed = parse_json_cell(answer)
    if holds_turns(messages := [parsed] if is_turn(parsed) else parsed):
        return parse_turns(messages, name, place)
    text = message_text(answer, place)
    return [Turn("assistant", text, True)] if text.strip() else []


def holds_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def parse_turns(value: Any, name: str, place: str) -> Conversation:
    return [_parse_turn(turn, place) for turn in as_list(value, name, place)]


def _parse_turn(turn: Any, place: str) -> Turn:
    """Convert one message, in OpenAI's or ShareGPT's format, to a `Turn`."""
    fields = fields_of(turn, place) if isinstance(turn, dict) else {}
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
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list) and (thoughts := [part for part in content if _type_of(part) == "thinking"]):
        reasoning = "".join(
            message_text(part.get("thinking") or part.get("text"), place) for part in thoughts
        )
        content = [part for part in content if _type_of(part) != "thinking"]
    text = message_text(content, place)
    extra = {key: fields.get(key) for key in _TURN_FIELDS}
    extra["tool_calls"] = _tool_calls(calls, place) or None if calls else None
    extra["reasoning_content"] = message_text(reasoning, place) or None
    trained = role == "assistant" and fields.get("weight") != 0 and bool(text.strip() or extra["tool_calls"])
    marks = frozenset(bad_marks(fields) if trained else ())
    return Turn(role, text, trained, _template_fields(extra, place), marks)


def _tool_calls(value: Any, place: str) -> list[Any]:
    """Return tool calls as chat templates expect them. OpenAI's older `function_call` is one bare call."""
    if not isinstance(calls := parse_json_cell(value), list):
        calls = [calls]
    wrapped = [
        c if isinstance(c, dict) and "function" in c else {"type": "function", "function": c} for c in calls
    ]
    if not all(
        isinstance(c["function"], dict) and isinstance(c["function"].get("name"), str) for c in wrapped
    ):
        raise ForgeError(f"{place} has a tool call without a function's name. Fix that record.")
    return wrapped


def _template_fields(fields: dict[str, Any], place: str) -> dict[str, Any] | None:
    """Drop the fields that are None, and check that the others can be tokenised."""
    if given := {key: value for key, value in fields.items() if value is not None}:
        as_text(json.dumps(given, ensure_ascii=False, default=str), place)
    return given or None


def _type_of(part: Any) -> Any:
    """Return the `type` of a part of a message's content, or the Python type's name if the part is not a dict."""
    return part.get("type", "text") if isinstance(part, dict) else type(part).__name__


def message_text(value: Any, place: str) -> str:
    """Return the text of a string, a list of text parts, or a number (spreadsheets store "42" as one)."""
    if isinstance(value, (int, float)) and not is_missing(value):
        return str(value)
    if not isinstance(value, list):
        return as_text(value, place)
    for part in value:
        if _type_of(part) not in ("text", "input_text", "output_text") or "text" not in part:
            raise ForgeError(
                f"{place} has a list with a part of type {_type_of(part)} where text should be. Only parts such as "
                '{"type": "text", "text": "..."} can be trained on. Fix or remove that record.'
            )
    return "".join(as_text(part["text"], place) for part in value)


@lru_cache(maxsize=1024)
def has_known_fields(keys: tuple[str, ...], text_key: str | None) -> bool:
    """Return whether a record with these keys has a layout that can be read, or the field `text_key`."""
    names = {field_name(key) for key in keys}
    if text_key:
        return field_name(text_key) in names
    single = ("input_ids", "instruction", "conversation", *_TURN_KEYS, *TEXT_KEYS)
    return not names.isdisjoint(single) or any(map(names.issuperset, (*_PAIRS, _PREFERENCE)))


def is_record(value: Any, text_key: str | None) -> bool:
    """Return whether a JSON value is a readable record: an object with known fields, or a list of turns."""
    return has_known_fields(tuple(value), text_key) if isinstance(value, dict) else holds_turns(value)


def wanted_fields(text_key: str | None) -> str:
    """Describe the fields that a record needs, for an error message."""
    return text_key or (
        "text, content, code, messages, conversations, instruction, prompt and completion, question and answer, "
        "chosen and rejected, or input_ids"
    )


def document_of(fields: Any, place: str, text_key: str | None) -> Document:
    """Convert one record to a document.

    Args:
        fields: The record: a parsed JSON value or a table's row. An object has passed through `fields_of`.
        place: The record's file and line, for error messages.
        text_key: A field to read as plain text, whatever else the record has.
    """
    if isinstance(fields, list) and fields and isinstance(fields[0], dict):
        return parse_turns(fields, "the record", place)
    if not isinstance(fields, dict):
        return as_text(fields, place)
    if not has_known_fields(tuple(fields), text_key):
        raise ForgeError(
            f"{place} has no field {wanted_fields(text_key)}; it has {', '.join(fields) or 'none'}. "
            "Name the one that holds the text with text_key."
        )
    if text_key:
        return as_text(fields[field_name(text_key)], place)
    if "input_ids" in fields:
        return _token_row(fields, place)
    if is_preference(fields):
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
    if is_turn(fields):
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


def is_preference(fields: Any) -> bool:
    """Return whether a record's `chosen` and `rejected` are two answers, and not flags on another one."""
    if not (isinstance(fields, dict) and "chosen" in fields and "rejected" in fields):
        return False
    other = any(map(fields.get, (*_ANSWERED_IN, *TEXT_KEYS)))
    return not (other and all(is_missing(fields[key]) or is_flag(fields[key]) for key in _PREFERENCE))


def marks_on(fields: Any, text_key: str | None) -> set[str]:
    """Return the fields that mark a record as bad. Beside plain text or token ids, only a verdict does."""
    if not isinstance(fields, dict) or field_name(text_key) in (*_QUESTION_KEYS, "instruction", "problem"):
        return set()
    if "input_ids" in fields:  # these have a value for each token
        fields = fields | dict.fromkeys(("labels", "loss_mask", "mask"))
    if is_preference(fields):  # either answer may be "No" or "0"
        fields = fields | dict.fromkeys(_PREFERENCE)
    return bad_marks(fields, has_answer=not fields.keys().isdisjoint(_ANSWERED_IN))


def labelled_answers(record: Any, name: str, on_turns: bool) -> Iterator[tuple[Any, str]]:
    """Yield the field `name` with the answer that it belongs to: a record's own, or those of the record's turns."""
    fields = record if isinstance(record, dict) else {"messages": record}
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


def question_turns(fields: dict[str, Any], question: str, place: str) -> Conversation:
    """Build the turns before a record's answer. The field `question` is a text or a list of turns."""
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
    return turns


def _exchange(fields: dict[str, Any], question: str, answer: str, place: str) -> Conversation:
    """Build the conversation of a record with a question and an answer. Either may be a list of turns."""
    turns = question_turns(fields, question, place)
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
