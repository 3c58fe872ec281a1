"""Settings of notebook 07."""

from pydantic import Field

from forge_lab.settings.generate import GenerateSettings
from forge_lab.settings.training import TrainSettings


class SortingSettings(TrainSettings):
    """Training a diffusion model and an autoregressive one to sort digits."""

    digits: int = Field(16, ge=8, le=1000, description="digits in one problem")


class DenoiseSettings(GenerateSettings):
    """What notebook 07 decodes, and how."""

    problems: int = Field(100, ge=1, description="unseen problems on which each strategy is scored")
    pretrained: str | None = Field(
        None, description="a LLaDA's name or folder, or a diffusion run; none skips it"
    )
    prompt: str = Field(
        "Why is the sky blue?",
        description="digits for the model trained here, or text for the pretrained one",
    )
