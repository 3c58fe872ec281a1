"""Compile many snippets in one run of hipcc, which takes seconds for HIP's headers and milliseconds per snippet."""

import re
from collections import defaultdict
from collections.abc import Iterable

from forge_lab.migration.toolchain.compiler import Compiler

_LEADING_INCLUDES = re.compile(r"(?:\s*(?:#include .*|//.*)(?:\n|\Z))*")
# Code that changes meaning inside a namespace, or would affect the next snippet.
_UNSHAREABLE = re.compile(
    r'#\s*(?:include|line|undef|pragma(?! unroll))|extern\s*"C|\bmain\s*\(|(?<![\w>])::\w|\bnamespace\s+\w+\s*\{'
)
_BALANCED = ((r"\{", r"\}"), (r"\(", r"\)"), (r"/\*", r"\*/"), (r"#\s*if", r"#\s*endif"))
_BLAMED = re.compile(r"^snippet_(\d+):\d+:\d+: (?:fatal )?error: .*", re.MULTILINE)


def compile_errors(snippets: Iterable[str], compiler: Compiler) -> dict[str, str]:
    """Map each snippet to hipcc's error, or to "" if it compiles.

    Snippets share a file only if they include the same headers, so none compiles because of another's includes.
    """
    errors: dict[str, str] = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for snippet in dict.fromkeys(snippets):
        body = _LEADING_INCLUDES.sub("", snippet, count=1)
        if _shareable(body):
            lines = re.findall(r"^\s*(#include .*)", snippet.removesuffix(body), re.MULTILINE)
            groups["\n".join(lines)][snippet] = body
        else:
            errors[snippet] = _errors(compiler, snippet)
    for includes, bodies in groups.items():
        errors |= _compile_together(includes, list(bodies.items()), compiler)
    return errors


def _errors(compiler: Compiler, source: str) -> str:
    verdict = compiler.check(source)
    return "" if verdict.compiled else verdict.output or "error: hipcc failed and printed nothing"


def _shareable(body: str) -> bool:
    balanced = all(len(re.findall(start, body)) == len(re.findall(end, body)) for start, end in _BALANCED)
    return balanced and not _UNSHAREABLE.search(body)


def _compile_together(includes: str, group: list[tuple[str, str]], compiler: Compiler) -> dict[str, str]:
    """Compile the (snippet, body) pairs of `group` as one file. Remove those with errors, and retry the rest."""
    if len(group) <= 1:
        return {snippet: _errors(compiler, snippet) for snippet, _ in group}
    output = _errors(
        compiler, includes + "".join(_in_namespace(n, body) for n, (_, body) in enumerate(group))
    )
    if not output:
        return {snippet: "" for snippet, _ in group}
    blamed: dict[str, str] = {}
    for error in _BLAMED.finditer(output):
        blamed.setdefault(group[int(error[1])][0], error[0])
    if blamed:
        return blamed | _compile_together(includes, [one for one in group if one[0] not in blamed], compiler)
    if output := _errors(compiler, includes):
        return {snippet: output for snippet, _ in group}
    half = len(group) // 2  # an error inside a header's template, or from the assembler, names no snippet
    return _compile_together(includes, group[:half], compiler) | _compile_together(
        includes, group[half:], compiler
    )


def _in_namespace(number: int, body: str) -> str:
    macros = dict.fromkeys(re.findall(r"#\s*define\s+(\w+)", body))
    push, pop = ("".join(f'#pragma {verb}_macro("{name}")\n' for name in macros) for verb in ("push", "pop"))
    return f'\n{push}namespace snippet_{number} {{\n#line 1 "snippet_{number}"\n{body}\n\n}}\n{pop}'
