"""The output folder of a conversion. Its manifest is written last, so unfinished shards never look complete."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forge_lab.data.shards import FORMAT, FORMAT_VERSION, MANIFEST, UNFINISHED, has_our_file
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError, differences
from forge_lab.settings import ConvertSettings
from forge_lab.storage import LOCK, PARTIAL, lock_folder, read_versioned, write_json

# Increase this whenever the same sources would give different rows, so that a resumed conversion cannot mix the two.
_ROWS_VERSION = 3
_OUR_FILES = re.compile(
    r"(.+_\d+(\.labels)?\.(bin|idx|ndlist|pt\.(ids|lbl)\.npy)|tokenizer(_config)?\.json|manifest\.json)(\.partial)?"
)


class OtherConversionError(ForgeError):
    """The folder holds shards of other sources or settings."""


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

    def finish(
        self, vocab_size: int, labelled: bool, tokenizer: Tokenizer | None, report: dict[str, Any]
    ) -> None:
        """Write the manifest, which marks the conversion as complete. `report` is added to its `origin`."""
        manifest = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "vocab_size": vocab_size,
            "labelled": labelled,
            "tokenizer": tokenizer and {"sha256": tokenizer.sha256, "eos_id": tokenizer.eos_id},
            "documents": sum(entry["documents"] for entry in self.entries),
            "tokens": sum(entry["tokens"] for entry in self.entries),
            "shards": self.entries,
            "origin": self.origin | report,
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
        needed |= {"tokenizer.json", "tokenizer_config.json"} if needed else set()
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
