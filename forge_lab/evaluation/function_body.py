"""Cut a model's continuation of a Python function down to the function, and what the function needs."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Iterator
from contextlib import suppress

_NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
BUILTINS = frozenset(dir(builtins))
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
        statements, stop = _longest_program(lines, given)
        own = [statement for statement in statements if statement.lineno <= given]
        end = max([given, *(statement.end_lineno or 0 for statement in own)])
        body = "".join(lines[:end])[len(prompt) :]
        # Without a body, the model may have written the function again from its first line.
        defined = {word for statement in own for word in _sets(statement)} - (set() if body else {name})
        later = _candidates([*statements[len(own) :], *_amid_prose(lines[stop:])], name)
        helpers = _needed(later, {name}.union(*map(_uses, own)), defined)
        return body + "".join(f"\n{ast.unparse(helper)}\n" for helper in helpers)
    return text


def _longest_program(lines: list[str], given: int) -> tuple[list[ast.stmt], int]:
    """Parse as many of `lines` as possible, cutting only at the margin and after the first `given`.

    Returns the statements, and the number of lines.
    """
    end = len(lines)
    while end >= given:
        try:
            return ast.parse("".join(lines[:end]).removeprefix("\ufeff")).body, end
        except _NOT_PYTHON as error:
            before = range(min(getattr(error, "lineno", None) or end, end) - 1, -1, -1)
            end = next((number for number in before if _AFTER_BODY.match(lines[number])), -1)
    raise SyntaxError


def _amid_prose(lines: list[str]) -> Iterator[ast.stmt]:
    """Yield the statements in `lines`, and skip the lines that are not Python."""
    while lines:
        count = 1
        with suppress(SyntaxError):
            statements, count = _longest_program(lines, 1)
            yield from statements
        lines = lines[count:]


def _candidates(later: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Return `later` without the examples, which call the function `name`, and without second definitions."""
    first = {_defines(statement): statement for statement in reversed(later)}
    return [
        one for one in later if (first[word] is one if (word := _defines(one)) else not _calls(one, name))
    ]


def _needed(later: list[ast.stmt], used: set[str], defined: set[str]) -> list[ast.stmt]:
    """Return the statements of `later` that set a name which is `used` and not `defined`, and those they need.

    Only a function or a class replaces a builtin: `list = [1, 2]` is an example's.
    """
    kept, searches = set(), [(used, later)]
    for names, statements in searches:
        missing = names - defined
        variables = missing - BUILTINS
        for number, one in enumerate(statements):
            sets = set(_sets(one))
            if one not in kept and (_defines(one) in missing or (variables and sets & {*variables, "*"})):
                kept.add(one)
                # What it sets itself, such as a loop's variable, owes nothing to the statements after it.
                searches += [(_uses(one) - sets, later), (sets, later[:number])]
    return [statement for statement in later if statement in kept]


def _defines(node: ast.AST) -> str | None:
    """Return the name of the function or class that a statement defines, if it does."""
    match node:
        case (
            ast.FunctionDef(name=name)
            | ast.AsyncFunctionDef(name=name)
            | ast.ClassDef(name=name)
            | ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda())
        ):
            return name
    return None


def _calls(node: ast.AST, name: str) -> bool:
    """Return whether running a statement calls the function `name`."""
    if _defines(node) or isinstance(node, ast.Lambda):
        return False
    is_call = isinstance(node, ast.Call) and getattr(node.func, "id", None) == name
    return is_call or any(_calls(child, name) for child in ast.iter_child_nodes(node))


def _sets(node: ast.AST) -> Iterator[str]:
    """Yield the global names that a statement defines or changes, as `table[0] = 1` and `table.append(1)` do."""
    match node:
        case _ if definition := _defines(node):
            yield definition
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
