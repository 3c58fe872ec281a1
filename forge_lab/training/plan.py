"""Deciding whether `fit` starts a run, resumes it or refuses, and locking the run directory."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError, differences
from forge_lab.hardware.processes import Group
from forge_lab.runs import Run, checkpoint_step
from forge_lab.settings import TrainSettings
from forge_lab.storage import claimed
from forge_lab.training.integrity import latest_valid_checkpoint, set_aside_after, warn_once
from forge_lab.training.schedule import default_schedule_steps
from forge_lab.training.validation import validation_size

logger = logging.getLogger(__name__)
T = TypeVar("T", bound=TrainSettings)


@dataclass(frozen=True)
class Plan:
    """What one call of `fit` will do."""

    settings: TrainSettings  # with the stop step in max_steps, and the schedule's length settled
    checkpoint: Path | None  # the one to resume from
    record: dict[str, Any]  # for run.json
    earlier: dict[str, Any] | None  # the run.json of the run that is continued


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
    """Fill what the user did not set: from the run that is being resumed, and then from `defaults`."""
    saved: dict[str, Any] = {}
    if resumes(settings):
        record = _record_if_used(run := run_of(settings))
        saved = record["settings"] if record else run.queued_settings(type(settings))
    inherited = type(settings).model_fields.keys() - settings.PER_START
    filling = {**defaults, **{name: value for name, value in saved.items() if name in inherited}}
    if settings.extra_steps is not None:
        filling.pop("max_steps", None)
    if "max_lr" in settings.given() and "min_lr" not in saved:
        # The default floor would lie above a very small max_lr, and the rate would rise to it.
        floor = filling.get("min_lr", settings.min_lr)
        filling["min_lr"] = floor if floor <= settings.max_lr else settings.max_lr / 10
    return settings.with_defaults(filling)


def make_plan(settings: TrainSettings, data: TrainingData) -> Plan:
    """Check that these settings and data may use the run directory, and return the plan. Writes nothing."""
    run, settings = run_of(settings), fill_settings(settings, {})
    _check_recipe_applied(settings)
    before = _record_if_used(run)
    if before and "val_steps" in before["settings"]:  # the run keeps its validation set, whatever the default
        kept = {"val_examples": before["settings"].get("val_examples", TrainSettings().val_examples)}
        if settings.given().get("val_examples", kept["val_examples"]) != kept["val_examples"]:
            count = before["data"]["val_examples"]
            warn_once(f"{run.path} keeps its {count:,} validation examples, so val_examples is not used.")
        settings = settings.with_defaults({"val_steps": before["settings"]["val_steps"]}).replace(**kept)
    checkpoint = latest_valid_checkpoint(run)
    step = checkpoint_step(checkpoint) if checkpoint else 0
    stop = settings.max_steps if settings.extra_steps is None else step + settings.extra_steps
    if settings.extra_steps and not before:
        raise ForgeError(f"{run.path} holds no run to extend. Check the path, or start one with max_steps.")
    length = settings.schedule_steps or (before and before["settings"]["schedule_steps"])
    settled = settings.replace(
        max_steps=stop,
        extra_steps=None,
        schedule_steps=length or default_schedule_steps(stop, settings.warmup_steps),
    )
    record: dict[str, Any] = {
        "job": type(settings).__name__.removesuffix("Settings").lower(),
        "settings": {
            name: str(value.resolve()) if isinstance(value, Path) else value
            for name, value in settled.model_dump().items()
            if name != "val_steps" or name in settled.given()  # once given, it overrides val_examples
        },
        "data": {
            "fingerprint": data.fingerprint,
            "tokenizer_sha256": data.tokenizer.sha256 if data.tokenizer else None,
            # Fixed at the first start, so that a later change of batch_size validates on the same examples.
            "val_examples": before["data"]["val_examples"] if before else validation_size(settings, data),
        },
    }
    if before:
        _check_same_run(run, before, record, type(settings))
        if not resumes(settings) and stop != step:
            change = differences(before["settings"], {"max_steps": stop})
            saved = f"saved at step {step}" if step else "which ended before its first checkpoint"
            raise ForgeError(
                f"{run.path} already holds a run, {saved}.{change}\n"
                f"Set resume to continue it, or choose a new {run.chosen_by}."
            )
    _check_schedule(settled)
    return Plan(settled, checkpoint, record, before)


@contextmanager
def lock_run(run: Run, settings: TrainSettings, data: TrainingData, group: Group) -> Iterator[Plan]:
    """Lock the run directory on rank 0, and yield a plan after checking that every rank has the same one."""
    with nullcontext() if group.rank else claimed(run.path):
        group.wait()
        plan = make_plan(settings, data)  # another trainer may have moved on before we held the lock
        start = plan.checkpoint.name if plan.checkpoint else "none"
        own = {"checkpoint": start, "max_steps": plan.settings.max_steps, **plan.record["data"]}
        first, *others = group.gather(own)
        for rank, other in enumerate(others, 1):
            if changes := differences(first, other):
                raise ForgeError(
                    f"Process {rank} does not find what process 0 finds:{changes}\nGive every machine the "
                    "same settings and data, and a run_dir on a file system that they share."
                )
        if plan.checkpoint and not group.rank:
            set_aside_after(run, plan.checkpoint)
        yield plan


def check_same_method(
    run: Run, before: Mapping[str, Any], now: Mapping[str, Any], *, own_format: bool
) -> None:
    """Refuse to continue a run with another optimizer or model, and warn of another objective.

    Args:
        run: The run that is continued.
        before: Its stored run.json.
        now: The record of this call.
        own_format: The model has its own checkpoint format, and has checked itself while loading.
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
        raise ForgeError(
            f"{run.path} was trained in another way:{changes}\nUse the same, or choose a new {run.chosen_by}."
        )
    if (objective := before.get("objective", now["objective"])) != now["objective"]:
        logger.warning(
            "%s was trained with %s, not %s. To compare them, choose a new %s.",
            *(run.path, objective, now["objective"], run.chosen_by),
        )


def _record_if_used(run: Run) -> dict[str, Any] | None:
    """Return the run's record, or None if it never logged or saved a step: such a run may start afresh."""
    record = run.record()
    if record is None:
        for path in (run.log_path, run.status_path, run.checkpoints_dir):
            if path.exists():
                raise ForgeError(
                    f"{run.path} holds {path.name} but no run.json. Choose a new {run.chosen_by}."
                )
    used = run.checkpoints() or any(row["step"] for row, _ in run.read_log())
    return record if used else None


def _check_same_run(run: Run, before: dict[str, Any], now: dict[str, Any], kind: type[TrainSettings]) -> None:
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
        return {
            "job": record["job"],
            **{name: value for name, value in values.items() if name not in kind.CHANGEABLE},
            "batch_size × grad_accum": values["batch_size"] * values["grad_accum"],
        }

    if changes := differences(fixed(before), fixed(now)):
        raise ForgeError(
            f"{run.path} holds a run with other settings:{changes}\nUse those, or choose a new {run.chosen_by}."
        )
    for key, what in (("tokenizer_sha256", "another tokenizer"), ("fingerprint", "other data")):
        if before["data"][key] != now["data"][key]:
            raise ForgeError(
                f"{run.path} was trained with {what}. Give it the data that it began with, "
                f"or choose a new {run.chosen_by}."
            )


def _check_recipe_applied(settings: TrainSettings) -> None:
    """Refuse settings that name the modern recipe but lack its values: the run would silently be a classic one."""
    set_by_recipe = {"optimizer", "max_lr", "decay_share", "muon_momentum"}
    if getattr(settings, "recipe", None) == "modern" and set_by_recipe - settings.given().keys():
        raise ForgeError(
            "recipe is modern, but its optimizer and rates have not been filled in. "
            "Pass `forge_lab.recipes.pretrain.resolve(settings)` to fit."
        )


def _check_schedule(settings: TrainSettings) -> None:
    if settings.min_lr > settings.max_lr:
        raise ForgeError(f"min_lr ({settings.min_lr}) is above max_lr ({settings.max_lr}). Lower min_lr.")
    if settings.schedule_steps and settings.schedule_steps <= settings.warmup_steps:
        raise ForgeError(
            f"schedule_steps ({settings.schedule_steps}) leaves no step after warmup_steps "
            f"({settings.warmup_steps}). Lengthen the schedule, or shorten the warm-up."
        )
