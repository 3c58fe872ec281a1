"""Ternary weights at two bits each, and their product with int8 activations.

The layout is that of transformers' BitNet: `[out / 4, in]` bytes, whose four pairs of bits, lowest first,
hold weight + 1 for the four quarters of the rows.
"""

import functools
import logging

import torch
from torch import Tensor

from forge_lab.errors import first_line

logger = logging.getLogger(__name__)
PER_BYTE = 4


def pack_codes(codes: Tensor) -> Tensor:
    """A matrix of -1, 0 and 1, whose rows are a multiple of four, to bytes."""
    first, second, third, fourth = (codes + 1).to(torch.uint8).unflatten(0, (PER_BYTE, -1))
    return first | second << 2 | third << 4 | fourth << 6


def unpack_codes(packed: Tensor) -> Tensor:
    return torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)]).view(torch.int8) - 1


def ternary_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """int8 `[rows, in]` times the transpose of the packed matrix, as int32 `[rows, out]`."""
    if x.is_cuda and kernel_works(x.device):
        from forge_lab.kernels.ternary_triton import matmul

        with torch.cuda.device(x.device):
            return matmul(x, packed)
    return reference_matmul(x, packed)


def reference_matmul(x: Tensor, packed: Tensor) -> Tensor:
    """GPUs have no integer matmul in PyTorch. fp32 is exact too while every sum stays within 2**24."""
    exact = torch.float32 if 128 * x.shape[1] <= 2**24 else torch.float64
    with torch.autocast(x.device.type, enabled=False):
        return (x.to(exact) @ unpack_codes(packed).to(exact).T).int()


@functools.cache
def kernel_works(device: torch.device) -> bool:
    """Whether the kernel gives the reference's result here, with each of its tilings. Says so once if not."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-128, 128, (70, 320), generator=generator, dtype=torch.int8)
    packed = pack_codes(torch.randint(-1, 2, (192, 320), generator=generator))
    try:
        from forge_lab.kernels.ternary_triton import matmul

        with torch.cuda.device(device if device.type == "cuda" else -1):
            results = [matmul(x[:rows].to(device), packed.to(device)).cpu() for rows in (1, 70)]
        if all(torch.equal(result, reference_matmul(x[: len(result)], packed)) for result in results):
            return True
        problem = "its result is wrong"
    except Exception as error:  # Triton's compiler and the driver raise many kinds
        problem = first_line(error)
    logger.warning(
        "The ternary kernel does not work on %s (%s), so packed layers run through PyTorch: the same results, "
        "more slowly. See `forge-lab doctor`.",
        device,
        problem,
    )
    return False
