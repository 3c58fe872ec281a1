"""Settings of tuning on instructions, preferences or a reward."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator

from forge_lab.settings.training import DistillSettings, TrainSettings


class Reward(str):
    """The setting `reward` with its `functions`. It is their name as text, and a run stores nothing else."""

    functions: list[Callable[..., Any]]

    @classmethod
    def of(cls, functions: Sequence[Callable[..., Any]], name: str = "") -> "Reward":
        reward = cls(name or ",".join(map(name_of, functions)))
        reward.functions = list(functions)
        return reward


def name_of(function: Any) -> str:
    """Return the name of a function, of the one in a `functools.partial`, or of a callable object's class."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


def _default(name: str, value: float, **limits: Any) -> Any:
    """Redeclare a field of `TrainSettings` with another default."""
    return Field(value, description=TrainSettings.model_fields[name].description, **limits)


class TuneSettings(DistillSettings, TrainSettings):
    """Settings of `forge-lab tune` and notebook 06."""

    # Never read these from run.json: they run code, and a run's files can come from anyone.
    PER_START: ClassVar[frozenset[str]] = TrainSettings.PER_START | {"trust_remote_code", "reward"}
    # The base model, the data and the teacher are identified by their content, so their paths may change on resume.
    CHANGEABLE: ClassVar[frozenset[str]] = (
        TrainSettings.CHANGEABLE | PER_START | {"model", "dataset", "epochs", "teacher"}
    )

    model: str | None = Field(
        None,
        min_length=1,
        description="the base model: a causal model's name or folder, or a run; if none, one that fits the machine",
    )
    dataset: str | None = Field(
        None,
        min_length=1,
        description="instructions, preference pairs or prompts: a file, folder or data set; if none, the built-in "
        "migration pairs",
    )
    method: Literal["sft", "dpo", "grpo"] | None = Field(
        None,
        description="sft, dpo or grpo; if none, grpo with a reward, dpo on preference pairs, and otherwise sft",
    )
    beta: float = Field(
        0.1, gt=0, description="with dpo: a higher one keeps the model closer to the starting one"
    )
    reward: str | None = Field(
        None, min_length=1, description="FILE.py:FUNCTION, which scores sampled answers; several are added up"
    )
    group_size: int = Field(
        8, ge=2, le=4096, description="with a reward: the answers sampled for each prompt"
    )
    gen_length: int = Field(256, ge=0, description="with a reward: the most tokens in an answer")
    temperature: float = Field(1.0, ge=0, description="with a reward: that of the samples, above 0")
    chat: bool = Field(
        False, description="with dpo or grpo: send a text prompt as a user's turn, in the chat template"
    )
    epochs: int = Field(
        3,
        ge=1,
        description="passes over the examples, unless max_steps is set; 1 with dpo or grpo; a tiny data set gets more",
    )
    full: bool = Field(False, description="train every weight instead of an adapter")
    use_4bit: bool = Field(False, description="QLoRA: hold the base in NF4, with double quantisation")
    lora_rank: int = Field(16, ge=1, description="the rank of each adapter")
    lora_alpha: int = Field(32, ge=1, description="an adapter's output is scaled by lora_alpha / lora_rank")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="dropout on an adapter's input")
    lora_targets: str = Field(
        "all",
        min_length=1,
        description="layers that get adapters: all, attention (q, k, v and o), or names separated by commas",
    )
    balance_weight: float | None = Field(
        None,
        ge=0,
        description="weight of a mixture of experts' load-balancing loss; if none, the model's own",
    )
    context: int | None = Field(
        None,
        ge=2,
        description="maximum tokens in an example (longer ones are left out); if none, 1,024 or the model's limit",
    )
    chat_template: bool = Field(
        True,
        description="format examples with the model's chat template; without one, plain headings are used",
    )
    val_fraction: float = Field(
        0.05, ge=0, lt=1, description="share of dataset held out for validation, up to 256 examples"
    )
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the model")

    max_steps: int | None = Field(
        None, ge=1, description="the step to stop at; if none, it is computed from epochs"
    )
    batch_size: int = _default("batch_size", 2, ge=1)
    grad_accum: int = Field(
        8, ge=1, description="micro-batches in one optimizer step; a small data set gets fewer"
    )
    max_lr: float = Field(
        2e-4,
        gt=0,
        description="learning rate after the warm-up; a model narrower than 7B gets more, and full less",
    )
    min_lr: float = Field(
        2e-5, ge=0, description="learning rate at the end of the schedule; unless set, a tenth of max_lr"
    )
    weight_decay: float = _default("weight_decay", 0.01, ge=0)
    num_workers: int = _default("num_workers", 0, ge=0)
    log_every: int = _default("log_every", 1, ge=1)
    save_every: int = _default("save_every", 50, ge=1)
    val_every: int = _default("val_every", 50, ge=1)

    @field_validator("reward", mode="wrap")
    @classmethod
    def _take_functions(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        functions = value if isinstance(value, list | tuple) else [value]
        if functions and all(map(callable, functions)):
            return Reward.of(functions)
        if functions is value and all(isinstance(each, str) for each in value):
            value = ",".join(value)
        return value if isinstance(value, Reward) else validate(value)
