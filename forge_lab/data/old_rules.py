"""The rules by which earlier releases made training data, so that their runs resume on the data that they began with.

A run records its data's fingerprint, and not its rules. `as_recorded` tries each set of rules, newest first, until
the fingerprint matches. A new run always gets `Rules()`, and no other module of `data` knows of any others.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab.data.conversations.chat_template import TRAIN_OPENINGS
from forge_lab.data.examples import Example, TrainingData
from forge_lab.data.instructions import labelled_data, tuning_data
from forge_lab.data.shards import Shards
from forge_lab.data.text.corpus import STDLIB, STDLIB_FUNCTIONS, Corpus, Part
from forge_lab.data.text.files import SourceFile
from forge_lab.data.text.folders import choose_data, walk
from forge_lab.data.text.records import Conversation, Document, is_preference
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.paths import user_path
from forge_lab.settings import TuneSettings

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])", re.IGNORECASE)


class Rules(NamedTuple):
    """What a recipe makes its data with. Each callable takes the arguments of its default."""

    shards: type[Shards] = Shards
    corpus: type[Corpus] = Corpus
    tuning_data: Callable[..., TrainingData] = tuning_data
    labelled_data: Callable[..., TrainingData] = labelled_data
    leftover_pairs: bool = True  # whether the kit's own training pairs include `pairs.leftovers()`


def as_recorded(fingerprint: str | None, load: Callable[[Rules], TrainingData]) -> TrainingData:
    """Return `load(Rules())`, unless only older rules give `fingerprint`. That is a stored run's, or None."""
    for rules in ALL_RULES if fingerprint else ():
        with suppress(ForgeError):
            if (data := load(rules)).fingerprint == fingerprint:
                return data
    return load(Rules())


class _OldShards(Shards):
    """Other tools' shards were for validation if they were named for validation or for test."""

    def _splits_of(self, paths: list[Path]) -> dict[Path, str]:
        named = {path for path in paths if _HELD_OUT.search(path.name)}
        in_folder = {path for path in paths if _HELD_OUT.fullmatch(path.parent.name)}
        val = next((held for held in (named | in_folder, named) if len(held) < len(paths)), set())
        return {path: "val" if path in val else "train" for path in paths}


class _OldCorpus(Corpus):
    """Every record of the one source was for training, whatever its split, its marks or its secrets."""

    def _list_sources(self) -> list[SourceFile | str]:
        [source] = self.sources
        if source in (STDLIB, STDLIB_FUNCTIONS) or not (folder := user_path(source)).is_dir():
            return super()._list_sources()
        notes = self._standing_notes
        return [*choose_data(folder, list(walk(folder, notes)), self._settings, notes)]

    def _parts_of(self, split: str) -> list[Part]:
        return [part for part in self._parts if part.split == split == "train"]

    def _records_of(self, part: Part, split: str) -> Iterator[tuple[Any, str]]:
        for record, place in self._records(part, counted=True):
            if is_preference(record):  # its other fields were read, as if it had no pair
                del record["rejected"]
            yield record, place

    def _screened(self, document: Document, record: Any, part: Part) -> Document:
        return document


def _unique(example: Example) -> object:
    """Return a key that no other example has: the duplicates of validation examples were trained on."""
    return object()


def _old_tuning_data(
    conversations: Sequence[Conversation],
    tokenizer: Tokenizer,
    settings: TuneSettings,
    validation: Sequence[Conversation] = (),
    *,
    openings: bool = True,
) -> TrainingData:
    """If there were too few examples to hold any out, the training examples stood in for them.

    Without `openings`, what a template writes at the start of an answer was part of the prompt.
    """
    if TRAIN_OPENINGS in tokenizer.config:
        tokenizer.config[TRAIN_OPENINGS] = openings
    data = tuning_data(conversations, tokenizer, settings, validation, _unique)
    return data if len(data.val) else tuning_data(conversations, tokenizer, settings, conversations, _unique)


def _old_labelled_data(shards: Shards, **options: Any) -> TrainingData:
    """The shards' own validation split was not used."""
    shards.paths["val"] = []
    return labelled_data(shards, **options, key=_unique)


_SECOND = Rules(_OldShards, _OldCorpus, _old_tuning_data, _old_labelled_data)  # release d884678
_FIRST = _SECOND._replace(
    tuning_data=partial(_old_tuning_data, openings=False), leftover_pairs=False
)  # 27acae4
ALL_RULES = (Rules(), _SECOND, _FIRST)
