"""The runs that notebook 05 and its benchmark compare, at each preset's size."""

from pathlib import Path
from typing import Any, NamedTuple

from forge_lab.data.shards import Shards
from forge_lab.errors import ForgeError
from forge_lab.recipes import pretrain, qat
from forge_lab.recipes.preset_data import preset_instructions, preset_shards
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.settings import InstructionSettings, PretrainSettings, QatSettings

RUN_NAME = "ternary"
DISTILL = 0.25
_SMALL = {"grad_accum": 1, "min_lr": 2e-5}
STAGE_1: dict[str, dict[str, Any]] = {
    "smoke": _SMALL
    | {
        "max_steps": 10,
        "batch_size": 4,
        "warmup_steps": 2,
        "log_every": 1,
        "val_examples": 16,
        "compile": False,
    },
    "cpu": _SMALL | {"max_steps": 300, "batch_size": 4, "warmup_steps": 10, "val_every": 100},
    "gpu": {"max_steps": 3000, "batch_size": 8, "grad_accum": 8, "min_lr": 2e-5},
}
STAGE_2: dict[str, dict[str, Any]] = {
    "smoke": {"max_steps": 4, "max_lr": 3e-4, "log_every": 1, "compile": False},
    "cpu": {"max_steps": 60, "max_lr": 3e-4, "log_every": 2, "val_every": 20},
    "gpu": {"max_steps": 10_000},
}


class Comparison(NamedTuple):
    """A dense checkpoint, and the settings of three runs that continue from it on the same tokens."""

    dense: Path
    plain: QatSettings
    distilled: QatSettings
    twin: QatSettings  # stays dense


def plan_comparison(settings: QatSettings, workspace: Workspace) -> Comparison:
    """Return the dense checkpoint and the settings of notebook 05's three runs.

    Missing shards are converted, and a missing dense model is pretrained.

    Args:
        settings: What the user set. `run_dir`, if given, is the folder that holds the three runs.
        workspace: Supplies the preset, the default folder and notebook 04's model.
    """
    label = f"{settings.run_name}_{RUN_NAME}" if settings.run_name else RUN_NAME
    folder = settings.run_dir or workspace.group_dir(label)
    begun = (Run(folder / "qat").record() or {}).get("settings", {})
    source = settings.init or begun.get("init") or _pretrained(settings, workspace)
    dense = qat.starting_point(source)
    shared = settings.replace(
        stage=1,
        epochs=1,
        data_dir=settings.data_dir or begun.get("data_dir") or preset_shards(workspace).path,
        **({"init": None} if settings.random_init else {"init": dense, "config": None}),
    )

    def run(name: str, defaults: dict[str, Any], **changes: Any) -> QatSettings:
        chosen = shared.replace(run_dir=folder / name, run_name=name, **changes)
        return qat.resolve(chosen, STAGE_1[workspace.preset] | defaults)

    return Comparison(
        dense,
        plain=run("qat", {}, distill=0, teacher=None),
        distilled=run("distilled", {"distill": DISTILL, "teacher": dense}),
        twin=run("dense_twin", {}, distill=0, teacher=None),
    )


def plan_stage_2(
    first: QatSettings, chosen: QatSettings, tuning: InstructionSettings, workspace: Workspace
) -> QatSettings:
    """Return the settings of stage 2, instruction tuning.

    Args:
        first: The settings of the stage 1 run to continue from.
        chosen: What the user set. Only the settings that apply to both stages are used.
        tuning: Stage 2's data, steps and learning rate.
        workspace: Supplies the preset and its default instructions.
    """
    kept = (
        "resume",
        "seed",
        "device",
        "dtype",
        "compile",
        "grad_checkpoint",
        "parallel",
        "context",
        "keep_last",
        "report_to",
        "epochs",
    )
    own = {"max_steps": tuning.instruction_steps, "max_lr": tuning.instruction_lr}
    settings = QatSettings(
        stage=2,
        run_dir=first.run_dir,
        data_dir=tuning.instructions_dir or preset_instructions(workspace, Shards(str(first.data_dir))).path,
        **{name: value for name, value in chosen.given().items() if name in kept},
        **{name: value for name, value in own.items() if value is not None},
    )
    return qat.resolve(settings, STAGE_2[workspace.preset])


def _pretrained(settings: QatSettings, workspace: Workspace) -> Path:
    """Return notebook 04's run of the same name, else its default run. If neither exists, train the default."""
    named = settings.run_dir or workspace.run_dir(settings.run_name or pretrain.RUN_NAME)
    for folder in (named, workspace.run_dir(pretrain.RUN_NAME)):
        if Run(folder).checkpoints():
            return folder
    shared = ("data_dir", "config", "context", "seed", "device", "dtype", "compile", "num_workers")
    given = {name: value for name, value in settings.given().items() if name in shared}
    result = pretrain.pretrain(pretrain.resolve(PretrainSettings(resume=True, **given), workspace))
    if result.state != "finished":
        raise ForgeError(
            f"Pretraining the dense model stopped at step {result.step}. Run notebook 04 to finish it, "
            "or run this cell again to start from it as it is."
        )
    return result.run.path
