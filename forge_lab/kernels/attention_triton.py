"""Split-key attention in Triton: one kernel attends to each share of the keys, and a second joins the shares."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge_lab.kernels.target_triton import lanes

ROWS = (16, 32)  # queries of a program. The heads of a group go together, and read their keys once
FEATURES = (64, 128)
KEYS = {2: 32, 4: 16}  # of a step, by the bytes of a number
MOST_SPLITS = 32
LAUNCH = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


@triton.jit(do_not_specialize=["masked", "mask_batch", "mask_token", "kv_heads", "group", "tokens", "keys"])
def split_kernel(
    q, k, v, mask, partial, logs, scale, masked, mask_batch, mask_token,
    q_batch, q_head, q_token, k_batch, k_head, k_key, v_batch, v_head, v_key,
    kv_heads, group, tokens, keys, share, width,
    ROWS: tl.constexpr, FEATURES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Write each query's attention over `share` keys, and the log of the sum of their weights.

    `masked` is the number of keys that `mask` covers: all or none.
    """
    batch, kv_head = (tl.program_id(0) // kv_heads).to(tl.int64), (tl.program_id(0) % kv_heads).to(tl.int64)
    rows, split = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    head, token, real = kv_head * group + rows // tokens, (rows % tokens).to(tl.int64), rows < group * tokens
    features = tl.arange(0, FEATURES)[None, :]
    inside = real[:, None] & (features < width)
    source = q + batch * q_batch + (head * q_head + token * q_token)[:, None]
    queries = tl.load(source + features, mask=inside, other=0)
    k += batch * k_batch + kv_head * k_head
    v += batch * v_batch + kv_head * v_head
    mask += batch * mask_batch

    # The floor is finite, so that a step with no visible key gives no NaN.
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, FEATURES), tl.float32)
    for start in range(split * share, tl.minimum((split + 1) * share, keys), KEYS):
        step, first = tl.arange(0, KEYS), tl.cast(start, tl.int64)
        seen = real[:, None] & (start + step < keys)[None, :]
        flags = mask + first + token[:, None] * mask_token + step[None, :]
        seen &= tl.load(flags, mask=seen & (start + step < masked)[None, :], other=1) != 0
        if tl.max(seen.to(tl.int32)) > 0:  # the part of a cache that is still empty is not read
            stored = (start + step < keys)[:, None] & (features < width)
            tile = tl.load(k + first * k_key + (step[:, None] * k_key + features), mask=stored, other=0)
            scores = tl.dot(queries, tile.trans(), input_precision="ieee") * scale
            scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            tile = tl.load(v + first * v_key + (step[:, None] * v_key + features), mask=stored, other=0)
            mixed = tl.dot(weights.to(tile.dtype), tile, mixed * decay[:, None], input_precision="ieee")
            peak, total = higher, total * decay + tl.sum(weights, 1)
    total = tl.where(total == 0, 1.0, total)
    places = ((batch * tokens + token) * kv_heads * group + head) * tl.num_programs(2) + split
    tl.store(partial + places[:, None] * width + features, mixed / total[:, None], mask=inside)
    tl.store(logs + places, peak + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(partial, logs, out, splits, width, SPLITS: tl.constexpr, FEATURES: tl.constexpr):
    """Average one query's partial results, each weighted by its share of the softmax."""
    row, split, features = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, FEATURES)
    places = row * splits + split
    log = tl.load(logs + places, mask=split < splits, other=-float("inf"))
    weights = tl.exp(log - tl.max(log))
    inside = (split < splits)[:, None] & (features < width)[None, :]
    parts = tl.load(partial + places[:, None] * width + features[None, :], mask=inside, other=0)
    joined = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + row * width + features, joined, mask=features < width)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, programs: int) -> list[Tensor]:
    """Launch both kernels, splitting the keys until there are about `programs` programs."""
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    (batch, heads, tokens, width), (kv_heads, keys) = q.shape, k.shape[1:3]
    group, step = heads // kv_heads, KEYS[q.element_size()]
    rows, features = ROWS[group * tokens > ROWS[0] and q.element_size() == 2], FEATURES[width > FEATURES[0]]
    tiles = triton.cdiv(group * tokens, rows)
    wanted = min(triton.cdiv(programs, batch * kv_heads * tiles), MOST_SPLITS)
    share = step * triton.cdiv(keys, step * wanted)
    splits = triton.cdiv(keys, share)
    largest = (rows, features) == (ROWS[-1], FEATURES[-1])  # it needs the registers of 256 threads

    out = q.new_empty((batch, tokens, heads, width))
    logs = q.new_empty((batch * tokens * heads, splits), dtype=torch.float32)
    partial = logs.new_empty((*logs.shape, width))
    flags = q.new_empty((1, 1, 1, 1), dtype=torch.bool) if mask is None else mask.contiguous()  # unread if so
    flags = flags.view(torch.uint8).expand(batch, 1, tokens, keys)
    split_kernel[(batch * kv_heads, tiles, splits)](
        *(q, k, v, flags, partial, logs, width**-0.5),
        *(0 if mask is None else keys, flags.stride(0), flags.stride(2)),
        *(stride for x in (q, k, v) for stride in x.stride()[:3]),
        *(kv_heads, group, tokens, keys, share, width, rows, features, step),
        **LAUNCH | ({"num_warps": 256 // lanes(q.device)} if largest else {}),
    )
    join_kernel[(len(logs),)](partial, logs, out, splits, width, MOST_SPLITS, FEATURES[-1], **LAUNCH)
    return [out]
