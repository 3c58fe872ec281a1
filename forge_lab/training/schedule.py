"""Moved to `optimizers.py`."""

from forge_lab.training.optimizers import OPEN_ENDED_STEPS, SHORTEST_DECAY, learning_rate

__all__ = ["OPEN_ENDED_STEPS", "SHORTEST_DECAY", "learning_rate"]
