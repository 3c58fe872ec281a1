"""The work folder, in which the notebooks find each other's shards and runs."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from forge_lab.runs import Run, name_runs_in
from forge_lab.settings import NotebookSettings, TrainSettings
from forge_lab.storage import read_json, write_json

T = TypeVar("T", bound=TrainSettings)
LONGEST_FILE_NAME = 255  # bytes
NAME_FILE = "name.json"


@dataclass(frozen=True)
class Workspace:
    """A work folder and the preset in force. Each preset has its own shards and runs."""

    path: Path
    preset: str
    seed: int = 0
    try_your_own: bool = True

    @classmethod
    def open(cls, settings: NotebookSettings) -> Workspace:
        """Return the workspace of `settings`, with an `auto` preset resolved. Run names then refer to its runs."""
        preset = settings.preset
        if preset == "auto":
            from forge_lab.hardware import pick_device, pick_preset  # `convert` alone needs no torch

            preset = pick_preset(pick_device(settings.device))
        name_runs_in(settings.work_dir / "runs" / preset)
        return cls(settings.work_dir, preset, settings.seed, settings.try_your_own)

    @property
    def shards_dir(self) -> Path:
        """The default folder of the preset's text shards."""
        return self.path / "shards" / self.preset

    def run_dir(self, name: str) -> Path:
        """Return the folder of the run with this name, which may be any text. No two names share one.

        The folder is named like the run where that is safe and free. Otherwise a hash of the name is added.
        """
        readable = safe_name(name)
        runs = self.path / "runs" / self.preset
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
        plain, hashed = runs / readable, runs / f"{readable[:50]}@{digest}"  # no readable name has an @
        if not name or len(readable.encode()) > LONGEST_FILE_NAME or hashed.exists():
            return hashed
        if not plain.exists():
            return plain if readable == name else hashed
        # A folder without a hash, such as a_b, may belong to the run "a b".
        return plain if _run_name_of(plain) in (name, None) else hashed

    def sweep_dir(self, name: str) -> Path:
        """Return the folder of a notebook's sweep. It is apart from the runs, whose list it would crowd."""
        return (self.path / "sweeps" / self.preset / safe_name(name)).resolve()

    def with_run_dir(self, settings: T, name: str) -> T:
        """Return `settings`, with the folder of the run `name` if they have no `run_dir`."""
        return settings if settings.run_dir else settings.replace(run_dir=self.run_dir(name))

    def group_dir(self, name: str) -> Path:
        """Create and return a folder for several runs, named as `run_dir` would. It records `name` in a file."""
        folder = self.run_dir(name)
        if not (folder / NAME_FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / NAME_FILE, {"name": name})
        return folder


def safe_name(name: str) -> str:
    """Replace each character that is unsafe in a file name. The length stays the same."""
    return re.sub(r"[^\w=+.-]|^\.", "_", name)


def _run_name_of(folder: Path) -> str | None:
    """Return the name that a folder was made for. None for a group of runs that records none."""
    if (folder / NAME_FILE).is_file():
        return read_json(folder / NAME_FILE).get("name")
    run = Run(folder)
    started = run.record() or run.launched_job()
    if not started and any(folder.glob("*/run.json")):
        return None
    # Find the name as it is spelt on the disk, because some file systems ignore case.
    spelt = next((path.name for path in folder.parent.iterdir() if path.name == folder.name), None) or next(
        path.name for path in folder.parent.iterdir() if path.exists() and path.samefile(folder)
    )
    label = started.get("settings", {}).get("run_name") or ""
    # A notebook may add a suffix to run_name, such as _lora.
    return label + spelt[len(label) :] if spelt.startswith(safe_name(label)) else spelt
