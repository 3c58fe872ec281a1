"""What a tuning run learns from: instructions (sft), preferences (dpo) or a reward (grpo), and what follows from it."""

from typing import Any

from torch import nn

from forge_lab.data.feedback import first_fields
from forge_lab.data.text.records import has_known_fields, is_preference
from forge_lab.errors import ForgeError
from forge_lab.feedback import DPO, GRPO
from forge_lab.runs import run_of
from forge_lab.settings import TuneSettings
from forge_lab.training import CrossEntropy
from forge_lab.training.objectives import as_objective
from forge_lab.training.resume import recorded_settings

# The settings that only some methods read.
USED_BY = {
    "beta": ("dpo",),
    "chat": ("dpo", "grpo"),
    **dict.fromkeys(("reward", "group_size", "gen_length", "temperature"), ("grpo",)),
    **dict.fromkeys(("teacher", "lora_dropout", "balance_weight"), ("sft",)),
}
SAMPLE_SETTINGS = (
    "chat",
    "gen_length",
    "temperature",
)  # in a notebook without a reward, these are its samples'
# Each method's learning rate as a share of supervised tuning's: with an adapter, and in full.
RATE_SHARES = {"sft": (1, 1), "dpo": (1 / 8, 1 / 20), "grpo": (1 / 3, 1 / 10)}
PROMPTS_A_STEP = 4
_PURPOSES = {"sft": "instructions", "dpo": "preference pairs", "grpo": "a reward"}


class AnswerLoss(CrossEntropy):
    """The objective of supervised tuning: the cross-entropy of the answers, since only they have targets."""


def with_method(settings: TuneSettings, *, in_notebook: bool) -> TuneSettings:
    """Choose the method, unless it is set or the run has one, and refuse the settings of any other."""
    method = settings.method or ("grpo" if settings.reward else _method_for(settings.dataset))
    if in_notebook and method == "sft":
        settings = TuneSettings(**{k: v for k, v in settings.given().items() if k not in SAMPLE_SETTINGS})
    for name, methods in USED_BY.items():
        if method not in methods and getattr(settings, name) != TuneSettings.model_fields[name].default:
            raise ForgeError(
                f"{name} is for tuning on {' or '.join(map(_PURPOSES.__getitem__, methods))}, and this run learns "
                f"from {_PURPOSES[method]}. Leave it out."
            )
    if method == "grpo" and not settings.reward:
        before = run_of(settings).settings().get("reward")
        raise ForgeError(
            f"This run learns from the reward {before}. Give reward again: a stored run never starts any code."
            if before
            else "grpo needs a reward. Set reward to FILE.py:FUNCTION."
        )
    began = recorded_settings(settings).get(
        "reward"
    )  # `fit` compares the code of the functions that both have
    if began and settings.reward and began.count(",") != settings.reward.count(","):
        raise ForgeError(f"This run learns from the reward {began}. Give that, or start a new run.")
    for name in ("temperature", "gen_length") if method == "grpo" else ():
        if not getattr(settings, name):
            raise ForgeError(
                f"With {name} 0, a group's answers are all the same, and teach nothing. Raise it."
            )
    if method != "sft" and not settings.dataset:
        raise ForgeError(
            f"{method} needs a dataset, with {'prompts' if settings.reward else 'preference pairs'}."
        )
    return settings.replace(method=method)


def _method_for(dataset: str | None) -> str:
    """Return the method that the data set's first record calls for, given that there is no reward."""
    fields = first_fields(dataset) if dataset else {}
    if "prompt" in fields and not has_known_fields(tuple(fields), None):
        raise ForgeError(
            f"{dataset} has prompts without answers. Set reward to learn from a reward, or add a field completion."
        )
    return "dpo" if is_preference(fields) else "sft"


def objective_for(model: nn.Module, settings: TuneSettings) -> Any:
    """Return the objective of resolved `settings` around a model. A user's own objective must be of their method."""
    objective, kind = as_objective(model), {"dpo": DPO, "grpo": GRPO}.get(settings.method or "")
    if type(objective) is CrossEntropy:
        return kind(objective.model, settings) if kind else AnswerLoss(objective.model)
    if kind and not isinstance(objective, kind):
        raise ForgeError(
            f"This run learns from {_PURPOSES[str(settings.method)]}, so your loss must be a subclass of "
            f"forge_lab.feedback.{kind.__name__}."
        )
    return objective
