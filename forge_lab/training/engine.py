"""The arithmetic of one update and of one validation."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch._dynamo.exc import TorchDynamoException
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from forge_lab.errors import ForgeError, first_line
from forge_lab.hardware.processes import Group
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import Batch, RankSlice
from forge_lab.training.memory import is_out_of_memory
from forge_lab.training.objectives import CrossEntropy
from forge_lab.training.optimizers import build_optimizer
from forge_lab.training.parallel import Replicated, Sharded, whole

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    applied: bool
    rescaling: bool  # dropped only because fp16's loss scale was too high, which mends itself


class Engine:
    """An objective on its device, with its optimizer and loss scaler.

    In a `group`, each process is given its `share` of a batch, and all get the results of the whole.
    """

    def __init__(
        self,
        objective: CrossEntropy,
        settings: TrainSettings,
        accelerator: Accelerator,
        group: Group | None = None,
    ) -> None:
        self.objective, self.accelerator, self._settings = objective, accelerator, settings
        self.group = group or Group()
        self.rank_slice = RankSlice(settings.batch_size, self.group)
        objective.model.set_grad_checkpoint(settings.grad_checkpoint)
        kind = Sharded if settings.parallel == "fsdp" and self.group.size > 1 else Replicated
        self.strategy = kind(objective, accelerator, self.group)
        self.optimizer = build_optimizer(objective, settings)
        self._rate_ratios = [group["lr"] / settings.max_lr for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(
            accelerator.device.type, enabled=accelerator.dtype == torch.float16
        )

    def update(self, batch: Batch, rate: float, step: int = 0) -> Update:
        """One optimizer step, dropped whole if anything in it is not finite. Waits for the device once."""
        try:
            total = self._accumulate(batch, step)
        except TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            if self.group.size > 1:  # the others are part of the way through this step
                raise ForgeError(
                    f"torch.compile failed ({first_line(error)}). Set compile to false."
                ) from None
            logger.warning("torch.compile failed (%s), so training goes on uncompiled.", first_line(error))
            self.strategy.forward = self.objective
            total = self._accumulate(batch, step)
        self.scaler.unscale_(self.optimizer)
        weights = [weight for weight in self.objective.parameters() if weight.grad is not None]
        norm = get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if self._settings.grad_clip:
            clip_grads_with_norm_(weights, self._settings.grad_clip, norm)
        loss, grad_norm = torch.stack([total, whole(norm)]).tolist()
        [loss] = self.group.sum(loss)

        applied = math.isfinite(loss) and math.isfinite(grad_norm)
        if applied:
            for group, ratio in zip(self.optimizer.param_groups, self._rate_ratios, strict=True):
                group["lr"] = rate * ratio
            self.optimizer.step()
        rescaling = not applied and math.isfinite(loss) and self.scaler.get_scale() > 1
        self.scaler.update()
        self.optimizer.zero_grad()
        return Update(loss, grad_norm, applied, rescaling)

    def _accumulate(self, batch: Batch, step: int) -> torch.Tensor:
        """The step's gradients, and this process's part of its mean loss."""
        device, (rank, world) = self.accelerator.device, self.group
        self.objective.train()
        self.optimizer.zero_grad()
        [targets] = self.group.sum(batch.target_count)
        total = torch.zeros((), device=device)
        micro_batches = self._split(batch, self._settings.examples_per_step)
        for number, micro_batch in enumerate(micro_batches):
            with (
                _seeded(device, self._settings.seed, step, number * world + rank),
                self.strategy.accumulating(last=number == len(micro_batches) - 1),
                self.accelerator.fast_matmul(),
            ):
                with self.accelerator.autocast():
                    part = self.strategy.forward(**micro_batch) / max(targets, 1)
                # DDP and FSDP2 take the mean of the processes' gradients, and the sum is wanted.
                self.scaler.scale(part * world).backward()
            total += part.detach()
        return total

    @torch.no_grad()
    def evaluate(self, batch: Batch, count: int = 0) -> float:
        """The summed loss. Not compiled: a second graph would take longer to build than it saves.

        In a group, `batch` is this process's share of `count` examples.
        """
        self.objective.eval()
        total = torch.zeros((), device=self.accelerator.device, dtype=torch.float64)
        for micro_batch in self._split(batch, count):
            with self.accelerator.autocast(), self.accelerator.fast_matmul():
                total += self.objective(**micro_batch)
        self.strategy.after_validation()
        return self.group.sum(total.item())[0]

    def _split(self, batch: Batch, count: int) -> list[dict[str, torch.Tensor]]:
        """Each process makes as many passes as any, since a pass may need the others' weights or gradients."""
        device = self.accelerator.device
        if self.group.size == 1:
            return list(batch.split(self._settings.batch_size, device))
        own = list(batch.split(self.rank_slice.size(count), device))
        return own + [
            next(batch.idle().split(1, device)) for _ in range(self.rank_slice.passes(count) - len(own))
        ]


@contextmanager
def _seeded(device: torch.device, *keys: int) -> Iterator[None]:
    """Dropout then depends on the micro-batch alone: not on its process, nor on where the run was resumed."""
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index or 0] if on_gpu else torch.default_generator
    users = generator.get_state()
    generator.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))
    try:
        yield
    finally:
        generator.set_state(users)
