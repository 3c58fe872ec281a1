"""Objectives: a model and its loss in one module, which is what `torch.compile` wraps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab.data.examples import IGNORE


class LanguageModel(Protocol):
    """What the loop needs of a model. It must also be an `nn.Module` that maps ids to logits."""

    def __call__(self, input_ids: Tensor) -> Tensor: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def save_pretrained(self, folder: Path) -> None: ...
    def load_weights(self, folder: Path) -> None: ...
    def set_grad_checkpoint(self, enabled: bool) -> None: ...
    def flops_per_token(self, context: int) -> int: ...
    def activations_per_token(self) -> int: ...


class CrossEntropy(nn.Module):
    """The sum of the targets' losses, in fp32.

    The loop divides by the count of targets in the whole step. A mean of each batch's mean would give
    the targets of a sparse batch more weight.
    """

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        logits = self.model(input_ids).flatten(0, 1).float()
        losses = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="none")
        return losses.sum() if weights is None else (losses * weights.flatten()).sum()


class Distillation(CrossEntropy):
    """Cross-entropy against a mixture: `share` of it is a frozen teacher's prediction, the rest the target.

    The gradient is that of (1 - share) * cross-entropy + share * KL(teacher, model). The value is the plain
    cross-entropy, so that the curves of runs with and without a teacher can be compared.
    """

    def __init__(self, model: LanguageModel, teacher: nn.Module, share: float) -> None:
        super().__init__(model)
        self.teacher, self.share = teacher.requires_grad_(False), share

    def forward(self, input_ids: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if not self.training:
            return super().forward(input_ids, targets, weights)
        with torch.no_grad():
            wanted = self.teacher.eval()(input_ids).flatten(0, 1).float().softmax(-1)
        predicted = self.model(input_ids).flatten(0, 1).float().log_softmax(-1)
        counted = (targets != IGNORE).flatten() * (1.0 if weights is None else weights.flatten())
        hard = (
            F.nll_loss(predicted, targets.flatten(), ignore_index=IGNORE, reduction="none") * counted
        ).sum()
        soft = -((wanted * predicted).sum(-1) * counted).sum()
        mixed = torch.lerp(hard, soft, self.share)
        return hard.detach() + (mixed - mixed.detach())
