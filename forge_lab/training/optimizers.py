"""The built-in optimizers, and which parameters each one trains."""

import logging
from typing import Any

import torch
from torch import nn

from forge_lab.settings import TrainSettings
from forge_lab.training.muon import Muon

logger = logging.getLogger(__name__)


def build_optimizer(module: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Return fused AdamW, with Muon for the matrices inside the layers if the settings ask for it.

    Matrices decay, but not norms, biases or embeddings (nor a head tied to one). Each group's `lr` is its peak
    rate, which the engine scales by the schedule.
    """
    tables = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
    for_muon = _layer_matrices(module) if settings.optimizer == "muon" else set()
    embeddings, hidden, matrices, vectors = [], [], [], []
    for weight in module.parameters():
        if not weight.requires_grad:
            continue
        if weight in tables:
            embeddings.append(weight)
        elif weight in for_muon:
            hidden.append(weight)
        elif weight.ndim > 1:
            matrices.append(weight)
        else:
            vectors.append(weight)
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": settings.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
        {"params": embeddings, "weight_decay": 0.0, "lr": settings.embedding_lr or settings.max_lr},
    ]
    adamw = torch.optim.AdamW(groups, lr=settings.max_lr, betas=(0.9, 0.95), fused=True)
    if hidden:
        return _Combined(adamw, Muon(hidden, settings.max_lr, settings.weight_decay, settings.muon_momentum))
    if settings.optimizer == "muon":
        logger.warning("Muon takes the matrices inside an nn.ModuleList, and found none. AdamW trains all.")
    return adamw


def _layer_matrices(module: nn.Module) -> set[nn.Parameter]:
    stacks = (part for part in module.modules() if isinstance(part, nn.ModuleList))
    return {weight for stack in stacks for weight in stack.parameters() if weight.ndim == 2}


class _Combined(torch.optim.Optimizer):
    """Several optimizers, each with its own parameters, behind one `param_groups`, `state` and `step`."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts

    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part in self._parts:  # assigned at each step, because `load_state_dict` replaces both
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
            part.step()
