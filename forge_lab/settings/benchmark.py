"""Settings of the speed benchmarks."""

from typing import Any

from pydantic import Field, field_validator

from forge_lab.settings.base import Settings


class BenchmarkSettings(Settings):
    """Settings of `python -m forge_lab.benchmarks` and notebook 08."""

    cases: tuple[str, ...] = Field((), description="names of the cases to run; if empty, the usual ones")
    quick: bool = Field(
        False, description="run fewer rounds, and skip the compiled peers and the race to a target loss"
    )

    @field_validator("cases", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return value.strip("[]").replace(",", " ").split() if isinstance(value, str) else value or ()
