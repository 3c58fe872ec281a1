"""Reading the records of one file: text, JSON, JSON Lines, CSV, Parquet or Arrow, recognised by content."""

import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from forge_lab.data.text.parsers import find_header, lines_of, read_csv, read_json_lines, read_json_values
from forge_lab.data.text.records import has_known_fields, is_record, is_turn
from forge_lab.errors import ForgeError, first_line
from forge_lab.paths import refuse_pointer
from forge_lab.settings import ReadSettings

# A tokenizer needs about a hundred bytes for each token of a text, so a huge file is cut at line ends.
MAX_DOCUMENT_CHARS, PIECE = 1 << 22, 1 << 18
RECORD_ENDINGS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_COLUMNAR = ("parquet", "arrow")


class NotTextError(ForgeError):
    """The file is binary, or its encoding is not the expected one."""


@dataclass(eq=False)
class SourceFile:
    """A file to read.

    Attributes:
        path: The file.
        settings: How to read it.
        among_code: Read a .json or .csv as plain text, and skip a binary file rather than refuse it.
        functions: Its documents are its Python functions, each with its docstring as the question.
        split: The data set's own split that it belongs to: train, val or test.
        error: Why it was skipped, if it was.
    """

    path: Path
    settings: ReadSettings
    among_code: bool = True
    functions: bool = False
    split: str = "train"
    error: str = ""

    @property
    def name(self) -> str:
        return str(self.path)

    @cached_property
    def format(self) -> str:
        """One of parquet, arrow, jsonl, json, csv and text.

        Content with known fields decides. Otherwise the suffix does, so that its reader can report what is wrong.
        """
        by_ending = RECORD_ENDINGS.get(ending := ending_of(self.path), "text")
        if format := columnar_format(self.path):
            return format
        if self.among_code and by_ending != "jsonl" and not is_prose(self.path):
            return "text"
        found = _format_of_content(self.path, self.settings, tables=not (self.among_code and ending))
        return found or ("text" if self.among_code else by_ending)

    def records(self, notes: Counter[str], formats: Counter[str]) -> Iterator[tuple[Any, str]]:
        """Yield each record or plain text, with its place. Count the file in `formats`, and losses in `notes`."""
        try:
            if self.format == "text" and ending_of(self.path) in RECORD_ENDINGS:
                notes["JSON and CSV files among other files, read as plain text"] += 1
            first = next(records := self._read(notes), None)
        except NotTextError as error:
            if not self.among_code:
                raise
            self.error, note = str(error), "binary files, or files in another encoding, left out"
            notes[
                next((old for old in notes if old.startswith(note)), f"{note} (such as {self.path.name})")
            ] += 1
            return
        if first:
            formats[self.format] += 1
            yield first
            yield from records

    def may_have_key(self, key: str) -> bool:
        """Return False if this JSON file certainly has no object with `key`, in any spelling."""
        spelled, block = re.compile(rf'"\s*{key}\s*"', re.IGNORECASE), ""
        with suppress(ForgeError), open_text(self.path, self.settings.encoding) as text:
            while more := text.read(1 << 16):
                if spelled.search(block := block[-256:] + more):
                    break
            else:
                return False
        return True

    def _read(self, notes: Counter[str]) -> Iterator[tuple[Any, str]]:
        path, name, key = self.path, self.name, self.settings.text_key
        if self.format in _COLUMNAR:
            rows = enumerate(_columnar_rows(path, self.format), 1)
            yield from ((drop_null_keys(row), f"{name}, row {number}") for number, row in rows)
            return
        with open_text(path, self.settings.encoding) as text:
            if self.format == "text":
                yield from ((piece, name) for piece in split_long_text(text, notes, "files"))
                return
            parse = read_json_lines if self.format == "jsonl" else read_json_values
            is_table = self.format == "csv"
            records = (
                read_csv(text, path, key, notes) if is_table else _unwrap_records(parse(text, path), key)
            )
            yield from ((record, f"{name}, line {line}") for line, record in records)


def ending_of(path: Path) -> str:
    """Return the file's suffix in lower case, ignoring a compression suffix such as .gz."""
    return Path(re.sub(r"\.(gz|gzip|zstd?|xz|bz2)$", "", path.name.lower())).suffix


def is_prose(path: Path) -> bool:
    """Return whether the name is a plain text file's, or says nothing about the format, like wiki_00."""
    return bool(re.fullmatch(r"(\.(txt|text|md|rst|raw|\d+))?", ending_of(path)))


def columnar_format(path: Path) -> str | None:
    """Return "parquet" or "arrow", or None for any other file."""
    with path.open("rb") as file:
        head = file.read(8)
    if head.startswith(b"PAR1") and ending_of(path) not in (".txt", ".md"):
        return "parquet"
    if head == b"ARROW1\0\0" or (head.startswith(b"\xff" * 4) and is_prose(path)):
        return "arrow"
    by_ending = RECORD_ENDINGS.get(ending_of(path))
    return by_ending if by_ending in _COLUMNAR else None


def has_records(path: Path, settings: ReadSettings) -> bool:
    """Return whether a file holds records with known fields."""
    tables = ending_of(path) in RECORD_ENDINGS  # source code can look like a table
    return bool(columnar_format(path) or _format_of_content(path, settings, tables=tables))


def is_one_object(path: Path, settings: ReadSettings) -> bool:
    """Return whether this is a small JSON file with a single object, as metadata usually is."""
    if RECORD_ENDINGS.get(ending_of(path)) not in ("json", "jsonl") or path.stat().st_size > 1 << 20:
        return False
    with suppress(ForgeError), open_text(path, settings.encoding) as text:
        if text.read(4096).lstrip().startswith("{"):
            text.seek(0)
            records = _unwrap_records(read_json_values(text, path), settings.text_key)
            return len(list(itertools.islice(records, 2))) == 1
    return False


def _format_of_content(path: Path, settings: ReadSettings, *, tables: bool) -> str | None:
    """Return the format if the file starts with a readable record. CSV is tried only with `tables`."""
    with open_text(path, settings.encoding) as text:
        head = text.read(1 << 16)
    if head.lstrip().startswith(("{", "[")):
        with suppress(ForgeError), open_text(path, settings.encoding) as text:
            _, first = next(_unwrap_records(read_json_values(text, path), settings.text_key), (0, None))
            if is_record(first, settings.text_key):
                return _json_format(head)
    elif (
        tables
        and RECORD_ENDINGS.get(ending_of(path), "csv") == "csv"
        and _is_table(head, path, settings.text_key)
    ):
        return "csv"
    return None


def _json_format(head: str) -> str:
    """Return "jsonl" if the first line of `head` is a complete JSON object, and otherwise "json"."""
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(head.lstrip().partition("\n")[0], strict=False), dict):
            return "jsonl"
    return "json"  # this reader also handles JSON Lines whose first line is longer than `head`


def _is_table(head: str, path: Path, text_key: str | None) -> bool:
    """Return whether `head` starts a table. Without a table's suffix, the header and first rows must be regular."""
    if (header := find_header(head.split("\n"), text_key)) is None:
        return False
    if ending_of(path) in RECORD_ENDINGS:
        return True
    if len(header.names) < 2 or header.spaced or not all(name.isidentifier() for name in header.names):
        return False
    with suppress(ForgeError):
        return bool(list(itertools.islice(read_csv(io.StringIO(head), path, text_key, Counter()), 3)))
    return False


def _unwrap_records(records: Iterator[tuple[int, Any]], text_key: str | None) -> Iterator[tuple[int, Any]]:
    """Replace a wrapper such as {"version": 1, "data": [...]} by the records in its only list of them."""
    for line, record in records:
        if text_key and isinstance(record, list) and record and is_turn(record[0]):
            yield from ((line, turn) for turn in record)
            continue
        if isinstance(record, dict) and not has_known_fields(tuple(record), text_key):
            lists = [value for value in record.values() if isinstance(value, list) and value]
            lists = [v for v in lists if is_record(v[0], text_key)]
            if len(lists) == 1 and not is_turn(lists[0][0]):
                yield from ((line, inner) for inner in lists[0])
                continue
        yield line, record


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
            line = next((n for n, line in enumerate(lines_of(text, path), 1) if "\ufffd" in line), 1)
        raise NotTextError(
            f"{path}, line {line} is not {getattr(error, 'encoding', encoding)} text. "
            "Save the file as UTF-8, or name its encoding (Windows programs often use cp1252)."
        ) from None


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


def split_long_text(text: IO[str], notes: Counter[str], kind: str) -> Iterator[str]:
    """Yield the text in one piece, or cut at line ends if it is very long. `kind` names it in `notes`."""
    rest = text.read(MAX_DOCUMENT_CHARS + 1)
    if len(rest) > MAX_DOCUMENT_CHARS:
        notes[f"{kind} too long for one document, and cut into several"] += 1
        while len(rest := rest + text.read(max(PIECE + 1 - len(rest), 0))) > PIECE:
            cut = rest.rfind("\n", 0, PIECE) + 1 or PIECE
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def drop_null_keys(value: Any, in_tools: bool = False) -> Any:
    """Remove the null keys that Arrow adds to tools and tool calls to give them all the same schema."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [drop_null_keys(inner, in_tools) for inner in value]
    if not isinstance(value, dict):
        return value
    return {
        key: drop_null_keys(inner, in_tools or key in ("tools", "tool_calls"))
        for key, inner in value.items()
        if inner is not None or not in_tools
    }


def _columnar_rows(path: Path, format: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Parquet or Arrow file, reading a batch at a time."""
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as file:
        refuse_pointer(path, head := file.read(64))
    try:
        with pyarrow.OSFile(str(path)) as source:
            if format == "parquet":
                batches = pyarrow.parquet.ParquetFile(
                    source, buffer_size=1 << 20, pre_buffer=False
                ).iter_batches(256)
            elif head.startswith(b"ARROW1"):
                reader = pyarrow.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(source)
            for batch in batches:
                batch.validate(full=True)  # Arrow files are not checked as they are read
                for start in range(0, len(batch), 256):
                    yield from batch.slice(start, 256).to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ForgeError(
            f"{path} is a damaged {format.title()} file ({first_line(error)}). Copy it again."
        ) from None
