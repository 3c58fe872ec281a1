"""Reading documents from files and folders, a `datasets` data set, or Python's standard library."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab.data.examples import Row
from forge_lab.data.splits import split_named, splits_of
from forge_lab.data.text import files, stdlib
from forge_lab.data.text.files import MAX_RECORD_CHARS, NotTextError
from forge_lab.data.text.folders import (
    File,
    files_in,
    names_of,
    records_among,
    total_size,
    without_credentials,
)
from forge_lab.data.text.marks import MAYBE_CLASSES, holds_classes
from forge_lab.data.text.private import holds_private_key
from forge_lab.data.text.records import (
    Document,
    document_of,
    field_name,
    is_preference,
    is_record,
    labelled_answers,
    marks_on,
    texts_in,
)
from forge_lab.errors import ForgeError, first_line
from forge_lab.paths import looks_like_hub_name, user_path
from forge_lab.settings import ReadSettings

STDLIB = "stdlib"
STDLIB_FUNCTIONS = "stdlib_functions"
DATASET_PREFIX = "hf:"
_KINDS = {str: "plain text", list: "instruction data", Row: "token ids"}
# Increase it when the same files give other documents, so that older shards are compared again.
_RULES_VERSION = 3
_SURVEY = 10_000  # records


class _Stream(NamedTuple):
    """One split of a data set: `name` is the data set's word for it, and `split` is ours."""

    source: str
    name: str
    rows: Iterable[dict[str, Any]]
    split: str


_Part = File | _Stream


class Corpus:
    """Iterates over the training documents of some sources in a fixed order, reading them again on each pass.

    The sources' own validation split comes from `validation`. Their test split, copies of held-out documents,
    answers marked as bad, private keys and what Git ignores are left out.

    All documents must be of one kind: text, conversations or rows of ids. After a pass, `formats` counts the
    files read, and `notes` counts what was left out or cut.

    Args:
        sources: Files, folders, `stdlib`, `stdlib_functions`, or data sets (`owner/name`, or `hf:` followed by
            anything that `datasets.load_dataset` takes).
        settings: How records are read.
        legacy: Leave none of that out, and hold nothing out. Runs of earlier releases began on such data.
    """

    def __init__(
        self, sources: Sequence[str | Path], settings: ReadSettings | None = None, *, legacy: bool = False
    ) -> None:
        self.sources, self._settings = [str(source) for source in sources], settings or ReadSettings()
        self.formats: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self._legacy = legacy
        self._unlisted: Counter[str] = Counter()  # the notes that every pass begins with
        self._unreadable: dict[Path, NotTextError] = {}
        self._first: tuple[type, Path | str] | None = None
        self._classes: dict[tuple[_Part, str, bool], bool] = {}
        self._listed = self._list_sources()

    def __iter__(self) -> Iterator[Document]:
        held_out = self._held_out
        self.formats, self.notes = Counter(), self._unlisted.copy()
        self._unreadable, self._first = {}, None
        return islice(self._documents("train", held_out), self._settings.max_documents)

    def validation(self) -> Iterator[Document]:
        """Yield the sources' own validation split. It adds to the notes of the pass that it follows."""
        return islice(self._documents("val", set()), self._settings.max_documents)

    def with_splits(self) -> Iterator[tuple[Document, str]]:
        """Yield each training document with "train", and then each validation document with "val"."""
        yield from ((document, "train") for document in self)
        yield from ((document, "val") for document in self.validation())

    @property
    def paths(self) -> list[Path]:
        """The files that a pass reads."""
        return [part.path for part in self._listed if isinstance(part, File)]

    def fingerprint(self) -> str:
        """Hash the files' names, sizes, modification times and splits, and the data sets' names."""
        parts = (
            part if isinstance(part, str) else (*file_state(part.path), part.functions, part.split)
            for part in self._listed
        )
        return fingerprint_of([_RULES_VERSION, *parts])

    def _list_sources(self) -> list[File | str]:
        """Return the sources' files, each with its split, and the names of their data sets."""
        found = [(source, part) for source in self.sources for part in self._expand_source(source)]
        own = {
            part: user_path(source)
            for source, part in found
            if isinstance(part, File) and source not in (STDLIB, STDLIB_FUNCTIONS)
        }
        if self._legacy or not own:
            return [part for _, part in found]
        sources = {file.path: source for file, source in own.items()}
        splits = splits_of(sources, records=records_among(own))
        splits |= {file.path: file.split for file in own if file.split != "train"}
        if "train" not in splits.values():
            raise ForgeError(
                f"{', '.join(self.sources)} has only validation and test splits ({names_of(splits)}). "
                "Add the training split, or name one file alone to read it anyway."
            )
        for split, fate in (("val", "taken for validation"), ("test", "of the test split left out")):
            if held := [path for path in splits if splits[path] == split]:
                shown = (path.relative_to(sources[path].parent).as_posix() for path in held)
                self._unlisted[f"files {fate} ({names_of(shown)})"] = len(held)
        return [
            part._replace(split=splits[part.path]) if isinstance(part, File) and part in own else part
            for _, part in found
        ]

    def _expand_source(self, source: str) -> Sequence[File | str]:
        """Return the files of a source, or the name of its data set."""
        path = user_path(source)
        if source in (STDLIB, STDLIB_FUNCTIONS):
            return [File(file, functions=source == STDLIB_FUNCTIONS) for file in stdlib.stdlib_files()]
        if source and path.is_dir():
            return files_in(path, self._settings, self._unlisted, private=self._legacy)
        if path.is_file():  # one of several may come from a shell's *
            wanted = len(self.sources) == 1 or without_credentials([path], self._unlisted)
            return [File(path, among_code=False)] if wanted else []
        if source.startswith(DATASET_PREFIX) or looks_like_hub_name(source):
            return [source]
        raise ForgeError(
            f"{source!r} is not a file or a folder. Check the path; for a data set on the Hub write "
            f"{DATASET_PREFIX}NAME, and for the embedded corpus {STDLIB}."
        )

    @cached_property
    def _parts(self) -> list[_Part]:
        """The files, and each data set's splits. Finding those needs the network, so it waits for the first pass."""
        nested = ([part] if isinstance(part, File) else self._open_dataset(part) for part in self._listed)
        return [part for parts in nested for part in parts]

    @cached_property
    def _mixed(self) -> set[_Part] | None:
        """The training parts in which a record names its split. None if that field is not to be followed."""
        if self._legacy:
            return None
        training = [part for part in self._parts if part.split == "train"]
        if not (mixed := set(filter(self._has_split_column, training))):
            return mixed
        named = (_split_column(record) or "train" for part in training for record, _ in self._records(part))
        first = next(named)  # records that are all of one held-out split are what the user asked for
        return mixed if first == "train" or any(split != first for split in named) else None

    def _has_split_column(self, part: _Part) -> bool:
        """Return whether a record has the field `split`. A table's first row tells, but JSON has no schema."""
        format = "datasets"
        if isinstance(part, File):
            try:
                format = files.format_of(part.path, self._settings, among_code=part.among_code)
            except NotTextError:
                return False
        count = {"text": 0, "json": None, "jsonl": None}.get(format, 1)
        return any(map(_split_column, islice(self._survey(part), count)))

    def _survey(self, part: _Part) -> Iterator[Any]:
        """Yield the records from which the meaning of a field is judged: all, unless only a few are wanted."""
        limit = self._settings.max_documents
        # A file's fault is reported by the pass, after the shards before it are written. A stream's may not recur.
        with suppress(ForgeError) if isinstance(part, File) else nullcontext():
            yield from (record for record, _ in islice(self._records(part), limit and max(limit, _SURVEY)))

    @cached_property
    def _held_out(self) -> set[bytes]:
        """The digests of the validation and test documents."""
        digests = set()
        for split in ("val", "test"):
            for part in self._parts_of(split):
                with suppress(ForgeError):  # a test split may lack its answers, and nothing else reads it
                    for record, place in self._records_of(part, split):
                        if split == "test":
                            self._unlisted["documents of the test split left out"] += 1
                        digests.add(_digest(document_of(record, place, self._settings.text_key)))
        return digests

    def _parts_of(self, split: str) -> list[_Part]:
        return [part for part in self._parts if part.split == split or part in (self._mixed or ())]

    def _records_of(self, part: _Part, split: str) -> Iterator[tuple[Any, str]]:
        """Yield the records of `part` that belong to `split`, each with its place."""
        records = self._records(part, counted=part.split == split)
        if (
            isinstance(part, _Stream) and split != "train"
        ):  # a stream may be far longer than what is wanted of it
            records = islice(records, self._settings.max_documents)
        if part.split != "train" or self._mixed is None:
            return records
        return (pair for pair in records if (_split_column(pair[0]) or "train") == split)

    def _documents(self, split: str, held_out: set[bytes]) -> Iterator[Document]:
        for part in self._parts_of(split):
            name = part.path if isinstance(part, File) else part.source
            for document in self._read(part, split):
                length = sum(map(len, texts_in(document)))
                if length > MAX_RECORD_CHARS:  # Parquet and Arrow skip the check on a line's length
                    raise ForgeError(
                        f"{name} holds a record of more than {MAX_RECORD_CHARS:,} characters. Split it."
                    )
                if reason := _reason_to_skip(document, length):
                    self.notes[reason] += 1
                    continue
                if held_out and _digest(document) in held_out:
                    self.notes["copies of validation or test documents left out"] += 1
                    continue
                first = self._first = self._first or (type(document), name)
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

    def _read(self, part: _Part, split: str) -> Iterator[Document]:
        """Yield the documents of `part` that belong to `split`, without bad answers and private keys."""
        key = self._settings.text_key
        for record, place in self._records_of(part, split):
            document = document_of(record, place, key, legacy=self._legacy)
            if isinstance(part, File) and part.functions:
                try:
                    yield from stdlib.function_pairs(str(document))
                except SyntaxError:
                    self.notes["files that this Python cannot parse left out"] += 1
            elif self._legacy:
                yield document
            elif self._is_bad(part, marks_on(record, place, key)):
                self.notes["answers marked as bad left out"] += 1
            elif isinstance(part, File) and isinstance(record, str) and self._is_table_with_bad_answers(part):
                self.notes["JSON and CSV files with answers marked as bad left out"] += 1
            elif any(map(holds_private_key, texts_in(document))):
                self.notes["documents with a private key left out"] += 1
            elif isinstance(document, list) and any(
                bad := [self._is_bad(part, turn.marks, on_turns=True) for turn in document]
            ):
                self.notes["turns marked as bad, kept only as context"] += sum(bad)
                yield [t._replace(trained=False) if off else t for t, off in zip(document, bad, strict=True)]
            else:
                yield document

    def _is_bad(self, part: _Part, marks: Iterable[str], on_turns: bool = False) -> bool:
        """Return whether one of these fields, of a record in `part` or of its turn, is a mark and not a class."""
        for name in marks:
            if (key := (part, name, on_turns)) not in self._classes:
                pairs = (pair for record in self._survey(part) for pair in labelled_answers(record, *key[1:]))
                self._classes[key] = name in MAYBE_CLASSES and holds_classes(pairs)
            if not self._classes[key]:
                return True
        return False

    def _is_table_with_bad_answers(self, file: File) -> bool:
        """Return whether a file among code, which would be read as one text, is a table of good and bad answers."""
        if file.among_code and files.ending_of(file.path) in files.RECORD_ENDINGS:
            with suppress(ForgeError):
                table = file._replace(among_code=False)
                return any(
                    is_preference(record) or self._is_bad(table, marks_on(record, place, None))
                    for record, place in self._records(table)
                    if is_record(record, None)
                )
        return False

    def _check_text_was_read(self) -> None:
        """Raise if the text files that were left out for their encoding are larger than all that was read."""
        if lost := [path for path in self._unreadable if files.ending_of(path) in (".txt", ".text", ".md")]:
            read = (path for path in self.paths if path not in self._unreadable)
            if total_size(lost) > total_size(read):
                raise self._unreadable[lost[0]]

    def _records(self, part: _Part, counted: bool = False) -> Iterator[tuple[Any, str]]:
        """Yield each record or plain text of `part`, with its place. Only a `counted` reading adds to the report."""
        formats, notes = (self.formats, self.notes) if counted else (Counter[str](), Counter[str]())
        if isinstance(part, _Stream):
            formats["datasets"] += 1
            with _streaming(part.source):
                for number, row in enumerate(part.rows, 1):
                    yield files.drop_null_keys(row), f"{part.source}, {part.name} row {number}"
            return
        started = False
        try:
            format = files.format_of(part.path, self._settings, among_code=part.among_code)
            if format == "text" and files.ending_of(part.path) in files.RECORD_ENDINGS:
                notes["JSON and CSV files among other files, read as plain text"] += 1
            for record in files.read_records(part.path, format, self._settings, notes):
                formats[format] += not started
                started = True
                yield record
        except NotTextError as error:
            if started or not part.among_code:
                raise
            self._unreadable[part.path] = NotTextError(str(error))  # without the traceback and its buffers
            example = next(iter(self._unreadable)).name
            notes[f"binary files, or files in another encoding, left out (such as {example})"] += 1

    def _open_dataset(self, source: str) -> list[_Stream]:
        """Return a data set's `dataset_split` and, if that is for training, its held-out splits."""
        wanted = self._settings.dataset_split
        with _streaming(source):
            import datasets

            name = source.removeprefix(DATASET_PREFIX)
            splits = datasets.load_dataset(name, self._settings.dataset_config, streaming=True)
            if wanted not in splits:
                raise ValueError(f"it has no split {wanted}, only {', '.join(splits)}")
        streams = [_Stream(source, wanted, splits[wanted], "train")]
        if split_named(wanted) == "train" and not self._legacy:
            others = (_Stream(source, str(name), rows, split_named(name)) for name, rows in splits.items())
            streams += [stream for stream in others if stream.split != "train"]
        return streams


@contextmanager
def _streaming(source: str) -> Iterator[None]:
    """Turn a failure to read a data set into a `ForgeError`."""
    try:
        yield
    except Exception as error:  # datasets passes on whatever its readers and the network raise
        name = source.removeprefix(DATASET_PREFIX)
        also = "" if source != name else "no such file or folder exists, and "
        raise ForgeError(
            f"Cannot read {name}: {also}streaming it as a data set failed ({first_line(error)}). Check the "
            f"name, dataset_config, dataset_split and the network, or use the source {STDLIB}, which needs none."
        ) from None


def _split_column(record: Any) -> str | None:
    """Return the split that a record's field `split` names, or None if it has no such field."""
    items = record.items() if isinstance(record, Mapping) else ()
    return next((split_named(str(value)) for key, value in items if field_name(key) == "split"), None)


def _digest(document: Document) -> bytes:
    content = document.input_ids.tobytes() if isinstance(document, Row) else repr(texts_in(document)).encode()
    return hashlib.blake2b(content, digest_size=12).digest()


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
