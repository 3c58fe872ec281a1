"""Settings of `forge-lab generate`, and of the samples in notebooks."""

from pydantic import Field

from forge_lab.settings.base import Settings
from forge_lab.settings.notebook import Device, Seed


class GenerateSettings(Settings):
    """How new tokens are drawn."""

    gen_length: int = Field(128, ge=1, description="the most new tokens")
    temperature: float = Field(0.0, ge=0, description="0 takes the likeliest token; higher is more varied")
    top_p: float = Field(1.0, gt=0, le=1, description="draw from the likeliest tokens that add up to this")
    seed: Seed = 0
    device: Device = "auto"


class SampleSettings(GenerateSettings):
    """The samples that close a training notebook."""

    prompt: str = Field("def ", description="the text that the model continues")
