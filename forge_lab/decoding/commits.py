"""Which masks a diffusion step works on, and how many of its proposals it commits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from forge_lab.errors import ForgeError
from forge_lab.settings import GenerateSettings


class Block(NamedTuple):
    positions: Sequence[int]
    steps: int  # the most that it may take


def plan_blocks(masks: Sequence[int], settings: GenerateSettings) -> list[Block]:
    """Cut the masks' positions into blocks, and share the steps among those by size."""
    starts = range(0, len(masks), settings.block_length)
    steps = settings.steps or len(masks)
    if steps < len(starts):
        raise ForgeError(
            f"{len(masks):,} masks in blocks of {settings.block_length:,} need at least {len(starts):,} steps, "
            f"not {steps:,}. Raise steps or block_length."
        )
    blocks = []
    for number, start in enumerate(starts, 1):
        positions = masks[start : start + settings.block_length]
        fair = math.ceil(steps * len(positions) / (len(masks) - start))
        blocks.append(Block(positions, min(fair, len(positions), steps - (len(starts) - number))))
        steps -= blocks[-1].steps
    return blocks


def commit_count(confidences: Tensor | Sequence[float], steps_left: int, settings: GenerateSettings) -> int:
    """An even share of the block's open masks, or more where `threshold` or `factor` allows it.

    Only those two rules read anything from the device: one number.
    """
    values, confident = torch.as_tensor(confidences, dtype=torch.float64), 0
    if settings.threshold is not None:
        confident = int((values >= settings.threshold).sum())
    elif settings.factor is not None:
        counts = torch.arange(1, len(values) + 1, device=values.device)
        confident = int(((counts + 1) * (1 - values.sort(descending=True).values) < settings.factor).sum())
    return max(confident, math.ceil(len(values) / steps_left))
