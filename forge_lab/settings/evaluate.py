"""Settings of `forge-lab eval`, `forge-lab chat` and notebook 09."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from forge_lab.settings.base import Settings
from forge_lab.settings.generate import DrawSettings, GenerateSettings


class TaskSettings(Settings):
    """The tasks to score a model on."""

    tasks: str | None = Field(None, description="tasks of lm-evaluation-harness, separated by commas")
    include_path: Path | None = Field(None, description="a folder of your own task files for the harness")
    num_fewshot: int | None = Field(
        None, ge=0, description="examples in each prompt; if none, the task's default"
    )
    code: str | None = Field(
        None, description="humaneval, infilling, or a file of such problems; separate several by commas"
    )
    run_code: bool = Field(
        False, description="run the generated code for pass@k, with your permissions: this is NOT a sandbox"
    )
    limit: int | None = Field(
        None, ge=1, description="score only this many documents or problems of each task"
    )


class EvalSettings(TaskSettings, GenerateSettings):
    """Settings of `forge-lab eval`. Decoding settings that are set explicitly override a task's own."""

    data_dir: Path | None = Field(
        None,
        description="shards to measure loss, perplexity and bits per byte on; if none and no task, a run's own data",
    )
    split: Literal["val", "train", "all"] | None = Field(
        None,
        description="which documents of data_dir or of the run to score: val, train or all; if none, the held-out ones",
    )
    context: int | None = Field(
        None,
        ge=2,
        description="maximum tokens in a forward pass; if none, the model's context (at most 2,048 for data_dir)",
    )
    batch_size: int = Field(16, ge=1, description="maximum rows in a forward pass")
    draws: int = Field(
        32, ge=1, description="random maskings over which a diffusion model's loss bound is averaged"
    )
    samples: int = Field(1, ge=1, description="completions of each code problem; pass@k needs k or more")
    time_limit: int = Field(3, ge=1, le=3600, description="seconds of CPU time for each generated program")
    memory_limit: int = Field(2048, ge=64, le=2**30, description="MiB of memory for each generated program")
    gen_length: int = Field(384, ge=1, description="maximum new tokens; a harness task has its own default")
    chat: bool = Field(False, description="format the harness's prompts with the model's chat template")
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the model")

    @model_validator(mode="after")
    def _check_combination(self) -> EvalSettings:
        if self.samples > 1 and not self.temperature:
            raise ValueError("At temperature 0 all samples are the same. Set a temperature, such as 0.8.")
        if self.include_path and not self.tasks:
            raise ValueError("include_path only says where tasks are found. Name them in tasks.")
        return self


class ReplySettings(DrawSettings):
    """Settings for generating an answer in a chat, with any kind of model."""

    system: str | None = Field(None, description="the system prompt; if none, the chat template's default")
    gen_length: int = Field(512, ge=1, description="maximum tokens in an answer")


class ChatSettings(ReplySettings, GenerateSettings):
    """Settings of `forge-lab chat`, including those of a diffusion model's sampler."""
