"""Finding the answer in the text that a model wrote: after the template's space, and after any thinking."""

import re
from dataclasses import dataclass

_OPEN = r"(?:<(?:\w+:)?(?:think|thinking|thought)>|\[THINK\]|<\|channel\|>analysis<\|message\|>)"
_CLOSE = r"(?:</(?:\w+:)?(?:think|thinking|thought)>|\[/THINK\]|<\|channel\|>final<\|message\|>)"
# Up to the first closing tag and the blank lines or the one space after it. The first line's indentation stays.
_THINKING = re.compile(rf"(?s:.*?){_CLOSE}(?:\s*\n| (?! ))?")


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
