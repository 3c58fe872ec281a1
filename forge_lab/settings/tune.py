"""Settings of instruction tuning."""

from typing import Any, ClassVar

from pydantic import Field

from forge_lab.settings.training import TrainSettings


def _default(name: str, value: float, **limits: Any) -> Any:
    """Redeclare a field of `TrainSettings` with another default."""
    return Field(value, description=TrainSettings.model_fields[name].description, **limits)


class TuneSettings(TrainSettings):
    """Settings of `forge-lab tune` and notebook 06."""

    # A run's files can come from anyone, so they never grant trust.
    PER_START: ClassVar[frozenset[str]] = TrainSettings.PER_START | {"trust_remote_code"}
    # The base and the data are recognised by their content, so they may move.
    CHANGEABLE: ClassVar[frozenset[str]] = (
        TrainSettings.CHANGEABLE | PER_START | {"model", "dataset", "epochs"}
    )

    model: str | None = Field(
        None,
        min_length=1,
        description="the base: a causal model's name or folder, or a run; none takes one that fits the machine",
    )
    dataset: str | None = Field(
        None,
        min_length=1,
        description="JSON Lines of instruction, input and output, or a folder of them; none takes the kit's pairs",
    )
    epochs: int = Field(3, ge=1, description="passes over the examples, unless max_steps is set")
    full: bool = Field(
        False, description="train every weight, not an adapter; the rate then follows the model's width"
    )
    use_4bit: bool = Field(False, description="QLoRA: hold the base in NF4, with double quantisation")
    lora_rank: int = Field(16, ge=1, description="the rank of each adapter")
    lora_alpha: int = Field(32, ge=1, description="an adapter's output is scaled by lora_alpha / lora_rank")
    lora_dropout: float = Field(0.05, ge=0, lt=1, description="dropout on an adapter's input")
    lora_targets: str = Field(
        "attention",
        min_length=1,
        description="the layers that get adapters: attention (q, k, v and o), all, or names with commas",
    )
    context: int | None = Field(
        None,
        ge=2,
        description="longer examples are counted and left out; none takes 1,024 or the model's limit",
    )
    chat_template: bool = Field(
        True, description="lay examples out by the model's template if it has one, and else under headings"
    )
    val_fraction: float = Field(
        0.05, ge=0, lt=1, description="share of dataset held out for validation, up to 256 examples"
    )
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the model")

    max_steps: int | None = Field(None, ge=1, description="the step to stop at; none follows epochs")
    warmup_steps: int | None = Field(  # type: ignore[assignment]
        None, ge=0, description="steps over which the rate rises; none takes a tenth of the schedule"
    )
    batch_size: int = _default("batch_size", 2, ge=1)
    max_lr: float = _default("max_lr", 2e-4, gt=0)
    min_lr: float = _default("min_lr", 2e-5, ge=0)
    weight_decay: float = _default("weight_decay", 0.01, ge=0)
    num_workers: int = _default("num_workers", 0, ge=0)
    log_every: int = _default("log_every", 1, ge=1)
    save_every: int = _default("save_every", 50, ge=1)
    val_every: int = _default("val_every", 50, ge=1)
