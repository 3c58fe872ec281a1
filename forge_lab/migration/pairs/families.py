"""Generate pairs from the files in `templates`. Each template is a family. docs/pairs.md describes the notation."""

import functools
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files

from forge_lab.errors import ForgeError
from forge_lab.migration.pairs.pair import PORT_INSTRUCTION, Pair, repair_prompt

KINDS = (
    *("kernel", "host", "library", "warp", "ptx", "repair"),
    *("pytorch", "docker", "requirements", "shell", "build", "portable"),
)
LEFTOVER = "leftover"
_DRAWS_PER_PAIR = 20  # attempts at a distinct pair before a family counts as exhausted
_EMPTY = "\0"  # marks an empty choice or edit, so that a line with nothing else can be dropped
_DEFINITION = re.compile(r"^let (\w+) = (.*)\n", re.MULTILINE)
_ERROR = re.compile(r"^error (.*)\n", re.MULTILINE)
_WORD = re.compile(r"\$(?:([a-z]+)|\{([a-z]+)\})")
_CHOICE = re.compile(r"‹(?:(\d):)?([^‹›]*)›")
_EDIT = re.compile(r"«([^«»]*)→([^«»]*)»")


@dataclass(frozen=True)
class Family:
    """One template, from which many similar pairs are drawn."""

    name: str
    kind: str
    part: str  # train, val or test
    file_name: str
    words: dict[str, str]
    template: str
    error: str | None

    def draw(self, generator: random.Random) -> Pair:
        filler = _Filler(self.words, generator)
        text = filler.fill(self.template).replace("§", "«cuda→hip»")
        instruction, before, after = PORT_INSTRUCTION, _side(text, 1), _side(text, 2)
        if self.error:
            instruction, before = repair_prompt(before, _side(filler.fill(self.error), 1))
        return Pair(instruction, before, after, self.name, self.kind, self.file_name)


class _Filler:
    """Makes the random choices for one pair. A word or numbered choice gets the same value at every use."""

    def __init__(self, words: dict[str, str], generator: random.Random) -> None:
        self._words, self._generator = words, generator
        self._filled: dict[str, str] = {}
        self._numbered: dict[str, float] = {}

    def fill(self, template: str) -> str:
        text, found = _WORD.sub(self._word, template), 1
        while found:  # innermost first
            text, found = _CHOICE.subn(self._choose, text)
        return text

    def _word(self, match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name not in self._filled:
            self._filled[name] = self.fill(self._words[name])
        return self._filled[name]

    def _choose(self, match: re.Match[str]) -> str:
        fraction = self._generator.random()  # only random() is stable across Python versions
        if match[1]:
            fraction = self._numbered.setdefault(match[1], fraction)
        options = match[2].split("¦")
        return options[int(fraction * len(options))] or _EMPTY


def _side(text: str, side: int) -> str:
    """Resolve each `«input→target»` edit in `text`. `side` is 1 for the input and 2 for the target."""
    lines = _EDIT.sub(lambda edit: edit[side] or _EMPTY, text).split("\n")
    kept = (line for line in lines if not line or line.replace(_EMPTY, "").strip())
    return "\n".join(kept).replace(_EMPTY, "").strip("\n")


def _template(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.txt").read_text(encoding="utf-8")


def _read_kind(kind: str) -> Iterator[Family]:
    preamble, *sections = _template(kind).split("\n=== ")
    shared = dict(_DEFINITION.findall(_template("words") + preamble))
    for section in sections:
        heading, _, body = section.partition("\n")
        name, part, file_name = heading.split()
        words, error = shared | dict(_DEFINITION.findall(body)), _ERROR.search(body)
        template = _ERROR.sub("", _DEFINITION.sub("", body))
        yield Family(name, kind, part, file_name, words, template, error[1] if error else None)


@functools.cache
def families(kinds: tuple[str, ...] = KINDS) -> tuple[Family, ...]:
    return tuple(family for kind in kinds for family in _read_kind(kind))


def generate(seed: int = 0, per_family: int = 24) -> list[Pair]:
    """Generate distinct pairs from the built-in families.

    Args:
        seed: Seeds the random choices.
        per_family: The most pairs to draw from each family. A smaller number gives a prefix of the same pairs.
    """
    return _draw(families(), seed, per_family)


def leftovers(seed: int = 0, per_family: int = 24) -> list[Pair]:
    """Generate pairs that repair errors which the rules cannot fix. The arguments are those of `generate`.

    These are kept out of `generate`, whose pairs must stay fixed so that a run that trains on them can resume.
    """
    return _draw(families((LEFTOVER,)), seed, per_family)


def _draw(chosen: Iterable[Family], seed: int, per_family: int) -> list[Pair]:
    if per_family < 1:
        raise ForgeError(f"per_family is {per_family}. Ask for at least 1 pair of each family.")
    pairs: list[Pair] = []
    for family in chosen:
        generator = random.Random(f"{seed} {family.name}")
        drawn: dict[str, Pair] = {}
        for _ in range(_DRAWS_PER_PAIR * per_family):
            pair = family.draw(generator)
            drawn.setdefault(pair.input, pair)
            if len(drawn) == per_family:
                break
        pairs += drawn.values()
    return pairs


def split(pairs: Iterable[Pair]) -> dict[str, list[Pair]]:
    """Split `pairs` into `train`, `val` and `test` by family, as the templates specify. Your own go to `train`."""
    part_of = {family.name: family.part for family in families((*KINDS, LEFTOVER))}
    parts: dict[str, list[Pair]] = {"train": [], "val": [], "test": []}
    for pair in pairs:
        parts[part_of.get(pair.family, "train")].append(pair)
    return parts
