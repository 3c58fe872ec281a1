"""One optimizer step: forward and backward over the micro-batches, clipping and the update."""

import logging
import math
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from forge_lab.errors import ForgeError, first_line
from forge_lab.hardware.processes import Group
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.settings import TrainSettings
from forge_lab.training import memory
from forge_lab.training.accelerator import Accelerator, CompiledLayers
from forge_lab.training.any_model import set_grad_checkpoint
from forge_lab.training.batches import Batch, RankSlice
from forge_lab.training.checks import PathChecks, check_validation
from forge_lab.training.objectives import CrossEntropy, has_custom_loss, loss_parts
from forge_lab.training.optimizers import OptimizerFactory, build_custom_optimizer, build_optimizer
from forge_lab.training.own_code import has_foreign_code
from forge_lab.training.parallel import Replicated, Sharded, full_tensor

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    """The outcome of one step."""

    loss: float
    grad_norm: float  # before clipping
    applied: bool
    rescaling: bool  # dropped only because fp16's loss scale was too high; the scaler then lowers it
    parts: Mapping[str, float] = {}  # the named terms of a custom loss, each a mean over the targets
    had_targets: bool = True


class Engine:
    """An objective on its device, with its optimizer and loss scaler.

    Args:
        objective: The model and its loss. It is moved to the device, or sharded, in place.
        settings: The batch size, the optimizer, clipping and the kind of parallelism.
        accelerator: The device, the precision, and whether to compile.
        group: The ranks that share each step. Each rank passes in its own slice of a batch, and gets back the
            loss of the full batch.
        optimizer: Builds an optimizer from the model, in place of the one that the settings name.
        checkpoint: A folder to load the model's weights from.
    """

    def __init__(
        self,
        objective: CrossEntropy,
        settings: TrainSettings,
        accelerator: Accelerator,
        group: Group | None = None,
        *,
        optimizer: OptimizerFactory | None = None,
        checkpoint: Path | None = None,
    ) -> None:
        self.objective, self.accelerator, self.settings = objective, accelerator, settings
        self.group = group or Group()
        self.rank_slice = RankSlice(settings.batch_size, self.group)
        set_grad_checkpoint(objective.model, settings.grad_checkpoint)
        strategy = Sharded if settings.parallel == "fsdp" and self.group.size > 1 else Replicated
        self.strategy = strategy(objective, accelerator, self.group, checkpoint)
        self.compiled = CompiledLayers(objective, accelerator.device) if accelerator.compile else None
        # Small micro-batches are merged into one pass if the GPU has room. Not if the result may depend on the
        # split, nor with several ranks, where one rank could not retry after running out of memory.
        self._may_merge = accelerator.compile and self.group.size == 1 and not _may_mix_rows(objective)
        self._merged_sizes: dict[int, int] = {}  # the rows in a merged pass, by sequence length
        self._lengths: set[int] = set()  # the sequence lengths seen so far
        self._checks = PathChecks()

        self.custom_optimizer = optimizer is not None
        self.optimizer = (
            build_custom_optimizer(optimizer, objective)
            if optimizer
            else build_optimizer(objective, settings)
        )
        self.rate_ratios = [float(group["lr"]) / settings.max_lr for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(
            accelerator.device.type, enabled=accelerator.dtype == torch.float16
        )

    def update(self, batch: Batch, rate: float, step: int = 0) -> Update:
        """Make one optimizer step. It is skipped if there is no target, or if the loss or gradient is not finite.

        Args:
            batch: This rank's examples of the step.
            rate: The schedule's learning rate. Each parameter group gets its own rate times `rate / max_lr`.
            step: The number of steps so far, which seeds dropout.
        """
        [target_count] = self.group.sum(batch.target_count)
        if not target_count:
            return Update(math.nan, math.nan, applied=False, rescaling=False, had_targets=False)
        totals = self._accumulate_or_fall_back(batch, target_count, step)
        self.scaler.unscale_(self.optimizer)
        weights = [w for group in self.optimizer.param_groups for w in group["params"] if w.grad is not None]
        norm = get_total_norm([weight.grad for weight in weights])
        if self.settings.grad_clip:
            clip_grads_with_norm_(weights, self.settings.grad_clip, norm)
        # This is the only point at which a step waits for the GPU.
        grad_norm, *values = torch.stack([full_tensor(norm), *totals.values()]).tolist()
        parts = self._sum_over_ranks(dict(zip(totals, values, strict=True)))
        loss = parts.pop("loss")

        applied = math.isfinite(loss) and math.isfinite(grad_norm)
        if applied:
            for group, ratio in zip(self.optimizer.param_groups, self.rate_ratios, strict=True):
                group["lr"] = rate * ratio
            self.optimizer.step()
        rescaling = not applied and math.isfinite(loss) and self.scaler.get_scale() > 1
        self.scaler.update()
        self.objective.zero_grad()
        return Update(loss, grad_norm, applied, rescaling, parts)

    def _accumulate(self, batch: Batch, rows: int, target_count: float, step: int) -> dict[str, Tensor]:
        """Run forward and backward over the micro-batches, `rows` at a time, so that the gradients add up.

        Returns this rank's sum of each loss term, divided by the step's `target_count`.
        """
        device, (rank, world) = self.accelerator.device, self.group
        self.objective.train()
        self.objective.zero_grad()
        totals: dict[str, Tensor] = {}
        micro_batches = self._micro_batches(batch, rows, self.settings.examples_per_step)
        self._lengths.update(batch.lengths or [batch.tensors["input_ids"].shape[1]])
        lengths_vary = len(self._lengths) > 1
        self._checks.before_step(self, micro_batches, lengths_vary)
        with self.fast_path(lengths_vary):
            for number, micro_batch in enumerate(micro_batches):
                with (
                    _seeded_rng(device, self.settings.seed, step, number * world + rank),
                    self.strategy.accumulating(last=number == len(micro_batches) - 1),
                    self.accelerator.fast_matmul(),
                ):
                    with self.accelerator.autocast():
                        sums = loss_parts(self.strategy.forward(**micro_batch))
                    means = {name: part / target_count for name, part in sums.items()}
                    # DDP and FSDP2 average the ranks' gradients. Multiplying by `world` makes that a sum.
                    self.scaler.scale(means["loss"] * world).backward()
                for name, mean in means.items():
                    totals[name] = totals.get(name, 0) + mean.detach().to(device, torch.float32)
        return totals

    @contextmanager
    def fast_path(self, lengths_vary: bool, *, compiled: bool = True, dropout: bool = True) -> Iterator[None]:
        """Choose the attention back end for these lengths, and run the layers compiled if they can be."""
        with (
            without_cudnn_attention() if lengths_vary else nullcontext(),
            self.compiled.active(lengths_vary, dropout=dropout)
            if self.compiled and compiled
            else nullcontext(),
        ):
            yield

    def _accumulate_or_fall_back(self, batch: Batch, target_count: float, step: int) -> dict[str, Tensor]:
        """Call `_accumulate`. If merging micro-batches or compiling fails, try again without it."""
        size = self.settings.batch_size
        while True:
            merging = self._may_merge and not batch.lengths  # rows of uneven length would need more padding
            rows = self._merged_size(batch.tensors["input_ids"].shape[1]) if merging else size
            try:
                return self._accumulate(batch, rows, target_count, step)
            except Exception as error:
                if memory.is_out_of_memory(error) and rows > size:
                    logger.warning("%d rows do not fit in one pass, so passes have batch_size rows.", rows)
                    self._may_merge = False
                elif memory.is_out_of_memory(error) or not (self.compiled and _raised_by_compiler(error)):
                    raise
                elif self.group.size > 1:  # the other ranks are part of the way through this step
                    raise ForgeError(
                        f"torch.compile failed ({first_line(error)}). Set compile to false."
                    ) from None
                else:
                    logger.warning(
                        "torch.compile failed (%s), so training goes on uncompiled.", first_line(error)
                    )
                    self.compiled = None
            memory.release_memory()  # outside `except`, whose traceback keeps the activations alive

    def _merged_size(self, context: int) -> int:
        if context not in self._merged_sizes:
            rows = memory.merged_batch_size(self.objective, self.settings, context, self.accelerator.device)
            if rows > self.settings.batch_size and not self._merged_sizes:
                logger.info("The GPU has room, so micro-batches run together, %d rows at a time.", rows)
            self._merged_sizes[context] = rows
        return self._merged_sizes[context]

    def _sum_over_ranks(self, parts: dict[str, float]) -> dict[str, float]:
        if not has_custom_loss(self.objective):
            return {"loss": self.group.sum(parts["loss"])[0]}
        ranks = self.group.gather(parts)  # a custom loss may return other terms on another rank
        return {name: sum(each.get(name, 0) for each in ranks) for own in ranks for name in own}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enter evaluation mode, without gradients. Validation is too short to be worth compiling."""
        self.objective.eval()
        with torch.no_grad(), self.strategy.evaluating(), self.accelerator.fast_matmul():
            yield

    def evaluate(self, batch: Batch, count: int = 0) -> float:
        """Return the summed cross-entropy. With several ranks, `batch` is this rank's slice of `count` examples."""
        total = torch.zeros((), device=self.accelerator.device, dtype=torch.float64)
        micro_batches = self._micro_batches(batch, self.settings.batch_size, count)
        check_validation(self, micro_batches, bool(batch.lengths))
        with self.evaluating(), self.fast_path(bool(batch.lengths), compiled=False):
            for micro_batch in micro_batches:
                with self.accelerator.autocast():
                    total += self.strategy.cross_entropy(**micro_batch)
        return self.group.sum(total.item())[0]

    def trial_losses(self, row: Batch, copies: int) -> tuple[dict[str, float], float]:
        """Return the objective's loss terms and the plain cross-entropy for `copies` of one row, without training."""
        tensors = {name: torch.cat([tensor] * copies) for name, tensor in row.tensors.items()}
        [inputs] = Batch(tensors, 0).split(copies, self.accelerator.device)
        with self.evaluating(), self.accelerator.autocast(), _seeded_rng(self.accelerator.device, 0):
            parts = {name: float(part) for name, part in loss_parts(self.objective(**inputs)).items()}
            return parts, float(self.strategy.cross_entropy(**inputs))

    def _micro_batches(self, batch: Batch, rows: int, count: int) -> list[dict[str, Tensor]]:
        """Split this rank's share of `count` examples into micro-batches of `rows` rows, on the device.

        A rank that has fewer than the others adds some without targets, since all must join each collective.
        """
        device = self.accelerator.device
        if self.group.size == 1:
            return list(batch.split(rows, device))
        own = list(batch.split(self.rank_slice.size(count), device))
        missing = self.rank_slice.passes(count) - len(own)
        return own + [next(batch.idle().split(1, device)) for _ in range(missing)]


def _may_mix_rows(objective: CrossEntropy) -> bool:
    """Return whether one row's loss may depend on the other rows of its pass, as with any code of the user's."""
    return (
        has_custom_loss(objective)
        or has_foreign_code(objective)
        or any(isinstance(module, _BatchNorm) for module in objective.modules())
    )


def _raised_by_compiler(error: Exception) -> bool:
    """Return whether compiling failed. torch 2.6 does not wrap an error from compiling the backward pass."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return isinstance(error, TorchDynamoException) or "torch._inductor.compile_fx" in modules


@contextmanager
def _seeded_rng(device: torch.device, *keys: int) -> Iterator[None]:
    """Seed the device's generator from `keys`, and restore it afterwards.

    Dropout then depends only on the micro-batch: not on its rank, nor on where the run was resumed.
    """
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index or 0] if on_gpu else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))
    try:
        yield
    finally:
        generator.set_state(before)
