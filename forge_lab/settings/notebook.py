"""The settings that every notebook takes, and reading settings from a notebook's parameters."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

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
    try_your_own: bool = Field(True, description="train the sweeps that end a notebook")


def read_settings(kind: type[S], parameters: Mapping[str, Any]) -> S:
    """Return those of a notebook's parameters that `kind` declares. `"auto"` leaves one unset, except a `prompt`."""
    declared = {name: value for name, value in parameters.items() if name in kind.model_fields}
    return kind(**{name: value for name, value in declared.items() if name == "prompt" or value != "auto"})
