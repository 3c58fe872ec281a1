"""C++ as the rules see it: comments and strings hidden, and edits that keep every line where it was.

There is no parser here. CUDA sources do not parse without their headers and macros, and a port must keep both.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from forge_lab.migration.report import Finding

Span = tuple[int, int]

COMMENT = r"//(?:\\\r?\n|[^\r\n])*|/\*.*?(?:\*/|\Z)"
_LEXEME = re.compile(
    rf"(?P<comment>{COMMENT})"
    r'|(?P<string>\b(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\(.*?\)(?P=fence)"|"(?:\\\r\n|\\.|[^"\\\n])*")'
    r"|\b\d\w*(?:'\w+)+"  # digit separators open no character literal
    r"|(?P<character>'(?:\\.|[^'\\\n])+')"
    r"|\#[ \t]*(?:include[ \t]*(?P<header><[^>\n]*>)|(?:error|warning)\b(?P<message>[^\n]*))",
    re.S,
)
_DIRECTIVE = re.compile(r"^[ \t\ufeff]*#[ \t]*(\w+)((?:\\\r?\n|[^\n])*)", re.M)
_KNOWS_HIP = re.compile(r"\b(?:__HIP_PLATFORM_\w+|USE_ROCM|USE_HIP|__HIP__|__HIPCC__)\b")
_TEMPLATE_ARGUMENTS = re.compile(r"(?<=\w)<(?:[\w\s,:*]|<[\w\s,:*]*>)*>(?=\s*(?:\(|::|\{))")
_BEFORE_EXPRESSION = frozenset(
    ["return", "else", "case", "do", "throw", "sizeof", "new", "not", "and", "or", "goto", "delete"]
)


@dataclass(frozen=True)
class Call:
    name: str
    start: int
    arguments: list[Span]
    end: int  # just after the closing parenthesis


@dataclass(frozen=True)
class Branch:
    """One arm of an `#if`: its directive, and the lines that it governs."""

    keyword: str
    condition: Span
    body: Span


@dataclass(frozen=True)
class Function:
    name: str
    head: Span
    body: Span
    kernel: bool
    device: bool


class Code:
    """A text with `mask`, a copy of the same length in which only the code is left.

    Arms of an `#if` that tells HIP from CUDA are hidden too: somebody has ported those already.
    """

    def __init__(self, text: str) -> None:
        self.findings: list[Finding] = []
        self._edits: list[tuple[int, int, str]] = []
        # A test of __HIPCC__ may be what a rule has made of __CUDACC__, and guard code that is still to port.
        self._hipcc_is_old = "__CUDACC__" not in text and "__NVCC__" not in text
        self._read(text)

    def _read(self, text: str) -> None:
        self.text, self.mask = text, _LEXEME.sub(_hidden, text)
        self.all_arms = self.mask  # the same, with no arm of an #if hidden
        self.__dict__.pop("functions", None)
        for branches in self.conditionals():
            conditions = " ".join(self.mask[slice(*branch.condition)] for branch in branches)
            known = set(_KNOWS_HIP.findall(conditions))
            two_sided = "__CUDACC__" in conditions or (self._hipcc_is_old and len(branches) > 1)
            if known - {"__HIPCC__"} or (known and two_sided):
                if len(branches) == 1 and "__CUDACC__" in conditions:
                    start, end = branches[0].condition
                else:
                    start, end = branches[0].condition[0], branches[-1].body[1]
                kept = re.sub(r"(?m)(^[ \t]*#[ \t]*\w+)|.", lambda m: m[1] or " ", self.mask[start:end])
                self.mask = self.mask[:start] + kept + self.mask[end:]

    def find(self, pattern: str, span: Span | None = None) -> Iterator[re.Match[str]]:
        return re.compile(pattern, re.M).finditer(self.mask, *(span or ()))

    def has(self, pattern: str, span: Span | None = None) -> bool:
        return next(self.find(pattern, span), None) is not None

    def words(self) -> set[str]:
        return set(re.findall(r"[A-Za-z_]\w*", self.mask))

    def __getitem__(self, span: Span) -> str:
        """The code of `span` on one line, without its comments."""
        plain = _LEXEME.sub(lambda m: " " if m["comment"] else m[0], self.text[slice(*span)])
        return re.sub(r"\s*\\?\r?\n\s*", " ", plain).strip()

    def line(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def flag(self, position: int, reason: str) -> None:
        self.findings.append(Finding(self.line(position), reason))

    def replace(self, span: Span, new: str) -> None:
        """Queue an edit for `commit`. The comments and line breaks inside `span` stay, after `new`."""
        old = self.text[slice(*span)]
        kept = re.findall(rf'"(?:\\.|[^"\\\n])*"|({COMMENT}|\\?\r?\n[ \t]*)', old, re.S)
        self._edits.append((*span, new + "".join(kept)))

    def insert(self, position: int, new: str) -> None:
        self._edits.append((position, position, new))

    def commit(self) -> None:
        """Apply the queued edits. One that lies inside another is dropped."""
        if self._edits:
            pieces, done = [], 0
            for start, end, new in sorted(self._edits, key=lambda edit: edit[:2]):
                if start >= done:
                    pieces += [self.text[done:start], new]
                    done = end
            self._edits = []
            self._read("".join(pieces) + self.text[done:])

    def closing(self, opening: int) -> int:
        """The position of the bracket that closes the one at `opening`, or the end of the text."""
        left = self.mask[opening]
        depth = 0
        for bracket in self.find(
            {"(": r"[()]", "[": r"[\[\]]", "{": r"[{}]"}[left], (opening, len(self.mask))
        ):
            depth += 1 if bracket[0] == left else -1
            if not depth:
                return bracket.start()
        return len(self.mask)

    def split(self, span: Span, separator: str = ",") -> list[Span]:
        """The trimmed parts of `span` between the separators that no bracket encloses."""
        inside = _TEMPLATE_ARGUMENTS.sub(lambda m: "_" * len(m[0]), self.mask[slice(*span)])
        cuts, depth = [-1], 0
        for index, character in enumerate(inside):
            depth += (character in "([{") - (character in ")]}")
            if character == separator and not depth:
                cuts.append(index)
        parts = []
        for left, right in zip(cuts, [*cuts[1:], len(inside)], strict=True):
            part = inside[left + 1 : right]
            start = span[0] + right - len(part.lstrip(" \t\r\n\\"))
            parts.append((start, start + len(part.strip(" \t\r\n\\"))))
        return parts if inside.strip() else []

    def calls(self, names: str) -> Iterator[Call]:
        """Calls of the free functions that match `names`. Their declarations are not calls."""
        for match in self.find(rf"(?<![\w.])(?<!->)(?<!\w::)({names})\s*\("):
            end = self.closing(match.end() - 1)
            if end < len(self.mask) and not self.declares(match.start()):
                yield Call(match[1], match.start(), self.split((match.end(), end)), end + 1)

    def declares(self, position: int) -> bool:
        """Whether the name at `position` follows a type or `#define`."""
        line = self.mask[self.mask.rfind("\n", 0, position) + 1 : position]
        if re.fullmatch(r"\s*#\s*define\s+\w+\s+", line):
            return False
        if line.lstrip().startswith("#"):
            return re.search(r"\b(?:define|int|float|double|unsigned|void)\s+$", line) is not None
        before = self.mask[max(0, position - 200) : position].rstrip()
        word = re.search(r"\w+$", before)
        after_directive = before[before.rfind("\n") + 1 :].lstrip().startswith("#")
        return word is not None and word[0] not in _BEFORE_EXPRESSION and not after_directive

    def statement(self, position: int) -> Span:
        start = max(self.mask.rfind(mark, 0, position) for mark in ";{}") + 1
        end = re.compile(r"[;{}]|\Z").search(self.mask, position)
        return start, end.start() if end else position

    def directives(self) -> Iterator[re.Match[str]]:
        """Each preprocessor line, as its keyword and the rest."""
        return _DIRECTIVE.finditer(self.mask)

    def includes(self) -> Iterator[tuple[Span, str]]:
        """Where each included name stands, without its quotes or angle brackets, and the name."""
        for match in self.find(r'^[ \t\ufeff]*#[ \t]*include[ \t]*["<]( *)[">]'):
            yield match.span(1), self.text[slice(*match.span(1))]

    def conditionals(self) -> list[list[Branch]]:
        found: list[list[Branch]] = []
        opened: list[list[re.Match[str]]] = []
        for directive in self.directives():
            if directive[1] in ("if", "ifdef", "ifndef"):
                opened.append([directive])
            elif opened and directive[1] in ("elif", "else"):
                opened[-1].append(directive)
            elif opened and directive[1] == "endif":
                arms = opened.pop()
                ends = [arm.start() for arm in (*arms[1:], directive)]
                found.append([Branch(a[1], a.span(2), (a.end(), e)) for a, e in zip(arms, ends, strict=True)])
        return found

    @cached_property
    def functions(self) -> list[Function]:
        """The definitions of functions, outermost only."""
        plain = _DIRECTIVE.sub(lambda m: " " * len(m[0]), self.mask)
        found: list[Function] = []
        start = 0
        for mark in re.finditer(r"[;{}]", plain):
            if mark.start() < start:
                continue
            head = plain[start : mark.start()]
            names = re.findall(r"(\w+|operator\W+?)\s*(?:<[^()]*>\s*)?\(", head)
            names = [name for name in names if not re.fullmatch(r"__\w+__|alignas|enable_if|decltype", name)]
            if mark[0] == "{" and names and not re.match(r"\s*(?:typedef|struct|class|union)\b[^()]*$", head):
                end = min(self.closing(mark.start()) + 1, len(plain))
                kernel = "__global__" in head
                spans = (mark.start() - len(head.lstrip()), mark.start()), (mark.start(), end)
                found.append(Function(names[0], *spans, kernel, kernel or "__device__" in head))
                start = end
            else:
                start = mark.end()
        return found

    def controlled(self, start: int) -> int:
        """The position just after the statement or block that begins at or after `start`."""
        first = re.compile(r"[\s\\]*(?:(if|for|while|switch)\b[^(]*\(|(\{)|(do)\b)?").match(self.mask, start)
        assert first
        if first[2]:
            return self.closing(first.end() - 1) + 1
        if first[3]:
            return self.controlled(self.controlled(first.end()))
        if first[1]:
            end = self.controlled(self.closing(first.end() - 1) + 1)
            other = re.compile(r"\s*else\b").match(self.mask, end) if first[1] == "if" else None
            return self.controlled(other.end()) if other else end
        while mark := re.compile(r"[;({]").search(self.mask, start):
            if mark[0] == ";":
                return mark.end()
            start = self.closing(mark.start()) + 1
        return len(self.mask)

    def function_at(self, position: int) -> Function | None:
        return next((f for f in self.functions if f.head[0] <= position < f.body[1]), None)

    def on_device(self, position: int) -> bool:
        function = self.function_at(position)
        return function is not None and function.device


def grouped(expression: str) -> str:
    """`expression`, safe to use as an operand."""
    return expression if re.fullmatch(r"[\w.]+(?:\[[\w.]+\])*", expression) else f"({expression})"


def _hidden(lexeme: re.Match[str]) -> str:
    def blank(text: str) -> str:
        return re.sub(r"[^\r\n]", " ", text)

    if lexeme["comment"]:
        return blank(lexeme[0])
    if lexeme["message"]:
        return lexeme[0].removesuffix(lexeme["message"]) + blank(lexeme["message"])
    if lexeme["header"]:
        return f"{lexeme[0].removesuffix(lexeme['header'])}<{blank(lexeme['header'][2:])}>"
    if lexeme["string"] or lexeme["character"]:
        return lexeme[0][-1] + blank(lexeme[0][2:]) + lexeme[0][-1]
    return lexeme[0]
