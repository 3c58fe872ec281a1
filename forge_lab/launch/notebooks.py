"""Finding the notebooks that ship with the package, and checking parameters against them."""

import ast
import contextlib
import json
import pkgutil
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from forge_lab.errors import ForgeError, first_line, suggestion
from forge_lab.settings import Settings
from forge_lab.settings.base import combine
from forge_lab.settings.cells import assigned_names
from forge_lab.settings.notebook import read_settings
from forge_lab.storage import check_types, read_json

_PACKAGE = Path(__file__).parent.parent
_UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)  # what `ast` raises


def shipped_notebooks() -> list[Path]:
    """Return the numbered notebooks in the wheel or, for an editable install, in the checkout."""
    folder = _PACKAGE / "_notebooks" if (_PACKAGE / "_notebooks").is_dir() else _PACKAGE.parent / "notebooks"
    return sorted(folder.glob("[0-9][0-9]_*.ipynb"))


def copy_notebooks(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks into `folder` without overwriting any. Return the copied files and the skipped ones."""
    folder.mkdir(parents=True, exist_ok=True)
    copied, kept = [], []
    for source in shipped_notebooks():
        if (target := folder / source.name).exists():
            kept.append(target)
        else:
            copied.append(shutil.copyfile(source, target))
    return copied, kept


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """Resolve each name: `all`, a path, or a number. A copy in the current folder replaces a shipped notebook."""
    series = [Path(path.name) if Path(path.name).is_file() else path for path in shipped_notebooks()]
    found: list[Path] = []
    for name in names:
        if name == "all":
            found += series
        elif Path(name).is_file():
            found.append(Path(name))
        elif matches := [path for path in series if name.zfill(2) in (path.name[:2], path.stem, path.name)]:
            found += matches
        else:
            known = ["all", *(path.stem for path in series)]
            raise ForgeError(f"{name} is neither a file nor a notebook's number. {suggestion(name, known)}")
    return list(dict.fromkeys(found))


def collect_parameters(pairs: Iterable[Sequence[Any]]) -> dict[str, Any]:
    """Return pairs of name and value as parameters. A repeated name is treated as a repeated flag is."""
    parameters: dict[str, Any] = {}
    for spelt, value in pairs:
        name = spelt.replace("-", "_")
        parameters[name] = combine(name, parameters.get(name, value), value)
    return parameters


class _Loader(yaml.BaseLoader):
    """Reads every value as text. Unlike PyYAML's own loaders, it never drops the value of a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            mapping.clear()
            for key, value in ([self.construct_object(part, deep) for part in pair] for pair in node.value):
                mapping[key] = combine(key, mapping.get(key, value), value)
        return mapping


def read_parameter_file(path: Path) -> dict[str, Any]:
    """Read parameters from YAML or JSON. Values stay text, so that `no`, `007` and `1.10` can be names."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader) or {}
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise ForgeError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ForgeError(f"{path} should hold one `name: value` line for each parameter.")
    check_types(path, content, {}, "Nest its values less deeply.")
    return {name: "null" if value in ("", "~") else value for name, value in content.items()}


def assign_parameters(notebooks: Sequence[Path], given: Mapping[str, Any]) -> dict[Path, dict[str, Any]]:
    """Give each notebook the parameters that it has. Raises on a name that none has, or on a bad value."""
    assigned: dict[Path, dict[str, Any]] = {}
    known = {"work_dir"}  # always allowed: it sets where the executed copies go
    for path in notebooks:
        classes, cell = read_notebook(path)
        declared = {name for kind in classes for name in kind.model_fields}
        names = _parameter_names(cell, path) | declared  # the cell lists only the most used settings
        known |= names
        values = {name: value for name, value in given.items() if name in names}
        for kind in classes:
            read_settings(kind, values)
        # Settings classes convert their own values from text. Other parameters are converted here.
        assigned[path] = {
            name: value if name in declared else _literal(value) for name, value in values.items()
        }
    for name in given.keys() - known:
        hint = suggestion(name, known)
        raise ForgeError(
            f"There is no parameter {name} in {', '.join(path.stem for path in notebooks)}. {hint}"
        )
    return assigned


def read_notebook(path: Path) -> tuple[list[type[Settings]], str]:
    """Return the settings classes that a notebook's metadata names, and the code of its parameters cell."""
    from papermill.iorw import load_notebook_node

    read_json(path, "Give the path of a notebook.")
    try:
        notebook = load_notebook_node(str(path))
        names = notebook.metadata.get("forge_lab", {}).get("settings", [])
        cells = [(cell.cell_type, "".join(cell.source), list(cell.metadata.tags)) for cell in notebook.cells]
        code = next((source for _, source, tags in cells if "parameters" in tags), "")
        names = [name if "." in name else f"forge_lab.settings.{name}" for name in names]
    except Exception as error:  # nbformat raises nearly anything for JSON of another shape
        raise ForgeError(
            f"{path} is not a notebook ({first_line(error)}). Give the path of an .ipynb file."
        ) from None
    return [_settings_class(name, path) for name in names], code


def _settings_class(name: str, notebook: Path) -> type[Settings]:
    """Import a settings class by its full name."""
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if isinstance(kind := pkgutil.resolve_name(name), type) and issubclass(kind, Settings):
            return kind
    raise ForgeError(
        f"The metadata of {notebook} names {name}, which is not a settings class. "
        "Correct it, or get a current notebook with `forge-lab init` in a new folder."
    )


def _parameter_names(cell: str, path: Path) -> set[str]:
    """Return the names that a parameters cell assigns."""
    try:
        tree = ast.parse("\n".join(line for line in cell.splitlines() if not line.startswith(("%", "!"))))
    except _UNPARSABLE as error:
        raise ForgeError(f"The parameters cell of {path} is not valid Python: {first_line(error)}.") from None
    return assigned_names(tree)


def _literal(value: Any) -> Any:
    """Convert text to the bool, None, number, list or dict that it spells, for a parameter with no declared type."""
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    words = {"true": True, "false": False, "none": None, "null": None}
    if value.lower() in words:
        return words[value.lower()]
    if re.fullmatch(r"-?[1-9]\d*[eE]\+?\d\d?", value):
        return int(float(value))
    with contextlib.suppress(*_UNPARSABLE):
        if isinstance(parsed := ast.literal_eval(value), (int, float, list, dict)):
            json.dumps(parsed)  # papermill stores it in the notebook's metadata
            return parsed
    return value
