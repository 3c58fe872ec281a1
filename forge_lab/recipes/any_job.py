"""The steps that pretraining, QAT and tuning share, for callers that take any of them. The settings say which."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from forge_lab.data.examples import TrainingData
from forge_lab.models.interface import Builder
from forge_lab.recipes import distillation, pretrain, qat, tune
from forge_lab.runs import PATH_SETTINGS, run_of
from forge_lab.settings import PretrainSettings, QatSettings, TrainSettings, TuneSettings
from forge_lab.settings.training import DistillSettings
from forge_lab.training import CrossEntropy, FitResult
from forge_lab.training.objectives import as_objective
from forge_lab.training.optimizers import OptimizerFactory

T = TypeVar("T", bound=TrainSettings)
_NOT_OF_THE_DATA = (
    TrainSettings.model_fields.keys() - {"seed", "batch_size", "grad_accum"}
    | DistillSettings.model_fields.keys()
    | {"beta", "reward", "group_size", "gen_length", "temperature"}
)


def recipe_of(settings: TrainSettings) -> Any:
    """Return the module of the job that has these settings."""
    if isinstance(settings, QatSettings):
        return qat
    return tune if isinstance(settings, TuneSettings) else pretrain


def resolve(settings: T, *, own_model: bool = False) -> T:
    """Return `settings` with every default filled in. `own_model` says whether there will be a `build`."""
    options = {"own_model": own_model} if isinstance(settings, QatSettings) else {}
    return recipe_of(settings).resolve(settings, **options)


def changed(settings: T, changes: Mapping[str, Any]) -> T:
    """Return resolved `settings` with `changes`, and with the defaults that follow from those, as `min_lr` does."""
    if changes.keys() <= {"seed"} or type(settings) not in (PretrainSettings, QatSettings, TuneSettings):
        return settings.replace(**changes)
    # Only what the changes move is taken over, since a notebook's preset may have decided other defaults.
    chosen = settings.model_dump(include={*settings.chosen, *PATH_SETTINGS}, exclude_unset=True)
    chosen["run_dir"] = run_of(settings).path / "unused"  # a run that has begun would pass on its own values
    before, after = (resolve(type(settings)(**chosen | each)).model_dump() for each in ({}, dict(changes)))
    moved = {name: value for name, value in after.items() if value != before[name]}
    return settings.replace(**moved | dict(changes)).with_chosen({*settings.chosen, *changes})


def schedule(settings: T, data: TrainingData) -> T:
    """Return resolved `settings` with any length that follows from `data`."""
    return settings if (recipe := recipe_of(settings)) is pretrain else recipe.schedule(settings, data)


def data_key(settings: TrainSettings) -> str:
    """Return text that is equal for two runs if one's data can serve the other."""
    return settings.model_dump_json(exclude=_NOT_OF_THE_DATA)


def build_model(settings: TrainSettings, data: TrainingData, build: Builder | None = None) -> Any:
    """Build the model to train. For QAT this is the objective, which holds the `model` and any teacher."""
    make: Any = qat.build_objective if isinstance(settings, QatSettings) else recipe_of(settings).build_model
    return make(settings, data, build)


def train(objective: nn.Module, data: TrainingData, settings: TrainSettings, **options: Any) -> FitResult:
    """Call `fit` as the job's command does: QAT phases in its rounding, and tuning has its own objective."""
    objective = as_objective(objective)
    if isinstance(settings, QatSettings):
        return qat.train(objective, data, settings, **options)
    if isinstance(settings, TuneSettings):
        objective = tune.objective_for(objective, settings)
    return distillation.train(objective, data, settings, **options)


def run(
    settings: TrainSettings,
    build: Builder | None = None,
    loss: Callable[..., CrossEntropy] | None = None,
    optimizer: OptimizerFactory | None = None,
) -> FitResult:
    """Train the run of resolved `settings`, with any model, loss or optimizer of the user's."""
    data = recipe_of(settings).load_data(settings)
    objective = as_objective(build_model(settings, data, build))
    if loss:  # DPO and GRPO read the settings
        objective = loss(objective.model, *[settings] * hasattr(loss, "feed"))
    return train(objective, data, settings, optimizer=optimizer)
