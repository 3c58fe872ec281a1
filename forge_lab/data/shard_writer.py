"""Writing a shard set. The manifest comes last, so a half-written set never looks whole."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from forge_lab.data import megatron
from forge_lab.data.shards import FORMAT, FORMAT_VERSION, MANIFEST, SPLITS, UNFINISHED, file_sha256
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.storage import LOCK, claimed, write_json

_OUR_FILES = re.compile(r"((train|val)_\d+\.(bin|idx)|tokenizer(_config)?\.json|manifest\.json)(\.partial)?")


@contextmanager
def new_shard_folder(folder: Path) -> Iterator[None]:
    """Claim a folder that is new, empty, or left by a killed conversion. A failure leaves it as it was."""
    existed = folder.exists()
    names = {path.name for path in folder.glob("*")} - {LOCK, "lost+found"}
    if names and UNFINISHED not in names:
        raise ForgeError(f"{folder} already holds {min(names)}. Choose a new or an empty folder.")
    with claimed(folder):
        if (folder / MANIFEST).exists():
            raise ForgeError(f"{folder} already holds shards. Choose a new or an empty folder.")
        write_json(folder / UNFINISHED, {"format": FORMAT, "format_version": FORMAT_VERSION})
        _remove_our_files(folder)
        try:
            yield
        except BaseException:
            _remove_our_files(folder)
            raise
        finally:
            (folder / UNFINISHED).unlink()
            (folder / LOCK).unlink()
            if not existed and not any(folder.iterdir()):
                folder.rmdir()


def _remove_our_files(folder: Path) -> None:
    for path in folder.iterdir():
        if _OUR_FILES.fullmatch(path.name):
            path.unlink()


class ShardWriter:
    """Takes documents one at a time, and holds one shard of them in memory at most.

    A hash of its ids decides a document's split, so that copies of it never stand on both sides.
    """

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, *, val_fraction: float, shard_tokens: int, seed: int
    ) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._val_fraction, self._shard_tokens, self._key = val_fraction, shard_tokens, str(seed).encode()
        self._dtype = megatron.token_type(tokenizer.vocab_size)
        self._pending: dict[str, list[np.ndarray]] = {split: [] for split in SPLITS}
        self._pending_tokens = 0
        self._entries: list[dict[str, Any]] = []

    def add(self, ids: list[int]) -> None:
        """Add a document, and the end token after it."""
        if self._pending_tokens >= self._shard_tokens:
            self._flush()
        document = np.array([*ids, self._tokenizer.eos_id], self._dtype)
        self._pending["val" if self._draw(document) < self._val_fraction else "train"].append(document)
        self._pending_tokens += len(document)

    def finish(self, origin: Mapping[str, Any]) -> None:
        """Write what is left, the tokenizer, and the manifest with `origin` in it."""
        self._fill_empty_split()
        self._flush()
        tokenizer = self._tokenizer
        tokenizer.save_pretrained(self._folder)
        manifest = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "tokenizer": {
                "sha256": tokenizer.sha256,
                "vocab_size": tokenizer.vocab_size,
                "eos_id": tokenizer.eos_id,
            },
            "documents": sum(entry["documents"] for entry in self._entries),
            "tokens": sum(entry["tokens"] for entry in self._entries),
            "shards": self._entries,
            "origin": origin,
        }
        write_json(self._folder / MANIFEST, manifest)

    def _draw(self, document: np.ndarray) -> float:
        return int.from_bytes(hashlib.sha256(self._key + document.tobytes()).digest()[:8], "big") / 2**64

    def _fill_empty_split(self) -> None:
        """Among few documents, chance can leave a split empty. Move the nearest one over, with its copies."""
        written = {entry["split"] for entry in self._entries}
        for empty, other, nearest in (("train", "val", max), ("val", "train", min)):
            if empty in written or self._pending[empty] or not self._val_fraction:
                continue
            drawn = [(self._draw(document), document) for document in self._pending[other]]
            chosen = nearest((draw for draw, _ in drawn), default=None)
            rest = [document for draw, document in drawn if draw != chosen]
            if rest or other in written or empty == "train":
                self._pending = {other: rest, empty: [document for draw, document in drawn if draw == chosen]}

    def _flush(self) -> None:
        for split in SPLITS:
            if not (documents := self._pending[split]):
                continue
            name = f"{split}_{sum(entry['split'] == split for entry in self._entries):05d}"
            megatron.write_pair(self._folder / f"{name}.idx", documents, self._dtype)
            self._entries.append(
                {
                    "name": name,
                    "split": split,
                    "documents": len(documents),
                    "tokens": sum(map(len, documents)),
                    "sha256": {kind: file_sha256(self._folder / f"{name}.{kind}") for kind in ("bin", "idx")},
                }
            )
            self._pending[split] = []
        self._pending_tokens = 0
