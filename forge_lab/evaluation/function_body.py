"""Cut a model's continuation of a Python function down to the function, and what the function needs."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Iterator
from contextlib import suppress

_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
# A line that may follow the function. A comment at the margin does not end a body.
_AFTER_BODY = re.compile(r"[^\s#]|\s*```")


def function_body(prompt: str, text: str, name: str) -> str:
    """Return the part of `text` that completes the function `name`, which `prompt` begins.

    A model goes on after the body, with examples, prose or the next function. Of all that, only the helpers, imports
    and constants that the body uses are kept. Python's parser finds the end, since a string may hold any line.
    """
    with warnings.catch_warnings(), suppress(*_NOT_PYTHON):
        warnings.simplefilter("ignore")
        lines = re.split(r"(?<=\n)", prompt + text)
        given = len(re.split(r"(?<=\n)", prompt.rstrip()))
        statements = _longest_program(lines, given).body
        own = [statement for statement in statements if statement.lineno <= given]
        end = max([given, *(statement.end_lineno or 0 for statement in own)])
        body = "".join(lines[:end])[len(prompt) :]
        # Without a body, the model may have written the function again from its first line.
        defined = {word for statement in own for word in _sets(statement)} - (set() if body else {name})
        helpers = _needed(
            statements[len(own) :], {name}.union(*map(_uses, own)), defined | set(dir(builtins))
        )
        return body + "".join(f"\n{ast.unparse(helper)}\n" for helper in helpers)
    return text


def _longest_program(lines: list[str], given: int) -> ast.Module:
    """Parse as many of `lines` as possible, cutting only at the margin and after the first `given`."""
    ends = [end for end in range(given, len(lines)) if _AFTER_BODY.match(lines[end])]
    for end in [len(lines), *reversed(ends)]:
        with suppress(*_NOT_PYTHON):
            return ast.parse("".join(lines[:end]).removeprefix("\ufeff"))
    raise SyntaxError


def _needed(later: list[ast.stmt], used: set[str], defined: set[str]) -> list[ast.stmt]:
    """Return the statements of `later` that set a name which is `used` and not `defined`, and those they need."""
    kept: list[ast.stmt] = []
    while missing := used - defined:
        found = [one for one in later if one not in kept and missing.union("*").intersection(_sets(one))]
        kept += found
        used, defined = set().union(*map(_uses, found)), defined | missing
    return [statement for statement in later if statement in kept]


def _sets(node: ast.AST) -> Iterator[str]:
    """Yield the global names that a statement defines or changes, as `table[0] = 1` and `table.append(1)` do."""
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            yield name
        case ast.alias(name=name, asname=alias):
            yield alias or name.partition(".")[0]
        case (
            ast.Name(id=name, ctx=ast.Store())
            | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Attribute(value=ast.Name(id=name), ctx=ast.Store())
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
        ):
            yield name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _sets(child)


def _uses(statement: ast.stmt) -> set[str]:
    """Return the global names that a statement mentions."""
    names, tables = set(), [symtable.symtable(ast.unparse(statement), "program.py", "exec")]
    for table in tables:
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
        tables += table.get_children()
    return names
