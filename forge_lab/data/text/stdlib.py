"""The embedded corpus: the source of the standard library of the Python that is running."""

import ast
import os
import sysconfig
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

from forge_lab.data.text.records import Conversation, Turn

# Folders to skip: third-party packages, tests that not every Python ships, and generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def stdlib_files() -> list[Path]:
    """List the .py files of the running Python's standard library, in a fixed order."""
    files: list[Path] = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        files += [Path(folder, name) for name in sorted(names) if name.endswith(".py")]
    return files


def function_pairs(source: str) -> Iterator[Conversation]:
    """Yield a conversation for each function in `source`: its docstring is the task, and its code the answer."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes in old modules
        tree = ast.parse(source)
    lines = source.split("\n")
    functions = [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    for node in sorted(functions, key=lambda node: node.lineno):
        docstring, first = ast.get_docstring(node), node.body[0]
        if (
            docstring
            and len(node.body) > 1
            and node.lineno < first.lineno <= (first.end_lineno or 0) < node.body[1].lineno
        ):
            code = lines[node.lineno - 1 : first.lineno - 1] + lines[first.end_lineno : node.end_lineno]
            task = f"Write the Python function `{node.name}`.\n{docstring}".encode(
                errors="backslashreplace"
            ).decode()
            yield [Turn("user", task), Turn("assistant", textwrap.dedent("\n".join(code)), trained=True)]
