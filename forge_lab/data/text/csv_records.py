"""Reading CSV and TSV files, with any usual delimiter and perhaps a title above the header."""

import csv
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from forge_lab.data.text.decoding import MAX_RECORD_CHARS, lines_of
from forge_lab.data.text.documents import has_known_fields, wanted_fields
from forge_lab.data.text.fields import field_name
from forge_lab.errors import ForgeError

HEADER_WITHIN = 30  # lines
_DELIMITERS = ",;\t|"
# How pandas, R, databases and spreadsheets spell a missing value. "None" and "N/A" are often real answers.
_MISSING = frozenset(("nan", "NaN", "NA", "<NA>", "NULL", "null", "\\N", "#N/A"))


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
            if has_known_fields(names, text_key):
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
            skipped[
                "quoted values with tabs and line breaks, which may be several rows and a stray quote"
            ] += 1
        if [cell.strip().lstrip("\ufeff") for cell in cells] == header.names:
            skipped["repeated headers"] += 1
        else:
            if missing := sum(cell in _MISSING for cell in cells):
                skipped["cells such as nan or NULL, read as missing values"] += missing
                cells = ["" if cell in _MISSING else cell for cell in cells]
            yield line, dict(zip(header.names, cells, strict=False))
