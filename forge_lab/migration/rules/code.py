"""Search and edit C++ text with regular expressions, ignoring comments and strings and keeping line numbers.

There is no parser: CUDA sources do not parse without their headers and macros, and a port must keep both.

Porting takes time in proportion to a file's size. So a rule may search the whole file once, but not once for each
thing that it finds: for that, `Code` keeps indexes of lines, words, brackets and functions.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import AnyStr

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
_HIP_MACROS = re.compile(r"\b(?:__HIP_PLATFORM_\w+|USE_ROCM|USE_HIP|__HIP__|__HIPCC__)\b")
_TEMPLATE_ARGUMENTS = re.compile(r"(?<=\w)<(?:[\w\s,:*]|<[\w\s,:*]*>)*>(?=\s*(?:\(|::|\{))")
_CONTROL = re.compile(r"[\s\\]*(?:(if|for|while|switch)\b[^(]*\(|(\{)|(do)\b)?")
_REACH = 500  # characters of a statement that a rule sees, on each side of a position
_BEFORE_EXPRESSION = frozenset(
    ["return", "else", "case", "do", "throw", "sizeof", "new", "not", "and", "or", "goto", "delete"]
)


@dataclass(frozen=True)
class Call:
    """A call of a free function, with positions in `Code.text`."""

    name: str
    start: int
    arguments: list[Span]
    end: int  # just after the closing parenthesis

    @property
    def name_span(self) -> Span:
        return self.start, self.start + len(self.name)


@dataclass(frozen=True)
class Branch:
    """One branch of an `#if`: its keyword (`if`, `elif`, `else`, ...), its condition and its body."""

    keyword: str
    condition: Span
    body: Span


@dataclass(frozen=True)
class Function:
    """A function definition. `kernel` is true for `__global__`, and `device` for that or `__device__`."""

    name: str
    head: Span
    body: Span
    kernel: bool
    device: bool

    @property
    def span(self) -> Span:
        return self.head[0], self.body[1]


class Code:
    """C++ source that rules search and edit. Edits are queued, and applied by `commit`.

    Attributes:
        text: The source.
        mask: `text` with comments and the contents of strings replaced by spaces, so positions are the same in
            both. Searches run on this. An `#if` that distinguishes HIP from CUDA is blanked too, as already ported.
        full_mask: Like `mask`, but with every `#if` branch kept.
        findings: What `flag` has recorded.
    """

    def __init__(self, text: str) -> None:
        self.findings: list[Finding] = []
        self._edits: list[tuple[int, int, str]] = []
        # The rules rename __CUDACC__ and __NVCC__ to __HIPCC__, and code under such a test still needs porting.
        self._has_no_nvcc_test = "__CUDACC__" not in text and "__NVCC__" not in text
        self._read(text)

    def _read(self, text: str) -> None:
        self.text, self.mask = text, _LEXEME.sub(_blank_lexeme, text)
        self.full_mask = self.mask
        self._statement_ends: dict[int, int] = {}
        for index in ("functions", "macros", "macro_names", "line_starts", "_places", "_brackets"):
            self.__dict__.pop(index, None)
        ported = []
        for branches in self.conditionals():
            conditions = " ".join(self.mask[slice(*branch.condition)] for branch in branches)
            known = set(_HIP_MACROS.findall(conditions))
            two_sided = "__CUDACC__" in conditions or (self._has_no_nvcc_test and len(branches) > 1)
            if known - {"__HIPCC__"} or (known and two_sided):
                if len(branches) == 1 and "__CUDACC__" in conditions:
                    ported.append(branches[0].condition)
                else:
                    ported.append((branches[0].condition[0], branches[-1].body[1]))
        self.mask = edited(self.mask, [(*span, _blank_code(self.mask[slice(*span)])) for span in ported])

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(end.end() for end in re.finditer("\n", self.text))]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        """Map each word to its positions."""
        places = defaultdict(list)
        for word in self.find(r"\w+"):
            places[word[0]].append(word.start())
        return places

    @cached_property
    def _brackets(self) -> dict[int, int]:
        """Map the position of each opening bracket to that of its closing one, or to the end of the text."""
        pairs = {}
        for left, pattern in (("(", r"[()]"), ("[", r"[\[\]]"), ("{", r"[{}]")):
            opened = []
            for bracket in self.find(pattern):
                if bracket[0] == left:
                    opened.append(bracket.start())
                    pairs[bracket.start()] = len(self.mask)
                elif opened:
                    pairs[opened.pop()] = bracket.start()
        return pairs

    @cached_property
    def macros(self) -> list[tuple[str, Span]]:
        """Return the name of each macro that the code defines, and the span of its parameters and body."""
        return [(m[1], m.span(2)) for m in self.find(r"#\s*define\s+(\w+)((?:\\\r?\n|[^\n])*)")]

    @cached_property
    def macro_names(self) -> set[str]:
        return {match[1] for match in self.find(r"#\s*define\s+(\w+)")}

    def find(self, pattern: str, span: Span | None = None) -> Iterator[re.Match[str]]:
        """Yield the matches of `pattern` in the mask, optionally only within `span`."""
        return re.compile(pattern, re.M).finditer(self.mask, *(span or ()))

    def first(self, pattern: str, span: Span | None = None) -> re.Match[str] | None:
        return next(self.find(pattern, span), None)

    def has(self, pattern: str, span: Span | None = None) -> bool:
        return self.first(pattern, span) is not None

    def at(self, position: int, pattern: str, reach: int | None = None) -> re.Match[str] | None:
        """Match `pattern` at `position` of the mask, optionally within the next `reach` characters."""
        return re.compile(pattern).match(self.mask, position, position + reach if reach else len(self.mask))

    def words(self) -> set[str]:
        """Return every identifier in the code."""
        return set(re.findall(r"[A-Za-z_]\w*", self.mask))

    def __getitem__(self, span: Span) -> str:
        """Return the text of `span` on one line, with its strings but without comments."""
        plain = _LEXEME.sub(lambda m: " " if m["comment"] else m[0], self.text[slice(*span)])
        return re.sub(r"\s*\\?\r?\n\s*", " ", plain).strip()

    def line(self, position: int) -> int:
        """Return the line number of `position`, counting from 1."""
        return bisect_right(self.line_starts, position)

    def skip_back(self, position: int, characters: str = " \t\r\n") -> int:
        """Return the position before the run of `characters` that ends at `position`."""
        while position and self.mask[position - 1] in characters:
            position -= 1
        return position

    def follows(self, position: int, *endings: str) -> bool:
        """Return whether the code before `position` ends in one of `endings`, white space aside."""
        return self.mask.endswith(endings, 0, self.skip_back(position))

    def flag(self, position: int, reason: str) -> None:
        """Record a finding for the user to review at `position`."""
        self.findings.append(Finding(self.line(position), reason))

    def replace(self, span: Span, new: str) -> None:
        """Queue replacing `span` with `new`. Comments and line breaks inside `span` are kept, after `new`."""
        old = self.text[slice(*span)]
        kept = re.findall(rf'"(?:\\.|[^"\\\n])*"|({COMMENT}|\\?\r?\n[ \t]*)', old, re.S)
        self._edits.append((*span, new + "".join(kept)))

    def sub(self, pattern: str, new: str) -> None:
        """Queue replacing each match of `pattern` with `new`. If a group took part, only that group is replaced."""
        for match in self.find(pattern):
            self.replace(match.span(match.lastindex or 0), new)

    def insert(self, position: int, new: str) -> None:
        self._edits.append((position, position, new))

    def commit(self) -> None:
        """Apply the queued edits. An edit that overlaps an earlier one is dropped."""
        if self._edits:
            text, self._edits = edited(self.text, self._edits), []
            self._read(text)

    def closing(self, opening: int) -> int:
        """Return the position of the bracket that closes the one at `opening`, or the end of the text."""
        return self._brackets[opening]

    def enclosing(self, positions: Iterable[int], bracket: str) -> dict[int, Span]:
        """Map each of `positions` that lies inside brackets of the kind `bracket` to the innermost pair's span."""
        found = {}
        opened: list[Span] = []
        wanted = set(positions)
        for position in sorted(wanted.union(self._brackets) if wanted else ()):
            while opened and opened[-1][1] <= position:
                opened.pop()
            if opened and position in wanted:
                found[position] = opened[-1]
            if self.mask[position] == bracket:
                opened.append((position, self._brackets[position]))
        return found

    def split(self, span: Span, separator: str = ",") -> list[Span]:
        """Split `span` at the separators outside brackets, and trim each part."""
        inside = _TEMPLATE_ARGUMENTS.sub(lambda m: "_" * len(m[0]), self.mask[slice(*span)])
        cuts, depth = [-1], 0
        for index, character in enumerate(inside):
            depth += (character in "([{") - (character in ")]}")
            if character == separator and not depth:
                cuts.append(index)
        parts = []
        for left, right in pairwise([*cuts, len(inside)]):
            part = inside[left + 1 : right]
            start = span[0] + right - len(part.lstrip(" \t\r\n\\"))
            parts.append((start, start + len(part.strip(" \t\r\n\\"))))
        return parts if inside.strip() else []

    def calls(self, names: str) -> Iterator[Call]:
        """Yield the calls, but not declarations, of free functions whose name matches the pattern `names`."""
        before = r"(?<![\w.])(?<!->)(?<!\w::)"
        if names.isidentifier():  # one name is looked up in the index
            matches = [m for at in self._places.get(names, ()) if (m := self.at(at, rf"{before}(\w+)\s*\("))]
        else:
            matches = list(self.find(rf"{before}({names})\s*\("))
        for match in matches:
            end = self.closing(match.end() - 1)
            if end < len(self.mask) and not self.declares(match.start()):
                yield Call(match[1], match.start(), self.split((match.end(), end)), end + 1)

    def parameters(self, function: Function) -> list[str]:
        """Return the names of a function's parameters, in order."""
        for name in self.find(r"\b(\w+)\s*\(", function.head):
            if name[1] == function.name:
                declared = self.split((name.end(), self.closing(name.end() - 1)))
                return ["".join(re.findall(r"\w+", self[part].partition("=")[0])[-1:]) for part in declared]
        return []

    def declares(self, position: int) -> bool:
        """Return whether the name at `position` is being declared: it follows a type or `#define`."""
        line = self.line_starts[self.line(position) - 1], position
        if re.compile(r"\s*#\s*define\s+\w+\s+").fullmatch(self.mask, *line):
            return False
        if re.compile(r"\s*#").match(self.mask, *line):
            declarer = r"\b(?:define|int|float|double|unsigned|void)\s+$"
            return self.has(declarer, (max(line[0], position - 200), position))
        before = self.mask[max(0, position - 200) : position].rstrip()
        word = re.match(r"\w+", before[::-1])
        after_directive = before[before.rfind("\n") + 1 :].lstrip().startswith("#")
        return word is not None and word[0][::-1] not in _BEFORE_EXPRESSION and not after_directive

    def statement(self, position: int) -> Span:
        """Return the span around `position` between the nearest semicolons or braces."""
        first = max(position - _REACH, 0)
        start = max(first - 1, *(self.mask.rfind(mark, first, position) for mark in ";{}")) + 1
        end = re.compile(r"[;{}]|\Z").search(self.mask, position, position + _REACH)
        return start, end.start() if end else position

    def directives(self) -> Iterator[re.Match[str]]:
        """Yield each preprocessor line. Group 1 is its keyword, and group 2 the rest."""
        return _DIRECTIVE.finditer(self.mask)

    def includes(self) -> Iterator[tuple[Span, str]]:
        """Yield the span and name of each included header, without quotes or angle brackets."""
        for match in self.find(r'^[ \t\ufeff]*#[ \t]*include[ \t]*["<]( *)[">]'):
            yield match.span(1), self.text[slice(*match.span(1))]

    def conditionals(self) -> list[list[Branch]]:
        """Return the branches of each `#if` ... `#endif`."""
        found: list[list[Branch]] = []
        opened: list[list[re.Match[str]]] = []
        for directive in self.directives():
            if directive[1] in ("if", "ifdef", "ifndef"):
                opened.append([directive])
            elif opened and directive[1] in ("elif", "else"):
                opened[-1].append(directive)
            elif opened and directive[1] == "endif":
                lines = pairwise([*opened.pop(), directive])
                found.append([Branch(a[1], a.span(2), (a.end(), b.start())) for a, b in lines])
        return found

    @cached_property
    def functions(self) -> list[Function]:
        """Return the function definitions, except those nested in another function."""
        plain = _DIRECTIVE.sub(lambda m: " " * len(m[0]), self.mask)
        found: list[Function] = []
        start = 0
        for mark in re.finditer(r"[;{}]", plain):
            if mark.start() < start:
                continue
            head = plain[start : mark.start()]
            names = re.findall(r"\b(\w+|operator\W+?)\s*(?:<[^()]*>\s*)?\(", head) if mark[0] == "{" else []
            names = [name for name in names if not re.fullmatch(r"__\w+__|alignas|enable_if|decltype", name)]
            if names and not re.match(r"\s*(?:typedef|struct|class|union)\b[^()]*$", head):
                end = min(self.closing(mark.start()) + 1, len(plain))
                kernel = "__global__" in head
                spans = (mark.start() - len(head.lstrip()), mark.start()), (mark.start(), end)
                found.append(Function(names[0], *spans, kernel, kernel or "__device__" in head))
                start = end
            else:
                start = mark.end()
        return found

    def statement_end(self, start: int) -> int:
        """Return the position just after the statement or block that begins at or after `start`."""
        chain, end = [], None  # the arms of an `else if` chain end together
        while end is None and (end := self._statement_ends.get(start)) is None:
            chain.append(start)
            first = _CONTROL.match(self.mask, start)
            assert first
            if first[2]:
                end = self.closing(first.end() - 1) + 1
            elif first[3]:
                end = self.statement_end(self.statement_end(first.end()))
            elif first[1]:
                end = self.statement_end(self.closing(first.end() - 1) + 1)
                if first[1] == "if" and (other := self.at(end, r"\s*else\b")):
                    start, end = other.end(), None
            else:
                end = self._semicolon_after(start)
        self._statement_ends.update(dict.fromkeys(chain, end))
        return end

    def _semicolon_after(self, start: int) -> int:
        """Return the position after the next semicolon that is outside brackets."""
        while mark := re.compile(r"[;({]").search(self.mask, start):
            if mark[0] == ";":
                return mark.end()
            start = self.closing(mark.start()) + 1
        return len(self.mask)

    def function_at(self, position: int) -> Function | None:
        after = bisect_right(self.functions, position, key=lambda function: function.head[0])
        return self.functions[after - 1] if after and position < self.functions[after - 1].body[1] else None

    def functions_on(self, line: int) -> list[Function]:
        """Return the functions that have a part on the line numbered `line`."""
        first = bisect_right(self.functions, line - 1, key=lambda function: self.line(function.body[1] - 1))
        return self.functions[first : bisect_right(self.functions, line, key=lambda f: self.line(f.head[0]))]

    def on_device(self, position: int) -> bool:
        """Return whether `position` is inside a kernel or a device function."""
        function = self.function_at(position)
        return function is not None and function.device


def edited(text: AnyStr, edits: Iterable[tuple[int, int, AnyStr]]) -> AnyStr:
    """Return `text` with each (start, end, new) applied. An edit that overlaps an earlier one is dropped."""
    pieces: list[AnyStr] = []
    done = 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        if start >= done:
            pieces += [text[done:start], new]
            done = end
    pieces.append(text[done:])
    return text[:0].join(pieces)


def within(spans: Iterable[Span]) -> Callable[[int], bool]:
    """Return a quick test of whether a position lies in one of `spans`."""
    ordered = sorted(spans)
    starts, reach = [start for start, _ in ordered], [0, *accumulate((end for _, end in ordered), max)]
    return lambda position: position < reach[bisect_right(starts, position)]


def any_of(words: Iterable[str], depth: int = 0) -> str:
    """Return a regex for `words`. They share their beginnings, since `re` would try them one by one."""
    options = []
    for first, group in groupby(sorted(set(words), reverse=True), lambda word: word[:1]):
        rests = [word[1:] for word in group]
        tails = [any_of(rests, depth + 1)] if len(rests) > 1 and depth < 50 else map(re.escape, rests)
        options += [re.escape(first) + tail for tail in tails]
    return f"(?:{'|'.join(options)})" if options else "(?!)"


def parenthesized(expression: str) -> str:
    """Wrap `expression` in parentheses unless it is already safe to use as an operand."""
    return expression if re.fullmatch(r"[\w.]+(?:\[[\w.]+\])*", expression) else f"({expression})"


def _blank_code(text: str) -> str:
    """Blank all but the line breaks and the keywords of directives."""
    return re.sub(r"(?m)(^[ \t]*#[ \t]*\w+)|.", lambda match: match[1] or " ", text)


def _blank_lexeme(lexeme: re.Match[str]) -> str:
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
