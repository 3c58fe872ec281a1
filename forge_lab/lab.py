"""What a notebook opens with: its parameters, its work folder, and training under a live dashboard."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from IPython.core.getipython import get_ipython
from IPython.display import display
from torch import nn

from forge_lab import hardware, notebook
from forge_lab.data import Shards, TrainingData
from forge_lab.errors import ForgeError
from forge_lab.models.interface import Builder
from forge_lab.recipes import any_job, preset_data, pretrain, qat, tune
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import (
    ConvertSettings,
    LaunchSettings,
    NotebookSettings,
    PretrainSettings,
    QatSettings,
    Settings,
    TrainSettings,
    TuneSettings,
)
from forge_lab.settings.cells import cell_parameters
from forge_lab.settings.notebook import read_settings
from forge_lab.training import FitResult
from forge_lab.widgets.display import settings_table

if TYPE_CHECKING:
    from pandas import DataFrame

S = TypeVar("S", bound=Settings)
T = TypeVar("T", PretrainSettings, QatSettings, TuneSettings)
# What to train in a run: a model with its data, or a function that takes the run's settings and calls `fit`.
Trainable = tuple[nn.Module, TrainingData] | Callable[[Any], FitResult]


class Lab:
    """A notebook's parameters, and the jobs that they describe.

    In a notebook, use `Lab.from_parameters()`. Elsewhere, give the parameters as keywords: `Lab(preset="smoke")`.
    A value of `"auto"` leaves a setting to the run being resumed, else to the preset, else to its default.

    Attributes:
        notebook: The settings that every notebook has: `preset`, `work_dir`, `seed`, `device` and `try_your_own`.
    """

    def __init__(self, /, **parameters: Any) -> None:
        self._parameters = parameters
        self._read: dict[type[Settings], Settings] = {}
        self.notebook = self.settings(NotebookSettings)

    @classmethod
    def from_parameters(cls) -> Lab:
        """Read the notebook's parameters cell and the cell that papermill adds to it, and no other variable."""
        if not (shell := get_ipython()):
            raise ForgeError("This is not a notebook. Give the parameters as keywords: Lab(preset='cpu').")
        return cls(**cell_parameters(shell.user_ns))

    @cached_property
    def workspace(self) -> Workspace:
        """The work folder, with the preset's shards and runs. Opened late, since an `auto` preset needs the GPU."""
        return Workspace.open(self.notebook)

    @property
    def preset(self) -> str:
        """The preset in force: `smoke`, `cpu` or `gpu`."""
        return self.workspace.preset

    @property
    def device(self) -> torch.device:
        """The device that the `device` parameter chooses."""
        return hardware.pick_device(self.notebook.device)

    @property
    def launching(self) -> LaunchSettings:
        """The `nproc` and `detach` parameters, which every training method follows."""
        return self.settings(LaunchSettings)

    def settings(self, kind: type[S]) -> S:
        """Return the parameters that the settings class `kind` declares.

        A name that is nearly one of them, such as `max_step`, is refused, since it would have no effect. Any other
        unknown name is taken for a parameter of your own.
        """
        known = set(kind.model_fields).union(*(read.model_fields for read in self._read))
        for name in self._parameters:
            if name not in known and (nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.85)):
                raise ForgeError(
                    f"There is no setting {name}. Did you mean {nearest[0]}? "
                    "If it is a parameter of your own, give it a less similar name."
                )
        self._read[kind] = settings = read_settings(kind, self._parameters)
        return settings

    def show(self, *settled: Settings) -> None:
        """Display a table of the `settled` settings, followed by all others that have been read."""
        display(settings_table(*settled, *self._read.values()))

    def shards(
        self, data_dir: Path | None = None, source: str | None = None, settings: ConvertSettings | None = None
    ) -> Shards:
        """Return the text shards that notebooks train on, converting `source` or the preset's text if need be."""
        return preset_data.preset_shards(self.workspace, data_dir, source, settings)

    def instructions(self, text: Shards | None = None, source: str | None = None) -> Shards:
        """Return labelled shards of `source` or of the preset's instructions, with the tokenizer of `text`."""
        return preset_data.preset_instructions(self.workspace, text, source)

    def pretrain(self) -> TrainingJob[PretrainSettings]:
        """Settle the parameters as those of `forge-lab pretrain`, show them, and return the job."""
        return self.job(pretrain.resolve(self.settings(PretrainSettings), self.workspace))

    def qat(self) -> TrainingJob[QatSettings]:
        """Settle the parameters as those of `forge-lab qat`, show them, and return the job."""
        return self.job(qat.resolve(self.settings(QatSettings), self.workspace))

    def tune(self, **changes: Any) -> TrainingJob[TuneSettings]:
        """Settle the parameters and `changes`, such as a `reward`, as those of `forge-lab tune`, and return the job."""
        return self.job(tune.resolve(self.settings(TuneSettings).replace(**changes), self.workspace))

    def job(self, settings: T) -> TrainingJob[T]:
        """Show settings that are settled already, and return their job."""
        job = TrainingJob(settings)
        self.show(job.settings, self.launching)
        return job

    def train(
        self, model: nn.Module, data: TrainingData, settings: TrainSettings, **options: Any
    ) -> FitResult:
        """Train a model or an objective under a live dashboard. `options` go to `fit`.

        With `nproc` or `detach`, a copy trains in fresh processes, and its weights are then loaded into `model`.
        """
        [result] = self.run_jobs([(_RecipeFit(model, data, **options), settings)])
        return result

    def run_jobs(self, jobs: Sequence[tuple[Trainable, TrainSettings]]) -> list[FitResult]:
        """Train runs one after another under one dashboard, as `forge_lab.notebook.run_jobs` describes."""
        return notebook.run_jobs([(_as_job(job), settings) for job, settings in jobs], self.launching)

    def sweep(self, settings: TrainSettings, vary: Mapping[str, Any], steps: int | None = None) -> DataFrame:
        """Sweep the run in `settings` over `vary` and the preset's seeds, as `forge_lab.notebook.sweep` describes."""
        return notebook.sweep(settings, vary, self.workspace, self.launching, steps)

    def train_variants(
        self, jobs: Mapping[str, Trainable], settings: TrainSettings, steps: int | None = None
    ) -> list[FitResult]:
        """Train labelled variants once each, as `forge_lab.notebook.train_variants` describes."""
        labelled = {label: _as_job(job) for label, job in jobs.items()}
        return notebook.train_variants(labelled, settings, self.workspace, self.launching, steps)


class TrainingJob(Generic[T]):
    """A pretraining, QAT or tuning job whose `settings` are settled. Its data is loaded once."""

    def __init__(self, settings: T) -> None:
        self.settings: T = settings
        self._data: dict[str, TrainingData] = {}  # its own, and the latest other run's
        if isinstance(settings, TuneSettings):  # its length follows from its data
            self.settings = tune.schedule(settings, self.data())

    def data(self, settings: T | None = None) -> TrainingData:
        """Return the training and validation examples.

        Args:
            settings: Those of another run. With another seed, its examples come in another order.
        """
        own, key = any_job.data_key(self.settings), any_job.data_key(settings := settings or self.settings)
        if key not in self._data:
            self._data = {name: data for name, data in self._data.items() if name == own}
            self._data[key] = any_job.recipe_of(settings).load_data(settings)
        return self._data[key]

    def model(self, settings: T | None = None, build: Builder | None = None) -> Any:
        """Build the model to train. For QAT this is the objective, which holds the `model` and any teacher.

        Args:
            settings: Those of another run, such as a variant's.
            build: Builds a model of your own, as in `forge_lab.pretrain`.
        """
        return any_job.build_model(settings or self.settings, self.data(settings), build)

    def fit(self, model: nn.Module, settings: T) -> FitResult:
        """Train a model or an objective on the job's data, in this process and without a dashboard."""
        return any_job.train(model, self.data(settings), settings)

    def run(self, settings: T, build: Builder | None = None) -> FitResult:
        """Build the model and train it. Given to `run_jobs` or `sweep`, it is built only where it trains."""
        return self.fit(self.model(settings, build), settings)


class _RecipeFit(notebook.Fit):
    """Trains as the command of the settings does."""

    def __call__(self, settings: TrainSettings) -> FitResult:
        return any_job.train(self.objective, self.data, settings, **self.options)


def _as_job(job: Trainable) -> Callable[[Any], FitResult]:
    return _RecipeFit(*job) if isinstance(job, tuple) else job
