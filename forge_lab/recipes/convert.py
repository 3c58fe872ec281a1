"""Converting text, instruction data or token shards to our shards, .npy pairs or .ndlist."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise, tee
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from forge_lab.data.conversion.encoding import Encoder, batches
from forge_lab.data.conversion.writing import Content, ShardFolder, check_same_conversion
from forge_lab.data.examples import IGNORE, Row
from forge_lab.data.formats.recognise import one_of_each, open_token_file
from forge_lab.data.formats.streams import FLAT_FORMATS
from forge_lab.data.formats.token_file import PAD_ID, check_row
from forge_lab.data.shards import MANIFEST, SPLITS, TEST_SHARDS, Shards, has_our_file, holds_shards
from forge_lab.data.splits import splits_of
from forge_lab.data.text.corpus import STDLIB, STDLIB_FUNCTIONS, Corpus, file_state, fingerprint_of
from forge_lab.data.text.records import Document, texts_in
from forge_lab.data.tokenizer import DEFINITION, Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.paths import user_path
from forge_lab.settings import ConvertSettings
from forge_lab.storage import write_json

logger = logging.getLogger(__name__)
TOKENIZER_SAMPLE = 100_000_000  # characters from the start of the corpus on which a BPE is trained
TEXT_VAL_FRACTION = 0.02


def convert(
    sources: Sequence[str | Path], out: str | Path, settings: ConvertSettings | None = None
) -> Shards:
    """Tokenise the sources into shards, and return them.

    An interrupted conversion continues, and a finished one is opened. Another conversion's folder is refused.

    Args:
        sources: Files, folders, data sets or token shards, all of one kind. See `Corpus`.
        out: A new or empty folder.
        settings: The tokenizer, format and split.
    """
    settings, out = settings or ConvertSettings(), user_path(out)
    sources = [sources] if isinstance(sources, (str, Path)) else sources
    tokenised = [bool(str(source)) and holds_shards(user_path(source)) for source in sources]
    if any(tokenised) and not all(tokenised):
        raise ForgeError(
            f"{sources[tokenised.index(True)]} holds token shards, and {sources[tokenised.index(False)]} does not. "
            "Convert them separately."
        )
    job = (_FromShards if any(tokenised) else _FromCorpus)(sources, settings)
    origin = {
        "sources": list(map(str, sources)),
        "fingerprint": job.fingerprint,
        "source_bytes": sum(path.stat().st_size for path in job.paths),
        "settings": settings.model_dump(),
    }
    if has_our_file(out, MANIFEST):
        return _reopen(Shards(out), job, origin, settings)

    with ShardFolder.claim(out, origin) as folder:
        if done := folder.documents:
            logger.info("Continuing after %s documents.", f"{done:,}")
        content = job.content(done, out if done else None)
        folder.write(content, settings)
        folder.finish(content, job.report())
    return Shards(out)


def _reopen(
    shards: Shards, job: "_FromCorpus | _FromShards", origin: dict[str, Any], settings: ConvertSettings
) -> Shards:
    """Return the shards of a finished conversion, or raise if this one would give other shards."""
    manifest = shards.manifest or {}
    before = manifest["origin"]
    named = before["settings"].get("tokenizer")
    if named and named != settings.tokenizer and _has_tokenizer(shards, settings):  # its folder was moved
        origin = origin | {"settings": origin["settings"] | {"tokenizer": named}}
    elif named == settings.tokenizer and named and user_path(named).exists():
        origin = origin | {"other_tokenizer": not _has_tokenizer(shards, settings)}
    if before["fingerprint"] != origin["fingerprint"]:
        check_same_conversion(shards.path, before, origin | {"fingerprint": before["fingerprint"]})
        if before["sources"] == origin["sources"] and set(origin["sources"]) <= {STDLIB, STDLIB_FUNCTIONS}:
            return shards  # they were made with another installation of Python
        # A copy has new modification times, so only its content can tell whether it is the same source.
        same_size = before.get("source_bytes") in (None, origin["source_bytes"])
        if same_size and _holds_rows(shards, job.content(0, shards.path)):
            before |= {key: origin[key] for key in ("sources", "fingerprint", "source_bytes")}
            with suppress(OSError):  # read-only shards are compared again next time
                write_json(shards.path / MANIFEST, manifest)
    check_same_conversion(shards.path, before, origin)
    return shards


def _holds_rows(shards: Shards, content: Content) -> bool:
    """Return whether the two splits of `shards` together hold exactly the rows of `content`, in their order."""
    stored = {split: shards.rows(split) for split in SPLITS}
    heads = {split: next(rows, None) for split, rows in stored.items()}
    title, total = "Comparing the source with the shards", shards.count_documents()
    for row, own in tqdm(content.rows, title, total, leave=False, disable=None):
        splits = SPLITS if content.val_fraction else [own]
        if (split := next((name for name in splits if _equal(heads[name], row)), None)) is None:
            return False
        heads[split] = next(stored[split], None)
    return all(head is None for head in heads.values())


def _equal(one: Row | None, other: Row) -> bool:
    if one is None or not np.array_equal(one.input_ids, other.input_ids):
        return False
    return np.array_equal(one.labels_or_ids(), other.labels_or_ids())


def _load_tokenizer(name: str | Path, settings: ConvertSettings) -> Tokenizer:
    tokenizer = Tokenizer.from_pretrained(name)
    if not settings.chat_template:  # a model trained on these shards must be prompted with headings too
        tokenizer.config.pop("chat_template", None)
    return tokenizer


def _has_tokenizer(shards: Shards, settings: ConvertSettings) -> bool:
    """Return whether `settings.tokenizer` gives the same rows as the tokenizer that made these shards."""
    if not (settings.tokenizer and shards.tokenizer):
        return False
    both = (_load_tokenizer(name, settings) for name in (settings.tokenizer, shards.path))
    given, used = ((one.sha256, one.eos_id, one.config.get("chat_template")) for one in both)
    return given == used


class _FromCorpus:
    """A conversion whose sources are text or records."""

    def __init__(self, sources: Sequence[str | Path], settings: ConvertSettings) -> None:
        self._corpus, self._settings = Corpus(sources, settings), settings
        self.paths, self.fingerprint = self._corpus.paths, self._corpus.fingerprint()
        self._text_bytes = 0

    def content(self, done: int, tokenizer_folder: Path | None) -> Content:
        """Return the rows after the first `done`. `tokenizer_folder` has the tokenizer of an earlier attempt."""
        corpus, settings = self._corpus, self._settings
        if (first := next(iter(corpus), None)) is None:
            notes = "".join(f" {reason.capitalize()}: {count}." for reason, count in corpus.notes.items())
            raise ForgeError(f"There is no text in {', '.join(corpus.sources)}.{notes} Give text or records.")
        if next(corpus.validation(), None) is not None:
            fraction = 0.0
        elif settings.val_fraction is None:
            fraction = 0 if isinstance(first, Row) else TEXT_VAL_FRACTION
        else:
            fraction = settings.val_fraction
        if isinstance(first, Row):
            return self._tokenised_content(done, fraction)
        if tokenizer_folder and (tokenizer_folder / DEFINITION).is_file():
            tokenizer = _load_tokenizer(tokenizer_folder, settings)
        elif settings.tokenizer:
            tokenizer = _load_tokenizer(settings.tokenizer, settings)
        else:
            texts = chain.from_iterable(map(texts_in, next(batches(corpus, TOKENIZER_SAMPLE))))
            tokenizer = Tokenizer.train(texts, settings.vocab_size or 32_000)
        encoder = Encoder(tokenizer, settings)
        documents, splits = tee(islice(self._count_bytes(tokenizer), done, None))
        encoded = encoder.rows(document for document, _ in documents)
        rows = zip(encoded, (split for _, split in splits), strict=True)
        return Content(
            rows, tokenizer, tokenizer.vocab_size, isinstance(first, list), fraction, encoder.notes
        )

    def report(self) -> dict[str, Any]:
        return {"formats": self._corpus.formats, "text_bytes": self._text_bytes, "notes": self._corpus.notes}

    def _count_bytes(self, tokenizer: Tokenizer) -> Iterator[tuple[Document, str]]:
        """Yield (document, split), counting their bytes and those that the tokenizer drops."""
        missing = tokenizer.missing_bytes
        for document, split in self._corpus.with_splits():
            for data in map(str.encode, texts_in(document)):
                self._text_bytes += len(data)
                if missing and (lost := len(data) - len(data.translate(None, missing))):
                    self._corpus.notes["bytes that the tokenizer has no token for left out"] += lost
            yield document, split

    def _tokenised_content(self, done: int, fraction: float) -> Content:
        """Return records that are tokenised already. This pass finds their largest id, and a second writes them."""
        settings, place = self._settings, ", ".join(self._corpus.sources)
        tokenizer = Tokenizer.from_pretrained(settings.tokenizer) if settings.tokenizer else None
        limit = tokenizer.vocab_size if tokenizer else settings.vocab_size
        largest, labelled = 0, False
        for row, _ in self._token_rows():
            largest = max(largest, check_row(row, limit or 2**63, place))
            labelled |= row.labels is not None
        notes: Counter[str] = Counter()
        rows = islice(_trim_padding(self._token_rows(), settings, notes), done, None)
        return Content(rows, tokenizer, limit or largest + 1, labelled, fraction, notes)

    def _token_rows(self) -> Iterator[tuple[Row, str]]:
        return ((row, split) for row, split in self._corpus.with_splits() if isinstance(row, Row))


class _FromShards:
    """A conversion whose sources are token shards."""

    def __init__(self, sources: Sequence[str | Path], settings: ConvertSettings) -> None:
        self._settings = settings
        given = Tokenizer.from_pretrained(settings.tokenizer) if settings.tokenizer else None
        self._sets = [Shards(source, given) for source in sources]
        self._tokenizer = self._sets[0].tokenizer
        for shards in self._sets:
            if (shards.tokenizer and shards.tokenizer.sha256) != (self._tokenizer and self._tokenizer.sha256):
                raise ForgeError(
                    f"{shards.path} has another tokenizer than {sources[0]}. Convert them separately."
                )
        # A shell's *.bin *.idx names each shard twice, and numbers them in the wrong order.
        train, val = (one_of_each(path for shards in self._sets for path in shards.paths[s]) for s in SPLITS)
        foreign = {
            path: shards.path if shards.path.is_dir() else path
            for shards in self._sets
            for path in ([] if shards.manifest else shards.paths["train"])
        }
        named = splits_of(foreign, foreign)  # each source was opened alone, and here they are compared
        self._tests = sum(named.get(path) == "test" for path in train)
        self._paths = {
            "train": [path for path in train if named.get(path, "train") == "train"],
            "val": one_of_each([*val, *(path for path in named if named[path] == "val")]),
        }
        self.paths = [path for paths in self._paths.values() for path in paths]
        self.fingerprint = fingerprint_of(map(file_state, self.paths))

    def content(self, done: int, _tokenizer_folder: Path | None) -> Content:
        """Verify the source shards, and return their rows after the first `done`."""
        settings, notes = self._settings, Counter[str]()
        for shards in self._sets:
            shards.verify()
        if not any(shards.count_tokens() for shards in self._sets):
            raise ForgeError(f"There are no tokens in {self._sets[0].path}. Check the path.")
        vocab_size = max(shards.vocab_size for shards in self._sets)
        if settings.vocab_size and not self._tokenizer:
            if vocab_size > settings.vocab_size:  # otherwise the ids are known to fit
                for file in chain.from_iterable(shards.files() for shards in self._sets):
                    file.check(settings.vocab_size)
            vocab_size = settings.vocab_size
        rows = islice(_trim_padding(self._rows(), settings, notes), done, settings.max_documents)
        labelled = any(shards.labelled for shards in self._sets)
        fraction = 0 if self._paths["val"] else settings.val_fraction or 0
        return Content(rows, self._tokenizer, vocab_size, labelled, fraction, notes)

    def report(self) -> dict[str, Any]:
        formats = Counter(name for shards in self._sets for name in shards.formats)
        notes = sum((Counter(shards.notes) for shards in self._sets if not shards.manifest), Counter[str]())
        notes += Counter({TEST_SHARDS: self._tests})
        return {"formats": formats, "text_bytes": None, "notes": notes}

    def _rows(self) -> Iterator[tuple[Row, str]]:
        for split, paths in self._paths.items():
            for file in map(open_token_file, paths):
                rows: Iterable[Row] = file
                if file.format in FLAT_FORMATS and self._tokenizer:
                    rows = _documents_in(file, self._tokenizer.eos_id)
                yield from ((row, split) for row in rows)


def _documents_in(pieces: Iterable[Row], eos_id: int) -> Iterator[Row]:
    """Cut a flat stream of ids into documents, after each end token."""
    for piece in pieces:
        ends = sorted({0, *(np.flatnonzero(piece.input_ids == eos_id) + 1).tolist(), len(piece.input_ids)})
        yield from (Row(piece.input_ids[start:stop]) for start, stop in pairwise(ends))


def _trim_padding(
    rows: Iterable[tuple[Row, str]], settings: ConvertSettings, notes: Counter[str]
) -> Iterator[tuple[Row, str]]:
    """For a matrix format, remove and count a row's trailing (id 0, label -100), which would read as padding."""
    for row, split in rows:
        if settings.to != "shards":
            real = np.flatnonzero((row.input_ids != PAD_ID) | (row.labels_or_ids() != IGNORE))
            if trailing := len(row.input_ids) - int(real.max(initial=-1)) - 1:
                notes["untrained ids 0 at the end of a row, which became padding"] += trailing
                row = Row(row.input_ids[:-trailing], row.labels_or_ids()[:-trailing])
        yield row, split
