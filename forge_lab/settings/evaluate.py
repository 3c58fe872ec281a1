"""Settings of `forge-lab eval`, `forge-lab chat` and notebook 09."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from forge_lab.settings.base import Settings
from forge_lab.settings.generate import DrawSettings, GenerateSettings


class TaskSettings(Settings):
    """The tasks to score a model on."""

    tasks: str | None = Field(None, description="tasks of lm-evaluation-harness, with commas between them")
    include_path: Path | None = Field(None, description="a folder of your own task files for the harness")
    num_fewshot: int | None = Field(None, ge=0, description="examples in each prompt; none takes the task's")
    code: str | None = Field(
        None, description="humaneval, infilling, or a file of such problems; several with commas"
    )
    run_code: bool = Field(
        False, description="run the generated code for pass@k, with your rights: this is NOT a sandbox"
    )
    limit: int | None = Field(None, ge=1, description="score only the first documents or problems of each")


class EvalSettings(TaskSettings, GenerateSettings):
    """Settings of `forge-lab eval`. Those of decoding, where given, override a task's own."""

    data_dir: Path | None = Field(None, description="shards to measure loss, perplexity and bits per byte on")
    split: Literal["val", "train", "all"] | None = Field(
        None, description="val, train or all documents of data_dir; none takes val if there are any"
    )
    context: int | None = Field(
        None, ge=2, description="the most tokens in a pass; none takes the model's, up to 2,048 for data_dir"
    )
    batch_size: int = Field(16, ge=1, description="the most rows in a pass")
    draws: int = Field(32, ge=1, description="maskings that a diffusion model's bound is averaged over")
    samples: int = Field(1, ge=1, description="completions of each code problem; pass@k needs k or more")
    time_limit: int = Field(3, ge=1, le=3600, description="seconds of CPU time for each generated program")
    memory_limit: int = Field(2048, ge=64, le=2**30, description="MiB of memory for each generated program")
    gen_length: int = Field(384, ge=1, description="the most new tokens; a harness task has its own default")
    chat: bool = Field(False, description="lay the harness's prompts out in the model's chat template")
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the model")

    @model_validator(mode="after")
    def _consistent(self) -> EvalSettings:
        if self.samples > 1 and not self.temperature:
            raise ValueError("At temperature 0 all samples are the same. Set a temperature, such as 0.8.")
        if self.include_path and not self.tasks:
            raise ValueError("include_path only says where tasks are found. Name them in tasks.")
        return self


class ComparisonSettings(TaskSettings):
    """What notebook 09 tunes on, and what it compares."""

    conversations: str | None = Field(
        None, description="conversations to tune on: a file, folder or data set; none takes the preset's"
    )
    reference: str | None = Field(
        "HuggingFaceTB/SmolLM2-135M", description="a published model to compare with; none leaves it out"
    )


class ReplySettings(DrawSettings):
    """How any kind of model answers in a chat."""

    system: str | None = Field(None, description="the system prompt; none takes the chat template's own")
    gen_length: int = Field(512, ge=1, description="the most tokens in an answer")


class ChatSettings(ReplySettings, GenerateSettings):
    """Settings of `forge-lab chat`, with those of a diffusion model's sampler."""

    chat: bool = Field(True, description="has no effect here: a chat always uses the chat template")
