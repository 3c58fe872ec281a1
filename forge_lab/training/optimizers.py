"""The learning-rate schedule, and building the optimizer: AdamW, Muon, or a user's own."""

import inspect
import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from forge_lab.errors import ForgeError
from forge_lab.settings import TrainSettings
from forge_lab.training.muon import Muon
from forge_lab.training.objectives import CrossEntropy

logger = logging.getLogger(__name__)
OptimizerFactory = Callable[[Any], torch.optim.Optimizer]  # from the model to its optimizer


def learning_rate(step: int, settings: TrainSettings) -> float:
    """Return the learning rate of `step`, counted from 1: a linear warm-up, then a cosine or WSD decay.

    After `schedule_steps` it stays at `min_lr`.
    """
    planned = settings.planned()
    warmup, length = planned["warmup_steps"], planned["schedule_steps"]
    if step <= warmup:
        return settings.max_lr * step / warmup
    progress = min((step - warmup) / (length - warmup), 1.0)
    if settings.schedule == "cosine":
        height = (1 + math.cos(math.pi * progress)) / 2
    else:
        height = min((1 - progress) / settings.decay_share, 1.0)
    return settings.min_lr + (settings.max_lr - settings.min_lr) * height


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
        momentum = settings.planned()["muon_momentum"]
        return _Combined(adamw, Muon(hidden, settings.max_lr, settings.weight_decay, momentum))
    if settings.optimizer == "muon":
        logger.info("Muon takes the matrices inside an nn.ModuleList, and found none. AdamW trains all.")
    return adamw


def build_custom_optimizer(factory: OptimizerFactory, objective: CrossEntropy) -> torch.optim.Optimizer:
    """Build a user's optimizer, and check that the loop can drive it."""
    example = "such as `lambda model: torch.optim.SGD(model.parameters(), lr=0.1)`"
    takes_model = callable(factory) and next(iter(inspect.signature(factory).parameters), None) != "params"
    optimizer = factory(objective.model) if takes_model else None  # torch's classes take `params`
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ForgeError(f"optimizer must be a function from the model to a torch optimizer, {example}.")
    name, groups = type(optimizer).__name__, optimizer.param_groups
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise ForgeError(f"{name} needs a closure to compute the loss again, which fit does not give.")
    if any(group.get("lr") is None for group in groups):
        raise ForgeError(f"The schedule scales each group's lr, and a group of {name} has none. Give it one.")
    held = {weight for group in groups for weight in group["params"]}
    if held - set(objective.parameters()):
        raise ForgeError(
            f"{name} holds weights of another model. Use the function's own argument, {example}."
        )
    if missing := [key for key, w in objective.named_parameters() if w.requires_grad and w not in held]:
        logger.warning(
            "%s is not given %d of the weights, such as %s. They will not train.",
            name,
            len(missing),
            missing[0],
        )
    return optimizer


def _layer_matrices(module: nn.Module) -> set[nn.Parameter]:
    stacks = (part for part in module.modules() if isinstance(part, nn.ModuleList))
    return {weight for stack in stacks for weight in stack.parameters() if weight.ndim == 2}


class _Combined(torch.optim.Optimizer):
    """Several optimizers, each with its own parameters, that share one `param_groups`, `state` and `step`."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self._parts = parts

    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part in self._parts:  # assigned at each step, because `load_state_dict` replaces both
            part.param_groups, part.state = [next(groups) for _ in part.param_groups], self.state
            part.step()
