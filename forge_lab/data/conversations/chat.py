"""Tokenising conversations: rows for training, prompts for generation, and where an answer begins and ends."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from forge_lab.data.conversations.chat_template import TemplateFormat
from forge_lab.data.examples import IGNORE, Row
from forge_lab.data.text.records import Conversation, Turn
from forge_lab.data.tokenizer import Tokenizer, check_text
from forge_lab.errors import ForgeError
from forge_lab.storage import read_json, write_json

HEADINGS = {
    "system": "### System:\n",
    "user": "### Instruction:\n",
    "input": "### Input:\n",
    "tool": "### Tool:\n",
    "assistant": "### Output:\n",
}
_HEADING_TEMPLATE = (
    f"{{% set headings = {HEADINGS!r} %}}"
    "{% for message in messages %}{{ headings[message['role']] + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
    "{% if message['role'] != 'assistant' or not loop.last or add_generation_prompt %}{{ '\\n\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ headings['assistant'] }}{% endif %}"
)
_TEMPLATE_ONLY_FIELDS = {"tools", "documents", "tool_calls", "function_calls", "reasoning_content"}
_OPEN = r"(?:<(?:\w+:)?(?:think|thinking|thought)>|\[THINK\]|<\|channel\|>analysis<\|message\|>)"
_CLOSE = r"(?:</(?:\w+:)?(?:think|thinking|thought)>|\[/THINK\]|<\|channel\|>final<\|message\|>)"
# Up to the first closing tag and the blank lines or the one space after it. The first line's indentation stays.
_THINKING = re.compile(rf"(?s:.*?){_CLOSE}(?:\s*\n| (?! ))?")
CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"


class Layout:
    """Tokenises conversations identically for `convert`, tuning and generation.

    `format` applies the tokenizer's chat template if it has one, and otherwise puts the turns under headings.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        template = tokenizer.config.get("chat_template")
        self.tokenizer = tokenizer
        self.templated = bool(template) and template not in (_HEADING_TEMPLATE, _with_begin(tokenizer))
        self.format = TemplateFormat(tokenizer) if self.templated else HeadingFormat(tokenizer)

    @cached_property
    def end_id(self) -> int:
        """The token that training puts at the end of an answer, where generation must stop."""
        [row] = self.format.encode_batch([exchange("Hello", "", "Hello")])
        last = int(row.input_ids[row.labels_or_ids() != IGNORE][-1])
        return last if last in self.tokenizer.backend.get_added_tokens_decoder() else self.tokenizer.eos_id

    @cached_property
    def foreign_ids(self) -> list[int]:
        """The special tokens that have no place in a conversation, such as FIM's sentinels and padding.

        Those that the template writes or that mark thinking have one, and so has the token for unknown text.
        """
        config, added = self.tokenizer.config, self.tokenizer.backend.get_added_tokens_decoder()
        known = f"{config.get('chat_template')} {config.get('unk_token')}"
        return [
            number
            for number, token in added.items()
            if token.special
            and token.content not in known
            and not re.match(f"{_OPEN}|{_CLOSE}", token.content)
        ]

    @cached_property
    def answer_space(self) -> str:
        """The white space that the template or the tokenizer puts before an answer, and that a model writes too."""
        [row] = self.format.encode_batch([exchange("Hello", "", "Hello")])
        ids, start = row.input_ids.tolist(), int((row.labels_or_ids() != IGNORE).argmax())
        text = self.tokenizer.text_after(ids[:start], ids[start:])
        return text[: len(text) - len(text.lstrip())]

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Return the prompt for the conversation's next answer: the ids that precede it in training."""
        for turn in conversation:
            check_text(turn.content)
        return self.format.prompt_ids(conversation)

    def prompt(self, instruction: str, input: str = "") -> tuple[list[int], int]:
        """Return `prompt_ids` for a single instruction and its input, and `end_id`."""
        return self.prompt_ids(exchange(instruction, input, "")[:-1]), self.end_id

    def message(self, written: str) -> str:
        """Return what a model wrote as a message's content. The template would add `answer_space` a second time."""
        return without_space(self.answer_space, written)

    def decode(self, answer: Sequence[int], prompt: Sequence[int] = ()) -> str:
        """Decode the ids of a generated answer, without the thinking that it or its `prompt` opens."""
        reader = AnswerReader(self.answer_space, opens_thinking(self.tokenizer.decode(prompt)), chat=True)
        return reader(
            self.tokenizer.text_after(prompt, answer) if prompt else self.tokenizer.decode_piece(answer)
        )


class HeadingFormat:
    """Puts turns under headings such as `### Instruction:`. `notes` counts the fields that this leaves out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.notes: Counter[str] = Counter()

    def encode_batch(self, conversations: Sequence[Conversation]) -> list[Row]:
        """Return a row for each conversation. Answers are tokenised apart from their prompts, as in generation."""
        parts = [self._parts(conversation) for conversation in conversations]
        encoded = iter(self._tokenizer.encode_pieces([text for part in parts for text, _ in part[1:]]))
        first_prompts = self._tokenizer.encode_batch([part[0][0] for part in parts])
        rows = []
        for part, first in zip(parts, first_prompts, strict=True):
            ids = self._tokenizer.begin_ids + first
            labels = [IGNORE] * len(ids)
            for _, trained in part[1:]:
                piece = next(encoded) + ([] if trained is None else [self._tokenizer.eos_id])
                ids += piece
                labels += piece if trained else [IGNORE] * len(piece)
            rows.append(Row(np.array(ids), np.array(labels)))
        return rows

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """Return the ids that precede the conversation's next answer in training."""
        [row] = self.encode_batch([[*conversation, Turn("assistant", "")]])
        return row.input_ids[:-1].tolist()  # without the empty answer's end token

    def _parts(self, conversation: Conversation) -> list[tuple[str, bool | None]]:
        """Split a conversation into (prompt, None) and (answer, whether it is trained), alternating."""
        parts: list[tuple[str, bool | None]] = []
        prompt = ""
        for turn in conversation:
            fields = turn.fields or {}
            for name in fields.keys() & _TEMPLATE_ONLY_FIELDS:
                self.notes[f"{name} fields left out, for lack of a chat template"] += 1
            prompt += HEADINGS.get(turn.role, "")
            if turn.role == "assistant":
                # Without its call, the turn would teach the model to stop where it should use a tool.
                parts += [(prompt, None), (turn.content, turn.trained and "tool_calls" not in fields)]
                prompt = "\n\n"
            elif turn.role in HEADINGS:
                prompt += f"{turn.content}\n\n"
        return [*parts, (prompt, None)] if prompt.strip() else parts


def exchange(instruction: str, input: str, output: str) -> Conversation:
    """Build the conversation of one Alpaca record."""
    material = [Turn("input", input)] if input.strip() else []
    return [Turn("user", instruction), *material, Turn("assistant", output, trained=True)]


def answer_end_id(tokenizer: Tokenizer) -> int:
    """Return `Layout.end_id`, or the tokenizer's end token if its template refuses a plain question and answer."""
    try:
        return Layout(tokenizer).end_id
    except ForgeError:
        return tokenizer.eos_id


def _with_begin(tokenizer: Tokenizer) -> str:
    """Return the template of the headings, after the tokens that begin every text."""
    begin = "".join(tokenizer.backend.id_to_token(token) or "" for token in tokenizer.begin_ids)
    spelled = "bos_token" if begin == tokenizer.config.get("bos_token") else repr(begin)
    return (f"{{{{ {spelled} }}}}" if begin else "") + _HEADING_TEMPLATE


def heading_template(tokenizer: Tokenizer) -> str:
    """Return the heading layout as a chat template, so that transformers and llama.cpp can use a checkpoint.

    Where it gives the ids of `HeadingFormat`, `Layout` recognises it and uses that class. (Only an answer that
    begins with white space can then differ: transformers may merge that with the heading's line end.)
    Tokenizers that put a space before a text give other ids. For them the template ends in a comment, so
    that `Layout` applies it like any other template. Put it in the tokenizer's config before training.
    """
    template = _with_begin(tokenizer)
    templated = Tokenizer(tokenizer.backend.to_str(), tokenizer.config | {"chat_template": template})
    sample = [[Turn("system", "Be brief."), *exchange("Hello", "", "Yes."), *exchange("Add 1", "", "2")]]
    [ours] = HeadingFormat(tokenizer).encode_batch(sample)
    [theirs] = TemplateFormat(templated).encode_batch(sample)
    same = np.array_equal(ours.input_ids, theirs.input_ids)
    return template if same else template + "{# tokenised as one text #}"


def opens_thinking(prompt: str) -> bool:
    """Return whether a prompt ends with a tag that opens thinking, as DeepSeek-R1's template does."""
    return re.search(rf"{_OPEN}\s*\Z", prompt) is not None


@dataclass(frozen=True)
class AnswerReader:
    """Maps the text written so far to the answer so far, which is empty while the model thinks.

    Attributes:
        space: The white space that the chat template or the tokenizer puts before every answer.
        opened: Whether the prompt has opened the thinking.
        chat: Whether a closing tag ends thinking even if no tag opened it. In plain text it may be a quotation.
    """

    space: str = ""
    opened: bool = False
    chat: bool = False

    def __call__(self, text: str) -> str:
        if (self.chat or self._begins_thinking(text)) and (thinking := _THINKING.match(text)):
            return text[thinking.end() :]
        undecided = self.chat and text.isspace()  # a blank line may come before the opening tag
        return "" if undecided or self._begins_thinking(text) else without_space(self.space, text)

    def still_thinks(self, text: str) -> bool:
        """Return whether `text` ends inside the thinking."""
        return self._begins_thinking(text) and not _THINKING.match(text)

    def _begins_thinking(self, text: str) -> bool:
        return self.opened or re.match(rf"\s*{_OPEN}", text) is not None


def without_space(space: str, text: str) -> str:
    """Return `text` without as much of `space` as it begins with."""
    return text[next(n for n in range(len(space), -1, -1) if text.startswith(space[:n])) :]


def declared_end_ids(path: Path) -> list[int]:
    """Return the `eos_token_id` in the JSON file at `path` as a list, which is empty if there is none."""
    declared = read_json(path).get("eos_token_id") if path.is_file() else None
    ids = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if not all(isinstance(token, int) for token in ids):
        raise ForgeError(
            f"eos_token_id in {path} must be a whole number or a list of them, not {declared!r}."
        )
    return ids


def with_taught_end_ids(declared: list[int], tokenizer: Tokenizer) -> int | list[int]:
    """Return an `eos_token_id` with the `declared` ids and those that training with `tokenizer` teaches.

    A document ends with the tokenizer's end token, and an answer with the chat template's, which a base
    model's files often leave out.
    """
    ids = list(dict.fromkeys([*declared, tokenizer.eos_id, answer_end_id(tokenizer)]))
    return ids if len(ids) > 1 else ids[0]


def record_end_ids(folder: Path, tokenizer: Tokenizer) -> None:
    """Add the end tokens that training teaches to the generation_config.json in `folder`.

    A folder without a config.json, such as an adapter's, is left as it is.
    """
    if not (folder / CONFIG_FILE).is_file():
        return
    path = folder / GENERATION_FILE
    declared = declared_end_ids(path) or declared_end_ids(folder / CONFIG_FILE)
    content = read_json(path) if path.is_file() else {}
    content.pop("_from_model_config", None)  # it lets transformers rebuild this file from config.json
    write_json(path, content | {"eos_token_id": with_taught_end_ids(declared, tokenizer)})
