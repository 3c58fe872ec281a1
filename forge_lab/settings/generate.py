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
    """Settings for sampling new tokens from any kind of model."""

    gen_length: int = Field(128, ge=0, description="maximum new tokens; 0 only fills the masks in the prompt")
    temperature: float = Field(0.0, ge=0, description="0 takes the likeliest token; higher is more varied")
    top_p: float = Field(
        1.0, gt=0, le=1, description="sample from the likeliest tokens whose probabilities add up to this"
    )
    seed: Seed = 0
    device: Device = "auto"


class GenerateSettings(DrawSettings):
    """Settings of `forge-lab generate`. Those from `block_length` to `cache` are for diffusion models."""

    chat: bool = Field(False, description="send the prompt as a user's turn, in the model's chat template")
    block_length: int = Field(
        32,
        ge=1,
        description="tokens that are unmasked before any later one; a block-diffusion model uses its block size",
    )
    steps: int | None = Field(None, ge=1, description="maximum forward passes; if none, one for each mask")
    remasking: Literal["low_confidence", "random"] = Field(
        "low_confidence", description="which predictions each step masks again: low_confidence or random"
    )
    cfg_scale: float = Field(0.0, ge=0, description="strength of classifier-free guidance; 0 turns it off")
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="unmask every position whose likeliest token has this probability or more",
    )
    factor: float | None = Field(
        None,
        gt=0,
        description="unmask the n most confident tokens, for the largest n with (n + 1)(1 - confidence) below this",
    )
    block_size: int | None = Field(
        None,
        ge=0,
        description="the attention mask's block size, to override the checkpoint's; 0 is full attention",
    )
    open_blocks: int = Field(1, ge=1, le=64, description="maximum blocks in which one pass unmasks tokens")
    open_at: float = Field(
        0.1, ge=0, le=1, description="the share of a block that must be unmasked before the next block opens"
    )
    cache: Literal["exact", "none", "prefix", "dual"] = Field(
        "exact",
        description="the KV cache: exact (a block-diffusion model's finished blocks), none, or the approximate prefix"
        " (tokens before the block) and dual (tokens on both sides); none also works for an autoregressive model",
    )
    lookup: bool = Field(
        True,
        description="guess tokens from the text so far, and check them in one pass; the tokens stay the same",
    )
    graph: bool = Field(
        True, description="record a repeated pass and replay it: on a GPU, as a CUDA or HIP graph"
    )
    compile: bool | None = Field(
        None,
        description="torch.compile the layers inside that graph; if none, after 10,000 passes; "
        "true also replays your own layers",
    )

    @model_validator(mode="after")
    def _check_unmasking_rule(self) -> GenerateSettings:
        if (self.threshold is not None) + (self.factor is not None) + (self.remasking == "random") > 1:
            raise ValueError(
                "threshold, factor and remasking=random each decide which tokens are unmasked. Give one."
            )
        if self.open_blocks > 1 and self.threshold is None and self.factor is None:
            raise ValueError(
                "open_blocks unmasks only confident tokens in later blocks. Give threshold or factor too."
            )
        return self


class AnswerSettings(Settings):
    """The further settings of `forge-lab generate --dataset`."""

    samples: int = Field(
        1,
        ge=1,
        description="with dataset: answers to each prompt; several are drawn at temperature 1 by default",
    )
    batch_size: int | None = Field(
        None,
        ge=1,
        description="with dataset: prompts that are decoded together; if none, as many as suit the device",
    )


class SampleSettings(DrawSettings):
    """Settings for the text samples at the end of a training notebook."""

    prompt: str = Field("def ", description="the text that the model continues")
