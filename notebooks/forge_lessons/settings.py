"""Parameters that only one notebook has. They load no torch, so `forge-lab run` checks them quickly."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from forge_lab.settings import FimSettings, GenerateSettings, Settings, TrainSettings
from forge_lab.settings.evaluate import TaskSettings


class SourceSettings(Settings):
    """The input and output of notebook 02, which the command takes as SRC and --out."""

    source: str | None = Field(None, description="a file, a folder, a data set's name, or stdlib")
    data_dir: Path | None = Field(
        None, description="where the shards go; later notebooks have the same parameter"
    )
    instructions: str | None = Field(None, description="a source of instruction data")


class FimDataSettings(FimSettings):
    """The text that notebook 03 rearranges, and how."""

    data_dir: Path | None = Field(None, description="a folder of text shards")
    context: int = Field(256, ge=16, description="tokens in one example")


class InstructionSettings(Settings):
    """Stage 2 of notebook 05. The notebook's other settings apply to stage 1."""

    instructions_dir: Path | None = Field(None, description="labelled shards; if none, the preset's")
    instruction_steps: int | None = Field(
        None, ge=1, description="stage 2's max_steps; if none, the preset's"
    )
    instruction_lr: float | None = Field(
        None, gt=0, description="stage 2's constant learning rate; if none, 3e-4, and less for a wide model"
    )


class SortingSettings(TrainSettings):
    """How notebook 07's models train, on either task. Their runs record this class's name as their job."""

    WARMUP_SHARE: ClassVar[float] = 1 / 60

    task: Literal["words", "sorting"] = Field(
        "sorting",
        description="words (many right answers) or sorting (one); the notebook uses words unless digits is set",
    )
    digits: int = Field(16, ge=8, le=1000, description="digits in one sorting problem")


class DenoiseSettings(GenerateSettings):
    """What notebook 07 decodes, and how."""

    problems: int = Field(100, ge=1, description="unseen problems on which each strategy is scored")
    pretrained: str | None = Field(
        None, description="a diffusion model's name, folder or run; if none, that section is skipped"
    )
    prompt: str = Field(
        "Why is the sky blue?",
        description="a problem for the models trained here, or text for the pretrained one",
    )


class ComparisonSettings(TaskSettings):
    """What notebook 09 tunes on, and what it compares."""

    conversations: str | None = Field(
        None, description="conversations to tune on: a file, folder or data set; if none, the preset's"
    )
    reference: str | None = Field(
        "HuggingFaceTB/SmolLM2-135M", description="a published model to compare with; if none, it is skipped"
    )
