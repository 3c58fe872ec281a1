"""Settings of notebook 07."""

from typing import ClassVar, Literal

from pydantic import Field

from forge_lab.settings.generate import GenerateSettings
from forge_lab.settings.training import TrainSettings


class SortingSettings(TrainSettings):
    """Settings for training notebook 07's small models on one of its two tasks."""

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
