"""Writing shards into a folder. Its manifest is written last, so unfinished shards never look complete."""

from __future__ import annotations

import hashlib
import re
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from forge_lab.data.examples import Row
from forge_lab.data.formats import matrices, streams
from forge_lab.data.formats.token_file import boundaries_of
from forge_lab.data.shards import FORMAT, FORMAT_VERSION, MANIFEST, UNFINISHED, file_sha256, has_our_file
from forge_lab.data.tokenizer import CONFIG, DEFINITION, Tokenizer
from forge_lab.errors import ForgeError, differences
from forge_lab.settings import ConvertSettings
from forge_lab.storage import LOCK, PARTIAL, lock_folder, read_versioned, write_json

# Increase this whenever the same sources would give different rows, so that a resumed conversion cannot mix the two.
_ROWS_VERSION = 3
_OUR_FILES = re.compile(
    r"(.+_\d+(\.labels)?\.(bin|idx|ndlist|pt\.(ids|lbl)\.npy)|tokenizer(_config)?\.json|manifest\.json)(\.partial)?"
)
_SPOOLED = np.dtype("<i4")


class OtherConversionError(ForgeError):
    """The folder holds shards of other sources or settings."""


@dataclass
class Content:
    """The rows of a conversion, and what its manifest records about them.

    Attributes:
        rows: Those that remain to be written, each with the split that its source gives it.
        val_fraction: If it is above 0, a hash of each row decides its split instead.
        notes: What was left out or cut. It is complete once `rows` has been read.
    """

    rows: Iterable[tuple[Row, str]]
    tokenizer: Tokenizer | None
    vocab_size: int
    labelled: bool
    val_fraction: float
    notes: Counter[str]


class ShardFolder:
    """A conversion in progress. `entries` lists the complete shards, including those of an earlier attempt."""

    def __init__(self, path: Path, origin: dict[str, Any]) -> None:
        self.path, self.origin = path, origin
        self.entries: list[dict[str, Any]] = []

    @classmethod
    @contextmanager
    def claim(cls, path: Path, origin: dict[str, Any]) -> Iterator[ShardFolder]:
        """Lock a folder that is new, empty, or left unfinished by the conversion that `origin` describes.

        After a failure the complete shards stay for the next attempt. If there are none, the folder is restored.
        """
        existed = path.exists()
        names = {entry.name for entry in path.glob("*")} - {LOCK, UNFINISHED + PARTIAL, "lost+found"}
        if names and not has_our_file(path, UNFINISHED):
            raise ForgeError(f"{path} already holds {min(names)}. Choose a new or an empty folder.")
        folder = cls(path, origin)
        with lock_folder(path):
            folder._resume()
            try:
                yield folder
            except BaseException:
                if not folder.entries:
                    folder._remove_leftovers()
                    folder._release()
                    if not existed and not any(path.iterdir()):
                        path.rmdir()
                raise
            folder._release()

    def commit(self, entries: list[dict[str, Any]]) -> None:
        """Record shards as complete."""
        progress = {"origin": self.origin, "shards": self.entries + entries, "rows_version": _ROWS_VERSION}
        write_json(self.path / UNFINISHED, {"format": FORMAT, "format_version": FORMAT_VERSION, **progress})
        self.entries += entries

    @property
    def documents(self) -> int:
        return sum(entry["documents"] for entry in self.entries)

    def write(self, content: Content, settings: ConvertSettings) -> None:
        """Write the tokenizer, and the rows as shards."""
        if content.tokenizer:
            content.tokenizer.save_pretrained(self.path)
        total, done = settings.max_documents, self.documents
        with tempfile.TemporaryFile(dir=self.path) as spool:
            writer = _ShardWriter(self, spool, content, settings)
            for row, split in tqdm(
                content.rows, "Converting", total, initial=done, unit=" documents", disable=None
            ):
                writer.add(row, split)
            writer.close()

    def finish(self, content: Content, report: dict[str, Any]) -> None:
        """Write the manifest, which marks the conversion as complete. `report` is added to its `origin`."""
        tokenizer = content.tokenizer
        manifest = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "vocab_size": content.vocab_size,
            "labelled": content.labelled,
            "tokenizer": tokenizer and {"sha256": tokenizer.sha256, "eos_id": tokenizer.eos_id},
            "documents": self.documents,
            "tokens": sum(entry["tokens"] for entry in self.entries),
            "shards": self.entries,
            "origin": self.origin | report | {"notes": {**report["notes"], **content.notes}},
        }
        write_json(self.path / MANIFEST, manifest)

    def _resume(self) -> None:
        """Keep the complete shards of an earlier attempt at the same conversion, and delete its other files."""
        if (self.path / MANIFEST).exists():
            raise ForgeError(f"{self.path} already holds shards. Choose a new or an empty folder.")
        if (self.path / UNFINISHED).exists():
            before = read_versioned(self.path / UNFINISHED, FORMAT, FORMAT_VERSION, ("origin", "shards"))
            if before["shards"] and before["origin"]["sources"] != self.origin["sources"]:
                check_same_conversion(self.path, before["origin"], self.origin)
            # It starts over after a change to a source's files or a setting.
            if before.get("rows_version") == _ROWS_VERSION and not _changes(before["origin"], self.origin):
                self.entries = before["shards"]
        self.commit([])
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        """Delete the files of ours that no complete shard needs."""
        needed = {name for entry in self.entries for name in entry["files"]}
        needed |= {DEFINITION, CONFIG} if needed else set()
        for path in self.path.iterdir():
            if _OUR_FILES.fullmatch(path.name) and path.name not in needed:
                path.unlink()

    def _release(self) -> None:
        for name in (UNFINISHED, LOCK):
            (self.path / name).unlink(missing_ok=True)


def check_same_conversion(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Raise, listing the differences, unless the origins `before` and `now` have the same files and settings."""
    if changes := _changes(before, now):
        raise OtherConversionError(
            f"{folder} holds the shards of another conversion:{changes}\n"
            "Choose another folder, or delete that one if no run needs it."
        )


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    """List the differences between two conversions' settings and sources, or return "" if there are none."""
    defaults = ConvertSettings().model_dump()  # for settings that are newer than the shards
    changes = differences(defaults | before["settings"], now["settings"])
    if now.get("other_tokenizer"):
        changes += "\n  the tokenizer's files have changed"
    if before["fingerprint"] != now["fingerprint"]:
        other = differences({"sources": before["sources"]}, {"sources": now["sources"]})
        changes += other or "\n  the source's files have changed, or an earlier release read them differently"
    return changes


class _ShardWriter:
    """Splits rows into training and validation, and writes them as shards, with little memory however large one is.

    A hash of its ids decides a row's split, so duplicates are never in both. The current shard's rows wait in the
    scratch file `spool`, because every format's header needs all their lengths.
    """

    def __init__(
        self, folder: ShardFolder, spool: IO[bytes], content: Content, settings: ConvertSettings
    ) -> None:
        self._folder, self._spool, self._settings = folder, spool, settings
        self._dtype = streams.token_type(content.vocab_size)
        self._labelled, self._val_fraction = content.labelled, content.val_fraction
        self._key = str(settings.seed).encode()
        self._trained: set[float] = set()  # the draws of the rows written before any was held out
        self._lengths, self._draws, self._tokens, self._widest = array("q"), array("d"), 0, 0

    def add(self, row: Row, split: str) -> None:
        """Add a row to `split`, or to the one that its hash picks."""
        length = len(row.input_ids)
        if self._lengths and self._is_full(length):
            self._flush(self._held_out())
        content = row.input_ids.astype(_SPOOLED, copy=False).tobytes()
        self._spool.write(content)
        if self._labelled:
            self._spool.write(row.labels_or_ids().astype(_SPOOLED, copy=False).tobytes())
        if self._val_fraction:
            digest = hashlib.sha256(self._key + content).digest()
            self._draws.append(int.from_bytes(digest[:8], "big") / 2**64)
        else:
            self._draws.append(-1 if split == "val" else 1)
        self._lengths.append(length)
        self._tokens, self._widest = self._tokens + length, max(self._widest, length)

    def close(self) -> None:
        """Write the last shard. If a split would be empty, move one row and its duplicates into it."""
        held_out, draws = self._held_out(), np.array(self._draws)
        written = {entry["split"] for entry in self._folder.entries}
        if self._val_fraction and len(draws):
            if "train" not in written and held_out.all():
                held_out = draws < draws.max()
            elif "val" not in written and not held_out.any() and ("train" in written or np.ptp(draws)):
                held_out = draws == min(set(self._draws) - self._trained, default=-1)
        self._flush(held_out)

    def _held_out(self) -> np.ndarray:
        """Return bool [rows]: which spooled rows are for validation."""
        return np.array(self._draws) < self._val_fraction

    def _is_full(self, length: int) -> bool:
        """Return whether the current shard has no room for a row of `length` tokens."""
        if self._settings.to == "shards":
            return self._tokens >= self._settings.shard_tokens
        cells = (len(self._lengths) + 1) * max(self._widest, length)  # padding takes room too
        return cells > min(self._settings.shard_tokens, matrices.MAX_CELLS)

    def _flush(self, held_out: np.ndarray) -> None:
        """Write the spooled rows as a training and a validation shard, and empty the spool."""
        splits = {"train": np.flatnonzero(~held_out), "val": np.flatnonzero(held_out)}
        self._folder.commit([self._write(split, chosen) for split, chosen in splits.items() if len(chosen)])
        if self._val_fraction and all(entry["split"] == "train" for entry in self._folder.entries):
            self._trained.update(self._draws)
        self._spool.seek(0)
        self._spool.truncate()
        self._lengths, self._draws, self._tokens, self._widest = array("q"), array("d"), 0, 0

    def _write(self, split: str, chosen: np.ndarray) -> dict[str, Any]:
        """Write the spooled rows with the indices `chosen` as one shard, and return its manifest entry."""
        number = sum(entry["split"] == split for entry in self._folder.entries)
        stem = self._settings.shard_name if split == "train" else "val"
        folder, lengths = self._folder.path, np.array(self._lengths)[chosen]
        if self._settings.to == "shards":
            names = [f"{stem}_{number:05d}{ending}" for ending in (".idx", ".bin")]
            ids = (row.input_ids for row in self._rows(chosen))
            streams.write_megatron(folder / names[0], lengths, ids, self._dtype)
            if self._labelled:
                names += [f"{stem}_{number:05d}.labels{ending}" for ending in (".idx", ".bin")]
                labels = (row.labels_or_ids() for row in self._rows(chosen))
                streams.write_megatron(folder / names[2], lengths, labels, streams.LABEL_TYPE)
        else:
            shape = (len(lengths), max(int(lengths.max()), 1))
            arrays = {name: matrices.padded(self._rows(chosen), shape[1], name) for name in matrices.NAMES}
            if self._settings.to == "ndlist":
                names = [f"{stem}_{number}.ndlist"]
                matrices.write_ndlist(folder / names[0], shape, arrays)
            else:
                names = [f"{stem}_{number}.pt{ending}" for ending in (matrices.IDS, matrices.LABELS)]
                for name, rows in zip(names, arrays.values(), strict=True):
                    matrices.write_npy(folder / name, shape, rows)
        files = {name: file_sha256(folder / name) for name in names}
        return {"split": split, "documents": len(lengths), "tokens": int(lengths.sum()), "files": files}

    def _rows(self, chosen: np.ndarray) -> Iterator[Row]:
        """Read the rows with the indices `chosen` back from the spool."""
        columns = 2 if self._labelled else 1
        offsets = boundaries_of(np.array(self._lengths)) * (columns * _SPOOLED.itemsize)
        for start, stop in zip(offsets[chosen].tolist(), offsets[chosen + 1].tolist(), strict=True):
            self._spool.seek(start)
            values = np.frombuffer(self._spool.read(stop - start), _SPOOLED)
            yield Row(*np.split(values, 2)) if self._labelled else Row(values)
