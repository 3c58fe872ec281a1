"""Where the notebooks find each other's results."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from forge_lab.settings import NotebookSettings


@dataclass(frozen=True)
class Workspace:
    """A work folder and the preset in force. Each preset has its own shards and runs."""

    path: Path
    preset: str
    seed: int = 0

    @classmethod
    def open(cls, settings: NotebookSettings) -> Workspace:
        """Settle `preset="auto"` for this machine."""
        preset = settings.preset
        if preset == "auto":
            from forge_lab.hardware import pick_device, pick_preset  # `convert` alone needs no torch

            preset = pick_preset(pick_device(settings.device))
        return cls(settings.work_dir, preset, settings.seed)

    @property
    def shards_dir(self) -> Path:
        return self.path / "shards" / self.preset

    def run_dir(self, name: str) -> Path:
        """The folder of the run with this label, which may be any text."""
        return self.path / "runs" / self.preset / re.sub(r"[^\w=+.-]|^\.", "_", name)
