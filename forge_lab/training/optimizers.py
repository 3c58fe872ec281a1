"""The optimizer, and its state under the parameters' names."""

import torch
from torch import Tensor, nn

from forge_lab.settings import TrainSettings


def build_optimizer(module: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Fused AdamW that decays the matrices, but not norms, biases or embeddings (nor a head tied to one)."""
    embeddings = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    decayed = {weight for weight in trained if weight.ndim > 1} - embeddings
    groups = [
        {
            "params": [weight for weight in trained if weight in decayed],
            "weight_decay": settings.weight_decay,
        },
        {"params": [weight for weight in trained if weight not in decayed], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=settings.max_lr, betas=(0.9, 0.95), fused=True)


def named_state(optimizer: torch.optim.Optimizer, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    """The state as `parameter/key` tensors, which do not depend on the order of parameters or groups."""
    return {
        f"{name}/{key}": value.detach().cpu().contiguous()
        for name, weight in parameters.items()
        for key, value in optimizer.state.get(weight, {}).items()
    }


def load_named_state(
    optimizer: torch.optim.Optimizer, parameters: dict[str, nn.Parameter], tensors: dict[str, Tensor]
) -> None:
    numbers = {weight: i for i, weight in enumerate(w for g in optimizer.param_groups for w in g["params"])}
    state: dict[int, dict[str, Tensor]] = {}
    for label, tensor in tensors.items():
        name, key = label.rsplit("/", 1)
        state.setdefault(numbers[parameters[name]], {})[key] = tensor.clone()
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
