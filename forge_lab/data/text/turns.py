"""The turns of a conversation, parsed from messages in OpenAI's or ShareGPT's format."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from forge_lab.data.text.fields import as_list, as_text, field_name, fields_of, is_missing, parse_json_cell
from forge_lab.data.text.marks import bad_marks
from forge_lab.errors import ForgeError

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


def is_turn(value: Any) -> bool:
    """Return whether a JSON value is one message of a conversation, rather than a record."""
    if not isinstance(value, Mapping):
        return False
    fields = {field_name(key): inner for key, inner in value.items()}
    speaker = field_name(str(fields.get("role") or fields.get("from")))
    return speaker in _ROLES and not fields.keys().isdisjoint(("content", "value", "tool_calls"))


def preamble(fields: dict[str, Any], place: str) -> Conversation:
    """Build the turns that precede a record's messages: the template's arguments, and a system prompt."""
    options = {}
    if tools := fields.get("tools") or fields.get("functions"):
        listed = [parse_json_cell(tool) for tool in as_list(tools, "tools", place)]
        if not all(isinstance(tool, Mapping) for tool in listed):
            raise ForgeError(
                f"{place} should have JSON schemas in tools. Fix that record, or remove the field."
            )
        options["tools"] = listed or None
    if isinstance(documents := fields.get("documents"), list) and all(
        isinstance(d, Mapping) for d in documents
    ):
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
    fields = fields_of(turn, place) if isinstance(turn, Mapping) else {}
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
        c if isinstance(c, Mapping) and "function" in c else {"type": "function", "function": c}
        for c in calls
    ]
    if not all(
        isinstance(c["function"], Mapping) and isinstance(c["function"].get("name"), str) for c in wrapped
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
    return part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__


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
