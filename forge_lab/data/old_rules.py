"""The rules by which earlier releases made training data, so that their runs resume on the data that they began with.

A run records its data's fingerprint, and not its rules. `as_recorded` tries each set of rules, newest first, until
the fingerprint matches. A new run always gets `Rules()`, and no other module of `data` knows of any others.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab.data.conversations.chat_template import TRAIN_OPENINGS
from forge_lab.data.examples import Example, TrainingData
from forge_lab.data.instructions import labelled_data, tuning_data
from forge_lab.data.shards import Shards
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.records import Conversation
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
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
    def __init__(self, sources: Any) -> None:
        super().__init__(sources, legacy=True)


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
