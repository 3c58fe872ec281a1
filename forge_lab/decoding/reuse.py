"""Decide whether a model's passes may be replayed as graphs, and keep those graphs from one call to the next."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from forge_lab.decoding.graphs import Replayed, warn_once
from forge_lab.kernels import switch
from forge_lab.models import Transformer
from forge_lab.models.projections import is_plain
from forge_lab.selfcheck.stages import shared_stages
from forge_lab.settings.generate import DrawSettings

T = TypeVar("T")
KEPT_SHARE = 1 / 32  # of the GPU's memory. A larger cache is freed, for whatever runs next
_TORCH_MODULES = (nn.ModuleList, nn.Embedding, nn.RMSNorm, nn.Linear)
_kept: WeakKeyDictionary[nn.Module, tuple[Hashable, Any]] = WeakKeyDictionary()


def release_graphs() -> None:
    """Free the graphs and caches that decoding has kept. Deleting a model also frees those kept for it."""
    _kept.clear()


def replays(model: Transformer, settings: DrawSettings) -> bool:
    """Return whether to decode from graphs. Never under tensor parallelism, where ranks wait for each other."""
    weight = model.lm_head.weight
    wanted = (
        getattr(settings, "graph", True) and not Replayed.failed and Transformer.forward_is_standard(model)
    )
    if not (wanted and _gpu_bytes(weight.device) > 0 and not hasattr(weight, "full_tensor")):
        return False
    hooked = next((name for name, module in model.named_modules() if not is_plain(module)), None)
    if hooked is not None:
        name = hooked or "the model"
        warn_once(f"Decoding is not replayed as a graph, which would skip the hook or wrapper on {name}.")
    return hooked is None


def is_ours(module: nn.Module) -> bool:
    """Return whether the module's class is one that our transformer is built from, not a user's or a library's."""
    return type(module) in _TORCH_MODULES or type(module).__module__.startswith("forge_lab.models.")


def foreign_modules(model: Transformer) -> list[nn.Module]:
    return [module for module in model.modules() if not is_ours(module)]


@contextmanager
def reused(model: Transformer, purpose: Hashable, tokens: int, build: Callable[[], T]) -> Iterator[T]:
    """Yield what the model's last call built for this `purpose` if its graphs are still valid, or else `build()`.

    The value holds the keys and values of `tokens` positions. It may refer to the model's parts but not to
    `model` itself, or it would never be freed. Only one call uses it at a time, and an error discards it.
    """
    weight, config = model.lm_head.weight, model.config
    stored = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    needed = tokens * (stored + 4 * (config.hidden_size + config.intermediate_size)) * weight.element_size()
    # Autocast frees its copies of the weights at its end, and a graph would go on reading them.
    # A foreign module, such as an adapter, may have a switch that the fingerprint does not see.
    lasting = not foreign_modules(model) and not torch.is_autocast_enabled(weight.device.type)
    key = (purpose, _fingerprint(model)) if lasting else None
    found = _kept.pop(model, None)
    if found is not None and found[0] != key:
        found = None  # freed before its successor is built
    value = build() if found is None else found[1]
    yield value
    if lasting and needed <= KEPT_SHARE * _gpu_bytes(weight.device):
        _kept[model] = (key, value)


def _fingerprint(model: Transformer) -> Hashable:
    """Return all that a graph depends on. It reads weights by address, so they may change in value but not move."""
    facts: list[Any] = [model.model.config, switch.chosen, len(switch.failures), *shared_stages()]
    for module in model.modules():
        facts.append(id(module))
        for value in (*module.parameters(recurse=False), *vars(module).values()):
            if isinstance(value, Tensor):
                facts.append((value.device, value.data_ptr(), value.dtype, value.shape, value.stride()))
            elif isinstance(value, int | float | None):
                facts.append(value)
            elif callable(value):  # such as an activation function
                facts.append(id(value))
    return tuple(facts)


def _gpu_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
