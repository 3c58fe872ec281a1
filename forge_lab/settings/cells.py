"""The cells that a notebook's kernel has run, and the parameters that they set."""

import ast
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
