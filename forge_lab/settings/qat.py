"""Settings of ternary training, and of export."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from forge_lab.settings.base import Settings
from forge_lab.settings.training import ShapeSettings, TrainSettings


class QatSettings(ShapeSettings, TrainSettings):
    """Settings of `forge-lab qat` and notebook 05. Stage 2 has defaults of its own, in recipes/qat.py."""

    # The data and the teacher are identified by their content, so their paths may change on resume.
    CHANGEABLE: ClassVar[frozenset[str]] = TrainSettings.CHANGEABLE | {"data_dir", "epochs", "teacher"}
    WARMUP_SHARE: ClassVar[float] = 1 / 30

    stage: int = Field(
        1, ge=1, le=2, description="1 trains on text; 2 on instructions, with the defaults in docs/ternary.md"
    )
    data_dir: Path | None = Field(None, description="shards: of text for stage 1, labelled for stage 2")
    init: str | None = Field(
        None, description="the run, checkpoint or model to start from; stage 2 finds stage 1 in run_dir"
    )
    random_init: bool = Field(False, description="start from random weights, as stage 1 does without init")
    context: int | None = Field(
        None, ge=2, description="tokens in one example; if none, the model's context, at most 2,048"
    )
    sub_norms: bool = Field(False, description="add a norm before each block's two output projections")
    optimizer: Literal["adamw", "muon"] = Field(
        "muon", description="muon for the matrices inside the layers, or adamw, which is stage 2's default"
    )
    max_lr: float = Field(
        4e-3,
        gt=0,
        description="learning rate after the warm-up; the default is for muon at a width of 256, and falls with "
        "the width's square root",
    )
    schedule: Literal["cosine", "wsd"] = Field(
        "wsd", description=TrainSettings.model_fields["schedule"].description
    )
    decay_share: float = Field(
        0.9, gt=0, le=1, description=TrainSettings.model_fields["decay_share"].description
    )
    min_lr: float = Field(2e-5, ge=0, description=TrainSettings.model_fields["min_lr"].description)
    lambda_steps: int | None = Field(
        None,
        ge=0,
        description="steps over which quantisation (λ) rises from 0 to 1; if none, a fifth of the run, at most 1,000",
    )
    distill: float = Field(
        0.8,
        ge=0,
        le=1,
        description="the teacher's share of the loss at the start; 0 without a teacher or a dense init",
    )
    distill_steps: int | None = Field(
        None,
        ge=0,
        description="steps over which that share falls to 0; 0 keeps it constant; if none, the run's, at most 5,000",
    )
    teacher: str | None = Field(None, description="the model to distil from; if none, init")
    epochs: int = Field(1, ge=1, description="stage 2's passes over the shards, unless max_steps is set")


class ExportSettings(Settings):
    """Settings of `forge-lab export`."""

    to: Literal["hf", "gguf"] = Field(
        "hf", description="hf (a folder for transformers) or gguf (a file for llama.cpp)"
    )
    gguf_type: Literal["TQ2_0", "TQ1_0", "Q8_0", "F16"] | None = Field(
        None,
        description="TQ2_0, TQ1_0, Q8_0 or F16; if none, TQ2_0 for a ternary model and F16 for a dense one",
    )
    trust_remote_code: bool = Field(
        False, description="run the Python code that comes with an adapter's base"
    )

    @field_validator("gguf_type", mode="before")
    @classmethod
    def _upper_case(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value
