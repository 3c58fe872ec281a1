"""fp32 matrix products through oneDNN, on the CPUs where PyTorch's default library is the slower one.

PyTorch sends them to MKL, which reaches about half of oneDNN's rate on an AMD CPU with AVX-512. The swap
is made below autograd, so the graph is the usual one: checkpointing, DDP and FSDP2 see no difference.
"""

import functools
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

SMALLEST = 2**24  # multiplications. A new shape costs oneDNN a millisecond, which fewer would not repay.
_swapped = threading.Lock()


@functools.cache
def onednn_is_faster() -> bool:
    """Return whether this is an AMD CPU with AVX-512.

    It is a rule and not a timing: the libraries round differently, and a resumed run must choose as before.
    """
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    try:
        amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    return amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def fast_cpu_matmul() -> Iterator[None]:
    """Send the process's large fp32 matmuls on the CPU to the faster library inside this block.

    Put the backward pass inside too. Blocks may be nested. `torch.backends.mkldnn.enabled = False` turns it
    off.
    """
    if not (onednn_is_faster() and torch.backends.mkldnn.enabled and _swapped.acquire(blocking=False)):
        yield
        return
    # Two caches keep the kernels of 1,024 shapes, at 0.4 MB each, and rows of uneven length would fill them.
    for capacity in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "128")  # read at oneDNN's first product
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
        yield
    finally:
        library._destroy()
        _swapped.release()


def _mm(a: Tensor, b: Tensor) -> Tensor:
    if not _suits_onednn(a, b):
        return torch.mm(a, b, out=a.new_empty(0))  # with `out` it is another operator, still PyTorch's own
    if not a.is_contiguous() and len(a) > 2 * b.shape[1]:  # oneDNN would copy `a`; the transpose copies less
        return _onednn_matmul(b.T, a.T).T.contiguous()
    return _onednn_matmul(a, b)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1 and _suits_onednn(a, b) and bias.shape == b.shape[1:] and bias.dtype == a.dtype:
        return _onednn_matmul(a, b, bias.contiguous())
    return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        a.ndim == b.ndim == 2
        and a.numel() * b.shape[1] >= SMALLEST
        and a.shape[1] == len(b)
        # A vector's product is bound by memory, and its strides are arbitrary.
        and min(*a.shape, b.shape[1]) > 1
        and all(x.dtype == torch.float32 and (x.is_contiguous() or x.T.is_contiguous()) for x in (a, b))
    )


def _onednn_matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(a, b.T, bias, "none", [], "")
