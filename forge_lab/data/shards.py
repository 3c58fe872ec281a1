"""A shard set: Megatron pairs for training and validation, their tokenizer, and a manifest."""

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from forge_lab.data.megatron import MegatronPair
from forge_lab.data.tokenizer import DEFINITION, Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.storage import read_versioned

FORMAT = "forge_lab.shards"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"  # stands in the folder from a conversion's start to its end
SPLITS = ("train", "val")


class Shards:
    """An opened shard set. Opening checks its structure and tokenizer; `verify` reads every byte."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / MANIFEST).is_file():
            raise ForgeError(self._why_no_manifest())
        keys = ("tokenizer", "shards", "origin")
        self.manifest = read_versioned(self.path / MANIFEST, FORMAT, FORMAT_VERSION, keys)
        self.pairs: dict[str, list[MegatronPair]] = {split: [] for split in SPLITS}
        self._checksums: dict[Path, str] = {}
        try:
            self.vocab_size = int(self.manifest["tokenizer"]["vocab_size"])
            self.tokenizer = self._load_tokenizer(self.manifest["tokenizer"])
            for entry in self.manifest["shards"]:
                self._open(entry)
        except (KeyError, TypeError, ValueError) as error:
            raise ForgeError(
                f"{self.path / MANIFEST} is damaged ({error!r}). Restore it, or convert the source again."
            ) from None

    def __repr__(self) -> str:
        return f"Shards({str(self.path)!r})"

    def count_documents(self, split: str | None = None) -> int:
        return sum(len(pair) for pair in self._pairs_of(split))

    def count_tokens(self, split: str | None = None) -> int:
        return sum(len(pair.tokens) for pair in self._pairs_of(split))

    def lengths(self, split: str | None = None) -> np.ndarray:
        """Tokens in each document, its end token included."""
        return np.concatenate([np.empty(0, int), *(np.diff(p.boundaries) for p in self._pairs_of(split))])

    def documents(self, split: str | None = None) -> Iterator[np.ndarray]:
        """The ids of each document of a split, or of both with the training documents first."""
        for pair in self._pairs_of(split):
            yield from (pair[i] for i in range(len(pair)))

    @cached_property
    def fingerprint(self) -> str:
        """The same for the same tokens in the same splits, wherever the folder lies."""
        content = [[entry["split"], entry["sha256"]] for entry in self.manifest["shards"]]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def verify(self) -> None:
        """Raise unless every id is in the vocabulary and every file has its checksum."""
        for pair in self._pairs_of(None):
            check_ids(pair.tokens, self.vocab_size, pair.path)
        for path, expected in self._checksums.items():
            if file_sha256(path) != expected:
                raise ForgeError(
                    f"{path} does not have the checksum in {MANIFEST}: it changed after it was written. "
                    "Copy it again, or convert the source again."
                )

    def _pairs_of(self, split: str | None) -> list[MegatronPair]:
        return self.pairs[split] if split else [pair for name in SPLITS for pair in self.pairs[name]]

    def _open(self, entry: dict[str, Any]) -> None:
        pair = MegatronPair(self.path / f"{Path(entry['name']).name}.idx")
        if (len(pair), len(pair.tokens)) != (entry["documents"], entry["tokens"]):
            raise ForgeError(
                f"{pair.path} holds {len(pair):,} documents and {len(pair.tokens):,} tokens, but {MANIFEST} "
                f"lists {entry['documents']:,} and {entry['tokens']:,}. Copy it again, or convert again."
            )
        self.pairs[entry["split"]].append(pair)
        self._checksums |= {pair.path: entry["sha256"]["bin"], pair.index: entry["sha256"]["idx"]}

    def _load_tokenizer(self, expected: dict[str, Any]) -> Tokenizer:
        remedy = "Put the original back, or convert the text again with the tokenizer that you want."
        if not (self.path / DEFINITION).is_file():
            raise ForgeError(f"{self.path / DEFINITION} is missing. {remedy}")
        tokenizer = Tokenizer.from_pretrained(self.path)
        if (tokenizer.sha256, tokenizer.eos_id) != (expected["sha256"], expected["eos_id"]):
            raise ForgeError(
                f"{self.path / DEFINITION} is not the tokenizer that these shards were made with. {remedy}"
            )
        return tokenizer

    def _why_no_manifest(self) -> str:
        if (self.path / UNFINISHED).exists():
            return f"The conversion into {self.path} has not finished. Run `forge-lab convert` again."
        found = "is not a folder of shards" if self.path.exists() else "does not exist"
        return f"{self.path} {found}. Make shards with `forge-lab convert SRC --out DIR` or notebook 02."


def check_ids(ids: np.ndarray, vocab_size: int, path: Path) -> None:
    """Refuse an id that the embedding has no row for. On a GPU it would end the process."""
    if len(ids) and not (ids.min() >= 0 and ids.max() < vocab_size):
        worst = ids.max() if ids.max() >= vocab_size else ids.min()
        raise ForgeError(
            f"{path} holds the id {worst}, outside the vocabulary of {vocab_size:,}. "
            "It is damaged or was made with another tokenizer: convert the source again."
        )


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
