"""Deciding whether `fit` starts a run, resumes it or refuses, and locking the run directory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab.data.examples import TrainingData
from forge_lab.errors import ForgeError, differences, warn_once
from forge_lab.hardware.processes import Group
from forge_lab.runs import Run, checkpoint_step, run_of
from forge_lab.settings import TrainSettings
from forge_lab.storage import lock_folder
from forge_lab.training.checkpoints import latest_valid_checkpoint, set_aside_after
from forge_lab.training.resume import job_name, record_if_used, resumes, settle

logger = logging.getLogger(__name__)
LARGE_EMBEDDING = 0.5  # a deviation far above the usual 0.02 to 0.2, and below the modern recipe's


@dataclass(frozen=True)
class Plan:
    """What one call of `fit` will do."""

    settings: TrainSettings  # with extra_steps turned into max_steps, and the schedule filled in
    checkpoint: Path | None  # to resume from; None starts at step 0
    record: dict[str, Any]  # for run.json
    earlier: dict[str, Any] | None  # the stored run.json, if the run is being resumed


def make_plan(settings: TrainSettings, data: TrainingData) -> Plan:
    """Check that these settings and data may use the run directory, and return the plan. Writes nothing."""
    run, settings = run_of(settings), settle(settings)
    _check_recipe_applied(settings)
    before = record_if_used(run)
    if before:  # the run keeps its validation set, so that its losses stay comparable
        kept = before["settings"]["val_examples"]
        if settings.given().get("val_examples", kept) != kept:
            count = before["data"]["val_examples"]
            warn_once(f"{run.path} keeps its {count:,} validation examples, so val_examples is not used.")
        settings = settings.replace(val_examples=kept)
    checkpoint = latest_valid_checkpoint(run)
    step = checkpoint_step(checkpoint) if checkpoint else 0
    stop = settings.max_steps if settings.extra_steps is None else step + settings.extra_steps
    if settings.extra_steps and not before:
        raise ForgeError(f"{run.path} holds no run to extend. Check the path, or start one with max_steps.")
    resolved, planned = _with_schedule(settings.replace(max_steps=stop, extra_steps=None), before)
    lengthened = before.get("lengthened_at", []) if before else []
    if before and step and resolved.schedule_steps != before["settings"]["schedule_steps"]:
        lengthened = [*lengthened, step]  # its rates so far were not those of a new run of this length
    record: dict[str, Any] = {
        "job": job_name(settings),
        "settings": {
            name: str(value.resolve()) if isinstance(value, Path) else value
            for name, value in resolved.model_dump().items()
        },
        "planned": planned,
        "lengthened_at": lengthened,
        "chosen": sorted(settings.chosen),
        "data": {
            "fingerprint": data.fingerprint,
            "tokenizer_sha256": data.tokenizer.sha256 if data.tokenizer else None,
            "val_examples": min(settings.val_examples, len(data.val)),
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
    _check_schedule(resolved)
    return Plan(resolved, checkpoint, record, before)


@contextmanager
def lock_run(run: Run, settings: TrainSettings, data: TrainingData, group: Group) -> Iterator[Plan]:
    """Lock the run directory on rank 0, and yield a plan after checking that every rank has the same one."""
    with nullcontext() if group.rank else lock_folder(run.path):
        group.wait()
        plan = make_plan(settings, data)  # again: another trainer may have saved before we got the lock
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


def with_suitable_embedding_rate(settings: TrainSettings, model: nn.Module) -> TrainSettings:
    """Unset the modern recipe's `embedding_lr` for a model that lacks the recipe's large embedding.

    Each step would move a usual embedding by several times its own size. A stored run keeps the rate that it had.
    """
    rate = settings.embedding_lr
    keeps_scale = getattr(settings, "init", None) or getattr(settings, "tie_embeddings", None)
    if getattr(settings, "recipe", None) != "modern" or keeps_scale or not rate:  # the recipe set no rate
        return settings
    tables = [layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)]
    too_small = any(not table.is_meta and table.std() < min(rate, LARGE_EMBEDDING) for table in tables)
    before = record_if_used(run_of(settings))
    if not too_small or (before and before["settings"].get("embedding_lr")):
        return settings
    logger.info(
        "This model's embedding is too small for an embedding_lr of %g, so it trains at max_lr.", rate
    )
    return settings.replace(embedding_lr=None)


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


def _with_schedule(settings: TrainSettings, before: dict[str, Any] | None) -> tuple[TrainSettings, list[str]]:
    """Fill in the unset settings that follow from the run's length. Also return those that may be planned again.

    A lengthened run gets the schedule of a new run of that length, or it would stay at the lowest rate.
    """
    values = settings.planned()
    unset = [name for name in values if getattr(settings, name) is None]
    if not before:
        return settings.replace(**values), unset
    recorded, planned = before["settings"], [name for name in unset if name in before["planned"]]
    lengthened = "schedule_steps" in planned and values["schedule_steps"] > recorded["schedule_steps"]
    kept = {name: recorded[name] for name in unset if not (lengthened and name in planned)}
    return settings.replace(**values | kept), planned


def _check_recipe_applied(settings: TrainSettings) -> None:
    """Refuse settings that name the modern recipe but lack its values: the run would silently be a classic one."""
    set_by_recipe = {"optimizer", "max_lr", "decay_share"}
    if getattr(settings, "recipe", None) == "modern" and set_by_recipe - settings.given().keys():
        raise ForgeError(
            "recipe is modern, but its optimizer and rates have not been filled in. "
            "Pass `forge_lab.recipes.pretrain.resolve(settings)` to fit."
        )


def _check_schedule(settings: TrainSettings) -> None:
    if settings.min_lr > settings.max_lr:
        raise ForgeError(f"min_lr ({settings.min_lr}) is above max_lr ({settings.max_lr}). Lower min_lr.")
    if settings.schedule_steps and settings.schedule_steps <= (settings.warmup_steps or 0):
        raise ForgeError(
            f"schedule_steps ({settings.schedule_steps}) leaves no step after warmup_steps "
            f"({settings.warmup_steps}). Lengthen the schedule, or shorten the warm-up."
        )
