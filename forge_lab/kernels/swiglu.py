"""SwiGLU's gate: silu(gate) * up, in one pass over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forge_lab.kernels import cpu
from forge_lab.kernels.switch import enabled, operation


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up for two tensors of one shape, with the kernel where it applies."""
    if (gated := cpu.swiglu(gate, up)) is not None:
        return gated
    fits = enabled("swiglu", gate, up) and gate.dtype == up.dtype
    return kernel(gate, up) if fits else reference(gate, up)


def reference(gate: Tensor, up: Tensor) -> Tensor:
    """Compute `swiglu` with PyTorch."""
    return F.silu(gate) * up


def kernel(gate: Tensor, up: Tensor) -> Tensor:
    """Compute `swiglu` with Triton, whether or not the kernel is switched on."""
    return _SwiGLU.apply(gate, up)


@operation("swiglu", "swiglu.forward")
def _forward(gate: Tensor, up: Tensor) -> list[Tensor]:
    return [reference(gate.float(), up.float()).to(gate.dtype).contiguous()]


@operation("swiglu", "swiglu.backward")
def _backward(gate: Tensor, up: Tensor, upstream: Tensor) -> list[Tensor]:
    x, scaled = gate.float(), upstream.float() * gate.float().sigmoid()
    gradients = scaled * up * (1 + x * (1 - x.sigmoid())), scaled * x
    return [gradient.to(gate.dtype).contiguous() for gradient in gradients]


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _forward(gate, up)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(_backward(*ctx.saved_tensors, upstream))
