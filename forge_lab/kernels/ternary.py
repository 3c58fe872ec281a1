"""Ternary weights at two bits each, and their product with int8 activations.

The layout is that of transformers' BitNet: `[out / 4, in]` bytes, whose four pairs of bits, lowest first,
hold weight + 1 for the four quarters of the rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forge_lab.kernels import cpu
from forge_lab.kernels.switch import enabled, operation

PER_BYTE = 4
SMALLEST = 1e-5  # of a scale's divisor, as in transformers: a tensor of zeros stays zeros
WIDEST_GEMV = 2**19  # beyond it the kernel's 32-bit sums could overflow
# A program's packed rows, 32-bit words of each at a time, and warps, and whether it uses the card's dot product.
# The first two were the fastest on an H200. The last is for a card whose instruction fails the check.
GEMV_TILINGS = ((1, 256, 1, True), (2, 1024, 4, True), (4, 512, 2, True), (2, 512, 2, False))
# A program's rows, packed columns and depth. Smaller int8 tiles lose the matrix instruction on gfx942.
MATMUL_TILINGS = ((16, 16, 128), (64, 16, 64))
# Without these instructions PyTorch's integer matmul is a plain loop.
_INT8_CPU = torch.backends.mkldnn.is_available() and getattr(torch.cpu, "_is_vnni_supported", bool)()


def pack_codes(codes: Tensor) -> Tensor:
    """Pack a matrix of -1, 0 and 1, [out, in], into bytes, [out / 4, in]."""
    first, second, third, fourth = (codes + 1).to(torch.uint8).unflatten(0, (PER_BYTE, -1))
    return first | second << 2 | third << 4 | fourth << 6


def unpack_codes(packed: Tensor) -> Tensor:
    """Unpack bytes, [out / 4, in], into an int8 matrix of -1, 0 and 1, [out, in]."""
    return torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)]).view(torch.int8) - 1


def quantise_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round `x`, [..., in], to whole floats from -127 to 127. Also return the factor used, [..., 1]."""
    x = x.detach().float()
    scale = 127 / x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST)
    return (x * scale).round_(), scale


def packed_products(
    x: Tensor, layers: Sequence[tuple[Tensor, Tensor]], joined: Tensor | None = None
) -> list[Tensor]:
    """Round `x` once, and return its product with each layer, in the type of `x`.

    Args:
        x: [..., in].
        layers: Each layer's packed matrix, [out / 4, in], and the scale that divides its product, [1].
        joined: The matrices of up to three layers, concatenated, so that one launch multiplies them all.
    """
    rows = x.detach().reshape(-1, x.shape[-1])
    # For many wide rows, PyTorch's int8 matmul beats the CPU's kernel.
    large = _INT8_CPU and len(rows) >= 64 and rows.shape[1] >= 1024
    elsewhere = large or _suits_gemv(rows) or enabled("ternary_matmul", x)
    products: list[Any] = [None if elsewhere else cpu.packed_linear(rows, *layer) for layer in layers]
    if any(product is None for product in products):
        # Compiled, the rounding is fused into the norm or the gate before it, which a kernel would prevent.
        in_kernel = (_suits_gemv(rows) or enabled("ternary_matmul", x)) and not torch.compiler.is_compiling()
        rounded = (_round_kernel if in_kernel else round_rows)(rows)
        products = rounded_products(rounded, layers, x.dtype, joined)
    return [product.view(*x.shape[:-1], product.shape[1]) for product in products]


def rounded_products(
    rounded: Sequence[Tensor],
    layers: Sequence[tuple[Tensor, Tensor]],
    dtype: torch.dtype,
    joined: Tensor | None = None,
) -> list[Tensor]:
    """Like `packed_products`, for what `round_rows` returned. Each product is [rows, out], in `dtype`."""
    levels, peaks, totals = rounded
    products: list[Tensor] = []
    for packed, members in (
        [(layer[0], [layer]) for layer in layers] if joined is None else [(joined, layers)]
    ):
        heights, scales = [len(matrix) for matrix, _ in members], [scale for _, scale in members]
        if _suits_gemv(levels) and dtype != torch.float64:
            three_scales = (scales + scales[-1:] * 2)[:3]
            [row] = _gemv(levels, peaks, totals, packed, *three_scales, heights[0], sum(heights[:2]), dtype)
            products += row.split([PER_BYTE * height for height in heights], dim=1)
        else:
            products += _scaled(ternary_matmul(levels, packed), peaks, heights, scales, dtype)
    return products


def ternary_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """Multiply int8 [rows, in] by the transpose of the packed matrix, giving int32 [rows, out]."""
    return matmul_kernel(x, packed) if enabled("ternary_matmul", x, packed) else reference_matmul(x, packed)


def reference_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """Compute `ternary_matmul` without Triton: in int8 where the device can, and otherwise in floats."""
    if 128 * x.shape[1] <= 2**24 and x.numel():
        if x.is_cuda:
            return _int8_or_float_matmul(x, packed)[0]
        if _INT8_CPU and x.device.type == "cpu" and min(packed.shape) > 1:
            return _integer_matmul(x.contiguous(), packed.contiguous().view(torch.int8))
    return _float_matmul(x, packed)[0]


def reference_gemv(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    """Pass one row, [1, in], through a packed layer with PyTorch. Returns [1, out]."""
    levels, peaks, _ = round_rows(x.detach())
    return _scaled(reference_matmul(levels, packed), peaks, [len(packed)], [scale], x.dtype)[0]


def matmul_kernel(x: Tensor, packed: Tensor) -> Tensor:
    """Compute `ternary_matmul` with Triton, whether or not the kernel is switched on."""
    return _matmul(x, packed)[0]


def gemv_kernel(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    """Compute `reference_gemv` with Triton, in two launches: the rounding, and the scaled product."""
    rounded, height = _round_kernel(x.detach()), len(packed)
    return _gemv(*rounded, packed, scale, scale, scale, height, height, x.dtype)[0]


def _suits_gemv(rows: Tensor) -> bool:
    count, width = rows.shape
    return enabled("ternary_gemv", rows) and count == 1 and width <= WIDEST_GEMV and width % 4 == 0


def _integer_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """Multiply by each quarter's codes, masked out of the bytes. Shifting the sums is cheaper than the codes."""
    quarters = [torch._int_mm(x, (packed & 3 << shift).T) >> shift for shift in (0, 2, 4)]
    quarters.append(torch._int_mm(x, (packed >> 6 & 3).T))
    return torch.cat(quarters, 1) - x.sum(1, keepdim=True, dtype=torch.int32)  # a code is its weight + 1


def _padded_integer_matmul(x: Tensor, packed: Tensor) -> list[Tensor]:
    """Pad for a GPU's int8 matmul, which needs more than 16 rows and sizes that are multiples of 8."""
    (rows, depth), height = x.shape, len(packed)
    if height % 8 or depth % 8:
        packed = F.pad(packed, (0, -depth % 8, 0, -height % 8))
    x = F.pad(x, (0, -depth % 8, 0, -rows % 32)).contiguous()
    sums = _integer_matmul(x, packed.contiguous().view(torch.int8))
    return [sums.unflatten(1, (PER_BYTE, -1))[:rows, :, :height].flatten(1).contiguous()]


def _float_matmul(x: Tensor, packed: Tensor) -> list[Tensor]:
    """Multiply in fp32, which is exact while the sums stay within 2**24, and otherwise in fp64."""
    exact = torch.float32 if 128 * x.shape[1] <= 2**24 else torch.float64
    with torch.autocast(x.device.type, enabled=False):
        return [(x.to(exact) @ unpack_codes(packed).to(exact).T).int()]


def round_rows(x: Tensor) -> list[Tensor]:
    """Round [rows, in] to int8 levels. Also return each row's largest magnitude and sum of levels, [rows, 1]."""
    x = x.float().contiguous()
    peaks = x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST)
    levels = (x * (127 / peaks)).round_().to(torch.int8)
    return [levels, peaks, levels.sum(-1, keepdim=True, dtype=torch.int32)]


def _scaled(
    sums: Tensor, peaks: Tensor, heights: list[int], scales: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """Split the sums of concatenated packed matrices of these `heights` by layer, and undo both scales."""
    parts, per_token = sums.unflatten(1, (PER_BYTE, -1)).split(heights, dim=2), 127 / peaks[:, :, None]
    return [
        (part / (scale * per_token)).to(dtype).flatten(1) for part, scale in zip(parts, scales, strict=True)
    ]


_int8_or_float_matmul = operation("int8_matmul", _padded_integer_matmul)(_float_matmul)
_round_kernel = operation("ternary_rounding", "ternary.round_rows")(round_rows)


@operation("ternary_matmul", "ternary.many_rows", MATMUL_TILINGS)
def _matmul(x: Tensor, packed: Tensor) -> list[Tensor]:
    return [reference_matmul(x, packed)]


@operation("ternary_gemv", "ternary.one_row", GEMV_TILINGS)
def _gemv(
    levels: Tensor,
    peak: Tensor,
    total: Tensor,
    packed: Tensor,
    first_scale: Tensor,
    second_scale: Tensor,
    third_scale: Tensor,
    second_start: int,
    third_start: int,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Return the outputs of up to three layers, side by side. A layer that starts at the end of `packed` is absent."""
    heights = [second_start, third_start - second_start, len(packed) - third_start]
    scales = [first_scale, second_scale, third_scale]
    return [torch.cat(_scaled(reference_matmul(levels, packed), peak, heights, scales, dtype), dim=1)]
