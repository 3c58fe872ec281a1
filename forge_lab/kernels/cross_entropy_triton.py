"""From logits to their losses and gradient in Triton: two reads and one write, and no copy in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LAUNCH = {"BLOCK": 4096, "num_warps": 8, "num_stages": 1, "enable_fp_fusion": True}


@triton.jit(do_not_specialize=["gradient"])
def rows_kernel(logits, targets, weights, losses, out, gradient, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    target, weight = tl.load(targets + row), tl.load(weights + row)
    source = logits + row * width
    read = tl.where(weight != 0, width, 0)  # a row that does not count is not read
    # The floor is finite, so that a block of -inf gives no NaN.
    peak, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    for start in range(0, read, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(source + columns, mask=columns < width, other=0).to(tl.float32)
        x = tl.where(columns < width, x, -float("inf"))
        higher = tl.maximum(peak, tl.max(x))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    log_total = tl.log(tl.where(weight != 0, total, 1.0))
    known = (target >= 0) & (target < width)
    chosen = tl.load(source + target, mask=known, other=0).to(tl.float32)
    loss = tl.where(known, (peak - chosen + log_total) * weight, float("nan"))
    tl.store(losses + row, tl.where(weight != 0, loss, 0.0))
    if gradient:
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = tl.load(source + columns, mask=columns < read, other=0).to(tl.float32)
            slope = tl.exp(tl.minimum(x - peak, 0.0) - log_total) - tl.where(columns == target, 1.0, 0.0)
            tl.store(out + row * width + columns, slope * weight, mask=columns < width)


def rows(logits: Tensor, targets: Tensor, weights: Tensor, gradient: bool) -> list[Tensor]:
    """Launch one program for each row of logits. Returns what `cross_entropy._row_losses` does."""
    logits = logits.contiguous()
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    out = torch.empty_like(logits) if gradient else logits
    tensors = (logits, targets.contiguous(), weights.contiguous(), losses, out)
    rows_kernel[(len(logits),)](*tensors, int(gradient), logits.shape[1], **LAUNCH)
    return [losses, out] if gradient else [losses]
