"""Opening a set of token shards: ours, which have a manifest, or those of other tools."""

import bisect
import hashlib
import itertools
import json
import logging
import resource
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from forge_lab.data.examples import Row
from forge_lab.data.formats.recognise import (
    IN_MEMORY,
    find_token_files,
    open_token_file,
    partition_entries,
)
from forge_lab.data.formats.token_file import TokenFile, check_row
from forge_lab.data.splits import splits_of
from forge_lab.data.tokenizer import DEFINITION, Tokenizer, tokenizer_in
from forge_lab.errors import ForgeError
from forge_lab.paths import user_path
from forge_lab.storage import read_versioned

logger = logging.getLogger(__name__)
FORMAT = "forge_lab.shards"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"  # exists while a conversion is unfinished
SPLITS = ("train", "val")
TEST_SHARDS = "shards of the test split left out"
TAIL_SHARE = 0.05  # the share of tokens held out if the shards have no validation documents
LARGEST_VOCABULARY = 2**31  # ids are stored as i32 at most


class Shards:
    """A set of token shards. Opening checks their structure, and `verify` reads every byte.

    Where a method takes `split`, that is "train", "val", or None for both, training first.

    Args:
        path: A folder of shards, or one shard.
        tokenizer: For shards that came without one. If they have their own, it must be the same.
    """

    def __init__(self, path: str | Path, tokenizer: Tokenizer | None = None) -> None:
        self.path = user_path(path)
        self.tokenizer = tokenizer
        self.manifest: dict[str, Any] | None = None
        self.paths: dict[str, list[Path]] = {split: [] for split in SPLITS}
        self.formats: set[str] = set()
        self.labelled = False
        self.notes: dict[str, int] = {}  # what the conversion or the reader left out or cut
        self._mapped: dict[Path, TokenFile] = {}
        self._lengths: dict[Path, np.ndarray] = {}
        self._checksums: dict[Path, str] = {}
        if has_our_file(self.path, MANIFEST):
            self._open_ours()
        else:
            self._open_foreign()

    def __repr__(self) -> str:
        return f"Shards({str(self.path)!r})"

    @property
    def sources(self) -> list[str]:
        """What they were converted from. Empty for other tools' shards."""
        return list(self.manifest["origin"].get("sources", [])) if self.manifest else []

    def files(self, split: str | None = None) -> Iterator[TokenFile]:
        """Yield the shards of a split. One that cannot be memory-mapped is loaded again each time."""
        for path in self._paths_of(split):
            yield self._mapped[path] if path in self._mapped else open_token_file(path)

    def rows(self, split: str | None = None) -> Iterator[Row]:
        """Yield each document's ids and labels, without padding."""
        for file in self.files(split):
            yield from file

    def lengths(self, split: str | None = None) -> np.ndarray:
        """Return the number of tokens in each document, its end token included, as [documents]."""
        return np.concatenate([np.empty(0, int), *(self._lengths[path] for path in self._paths_of(split))])

    def count_documents(self, split: str | None = None) -> int:
        """Return the number of documents in a split."""
        return sum(len(self._lengths[path]) for path in self._paths_of(split))

    def count_tokens(self, split: str | None = None) -> int:
        """Return the number of tokens in a split, end tokens included."""
        return sum(int(self._lengths[path].sum()) for path in self._paths_of(split))

    @cached_property
    def vocab_size(self) -> int:
        """The tokenizer's or the manifest's vocabulary size. With neither, all ids are read to find the largest."""
        if self.tokenizer:
            return self.tokenizer.vocab_size
        if self.manifest:
            return int(self.manifest["vocab_size"])
        return 1 + max(file.check(LARGEST_VOCABULARY) for file in self.files())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, independent of the path. Other tools' shards are hashed by samples of their ids."""
        if self.manifest:
            content = [[entry["split"], list(entry["files"].values())] for entry in self.manifest["shards"]]
        else:
            content = [[split, _sampled_sha256(file)] for split in SPLITS for file in self.files(split)]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def verify(self, *, up_to: int | None = None) -> None:
        """Raise `ForgeError` unless every id is in the vocabulary and every file has the manifest's checksum.

        Args:
            up_to: Skip the check if the shards have more tokens than this. None always checks.
        """
        self._warn_without_begin_token()
        if up_to is not None and self.count_tokens() > up_to:
            return
        size = self.vocab_size
        if self.tokenizer or self.manifest:  # otherwise vocab_size has just checked every id
            for file in self.files():
                file.check(size)
        for path, expected in self._checksums.items():
            if file_sha256(path) != expected:
                raise ForgeError(
                    f"{path} does not have the checksum in {MANIFEST}: it changed after it was written. "
                    "Copy it again, or convert the source again."
                )

    def check_embedding(self, size: int, model: object) -> None:
        """Raise unless `model`, whose embedding has `size` rows, has a row for every id in these shards."""
        if self.tokenizer:
            self.tokenizer.check_embedding(
                ([file.check(self.vocab_size)] for file in self.files()), size, model
            )
        elif self.vocab_size > size:
            raise ForgeError(
                f"{self.path} has {self.vocab_size:,} token ids, and {model} only {size:,}. "
                f"Convert the text again with `--tokenizer {model}`."
            )

    def _warn_without_begin_token(self) -> None:
        """Warn if documents lack the begin token that prompts get, as those of other tools may."""
        if self.labelled or not self.tokenizer or self.tokenizer.begin_ids in ([], [self.tokenizer.eos_id]):
            return
        file = next((file for file in self.files() if file.tokens), None)
        if file and self.tokenizer.begin_ids[0] not in file.read(0, 1 << 20).input_ids:
            logger.warning(
                "The documents in %s do not start with %s, which their tokenizer puts before every prompt. A new "
                "model would never learn that token. Convert the text again, into a new folder.",
                *(self.path, self.tokenizer.decode(self.tokenizer.begin_ids)),
            )

    def _paths_of(self, split: str | None) -> list[Path]:
        return self.paths[split] if split else [path for name in SPLITS for path in self.paths[name]]

    def _add(self, path: Path, split: str) -> TokenFile:
        """Open one shard and record it under `split`."""
        if len(self._mapped) == 100:  # each mapping holds a descriptor, and the usual limit is 1,024
            with suppress(ValueError, OSError):
                _, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
                resource.setrlimit(resource.RLIMIT_NOFILE, (highest, highest))
        file = open_token_file(path)
        self.paths[split].append(path)
        self.formats.add(file.format)
        self.labelled |= file.labels is not None
        self._lengths[path] = np.diff(file.boundaries)
        if file.format not in IN_MEMORY:
            self._mapped[path] = file
        return file

    def _open_foreign(self) -> None:
        """Open shards without our manifest. File and folder names decide their splits."""
        if has_our_file(self.path, UNFINISHED):
            raise ForgeError(
                f"The conversion into {self.path} has not finished. Run it again to continue it."
            )
        if not (paths := find_token_files(self.path)):
            found = "holds no token shards" if self.path.exists() else "does not exist"
            raise ForgeError(
                f"{self.path} {found}. Make shards with `forge-lab convert SRC --out DIR` or notebook 02."
            )
        for path, split in self._splits_of(paths).items():
            if split == "test":
                self.notes[TEST_SHARDS] = self.notes.get(TEST_SHARDS, 0) + 1
            else:
                self._add(path, split)
        if self.path.is_dir() and (others := partition_entries(self.path)[1]):
            self.notes["files and folders beside the shards left out"] = len(others)
        self.tokenizer = self.tokenizer or tokenizer_in(paths[0].parent)

    def _splits_of(self, paths: list[Path]) -> dict[Path, str]:
        return splits_of({path: self.path if self.path.is_dir() else path for path in paths}, set(paths))

    def _open_ours(self) -> None:
        """Open the shards that the manifest lists, and check their document and token counts against it."""
        keys = ("vocab_size", "tokenizer", "shards", "origin")
        self.manifest = read_versioned(self.path / MANIFEST, FORMAT, FORMAT_VERSION, keys)
        try:
            self._load_tokenizer(self.manifest["tokenizer"])
            for entry in self.manifest["shards"]:
                checksums = {
                    self.path / Path(name).name: value for name, value in dict(entry["files"]).items()
                }
                if missing := [path for path in checksums if not path.is_file()]:
                    raise ForgeError(f"{missing[0]} is missing. Copy it back, or convert the source again.")
                file = self._add(next(iter(checksums)), entry["split"])
                if (len(file), file.tokens) != (entry["documents"], entry["tokens"]):
                    raise ForgeError(
                        f"{file.path} holds {len(file):,} documents and {file.tokens:,} tokens, but {MANIFEST} "
                        f"lists {entry['documents']:,} and {entry['tokens']:,}. Copy it again, or convert again."
                    )
                self._checksums |= checksums
            # Use the manifest's `labelled`: the matrix formats store labels even where they only repeat the ids.
            self.labelled = bool(self.manifest["labelled"])
            self.notes = dict(self.manifest["origin"]["notes"])
        except (KeyError, TypeError, ValueError, StopIteration) as error:
            raise ForgeError(
                f"{self.path / MANIFEST} is damaged ({error!r}). Restore it, or convert the source again."
            ) from None

    def _load_tokenizer(self, expected: dict[str, Any] | None) -> None:
        """Load the shards' tokenizer, and check it against the manifest's entry `expected`."""
        if expected is None:
            return
        if self.tokenizer and self.tokenizer.sha256 != expected["sha256"]:
            raise ForgeError(
                f"The tokenizer given is not the one that {self.path} was made with. Leave it out: "
                "these shards include their tokenizer."
            )
        remedy = "Put the original back, or convert the text again with the tokenizer that you want."
        if not (self.path / DEFINITION).is_file():
            raise ForgeError(f"{self.path / DEFINITION} is missing. {remedy}")
        self.tokenizer = Tokenizer.from_pretrained(self.path)
        if (self.tokenizer.sha256, self.tokenizer.eos_id) != (expected["sha256"], expected["eos_id"]):
            raise ForgeError(
                f"{self.path / DEFINITION} is not the tokenizer that these shards were made with. {remedy}"
            )


class TokenStream:
    """The documents of some shards, concatenated into one sequence of tokens.

    Args:
        files: The shards, in order.
        vocab_size: Reading an id at or above this raises a ForgeError.
        span: The part of the sequence to use. Positions count from its start.
    """

    def __init__(self, files: Iterable[TokenFile], vocab_size: int, span: slice = slice(None)) -> None:
        self._files, self._vocab_size = list(files), vocab_size
        self._starts = [0, *itertools.accumulate(file.tokens for file in self._files)]
        self._span = range(self._starts[-1])[span]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the paths, not the tokens: a spawned worker opens the files itself."""
        paths, span = [file.path for file in self._files], slice(self._span.start, self._span.stop)
        return _reopen, (paths, self._vocab_size, span)

    def __len__(self) -> int:
        return len(self._span)

    def read(self, start: int, stop: int) -> Row:
        """Return the ids and labels from `start` to `stop` as int64, cut short at the stream's end."""
        wanted, pieces = self._span[start:stop], []
        start = wanted.start
        while start < wanted.stop:
            shard = bisect.bisect_right(self._starts, start) - 1
            file, first = self._files[shard], self._starts[shard]
            pieces.append(file.read(start - first, wanted.stop - first))
            check_row(pieces[-1], self._vocab_size, file.path)
            start += len(pieces[-1].input_ids)
        ids = np.concatenate([piece.input_ids.astype(np.int64) for piece in pieces])
        if all(piece.labels is None for piece in pieces):
            return Row(ids)
        return Row(ids, np.concatenate([piece.labels_or_ids().astype(np.int64) for piece in pieces]))


def token_streams(shards: Shards) -> tuple[TokenStream, TokenStream]:
    """Return the training and validation streams. Without validation documents, the last 5% is held out."""
    files, size = list(shards.files("train")), shards.vocab_size
    if shards.count_tokens("val") > 1:
        return TokenStream(files, size), TokenStream(shards.files("val"), size)
    held_out = max(2, int(TAIL_SHARE * shards.count_tokens("train")))
    return TokenStream(files, size, slice(-held_out)), TokenStream(files, size, slice(-held_out, None))


def _reopen(paths: list[Path], vocab_size: int, span: slice) -> TokenStream:
    return TokenStream(map(open_token_file, paths), vocab_size, span)


def holds_shards(path: Path) -> bool:
    """Return whether a path holds token shards, finished or not, rather than text."""
    return has_our_file(path, MANIFEST) or has_our_file(path, UNFINISHED) or bool(find_token_files(path))


def has_our_file(folder: Path, name: str) -> bool:
    """Return whether `folder / name` exists and names our format. Other programs write a manifest.json too."""
    if not (folder / name).is_file():
        return False
    with (folder / name).open("rb") as file:
        return FORMAT.encode() in file.read(4096)


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _sampled_sha256(file: TokenFile, samples: int = 16, length: int = 65_536) -> str:
    """Hash a shard's document boundaries and evenly spaced samples of its ids and labels."""
    digest = hashlib.sha256(file.boundaries.astype("<i8").tobytes())
    for start in range(0, file.tokens, max(length, file.tokens // samples)):
        row = file.read(start, start + length)
        digest.update(row.input_ids.astype("<i8").tobytes() + row.labels_or_ids().astype("<i8").tobytes())
    return digest.hexdigest()
