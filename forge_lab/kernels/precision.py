"""Moved to `switch.py`."""

from forge_lab.kernels.switch import autocast_type

__all__ = ["autocast_type"]
