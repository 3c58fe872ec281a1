"""Run any model in plain fp32, without an fp32 copy of its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from forge_lab.kernels import switch

Rounding = Callable[[Tensor], Tensor]
aten = torch.ops.aten
HALVES = (torch.bfloat16, torch.float16)
PRODUCTS = (aten.mm.default, aten.addmm.default)
WIDENED_AT_ONCE = 2**24  # a larger matrix is converted to fp32 a few columns at a time


class RandomModelError(Exception):
    """The model drew random numbers, so two of its passes cannot be compared."""


@contextmanager
def plain_fp32(
    device: torch.device, *, rounding: Rounding | None = None, attention: Callable[..., Tensor] | None = None
) -> Iterator[None]:
    """Compute in fp32, with textbook attention and without autocast, kernels or compiled code.

    Args:
        device: The model's.
        rounding: Is applied around each matmul and after each sum. The change in the result shows how much of
            a difference rounding explains, for this model and input.
        attention: In place of `textbook_attention`.
    """
    with (
        patch.object(switch, "all_off", True),
        patch.object(F, "scaled_dot_product_attention", attention or textbook_attention),
        sdpa_kernel(SDPBackend.MATH),  # for code that imported SDPA by name
        _without_cudnn(),
        torch.compiler.set_stance("force_eager"),
        torch.autocast(device.type, enabled=False),
        _Widening(rounding) as mode,
    ):
        yield
    if mode.drew_randomly:  # raised after the pass, since FSDP may not recover from a pass that is cut short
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
    """Compute `F.scaled_dot_product_attention` from two matmuls and a softmax, for a few queries at a time."""
    (count, width), keys = query.shape[-2:], key.shape[-2]
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3) for x in (key, value))
    if is_causal:
        attn_mask = torch.ones(count, keys, dtype=torch.bool, device=query.device).tril()

    def attend(rows: slice) -> Tensor:
        scores = query[..., rows, :].float() @ key.float().mT * (width**-0.5 if scale is None else scale)
        if attn_mask is not None:
            mask = attn_mask.expand(*attn_mask.shape[:-2], count, keys)[..., rows, :]
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        # The clamp is for a padding token, which may see no key.
        weights = scores.clamp(min=torch.finfo(scores.dtype).min).softmax(-1)
        return (F.dropout(weights, dropout_p) if dropout_p else weights) @ value.float()

    if count <= (size := max(4 * width, 64)):
        return attend(slice(None))
    parts = (slice(start, start + size) for start in range(0, count, size))
    return torch.cat([recomputed(attend, rows) for rows in parts], dim=-2)


def recomputed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function whose activations are computed again in the backward pass, instead of being kept."""
    return checkpoint(
        partial(function, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        determinism_check="none",
    )


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its convolutions round to TF32, and its recurrent layers count as random even without dropout."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


class _Widening(TorchDispatchMode):
    """Converts 16-bit operands to fp32, one operator at a time. It works below autograd, so no copy is saved."""

    def __init__(self, rounding: Rounding | None) -> None:
        super().__init__()
        self._rounding, self.drew_randomly = rounding, False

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
        if self._rounding and x.dtype == torch.float32:
            x = self._rounding(x)
        return x.float() if x.dtype in HALVES else x


def _has_dtype(value: Any, *dtypes: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes
