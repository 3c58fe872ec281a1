"""PEFT's adapted linear layer, in fewer passes over its output. Importing this imports PEFT, which takes seconds."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn

from forge_lab.models.projections import is_plain


class FusedLinear(Linear):
    """Does the adapter's second product, its scale and its sum in one `addmm`. Anything unusual is left to PEFT."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (
            torch.compiler.is_compiling() or args or kwargs or not self._is_usual(x)
        ):  # a compiler fuses by itself
            return super().forward(x, *args, **kwargs)
        out, narrow = self.base_layer(x), self.lora_A["default"](self.lora_dropout["default"](x))
        up, scale = self.lora_B["default"].weight, self.scaling["default"]
        return torch.addmm(out.flatten(0, -2), narrow.flatten(0, -2), up.T, alpha=scale).view_as(out)

    def _is_usual(self, x: Tensor) -> bool:
        if self.disable_adapters or self.merged or not self.active_adapters == [*self.lora_B] == ["default"]:
            return False
        up = self.lora_B["default"]
        return x.ndim > 1 and x.dtype == up.weight.dtype and is_plain(up)


def fuse_adapters(network: nn.Module) -> None:
    """Make each of a new LoRA adapter's layers a `FusedLinear`. Those on 4-bit weights have classes of their own."""
    for layer in network.modules():
        if type(layer) is Linear:
            layer.__class__ = FusedLinear
