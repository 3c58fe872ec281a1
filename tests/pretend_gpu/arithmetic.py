"""Matmuls and attention as a GPU computes them: 16-bit inputs, sums in fp32, and a choice of back ends.

Many CPUs are a hundred times slower in bf16, so this also makes the tests quick.
"""

import torch
from torch import Tensor

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}
HALVES = (torch.bfloat16, torch.float16)


def product(function, args, kwargs):
    dtype = _precision([x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)])
    if dtype not in HALVES or "out" in kwargs:
        return function(*args, **kwargs)
    with torch.autocast("cpu", enabled=False):
        wide = [x.to(dtype).float() if isinstance(x, Tensor) else x for x in args]
        more = {key: x.to(dtype).float() if isinstance(x, Tensor) else x for key, x in kwargs.items()}
        return function(*wide, **more).to(dtype)


def attention(device, function, query, key, value, attn_mask=None, *args, **options):
    """SDPA. A fused back end passes its inputs through the device's `attention_faults`."""
    dtype = _precision([query, key, value])
    if dtype is None:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    flags, inputs = torch.backends.cuda, (query.to(dtype), key.to(dtype), value.to(dtype), attn_mask)
    if flags.flash_sdp_enabled() and attn_mask is None and dtype in HALVES:
        backend = "flash"
    elif flags.mem_efficient_sdp_enabled() and not options.get("enable_gqa"):
        backend = "efficient"
    else:
        backend = "math"
    device.counts[f"{backend} attention"] += 1
    device.counts["unequal strides"] += inputs[1].stride() != inputs[2].stride()
    for fault in device.attention_faults if backend != "math" else ():
        inputs = fault(*inputs)
    with torch.autocast("cpu", enabled=False):
        wide = [x.float() if x is not None and x.dtype in HALVES else x for x in inputs]
        return function(*wide, *args, **options).to(dtype)


def read_values_with_the_keys_stride(q, k, v, mask):
    """AOTriton 0.10b's fault: it steps from one block of 32 rows of V to the next with K's stride."""
    if k.stride(2) == v.stride(2):
        return q, k, v, mask
    batch, head, row, feature = torch.meshgrid(*map(torch.arange, v.shape), indexing="ij")
    places = batch * v.stride(0) + head * v.stride(1) + feature * v.stride(3)
    places += row // 32 * 32 * k.stride(2) + row % 32 * v.stride(2)
    span = 1 + sum((size - 1) * stride for size, stride in zip(v.shape, v.stride(), strict=True))
    return q, k, v.as_strided([span], [1])[places % span], mask


def _precision(tensors):
    """The dtype that an operation on these tensors computes in, or None if theirs differ."""
    dtypes = {tensor.dtype for tensor in tensors}
    if torch.is_autocast_enabled("cpu") and dtypes <= {torch.float32, *HALVES}:
        return torch.get_autocast_dtype("cpu")
    return dtypes.pop() if len(dtypes) == 1 else None
