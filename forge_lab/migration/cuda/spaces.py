"""nvcc gives a function the execution spaces of all its declarations. Clang wants each of them to name all."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from forge_lab.migration.code import Code
from forge_lab.migration.report import Diagnostic

_MISMATCH = re.compile(
    r"out-of-line definition of '([^']+)' does not match|function '([^']+)' cannot overload"
)
_SPACES = ("__host__", "__device__", "__global__")


@dataclass(frozen=True)
class _Declaration:
    file: str
    start: int  # of its name, with the class before it
    signature: tuple[str, int]  # its class, and the number of its parameters
    spaces: frozenset[str]


def agree_on_spaces(files: Mapping[str, str], error: Diagnostic) -> dict[str, str]:
    """The files, with the same spaces on each declaration of the function that `error` is about. No line moves."""
    match = _MISMATCH.search(error.message)
    if not match:
        return {}
    name = (match[1] or match[2]).partition("<")[0]
    codes = {file: Code(text) for file, text in files.items() if name in text}
    found = [one for file, code in codes.items() for one in _declarations(file, code, name)]
    blamed = {
        d.signature for d in found if d.file == error.file and codes[d.file].line(d.start) == error.line
    }
    same = [declaration for declaration in found if declaration.signature in blamed]
    spaces = {space for declaration in same for space in declaration.spaces}
    if len(blamed) != 1 or ("__global__" in spaces and len(spaces) > 1):
        return {}
    for one in same:
        codes[one.file].insert(one.start, "".join(f"{s} " for s in _SPACES if s in spaces - one.spaces))
    for code in codes.values():
        code.commit()
    return {file: code.text for file, code in codes.items()}


def _declarations(file: str, code: Code, name: str) -> Iterator[_Declaration]:
    classes = [
        (match[1], match.end(), code.closing(match.end() - 1))
        for match in code.find(r"\b(?:struct|class)\s+(\w+)\b(?!\s*[,>=])[^;(){}]*\{")
    ]
    for match in code.find(rf"(?<![\w~:.])(?:(\w+)(?:<[^;(){{}}<>]*>)?::)?{re.escape(name)}\s*\("):
        start, function = match.start(), code.function_at(match.start())
        before = code.mask[code.statement(start)[0] : start]
        called = (function and start > function.body[0]) or re.search(r"[=(,]\s*$|#\s*define\b.*$", before)
        if not called:
            inside = [owner for owner, left, right in classes if left <= start < right]
            parameters = [code[part] for part in code.split((match.end(), code.closing(match.end() - 1)))]
            signature = match[1] or "".join(inside[-1:]), len(parameters) - (parameters == ["void"])
            yield _Declaration(file, start, signature, frozenset(s for s in _SPACES if s in before))
