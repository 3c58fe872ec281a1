"""The product of int8 and 2-bit matrices in Triton. `ternary.py` has its layout, its reference and its fallback."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# No side is under 16, nor the depth under 32: smaller int8 tiles lose the matrix instruction on gfx942.
FEW_ROWS = {"ROWS": 16, "COLUMNS": 16, "DEPTH": 128}
MANY_ROWS = {"ROWS": 64, "COLUMNS": 16, "DEPTH": 64}
LAUNCH = {"num_warps": 4, "num_stages": 2}


@triton.jit
def matmul_kernel(
    x, weight, out, height, width, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    """A program reads each of its bytes once, and fills `COLUMNS` columns in each quarter of the output."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    first = tl.program_id(1) * COLUMNS
    stored = (first + tl.arange(0, COLUMNS))[:, None]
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


def matmul(x: Tensor, packed: Tensor) -> Tensor:
    (height, depth), width = x.shape, len(packed)
    out = x.new_empty((height, 4 * width), dtype=torch.int32)
    tile = FEW_ROWS if height <= FEW_ROWS["ROWS"] else MANY_ROWS
    grid = (triton.cdiv(height, tile["ROWS"]), triton.cdiv(width, tile["COLUMNS"]))
    matmul_kernel[grid](x.contiguous(), packed.contiguous(), out, height, width, depth, **tile, **LAUNCH)
    return out
