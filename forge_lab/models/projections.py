"""Applying several linear layers to one input: in one matmul when decoding, or with one ternary rounding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab.kernels.narrow import NarrowWeight
from forge_lab.models.ternary import PackedLinear, TernaryLinear


class AdaptedLinear(nn.Module):
    """A linear layer plus a LoRA adapter's `up(down(x))`, for decoding. Merging them in bf16 would round it away."""

    def __init__(self, layer: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.layer, self.down, self.up = layer, nn.Parameter(down, False), nn.Parameter(up, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).add_(F.linear(F.linear(x, self.down), self.up))


def project(x: Tensor, *layers: Any) -> list[Tensor]:
    """Return `[layer(x) for layer in layers]`, sharing work unless a layer is swapped, hooked or sharded."""
    first = layers[0]
    if not all(type(layer) is type(first) and is_plain(layer) for layer in layers):
        return [layer(x) for layer in layers]
    weight, bias = getattr(first, "joined_weights", (None, None))
    if type(first) is nn.Linear and weight is not None:
        return list(F.linear(x, weight, bias).split([layer.out_features for layer in layers], dim=-1))
    if type(first) is TernaryLinear and all(first.rounds_like(layer) for layer in layers):
        rounded = first.round_input(x)
        return [layer.multiply(rounded) for layer in layers]
    if type(first) is PackedLinear and not any(layer.norms for layer in layers):
        return PackedLinear.together(x, layers, weight)
    return [layer(x) for layer in layers]


def join(layers: Sequence[Any]) -> None:
    """Join the weights, so that `project(x, *layers)` is one matmul in inference. Do nothing if they differ.

    The weights move next to each other in one buffer, so no memory is added and changes in place are seen.
    The first layer keeps that buffer as `joined_weights`, which moving the model would leave stale. So give
    shallow copies of a model's layers, and drop them when its weights move.

    Training does not join: the gradients would have to be joined too, which costs more than it saves.
    """
    first = layers[0]
    if type(first) not in (nn.Linear, PackedLinear) or not all(
        type(layer) is type(first)
        and is_plain(layer)
        and (layer.bias is None) == (first.bias is None)
        and (layer.weight.dtype, layer.weight.device) == (first.weight.dtype, first.weight.device)
        and layer.weight.shape[1] == first.weight.shape[1]
        for layer in layers
    ):
        return
    biased = type(first) is nn.Linear and first.bias is not None
    bias = _share_one_buffer([layer.bias for layer in layers]) if biased else None
    first.joined_weights = (_share_one_buffer([layer.weight for layer in layers]), bias)


def _share_one_buffer(parameters: list[Tensor]) -> Tensor:
    """Return the parameters concatenated, and make each a view of the result, unless they are already."""
    first, sizes = parameters[0], [len(parameter) for parameter in parameters]
    # Made in inference mode, the buffer could never be trained again.
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        if first.storage_offset() == 0 and first.untyped_storage().nbytes() == sum(
            p.nbytes for p in parameters
        ):
            joined = first.new_empty(0).set_(first.untyped_storage()).view(-1, *first.shape[1:])
            parts = zip(joined.split(sizes), parameters, strict=True)
            if all(part.data_ptr() == own.data_ptr() and own.is_contiguous() for part, own in parts):
                return joined.detach()
        joined = torch.cat(parameters)
        for parameter, part in zip(parameters, joined.split(sizes), strict=True):
            parameter.data = part
        return joined


def is_hooked(module: nn.Module) -> bool:
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return any(hooks)


def is_plain(module: nn.Module) -> bool:
    """Return whether calling the module runs its class's `forward` and nothing else, on an ordinary weight."""
    weight = getattr(module, "weight", None)
    ordinary = weight is None or type(weight) in (nn.Parameter, Tensor, NarrowWeight)
    return ordinary and not is_hooked(module) and "forward" not in module.__dict__
