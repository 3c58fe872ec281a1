"""The schedule of diffusion decoding: which masks a step works on, and how many tokens it commits."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from forge_lab.errors import ForgeError
from forge_lab.settings import GenerateSettings


class Block(NamedTuple):
    """The positions of masks that are decoded together, and their budget of steps."""

    positions: Sequence[int]
    steps: int  # the most that it may take


def plan_blocks(
    masks: Sequence[int], settings: GenerateSettings, block_size: int | None = None
) -> list[Block]:
    """Cut the masks' positions into blocks, and share the steps among those by size.

    With the `block_size` of a block-diffusion model, the cuts are the model's own. A `block_length` adds more.
    """
    length = settings.block_length
    if block_size is None:
        groups = [masks[start : start + length] for start in range(0, len(masks), length)]
    else:
        length = length if "block_length" in settings.given() else block_size
        runs = groupby(masks, lambda position: (position // block_size, position % block_size // length))
        groups = [list(positions) for _, positions in runs]
    steps, left = settings.steps or len(masks), len(masks)
    if steps < len(groups):
        remedy = "Raise steps." if length == block_size else "Raise steps or block_length."
        raise ForgeError(
            f"{len(masks):,} masks in blocks of {length:,} need at least {len(groups):,} steps, "
            f"not {steps:,}. {remedy}"
        )
    blocks = []
    for number, positions in enumerate(groups, 1):
        fair = math.ceil(steps * len(positions) / left)
        blocks.append(Block(positions, min(fair, len(positions), steps - (len(groups) - number))))
        steps, left = steps - blocks[-1].steps, left - len(positions)
    return blocks


def commit_count(confidences: Tensor | Sequence[float], steps_left: int, settings: GenerateSettings) -> int:
    """Return how many tokens to commit: an even share of the masks left, or more by `threshold` or `factor`."""
    return max(confident_count(confidences, settings), math.ceil(len(confidences) / steps_left))


def confident_count(confidences: Tensor | Sequence[float], settings: GenerateSettings) -> int:
    """Count the proposals that `threshold` or `factor` accepts. With neither, return 0 without a GPU read."""
    values = torch.as_tensor(confidences, dtype=torch.float64)
    if settings.threshold is not None:
        return int((values >= settings.threshold).sum())
    if settings.factor is not None:
        counts = torch.arange(1, len(values) + 1, device=values.device)
        return int(((counts + 1) * (1 - values.sort(descending=True).values) < settings.factor).sum())
    return 0
