"""The attention of a block-diffusion model in training, which scores every block of a row in one pass.

The pass has the noised row and then the clean row, both at positions 0 to L - 1. A noised token sees its own
noised block and the clean blocks before it, which is what it will see while decoding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PARTS = 4  # a long row's queries are cut into this many parts
SHORTEST_CUT = 512  # below this, the extra calls cost more than the skipped keys save


def training_mask(positions: Tensor, block_size: int) -> Tensor:
    """Which keys each token of a noised and a clean row sees: [rows, 1, 2L, 2L], from positions [rows, L]."""
    blocks = positions // block_size
    queries, keys = blocks[:, None, :, None], blocks[:, None, None, :]
    same, earlier = keys == queries, keys < queries
    noised = torch.cat([same, earlier], dim=3)
    clean = torch.cat([torch.zeros_like(same), same | earlier], dim=3)
    return torch.cat([noised, clean], dim=2)


def training_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, block_size: int) -> Tensor:
    """SDPA under a `training_mask`. All of `q`, `k`, `v` and the result are [batch, heads, 2L, head_dim].

    Given a mask, SDPA computes all 4L² scores, though only L² count. Each part of a long row is therefore given
    only its own noised keys and the clean keys up to its end, which leaves 1.75L².
    """
    length = q.shape[2] // 2
    if length < max(SHORTEST_CUT, PARTS * block_size):
        return F.scaled_dot_product_attention(q, k, v, mask)
    starts = [part * length // (PARTS * block_size) * block_size for part in range(PARTS)]
    noised, clean = [], []
    for start, end in zip(starts, [*starts[1:], length], strict=True):
        own = slice(start, end)
        queries, keys = (own, slice(length + start, length + end)), (own, slice(length, length + end))
        seen = _take(_take(mask, 2, queries), 3, keys)
        mixed = F.scaled_dot_product_attention(
            _take(q, 2, queries), _take(k, 2, keys), _take(v, 2, keys), seen
        )
        noised.append(mixed[:, :, : end - start])
        clean.append(mixed[:, :, end - start :])
    return torch.cat(noised + clean, dim=2)


def _take(x: Tensor, dim: int, spans: tuple[slice, slice]) -> Tensor:
    return torch.cat([x.narrow(dim, span.start, span.stop - span.start) for span in spans], dim)
