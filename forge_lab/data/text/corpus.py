"""Reading documents from files and folders, a `datasets` data set, or Python's standard library."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from forge_lab.data.examples import Row
from forge_lab.data.splits import split_named
from forge_lab.data.text import files, stdlib
from forge_lab.data.text.files import SourceFile
from forge_lab.data.text.folders import assign_splits, files_in, total_size, without_credentials
from forge_lab.data.text.marks import CUT_OFF, MAYBE_CLASSES, holds_classes
from forge_lab.data.text.parsers import MAX_RECORD_CHARS
from forge_lab.data.text.private import holds_private_key
from forge_lab.data.text.records import (
    Document,
    document_of,
    fields_of,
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
# Increase it when the same files give other documents, so that existing shards are compared with them again.
_RULES_VERSION = 3
_SURVEY = 10_000  # records


@dataclass(eq=False)
class _Stream:
    """One split of a data set: `own_name` is the data set's word for it, and `split` is ours."""

    name: str
    own_name: str
    rows: Iterable[dict[str, Any]]
    split: str
    format = "datasets"

    def records(self, notes: Counter[str], formats: Counter[str]) -> Iterator[tuple[Any, str]]:
        formats[self.format] += 1
        with _streaming(self.name):
            for number, row in enumerate(self.rows, 1):
                yield files.drop_null_keys(row), f"{self.name}, {self.own_name} row {number}"


Part = SourceFile | _Stream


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
    """

    def __init__(self, sources: Sequence[str | Path], settings: ReadSettings | None = None) -> None:
        self.sources, self._settings = [str(source) for source in sources], settings or ReadSettings()
        self.formats: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()
        self._standing_notes: Counter[str] = Counter()  # every pass begins with these
        self._first: tuple[type, str] | None = None  # the kind of the first document, and where it is from
        self._classes: dict[tuple[Part, str, bool], bool] = {}
        self._listed = self._list_sources()
        self._files = [part for part in self._listed if isinstance(part, SourceFile)]
        self.paths = [file.path for file in self._files]

    def __iter__(self) -> Iterator[Document]:
        held_out = self._held_out
        self.formats, self.notes, self._first = Counter(), self._standing_notes.copy(), None
        return islice(self._documents("train", held_out), self._settings.max_documents)

    def validation(self) -> Iterator[Document]:
        """Yield the sources' own validation split. It adds to the notes of the pass that it follows."""
        return islice(self._documents("val", set()), self._settings.max_documents)

    def with_splits(self) -> Iterator[tuple[Document, str]]:
        """Yield each training document with "train", and then each validation document with "val"."""
        yield from ((document, "train") for document in self)
        yield from ((document, "val") for document in self.validation())

    def records(self, split: str | None = None) -> Iterator[tuple[Any, str]]:
        """Yield each record as it is stored, with its place: those of `train`, `val` or `test`, or by default all."""
        for part in self._parts if split is None else self._parts_of(split):
            every = split is None or part.split != "train" or self._mixed is None
            for record, place in part.records(self.notes, self.formats):
                fields = fields_of(record, place) if isinstance(record, dict) else record
                if every or (_split_field(fields) or "train") == split:
                    yield record, place

    def fingerprint(self) -> str:
        """Hash the files' names, sizes, modification times and splits, and the data sets' names."""
        parts = (
            part if isinstance(part, str) else (*file_state(part.path), part.functions, part.split)
            for part in self._listed
        )
        return fingerprint_of([_RULES_VERSION, *parts])

    # Which files and data sets are read.

    def _list_sources(self) -> list[SourceFile | str]:
        """Return the sources' files, each with its split, and the names of their data sets."""
        listed: list[SourceFile | str] = []
        own: dict[SourceFile, Path] = {}  # the user's files, with the source that named each
        for source in self.sources:
            path, settings, notes = user_path(source), self._settings, self._standing_notes
            if source in (STDLIB, STDLIB_FUNCTIONS):
                listed += [SourceFile(p, settings, functions=source != STDLIB) for p in stdlib.stdlib_files()]
            elif source and (path.is_dir() or path.is_file()):
                if path.is_dir():
                    found = files_in(path, settings, notes)
                else:  # one of several may come from a shell's *
                    wanted = [path] if len(self.sources) == 1 else without_credentials([path], notes)
                    found = [SourceFile(path, settings, among_code=False) for path in wanted]
                listed += found
                own |= dict.fromkeys(found, path)
            elif source.startswith(DATASET_PREFIX) or looks_like_hub_name(source):
                listed.append(source)
            else:
                raise ForgeError(
                    f"{source!r} is not a file or a folder. Check the path; for a data set on the Hub write "
                    f"{DATASET_PREFIX}NAME, and for the embedded corpus {STDLIB}."
                )
        if own:
            assign_splits(own, self._standing_notes)
        return listed

    @cached_property
    def _parts(self) -> list[Part]:
        """The files, and each data set's splits. Finding those needs the network, so it waits for the first pass."""
        nested = (
            [part] if isinstance(part, SourceFile) else self._open_dataset(part) for part in self._listed
        )
        return [part for parts in nested for part in parts]

    def _open_dataset(self, source: str) -> list[_Stream]:
        """Return a data set's `dataset_split` and, if that is for training, its held-out splits."""
        wanted = self._settings.dataset_split
        with _streaming(source):
            import datasets

            name = source.removeprefix(DATASET_PREFIX)
            splits = datasets.load_dataset(name, self._settings.dataset_config, streaming=True)
            if wanted not in splits:
                raise ValueError(f"it has no split {wanted}, only {', '.join(splits)}")
        others = [_Stream(source, str(name), rows, split_named(name)) for name, rows in splits.items()]
        held_out = [other for other in others if other.split != "train" == split_named(wanted)]
        return [_Stream(source, wanted, splits[wanted], "train"), *held_out]

    # Which records belong to a split.

    def _records(self, part: Part, counted: bool = False) -> Iterator[tuple[Any, str]]:
        """Yield each record of `part`, with normalised keys, and its place. A `counted` reading adds to the notes."""
        report = (self.notes, self.formats) if counted else (Counter[str](), Counter[str]())
        for record, place in part.records(*report):
            yield fields_of(record, place) if isinstance(record, dict) else record, place

    def _survey(self, part: Part) -> Iterator[Any]:
        """Yield the records from which the meaning of a field is judged: all, unless only a few are wanted."""
        limit = self._settings.max_documents
        # A file's fault is reported by the pass, after the shards before it are written. A stream's may not recur.
        with suppress(ForgeError) if isinstance(part, SourceFile) else nullcontext():
            yield from (record for record, _ in islice(self._records(part), limit and max(limit, _SURVEY)))

    def _has_split_field(self, part: Part) -> bool:
        """Return whether a record has the field `split`. A table's first row tells, but JSON has no schema."""
        with suppress(files.NotTextError):
            if part.format not in ("json", "jsonl"):
                return part.format != "text" and any(map(_split_field, islice(self._survey(part), 1)))
            # Searching the text is much quicker than parsing it, but reads all of it.
            if self._settings.max_documents or (isinstance(part, SourceFile) and part.may_have_key("split")):
                return any(map(_split_field, self._survey(part)))
        return False

    @cached_property
    def _mixed(self) -> set[Part] | None:
        """The training parts in which records name their split. None if that field is not to be followed."""
        training = [part for part in self._parts if part.split == "train"]
        if not (mixed := set(filter(self._has_split_field, training))):
            return mixed
        named = (_split_field(record) or "train" for part in training for record, _ in self._records(part))
        first = next(named)  # records that are all of one held-out split are what the user asked for
        return mixed if first == "train" or any(split != first for split in named) else None

    def _parts_of(self, split: str) -> list[Part]:
        return [part for part in self._parts if part.split == split or part in (self._mixed or ())]

    def _records_of(self, part: Part, split: str) -> Iterator[tuple[Any, str]]:
        """Yield the records of `part` that belong to `split`, each with its place."""
        records = self._records(part, counted=part.split == split)
        if isinstance(part, _Stream) and split != "train":  # it may be far longer than what is wanted of it
            records = islice(records, self._settings.max_documents)
        if part.split != "train" or self._mixed is None:
            return records
        return (pair for pair in records if (_split_field(pair[0]) or "train") == split)

    @cached_property
    def _held_out(self) -> set[bytes]:
        """The digests of the validation and test documents."""
        digests = set()
        for split in ("val", "test"):
            for part in self._parts_of(split):
                with suppress(ForgeError):  # a test split may lack its answers, and nothing else reads it
                    for record, place in self._records_of(part, split):
                        if split == "test":
                            self._standing_notes["documents of the test split left out"] += 1
                        digests.add(_digest(document_of(record, place, self._settings.text_key)))
        return digests

    # Which of their documents are trained on.

    def _documents(self, split: str, held_out: set[bytes]) -> Iterator[Document]:
        for part in self._parts_of(split):
            for document in self._read(part, split):
                length = sum(map(len, texts_in(document)))
                if length > MAX_RECORD_CHARS:  # Parquet and Arrow skip the check on a line's length
                    raise ForgeError(
                        f"{part.name} holds a record of more than {MAX_RECORD_CHARS:,} characters. Split it."
                    )
                if reason := _reason_to_skip(document, length, held_out):
                    self.notes[reason] += 1
                    continue
                kind, origin = self._first = self._first or (type(document), part.name)
                if type(document) is not kind:
                    raise ForgeError(
                        f"{part.name} holds {_KINDS[type(document)]}, and {origin} {_KINDS[kind]}. "
                        "Convert one kind at a time: name the files, or a field with text_key."
                    )
                if isinstance(document, str) and length > files.MAX_DOCUMENT_CHARS:
                    yield from files.split_long_text(io.StringIO(document, newline=""), self.notes, "records")
                else:
                    yield document
        # Text in another encoding is only counted, unless it is most of the text.
        lost = [f for f in self._files if f.error and files.ending_of(f.path) in (".txt", ".text", ".md")]
        if lost and total_size(f.path for f in lost) > total_size(f.path for f in self._files if not f.error):
            raise files.NotTextError(lost[0].error)

    def _read(self, part: Part, split: str) -> Iterator[Document]:
        functions = isinstance(part, SourceFile) and part.functions
        for record, place in self._records_of(part, split):
            document = document_of(record, place, self._settings.text_key)
            if functions:
                try:
                    yield from stdlib.function_pairs(str(document))
                except SyntaxError:
                    self.notes["files that this Python cannot parse left out"] += 1
            elif (kept := self._screened(document, record, part)) is not None:
                yield kept

    def _screened(self, document: Document, record: Any, part: Part) -> Document | None:
        """Return the document with no loss on its bad turns, or None if it is bad itself or holds a private key."""
        if self._is_bad(part, marks_on(record, self._settings.text_key)):
            reason = "answers marked as bad"
        elif (
            isinstance(document, list) and isinstance(record, dict) and record.get("finish_reason") in CUT_OFF
        ):
            reason = "answers that were cut off"
        elif (
            isinstance(part, SourceFile) and isinstance(record, str) and self._is_table_with_bad_answers(part)
        ):
            reason = "JSON and CSV files with answers marked as bad"
        elif any(map(holds_private_key, texts_in(document))):
            reason = "documents with a private key"
        else:
            turns = document if isinstance(document, list) else []
            for number, turn in enumerate(turns):
                if turn.marks and self._is_bad(part, turn.marks, on_turns=True):
                    self.notes["turns marked as bad, kept only as context"] += 1
                    turns[number] = turn._replace(trained=False)
            return document
        self.notes[f"{reason} left out"] += 1
        return None

    def _is_bad(self, part: Part, marks: Iterable[str], on_turns: bool = False) -> bool:
        """Return whether one of these fields, of a record in `part` or of its turn, is a mark and not a class."""
        for name in marks:
            if (key := (part, name, on_turns)) not in self._classes:
                pairs = (pair for record in self._survey(part) for pair in labelled_answers(record, *key[1:]))
                self._classes[key] = name in MAYBE_CLASSES and holds_classes(pairs)
            if not self._classes[key]:
                return True
        return False

    def _is_table_with_bad_answers(self, file: SourceFile) -> bool:
        """Return whether a file among code, which would be read as one text, is a table of good and bad answers."""
        if file.among_code and files.ending_of(file.path) in files.RECORD_ENDINGS:
            with suppress(ForgeError):
                table = replace(file, among_code=False)
                records = (record for record, _ in self._records(table) if is_record(record, None))
                return any(is_preference(r) or self._is_bad(table, marks_on(r, None)) for r in records)
        return False


def file_state(path: Path) -> tuple[str, int, int]:
    """Return a file's name, size and modification time."""
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def fingerprint_of(states: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(states)).encode()).hexdigest()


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


def _split_field(record: Any) -> str | None:
    """Return the split that a record's field `split` names, or None if it has no such field."""
    return split_named(str(record["split"])) if isinstance(record, dict) and "split" in record else None


def _digest(document: Document) -> bytes:
    content = document.input_ids.tobytes() if isinstance(document, Row) else repr(texts_in(document)).encode()
    return hashlib.blake2b(content, digest_size=12).digest()


def _reason_to_skip(document: Document, length: int, held_out: set[bytes]) -> str | None:
    """Return why a document of `length` characters cannot be trained on, or None if it can."""
    if isinstance(document, list):
        if length > files.MAX_DOCUMENT_CHARS:  # no context holds it, and tokenising it would take gigabytes
            return f"conversations of more than {files.MAX_DOCUMENT_CHARS:,} characters left out"
        if not any(turn.trained for turn in document):
            return "conversations without an answer left out"
        if not any(turn.content.strip() for turn in document if turn.role != "assistant"):
            return "conversations without a question left out"
    elif not len(document.input_ids) if isinstance(document, Row) else not document or document.isspace():
        return "empty documents left out"
    if held_out and _digest(document) in held_out:
        return "copies of validation or test documents left out"
    return None
