"""The settings that every notebook takes."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from forge_lab.settings.base import Settings

Preset = Literal["auto", "smoke", "cpu", "gpu"]
Device = Annotated[Literal["auto", "cpu", "cuda"], Field(description="where to compute; ROCm is also cuda")]
Seed = Annotated[int, Field(ge=0, lt=2**63, description="seed of everything that is drawn at random")]


class NotebookSettings(Settings):
    """How large the work is, where it runs and where its results go."""

    preset: Preset = Field("auto", description="size of the work; auto picks the one that fits the machine")
    work_dir: Path = Field(
        default_factory=lambda: Path(os.environ.get("FORGE_LAB_WORK_DIR") or "work"),
        description="folder for shards, runs and executed notebooks (default: $FORGE_LAB_WORK_DIR or ./work)",
    )
    seed: Seed = 0
    device: Device = "auto"
