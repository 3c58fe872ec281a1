"""Estimating a run's memory, sizing batches to fit the card, and explaining an out-of-memory error."""

import gc
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
import torch

from forge_lab import hardware
from forge_lab.errors import ForgeError
from forge_lab.hardware.processes import world_size
from forge_lab.models import as_model
from forge_lab.models.logits import chunks_loss
from forge_lab.settings import TrainSettings
from forge_lab.training.objectives import CrossEntropy
from forge_lab.training.optimizers import layer_matrices

S = TypeVar("S", bound=TrainSettings)
GB = 1e9
USABLE_SHARE = 0.85  # of the GPU's memory; the rest is for the driver and for fragmentation
MERGING_SHARE = 0.5  # of the GPU's memory, when the engine merges micro-batches by itself
WORKSPACE = 2 * GB  # the loss's chunks, 16-bit copies of the weights, and the libraries' buffers
HEADROOM = 2  # `estimate` gives a lower bound on the activations, and an uncompiled pass can need twice that
PASS_TOKENS = 2**15  # enough to keep a GPU busy; a larger pass only takes more memory
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_in_use(device: torch.device) -> dict[str, float | None]:
    """Return the GPU's peak memory since the last call (None on a CPU) and the resident memory, in GB."""
    vram = None
    if device.type == "cuda":
        vram = round(torch.cuda.max_memory_allocated(device) / GB, 3)
        torch.cuda.reset_peak_memory_stats(device)
    return {"vram_gb": vram, "ram_gb": round(psutil.Process().memory_info().rss / GB, 3)}


def release_memory() -> None:
    """Free unreachable tensors, and return the GPU's cached blocks to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


class Estimate(NamedTuple):
    """A lower bound on the bytes that training needs in one process."""

    state: int  # the weights, plus a gradient and Adam's two moments, or Muon's one, for each trained one
    activations: int  # of one eager pass

    def __str__(self) -> str:
        unit, size = ("GB", GB) if sum(self) >= GB else ("MB", GB / 1000)
        return (
            f"at least {sum(self) / size:,.1f} {unit}: {self.state / size:,.1f} for weights, gradients and "
            f"optimizer, {self.activations / size:,.1f} for activations"
        )


def estimate(
    objective: CrossEntropy, settings: TrainSettings, context: int, device: torch.device
) -> Estimate:
    """Estimate the memory of training, before anything is allocated.

    Args:
        objective: It may be on the meta device.
        settings: The batch size, the precision, `grad_checkpoint` and the kind of parallelism.
        context: The tokens in a row.
        device: Where it will train.
    """
    as_model(objective.model).set_grad_checkpoint(settings.grad_checkpoint)
    bytes_per_value = 4 if device.type == "cpu" or settings.dtype == "fp32" else 2
    state = sum(w.numel() * (16 if w.requires_grad else w.element_size()) for w in objective.parameters())
    if settings.optimizer == "muon":
        state -= 4 * sum(w.numel() for w in layer_matrices(objective) if w.requires_grad)
    return Estimate(
        state // (world_size() if settings.parallel == "fsdp" else 1),
        bytes_per_value
        * _pass_size(settings)
        * context
        * getattr(objective, "activations_per_token", lambda: 0)(),
    )


def check_fits(
    objective: CrossEntropy, settings: TrainSettings, context: int, device: torch.device
) -> Estimate:
    """Return `estimate`, or raise a ForgeError if the model cannot fit.

    On a CPU the batch must fit too, since the system would kill the process without a message.
    """
    needed = estimate(objective, settings, context, device)
    if needed.state > _capacity(device):
        raise ForgeError(
            f"Training this model needs {needed}. This {'GPU' if device.type == 'cuda' else 'machine'} has "
            f"{_capacity(device) / GB:,.1f} GB. Choose a smaller model, or spread it over more GPUs with nproc "
            "and parallel=fsdp."
        )
    if device.type == "cpu" and sum(needed) > _capacity(device):
        raise explain_need(needed, settings, context, device)
    return needed


def with_largest_batch(outline: CrossEntropy, settings: S, context: int) -> S:
    """Split the same step into micro-batches of `largest_batch_size`. `outline` may be on the meta device."""
    size = largest_batch_size(outline, settings, context, hardware.pick_device(settings.device))
    return settings.replace(batch_size=size, grad_accum=settings.examples_per_step // size)


def largest_batch_size(
    objective: CrossEntropy, settings: TrainSettings, context: int, device: torch.device
) -> int:
    """Return the largest `batch_size` that divides a step's examples evenly and fits the GPU comfortably.

    It leaves every rank a micro-batch, and depends on the card's size, not on what is free at the moment. On a
    CPU it is `settings.batch_size`. The arguments are those of `estimate`.
    """
    if device.type != "cuda":
        return settings.batch_size
    total = settings.examples_per_step
    most = min(_rows_that_fit(objective, settings, context, device, USABLE_SHARE), total // world_size())
    sizes = [size for size in range(1, most + 1) if total % size == 0]
    return max((size for size in sizes if total // size % world_size() == 0), default=max(sizes, default=1))


def merged_batch_size(
    objective: CrossEntropy, settings: TrainSettings, context: int, device: torch.device
) -> int:
    """Return the rows of a pass that joins as many micro-batches as fit in half of the GPU.

    Small passes leave a GPU waiting for the host. `grad_checkpoint` asks for less memory, so it turns this off.
    """
    if device.type != "cuda" or settings.grad_checkpoint or not chunks_loss(objective.model):
        return settings.batch_size
    most = _rows_that_fit(objective, settings, context, device, MERGING_SHARE) // settings.batch_size
    return settings.batch_size * max(
        (n for n in range(1, most + 1) if settings.grad_accum % n == 0), default=1
    )


def _rows_that_fit(
    objective: CrossEntropy, settings: TrainSettings, context: int, device: torch.device, share: float
) -> int:
    """Return how many rows of `context` tokens one pass can take in this `share` of the device's memory."""
    one_row = estimate(objective, settings.replace(batch_size=1), context, device)
    room = share * _capacity(device) - one_row.state - WORKSPACE
    row = HEADROOM * one_row.activations
    if not chunks_loss(objective.model):  # the full logits: in 16 bits, and three times in fp32
        row += 14 * context * getattr(objective.model, "vocab_size", 0)
    return int(min(room // max(row, 1), PASS_TOKENS // context))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)


def explain_need(needed: Estimate, settings: TrainSettings, context: int, device: torch.device) -> ForgeError:
    """Build the out-of-memory error for an estimate. It advises a batch that leaves the activations headroom."""
    fitting = (_capacity(device) - needed.state) * _pass_size(settings) // max(2 * needed.activations, 1)
    return too_large(settings, context, device, f"needs {needed}. It ", fitting=fitting)


def too_large(
    settings: TrainSettings, context: int, device: torch.device, need: str = "", *, fitting: int = sys.maxsize
) -> ForgeError:
    """Build the error for a batch that does not fit, with the remedies that apply.

    `need` is inserted before the words "does not fit". The advised batch has at most `fitting` rows.
    """
    size, total = _pass_size(settings), settings.examples_per_step
    remedies = []
    if size > 1:
        smaller = next(n for n in range(max(min(size // 2, fitting), 1), 0, -1) if total % n == 0)
        remedies.append(f"batch_size {smaller} with grad_accum {total // smaller} (the same step)")
    if not settings.grad_checkpoint:
        remedies.append("grad_checkpoint")
    if device.type == "cuda" and world_size() > 1 and settings.parallel == "ddp":
        remedies.append("parallel=fsdp")
    return ForgeError(
        f"A batch of {size:,} × {context:,} tokens {need}does not fit in the {_capacity(device) / GB:,.1f} GB "
        f"of this {'GPU' if device.type == 'cuda' else 'machine'}. "
        f"Try {', '.join([*remedies, 'a shorter context'])}, or a smaller model."
    )


def _pass_size(settings: TrainSettings) -> int:
    """Return the rows of one rank's micro-batch: fewer than `batch_size` if the ranks would not each get one."""
    return min(settings.batch_size, math.ceil(settings.examples_per_step / world_size()))


def _capacity(device: torch.device) -> int:
    """Return the bytes of the GPU, or those that this process may use of the main memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or the word "max"
            limits.append(int(path.read_text()))
    return min(limits)
