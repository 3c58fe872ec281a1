"""The model, objective and optimizer of a run, which no setting covers: recording them, and refusing others."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab.checksums import STATE_FILE, stored_code
from forge_lab.errors import ForgeError, differences
from forge_lab.models.custom_code import edits
from forge_lab.models.custom_modules import Description
from forge_lab.models.interface import config_of
from forge_lab.runs import Run
from forge_lab.training.loop import Engine


def describe_method(engine: Engine, context: int) -> dict[str, Any]:
    """Describe the model, the objective and a user's optimizer for run.json. `context` is an example's length."""
    optimizer = None
    if engine.custom_optimizer:
        groups = [{**group, "params": len(group["params"])} for group in engine.optimizer.param_groups]
        # Not every option: the next release of torch may add one, and the run must still resume.
        shown = ("params", "lr", "weight_decay", "momentum", "betas")
        groups = [{key: group[key] for key in shown if key in group} for group in groups]
        optimizer = _as_json({"class": type(engine.optimizer).__name__, "groups": groups})
    model = engine.objective.model
    count = sum(weight.numel() for weight in model.parameters())
    return {
        "model": _as_json({"class": type(model).__name__, "parameters": count, "config": config_of(model)}),
        "flops_per_token": engine.model.flops_per_token(context),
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
    stored = stored_code(checkpoint)
    if changes := edits(stored, code):
        raise ForgeError(
            f"{run.path} was trained with other code:{changes}\nIf it began with a `build`, give that again. "
            f"Undo any edit, or choose a new {run.chosen_by}. If the edit changes no result, set "
            f'"code" to null in {checkpoint / STATE_FILE}.'
        )
    return {name: text for name, text in code.items() if not stored or name in stored}


def _class_name(objective: nn.Module) -> str:
    return type(objective).__name__.removeprefix("FSDP")


def _trained_otherwise(run: Run, changes: str) -> ForgeError:
    return ForgeError(
        f"{run.path} was trained in another way:{changes}\nUse the same, or choose a new {run.chosen_by}."
    )


def _as_json(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` after a round trip through JSON. What JSON cannot hold becomes its type's name."""
    return json.loads(json.dumps(content, default=lambda value: type(value).__name__), parse_constant=str)
