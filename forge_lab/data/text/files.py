"""One file's documents, whichever format its content turns out to have."""

import io
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from forge_lab.data.text.csv_records import find_header, read_csv
from forge_lab.data.text.decoding import open_text
from forge_lab.data.text.documents import Document, document_of, has_known_fields
from forge_lab.data.text.json_records import read_json_lines, read_json_values
from forge_lab.errors import ForgeError, first_line
from forge_lab.settings import ReadSettings

# A tokenizer needs about a hundred bytes for each token of a text, so a huge file is cut at line ends.
LONGEST_WHOLE, PIECE = 1 << 22, 1 << 18
RECORD_ENDINGS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv"}


def ending_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def format_of(path: Path, settings: ReadSettings, *, among_code: bool) -> str:
    """parquet, jsonl, json, csv or text.

    Content with fields that we know decides. Failing that the ending does, so that the reader can say what is
    wrong. Among code, a .json or .csv is one more source file, and so is a .jsonl of something else.
    """
    ending = ending_of(path)
    with path.open("rb") as file:
        if (file.read(4) == b"PAR1" and ending not in (".txt", ".md")) or ending == ".parquet":
            return "parquet"
    if among_code and RECORD_ENDINGS.get(ending) != "jsonl":
        return "text"
    with open_text(path, settings.encoding) as text:
        head = text.read(1 << 16)
    if head.lstrip().startswith(("{", "[")):
        with suppress(ForgeError), open_text(path, settings.encoding) as text:
            _, first = next(_unwrapped(read_json_values(text, path), settings.text_key), (0, None))
            if isinstance(first, dict) and has_known_fields(first, settings.text_key):
                return _json_format(head)
    elif ending not in (".json", ".jsonl", ".ndjson") and _is_table(head, path, settings.text_key):
        return "csv"
    if ending not in RECORD_ENDINGS or among_code:
        return "text"
    return RECORD_ENDINGS[ending]


def read_documents(
    path: Path, format: str, settings: ReadSettings, notes: Counter[str]
) -> Iterator[Document]:
    """What is left out or cut is counted in `notes`."""
    key = settings.text_key
    if format == "parquet":
        yield from (document_of(row, f"{path}, row {n}", key) for n, row in enumerate(_parquet_rows(path), 1))
        return
    with open_text(path, settings.encoding) as text:
        if format == "text":
            yield from _pieces(text, notes)
            return
        if format == "csv":
            records = read_csv(text, path, key, notes)
        else:
            records = _unwrapped(
                (read_json_lines if format == "jsonl" else read_json_values)(text, path), key
            )
        yield from (document_of(record, f"{path}, line {line}", key) for line, record in records)


def _json_format(head: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(head.lstrip().partition("\n")[0], strict=False), dict):
            return "jsonl"
    return "json"  # whose reader also takes JSON Lines with a first line longer than the head


def _is_table(head: str, path: Path, text_key: str | None) -> bool:
    """Without a table's ending, prose must not pass: it takes a header of plain names, and rows that fit it."""
    if (header := find_header(head.split("\n"), text_key)) is None:
        return False
    if ending_of(path) in RECORD_ENDINGS:
        return True
    if len(header.names) < 2 or header.spaced or not all(name.isidentifier() for name in header.names):
        return False
    with suppress(ForgeError):
        return bool(list(itertools.islice(read_csv(io.StringIO(head), path, text_key, Counter()), 3)))
    return False


def _unwrapped(records: Iterator[tuple[int, Any]], text_key: str | None) -> Iterator[tuple[int, Any]]:
    """An object such as {"version": 1, "data": [...]} stands for the records in its only list of them."""
    for line, record in records:
        if isinstance(record, dict) and not has_known_fields(record, text_key):
            lists = [value for value in record.values() if isinstance(value, list) and value]
            lists = [v for v in lists if isinstance(v[0], dict) and has_known_fields(v[0], text_key)]
            if len(lists) == 1 and not lists[0][0].keys() & {"role", "from"}:
                yield from ((line, inner) for inner in lists[0])
                continue
        yield line, record


def _pieces(text: IO[str], notes: Counter[str]) -> Iterator[str]:
    rest = text.read(LONGEST_WHOLE + 1)
    if len(rest) > LONGEST_WHOLE:
        notes["files too long for one document, and cut into several"] += 1
        while len(rest := rest + text.read(max(PIECE + 1 - len(rest), 0))) > PIECE:
            cut = rest.rfind("\n", 0, PIECE) + 1 or PIECE
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise ForgeError(f"{path} is a damaged Parquet file ({first_line(error)}). Copy it again.") from None
