"""The settings of `forge-lab doctor` and the first notebook."""

from pathlib import Path

from pydantic import Field

from forge_lab.settings.base import Settings


class DoctorSettings(Settings):
    """Settings of `forge-lab doctor` and notebook 01."""

    kfd_nodes: Path | None = Field(
        None, description="a copy of /sys/class/kfd/kfd/topology/nodes to read in place of this machine's"
    )
