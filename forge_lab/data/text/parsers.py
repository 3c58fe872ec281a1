"""Parsing JSON, JSON Lines, CSV and TSV, one record at a time, with the line on which each begins."""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from forge_lab.data.text.records import field_name, has_known_fields, is_turn, wanted_fields
from forge_lab.errors import ForgeError

MAX_RECORD_CHARS = 1 << 26  # the most characters in a line, a JSON value or a CSV field
MAX_DEPTH = 64  # levels of nesting
_DECODER = json.JSONDecoder(strict=False)
_BLANK = re.compile(r"[\s\ufeff]*")  # concatenated files have byte order marks on later lines
HEADER_WITHIN = 30  # lines
_DELIMITERS = ",;\t|"
# How pandas, R, databases and spreadsheets spell a missing value. "None" and "N/A" are often real answers.
_MISSING = frozenset(("nan", "NaN", "NA", "<NA>", "NULL", "null", "\\N", "#N/A"))


def lines_of(text: IO[str], path: Path) -> Iterator[str]:
    """Yield the lines of `text`. Raise on one that is over the limit, without reading the rest of it."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise ForgeError(
                f"{path}, line {number} is longer than {MAX_RECORD_CHARS:,} characters. Split it."
            )
        yield line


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
        level = [value] if isinstance(value, (dict, list)) else []
        for _ in range(MAX_DEPTH):
            contents = (outer.values() if isinstance(outer, dict) else outer for outer in level)
            level = [inner for content in contents for inner in content if isinstance(inner, (dict, list))]
        if level:
            raise RecursionError
    return value


def _json_error(path: Path, line: int, error: Exception, remedy: str) -> ForgeError:
    if isinstance(error, RecursionError):
        return ForgeError(f"{path}, line {line} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    return ForgeError(f"{path}, line {line} is not valid JSON ({getattr(error, 'msg', error)}). {remedy}")


class Header(NamedTuple):
    """A table's header: its line number (from 1), delimiter and column names."""

    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # a space follows each delimiter, and is not part of the value


def find_header(lines: Sequence[str], text_key: str | None) -> Header | None:
    """Find the first of `lines` that, split at some delimiter, names known fields or `text_key`."""
    found: list[Header] = []
    widths: set[tuple[str, int]] = set()  # (delimiter, columns) of earlier lines that look like a header
    for number, line in enumerate(lines[:HEADER_WITHIN], 1):
        for delimiter in _DELIMITERS:
            cells = csv.reader([line[:4096].replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
            names = [name.strip() for name in next(cells, [])]
            if (delimiter, len(names)) in widths:
                continue  # a row of data, in which "text" or "code" is only a value
            if len(names) > 1 and all(name.isidentifier() for name in names) and f"{delimiter} " not in line:
                widths.add((delimiter, len(names)))
            if has_known_fields(tuple(names), text_key):
                found.append(
                    Header(number, delimiter, names, line.count(f"{delimiter} ") == len(names) - 1 > 0)
                )
    # A title may be the bare word "Text". If a header of several columns follows it, prefer that header.
    wide = [header for header in found if sum(map(bool, header.names)) > 1]
    if wide and all(name.replace(" ", "_").isidentifier() for name in wide[0].names if name):
        return wide[0]
    return min(found, key=lambda header: (header.line, -len(header.names)), default=None)


def read_csv(
    text: IO[str], path: Path, text_key: str | None, skipped: Counter[str]
) -> Iterator[tuple[int, Any]]:
    """Yield each row as (the line on which it starts, a dict). Count in `skipped` what is left out."""
    lines = lines_of(text, path)
    head = list(itertools.islice(lines, HEADER_WITHIN))
    if (header := find_header(head, text_key)) is None:
        raise ForgeError(
            f"{path}, line 1: no header with {wanted_fields(text_key)} is in the first {HEADER_WITHIN} lines, "
            f"which begin {''.join(head).strip()[:60]!r}. Add one, or name the text's column with text_key."
        )
    counts = Counter(field_name(name) for name in header.names if name)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise ForgeError(f"{path}, line {header.line} names the column {twice[0]} twice. Rename one of them.")
    if above := sum(bool(line.strip()) for line in head[: header.line - 1]):
        skipped["lines above a table's header"] += above

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    body = itertools.chain(head[header.line :], lines)
    delimiter = "\t" if len(header.names) == 1 and ".tsv" in path.suffixes else header.delimiter
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=header.spaced, strict=True)
    width = max(number for number, name in enumerate(header.names, 1) if name)
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ForgeError(
                f"{path}, line {line} starts a row that is not valid CSV ({error}). "
                "Close its quotes, and double each quote inside a quoted value."
            ) from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[len(header.names) :]):
            raise ForgeError(
                f"{path}, line {line} has {len(cells)} values where the header has {width}. Put quotes around a "
                f"value that holds {delimiter!r} or a line break, and remove any notes below the table."
            )
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            note = "quoted values with tabs and line breaks, which may be several rows and a stray quote"
            skipped[note] += 1
        if [cell.strip().lstrip("\ufeff") for cell in cells] == header.names:
            skipped["repeated headers"] += 1
        else:
            if missing := sum(cell in _MISSING for cell in cells):
                skipped["cells such as nan or NULL, read as missing values"] += missing
                cells = ["" if cell in _MISSING else cell for cell in cells]
            yield line, dict(zip(header.names, cells, strict=False))
