"""Where documents come from: files and folders, a `datasets` data set, or Python's standard library."""

import hashlib
import os
import sysconfig
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from forge_lab.data.shards import MANIFEST, UNFINISHED
from forge_lab.data.text_files import NotTextError, open_text, read_json_lines
from forge_lab.errors import ForgeError, first_line
from forge_lab.storage import looks_like_hub_name

STDLIB = "stdlib"
DATASET_PREFIX = "hf:"
TEXT_KEYS = ("text", "content", "code")
# Other people's packages, tests that not every Python ships, and generated tables.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


class Corpus:
    """The documents of some sources, as text, in a fixed order. Each pass reads them anew.

    A source is a file, a folder, `stdlib`, or a data set's name (`owner/name`, or `hf:` and anything that
    `datasets.load_dataset` takes). After a pass, `skipped` counts what it left out, by reason.
    """

    def __init__(
        self,
        sources: Sequence[str | Path],
        *,
        text_key: str | None = None,
        dataset_config: str | None = None,
        dataset_split: str = "train",
    ) -> None:
        self.sources = [str(source) for source in sources]
        self.skipped: Counter[str] = Counter()
        self._text_key, self._dataset_config, self._dataset_split = text_key, dataset_config, dataset_split
        self._unlisted: Counter[str] = Counter()
        self._parts = [part for source in self.sources for part in self._list(source)]

    def __iter__(self) -> Iterator[str]:
        self.skipped = self._unlisted.copy()
        for part in self._parts:
            for text in self._stream(part) if isinstance(part, str) else self._read(part):
                if text.strip():
                    yield text
                else:
                    self.skipped["empty documents"] += 1

    def fingerprint(self) -> str:
        """Changes when a file is added, removed or edited. A data set counts by its name alone."""
        digest = hashlib.sha256()
        for part in self._parts:
            state = (
                part if isinstance(part, str) else (part.name, part.stat().st_size, part.stat().st_mtime_ns)
            )
            digest.update(ascii(state).encode())
        return digest.hexdigest()

    def _list(self, source: str) -> Sequence[Path | str]:
        """The files of a source, or the name of its data set."""
        path = Path(source).expanduser()
        if source == STDLIB:
            return _stdlib_files()
        if source.startswith(DATASET_PREFIX):
            return [source]
        if source and path.is_dir():
            return list(self._walk(path))
        if path.is_file():
            return [path]
        if looks_like_hub_name(source):
            return [source]
        raise ForgeError(
            f"{source!r} is not a file or a folder. Check the path; for a data set on the Hub write "
            f"{DATASET_PREFIX}NAME, and for the embedded corpus {STDLIB}."
        )

    def _walk(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        above = (*above, folder.resolve())
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                self._unlisted["hidden files and folders"] += 1
            elif path.is_file():
                yield path
            elif not path.is_dir() or path.resolve() in above:
                self._unlisted["links that lead nowhere or in a circle, and special files"] += 1
            elif _holds_shards(path):
                self._unlisted["folders of shards"] += 1
            else:
                yield from self._walk(path, above)

    def _read(self, path: Path) -> Iterator[str]:
        if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
            yield from (self._text_of(record, place) for place, record in read_json_lines(path))
            return
        try:
            with open_text(path) as file:
                text = file.read()
        except NotTextError:
            if any(Path(source).expanduser() == path for source in self.sources):
                raise
            self.skipped["files that are not UTF-8 or UTF-16 text"] += 1
        else:
            yield text

    def _stream(self, source: str) -> Iterator[str]:
        name = source.removeprefix(DATASET_PREFIX)
        try:
            import datasets

            rows = datasets.load_dataset(
                name, self._dataset_config, split=self._dataset_split, streaming=True
            )
            for number, row in enumerate(rows, 1):
                yield self._text_of(row, f"{name}, row {number}")
        except ForgeError:
            raise
        except Exception as error:  # datasets passes on whatever its readers and the network raise
            also = "" if source != name else "no such file or folder exists, and "
            raise ForgeError(
                f"Cannot read {name}: {also}streaming it as a data set failed ({first_line(error)}). Check the "
                f"name, dataset_config, dataset_split and the network, or use the source {STDLIB}, which needs none."
            ) from None

    def _text_of(self, record: Any, place: str) -> str:
        if isinstance(record, Mapping):
            record = record[self._key_of(record, place)]
        if record is None:
            return ""
        if not isinstance(record, str):
            raise ForgeError(f"{place} has {type(record).__name__} where text should be. Check text_key.")
        try:
            record.encode()
        except UnicodeEncodeError as error:
            raise ForgeError(
                f"{place} holds half of a character ({record[error.start]!a}). Mend or remove that record."
            ) from None
        return record

    def _key_of(self, record: Mapping[str, Any], place: str) -> str:
        wanted = (self._text_key,) if self._text_key else TEXT_KEYS
        for name in wanted:
            if name in record:
                return name
            if key := next((key for key in record if key.strip().lower() == name.lower()), None):
                return key
        raise ForgeError(
            f"{place} has no field {' or '.join(wanted)}; it has {', '.join(record) or 'none'}. "
            "Name the one that holds the text with text_key."
        )


def _holds_shards(folder: Path) -> bool:
    """An earlier conversion's output inside the source folder is not part of the corpus."""
    return (folder / UNFINISHED).exists() or (
        (folder / MANIFEST).exists() and (folder / "train_00000.idx").exists()
    )


def _stdlib_files() -> list[Path]:
    files: list[Path] = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(set(folders) - _NOT_STDLIB)
        files += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return files
