"""Score answers to migration pairs by comparing and compiling them. Answers are never executed."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from forge_lab.migration.pairs.families import Pair
from forge_lab.migration.rules import kind_of
from forge_lab.migration.rules.builds.python import parse
from forge_lab.migration.rules.code import Code
from forge_lab.migration.toolchain import Compiler

_CPP_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
    |\w*R"(?P<fence>[^()\s]*)\(.*?\)(?P=fence)"|\w*"(?:\\.|[^"\\\n])*"|\w*'(?:\\.|[^'\\\n])*'
    |\#[ \t]*define[ \t]+\w+\(|\#[ \t]*include[ \t]*<[^>\n]*>
    |\.?\d(?:[eEpP][+-]|[\w.'])*|\w+
    |<<<|>>>|->|::|\+\+|--|&&|\|\||\#\#|(?:<<|>>|[-+*/%&|^<>=!])=?|\n|\S""",
    re.VERBOSE | re.DOTALL,
)
_LINE_TOKEN = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")


class Rate(NamedTuple):
    """A count of successes out of a total."""

    hits: int
    of: int

    def __str__(self) -> str:
        return f"{self.hits / self.of:.0%} ({self.hits}/{self.of})" if self.of else "no pairs"


@dataclass(frozen=True)
class MethodScore:
    """The scores of one method, such as the rules or a model. docs/pairs.md defines the columns."""

    name: str
    compiles: Rate | None  # of the C++ pairs; None without a compiler
    match: Rate
    unchanged: Rate  # of the pairs whose input is already portable
    match_by_kind: dict[str, Rate]


def is_cpp(name: str) -> bool:
    return kind_of(name) == "c++"


def normalise(text: str, name: str) -> str:
    """Remove the comments and white space that mean nothing in the language of the file `name`."""
    text = text.replace("\r\n", "\n")
    if is_cpp(name):
        return " ".join(_cpp_tokens(text))
    if name.endswith(".py"):
        try:
            return ast.unparse(parse(text))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return text
    lines = (_normalise_line(line, name) for line in text.replace("\\\n", "").split("\n"))
    return "\n".join(filter(None, lines))


def _cpp_tokens(text: str) -> list[str]:
    """Split C++ into tokens, without comments. A newline is a token only at the end of a directive."""
    tokens: list[str] = []
    directive = False
    for match in _CPP_TOKEN.finditer(text.replace("\\\n", "") + "\n"):
        token = match[0]
        if token == "\n":
            tokens += [token] * directive
            directive = False
        elif token.startswith("#"):
            words, bracket, header = token.partition("<")
            tokens.append("".join(words.split()) + bracket + header)
            directive = True
        elif not match["comment"]:
            tokens.append(token)
    return tokens


def _normalise_line(line: str, name: str) -> str:
    """Normalise a line of shell, Dockerfile, make, CMake, YAML or requirements. Comments such as `#!` stay."""
    if line.startswith(("#!", "#SBATCH", "# syntax=")):
        return line.strip()
    words = []
    for word in _LINE_TOKEN.findall(line):
        if word.startswith("#"):
            break
        words.append(word)
    indented = PurePath(name).suffix in (".yaml", ".yml", ".mk") or PurePath(name).name.lower() == "makefile"
    return line[: len(line) - len(line.lstrip())] * (indented and bool(words)) + " ".join(words)


def _functions(text: str) -> set[tuple[str, bool]]:
    """Return the name of each function with a non-empty body, and whether it is a kernel."""
    code = Code(text)
    return {(f.name, f.kernel) for f in code.functions if code.has(r"\w", f.body)}


def keeps_functions(before: str, after: str) -> bool:
    """Return whether `after` still has every kernel and function of `before`. An empty file compiles too."""
    return bool(_cpp_tokens(after)) and _functions(before) <= _functions(after)


def score(
    pairs: Sequence[Pair], answers: Mapping[str, Sequence[str]], compiler: Compiler | None
) -> list[MethodScore]:
    """Score each method's `answers`, which are in the order of `pairs`. Identical answers are compiled once."""
    rows = {name: list(zip(pairs, given, strict=True)) for name, given in answers.items()}
    cpp = [(pair, answer) for row in rows.values() for pair, answer in row if is_cpp(pair.name)]
    whole = dict.fromkeys((pair, answer) for pair, answer in cpp if keeps_functions(pair.input, answer))
    errors = compiler.errors_of(answer for _, answer in whole) if compiler else {}
    kinds, scores = dict.fromkeys(pair.kind for pair in pairs), []
    for name, row in rows.items():
        compiles = [(pair, a) in whole and not errors.get(a) for pair, a in row if is_cpp(pair.name)]
        matched = [
            (pair.kind, normalise(a, pair.name) == normalise(pair.output, pair.name)) for pair, a in row
        ]
        match = _rate([hit for _, hit in matched])
        unchanged = _rate([a.strip() == pair.input.strip() for pair, a in row if pair.input == pair.output])
        by_kind = {kind: _rate([hit for its, hit in matched if its == kind]) for kind in kinds}
        scores.append(MethodScore(name, _rate(compiles) if compiler else None, match, unchanged, by_kind))
    return scores


def _rate(hits: list[bool]) -> Rate:
    return Rate(sum(hits), len(hits))
