"""Undoing what the check's passes do to a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}
LARGEST_STATE = 2**14  # values. A larger frozen parameter is taken for a weight, and is not copied


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Restore the modules' attributes, with the lists, dicts and tensors among them, and their buffers.

    A layer may keep running statistics, or a table that it builds in the precision of its first input.
    """
    attributes = [vars(module) for module in model.modules()]
    values = [value for each in attributes for name, value in each.items() if name not in _TORCHS_OWN]
    containers = [(each, each.copy()) for each in (*attributes, *values) if type(each) in (dict, list)]
    frozen = [w for w in model.parameters() if not w.requires_grad and w.numel() <= LARGEST_STATE]
    tensors = [x for x in (*values, *model.buffers(), *frozen) if type(x) in (Tensor, nn.Parameter)]
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for container, before in containers:
            _refill(container, before)
        for tensor, before in copies:
            if not torch.equal(tensor, before):
                tensor.data.copy_(before)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(content)
