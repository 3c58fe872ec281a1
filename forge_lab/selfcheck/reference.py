"""Running any model in plain fp32, without an fp32 copy of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from forge_lab.kernels import switch

aten = torch.ops.aten
HALVES = (torch.bfloat16, torch.float16)
PRODUCTS = (aten.mm.default, aten.addmm.default)
WIDENED_AT_ONCE = 2**24  # a larger matrix is converted to fp32 a few columns at a time


class RandomModelError(Exception):
    """The model drew random numbers, so two of its passes cannot be compared."""


@contextmanager
def plain_fp32(device: torch.device, *, rounded: bool = False) -> Iterator[None]:
    """Compute in fp32, with textbook attention and without autocast, kernels or compiled code.

    Args:
        device: The model's.
        rounded: Round to bf16 around each matmul and after each sum. The change in the result shows how much of
            a difference rounding explains, for this model and input.
    """
    with (
        patch.object(switch, "all_off", True),
        patch.object(F, "scaled_dot_product_attention", textbook_attention),
        sdpa_kernel(SDPBackend.MATH),  # for code that imported SDPA by name
        torch.compiler.set_stance("force_eager"),
        torch.autocast(device.type, enabled=False),
        _Widening(rounded) as mode,
    ):
        yield
    if mode.drew_randomly:  # only now, since FSDP may not recover from a pass that is cut short
        raise RandomModelError("it draws random numbers")


def textbook_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention` from two matmuls and a softmax."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3) for x in (key, value))
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = scores.clamp(min=torch.finfo(scores.dtype).min).softmax(-1)  # a padding token may see no key
    return (F.dropout(weights, dropout_p) if dropout_p else weights) @ value.float()


class _Widening(TorchDispatchMode):
    """Converts 16-bit operands to fp32, one operator at a time. It is below autograd, which so stores no copies."""

    def __init__(self, rounded: bool) -> None:
        super().__init__()
        self._rounded, self.drew_randomly = rounded, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace != "aten":
            return operator(*args, **kwargs)
        if operator._can_decompose():  # in inference mode, an operator such as `linear` arrives whole
            with self:
                return operator.decompose(*args, **kwargs)
        self.drew_randomly |= torch.Tag.nondeterministic_seeded in operator.tags
        if operator.is_view or operator._schema.is_mutable:
            return operator(*args, **kwargs)
        if operator is aten.embedding.default:
            return self._widen(operator(*args, **kwargs))
        if operator is aten.mm.default and type(args[1]) is Tensor and args[1].numel() > WIDENED_AT_ONCE:
            x, columns = self._widen(args[0]), args[1].split(max(WIDENED_AT_ONCE // len(args[1]), 1), dim=1)
            return self._widen(torch.cat([x @ self._widen(part) for part in columns], dim=1))
        if operator in PRODUCTS:
            return self._widen(operator(*map(self._widen, args), **kwargs))
        if any(_has_dtype(x, torch.float32) for x in args):
            args = [x.float() if _has_dtype(x, *HALVES) else x for x in args]
        result = operator(*args, **kwargs)
        return (
            self._widen(result) if operator is aten.add.Tensor and result.dtype == torch.float32 else result
        )

    def _widen(self, x: Tensor) -> Tensor:
        if self._rounded and x.dtype == torch.float32:
            x = x.bfloat16()
        return x.float() if x.dtype in HALVES else x


def _has_dtype(value: Any, *dtypes: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes
