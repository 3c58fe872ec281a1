"""The learning rate of each step. It depends on the schedule's length, never on where a run stops."""

import math

from forge_lab.settings import TrainSettings

SHORTEST_DECAY = 100
OPEN_ENDED_STEPS = 100_000


def default_schedule_steps(max_steps: int | None, warmup_steps: int) -> int:
    """Return `max_steps`, but at least 100 steps past the warm-up, so that a short trial can be continued."""
    return max(max_steps or OPEN_ENDED_STEPS, warmup_steps + SHORTEST_DECAY)


def learning_rate(step: int, settings: TrainSettings) -> float:
    """Return the rate of update `step`, counted from 1. After the schedule's end it stays at `min_lr`."""
    warmup = settings.warmup_steps
    if step <= warmup:
        return settings.max_lr * step / warmup
    length = settings.schedule_steps or default_schedule_steps(settings.max_steps, warmup)
    progress = min((step - warmup) / (length - warmup), 1.0)
    if settings.schedule == "cosine":
        height = (1 + math.cos(math.pi * progress)) / 2
    else:
        height = min((1 - progress) / settings.decay_share, 1.0)
    return settings.min_lr + (settings.max_lr - settings.min_lr) * height
