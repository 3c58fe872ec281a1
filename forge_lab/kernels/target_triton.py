"""What a launcher needs to know of the card."""

import functools
from typing import Any

import torch
import triton

from forge_lab.kernels.switch import INTERPRETED


@functools.cache
def target(device: torch.device) -> Any:
    """Triton's description of the current device. The argument only keeps the devices apart in the cache."""
    return triton.runtime.driver.active.get_current_target()


def lanes(device: torch.device) -> int:
    """The threads in a warp or wavefront."""
    return 64 if INTERPRETED else target(device).warp_size


def dot_instruction(device: torch.device) -> str:
    """Which four-byte dot product the card has: "nvidia", "cdna", "rdna", or "none" if we know of none."""
    if INTERPRETED:
        return "none"
    if target(device).backend == "cuda":
        return "nvidia"
    architecture = str(target(device).arch)
    if architecture in ("gfx90a", "gfx942", "gfx950"):
        return "cdna"
    return "rdna" if architecture.startswith(("gfx11", "gfx120")) else "none"
