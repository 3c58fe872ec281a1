"""How much memory a run uses, and what to say when a batch does not fit."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from forge_lab.errors import ForgeError
from forge_lab.settings import TrainSettings
from forge_lab.training.objectives import LanguageModel

GB = 1e9
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_in_use(device: torch.device) -> dict[str, float | None]:
    """The GPU's peak since the last call (none on a CPU), and the process's resident memory."""
    vram = None
    if device.type == "cuda":
        vram = round(torch.cuda.max_memory_allocated(device) / GB, 3)
        torch.cuda.reset_peak_memory_stats(device)
    return {"vram_gb": vram, "ram_gb": round(psutil.Process().memory_info().rss / GB, 3)}


def check_fits(model: LanguageModel, settings: TrainSettings, context: int, device: torch.device) -> None:
    """On a CPU, refuse a batch that cannot fit: the system would kill the process without a word."""
    if device.type != "cpu":
        return
    # Each weight has a gradient and two moments beside it, all in fp32.
    weights = sum(weight.numel() for _, weight in model.named_parameters())
    need = 4 * (4 * weights + settings.batch_size * context * model.activations_per_token())
    if need > _capacity(device):
        raise too_large(settings, context, device, f"needs at least {need / GB:,.1f} GB, and ")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)


def too_large(settings: TrainSettings, context: int, device: torch.device, need: str = "") -> ForgeError:
    size, total = settings.batch_size, settings.examples_per_step
    remedies = []
    if smaller := next((n for n in range(size // 2, 0, -1) if total % n == 0), None):
        remedies.append(f"batch_size {smaller} with grad_accum {total // smaller} (the same step) or less")
    if not settings.grad_checkpoint:
        remedies.append("grad_checkpoint")
    return ForgeError(
        f"A batch of {size:,} × {context:,} tokens {need}does not fit in the {_capacity(device) / GB:,.1f} GB "
        f"of this {'GPU' if device.type == 'cuda' else 'machine'}. "
        f"Try {', '.join([*remedies, 'a shorter context'])}, or a smaller model."
    )


def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or the word "max"
            limits.append(int(path.read_text()))
    return min(limits)
