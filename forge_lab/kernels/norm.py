"""An addition to the residual stream and the RMSNorm of the sum, in one pass over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forge_lab.kernels import cpu
from forge_lab.kernels.switch import enabled, operation

WIDEST = 8192  # a row has to fit in one program's registers


def add_rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return x + update and its RMSNorm, both with the shape and dtype of `x`.

    Args:
        x: [..., width].
        update: The shape of `x`, or None to normalise `x` alone.
        weight: [width].
        eps: Added to the mean square.
    """
    tensors = (x, weight) if update is None else (x, weight, update)
    fits = enabled("add_rms_norm", *tensors) and x.shape[-1] <= WIDEST
    if fits:
        return kernel(x, update, weight, eps)
    total = x if update is None else (x + update).to(x.dtype)
    normed = cpu.rms_norm(total, weight, eps)
    return reference(total, None, weight, eps) if normed is None else (total, normed)


def reference(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Compute `add_rms_norm` with PyTorch."""
    total = x if update is None else (x + update).to(x.dtype)
    # PyTorch's own fused norm needs a weight of the input's type.
    return total, F.rms_norm(total, weight.shape, weight.to(x.dtype), eps).to(x.dtype)


def kernel(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Compute `add_rms_norm` with Triton, whether or not the kernel is switched on."""
    return (x, _Norm.apply(x, weight, eps)) if update is None else _AddNorm.apply(x, update, weight, eps)


@operation("add_rms_norm", "norm.forward")
def _forward(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> list[Tensor]:
    """Return the norm and, if there is an update, the sum."""
    total = x if update is None else (x + update).to(x.dtype).contiguous()
    normed = F.rms_norm(total.float(), weight.shape, weight.float(), eps).to(x.dtype).contiguous()
    return [normed] if update is None else [normed, total]


@operation("add_rms_norm", "norm.backward")
def _backward(x: Tensor, weight: Tensor, upstream: Tensor, bypass: Tensor | None, eps: float) -> list[Tensor]:
    """Return the gradients of the sum `x` and the weight. `bypass` is the gradient from the residual stream."""
    inverse = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, scaled = x * inverse, upstream.float() * weight
    grad_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
    grad_weight = (upstream * unit).reshape(-1, x.shape[-1]).sum(0)
    return [
        (grad_x if bypass is None else grad_x + bypass).to(x.dtype).contiguous(),
        grad_weight.to(weight.dtype),
    ]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _forward(x, None, weight, eps)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_x, grad_weight = _backward(*ctx.saved_tensors, upstream, None, ctx.eps)
        return grad_x, grad_weight, None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, total = _forward(x, update, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps = eps
        return total, normed

    @staticmethod
    def backward(ctx: Any, bypass: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        grad_x, grad_weight = _backward(*ctx.saved_tensors, upstream, bypass, ctx.eps)
        return grad_x, grad_x, grad_weight, None
