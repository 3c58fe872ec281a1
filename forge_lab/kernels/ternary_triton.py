"""Products with a 2-bit matrix in Triton. `ternary.py` has its layout and the references."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge_lab.kernels.target_triton import dot_instruction
from forge_lab.kernels.ternary import SMALLEST

LAUNCH = {"num_warps": 4, "num_stages": 2, "enable_fp_fusion": True}
# Without fused multiply-adds, activations round exactly as they do in PyTorch.
EXACT = {"num_stages": 1, "enable_fp_fusion": False}
ROUNDED_AT_ONCE = 4096


@triton.jit
def matmul_kernel(
    x, weight, out, height, width, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """Compute `ROWS` rows of `COLUMNS` columns in each quarter of the output, reading each packed byte once."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    first = tl.program_id(1) * COLUMNS
    stored = (first + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    shifts = (2 * tl.arange(0, 4)).to(tl.uint8)[:, None, None]
    sums = tl.zeros((ROWS, 4 * COLUMNS), tl.int32)
    for start in range(0, depth, DEPTH):
        inner = (start + tl.arange(0, DEPTH))[None, :]
        # Past the end a byte of 0 stands for -1, but the activation that it meets is 0.
        tile = tl.load(x + rows * depth + inner, mask=(rows < height) & (inner < depth), other=0)
        packed = tl.load(weight + stored * depth + inner, mask=(stored < width) & (inner < depth), other=0)
        codes = ((packed[None, :, :] >> shifts) & 3).to(tl.int8) - 1
        sums = tl.dot(tile, codes.reshape(4 * COLUMNS, DEPTH).trans(), sums, out_dtype=tl.int32)
    places = tl.arange(0, 4 * COLUMNS)[None, :]
    quarters, columns = places // COLUMNS, first + places % COLUMNS
    tl.store(out + (4 * rows + quarters) * width + columns, sums, mask=(rows < height) & (columns < width))


def many_rows(x: Tensor, packed: Tensor, tiling: tuple[int, int, int]) -> list[Tensor]:
    """Launch `matmul_kernel` on int8 [rows, in]. `tiling` is one of `MATMUL_TILINGS`."""
    (height, depth), width = x.shape, len(packed)
    out = x.new_empty((height, 4 * width), dtype=torch.int32)
    grid = (triton.cdiv(height, tiling[0]), triton.cdiv(width, tiling[1]))
    matmul_kernel[grid](x.contiguous(), packed.contiguous(), out, height, width, depth, *tiling, **LAUNCH)
    return [out]


@triton.jit
def round_kernel(x, levels, peaks, totals, smallest, width, BLOCK: tl.constexpr):
    """Round one row to int8, and write its largest magnitude and the sum of its levels."""
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * width + columns, mask=columns < width, other=0).to(tl.float32)
        # A maximum may drop a NaN, which must reach the output.
        largest = tl.maximum(largest, tl.where(values == values, tl.abs(values), float("inf")))
    peak = tl.maximum(tl.max(largest), smallest)
    scale = tl.div_rn(1.0, peak) * 127
    total = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * width + columns, mask=columns < width, other=0).to(tl.float32)
        # Adding 1.5 * 2**23 rounds half to even, and leaves the integer in the low bits.
        rounded = (values * scale + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
        tl.store(levels + row * width + columns, rounded.to(tl.int8), mask=columns < width)
        total += rounded
    tl.store(peaks + row, peak)
    tl.store(totals + row, tl.sum(total))


def round_rows(x: Tensor) -> list[Tensor]:
    levels, peaks = x.new_empty(x.shape, dtype=torch.int8), x.new_empty((len(x), 1), dtype=torch.float32)
    outputs = [levels, peaks, torch.empty_like(peaks, dtype=torch.int32)]
    sizes = (x.shape[1], ROUNDED_AT_ONCE)
    round_kernel[(len(x),)](x.contiguous(), *outputs, SMALLEST, *sizes, num_warps=8, **EXACT)
    return outputs


@triton.jit
def _dot(codes, levels, sums, DOT: tl.constexpr):
    """Add to `sums` the four products of the signed bytes of two 32-bit words."""
    if DOT == "nvidia":
        sums = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [codes, levels, sums], tl.int32, True, 1
        )
    elif DOT == "rdna":
        sums = tl.inline_asm_elementwise(
            "v_dot4_i32_iu8 $0, $1, $2, $3 neg_lo:[1,1,0]",
            "=v,v,v,v",
            [codes, levels, sums],
            tl.int32,
            True,
            1,
        )
    else:
        for byte in tl.static_range(4):
            sums += ((codes >> 8 * byte) & 0xFF) * (levels << 24 - 8 * byte >> 24)
    return sums


@triton.jit
def _add_products(words, levels, first, second, third, fourth, DOT: tl.constexpr):
    """Add each quarter's products to its sums. The second's stay 4 times too large, and the third's 16 times."""
    a, b, c, d = words & 0x03030303, words & 0x0C0C0C0C, words & 0x30303030, (words >> 6) & 0x03030303
    if DOT == "cdna":
        # Another instruction may touch a dot product's result only three wait states later. The compiler
        # adds none for inline assembly, so four products share one `s_nop`.
        first, second, third, fourth = tl.inline_asm_elementwise(
            "v_dot4_i32_i8 $0, $4, $8, $0\nv_dot4_i32_i8 $1, $5, $8, $1\n"
            "v_dot4_i32_i8 $2, $6, $8, $2\nv_dot4_i32_i8 $3, $7, $8, $3\ns_nop 2",
            "=&v,=&v,=&v,=&v,v,v,v,v,v,0,1,2,3",
            [a, b, c, d, levels, first, second, third, fourth],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            True,
            1,
        )
    else:
        first, second = _dot(a, levels, first, DOT), _dot(b, levels, second, DOT)
        third, fourth = _dot(c, levels, third, DOT), _dot(d, levels, fourth, DOT)
    return first, second, third, fourth


@triton.jit(do_not_specialize=["second_start", "third_start", "height"])
def gemv_kernel(
    levels, peak, total, weight, first_scale, second_scale, third_scale, out, second_start, third_start,
    height, length, ROWS: tl.constexpr, WORDS: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Multiply one row of int8 levels by up to three concatenated packed matrices, read as 32-bit words.

    `weight` is `height` rows of `length` words. It is read once, and no code is unpacked: a matrix unit would
    need a byte for each weight, and making those bytes takes longer than reading them.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    source = weight + tl.minimum(rows, height - 1).to(tl.int64)[:, None] * length
    first = tl.zeros((ROWS, WORDS), tl.int32)
    second, third, fourth = first, first, first
    for start in range(0, length, WORDS):
        columns = start + tl.arange(0, WORDS)[None, :]
        words = tl.load(source + columns, mask=columns < length, other=0)
        x = tl.load(levels + columns, mask=columns < length, other=0).broadcast_to(ROWS, WORDS)
        first, second, third, fourth = _add_products(words, x, first, second, third, fourth, DOT)

    # Each row's layer: where it begins and ends in `weight`, and its scale.
    in_first, in_third = rows < second_start, rows >= third_start
    begin = tl.where(in_first, 0, tl.where(in_third, third_start, second_start))
    size = tl.where(in_first, second_start, tl.where(in_third, height, third_start)) - begin
    scale = tl.where(in_third, tl.load(third_scale).to(tl.float32), tl.load(second_scale).to(tl.float32))
    scale = tl.where(in_first, tl.load(first_scale).to(tl.float32), scale)
    factor = tl.div_rn(tl.full((ROWS,), 1.0, tl.float32), scale * (tl.div_rn(1.0, tl.load(peak)) * 127))
    offset = tl.load(total)  # a code is its weight + 1
    target, real = out + 3 * begin + rows, rows < height
    tl.store(target, (tl.sum(first, 1) - offset).to(tl.float32) * factor, mask=real)
    tl.store(target + size, ((tl.sum(second, 1) >> 2) - offset).to(tl.float32) * factor, mask=real)
    tl.store(target + 2 * size, ((tl.sum(third, 1) >> 4) - offset).to(tl.float32) * factor, mask=real)
    tl.store(target + 3 * size, (tl.sum(fourth, 1) - offset).to(tl.float32) * factor, mask=real)


def one_row(
    levels: Tensor, peak: Tensor, total: Tensor, packed: Tensor,
    first_scale: Tensor, second_scale: Tensor, third_scale: Tensor, second_start: int, third_start: int,
    dtype: torch.dtype, tiling: tuple[int, int, int, bool],
) -> list[Tensor]:  # fmt: skip
    """Launch `gemv_kernel` on the arguments of `ternary._gemv`. `tiling` is one of `GEMV_TILINGS`."""
    rows, at_once, warps, native = tiling
    words = packed.contiguous().view(torch.int32)
    out = levels.new_empty((1, 4 * len(words)), dtype=dtype)
    gemv_kernel[(triton.cdiv(len(words), rows),)](
        *(levels.contiguous().view(torch.int32), peak, total, words, first_scale, second_scale, third_scale),
        *(out, second_start, third_start, *words.shape, rows, at_once),
        dot_instruction(levels.device) if native else "none",
        num_warps=warps,
        **EXACT,
    )
    return [out]
