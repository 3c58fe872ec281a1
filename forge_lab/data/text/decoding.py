"""Bytes to lines of text."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from forge_lab.errors import ForgeError
from forge_lab.storage import refuse_pointer

LONGEST_RECORD = 1 << 26  # characters in a line, a JSON value or a CSV field
# UTF-32's marks come first: the little-endian one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class NotTextError(ForgeError):
    """The file is binary, or in an encoding that it does not announce."""


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open text, gzipped or not. A byte order mark beats `encoding`, which beats UTF-8. Lines end in \\n."""
    try:
        with _open(path, encoding, "strict") as text:
            yield text
    except UnicodeError as error:
        with _open(path, encoding, "replace") as text:
            line = next(
                (number for number, line in enumerate(lines_of(text, path), 1) if "\ufffd" in line), 1
            )
        raise NotTextError(
            f"{path}, line {line} is not {getattr(error, 'encoding', encoding)} text. "
            "Save the file as UTF-8, or name its encoding (Windows programs often use cp1252)."
        ) from None


def lines_of(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_RECORD + 1), ""), 1):
        if len(line) > LONGEST_RECORD:
            raise ForgeError(f"{path}, line {number} is longer than {LONGEST_RECORD:,} characters. Split it.")
        yield line


@contextmanager
def _open(path: Path, encoding: str | None, errors: str) -> Iterator[IO[str]]:
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            head = stream.peek(4096)[:4096]
            try:
                refuse_pointer(path, head)
            except ForgeError as error:
                raise NotTextError(str(error)) from None
            encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), encoding)
            encoding = encoding or _unmarked_utf16(head) or "utf-8"
            if b"\0" in head and not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
                raise NotTextError(
                    f"{path} holds NUL bytes, so it is not text, and it is no known format of shards. Check it."
                )
            with io.TextIOWrapper(stream, encoding, errors) as text:
                yield text
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ForgeError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def _unmarked_utf16(head: bytes) -> str | None:
    """UTF-16 with no mark gives itself away if it starts in ASCII: every other byte is zero."""
    if re.match(rb"([\t\n\r -~]\0){6}", head):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[\t\n\r -~]){6}", head) else None
