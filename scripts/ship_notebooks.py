"""The wheel's build hook, which puts the notebooks where `forge-lab init` looks for them."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShipNotebooks(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # that install reads them from the checkout
            for path in Path(self.root, "notebooks").glob("*.ipynb"):
                build_data["force_include"][str(path)] = f"forge_lab/_notebooks/{path.name}"
