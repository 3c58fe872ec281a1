"""Settings that choose which processes a trainer runs in."""

from pydantic import Field

from forge_lab.settings.base import Settings


class LaunchSettings(Settings):
    """How to launch a trainer. These settings apply to one start, and are not stored with the run."""

    nproc: int = Field(1, ge=1, description="processes to train in, one for each GPU")
    detach: bool = Field(False, description="train in the background, and keep going after the caller exits")

    @property
    def in_process(self) -> bool:
        """Whether training runs in the calling process, with no new process started."""
        return self.nproc == 1 and not self.detach
