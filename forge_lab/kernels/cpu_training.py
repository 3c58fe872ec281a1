"""Causal attention and RoPE for training on a CPU, through the loops of training_numba.py.

PyTorch's CPU attention computes the masked half of a row of up to 512 tokens too, and takes three times as long.
It is replaced inside PyTorch's dispatcher, so a model from transformers or a user's own gains as ours does.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from forge_lab.kernels import cpu, switch

SMALLEST = 2**16  # numbers in the queries. Less work would not repay loading numba, and compiling once
MULTIPLE = 32  # of a head's features: two of the widest vectors
_active = threading.Lock()


@contextmanager
def fused_loops() -> Iterator[None]:
    """Use the loops in this block, wherever they apply. FORGE_LAB_KERNELS=none turns them off.

    Put the backward pass inside too, since it may compute a layer again. Blocks may be nested.
    """
    if not switch.chosen or switch.all_off or not _active.acquire(blocking=False):
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("scaled_dot_product_attention", _sdpa, "AutogradCPU")
        yield
    finally:
        library._destroy()
        _active.release()


def takes(x: Tensor, *others: Tensor) -> bool:
    """Return whether the loops are on, and suit `x`, [batch, heads, tokens, head_dim], and the other inputs.

    It depends on no timing, since they round unlike PyTorch and a resumed run must choose as before.
    """
    return (
        not torch.compiler.is_compiling()
        and _active.locked()
        and not cpu.forked
        and all(
            type(each) is Tensor
            and each.is_cpu
            and each.dtype == torch.float32
            and each.ndim == 4
            and each.stride(3) == 1
            for each in (x, *others)
        )
        and x.numel() >= SMALLEST
        and x.shape[3] % MULTIPLE == 0
        # These need the rules of PyTorch's own operators.
        and not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
        and not torch.jit.is_tracing()
        and _loops() is not None
    )


@functools.cache
def _loops() -> Any:
    with cpu.loading():
        from forge_lab.kernels import training_numba

        return training_numba
    return None


def _run(name: str, *arguments: Tensor | float) -> None:
    cpu.share_threads()
    getattr(_loops(), name)(*(x.detach().numpy() if isinstance(x, Tensor) else x for x in arguments))


def _new_like(x: Tensor) -> Tensor:
    """Allocate [batch, heads, tokens, head_dim] with each token's heads together, as the projections have them."""
    _, heads, tokens, width = x.shape
    return x.new_empty_strided(x.shape, (tokens * heads * width, width, heads * width, 1))


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if (
        is_causal
        and mask is None
        and not dropout_p
        and torch.backends.cuda.flash_sdp_enabled()  # `sdpa_kernel` turns it off to get second derivatives
        and takes(q, k, v)
        and k.shape == v.shape == (len(q), k.shape[1], *q.shape[2:])
        and (q.shape[1] == k.shape[1] or (enable_gqa and k.shape[1] and q.shape[1] % k.shape[1] == 0))
    ):
        return _Attention.apply(q, k, v, q.shape[3] ** -0.5 if scale is None else scale)
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(
        q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        batch, heads, tokens, _ = q.shape
        out, statistics = _new_like(q), q.new_empty(batch, heads, 2, tokens + MULTIPLE)
        _run("attend", q, k, v, scale, out, statistics)
        ctx.save_for_backward(q, k, v, statistics)
        ctx.scale = scale
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, statistics = ctx.saved_tensors
        upstream = upstream if upstream.stride(3) == 1 else upstream.contiguous()
        grad_q, *shared = (_new_like(q) for _ in range(3))
        _run("attend_backward", q, k, v, ctx.scale, statistics, upstream, grad_q, *shared)
        if k.shape != q.shape:
            shared = [grad.unflatten(1, (k.shape[1], -1)).sum(2) for grad in shared]
        return grad_q, *shared, None


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute `kernels.rope.rope`, if `takes` allows it. The tables get no gradient."""
    return _Rope.apply(x, cos, sin, 1.0)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        x = x if x.stride(3) == 1 else x.contiguous()
        cos, sin = (table.expand(*x.shape[:3], x.shape[3] // 2) for table in (cos, sin))
        _run("rotate", x, cos, sin, sign, out := _new_like(x))
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _Rope.apply(upstream, *ctx.saved_tensors, -ctx.sign), None, None, None
