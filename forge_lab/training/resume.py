"""Settling a job's settings, and what it inherits from the run that it resumes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from forge_lab.errors import ForgeError
from forge_lab.runs import Run, run_of
from forge_lab.settings import TrainSettings
from forge_lab.training.checkpoints import latest_valid_checkpoint

T = TypeVar("T", bound=TrainSettings)
_ALWAYS_RECORDED = ("schedule_steps", "warmup_steps", "muon_momentum")


def settle(
    settings: T, preset: Mapping[str, Any] | None = None, complete: Callable[[T], T] | None = None
) -> T:
    """Merge a job's settings: those given, then the resumed run's, then the preset's, then the job's defaults.

    Args:
        settings: What the user set.
        preset: Values by name.
        complete: Adds the defaults that depend on other settings or on the model, with `with_defaults`.
    """
    if settings.extra_steps:
        settings = settings.with_defaults({"max_steps": None})
    inherited, chosen_before = _inherited(settings)
    chosen = settings.chosen | chosen_before | ((preset or {}).keys() - inherited.keys())
    settings = settings.with_defaults(inherited)
    has_floor = "min_lr" in settings.given()
    settings = settings.with_defaults(preset or {})
    settings = complete(settings) if complete else settings
    if not has_floor and settings.min_lr > settings.max_lr:  # the rate would rise to its floor
        settings = settings.replace(min_lr=settings.max_lr / 10)
    return settings.with_chosen(chosen)


def _inherited(settings: TrainSettings) -> tuple[dict[str, Any], set[str]]:
    """Return the settings that the run in `run_dir` passes on if it is being resumed, and which of them were chosen."""
    record = record_if_used(run_of(settings)) if settings.run_dir or resumes(settings) else None
    if record and (
        resumes(settings) or (record.get("always_inherited") and record["job"] == job_name(settings))
    ):
        stored = record["settings"] | dict.fromkeys(record["planned"])  # left unset, for `fit` to plan
    else:
        stored = run_of(settings).queued_settings(type(settings)) if resumes(settings) else {}
    names = type(settings).model_fields.keys() - settings.PER_START
    inherited = {name: value for name, value in stored.items() if name in names}
    return inherited, inherited.keys() & (record["chosen"] if record else inherited)


def resumes(settings: TrainSettings) -> bool:
    """Return whether the settings ask to continue a run."""
    return settings.resume or settings.extra_steps is not None


def resumed_checkpoint(settings: TrainSettings) -> Path | None:
    """Return the newest valid checkpoint of the run that is being resumed, if there is one."""
    return latest_valid_checkpoint(run_of(settings)) if resumes(settings) else None


def recorded_settings(settings: TrainSettings) -> dict[str, Any]:
    """Return the settings that the run in `run_dir` has stored, if it has a checkpoint."""
    run = Run(settings.run_dir) if settings.run_dir else None
    return run.settings() if run and run.checkpoints() else {}


def recorded_fingerprint(settings: TrainSettings) -> str | None:
    """Return the data fingerprint of the run in `run_dir`, if there is one that has trained."""
    record = record_if_used(run_of(settings)) if settings.run_dir else None
    return record["data"]["fingerprint"] if record else None


def job_name(settings: TrainSettings) -> str:
    return type(settings).__name__.removesuffix("Settings").lower()


def record_if_used(run: Run) -> dict[str, Any] | None:
    """Return the run's record, or None if it never logged or saved a step: such a run may start afresh."""
    record = run.record()
    if record is None:
        for path in (run.log_path, run.status_path, run.checkpoints_dir):
            if path.exists():
                raise ForgeError(
                    f"{run.path} holds {path.name} but no run.json. Choose a new {run.chosen_by}."
                )
    used = run.checkpoints() or any(row["step"] for row, _ in run.read_log())
    if not (record and used):
        return None
    missing = [
        key for key in ("fingerprint", "tokenizer_sha256", "val_examples") if key not in record["data"]
    ]
    missing += [key for key in _ALWAYS_RECORDED if record["settings"].get(key) is None]
    if missing:
        raise ForgeError(
            f"{run.record_path} is damaged: it lacks {', '.join(missing)}. Restore it from a copy."
        )
    return record
