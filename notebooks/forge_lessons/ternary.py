"""Notebook 05: the runs that it compares, and histograms of how rounding changes a layer's weights."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

from forge_lab.data import Shards
from forge_lab.errors import ForgeError
from forge_lab.models.ternary import quantise_weight
from forge_lab.recipes import origins, pretrain, qat
from forge_lab.recipes.export import unused_name
from forge_lab.recipes.loading import absolute_source, find_model
from forge_lab.recipes.modern import rounded
from forge_lab.recipes.preset_data import preset_instructions, preset_shards
from forge_lab.recipes.qat import build_twin, ramps
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import ALIVE, STAGE_2_DIR, Run, checkpoint_step, run_of
from forge_lab.settings import PretrainSettings, QatSettings
from forge_lab.training.resume import record_if_used
from forge_lessons.settings import InstructionSettings

__all__ = [
    "InstructionSettings",
    "build_twin",
    "plan_comparison",
    "plan_export",
    "plan_stage_2",
    "ramps",
    "set_aside",
    "weight_histograms",
]

RUN_NAME = "ternary"
# The twin's rates, as a share of the ternary run's. docs/ternary.md has the search for its best.
TWIN_RATES = {"max_lr": 0.75, "min_lr": 0.75, "embedding_lr": 1}
EXPORTS_DIR = "exports"
# The parameters that apply to stage 2 as well as to stage 1.
BOTH_STAGES = {
    *("resume", "seed", "device", "dtype", "compile", "grad_checkpoint", "parallel"),
    *("context", "keep_last", "report_to", "epochs"),
}
REACH = 3.05  # of a histogram, in mean magnitudes; with 61 bins, -1, 0 and 1 each lie in the middle of one


class TernaryRuns(NamedTuple):
    """A dense checkpoint, and the settings of two runs that continue from it on the same tokens."""

    dense: Path
    qat: QatSettings
    twin: QatSettings  # stays dense

    @property
    def trial(self) -> QatSettings:
        """The settings for variants of `qat`, with λ at 1 throughout and no teacher."""
        return self.qat.replace(lambda_steps=0, distill=0, teacher=None, init=self.qat.init and self.dense)

    def trained_steps(self) -> int:
        """Return the step at which both runs have finished, as the disk has it. Raise if there is none."""
        runs = [run_of(settings) for settings in (self.qat, self.twin)]
        steps = [checkpoint_step(run.latest_checkpoint()) if run.checkpoints() else 0 for run in runs]
        if len(set(steps)) > 1 or any(run.status()["state"] != "finished" for run in runs):
            found = ", ".join(
                f"{run.path.name} is at step {step:,}" for run, step in zip(runs, steps, strict=True)
            )
            raise ForgeError(
                f"The runs have not finished at one step, so they cannot be compared: {found}. "
                f"Run the cell that trains them again, with max_steps of {max(*steps, 1):,} or more."
            )
        return steps[0]

    def best(self) -> dict[str, tuple[Path, int]]:
        """Return each run's checkpoint with the lowest validation loss, and its step, by the run's label."""
        named = {"QAT": self.qat, "dense twin": self.twin}
        best = {name: qat.starting_point(run_of(settings).path) for name, settings in named.items()}
        return {name: (checkpoint, checkpoint_step(checkpoint)) for name, checkpoint in best.items()}

    def had_one_schedule(self) -> bool:
        """Return whether the runs' rates rose and fell together. They may not if max_steps changed between them."""
        first, second = (
            {row["step"]: row["lr"] / run.max_lr for row in run_of(run).rows("lr")}
            for run in (self.qat, self.twin)
        )
        return all(
            math.isclose(first[step], second[step], rel_tol=0.01) for step in first.keys() & second.keys()
        )


def plan_comparison(settings: QatSettings, workspace: Workspace) -> TernaryRuns:
    """Return the dense checkpoint and the settings of notebook 05's two runs.

    Missing shards are converted, and a missing dense model is pretrained.

    Args:
        settings: What the user set. `run_dir`, if given, is the folder that holds the two runs.
        workspace: Supplies the preset, the default folder and notebook 04's model.
    """
    label = f"{settings.run_name}_{RUN_NAME}" if settings.run_name else RUN_NAME
    folder = settings.run_dir or workspace.group_dir(label)
    begun = _begun_with(Run(folder / "qat"))
    same = bool(begun) and _names_the_same(settings.init, begun["init"])
    dense, start = _dense_model(settings, workspace, Run(folder / "qat"), same)
    text = settings.data_dir or begun.get("data_dir") or preset_shards(workspace).path
    shared = settings.replace(stage=1, epochs=1, data_dir=text).given()

    def run(name: str, given: dict[str, Any], defaults: dict[str, Any]) -> QatSettings:
        init = (same and _begun_with(Run(folder / name)).get("init")) or start
        origin = {"init": None} if settings.random_init else {"init": init, "config": None}
        chosen = QatSettings(**given | origin | {"run_dir": folder / name, "run_name": name})
        return qat.resolve(chosen, workspace, **defaults)

    first = run("qat", shared, {})
    rates = {
        name: rounded(share * rate) for name, share in TWIN_RATES.items() if (rate := getattr(first, name))
    }
    method = first.model_dump(include={"optimizer", "schedule", "decay_share"})
    untaught = {name: value for name, value in shared.items() if name not in {*rates, "teacher"}}
    return TernaryRuns(dense, first, run("dense_twin", untaught | {"distill": 0}, rates | method))


def plan_stage_2(
    first: QatSettings, chosen: QatSettings, tuning: InstructionSettings, workspace: Workspace
) -> QatSettings:
    """Return the settings of stage 2, instruction tuning.

    A stage 2 that began from earlier weights of stage 1 is renamed, so that a new one takes its place.

    Args:
        first: The settings of the stage 1 run to continue from.
        chosen: What the user set. Only the settings that apply to both stages are used.
        tuning: Stage 2's data, steps and learning rate.
        workspace: Supplies the preset and its default instructions.
    """
    _require_finished(run_of(first))
    if origins.is_outdated(second := Run(run_of(first).path / STAGE_2_DIR)):
        set_aside(second, "Stage 1 has better weights now, so stage 2 begins again.")
    own = {"max_steps": tuning.instruction_steps, "max_lr": tuning.instruction_lr}
    settings = QatSettings(
        stage=2,
        run_dir=first.run_dir,
        data_dir=tuning.instructions_dir or preset_instructions(workspace, Shards(str(first.data_dir))).path,
        **chosen.model_dump(include=BOTH_STAGES, exclude_unset=True),
        **{name: value for name, value in own.items() if value is not None},
    )
    return qat.resolve(settings, workspace)


def plan_export(first: QatSettings, stage: int) -> tuple[Path, Path]:
    """Return the checkpoint to export, stage 1's best or stage 2's last, and a folder named after its weights.

    Raises unless that stage has finished and is current.
    """
    _require_finished(run := run_of(first))
    if stage == 2:
        _require_finished(run := Run(run.path / STAGE_2_DIR))
        if origins.is_outdated(run):
            raise ForgeError(
                f"{run.path} began from earlier weights of stage 1. Run the cell that trains it again."
            )
    model = find_model(run.path, best=stage == 1)
    return model.folder, run.path / EXPORTS_DIR / f"{model.folder.name}_{model.fingerprint[:8]}"


def weight_histograms(
    weights: Mapping[str, torch.Tensor], blends: Sequence[float] = (0, 0.5, 0.8, 1)
) -> Figure:
    """Plot a row of histograms for each weight matrix, as it is blended towards its ternary form.

    Args:
        weights: Each row's label, and its latent (unrounded) weights, [out_features, in_features].
        blends: Each column's λ. At 0 the weights are unchanged, and at 1 they are ternary.
    """
    figure = Figure(figsize=(11, 0.6 + 2 * len(weights)), dpi=96, layout="constrained")
    panels = figure.subplots(len(weights), len(blends), sharex=True, squeeze=False)
    edges = torch.linspace(-REACH, REACH, 62).numpy()
    for row, (label, weight) in zip(panels, weights.items(), strict=True):
        codes, scale = quantise_weight(weight)
        for axes, blend in zip(row, blends, strict=True):
            values = torch.lerp(weight.detach().float() / scale, codes, blend).cpu()
            shares = values.histc(len(edges) - 1, -REACH, REACH) / values.numel()
            axes.stairs(shares.numpy(), edges, fill=True, color="C0")
            axes.set_title(f"λ = {blend:g}", fontsize=10)
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel(label, parse_math=False)
    figure.supxlabel("weight / mean magnitude", fontsize=10)
    return figure


def _require_finished(run: Run) -> None:
    if run.status()["state"] != "finished":
        raise ForgeError(f"{run.path} has not finished. Run the cell that trains it again.")


def set_aside(run: Run, reason: str) -> None:
    """Rename an outdated run, and say why. Its exports stay at their paths, which other programs may hold."""
    if run.status()["state"] in ALIVE:
        raise ForgeError(
            f"{run.path} is still training on earlier weights. Stop it, and run this cell again."
        )
    aside = run.path.rename(unused_name(run.path.with_name(f"{run.path.name}_outdated")))
    if (aside / EXPORTS_DIR).exists():
        run.path.mkdir()
        (aside / EXPORTS_DIR).rename(run.path / EXPORTS_DIR)
    print(f"{reason} The earlier run is kept as {aside}.")


def _begun_with(run: Run) -> dict[str, Any]:
    return (record_if_used(run) or {}).get("settings", {})


def _names_the_same(init: str | None, recorded: str | None) -> bool:
    """Return whether `init` is unset, or is the `recorded` checkpoint or its run."""
    return not init or Path(recorded or "").is_relative_to(absolute_source(init, recorded))


def _dense_model(settings: QatSettings, workspace: Workspace, first: Run, resumed: bool) -> tuple[Path, Path]:
    """Return a folder of the dense model that outlives pruning, and the `init` of a run that has not begun.

    If the comparison is `resumed`, it is the model that its `first` run began from, however far that has trained since.
    """
    if resumed and (copy := origins.kept(first, "init")):
        return copy, copy
    recorded = _begun_with(first).get("init") if resumed else None
    if recorded and not Path(recorded).exists():
        raise ForgeError(
            f"{first.path} began from {recorded}, which is gone. Restore it, or choose a new {first.chosen_by}."
        )
    source = qat.starting_point(recorded or settings.init or _pretrained(settings, workspace))
    if _begun_with(first) and not resumed:  # `fit` refuses another init
        return source, source
    origins.pin(first, "init", source)
    return origins.kept(first, "init") or source, source


def _pretrained(settings: QatSettings, workspace: Workspace) -> Path:
    """Return notebook 04's run of the same name, else its default run, which is trained if it is missing."""
    named = settings.run_dir or workspace.run_dir(settings.run_name or pretrain.RUN_NAME)
    runs = (Run(folder) for folder in (named, workspace.run_dir(pretrain.RUN_NAME)))
    if not (run := next((run for run in runs if run.exists()), None)):
        shared = ("data_dir", "config", "context", "seed", "device", "dtype", "compile", "num_workers")
        given = {name: value for name, value in settings.given().items() if name in shared}
        run = pretrain.pretrain(pretrain.resolve(PretrainSettings(resume=True, **given), workspace)).run
    if (state := run.status()["state"]) != "finished":
        raise ForgeError(
            f"The dense model's run has not finished: it is {state}. Finish it with notebook 04, or set init to "
            f"{run.path} to start from it as it is."
        )
    return run.path
