"""Reading documents from files and folders, a `datasets` data set, or Python's standard library."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from forge_lab.data.formats.token_file import Row
from forge_lab.data.text import files, stdlib
from forge_lab.data.text.decoding import MAX_RECORD_CHARS, NotTextError
from forge_lab.data.text.documents import Document, document_of, texts_in
from forge_lab.data.text.folder_contents import File, files_in, total_size
from forge_lab.errors import ForgeError, first_line
from forge_lab.paths import looks_like_hub_name, user_path
from forge_lab.settings import ReadSettings

STDLIB = "stdlib"
STDLIB_FUNCTIONS = "stdlib_functions"
DATASET_PREFIX = "hf:"
_KINDS = {str: "plain text", list: "instruction data", Row: "token ids"}


class Corpus:
    """Iterates over the documents of some sources in a fixed order, reading them again on each pass.

    All documents must be of one kind: text, conversations or rows of ids. After a pass, `formats` counts the
    files read, and `notes` counts what was left out or cut.

    Args:
        sources: Files, folders, `stdlib`, `stdlib_functions`, or data sets (`owner/name`, or `hf:` followed by
            anything that `datasets.load_dataset` takes).
        settings: How records are read.
    """

    def __init__(self, sources: Sequence[str | Path], settings: ReadSettings | None = None) -> None:
        self.sources, self._settings = [str(source) for source in sources], settings or ReadSettings()
        self.formats: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self._unlisted: Counter[str] = Counter()
        self._unreadable: dict[Path, NotTextError] = {}
        self._parts = [part for source in self.sources for part in self._expand_source(source)]

    def __iter__(self) -> Iterator[Document]:
        self.formats, self.notes = Counter(), self._unlisted.copy()
        self._unreadable = {}
        return islice(self._documents(), self._settings.max_documents)

    @property
    def paths(self) -> list[Path]:
        """The files that a pass reads."""
        return [part.path for part in self._parts if isinstance(part, File)]

    def fingerprint(self) -> str:
        """Hash the files' names, sizes and modification times, and the data sets' names."""
        parts = (
            part if isinstance(part, str) else (*file_state(part.path), part.functions)
            for part in self._parts
        )
        return fingerprint_of(parts)

    def _documents(self) -> Iterator[Document]:
        first: tuple[type, Path | str] | None = None
        for part in self._parts:
            name = part if isinstance(part, str) else part.path
            for document in self._stream_dataset(part) if isinstance(part, str) else self._read_file(part):
                length = sum(map(len, texts_in(document)))
                if length > MAX_RECORD_CHARS:  # Parquet and Arrow skip the check on a line's length
                    raise ForgeError(
                        f"{name} holds a record of more than {MAX_RECORD_CHARS:,} characters. Split it."
                    )
                if reason := _reason_to_skip(document, length):
                    self.notes[reason] += 1
                    continue
                first = first or (type(document), name)
                if type(document) is not first[0]:
                    raise ForgeError(
                        f"{name} holds {_KINDS[type(document)]}, and {first[1]} {_KINDS[first[0]]}. "
                        "Convert one kind at a time: name the files, or a field with text_key."
                    )
                if isinstance(document, str) and length > files.MAX_DOCUMENT_CHARS:
                    yield from files.split_long_text(io.StringIO(document, newline=""), self.notes, "records")
                else:
                    yield document
        self._check_text_was_read()

    def _check_text_was_read(self) -> None:
        """Raise if the text files that were left out for their encoding are larger than all that was read."""
        if lost := [path for path in self._unreadable if files.ending_of(path) in (".txt", ".text", ".md")]:
            read = (path for path in self.paths if path not in self._unreadable)
            if total_size(lost) > total_size(read):
                raise self._unreadable[lost[0]]

    def _expand_source(self, source: str) -> Sequence[File | str]:
        """Return the files of a source, or the name of its data set."""
        path = user_path(source)
        if source in (STDLIB, STDLIB_FUNCTIONS):
            return [File(file, functions=source == STDLIB_FUNCTIONS) for file in stdlib.stdlib_files()]
        if source and path.is_dir():
            return files_in(path, self._settings, self._unlisted)
        if path.is_file():
            return [File(path, among_code=False)]
        if source.startswith(DATASET_PREFIX) or looks_like_hub_name(source):
            return [source]
        raise ForgeError(
            f"{source!r} is not a file or a folder. Check the path; for a data set on the Hub write "
            f"{DATASET_PREFIX}NAME, and for the embedded corpus {STDLIB}."
        )

    def _read_file(self, file: File) -> Iterator[Document]:
        started = False
        try:
            format = files.format_of(file.path, self._settings, among_code=file.among_code)
            if format == "text" and files.ending_of(file.path) in files.RECORD_ENDINGS:
                self.notes["JSON and CSV files among other files, read as plain text"] += 1
            for document in files.read_documents(file.path, format, self._settings, self.notes):
                self.formats[format] += not started
                started = True
                yield from stdlib.function_pairs(str(document)) if file.functions else [document]
        except NotTextError as error:
            if started or not file.among_code:
                raise
            self._unreadable[file.path] = NotTextError(str(error))  # without the traceback and its buffers
            example = next(iter(self._unreadable)).name
            self.notes[f"binary files, or files in another encoding, left out (such as {example})"] += 1
        except SyntaxError:
            self.notes["files that this Python cannot parse left out"] += 1

    def _stream_dataset(self, source: str) -> Iterator[Document]:
        name, settings = source.removeprefix(DATASET_PREFIX), self._settings
        self.formats["datasets"] += 1
        try:
            import datasets

            rows = datasets.load_dataset(
                name, settings.dataset_config, split=settings.dataset_split, streaming=True
            )
            for number, row in enumerate(rows, 1):
                yield document_of(files.drop_null_keys(row), f"{name}, row {number}", settings.text_key)
        except ForgeError:
            raise
        except Exception as error:  # datasets passes on whatever its readers and the network raise
            also = "" if source != name else "no such file or folder exists, and "
            raise ForgeError(
                f"Cannot read {name}: {also}streaming it as a data set failed ({first_line(error)}). Check the "
                f"name, dataset_config, dataset_split and the network, or use the source {STDLIB}, which needs none."
            ) from None


def file_state(path: Path) -> tuple[str, int, int]:
    """Return a file's name, size and modification time."""
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def fingerprint_of(states: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(states)).encode()).hexdigest()


def _reason_to_skip(document: Document, length: int) -> str | None:
    """Return why a document of `length` characters cannot be trained on, or None if it can."""
    if isinstance(document, list):
        if length > files.MAX_DOCUMENT_CHARS:  # no context holds it, and tokenising it would take gigabytes
            return f"conversations of more than {files.MAX_DOCUMENT_CHARS:,} characters left out"
        if not any(turn.trained for turn in document):
            return "conversations without an answer left out"
        asked = any(turn.content.strip() for turn in document if turn.role != "assistant")
        return None if asked else "conversations without a question left out"
    empty = not len(document.input_ids) if isinstance(document, Row) else not document or document.isspace()
    return "empty documents left out" if empty else None
