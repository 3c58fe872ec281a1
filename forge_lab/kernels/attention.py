"""Attention of a short block of queries over a KV cache, for inference.

So few queries cannot keep a GPU busy, so the kernel splits the keys among programs and then joins their results.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forge_lab.kernels import cpu
from forge_lab.kernels.switch import enabled, operation

MAX_QUERIES = 64
WIDEST_HEAD = {2: 128, 4: 64}  # by the bytes of a number. A wider one would spill registers
PROGRAMS = (512, 128, 2048)  # the tilings: the keys are split until there are about this many programs


def cached_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend over a KV cache, with the kernel where it applies. Returns the shape of `q`.

    Args:
        q: [batch, heads, tokens, head_dim].
        k: [batch, kv_heads, keys, head_dim]. Each of its heads serves a group of query heads.
        v: The shape of `k`.
        mask: [batch or 1, 1, tokens or 1, keys], true for the keys that a query sees. A cache's length is given
            this way, and so stays on the device.
    """
    if (attended := cpu.attention(q, k, v, mask)) is not None:
        return attended.transpose(1, 2)
    fits = (
        enabled("cached_attention", q, k, v)
        and q.shape[2] <= MAX_QUERIES
        and q.shape[3] <= WIDEST_HEAD[q.element_size()]
        and q.dtype == k.dtype == v.dtype
        and (mask is None or mask.dtype == torch.bool)
        and not (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
    )
    return kernel(q, k, v, mask) if fits else reference(q, k, v, mask)


def reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute `cached_attention` with PyTorch's SDPA."""
    if mask is None or mask.shape[2] == 1:
        # A group's heads become more queries of one head: given a mask, SDPA may copy the cache for each.
        grouped = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
        return sdpa(grouped, k, v, mask).reshape(q.shape)
    return sdpa(q, *repeat_kv(k, v, q.shape[1]), mask)


def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute `cached_attention` with Triton, whether or not the kernel is switched on."""
    return _attend(q, k, v, mask)[0].transpose(1, 2)


def repeat_kv(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Repeat the heads of `k` and `v`, [batch, kv_heads, keys, head_dim], so that each query head has its own.

    Masked attention uses this in place of SDPA's `enable_gqa`. Only cuDNN fuses that flag with a mask, and
    without it SDPA stores every score.
    """
    group = heads // k.shape[1]
    return (k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)) if group > 1 else (k, v)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """Call PyTorch's `scaled_dot_product_attention`, with `equal_strides`."""
    return F.scaled_dot_product_attention(q, *equal_strides(k, v), mask, **options)


def equal_strides(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Give K and V the same strides on ROCm, where AOTriton 0.10b steps through V with K's (ROCm/pytorch 3230)."""
    # With two dtypes, autocast would copy one of them, and might change its strides.
    if not torch.version.hip or (k.stride() == v.stride() and k.dtype == v.dtype):
        return k, v
    return k.flatten().view(k.shape), v.flatten().view(v.shape)  # `contiguous` ignores dimensions of size 1


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA from choosing cuDNN, for work whose lengths keep changing.

    PyTorch prefers cuDNN on an H100 or H200, and cuDNN builds a plan for each new shape, which takes longer
    than a whole step. The other back ends stay as the user set them.
    """
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


@operation("cached_attention", "attention.attend", PROGRAMS)
def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Return the attention as [batch, tokens, heads, head_dim], the order that the output projection reads."""
    with torch.autocast(q.device.type, enabled=False):
        return [reference(q, k, v, mask).transpose(1, 2).contiguous()]
