"""BitNet b1.58's linear layer, in the form that trains and in the form that is packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab.kernels.switch import autocast_type
from forge_lab.kernels.ternary import SMALLEST, pack_codes, packed_products, quantise_activations


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round a matrix to codes of -1, 0 and 1. Also return their scale, which is the mean magnitude."""
    weight = weight.detach().float()
    scale = weight.abs().mean().clamp(min=SMALLEST)
    return (weight / scale).round_().clamp_(-1, 1), scale


class _StraightThroughRound(torch.autograd.Function):
    """Rounding with a straight-through gradient. The result is lerp(value, rounded, blend)."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, blend: Tensor | None, is_weight: bool) -> Tensor:
        codes, scale = quantise_weight(value) if is_weight else quantise_activations(value)
        rounded = codes.mul_(scale) if is_weight else codes.div_(scale)
        if blend is not None:
            rounded = torch.lerp(value.float(), rounded, blend)
        return rounded.to(autocast_type(value) or value.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream, None, None


class TernaryLinear(nn.Module):
    """A linear layer that keeps fp32 latent weights, and rounds them and its input in each pass.

    `blend` is λ: how far weights and activations move towards their rounding. None stands for 1, and so
    does evaluation mode. It is a tensor, so that a compiled model is not compiled again for each value.
    """

    def __init__(self, linear: nn.Linear, norm: nn.RMSNorm | None = None) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.blend: Tensor | None = None
        # In a tuple, so that it is not registered here: BitNet's files name it as a part of our parent.
        self.norms = (norm,) if norm else ()
        self.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.round_input(x))

    def round_input(self, x: Tensor) -> Tensor:
        for norm in self.norms:
            x = norm(x.float())
        return _StraightThroughRound.apply(x, self.blend if self.training else None, False)

    def multiply(self, rounded: Tensor) -> Tensor:
        weight = _StraightThroughRound.apply(self.weight, self.blend if self.training else None, True)
        return F.linear(rounded, weight, self.bias)

    def rounds_like(self, other: TernaryLinear) -> bool:
        """Return whether both layers round an input identically, so that they can share the result."""
        return (
            not (self.norms or other.norms) and self.training == other.training and self.blend is other.blend
        )


class PackedLinear(nn.Module):
    """A ternary layer for inference: two bits a weight, and sums in integers."""

    def __init__(self, layer: TernaryLinear) -> None:
        super().__init__()
        codes, scale = quantise_weight(layer.weight)
        self.weight = nn.Parameter(pack_codes(codes), requires_grad=False)
        self.weight_scale = nn.Parameter(1 / scale.reshape(1), requires_grad=False)  # as `bitlinear` has it
        self.bias, self.norms = layer.bias, layer.norms

    def forward(self, x: Tensor) -> Tensor:
        for norm in self.norms:
            x = norm(x.to(norm.weight.dtype))
        return self.together(x, [self])[0]

    @staticmethod
    def together(x: Tensor, layers: Sequence[PackedLinear], joined: Tensor | None = None) -> list[Tensor]:
        """Return each layer's output for one normed input. `joined` is their weights, concatenated."""
        products = packed_products(x, [(layer.weight, layer.weight_scale) for layer in layers], joined)
        return [
            y if layer.bias is None else y + layer.bias for y, layer in zip(products, layers, strict=True)
        ]
