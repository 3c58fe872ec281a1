"""Timing work on a device, and measuring its matmul rate and memory bandwidth."""

import time
from collections.abc import Callable
from functools import partial

import psutil
import torch

Rates = tuple[tuple[int, float], ...]


def matmul_rates(device: torch.device, dtype: torch.dtype, quick: bool) -> Rates:
    """Measure square matmuls, and return (side, TFLOP/s) for each. `quick` leaves out the largest."""
    sides = (512, 1024, 2048, 4096, 8192) if device.type == "cuda" else (128, 256, 512, 1024, 2048)
    rates: list[tuple[int, float]] = []
    for side in sides[:3] if quick else sides:
        if rates and 3 * side**2 * dtype.itemsize > _spare_bytes(device):
            break
        # Random values, because a GPU multiplies zeros with less power and so at a higher clock.
        a, b, out = torch.randn(3, side, side, device=device, dtype=dtype)
        seconds = _best_seconds(partial(torch.mm, a, b.T, out=out), device, quick)
        rates.append((side, 2 * side**3 / seconds / 1e12))
    return tuple(rates)


def copy_rates(device: torch.device, quick: bool) -> Rates:
    """Measure copies, and return (MiB, GB/s read plus written) for each. `quick` leaves out the largest."""
    sizes = (8, 32, 128, 512, 2048) if device.type == "cuda" else (2, 8, 32, 128, 512)
    rates: list[tuple[int, float]] = []
    for mib in sizes[:3] if quick else sizes:
        if rates and 2 * mib * 2**20 > _spare_bytes(device):
            break
        source, target = torch.ones(2, mib * 2**20 // 4, device=device)
        # Use one of torch's kernels: `copy_` would call the driver's copy routine instead.
        seconds = _best_seconds(partial(torch.neg, source, out=target), device, quick)
        rates.append((mib, 2 * source.nbytes / seconds / 1e9))
    return tuple(rates)


def seconds_per_call(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Return the mean seconds of `calls` calls, waiting for the GPU before and after."""
    wait = partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - began) / calls


def _best_seconds(work: Callable[[], object], device: torch.device, quick: bool) -> float:
    """Return the seconds per call in the best of three batches, each long enough to hide the launch overhead."""
    work()  # loads the kernel
    calls = max(1, round((0.01 if quick else 0.1) / seconds_per_call(work, device)))
    return min(seconds_per_call(work, device, calls) for _ in range(3))


def _spare_bytes(device: torch.device) -> float:
    """Return the bytes that a measurement may take: half of what is free."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return free / 2
