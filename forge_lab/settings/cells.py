"""The cells that a notebook's kernel has run, and the parameters that they set."""

import ast
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from forge_lab.errors import ForgeError

_INJECTED = "# Parameters\n"  # papermill's cell, which follows the notebook's own


def executed_cells(namespace: Mapping[str, Any]) -> list[tuple[str, ast.Module]]:
    """Return the source and syntax tree of each cell in IPython's history, oldest first."""
    cells = []
    for source in namespace.get("In", []):
        with suppress(SyntaxError):  # the history includes cells that failed
            cells.append((source, ast.parse(source)))
    return cells


def assigned_names(node: ast.AST) -> set[str]:
    """Return the variables, functions and classes that a cell or a top-level statement assigns."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    if isinstance(node, ast.comprehension):  # its variables are local
        return set()
    return set().union(*map(assigned_names, ast.iter_child_nodes(node)))


def cell_code(namespace: Mapping[str, Any]) -> list[str]:
    """Return the running cell's code, and the latest definition of each notebook variable that it depends on.

    Comments and layout are left out. Without a history the code is unknown, so the result differs at every call.
    """
    cells = [tree for _, tree in executed_cells(namespace)]
    if not (cells and cells[-1].body):
        return [uuid.uuid4().hex]
    definitions: dict[str, list[ast.stmt]] = {}
    for cell in cells:
        in_cell: dict[str, list[ast.stmt]] = {}
        for statement in cell.body:
            for name in assigned_names(statement):
                in_cell.setdefault(name, []).append(statement)
        definitions |= in_cell
    used = list(cells[-1].body)
    for statement in used:  # grows until it holds every definition that is used, directly or not
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                used += [found for found in definitions.pop(node.id, []) if found not in used]
    return [ast.unparse(statement) for statement in used]


def cell_parameters(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Return the variables that the parameters cell assigned when it last ran, and those of papermill's cell.

    A kernel keeps the variable of a line that was deleted. Without those, Run All does what a fresh kernel would.
    """
    own: set[str] = set()
    injected: set[str] = set()
    previous: set[str] = set()
    for source, tree in executed_cells(namespace):
        names = assigned_names(tree)
        # Without its heading, the cell is known by assigning most of what it did before.
        looks_like_it = 2 * len(names & own) > len(own) if own else {"preset", "work_dir"} <= names
        if source.startswith(_INJECTED):
            own, injected = own or previous, names
        elif source.startswith("# Parameters") or looks_like_it:
            own, injected = names, set()
        previous = names
    if not own | injected:
        raise ForgeError("No parameters cell has run. Begin one with the line `# Parameters.`, and run it.")
    return {name: namespace[name] for name in sorted(own | injected) if name in namespace}
