"""Facts about the card that the Triton launchers need."""

import functools
from typing import Any

import torch
import triton

from forge_lab.kernels.switch import INTERPRETED


@functools.cache
def target(device: torch.device) -> Any:
    """Return Triton's description of the current device. The argument is only the cache's key."""
    return triton.runtime.driver.active.get_current_target()


def lanes(device: torch.device) -> int:
    """Return the threads in a warp or wavefront."""
    return 64 if INTERPRETED else target(device).warp_size


def dot_instruction(device: torch.device) -> str:
    """Name the card's four-byte dot product: "nvidia", "cdna", "rdna", or "none" if we know of none."""
    if INTERPRETED:
        return "none"
    if target(device).backend == "cuda":
        return "nvidia"
    architecture = str(target(device).arch)
    if architecture in ("gfx90a", "gfx942", "gfx950"):
        return "cdna"
    return "rdna" if architecture.startswith(("gfx11", "gfx120")) else "none"
