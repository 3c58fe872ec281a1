"""Training from a notebook in one call: in the kernel or in fresh processes, under a live dashboard."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab import hardware
from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError
from forge_lab.launch.trainers import launch, outcome
from forge_lab.runs import ALIVE, Run, checkpoint_step
from forge_lab.settings import LaunchSettings, TrainSettings
from forge_lab.training import FitResult, fit
from forge_lab.training.any_model import load_model
from forge_lab.training.objectives import as_objective
from forge_lab.training.plan import run_of
from forge_lab.widgets.dashboard import Dashboard

__all__ = ["Fit", "run_jobs", "train"]

Job = Callable[[Any], FitResult]  # takes a run's settings, and calls `fit` with them
_TRAINED_IN = (
    "_forge_lab_trained_in"  # set on each module, so that a copy or a wrapper of the model has it too
)
_left_in_background: dict[Path, TrainSettings] = {}  # single runs at which this kernel has paused


class _InBackground(Exception):
    """Ends Run All at the training cell, because the cells below it need the trained model."""

    def _render_traceback_(self) -> list[str]:
        return [
            "The cells below wait for the result. Once training has ended, run the cells from this one on."
        ]


_InBackground.__name__ = "SystemExit"  # papermill stops at an exception of this name, and reports success


class Fit:
    """A job for `run_jobs` that trains an objective which exists already. The arguments are those of `fit`."""

    def __init__(self, objective: nn.Module, data: TrainingData, **options: Any) -> None:
        self.objective, self.data, self.options = as_objective(objective), data, options

    def __call__(self, settings: TrainSettings) -> FitResult:
        return fit(self.objective, self.data, settings, **self.options)


def train(
    objective: nn.Module,
    data: TrainingData,
    settings: TrainSettings,
    launching: LaunchSettings | None = None,
    **options: Any,
) -> FitResult:
    """Call `fit(objective, data, settings, **options)` under a live dashboard, where `launching` says.

    Fresh processes get a copy of the objective and the data as they are now, with any class or function that the
    notebook defined. Either way the model holds the trained weights afterwards. `run_jobs` has the rest.
    """
    [result] = run_jobs([(Fit(objective, data, **options), settings)], launching)
    return result


def run_jobs(
    jobs: Sequence[tuple[Job, TrainSettings]], launching: LaunchSettings | None = None
) -> list[FitResult]:
    """Train runs one after another under one live dashboard, and return their results.

    It returns only when every run has a result, so later cells need no check. While detached runs are training, it
    ends the cell and Run All. An interrupt saves the current run. A single run then returns its result, and a series
    raises `ForgeError`, since its runs would no longer be comparable.

    Args:
        jobs: Each run's job and settings. A job is a `Fit`, or a function of the settings that builds a model and
            returns what `fit` does. Prefer a function for a large model, which is then built only where it trains.
        launching: How many processes to use, and whether to detach them. The default trains in this process.
    """
    launching = launching or LaunchSettings()
    runs = [run_of(settings) for _, settings in jobs]
    for (job, _), run in zip(jobs, runs, strict=True):
        _check_starting_weights(job, run)
    results: list[FitResult | None] = []
    with Dashboard(*(run.path for run in runs), stay_live=launching.detach):
        for (job, settings), run, before in zip(jobs, runs, [None, *runs], strict=False):
            results.append(result := _run_job(job, settings, launching, before))
            if result is None and not launching.detach:
                raise ForgeError(
                    f"{run.name} stopped before its first step. Run this cell again to start it."
                )
            if result and (result.state == "stopped" or result.interrupted) and len(jobs) > 1:
                raise ForgeError(
                    f"{run.name} stopped at step {result.step}, and nothing after it has run. "
                    "Run this cell again to continue."
                )
    ended = [result for result in results if result]
    if len(ended) < len(jobs):
        if len(jobs) == 1:
            _left_in_background[runs[0].path] = jobs[0][1]
        print("Training was left to the background, so there is no result yet.")
        raise _InBackground
    print(*ended, sep="\n")
    return ended


def _run_job(job: Job, settings: TrainSettings, how: LaunchSettings, before: Run | None) -> FitResult | None:
    """Run one job, after the run `before` if that is alive. Return None if it has no result yet."""
    run = run_of(settings)
    try:
        if how.in_process:
            return job(settings)
        # After the stop button, the reader wants the result first, as after an interrupt.
        was_awaited = _left_in_background.pop(run.path, None) == settings
        if was_awaited and run.status()["state"] == "stopped" and (result := outcome(run.path)):
            print(f"{run.name} was stopped. To go on training it, run this cell once more.")
        else:
            result = launch(job, settings, how, after=before.path if before else None, attach=True)
        if result and isinstance(job, Fit):
            load_model(job.objective.model, result.checkpoint)
            job.objective.to(hardware.pick_device(settings.device))
        return result
    finally:
        has_trained = run.checkpoints() or (how.in_process and run.status().get("step"))
        if isinstance(job, Fit) and has_trained:
            for module in _trainable_modules(job):
                setattr(module, _TRAINED_IN, run.path.name)


def _check_starting_weights(job: Job, run: Run) -> None:
    """Say when a checkpoint will replace the model's weights, and refuse a new run from another run's."""
    if checkpoints := run.checkpoints():
        if run.status()["state"] not in ALIVE:
            print(
                f"{run.name} has a checkpoint at step {checkpoint_step(checkpoints[-1])}, and its weights are used. "
                f"To train a changed model, choose a new {run.chosen_by}."
            )
    elif isinstance(job, Fit):
        for module in _trainable_modules(job):
            if earlier := vars(module).get(_TRAINED_IN):
                raise ForgeError(
                    f"This model was trained in the run {earlier}, and {run.name} would start from those weights. "
                    "Run the cell that builds the model again. To start from trained weights on purpose, set init."
                )


def _trainable_modules(job: Fit) -> list[nn.Module]:
    """Return the modules with trainable parameters. A frozen teacher, trained in another run, is left out."""
    return [
        module
        for module in job.objective.modules()
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
    ]
