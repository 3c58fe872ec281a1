"""Mine training pairs from the user's CUDA project: each function, and the rules' port of it."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration.pairs.families import PORT_INSTRUCTION, Pair
from forge_lab.migration.rules import review, rewrite
from forge_lab.migration.rules.code import Code, Span
from forge_lab.migration.toolchain import Compiler
from forge_lab.migration.tree import read_tree
from forge_lab.paths import user_path

logger = logging.getLogger(__name__)
_NAME = "snippet.cu"


def mine(tree: str | Path, arch: str = "gfx90a", max_lines: int = 80) -> list[Pair]:
    """Return a pair for each function that the rules change, if the port compiles and needs no review.

    Args:
        tree: A CUDA file or folder. Each file becomes a family.
        arch: The AMD architecture to compile for.
        max_lines: The longest input or output to keep.
    """
    files = read_tree(user_path(tree), out=Path(os.devnull))
    compiler = Compiler.find(arch)
    sources = [(file.source, file.text) for file in files if file.kind == "c++" and file.text]
    found = {snippet: source for source, text in sources for snippet in _snippets(text, max_lines)}
    changed = [
        Pair(PORT_INSTRUCTION, snippet, ported, f"mined/{source}", "mined", _NAME)
        for snippet, source in found.items()
        if (ported := rewrite(snippet, _NAME, arch)) != snippet
    ]
    short = [pair for pair in changed if pair.output.count("\n") < max_lines]
    safe = [pair for pair in short if not review(pair.input, _NAME, arch)]
    errors = compiler.errors_of(pair.output for pair in safe)
    kept = [pair for pair in safe if not errors[pair.output]]
    account = (
        f"Of {len(changed)} functions of up to {max_lines} lines that the rules change, {len(changed) - len(short)} "
        f"grow too long, {len(short) - len(safe)} need review and {len(safe) - len(kept)} do not compile alone."
    )
    if not kept:
        raise ForgeError(
            f"{tree} gives no pair. {account} Give a folder of CUDA sources, or raise max_lines."
        )
    logger.info("%d pairs. %s", len(kept), account)
    return kept


def _snippets(text: str, max_lines: int) -> Iterator[str]:
    """Yield each function, preceded by its file's system includes and the macros and functions that it uses."""
    plain = text.encode(errors="surrogateescape").decode(errors="replace").removeprefix("\ufeff")
    code = Code(re.sub(r"\r\n?", "\n", plain))
    headers = [f"#include <{name}>" for span, name in code.includes() if code.text[span[1]] == ">"]
    functions = [(f.name, f.span) for f in code.functions]
    macros = [(d[2], d.span()) for d in code.directives() if d[1] == "define"]
    definitions = {name[0]: span for words, span in macros if (name := re.search(r"\w+", words))}
    definitions |= dict(functions)
    for _, span in functions:
        parts = [code.text[slice(*part)] for part in _needed(code, span, definitions)]
        snippet = "\n".join([*dict.fromkeys(headers), *parts])
        if snippet.count("\n") < max_lines:
            yield snippet


def _needed(code: Code, function: Span, definitions: dict[str, Span]) -> list[Span]:
    needed = [function]
    for span in needed:  # the list grows during the loop
        words = {word[0] for word in code.find(r"\w+", span)}
        needed += {definitions[word] for word in words & definitions.keys()} - set(needed)
    inside = [one for one in needed if any(start < one[0] < end for start, end in needed)]
    return sorted(set(needed) - set(inside))
