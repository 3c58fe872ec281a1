"""The attention of a block-diffusion model in training, which scores every block of a row in one pass.

The pass has the noised row and then the clean row, both at positions 0 to L - 1. A noised token sees its own
noised block and the clean blocks before it, which is what it will see while decoding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from forge_lab.kernels.attention import sdpa

PARTS = 4  # a long row's queries are cut into this many parts
SHORTEST_CUT = 512  # below this, the extra calls cost more than the skipped keys save


def training_mask(positions: Tensor, block_size: int) -> Tensor:
    """Return which keys each token of a noised and a clean row sees: [rows, 1, 2L, 2L], from positions [rows, L]."""
    blocks = positions // block_size
    queries, keys = blocks[:, None, :, None], blocks[:, None, None, :]
    same, earlier = keys == queries, keys < queries
    noised = torch.cat([same, earlier], dim=3)
    clean = torch.cat([torch.zeros_like(same), same | earlier], dim=3)
    return torch.cat([noised, clean], dim=2)


def predicting_states(x: Tensor, positions: Tensor, block_size: int, shifted_logits: bool) -> Tensor:
    """Select the hidden states that predict the targets: [batch, L, width] out of both rows' [batch, 2L, width]."""
    length = positions.shape[1]
    if not shifted_logits:
        return x[:, :length].contiguous()
    # A block's last position predicts the next block's first token, and is clean by then.
    last = (positions[:, :, None] + 1) % block_size == 0
    return torch.where(last, x[:, length:], x[:, :length])


class Parts(NamedTuple):
    """A `training_mask` cut by queries. Each part has only its own noised keys, and the clean keys up to its end.

    Given a mask, SDPA computes all 4L² scores, though only L² count. Four parts leave 1.75L². They are indices
    rather than slices, since torch.compile takes minutes over slices that are computed from a varying length.
    """

    queries: list[Tensor]
    keys: list[Tensor]
    masks: list[Tensor]
    order: Tensor  # puts the parts' joined queries back in the row's order


def cut_mask(mask: Tensor, block_size: int) -> Parts | None:
    """Cut a `training_mask` into parts, or return None for a row that is too short to gain from them."""
    length = mask.shape[2] // 2
    if length < max(SHORTEST_CUT, PARTS * block_size):
        return None
    noised, clean = torch.arange(2 * length, device=mask.device).view(2, length)
    starts = [part * length // (PARTS * block_size) * block_size for part in range(PARTS)]
    spans = list(zip(starts, [*starts[1:], length], strict=True))
    queries = [torch.cat([noised[start:end], clean[start:end]]) for start, end in spans]
    keys = [torch.cat([noised[start:end], clean[:end]]) for start, end in spans]
    masks = [mask[:, :, rows[:, None], columns] for rows, columns in zip(queries, keys, strict=True)]
    return Parts(queries, keys, masks, torch.cat(queries).argsort())


def attend_in_parts(q: Tensor, k: Tensor, v: Tensor, parts: Parts) -> Tensor:
    """Run SDPA on each of the mask's `parts`. `q`, `k`, `v` and the result are [batch, heads, 2L, head_dim]."""
    mixed = [
        sdpa(q.index_select(2, queries), k.index_select(2, keys), v.index_select(2, keys), mask)
        for queries, keys, mask in zip(parts.queries, parts.keys, parts.masks, strict=True)
    ]
    return torch.cat(mixed, dim=2).index_select(2, parts.order)
