"""BitNet b1.58's linear layer, in the form that trains and in the form that is packed.

Ternary is a transform: `ternarize` swaps the linear layers of our transformer, or of a transformers Llama.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab.errors import ForgeError
from forge_lab.kernels.switch import autocast_type
from forge_lab.kernels.ternary import (
    PER_BYTE,
    SMALLEST,
    pack_codes,
    packed_products,
    quantise_activations,
    unpack_codes,
)
from forge_lab.models.config import ModelConfig
from forge_lab.models.families import Form, quantization_config

logger = logging.getLogger(__name__)
M = TypeVar("M", bound=nn.Module)
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
SUB_NORMS = {"o_proj": "attn_sub_norm", "down_proj": "ffn_sub_norm"}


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
        # Compiled by torch 2.11, a result that an earlier operation also returned would pass back a gradient of 0.
        return rounded.to(autocast_type(value) or value.dtype, copy=torch.compiler.is_compiling())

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


def ternarize(model: M, *, sub_norms: bool = False) -> M:
    """Make the blocks' linear layers ternary, in place. Embeddings, norms and the head stay dense.

    The model becomes fp32, because bf16 would lose the small updates that add up to a change of code.

    Args:
        model: Our `Transformer`, or a transformers model with a Llama's layer names. It is also returned.
        sub_norms: Put an RMSNorm before each block's two output projections, unless it has one already.
    """
    linears = {name: layer for name, layer in model.named_modules() if name.rpartition(".")[2] in PROJECTIONS}
    if ternary_layers(model):
        raise ForgeError("This model is ternary already. Give a dense one.")
    found = {"gate_proj", *(name.rpartition(".")[2] for name in linears)}  # an MLP need not have a gate
    if missing := [name for name in PROJECTIONS if name not in found]:
        raise ForgeError(
            f"Only a model with a Llama's layers can be made ternary, and this one has no {' or '.join(missing)}. "
            "Give your own linear layers those names."
        )
    for name, linear in linears.items():
        if type(linear) is not nn.Linear:
            raise ForgeError(f"{name} is quantised or has an adapter. Give the plain, dense model.")
    config: Any = model.config
    if getattr(config, "bidirectional", False):
        raise ForgeError(
            "A diffusion model's files cannot hold ternary layers. Give an autoregressive model."
        )
    model.float()
    has_norms = bool(_sub_norms(model))
    for name, linear in linears.items():
        path, _, leaf = name.rpartition(".")
        parent, norm = model.get_submodule(path), None
        if sub_norms and not has_norms and leaf in SUB_NORMS:
            norm = nn.RMSNorm(linear.in_features, config.rms_norm_eps, device=linear.weight.device)
            applies_it = hasattr(parent, SUB_NORMS[leaf])  # our modules do; transformers' Llama does not
            setattr(parent, SUB_NORMS[leaf], norm)
            norm = None if applies_it else norm
        parent.add_module(leaf, TernaryLinear(linear, norm))
    _mark_ternary(model, "latent")
    return model


def pack(model: M) -> M:
    """Replace a ternary `model`'s latent weights by two-bit codes, in place, and return it. It cannot train then."""
    layers = ternary_layers(model)
    if not layers:
        raise ForgeError(
            "This model has no ternary layers to pack. Call ternarize, or train with `forge-lab qat`."
        )
    for name, layer in layers.items():
        if isinstance(layer, TernaryLinear) and len(layer.weight) % PER_BYTE:
            raise ForgeError(
                f"{name} has {len(layer.weight)} outputs, and a byte holds {PER_BYTE} of them. "
                f"Use a model whose widths are multiples of {PER_BYTE}."
            )
    _mark_ternary(model, "packed")
    for name in list(layers):
        if isinstance(layer := layers.pop(name), TernaryLinear):
            model.set_submodule(name, PackedLinear(layer))
    return model.eval()


def unpack(model: M) -> M:
    """Make a packed model trainable, in place, without changing its outputs. Any other model is left as it is.

    Each latent weight starts at its code, scaled so that quantising it gives that code and the same scale.
    """
    packed = {name: layer for name, layer in ternary_layers(model).items() if isinstance(layer, PackedLinear)}
    if not packed:
        return model
    logger.warning(
        "This model is packed, so training starts from its rounded weights. If you have its latent weights "
        "(its run, or a repository named -bf16), start from those."
    )
    model.float()
    for name, layer in packed.items():
        codes = unpack_codes(layer.weight).float()
        linear = nn.Linear(codes.shape[1], codes.shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(codes / (layer.weight_scale * codes.abs().mean().clamp(min=SMALLEST)))
        linear.bias = layer.bias
        model.set_submodule(name, TernaryLinear(linear.train(layer.training), *layer.norms))
    _mark_ternary(model, "latent")
    return model


def ternary_layers(model: nn.Module) -> dict[str, TernaryLinear | PackedLinear]:
    """Return the model's ternary layers by name."""
    kinds = (TernaryLinear, PackedLinear)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def effective_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each parameter's name and the value that a pass uses: in a ternary layer, codes times scale."""
    layers = ternary_layers(model)
    for name, weight in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        layer = layers.get(owner)
        if layer is None or leaf == "bias":
            yield name, weight.detach()
        elif isinstance(layer, TernaryLinear):
            codes, scale = quantise_weight(weight)
            yield name, codes.to(torch.int8) / (1 / scale)  # rounded as when packed; int8 has no -0
        elif leaf == "weight":
            yield name, unpack_codes(weight) / layer.weight_scale


def warm_up(model: nn.Module, steps: int) -> Callable[[int], dict[str, float]]:
    """Return a `before_step` hook for `fit` that phases in the rounding, and logs its strength λ.

    Args:
        model: A ternary model. For a dense one the hook does nothing.
        steps: λ rises linearly from 0 (dense) to 1 (fully rounded) over this many steps.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, TernaryLinear)]

    def before_step(step: int) -> dict[str, float]:
        if not layers:
            return {}
        value = min(step / steps, 1.0) if steps else 1.0
        blend = torch.full((), value, device=layers[0].weight.device) if value < 1 else None
        for layer in layers:
            layer.blend = blend
        return {"lambda": value}

    return before_step


@torch.no_grad()
def calibrate_sub_norms(model: nn.Module, input_ids: Tensor) -> None:
    """Set each new sub-norm's gain to the RMS of its input on `input_ids`, so that it barely changes the model."""

    def match(norm: Any, inputs: tuple[Tensor]) -> None:
        norm.weight.fill_(inputs[0].square().mean(-1).add(norm.eps).sqrt().median())

    hooks = [norm.register_forward_pre_hook(match) for norm in _sub_norms(model)]
    try:
        model(input_ids)
    finally:
        for hook in hooks:
            hook.remove()


def _sub_norms(model: nn.Module) -> list[nn.Module]:
    return [module for name, module in model.named_modules() if name.endswith(tuple(SUB_NORMS.values()))]


def _mark_ternary(model: Any, form: Form) -> None:
    """Mark the config as ternary, so that a saved checkpoint does not load as a dense model."""
    sub_norms = bool(_sub_norms(model))
    if isinstance(model.config, ModelConfig):
        model.config = replace(model.config, ternary=form, sub_norms=sub_norms)
    else:
        model.config.quantization_config, model.config.sub_norms = quantization_config(form), sub_norms
