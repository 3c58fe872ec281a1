"""Mixing several data sets by weight."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

from forge_lab.data.examples import Example, Examples, TrainingData


class MixedExamples:
    """The examples of several sources, interleaved so that any range of indices has each source's share.

    Nothing is drawn at random: a source is read in its own order and starts its next epoch when it runs out.
    An example therefore depends on its index alone, and a resumed run sees what it would have seen.

    Args:
        sources: The data sets.
        weights: One for each source. They are exact fractions, so that rounding cannot change the order.
    """

    def __init__(self, sources: Sequence[Examples], weights: Sequence[Fraction]) -> None:
        self._sources = list(sources)
        # Each source's share of the examples that are not taken from the sources before it.
        self._shares = [weight / sum(weights[number:]) for number, weight in enumerate(weights)]

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    def __getitem__(self, index: int) -> Example:
        for source, share in zip(self._sources[:-1], self._shares, strict=False):
            # How many examples this source has given before this index, and including it.
            before, after = (math.floor(count * share + Fraction(1, 2)) for count in (index, index + 1))
            if after > before:
                return source[before]
            index -= before
        return self._sources[-1][index]


def mixed_data(parts: Mapping[Path, TrainingData], weights: Mapping[Path, float]) -> TrainingData:
    """Mix the training examples by weight, and the validation examples by the same weights.

    Args:
        parts: The data of each folder. All have the same tokenizer.
        weights: Each folder's share of the examples. They need not add up to 1.
    """
    # Ordered by content, so that the folders may be moved, renamed or listed in another order.
    folders = sorted(parts, key=lambda folder: (parts[folder].fingerprint, weights[folder]))
    exact = [Fraction(str(weights[folder])) for folder in folders]
    shares, ordered = [weight / sum(exact) for weight in exact], [parts[folder] for folder in folders]
    content = " ".join(f"{part.fingerprint}={share}" for part, share in zip(ordered, shares, strict=True))
    return TrainingData(
        train=MixedExamples([part.train for part in ordered], shares),
        val=MixedExamples([part.val for part in ordered], shares),
        vocab_size=max(part.vocab_size for part in ordered),
        tokenizer=ordered[0].tokenizer,
        fingerprint=hashlib.sha256(content.encode()).hexdigest(),
        val_sources={name: part.val for name, part in zip(_names(list(parts)), parts.values(), strict=True)},
    )


def _names(folders: list[Path]) -> list[str]:
    """Return a label for each folder: its name or, if two share a name, its path from their common parent."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    return [folder.relative_to(os.path.commonpath(folders)).as_posix() for folder in folders]
