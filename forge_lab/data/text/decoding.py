"""Opening a text file: decompression, encoding, and the limit on a line's length."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from forge_lab.errors import ForgeError, first_line
from forge_lab.paths import refuse_pointer

MAX_RECORD_CHARS = 1 << 26  # the most characters in a line, a JSON value or a CSV field


class NotTextError(ForgeError):
    """The file is binary, or its encoding is not the expected one."""


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open a text file, compressed or not, with line ends read as \\n.

    Args:
        path: The file.
        encoding: Used if the file has no byte order mark. None means UTF-8.
    """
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
    """Yield the lines of `text`. Raise on one that is over the limit, without reading the rest of it."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise ForgeError(
                f"{path}, line {number} is longer than {MAX_RECORD_CHARS:,} characters. Split it."
            )
        yield line


@contextmanager
def _open(path: Path, encoding: str | None, errors: str) -> Iterator[IO[str]]:
    # Pass xopen a nameless file, so that it detects compression by content. Browsers often unpack a .gz but keep its
    # name.
    with path.open("rb") as file, open(file.fileno(), "rb", closefd=False) as raw:
        stream = _decompressed(raw, path)
        try:
            head = stream.read(4096)
            with io.TextIOWrapper(stream, _encoding_of(path, head, encoding), errors) as text:
                text.seek(0)
                yield text
        except (ForgeError, UnicodeError):
            raise
        except Exception as error:  # each decompressor has its own exceptions
            if stream is raw:
                raise
            raise ForgeError(
                f"{path} is a damaged compressed file ({first_line(error)}). Copy it again."
            ) from None


def _decompressed(raw: IO[bytes], path: Path) -> IO[bytes]:
    try:
        from xopen import xopen
    except ImportError:  # a GPU machine without xopen can still read plain files for the benchmarks
        return raw
    return xopen(raw, "rb", threads=0, format="zst" if path.suffix == ".zst" else None)


def _encoding_of(path: Path, head: bytes, given: str | None) -> str:
    """Return the encoding of a file that starts with `head`. Raise `NotTextError` if it is not text."""
    try:
        refuse_pointer(path, head)
    except ForgeError as error:
        raise NotTextError(str(error)) from None
    detected = json.detect_encoding(head)
    marked = detected in ("utf-8-sig", "utf-16", "utf-32")
    encoding = detected if marked else given or detected
    start = head.decode(encoding, "replace")
    # Any binary file with a zero among its first bytes is detected as UTF-16, so that must start in ASCII.
    if "\0" in start or not (marked or given or detected == "utf-8" or re.match(r"[\t\n\r -~]{6}", start)):
        raise NotTextError(
            f"{path} holds NUL bytes, so it is not text, and it is no known format of records or shards. "
            "Unpack it if it is an archive, or save its content as text, JSON Lines, CSV or Parquet."
        )
    return encoding
