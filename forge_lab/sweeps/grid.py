"""The grid of a sweep: its combinations of values, their labels, and a folder for each."""

import itertools
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab.errors import ForgeError, suggestion
from forge_lab.keys import hide_keys, storable
from forge_lab.recipes import llm
from forge_lab.recipes.workspace import safe_name
from forge_lab.run_list import NOT_COMPARED, format_setting
from forge_lab.runs import runs_under
from forge_lab.settings import TrainSettings

MOST_RUNS = 1000
LONGEST_VALUE = 40  # bytes of one value in a folder's name
CODE = ("build", "loss", "optimizer")  # these take a function or a class


def combinations(
    vary: Mapping[str, Any], kind: type[TrainSettings], code: Iterable[str]
) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Return each combination of values twice: as it is named, and as it is given to the job.

    Seeds change slowest, so that an unfinished sweep has every group. `code` lists the names that are no settings.
    """
    if not (isinstance(vary, Mapping) and vary):
        raise ForgeError(
            'vary takes the values of each setting, such as {"max_lr": [1e-3, 4e-3], "seed": [0, 1]}.'
        )
    known = {*kind.model_fields, *code} - NOT_COMPARED
    for name in vary.keys() - known:
        raise ForgeError(f"{name} cannot be varied. {suggestion(str(name), known)}")
    axes = {name: _axis(name, vary[name], kind) for name in sorted(vary, key=lambda name: name != "seed")}
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise ForgeError(f"The grid has {count:,} runs, and a sweep takes {MOST_RUNS:,}. Vary fewer values.")
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return [
        ({name: point[name][0] for name in vary}, {name: point[name][1] for name in vary}) for point in points
    ]


def run_dirs(folder: Path, points: list[dict[str, Any]]) -> list[Path]:
    """Return the folder for each combination of values. A run that has those values already keeps its folder.

    It may have got one as a default, before that setting was varied.
    """
    earlier = {}
    for run in runs_under(folder):
        if run.path.parent == folder and (entry := run.sweep_entry()):
            settings = run.settings() or run.launched_job().get("settings", {})
            earlier[run.path] = (entry["values"].keys(), settings | entry["values"])

    def folder_for(values: dict[str, Any]) -> Path:
        for path, (varied, has) in earlier.items():
            if varied <= values.keys() and all(has.get(name) == value for name, value in values.items()):
                return path
        name = ",".join(f"{name}={_in_name(value)}" for name, value in values.items())
        return folder / (name if len(name.encode()) <= 200 else _shortened(name, name, 200))

    paths = [folder_for(storable(values)) for values in points]
    if len({str(path).casefold() for path in paths}) < len(paths):  # some file systems ignore case
        raise ForgeError(
            "Two runs would get the same folder. Give each value once, and give each its own name."
        )
    return paths


def take_code(given: dict[str, Any]) -> dict[str, Any]:
    """Take the user's functions and classes out of a run's values, which leaves its settings."""
    return {name: given.pop(name) for name in CODE if _is_code(name, given)}


def _axis(name: str, values: Any, kind: type[TrainSettings]) -> list[tuple[Any, Any]]:
    """Return the label and the value of each choice for one name. A plain value, once converted, is its own label."""
    if isinstance(values, str | Path) or not isinstance(values, Iterable):
        raise ForgeError(f"To vary {name}, give a list of values, or a dict of names and values.")
    if isinstance(values, Mapping):
        axis = [(str(label), value) for label, value in values.items()]
    else:
        listed = itertools.islice(values.tolist() if hasattr(values, "tolist") else values, MOST_RUNS + 1)
        axis = [(_label(name, value, kind), value) for value in listed]
    labels = [label for label, _ in axis]
    if not labels or any(labels.count(label) > 1 for label in labels):
        raise ForgeError(f"To vary {name}, give at least one value, and each only once.")
    return axis


def _label(name: str, value: Any, kind: type[TrainSettings]) -> Any:
    if not (_is_code(name, {name: value}) or isinstance(value, llm.LLM | nn.Module)):
        converted = kind(**{name: value}).model_dump(mode="json")[name]
        return str(Path(converted).resolve()) if name == "data_dir" and converted else converted
    if value is not None and not getattr(value, "__name__", "").isidentifier():
        raise ForgeError(
            f'A value of {name} has no name. Give a dict, such as {{"baseline": None, "mine": ...}}.'
        )
    return value and value.__name__


def _is_code(name: str, given: Mapping[str, Any]) -> bool:
    """Return whether `given` has a function or class for `name`, or None in place of one."""
    if name not in CODE or name not in given or (name == "optimizer" and isinstance(given[name], str)):
        return False
    if given[name] is not None and (isinstance(given[name], nn.Module) or not callable(given[name])):
        raise ForgeError(f"{name} takes a function or a class, and was given a {type(given[name]).__name__}.")
    return True


def _in_name(value: Any) -> str:
    """Spell a value for a folder's name. One that does not fit as it is gets a checksum."""
    text = hide_keys(repr(value) if isinstance(value, float) else format_setting(value))
    is_plain = safe_name(text) == text and len(text.encode()) <= LONGEST_VALUE
    return text if is_plain else _shortened(safe_name(text.rpartition("/")[2]), text, LONGEST_VALUE)


def _shortened(readable: str, whole: str, size: int) -> str:
    start = readable.encode()[: size - 9].decode(errors="ignore")
    return f"{start}@{zlib.crc32(whole.encode(errors='surrogatepass')):08x}"
