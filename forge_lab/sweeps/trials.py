"""The runs of a sweep: checking them before the first starts, and knowing which have work left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError, differences
from forge_lab.keys import storable
from forge_lab.launch.trainers import check_same_settings
from forge_lab.models.custom_code import edits
from forge_lab.recipes import any_job
from forge_lab.recipes.loading import find_model
from forge_lab.run_list import BOOKKEEPING
from forge_lab.run_writer import check_trackers
from forge_lab.runs import ALIVE, PATH_SETTINGS, checkpoint_step, run_of
from forge_lab.settings import QatSettings, TrainSettings
from forge_lab.storage import write_json
from forge_lab.sweeps.grid import CODE
from forge_lab.training import FitResult
from forge_lab.training.plan import make_plan


@dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        values: What it has of each varied name: a setting's value, or a label.
        job: Trains it, given `settings`.
        code: Describes the user's code in `job`, so that an edit is noticed.
    """

    values: dict[str, Any]
    settings: TrainSettings
    job: Callable[[Any], FitResult]
    code: dict[str, str]

    def is_over(self) -> bool:
        """Return whether the run has reached its last step, or has ended on a loss that is not finite."""
        run = run_of(self.settings)
        status = run.status()
        if status["state"] == "finished":
            return status["step"] >= (self.settings.max_steps or status["step"])
        return status["state"] == "failed" and run.outcome_state(status) == "diverged"

    def earlier_entry(self) -> dict[str, Any] | None:
        """Return the run's sweep.json, unless the run has left nothing and so starts afresh."""
        run = run_of(self.settings)
        has_trained = run.checkpoints() or run.outcome_state(run.status()) in (*ALIVE, "finished", "diverged")
        return run.sweep_entry() if has_trained else None

    def register(self) -> None:
        """Write the run's sweep.json. A run that has begun keeps the fingerprint of the model that it began from."""
        run = run_of(self.settings)
        if before := self.earlier_entry():
            start = before["start"]
        elif source := getattr(self.settings, "init", None) or getattr(self.settings, "model", None):
            start = find_model(source, best=isinstance(self.settings, QatSettings)).fingerprint[:8]
        else:
            start = ""
        run.path.mkdir(parents=True, exist_ok=True)
        write_json(run.sweep_path, {"values": storable(self.values), "code": self.code, "start": start})


def pending(trials: list[Trial]) -> list[Trial]:
    """Register the trials, and return those that have steps left."""
    for trial in trials:
        trial.register()
    return [trial for trial in trials if not trial.is_over()]


def checked(trials: list[Trial]) -> list[Trial]:
    """Return the trials with their lengths filled in, or raise what one of them would before it trains."""
    loaded: dict[str, TrainingData] = {}  # the latest data, which the next run can often use too
    first_seeds: dict[str, dict[str, Any]] = {}
    found = []
    for trial in trials:
        with blaming(run_of(settings := trial.settings).path):
            _refuse_edited(trial)
            if (key := any_job.data_key(settings.replace(seed=0))) not in loaded:
                loaded = {key: any_job.recipe_of(settings).load_data(settings)}
            found.append(trial := replace(trial, settings=any_job.schedule(settings, loaded[key])))
            values = _check(trial, loaded[key])
            group = repr({name: value for name, value in trial.values.items() if name != "seed"})
            if changes := differences(first_seeds.setdefault(group, values), values):
                raise ForgeError(
                    f"It would differ from another seed's run:{changes}\nGive the flags that the sweep began with."
                )
    return found


@contextmanager
def blaming(run_dir: Path) -> Iterator[None]:
    """Say in a `ForgeError` which run of the sweep it is about."""
    try:
        yield
    except ForgeError as error:
        raise ForgeError(f"Nothing was started, because of the run {run_dir.name}: {error}") from None


def _check(trial: Trial, data: TrainingData) -> dict[str, Any]:
    """Check one run. Return those of its settings in which its other seeds must agree."""
    settings, run = trial.settings, run_of(trial.settings)
    if not settings.max_steps:
        raise ForgeError("It would never end. Set max_steps.")
    if "loss" in trial.code and getattr(settings, "distill", None):
        raise ForgeError("Your loss takes the place of distillation. Set distill to 0 for every run.")
    plan = make_plan(settings, data)
    if plan.checkpoint and (step := checkpoint_step(plan.checkpoint)) > settings.max_steps:
        raise ForgeError(f"It has trained {step:,} steps already. Raise max_steps, or choose a new run_dir.")
    check_trackers(settings.report_to)
    if run.status()["state"] in ALIVE:
        check_same_settings(run, settings)
    elif not ("build" in trial.code or plan.checkpoint):
        any_job.recipe_of(settings).check_model(settings, data)
    values = run.settings() if trial.is_over() else plan.record["settings"]
    free = {
        "seed",
        "embedding_lr",
        *settings.PER_START,
        *BOOKKEEPING,
        *PATH_SETTINGS,
    }  # `fit` may unset embedding_lr
    return {name: value for name, value in values.items() if name not in free}


def _refuse_edited(trial: Trial) -> None:
    """Raise if a run has trained with other code. It would be averaged with its new seeds, or stand for the edit."""
    if not (before := trial.earlier_entry()):
        return
    given = [
        {name: "yours" if name in each else "the standard one" for name in CODE}
        for each in (before["code"], trial.code)
    ]
    if changes := differences(*given) or edits(before["code"], trial.code):
        raise ForgeError(
            f"It was trained with other code:{changes}\nUndo that, or give the new code a new name."
        )
