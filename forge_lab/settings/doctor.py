"""The settings of `forge-lab doctor` and the first notebook."""

from pathlib import Path

from pydantic import Field

from forge_lab.errors import ForgeError
from forge_lab.settings.base import Settings


class DoctorSettings(Settings):
    """Settings of `forge-lab doctor` and notebook 01."""

    kfd_nodes: Path | None = Field(
        None, description="a copy of /sys/class/kfd/kfd/topology/nodes to read in place of this machine's"
    )

    def checked_for(self, full: bool, preset: str) -> "DoctorSettings":
        """Return these settings, or raise if they contradict the command's `full` and `preset`."""
        if full and self.kfd_nodes:
            raise ForgeError(
                "--full runs jobs on this machine, and kfd_nodes describes another. Leave one out."
            )
        if preset != "auto" and not full:
            raise ForgeError("preset sizes the jobs of --full. Add that, or leave preset out.")
        return self
