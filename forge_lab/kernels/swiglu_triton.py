"""SwiGLU's gate in Triton. The inputs may be strided, as the two halves of one product are."""

import triton
import triton.language as tl
from torch import Tensor

LAUNCH = {"BLOCK": 1024, "num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


@triton.jit
def _load(gate, up, gate_stride, up_stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(gate + row * gate_stride + columns, mask=inside, other=0).to(tl.float32)
    y = tl.load(up + row * up_stride + columns, mask=inside, other=0).to(tl.float32)
    return x, y, row * width + columns, inside


@triton.jit
def forward_kernel(gate, up, out, gate_stride, up_stride, width, BLOCK: tl.constexpr):
    x, y, places, inside = _load(gate, up, gate_stride, up_stride, width, BLOCK)
    tl.store(out + places, x * tl.sigmoid(x) * y, mask=inside)


@triton.jit
def backward_kernel(gate, up, upstream, to_gate, to_up, gate_stride, up_stride, width, BLOCK: tl.constexpr):
    x, y, places, inside = _load(gate, up, gate_stride, up_stride, width, BLOCK)
    sigmoid = tl.sigmoid(x)
    scaled = tl.load(upstream + places, mask=inside, other=0).to(tl.float32) * sigmoid
    tl.store(to_gate + places, scaled * y * (1 + x * (1 - sigmoid)), mask=inside)
    tl.store(to_up + places, scaled * x, mask=inside)


def forward(gate: Tensor, up: Tensor) -> list[Tensor]:
    out = gate.new_empty(gate.shape)
    _run(forward_kernel, gate, up, out)
    return [out]


def backward(gate: Tensor, up: Tensor, upstream: Tensor) -> list[Tensor]:
    gradients = [gate.new_empty(gate.shape), gate.new_empty(gate.shape)]
    _run(backward_kernel, gate, up, upstream.contiguous(), *gradients)
    return gradients


def _run(kernel, gate: Tensor, up: Tensor, *others: Tensor) -> None:
    width = gate.shape[-1]
    gate, up = ((x if x.stride(-1) == 1 else x.contiguous()).reshape(-1, width) for x in (gate, up))
    grid = (len(gate), triton.cdiv(width, LAUNCH["BLOCK"]))
    kernel[grid](gate, up, *others, gate.stride(0), up.stride(0), width, **LAUNCH)
