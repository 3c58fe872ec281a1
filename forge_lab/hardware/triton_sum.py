"""The kernel that shows whether Triton works. Only the process that runs the checks imports this."""

import torch
import triton
import triton.language as tl


@triton.jit
def _sum_row(source, target, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(source + row * width + columns, mask=columns < width, other=0.0)
    tl.store(target + row, tl.sum(values, axis=0))


def row_sums(x: torch.Tensor) -> torch.Tensor:
    """Compute `x.sum(1)` of a contiguous matrix in Triton: a masked load, a reduction and a store."""
    rows, width = x.shape
    sums = x.new_zeros(rows)
    _sum_row[(rows,)](x, sums, width, BLOCK=triton.next_power_of_2(width))
    return sums
