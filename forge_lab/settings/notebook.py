"""The settings that every notebook takes, and reading settings from a notebook's parameters."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from forge_lab.errors import ForgeError
from forge_lab.settings.base import Settings

S = TypeVar("S", bound=Settings)
Preset = Literal["auto", "smoke", "cpu", "gpu"]
Device = Annotated[Literal["auto", "cpu", "cuda"], Field(description="where to compute; ROCm is also cuda")]
Seed = Annotated[int, Field(ge=0, lt=2**63, description="seed for all random choices")]


class NotebookSettings(Settings):
    """How large the work is, where it runs and where its results go."""

    preset: Preset = Field("auto", description="size of the job; auto picks the preset that fits the machine")
    work_dir: Path = Field(
        default_factory=lambda: Path(os.environ.get("FORGE_LAB_WORK_DIR") or "work"),
        description="folder for shards, runs and executed notebooks (default: $FORGE_LAB_WORK_DIR or ./work)",
    )
    seed: Seed = 0
    device: Device = "auto"
    try_your_own: bool = Field(
        True, description="train the variant that ends a notebook; turn off for a sweep"
    )


def read_settings(kind: type[S], parameters: Mapping[str, Any]) -> S:
    """Return those of a notebook's parameters that `kind` declares. `"auto"` leaves one unset, except a `prompt`."""
    declared = {name: value for name, value in parameters.items() if name in kind.model_fields}
    return kind(**{name: value for name, value in declared.items() if name == "prompt" or value != "auto"})


def refuse_misspelt(namespace: Mapping[str, Any]) -> None:
    """Raise `ForgeError` if the parameters cell sets a name that is nearly a setting's, such as `max_step`.

    Such a line would otherwise have no effect. Any other unknown name is taken for the user's own parameter.

    Args:
        namespace: The notebook's `globals()`. They hold the settings classes that it imported, and IPython's
            list of executed cells. The last cell that begins with `# Parameters` is checked: under papermill,
            that is the injected one.
    """
    classes = [kind for kind in namespace.values() if isinstance(kind, type) and issubclass(kind, Settings)]
    known = {name for kind in classes for name in kind.model_fields}
    cell = next((cell for cell in reversed(namespace.get("In", [])) if cell.startswith("# Parameters")), "")
    for name in re.findall(r"^(\w+) *=", cell, re.MULTILINE):
        if name not in known and (nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.85)):
            raise ForgeError(
                f"There is no setting {name}. Did you mean {nearest[0]}? "
                "If it is a parameter of your own, give it a less similar name."
            )
