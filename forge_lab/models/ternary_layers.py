"""BitNet b1.58's linear layer, in the form that trains and in the form that is packed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab.kernels.ternary import pack_codes, ternary_matmul

SMALLEST = 1e-5  # of a scale's divisor, as in transformers: a tensor of zeros stays zeros


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes of -1, 0 and 1, and the one number that they are multiplied by: the mean magnitude."""
    weight = weight.detach().float()
    scale = weight.abs().mean().clamp(min=SMALLEST)
    return (weight / scale).round_().clamp_(-1, 1), scale


def quantise_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from -127 to 127, and for each token the number that they are divided by."""
    x = x.detach().float()
    scale = 127 / x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST)
    return (x * scale).round_(), scale


class TernaryLinear(nn.Module):
    """Keeps fp32 latent weights, and computes with their rounding. Gradients pass straight through it.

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
        for norm in self.norms:
            x = norm(x.float())
        codes, scale = quantise_weight(self.weight)
        levels, per_token = quantise_activations(x)
        return F.linear(
            self._towards(x, levels / per_token), self._towards(self.weight, codes * scale), self.bias
        )

    def _towards(self, value: Tensor, rounded: Tensor) -> Tensor:
        step = rounded - value.detach()
        moved = value + (step * self.blend if self.training and self.blend is not None else step)
        return moved.to(value.dtype)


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
        levels, per_token = quantise_activations(x)
        sums = ternary_matmul(levels.to(torch.int8).flatten(0, -2), self.weight)
        y = (sums.unflatten(0, x.shape[:-1]) / (self.weight_scale * per_token)).to(x.dtype)
        return y if self.bias is None else y + self.bias
