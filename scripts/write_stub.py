"""Write forge_lab/__init__.pyi, from which editors and type checkers learn each command's keywords.

The keywords are the fields of the settings classes. Run this after you add or change one.
"""

import inspect
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from forge_lab import api

STUB = Path(api.__file__).with_name("__init__.pyi")
HEAD = """# Written by scripts/write_stub.py. Do not edit.
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure
from pandas import DataFrame
from torch import nn

from forge_lab import hardware, migration
from forge_lab.data.shards import Shards
from forge_lab.decoding import Generation
from forge_lab.errors import ForgeError as ForgeError
from forge_lab.lab import Lab as Lab
from forge_lab.recipes.answers import Answers
from forge_lab.recipes.chat import Chat
from forge_lab.recipes.evaluate import Evaluation
from forge_lab.recipes.export import Export
from forge_lab.recipes.llm import LLM as LLM
from forge_lab.recipes.llm import load as load
from forge_lab.training import FitResult

__version__: str
"""


def spell(annotation: Any) -> str:
    """Spell the values that a setting accepts. Text and paths are converted to each other, and text to a list."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return spell(arguments[0])
    if origin is Literal:
        return f"Literal{list(arguments)}"
    if origin in (dict, tuple):
        return "dict[Any, Any] | str" if origin is dict else "Sequence[str | Path] | str"
    if arguments:
        return " | ".join(map(spell, arguments))
    return {str: "str | Path", Path: "str | Path", type(None): "None"}.get(annotation) or annotation.__name__


class _Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def declaration(function: Any) -> str:
    """Return a function's signature and docstring. Defaults are left out, since a run or a recipe may change them."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(
            annotation=_Source(
                each.annotation if isinstance(each.annotation, str) else spell(each.annotation)
            ),
            default=each.empty if each.default is each.empty else _Source("..."),
        )
        for each in signature.parameters.values()
    ]
    signature = signature.replace(
        parameters=parameters, return_annotation=_Source(signature.return_annotation)
    )
    about = str(inspect.getdoc(function)).partition("\n\nFlags:")[0].replace("\n", "\n    ")
    return f'def {function.__name__}{signature}:\n    """{about}"""\n'


def stub() -> str:
    """Return the formatted text of the stub."""
    commands = (each for name, each in vars(api).items() if getattr(each, "__module__", "") == api.__name__)
    text = "\n".join([HEAD, *(declaration(each) for each in commands if not each.__name__.startswith("_"))])
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True).stdout


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
