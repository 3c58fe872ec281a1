"""Reading JSON Lines and JSON arrays, one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from forge_lab.data.text.decoding import MAX_RECORD_CHARS, lines_of
from forge_lab.data.text.turns import is_turn
from forge_lab.errors import ForgeError

MAX_DEPTH = 64  # levels of nesting
_DECODER = json.JSONDecoder(strict=False)
_BLANK = re.compile(r"[\s\ufeff]*")  # concatenated files have byte order marks on later lines


def read_json_lines(text: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Yield (line number, record) for each line that is not blank."""
    for number, line in enumerate(lines_of(text, path), 1):
        if line := line.lstrip("\ufeff").strip():
            try:
                yield number, _check_depth(_DECODER.decode(line), line, 0, len(line))
            except (ValueError, RecursionError) as error:
                raise _json_error(path, number, error, "Put one whole object on each line.") from None


def read_json_values(text: IO[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each item of an array, or each object in a sequence of them.

    An array of a conversation's turns is one record.
    """
    stream = _JsonStream(text, path)
    while first := stream.peek():
        if first != "[":
            yield stream.value()
            continue
        items, start = _items(stream, path), stream.position
        for number, (line, item) in enumerate(items):
            if number == 0 and is_turn(item):
                item = [item]
                for _, turn in items:
                    stream.check_length(stream.position - start, line)
                    item.append(turn)
            yield line, item


def _items(stream: "_JsonStream", path: Path) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each item of the array at the stream's position, and consume the array."""
    stream.skip()
    while stream.peek() != "]":
        yield stream.value()
        if (after := stream.peek()) == ",":
            stream.skip()
        elif after != "]":
            cause = "a comma is missing" if after else "the array is not closed"
            raise ForgeError(f"{path}, line {stream.line} is not valid JSON ({cause}). Fix or copy it again.")
    stream.skip()


class _JsonStream:
    """Parses one JSON value at a time from a text file, holding little more than that value in memory."""

    def __init__(self, text: IO[str], path: Path) -> None:
        self._text, self._path = text, path
        self._buffer, self._at, self.line = "", 0, 1
        self.position = 0  # characters of values and blanks passed so far

    def check_length(self, length: int, line: int) -> None:
        if length > MAX_RECORD_CHARS:
            raise ForgeError(
                f"{self._path}, line {line} begins a value of more than {MAX_RECORD_CHARS:,} characters. "
                "Split it, or if it holds many records, save them as an array or one on each line."
            )

    def peek(self) -> str:
        """Move to the next character that is not blank and return it, or "" at the end."""
        while True:
            blank = _BLANK.match(self._buffer, self._at)
            self._move(blank.end() if blank else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> tuple[int, Any]:
        """Parse the next value, and return (the line on which it starts, the value)."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                self.check_length(end - self._at, self.line)
                _check_depth(value, self._buffer, self._at, end)
            except json.JSONDecodeError as error:
                # An error near the buffer's end, or a string left open, may only mean that more must be read.
                if error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated"):
                    self.check_length(len(self._buffer) - self._at, self.line)
                    if self._read_more():
                        continue
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                raise _json_error(self._path, line, error, "Fix or copy it again.") from None
            except (ValueError, RecursionError) as error:
                raise _json_error(self._path, self.line, error, "Fix it.") from None
            line = self.line
            self._move(end)
            return line, value

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self.position += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at  # double the buffer, but not far past the limit
        if block := self._text.read(max(1 << 16, min(held, MAX_RECORD_CHARS - held))):
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)


def _check_depth(value: Any, source: str, start: int, end: int) -> Any:
    """Return `value`, or raise if it is nested too deeply. Python's own limit depends on its version."""
    if source.count("[", start, end) + source.count("{", start, end) > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [
                inner
                for outer in level
                for inner in (
                    outer.values() if isinstance(outer, dict) else outer if isinstance(outer, list) else ()
                )
                if isinstance(inner, (dict, list))
            ]
            if not level:
                return value
        raise RecursionError
    return value


def _json_error(path: Path, line: int, error: Exception, remedy: str) -> ForgeError:
    if isinstance(error, RecursionError):
        return ForgeError(f"{path}, line {line} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    return ForgeError(f"{path}, line {line} is not valid JSON ({getattr(error, 'msg', error)}). {remedy}")
