"""RoPE in the half-split form: feature i is paired with feature i + head_dim / 2."""

from typing import Any

import torch
from torch import Tensor

from forge_lab.kernels import cpu, cpu_training
from forge_lab.kernels.switch import enabled, operation


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x`, [batch, heads, tokens, head_dim]. `cos` and `sin` are [batch or 1, 1, tokens, head_dim / 2]."""
    if cpu_training.takes(x, cos, sin) and not (cos.requires_grad or sin.requires_grad):
        return cpu_training.rope(x, cos, sin)
    if (turned := cpu.rope(x, cos, sin)) is not None:
        return turned
    return kernel(x, cos, sin) if enabled("rope", x) else reference(x, cos, sin)


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute `rope` with PyTorch."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def kernel(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute `rope` with Triton, whether or not the kernel is switched on. The tables get no gradient."""
    return _Rope.apply(x.transpose(1, 2), cos[:, 0], sin[:, 0]).transpose(1, 2)


@operation("rope", "rope.rotate")
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> list[Tensor]:
    """Rotate [batch, tokens, heads, head_dim], the layout of a projection's output. A `sign` of -1 undoes it."""
    return [reference(x, cos[:, :, None], sign * sin[:, :, None]).contiguous()]


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1.0)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(upstream, *ctx.saved_tensors, -1.0)[0], None, None
