"""Resuming a run: the settings that it inherits from run.json, and the changes that are refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from forge_lab.checksums import STATE_FILE, read_state
from forge_lab.errors import ForgeError, differences
from forge_lab.runs import Run
from forge_lab.settings import TrainSettings
from forge_lab.training.any_model import as_json, describe_model
from forge_lab.training.engine import Engine
from forge_lab.training.integrity import latest_valid_checkpoint
from forge_lab.training.own_code import Description, edits

T = TypeVar("T", bound=TrainSettings)
_ALWAYS_RECORDED = ("schedule_steps", "warmup_steps", "muon_momentum")


def run_of(settings: TrainSettings) -> Run:
    """Return the run in `settings.run_dir`, which must be set."""
    if settings.run_dir is None:
        raise ForgeError("There is no run_dir. Name a folder for the run's log and checkpoints.")
    return Run(settings.run_dir)


def resumes(settings: TrainSettings) -> bool:
    """Return whether the settings ask to continue a run."""
    return settings.resume or settings.extra_steps is not None


def resumed_checkpoint(settings: TrainSettings) -> Path | None:
    """Return the newest valid checkpoint of the run that is being resumed, if there is one."""
    return latest_valid_checkpoint(run_of(settings)) if resumes(settings) else None


def fill_settings(settings: T, defaults: Mapping[str, Any]) -> T:
    """Return `settings` with each unset value taken from the run that is being resumed, or else from `defaults`."""
    saved: dict[str, Any] = {}
    if resumes(settings) or _began_under_other_defaults(settings):
        record = record_if_used(run := run_of(settings))
        saved = record["settings"] if record else run.queued_settings(type(settings))
        saved |= dict.fromkeys(record["planned"] if record else ())  # left unset, for `fit` to plan
    inherited = type(settings).model_fields.keys() - settings.PER_START
    filling = {**defaults, **{name: value for name, value in saved.items() if name in inherited}}
    if settings.extra_steps is not None:
        filling.pop("max_steps", None)
    if "max_lr" in settings.given() and "min_lr" not in saved:
        # The default floor would lie above a very small max_lr, and the rate would rise to it.
        floor = filling.get("min_lr", settings.min_lr)
        filling["min_lr"] = floor if floor <= settings.max_lr else settings.max_lr / 10
    return settings.with_defaults(filling)


def _began_under_other_defaults(settings: TrainSettings) -> bool:
    """Return whether the command that made the run would now get other settings, and so be refused."""
    record = record_if_used(run_of(settings)) if settings.run_dir else None
    return bool(record and record.get("other_defaults") and record["job"] == job_name(settings))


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


def check_same_run(run: Run, before: dict[str, Any], now: dict[str, Any], kind: type[TrainSettings]) -> None:
    """Refuse if the data, or a setting that a run may not change, differs between the two records."""
    moved = before.get("moved", {})  # so that the original command still resumes a copy of the run
    paths = {
        name: moved[value]
        for name, value in now["settings"].items()
        if isinstance(value, str) and value in moved
    }
    now = now | {"settings": now["settings"] | paths}

    def fixed(record: dict[str, Any]) -> dict[str, Any]:
        # A setting that did not exist when the run began counts as having had its default.
        values = {name: field.default for name, field in kind.model_fields.items()} | record["settings"]
        free = {*kind.CHANGEABLE, *now["planned"]}
        return {
            "job": record["job"],
            **{name: value for name, value in values.items() if name not in free},
            "batch_size × grad_accum": values["batch_size"] * values["grad_accum"],
        }

    if changes := differences(fixed(before), fixed(now)):
        raise ForgeError(
            f"{run.path} holds a run with other settings:{changes}\nUse those, or choose a new {run.chosen_by}."
            + (
                ""
                if now["settings"]["resume"]
                else " With resume, the run supplies the settings that you leave out."
            )
        )
    for key, what in (("tokenizer_sha256", "another tokenizer"), ("fingerprint", "other data")):
        if before["data"][key] != now["data"][key]:
            raise ForgeError(
                f"{run.path} was trained with {what}. Give it the data that it began with, "
                f"or choose a new {run.chosen_by}."
            )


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
