"""The training pair, and its generation from the files in `templates`. Each template is a family of pairs.

There is a file for each kind. A family starts with a line that gives its name, its split and a file name:

    === release train host.cu
    let p = ‹buffer¦data›
    ‹1:void¦int› $f(float* $p) { ‹1:¦return ›§Free($p); }

- `«a→b»` is a in the input and b in the target. `§` is short for `«cuda→hip»`.
- `‹a¦b›` is a random choice. Those with the same number pick the same position. A line left empty is dropped.
- `$p` or `${p}` is a word, drawn once for each pair. `let` defines it in the family, above it, or in words.txt.
- A line `error ...` makes the family a repair of that error.
"""  # noqa: RUF002

import functools
import json
import random
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.storage import atomic_write

PORT_INSTRUCTION = "Port to ROCm where needed."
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
class Pair:
    """One training example.

    Attributes:
        instruction: `PORT_INSTRUCTION`, or an instruction from `repair_prompt`.
        input: The code to port or repair.
        output: The correct answer.
        family: The template or file that it came from. `split` keeps a family together.
        kind: Its topic, such as one of `KINDS`.
        name: A file name whose suffix identifies the language.
    """

    instruction: str
    input: str
    output: str
    family: str = "added"
    kind: str = "added"
    name: str = "snippet.cu"


def repair_prompt(snippet: str, diagnostic: str) -> tuple[str, str]:
    """Return the instruction and input that ask a model to repair `snippet`, given the compiler's `diagnostic`.

    Only the first error's message is kept. Its path and line number mean nothing in a snippet, and Clang's "did you
    mean" misleads: for `__syncwarp` it suggests `__sync_swap`.
    """
    error = re.search(r"\berror: (.*)", diagnostic)
    message = error[1] if error else diagnostic.strip().partition("\n")[0]
    return f"Fix this error: {message.partition('; did you mean')[0].strip()}", snippet


def write(pairs: Iterable[Pair], path: str | Path) -> Path:
    """Write `pairs` to `path` as JSON Lines, which `forge-lab tune` reads, and return the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.writelines(json.dumps(asdict(pair)).encode() + b"\n" for pair in pairs)
    return path


@dataclass(frozen=True)
class _Template:
    """The template of one family, from which many similar pairs are drawn."""

    name: str
    kind: str
    part: str  # train, val or test
    file_name: str
    words: dict[str, str]
    text: str
    error: str | None

    def draw(self, generator: random.Random) -> Pair:
        """Draw one pair. A word or a numbered choice gets the same value at every use."""
        numbered: dict[str, float] = {}
        word = functools.cache(lambda name: fill(self.words[name]))

        def choose(match: re.Match[str]) -> str:
            fraction = generator.random()  # only random() is stable across Python versions
            if match[1]:
                fraction = numbered.setdefault(match[1], fraction)
            options = match[2].split("¦")
            return options[int(fraction * len(options))] or _EMPTY

        def fill(template: str) -> str:
            text, found = _WORD.sub(lambda match: word(match[1] or match[2]), template), 1
            while found:  # innermost first
                text, found = _CHOICE.subn(choose, text)
            return text

        text = fill(self.text).replace("§", "«cuda→hip»")
        instruction, before, after = PORT_INSTRUCTION, _side(text, 1), _side(text, 2)
        if self.error:
            instruction, before = repair_prompt(before, _side(fill(self.error), 1))
        return Pair(instruction, before, after, self.name, self.kind, self.file_name)


def _side(text: str, side: int) -> str:
    """Resolve each `«input→target»` edit in `text`. `side` is 1 for the input and 2 for the target."""
    lines = _EDIT.sub(lambda edit: edit[side] or _EMPTY, text).split("\n")
    kept = (line for line in lines if not line or line.replace(_EMPTY, "").strip())
    return "\n".join(kept).replace(_EMPTY, "").strip("\n")


@functools.cache
def _templates(kinds: tuple[str, ...]) -> list[_Template]:
    folder, found = files(__package__) / "templates", []
    common = (folder / "words.txt").read_text(encoding="utf-8")
    for kind in kinds:
        preamble, *sections = (folder / f"{kind}.txt").read_text(encoding="utf-8").split("\n=== ")
        shared = dict(_DEFINITION.findall(common + preamble))
        for section in sections:
            heading, _, body = section.partition("\n")
            name, part, file_name = heading.split()
            words, error = shared | dict(_DEFINITION.findall(body)), _ERROR.search(body)
            text = _ERROR.sub("", _DEFINITION.sub("", body))
            found.append(_Template(name, kind, part, file_name, words, text, error[1] if error else None))
    return found


def generate(seed: int = 0, per_family: int = 24) -> list[Pair]:
    """Generate distinct pairs from the built-in families.

    Args:
        seed: Seeds the random choices.
        per_family: The most pairs to draw from each family. A smaller number gives a prefix of the same pairs.
    """
    return _draw(KINDS, seed, per_family)


def leftovers(seed: int = 0, per_family: int = 24) -> list[Pair]:
    """Generate pairs that repair errors which the rules cannot fix. The arguments are those of `generate`.

    These are kept out of `generate`, whose pairs must stay fixed so that a run that trains on them can resume.
    """
    return _draw((LEFTOVER,), seed, per_family)


def _draw(kinds: tuple[str, ...], seed: int, per_family: int) -> list[Pair]:
    if per_family < 1:
        raise ForgeError(f"per_family is {per_family}. Ask for at least 1 pair of each family.")
    pairs: list[Pair] = []
    for family in _templates(kinds):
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
    part_of = {family.name: family.part for family in _templates((*KINDS, LEFTOVER))}
    parts: dict[str, list[Pair]] = {"train": [], "val": [], "test": []}
    for pair in pairs:
        parts[part_of.get(pair.family, "train")].append(pair)
    return parts
