"""Objectives: a model and its loss in one module, which is what `torch.compile` wraps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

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
