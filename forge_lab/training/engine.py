"""The arithmetic of one update and of one validation."""

import logging
import math
from typing import NamedTuple

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from forge_lab.errors import first_line
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import Batch
from forge_lab.training.memory import is_out_of_memory
from forge_lab.training.objectives import CrossEntropy
from forge_lab.training.optimizers import build_optimizer

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    applied: bool
    rescaling: bool  # dropped only because fp16's loss scale was too high, which mends itself


class Engine:
    """An objective on its device, with its optimizer and loss scaler."""

    def __init__(self, objective: CrossEntropy, settings: TrainSettings, accelerator: Accelerator) -> None:
        self.objective, self.accelerator, self._settings = objective, accelerator, settings
        objective.to(accelerator.device)
        objective.model.set_grad_checkpoint(settings.grad_checkpoint)
        self.optimizer = build_optimizer(objective, settings)
        self.scaler = torch.amp.GradScaler(
            accelerator.device.type, enabled=accelerator.dtype == torch.float16
        )
        # Compiled for the first shape, and once more for all shapes if another ever comes.
        self._forward = torch.compile(objective) if accelerator.compile else objective

    def update(self, batch: Batch, rate: float) -> Update:
        """One optimizer step, dropped whole if anything in it is not finite. Waits for the device once."""
        try:
            total = self._accumulate(batch)
        except TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            logger.warning("torch.compile failed (%s), so training goes on uncompiled.", first_line(error))
            self._forward = self.objective
            total = self._accumulate(batch)
        self.scaler.unscale_(self.optimizer)
        weights = [weight for weight in self.objective.parameters() if weight.grad is not None]
        norm = get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if self._settings.grad_clip:
            clip_grads_with_norm_(weights, self._settings.grad_clip, norm)
        loss, grad_norm = torch.stack([total, norm]).tolist()

        applied = math.isfinite(loss) and math.isfinite(grad_norm)
        if applied:
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        rescaling = not applied and math.isfinite(loss) and self.scaler.get_scale() > 1
        self.scaler.update()
        self.optimizer.zero_grad()
        return Update(loss, grad_norm, applied, rescaling)

    def _accumulate(self, batch: Batch) -> torch.Tensor:
        """The step's gradients, and its mean loss."""
        device = self.accelerator.device
        self.objective.train()
        self.optimizer.zero_grad()
        total = torch.zeros((), device=device)
        for micro_batch in batch.split(self._settings.batch_size, device):
            with self.accelerator.autocast():
                share = self._forward(**micro_batch) / max(batch.target_count, 1)
            self.scaler.scale(share).backward()
            total += share.detach()
        return total

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        """The summed loss. Not compiled: a second graph would take longer to build than it saves."""
        device = self.accelerator.device
        self.objective.eval()
        total = torch.zeros((), device=device, dtype=torch.float64)
        for micro_batch in batch.split(self._settings.batch_size, device):
            with self.accelerator.autocast():
                total += self.objective(**micro_batch)
        return total.item()
