"""The stages of the fast path, and turning them off."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.backends import cuda

from forge_lab.kernels import switch

Stages = frozenset[str]
KERNELS = "the Triton kernels"
GRAPHS, COMPILING = "graphs", "compiling"  # the job turns these two off itself
# Each fused back end of SDPA, with the functions that read and set its switch.
BACK_ENDS = {
    "flash attention": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "memory-efficient attention": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    "cuDNN attention": (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
}


def shared_stages() -> list[str]:
    """Name the stages that all models of the process share, and that are on."""
    back_ends = [name for name, (enabled, _) in BACK_ENDS.items() if enabled()]
    return back_ends + [KERNELS] * bool(switch.chosen and not switch.all_off)


def turn_off(off: Stages) -> None:
    """Turn off the shared stages among these, for the rest of the process."""
    switch.all_off |= KERNELS in off
    for name in off & BACK_ENDS.keys():
        BACK_ENDS[name][1](False)
        cuda.enable_math_sdp(True)


@contextmanager
def turned_off(off: Stages) -> Iterator[None]:
    """Turn off the shared stages among these inside the block."""
    switches = [*BACK_ENDS.values(), (cuda.math_sdp_enabled, cuda.enable_math_sdp)]
    before, all_off = [(enable, enabled()) for enabled, enable in switches], switch.all_off
    turn_off(off)
    try:
        yield
    finally:
        switch.all_off = all_off
        for enable, value in before:
            enable(value)


def forget_compiled_code() -> None:
    """Have torch.compile trace again. Its guards and its cache on the disk ignore which back ends are on."""
    from torch._functorch import config

    torch.compiler.reset()
    config.enable_autograd_cache = False  # Inductor's own cache, which saves most of the time, is still valid
