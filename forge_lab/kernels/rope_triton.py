"""RoPE in Triton. The backward pass is the same rotation with the other sign."""

import triton
import triton.language as tl
from torch import Tensor

LAUNCH = {"HEADS": 16, "PAIRS": 32, "num_warps": 2, "num_stages": 1, "enable_fp_fusion": True}


@triton.jit
def rotate_kernel(
    x, cos, sin, out, sign, batch_stride, token_stride, head_stride, table_rows, tokens, heads, half,
    HEADS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """Rotate some pairs of features in some heads of one token, which share their angles."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    pair = (tl.program_id(2) * PAIRS + tl.arange(0, PAIRS))[None, :]
    inside = (head < heads) & (pair < half)
    angle = row % table_rows * half + pair
    c = tl.load(cos + angle, mask=pair < half, other=0)
    s = tl.load(sin + angle, mask=pair < half, other=0) * sign
    source = x + row // tokens * batch_stride + row % tokens * token_stride + head * head_stride + pair
    first = tl.load(source, mask=inside, other=0).to(tl.float32)
    second = tl.load(source + half, mask=inside, other=0).to(tl.float32)
    target = out + (row * heads + head) * 2 * half + pair
    tl.store(target, first * c - second * s, mask=inside)
    tl.store(target + half, second * c + first * s, mask=inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> list[Tensor]:
    x, cos, sin = x if x.stride(-1) == 1 else x.contiguous(), cos.contiguous(), sin.contiguous()
    (batch, tokens, heads, _), half = x.shape, cos.shape[-1]
    out = x.new_empty(x.shape)
    grid = (batch * tokens, triton.cdiv(heads, LAUNCH["HEADS"]), triton.cdiv(half, LAUNCH["PAIRS"]))
    sizes = (len(cos) * tokens, tokens, heads, half)
    rotate_kernel[grid](x, cos, sin, out, sign, *x.stride()[:3], *sizes, **LAUNCH)
    return [out]
