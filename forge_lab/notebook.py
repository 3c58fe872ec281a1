"""Training from a notebook in one call: in the kernel or in fresh processes, under a live dashboard."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionResult
from IPython.display import display
from torch import nn

from forge_lab import hardware, presets
from forge_lab.comparison.tables import Listing
from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError
from forge_lab.feedback.rewards import load_reward
from forge_lab.launch.queue import cards_for, run_queue
from forge_lab.launch.trainers import outcome, run_job
from forge_lab.models import as_model
from forge_lab.models.custom_code import describe_values
from forge_lab.recipes import any_job, origins
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import ALIVE, NOT_FINITE, Run, checkpoint_step, run_of
from forge_lab.settings import LaunchSettings, TrainSettings, TuneSettings
from forge_lab.settings.cells import cell_code
from forge_lab.sweeps import grid
from forge_lab.sweeps.trials import Trial, blaming, checked, pending
from forge_lab.training import FitResult, fit
from forge_lab.training.objectives import as_objective
from forge_lab.widgets.dashboard import Dashboard
from forge_lab.widgets.display import Table

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["Fit", "run_jobs", "sweep", "train", "train_variants"]

Job = Callable[[Any], FitResult]  # takes a run's settings, and calls `fit` with them
# An attribute that names the run a model was trained in. Every module gets it, so copies and wrappers keep it.
_TRAINED_IN = "_forge_lab_trained_in"
_left_in_background: dict[Path, TrainSettings] = {}  # single runs at which this kernel has paused


class _EndRunAll(Exception):
    """Ends Run All at a training cell that has no result. It shows its message in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return list(self.args)

    def __str__(self) -> str:
        return ""  # papermill takes any text for an exit status, and reports a failure


_EndRunAll.__name__ = "SystemExit"  # papermill stops at an exception of this name, and reports success


class Fit:
    """A job for `run_jobs` that trains an objective which exists already. The arguments are those of `fit`."""

    def __init__(self, objective: nn.Module, data: TrainingData, **options: Any) -> None:
        self.objective, self.data, self.options = as_objective(objective), data, options

    def __call__(self, settings: TrainSettings) -> FitResult:
        return fit(self.objective, self.data, settings, **self.options)

    def _refuse_trained_weights(self, run: Run) -> None:
        """Raise `ForgeError` if a new run would start from a model that another run has trained."""
        for module in self._trainable_modules():
            if (earlier := vars(module).get(_TRAINED_IN)) and not run.checkpoints():
                raise ForgeError(
                    f"This model was trained in the run {earlier}, and {run.name} would start from those weights. "
                    "Run the cell that builds the model again. To start from trained weights on purpose, set init."
                )

    def _mark_trained(self, run: Run) -> None:
        for module in self._trainable_modules():
            setattr(module, _TRAINED_IN, run.path.name)

    def _trainable_modules(self) -> Iterator[nn.Module]:
        """Yield the modules with trainable parameters. A frozen teacher, trained in another run, is left out."""
        for module in self.objective.modules():
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
                yield module


def train(
    objective: nn.Module,
    data: TrainingData,
    settings: TrainSettings,
    launching: LaunchSettings | None = None,
    **options: Any,
) -> FitResult:
    """Call `fit(objective, data, settings, **options)` under a live dashboard, and return its result.

    With `launching`, training can run in fresh processes. They get a copy of the objective and the data, including
    any class or function that the notebook defined, and the trained weights are then loaded into the model here.
    See `run_jobs` for detached runs and interrupts.
    """
    [result] = run_jobs([(Fit(objective, data, **options), settings)], launching)
    return result


def run_jobs(
    jobs: Sequence[tuple[Job, TrainSettings]], launching: LaunchSettings | None = None
) -> list[FitResult]:
    """Train runs one after another under one live dashboard, and return their results.

    It returns only when every run has ended. While detached runs are still training, it ends the cell and Run All
    instead. An interrupt saves the current run. A single run then returns its result, and Run All ends after
    the cell. A series raises `ForgeError`, since its runs would no longer be comparable.

    Args:
        jobs: Each run's job and settings. A job is a `Fit`, or a function of the settings that builds a model and
            returns what `fit` does. Prefer a function for a large model, which is then built only where it trains.
        launching: How many processes to use, and whether to detach them. The default trains in this process.
    """
    for _, settings in jobs:
        run = run_of(settings)
        if (checkpoints := run.checkpoints()) and run.status()["state"] not in ALIVE:
            print(
                f"{run.name} has a checkpoint at step {checkpoint_step(checkpoints[-1])}, and its weights are used. "
                f"To train a changed model, choose a new {run.chosen_by}."
            )
    return _run_in_turn(jobs, launching or LaunchSettings())


def sweep(
    settings: TrainSettings,
    vary: Mapping[str, Any],
    workspace: Workspace,
    launching: LaunchSettings | None = None,
    steps: int | None = None,
) -> DataFrame:
    """Sweep the run in `settings` over `vary` and the preset's seeds, under one dashboard. Show and return the table.

    The sweep's folder ends in a hash of the settings. If code is varied, it also covers the calling cell and the
    notebook's definitions that it uses, so an edit starts new runs. If the notebook's `try_your_own` is off, nothing is
    trained and Run All ends here. A diverged run is marked in the table, and any other error is raised.

    Args:
        settings: The settled settings of the run that is varied.
        vary: As in `forge_lab.sweep`. `variant` also takes named functions, which get a run's settings and call `fit`.
        workspace: The work folder.
        launching: How many processes each run has, and whether to detach them. Several GPUs are shared out.
        steps: Train this many steps, on a schedule shortened to fit. By default, as many as the run in `settings` has.
    """
    how = launching or LaunchSettings()
    seeds = range(settings.seed, settings.seed + presets.SEEDS[workspace.preset])
    points = grid.combinations(
        {**vary, "seed": vary.get("seed", seeds)}, type(settings), (*grid.CODE, "variant")
    )
    has_code = "reward" in vary or any(callable(value) for _, given in points for value in given.values())
    identity = [sorted(vary.keys() - {"seed"}), has_code and _cell_code()]
    shared, folder = _shared_settings(settings, workspace, steps, identity)
    trials = []
    for (values, given), run_dir in zip(points, grid.run_dirs(folder, [v for v, _ in points]), strict=True):
        variant, code = given.pop("variant", None), grid.take_code(given)
        if variant and any(code.values()):
            raise ForgeError("A variant is the whole job. Give your build, loss or optimizer inside it.")
        own = shared.replace(run_dir=run_dir, run_name=None)
        if length := given.get("max_steps"):  # its own schedule, and the same validation examples
            own = own.replace(**_short_schedule(settings, int(length)) | {"val_examples": own.val_examples})
            own = own.with_chosen(
                shared.chosen - {"schedule_steps", "warmup_steps", "log_every", "val_every"}
            )
        described = {"variant": f"{values['variant']} in {folder.name}"} if variant else describe_values(code)
        with blaming(run_dir):
            own = any_job.changed(own, given)
            if reward := getattr(own, "reward", None):
                described |= describe_values({"reward": load_reward(reward).functions})
            trials.append(Trial(values, own, variant or partial(any_job.run, **code), described))
    if "variant" not in vary:  # only a variant knows its own data
        trials = checked(trials)

    runs, cards = [run_of(trial.settings) for trial in trials], cards_for(settings.device, how.nproc)
    with Dashboard(*(run.path for run in runs), stay_live=how.detach):
        left = pending(trials)
        if how.in_process and (len(cards) == 1 or len(left) < 2):
            for trial in left:
                _run_trial(trial, how)
        else:
            run_queue(folder, [(trial.job, trial.settings) for trial in left], how, cards)
    if any(run.status()["state"] in ALIVE for run in runs):
        _pause()
    for trial, run in zip(trials, runs, strict=True):
        if not trial.is_over():
            raise _stopped(run, outcome(run.path))
    listing = Listing.of(folder, group=True)
    display(Table(*listing.table(), [*listing.notes(), f"The runs are in {folder}."]))
    return listing.frame()


def train_variants(
    jobs: Mapping[str, Job],
    settings: TrainSettings,
    workspace: Workspace,
    launching: LaunchSettings | None = None,
    steps: int | None = None,
) -> list[FitResult]:
    """Train each labelled job once, as `run_jobs` does, with the settings that `sweep` would give it.

    Unlike a sweep, this takes a `Fit` of a model that exists already, and returns each run's result.
    """
    data = [job.data.fingerprint for job in jobs.values() if isinstance(job, Fit)]
    shared, folder = _shared_settings(settings, workspace, steps, [_cell_code(), data])
    run_dirs = grid.run_dirs(folder, [{"variant": label} for label in jobs])
    named = [
        (job, shared.replace(run_dir=run_dir, run_name=label))
        for (label, job), run_dir in zip(jobs.items(), run_dirs, strict=True)
    ]
    return _run_in_turn(named, launching or LaunchSettings())


def _shared_settings(
    settings: TrainSettings, workspace: Workspace, steps: int | None, code: object
) -> tuple[TrainSettings, Path]:
    """Return the settings that a run's variants share, and their folder, whose name depends on those and on `code`."""
    if not workspace.try_your_own:
        raise _EndRunAll("No variant is trained, because try_your_own is off.")
    original = run_of(settings)
    record = original.record() or {}
    if steps is None:
        length = {"max_steps": checkpoint_step(original.latest_checkpoint())}
        length |= {name: record["settings"][name] for name in settings.planned()}
    else:
        length = _short_schedule(settings, steps)
    shared = settings.replace(**length, extra_steps=None, resume=True)
    identity = [
        code,
        shared.model_dump(exclude=set(shared.CHANGEABLE) - {"max_steps"}),
        shared.examples_per_step,
        origins.pinned(original, "init"),
        record.get("data", {}).get("fingerprint"),
    ]
    digest = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:6]
    return shared, workspace.sweep_dir(f"{original.path.name[:50]}_{digest}")


def _cell_code() -> list[str]:
    return cell_code(shell.user_ns if (shell := get_ipython()) else {})


def _run_trial(trial: Trial, how: LaunchSettings) -> None:
    """Train one run of a sweep in the kernel. Raise unless it finishes or diverges."""
    try:
        result = run_job(trial.job, trial.settings, how)
    except ForgeError as error:
        if NOT_FINITE not in str(error):
            raise
    else:
        if result and (result.state == "stopped" or result.interrupted):
            raise _stopped(result.run, result)


def _stopped(run: Run, result: FitResult | None) -> ForgeError:
    if result is None:
        return ForgeError(f"{run.name} stopped before its first step. Run this cell again to start it.")
    return ForgeError(
        f"{run.name} stopped at step {result.step}, and nothing after it has run. Run this cell again to continue."
    )


def _pause() -> NoReturn:
    print("Training was left to the background, so there is no result yet.")
    raise _EndRunAll(
        "The cells below wait for the result. Once training has ended, run the cells from this one on."
    )


def _short_schedule(settings: TrainSettings, steps: int) -> dict[str, Any]:
    """Return the settings that fit warm-up, decay, logging and validation into a run of `steps` steps."""
    # With a reward, a step samples a group of answers to each example, and a validation samples one.
    group = settings.group_size if isinstance(settings, TuneSettings) and settings.reward else 1
    return {
        "max_steps": steps,
        "schedule_steps": steps,
        "warmup_steps": settings.warmup_steps and min(settings.warmup_steps, steps // 10),
        "log_every": max(steps // 50, 1),
        "val_every": max(steps // 3, 2),
        "val_examples": min(settings.val_examples, max(steps * settings.examples_per_step * group // 8, 2)),
    }


def _run_in_turn(jobs: Sequence[tuple[Job, TrainSettings]], launching: LaunchSettings) -> list[FitResult]:
    """Train the runs one after another under one dashboard. `run_jobs` describes the behaviour."""
    runs = [run_of(settings) for _, settings in jobs]
    for (job, _), run in zip(jobs, runs, strict=True):
        if isinstance(job, Fit):
            job._refuse_trained_weights(run)
    results: list[FitResult | None] = []
    with Dashboard(*(run.path for run in runs), stay_live=launching.detach):
        for (job, settings), run, before in zip(jobs, runs, [None, *runs], strict=False):
            results.append(result := _run_job(job, settings, launching, before))
            ended_early = result and (result.state == "stopped" or result.interrupted) and len(jobs) > 1
            if ended_early or (result is None and not launching.detach):
                raise _stopped(run, result)
    ended = [result for result in results if result]
    if len(ended) < len(jobs):
        if len(jobs) == 1:
            _left_in_background[runs[0].path] = jobs[0][1]
        _pause()
    print(*ended, sep="\n")
    if any(result.state == "stopped" or result.interrupted for result in ended):
        _end_run_all_after_this_cell(
            "Training was interrupted, so the cells below have not run. Run this cell again to go on training, "
            "or run them to use the model as it is."
        )
    return ended


def _end_run_all_after_this_cell(message: str) -> None:
    """Let the running cell finish, so that it assigns its result, and then have Jupyter skip the queued cells."""
    if not (shell := get_ipython()):
        return

    def fail(cell: ExecutionResult) -> None:
        shell.events.unregister("post_run_cell", fail)
        if cell.success:
            cell.error_in_exec = error = _EndRunAll(message)
            shell.showtraceback((_EndRunAll, error, None))

    shell.events.register("post_run_cell", fail)


def _run_job(job: Job, settings: TrainSettings, how: LaunchSettings, before: Run | None) -> FitResult | None:
    """Run one job, after the run `before` if that is alive. Return None if it has no result yet."""
    run = run_of(settings)
    # If the stop button ended a detached run, return its result instead of resuming it at once.
    was_awaited = _left_in_background.pop(run.path, None) == settings and not how.in_process
    try:
        if was_awaited and run.status()["state"] == "stopped" and (result := outcome(run.path)):
            print(f"{run.name} was stopped. To go on training it, run this cell once more.")
        else:
            result = run_job(job, settings, how, after=before.path if before else None, attach=True)
        if result and isinstance(job, Fit) and not how.in_process:  # a copy has trained
            as_model(job.objective.model).load_weights(result.checkpoint)
            job.objective.to(hardware.pick_device(settings.device))
        return result
    finally:
        if isinstance(job, Fit) and (run.checkpoints() or (how.in_process and run.status().get("step"))):
            job._mark_trained(run)
