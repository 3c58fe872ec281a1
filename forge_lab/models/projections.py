"""Several projections of one input, with the work that they have in common done once."""

from typing import Any

from torch import Tensor, nn

from forge_lab.models.ternary_layers import PackedLinear, TernaryLinear


def project(x: Tensor, *layers: Any) -> list[Tensor]:
    """What each layer gives for `x`. One that is swapped, wrapped, hooked or split is simply called."""
    first = layers[0]
    if not all(type(layer) is type(first) and is_plain(layer) for layer in layers):
        return [layer(x) for layer in layers]
    if type(first) is TernaryLinear and all(first.rounds_like(layer) for layer in layers):
        rounded = first.round_input(x)
        return [layer.multiply(rounded) for layer in layers]
    if type(first) is PackedLinear and not any(layer.norms for layer in layers):
        return PackedLinear.together(x, layers)
    return [layer(x) for layer in layers]


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else, on an ordinary weight."""
    hooked = (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )
    weight = getattr(module, "weight", None)
    ordinary = weight is None or type(weight) in (nn.Parameter, Tensor)
    return ordinary and not hooked and "forward" not in module.__dict__
