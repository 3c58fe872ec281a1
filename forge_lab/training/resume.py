"""Settling a job's settings, and what it inherits from the run that it resumes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from forge_lab.checksums import STATE_FILE, read_state
from forge_lab.errors import ForgeError, differences
from forge_lab.runs import Run, run_of
from forge_lab.settings import TrainSettings
from forge_lab.training.any_model import as_json, describe_model
from forge_lab.training.engine import Engine
from forge_lab.training.integrity import latest_valid_checkpoint
from forge_lab.training.own_code import Description, edits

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
    settings = settings.with_defaults(_inherited(settings))
    has_floor = "min_lr" in settings.given()
    settings = settings.with_defaults(preset or {})
    settings = complete(settings) if complete else settings
    if not has_floor and settings.min_lr > settings.max_lr:  # the rate would rise to its floor
        return settings.replace(min_lr=settings.max_lr / 10)
    return settings


fill_settings = settle


def _inherited(settings: TrainSettings) -> dict[str, Any]:
    """Return the settings that the run in `run_dir` passes on, if it is being resumed."""
    record = record_if_used(run_of(settings)) if settings.run_dir or resumes(settings) else None
    if record and (
        resumes(settings) or (record.get("always_inherited") and record["job"] == job_name(settings))
    ):
        stored = record["settings"] | dict.fromkeys(record["planned"])  # left unset, for `fit` to plan
    else:
        stored = run_of(settings).queued_settings(type(settings)) if resumes(settings) else {}
    names = type(settings).model_fields.keys() - settings.PER_START
    return {name: value for name, value in stored.items() if name in names}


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


def describe_method(engine: Engine) -> dict[str, Any]:
    """Describe the model, the objective and a user's optimizer for run.json. No setting covers them."""
    optimizer = None
    if engine.custom_optimizer:
        groups = [{**group, "params": len(group["params"])} for group in engine.optimizer.param_groups]
        # Not every option: the next release of torch may add one, and the run must still resume.
        shown = ("params", "lr", "weight_decay", "momentum", "betas")
        groups = [{key: group[key] for key in shown if key in group} for group in groups]
        optimizer = as_json({"class": type(engine.optimizer).__name__, "groups": groups})
    return {
        "model": describe_model(engine.objective.model),
        "objective": _class_name(engine.objective),
        "custom_optimizer": optimizer,
    }


def check_same_method(
    run: Run, before: Mapping[str, Any], now: Mapping[str, Any], *, own_format: bool
) -> None:
    """Refuse to resume with another optimizer or model. See `describe_method`.

    Args:
        run: The run that is continued.
        before: Its stored run.json.
        now: The run.json that this call of `fit` would write.
        own_format: Skip the model's config, because its own `load_weights` has compared it already.
    """
    changes = differences(
        {"optimizer": before.get("custom_optimizer")}, {"optimizer": now["custom_optimizer"]}
    )
    if "model" in before and not own_format:
        was, model = before["model"], now["model"]
        changes += differences(
            {"class": was["class"], **was["config"]}, {"class": model["class"], **model["config"]}
        )
    if changes:
        raise _trained_otherwise(run, changes)


def check_same_code(
    run: Run, before: Mapping[str, Any], checkpoint: Path, objective: nn.Module, code: Description
) -> Description:
    """Refuse to resume with another objective, or with edited code. Return the entries of `code` to store again.

    Args:
        run: The run that is continued.
        before: Its stored run.json.
        checkpoint: Holds the description of the code that has trained it so far.
        objective: The objective of this call of `fit`.
        code: Its description.
    """
    if changes := differences(before, {"objective": _class_name(objective)}):
        raise _trained_otherwise(run, changes)
    stored = read_state(checkpoint).get("code") or {}
    if changes := edits(stored, code):
        raise ForgeError(
            f"{run.path} was trained with other code:{changes}\nUndo that, or choose a new {run.chosen_by}. If the "
            f'edit changes no result, set "code" to null in {checkpoint / STATE_FILE}.'
        )
    return {name: text for name, text in code.items() if not stored or name in stored}


def _class_name(objective: nn.Module) -> str:
    return type(objective).__name__.removeprefix("FSDP")


def _trained_otherwise(run: Run, changes: str) -> ForgeError:
    return ForgeError(
        f"{run.path} was trained in another way:{changes}\nUse the same, or choose a new {run.chosen_by}."
    )
