"""Seeded inputs of any size for each kernel, for benchmarks and tests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forge_lab.errors import ForgeError, suggestion
from forge_lab.kernels import attention, cross_entropy, norm, rope, swiglu, ternary
from forge_lab.kernels.switch import NAMES


class KernelCall(NamedTuple):
    """A kernel, its reference, and inputs for both. Inputs that training differentiates require a gradient."""

    reference: Callable[..., Any]
    kernel: Callable[..., Any]  # whether or not it is switched on
    inputs: tuple[Any, ...]


def example(name: str, device: torch.device | str, dtype: torch.dtype, **size: int) -> KernelCall:
    """Build seeded inputs for a kernel.

    Args:
        name: One of `NAMES`.
        device: Where the inputs are put.
        dtype: That of the floating-point inputs.
        size: Arguments of the `_Examples` method with this name, such as `rows=8`.
    """
    if name not in NAMES:
        raise ForgeError(f"There is no kernel {name!r}. {suggestion(name, NAMES)}")
    return getattr(_Examples(device, dtype), name)(**size)


class _Examples:
    """One method for each kernel. The default sizes are those of training 100M, and of decoding 7B and 8B."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self._device, self._dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def cross_entropy(self, rows: int = 32_768, width: int = 768, vocabulary: int = 32_000) -> KernelCall:
        targets = self._integers(0, vocabulary, rows, dtype=torch.int64)
        targets[1::7] = cross_entropy.IGNORE
        trained = _trained(self._normal(rows, width), self._normal(vocabulary, width) / width**0.5)
        inputs = (*trained, targets, self._normal(rows).float().abs())
        return KernelCall(cross_entropy.reference, cross_entropy.kernel, inputs)

    def add_rms_norm(self, rows: int = 32_768, width: int = 768) -> KernelCall:
        trained = _trained(self._normal(rows, width), self._normal(rows, width), self._normal(width))
        return KernelCall(norm.reference, norm.kernel, (*trained, 1e-5))

    def swiglu(self, rows: int = 32_768, width: int = 2048) -> KernelCall:
        trained = _trained(self._normal(rows, width), self._normal(rows, width))
        return KernelCall(swiglu.reference, swiglu.kernel, trained)

    def rope(self, batch: int = 32, tokens: int = 1024, heads: int = 12, head_dim: int = 64) -> KernelCall:
        trained = _trained(self._normal(batch, tokens, heads, head_dim).transpose(1, 2))
        angles = 3 * self._normal(1, 1, tokens, head_dim // 2).float()
        return KernelCall(rope.reference, rope.kernel, (*trained, angles.cos(), angles.sin()))

    def cached_attention(
        self,
        batch: int = 1,
        tokens: int = 32,
        keys: int = 1280,
        heads: int = 32,
        kv_heads: int = 32,
        head_dim: int = 128,
    ) -> KernelCall:
        q = self._normal(batch, tokens, heads, head_dim).transpose(1, 2)
        k, v = self._normal(2, batch, kv_heads, keys, head_dim)
        return KernelCall(attention.reference, attention.kernel, (q, k, v))

    def ternary_gemv(self, outputs: int = 11_008, width: int = 4096) -> KernelCall:
        x = self._normal(1, width)
        inputs = (x, self._packed(outputs, width), x.new_full((1,), 50))
        return KernelCall(ternary.reference_gemv, ternary.gemv_kernel, inputs)

    def ternary_matmul(self, rows: int = 1024, outputs: int = 11_008, width: int = 4096) -> KernelCall:
        inputs = (self._integers(-127, 128, rows, width), self._packed(outputs, width))
        return KernelCall(ternary.reference_matmul, ternary.matmul_kernel, inputs)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)

    def _integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int8) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype).to(self._device)

    def _packed(self, outputs: int, width: int) -> Tensor:
        return ternary.pack_codes(self._integers(-1, 2, outputs, width))


def _trained(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.requires_grad_() for tensor in tensors)
