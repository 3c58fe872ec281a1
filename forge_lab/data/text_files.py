"""Reading text and JSON Lines files as people save them."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from forge_lab.errors import ForgeError

# UTF-32's marks come first: the little-endian one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class NotTextError(ForgeError):
    """The file is binary, or in an encoding that it does not announce."""


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Open UTF-8, or UTF-16 or -32 with a byte order mark, gzipped or not. Every line ends in \\n."""
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            head = stream.peek(4096)[:4096]
            encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
            if encoding == "utf-8-sig" and b"\0" in head:
                raise NotTextError(f"{path} is binary, or UTF-16 with no byte order mark. Give UTF-8 text.")
            with io.TextIOWrapper(stream, encoding) as text:
                yield text
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 20, 0) : error.end + 20]
            raise NotTextError(f"{path} is not {error.encoding} near {near!r}. Save it as UTF-8.") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ForgeError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, after the words that locate it in a message."""
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            if not (line := line.lstrip("\ufeff").strip()):  # joined files leave a mark on later lines too
                continue
            try:
                yield f"{path}, line {number}", json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deep or too large")
                raise ForgeError(
                    f"{path}, line {number} is not valid JSON ({cause}). Put one whole object on each line."
                ) from None
