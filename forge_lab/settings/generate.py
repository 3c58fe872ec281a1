"""Settings of `forge-lab generate`, and of the samples in notebooks."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, model_validator

from forge_lab.settings.base import Settings
from forge_lab.settings.notebook import Device, Seed

DIFFUSION_SETTINGS = (
    *("block_length", "steps", "remasking", "cfg_scale", "threshold", "factor"),
    *("block_size", "open_blocks", "open_at", "cache"),
)


class DrawSettings(Settings):
    """How new tokens are drawn, from any kind of model."""

    gen_length: int = Field(128, ge=0, description="the most new tokens; 0 only fills the prompt's masks")
    temperature: float = Field(0.0, ge=0, description="0 takes the likeliest token; higher is more varied")
    top_p: float = Field(1.0, gt=0, le=1, description="draw from the likeliest tokens that add up to this")
    seed: Seed = 0
    device: Device = "auto"


class GenerateSettings(DrawSettings):
    """Settings of `forge-lab generate`. Those from `block_length` to `cache` are for diffusion models."""

    chat: bool = Field(False, description="send the prompt as a user's turn, in the model's chat template")
    block_length: int = Field(
        32, ge=1, description="masks that are filled before any later one; a block model takes its own size"
    )
    steps: int | None = Field(None, ge=1, description="the most passes; none allows one for each mask")
    remasking: Literal["low_confidence", "random"] = Field(
        "low_confidence", description="which proposals a step takes back: low_confidence or random"
    )
    cfg_scale: float = Field(0.0, ge=0, description="strength of classifier-free guidance; 0 is none")
    threshold: float | None = Field(None, ge=0, le=1, description="commit every token that is this confident")
    factor: float | None = Field(
        None, gt=0, description="commit the most tokens n for which (n + 1)(1 - confidence) stays below this"
    )
    block_size: int | None = Field(
        None,
        ge=0,
        description="the attention's blocks, if the checkpoint has them wrong; 0 attends everywhere",
    )
    open_blocks: int = Field(1, ge=1, le=64, description="the most blocks that one pass commits tokens in")
    open_at: float = Field(
        0.1, ge=0, le=1, description="the filled share of a block at which the next one opens"
    )
    cache: Literal["exact", "none", "prefix", "dual"] = Field(
        "exact",
        description="keys and values to reuse: exact (a block model's finished blocks), none, or the "
        "approximate prefix (before the block) and dual (on both sides)",
    )
    graph: bool = Field(True, description="on a GPU, replay a repeated pass as a CUDA or HIP graph")
    compile: bool | None = Field(
        None,
        description="compile the layer inside that graph; none does so when a call is long enough to repay it",
    )

    @model_validator(mode="after")
    def _one_rule(self) -> GenerateSettings:
        if (self.threshold is not None) + (self.factor is not None) + (self.remasking == "random") > 1:
            raise ValueError(
                "threshold, factor and remasking=random each choose what is committed. Give one."
            )
        if self.open_blocks > 1 and self.threshold is None and self.factor is None:
            raise ValueError("Later open blocks commit only confident tokens. Give threshold or factor too.")
        return self


class SampleSettings(DrawSettings):
    """The samples that close a training notebook."""

    prompt: str = Field("def ", description="the text that the model continues")
