"""Programs written against a release keep working.

`v1/interface.json` is `describe` of each name that commit 27acae4 documents as public or imports in a notebook.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest

RELEASED = json.loads((Path(__file__).parent / "v1" / "interface.json").read_text())


def find(name):
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute) and hasattr(found, "__path__"):
            importlib.import_module(f"{found.__name__}.{attribute}")
        found = getattr(found, attribute)
    return found


def describe(thing):
    """A settings class's fields, or a callable's parameters. `=` marks a default, and keywords follow `*`."""
    if hasattr(thing, "model_fields"):
        return ["*", *(f"{name}=" for name in thing.model_fields)]
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # a constant, a module or a built-in class
        return []

    def spell(kind):
        return [p.name + "=" * (p.default is not p.empty) for p in parameters if p.kind == kind]

    return [*spell(inspect.Parameter.POSITIONAL_OR_KEYWORD), "*", *spell(inspect.Parameter.KEYWORD_ONLY)]


@pytest.mark.parametrize("module", sorted({name.partition(":")[0] for name in RELEASED}))
def test_each_name_takes_the_arguments_that_it_took(module):
    for name, before in RELEASED.items():
        if not name.startswith(f"{module}:"):
            continue
        now = describe(find(name))
        if before:
            positional = [word.rstrip("=") for word in before[: before.index("*")]]
            assert [word.rstrip("=") for word in now[: len(positional)]] == positional, name
        assert all(word in now or f"{word}=" in now for word in before), name
        assert all(word in before for word in now if word[-1] not in "=*"), f"{name} needs a new argument"
