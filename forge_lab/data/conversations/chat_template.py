"""Applying a chat template: transformers' ids, and labels for the tokens of the answers.

Few templates mark their answers, so each conversation is rendered twice: as it is, and with a placeholder for
each trained answer. The text between the placeholders (the frames) is then found in the real rendering, and
what lies between the frames is trained.
"""

import bisect
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import tokenizers

from forge_lab.data.examples import IGNORE, Row
from forge_lab.data.text.records import Conversation, Turn
from forge_lab.data.tokenizer import WHOLE_PREFIX, Tokenizer
from forge_lab.errors import ForgeError, first_line

Message = dict[str, Any]
Span = tuple[int, int]
# A key of the tokenizer's config. If it is false, what the template writes at the start of an answer (Qwen3's empty
# think block) belongs to the prompt. Otherwise the model is trained to write it.
TRAIN_OPENINGS = "train_answer_openings"
# Marker strings that no real text contains. Both are removed before tokenising.
_PLACEHOLDER = {"role": "assistant", "content": "\ufdd07190462853\ufdd1"}
# Replaces a special token's string inside a turn; {} is the token's id. Digits survive tojson, repr and upper().
_ESCAPE = "719046285317{}935826409173"
_ESCAPED = re.compile(_ESCAPE.format(r"(\d{1,9}?)"))
# Tags that answers contain on purpose and templates look for. They are not escaped, even if they are special tokens.
_ANSWER_TAGS = re.compile(r"</?(\w+:)?(think|tool_call)>|\[/?THINK\]")
_EMPTY_THINK = re.compile(r"<think>\s*</think>\s*\Z")
_renderers: WeakKeyDictionary[Tokenizer, dict[str, Any]] = WeakKeyDictionary()


class _Rendered(NamedTuple):
    """A rendered conversation. The spans are ranges of its characters."""

    text: str
    trained: list[Span]
    spelled: list[Span]  # where a turn's own text contains a special token's string


class TemplateFormat:
    """Tokenises like `apply_chat_template`, except that a special token's string inside a turn stays text.

    `notes` counts what the template left out.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.notes: Counter[str] = Counter()
        config = tokenizer.config
        named = {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str)}
        self._renderer, self._backend = _renderer_of(tokenizer, config["chat_template"], named)
        self._added = self._backend.get_added_tokens_decoder()
        self._special_ids = {
            t.content: n for n, t in self._added.items() if t.special or t.content in named.values()
        }
        self._special = _any_of(list(self._special_ids))
        visible = _any_of([token.content for token in self._added.values() if token.content.strip()])
        self._leading_token = re.compile(rf"\s*(?:{visible.pattern})")

    def encode_batch(self, conversations: Sequence[Conversation]) -> list[Row]:
        """Return a row for each conversation, with labels on the answers only."""
        return self._encode([self._render_with_spans(conversation) for conversation in conversations])

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Return the ids that precede the conversation's next answer in training.

        Some generation prompts add what no rendered answer has, such as DeepSeek-R1's <think>. A published model
        expects that, and one that was trained here never saw it. Only the latter's config has our keys.
        """
        turns = [*conversation, Turn("assistant", "Hello")]
        text, trained, spelled = self._render_with_spans(
            [turn._replace(trained=turn.role == "assistant") for turn in turns]
        )
        prompt = text[: trained[-1][0]]
        if not self._tokenizer.config.keys() & {TRAIN_OPENINGS, WHOLE_PREFIX}:
            whole, before, _ = self._plain_frames
            added = whole.removeprefix(before.removesuffix(self._opening))
            prompt += added if added != whole and added.strip() else ""
        return self._encode([_Rendered(prompt, [], spelled)])[0].input_ids.tolist()

    def _render_with_spans(self, conversation: Conversation) -> _Rendered:
        """Render a conversation, and find the characters of its trained answers."""
        messages, trained, options = self._messages(conversation)
        try:
            text = self._render(messages, options)
        except ForgeError:
            # OpenAI's format has a call's arguments as JSON text, and many templates need a dict.
            messages = [_with_parsed_arguments(message) for message in messages]
            text = self._render(messages, options)
        for name in options.keys() & {"tools", "documents"}:
            if self._render(messages, {k: v for k, v in options.items() if k != name}) == text:
                self.notes[f"{name} fields that the chat template leaves out"] += 1
        for role in {message["role"] for message in messages} & {"system", "tool"}:
            if self._ignores_role(role, messages, options, text):
                self.notes[f"conversations whose {role} turns the chat template leaves out"] += 1
        answers = self._find_answers_by_frames(messages, trained, options, text, self._opening)
        if not answers and (empty_think := _EMPTY_THINK.search(self._plain_frames[1])):
            # The generation prompt closes the think block, but this conversation has reasoning inside it.
            answers = self._find_answers_by_frames(messages, trained, options, text, empty_think[0])
        answers = answers or self._find_answers_by_prefixes(messages, trained, options, text)
        if len(answers) != len(trained):
            raise ForgeError(
                f"The answers cannot be found in the chat template's output for the conversation that begins "
                f"{messages[0]['content'][:60]!r}. Set chat_template to false to use plain headings."
            )
        parts, done = [], 0  # (text, whether it is trained)
        for number, (start, stop) in zip(trained, answers, strict=True):
            end = self._end_of_answer(text, stop)
            answer = (
                text[start:stop] + self._tokenizer.config["eos_token"] if end is None else text[start:end]
            )
            if end is None:
                self.notes["answers given the end token, which the chat template lacks"] += 1
            parts += [(text[done:start], False), (answer, self._check_answer(messages[number], answer))]
            done = stop if end is None else end
        return self._join_and_unescape([*parts, (text[done:], False)])

    def _messages(self, conversation: Conversation) -> tuple[list[Message], list[int], dict[str, Any]]:
        """Return the template's messages, the indices of the trained ones, and its other arguments."""
        messages: list[Message] = []
        trained, options = [], {}
        for turn in conversation:

            def escape(found: re.Match[str], role: str = turn.role) -> str:
                meant = role == "assistant" and _ANSWER_TAGS.fullmatch(found[0])
                return found[0] if meant else _ESCAPE.format(self._special_ids[found[0]])

            content, fields = _map_strings(
                [turn.content, turn.fields or {}], lambda s: self._special.sub(escape, s)
            )
            if turn.role == "options":
                options = fields
            elif turn.role == "input":
                messages[-1]["content"] += f"\n\n{content}"
            else:
                trained += [len(messages)] * turn.trained
                messages.append({"role": turn.role, "content": content, **fields})
        return messages, trained, options

    def _ignores_role(
        self, role: str, messages: list[Message], options: dict[str, Any], rendered: str
    ) -> bool:
        """Return whether `rendered` would be the same if the turns of this role said something else."""
        changed = [m | {"content": _PLACEHOLDER["content"]} if m["role"] == role else m for m in messages]
        return changed != messages and self._render(changed, options) == rendered

    def _find_answers_by_frames(
        self, messages: list[Message], trained: list[int], options: dict[str, Any], text: str, opening: str
    ) -> list[Span]:
        """Find the answers in `text`, without their end tokens. Return [] if the frames are not found in it."""
        chosen = set(trained)
        blanked = [_PLACEHOLDER if number in chosen else message for number, message in enumerate(messages)]
        try:
            marked = self._render(blanked, options)
        except ForgeError:  # some templates refuse a tool's result without its call
            return []
        skips_results = self._ignores_role("tool", blanked, options, marked)
        if skips_results and not self._ignores_role("tool", messages, options, text):
            return []  # other templates skip the result, which would then be labelled as part of the answer
        *frames, last = marked.split(_PLACEHOLDER["content"])
        frames = [frame.removesuffix(opening) for frame in frames]
        if len(frames) != len(trained) or not (frames and text.startswith(frames[0]) and text.endswith(last)):
            return []
        spans, start = [], len(frames[0])
        for number, frame in zip(trained, [*frames[1:], None], strict=True):
            body = start + len(opening) * text.startswith(opening, start)
            content = messages[number]["content"]
            earliest = body + len(content.rstrip()) if text.startswith(content.rstrip(), body) else start
            stop = len(text) - len(last) if frame is None else text.find(frame, earliest)
            if stop < start:
                return []
            spans.append((start if self._tokenizer.config.get(TRAIN_OPENINGS, True) else body, stop))
            start = stop + len(frame or "")
        return spans

    def _find_answers_by_prefixes(
        self, messages: list[Message], trained: list[int], options: dict[str, Any], text: str
    ) -> list[Span]:
        """Find the answers where the frames depend on them, as they do around tool calls in some templates.

        An answer starts where the prompt for it ends, and stops at the last special token of the conversation
        up to it. This takes two renderings for each answer, and needs both to be prefixes of `text`.
        """
        if _PLACEHOLDER["content"] not in self._render([*messages[:-1], _PLACEHOLDER], options):
            return []  # the template does not show answers at all
        # Drop the reasoning that the full rendering leaves out, or the prefixes would still contain it.
        messages = [
            {k: v for k, v in message.items() if k != "reasoning_content" or v.strip() in text}
            for message in messages
        ]
        spans, done = [], 0
        for number in trained:
            prompt = self._render(messages[:number], options | {"add_generation_prompt": True})
            start, so_far = len(prompt), self._render(messages[: number + 1], options)
            stop = max((found.start() for found in self._special.finditer(so_far, start)), default=-1)
            if not (done <= start <= stop and text.startswith(prompt) and text.startswith(so_far[:stop])):
                return []
            spans.append((start, done := stop))
        return spans

    @cached_property
    def _plain_frames(self) -> tuple[str, str, str]:
        """For one question: the generation prompt, the text before a plain answer, and the text after it."""
        question = [{"role": "user", "content": "Hello"}]
        with suppress(ForgeError):
            before, _, after = self._render([*question, _PLACEHOLDER], {}).partition(_PLACEHOLDER["content"])
            prompt = self._render(question, {"add_generation_prompt": True})
            # Older templates ignore add_generation_prompt.
            return before if prompt == self._render(question, {}) else prompt, before, after
        return "", "", ""

    @cached_property
    def _opening(self) -> str:
        """What the template writes between the generation prompt and a plain answer. A model must write it too."""
        prompt, before, _ = self._plain_frames
        shared = next((n for n, letter in enumerate(prompt) if before[n : n + 1] != letter), len(prompt))
        if shared < len(prompt):  # they may diverge inside a tag, as <think> and </think> do
            shared = len(re.sub(r"<[^<>\s]*\Z", "", before[:shared]))
        return before[len(before[:shared].rstrip(" ")) :]  # a space belongs to the answer's first token

    def _end_of_answer(self, text: str, stop: int) -> int | None:
        """Return the position after the end token that follows the answer at `stop`, or None if there is none."""
        after = self._plain_frames[2]
        if (special := self._special.search(after)) and text.startswith(after[: special.end()], stop):
            return stop + special.end()
        found = self._leading_token.match(text, stop)
        return found.end() if found else None

    def _check_answer(self, message: Message, rendered: str) -> bool:
        """Count what the template left out of an answer. Return False if the rest should not be trained."""
        reasoning, tag, text = message["content"].rpartition("</think>")
        if text.strip() not in rendered:
            self.notes["answers whose text the chat template changes or leaves out"] += 1
        reasoning = message.get("reasoning_content") or (tag and reasoning.rpartition("<think>")[2])
        if reasoning.strip() not in rendered:
            self.notes["answers whose reasoning_content or think block the chat template leaves out"] += 1
        for call in (call.get("function", call) for call in message.get("tool_calls", ())):
            if call["name"] not in rendered:
                self.notes["answers not trained, because the chat template leaves out their tool_calls"] += 1
                return False
            arguments = call.get("arguments")
            if isinstance(arguments, str) and json.dumps(arguments, ensure_ascii=False) in rendered:
                self.notes[
                    "tool_calls whose arguments are JSON text, which the chat template quotes again"
                ] += 1
        return True

    def _join_and_unescape(self, parts: list[tuple[str, bool]]) -> _Rendered:
        """Join (text, whether it is trained) parts, putting back the special tokens that turns spelled."""
        pieces, trained, spelled, length = [], [], [], 0
        for part, is_trained in parts:
            start = length
            for place, piece in enumerate(_ESCAPED.split(part)):  # every second one is a token's id
                if place % 2:
                    piece = self._added[int(piece)].content
                    spelled.append((length, length + len(piece)))
                pieces.append(piece)
                length += len(piece)
            trained += [(start, length)] * is_trained
        return _Rendered("".join(pieces), trained, spelled)

    def _encode(self, texts: list[_Rendered]) -> list[Row]:
        """Tokenise rendered conversations, and label the tokens that overlap a trained span."""
        encodings = self._backend.encode_batch([text.text for text in texts], add_special_tokens=False)
        rows = []
        for text, encoding in zip(texts, encodings, strict=True):
            tokens, offsets = encoding.ids, encoding.offsets
            if text.spelled:
                tokens, offsets = self._reencode_as_text(text, tokens, offsets)
            ids, labels = np.array(tokens, np.int64), np.full(len(tokens), IGNORE)
            for span in text.trained:
                answer = _tokens_in(span, offsets)
                labels[answer] = ids[answer]
                if tokens[answer.stop - 1] not in self._added:
                    self.notes[
                        "answers whose end token the tokenizer splits into text, as in transformers"
                    ] += 1
            rows.append(Row(ids, labels))
        return rows

    def _reencode_as_text(
        self, text: _Rendered, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """Re-encode as plain text the stretches in which a turn spells a special token."""
        spelled = {n for span in text.spelled for n in range(len(ids))[_tokens_in(span, offsets)]}
        special = set(self._special_ids.values())
        own = [n for n, token in enumerate(ids) if token in special and n not in spelled]
        new_ids, new_offsets = [], []
        for left, right in pairwise([-1, *own, len(ids)]):
            span_ids, places = ids[left + 1 : right], offsets[left + 1 : right]
            if not special.isdisjoint(span_ids):
                start = offsets[left][1] if left >= 0 else 0
                stop = offsets[right][0] if right < len(ids) else None
                again = self._text_backends[left >= 0].encode(text.text[start:stop], add_special_tokens=False)
                span_ids, places = again.ids, [(start + a, start + b) for a, b in again.offsets]
            new_ids += span_ids + ids[right : right + 1]
            new_offsets += places + offsets[right : right + 1]
        return new_ids, new_offsets

    @cached_property
    def _text_backends(self) -> tuple[tokenizers.Tokenizer, tokenizers.Tokenizer]:
        """Backends that read special tokens as text: for a row's start, and for what follows a special token."""
        first = later = matching_copy(self._tokenizer.backend)
        alone = self._tokenizer.encode("a")
        after_special = self._backend.encode(
            self._tokenizer.config["eos_token"] + "a", add_special_tokens=False
        )
        if after_special.ids[-len(alone) :] != alone:  # only a row's start gets a space in front
            later = matching_copy(self._tokenizer.piece_backend)
        first.encode_special_tokens = later.encode_special_tokens = True
        return first, later

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        """Apply the chat template and return the text. Raise `ForgeError` if the template fails."""
        try:
            return str(self._renderer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            begins = messages[0]["content"][:60] if messages else ""
            raise ForgeError(
                f"The chat template refuses the conversation that begins {begins!r} ({first_line(error)}). "
                "Fix that record, or set chat_template to false to use plain headings."
            ) from None


def _renderer_of(
    tokenizer: Tokenizer, template: Any, named: dict[str, str]
) -> tuple[Any, tokenizers.Tokenizer]:
    """Return transformers' tokenizer for this template, and a copy of its backend. Both are slow to make, and kept."""
    from transformers import PreTrainedTokenizerFast  # slow to import; renders in Jinja's sandbox

    kept, key = _renderers.setdefault(tokenizer, {}), repr((template, named))
    if key not in kept:
        backend = matching_copy(tokenizer.backend)
        renderer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)
        kept[key] = renderer, matching_copy(renderer.backend_tokenizer)
    return kept[key]


def matching_copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Copy a backend so that it matches special tokens and has no post-processor, which would trim the offsets."""
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    copy.post_processor = None
    return copy


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of `texts` literally, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _tokens_in(span: Span, offsets: list[Span]) -> slice:
    """Return the slice of tokens that overlap a range of characters."""
    first = bisect.bisect_right(offsets, span[0], key=lambda offset: offset[1])
    return slice(first, bisect.bisect_left(offsets, span[1], key=lambda offset: offset[0]))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a JSON value with `change` applied to every string, keys included."""
    if isinstance(value, dict):
        return {change(key): _map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


def _with_parsed_arguments(message: Message) -> Message:
    """Return a copy of `message` whose tool calls have their arguments as a dict, not as JSON text."""
    message = _map_strings(message, str)  # a deep copy
    for call in (call.get("function", call) for call in message.get("tool_calls", ())):
        with suppress(KeyError, TypeError, ValueError):
            call["arguments"] = json.loads(call["arguments"])
    return message
