"""Moved to `loop`."""

from forge_lab.training.loop import deferred_signals

__all__ = ["deferred_signals"]
