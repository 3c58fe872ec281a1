"""The keys and values that a model keeps while it decodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forge_lab.kernels import cpu


class LayerCache(NamedTuple):
    """One layer's part of a `KVCache`. It holds no layer number, so all layers can share compiled code."""

    keys: Tensor  # [batch, kv_heads, max_length, head_dim]
    values: Tensor
    rows: Tensor  # [batch, 1]: 0, 1, 2...
    start: int | None  # where new tokens are appended. None writes them at their positions

    def store(self, keys: Tensor, values: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
        """Store new keys and values, [batch, kv_heads, tokens, head_dim], and return all those to attend to.

        `positions` is [batch or 1, tokens].
        """
        if self.start is None:
            for new, stored in ((keys, self.keys), (values, self.values)):
                if cpu.write_at(new, positions, stored) is None:
                    # The compiler does an indexed assignment in place. For `scatter_` it would copy the whole cache.
                    stored[self.rows, :, positions] = new.transpose(1, 2).to(stored.dtype)
            return self.keys, self.values
        end = self.start + keys.shape[2]
        self.keys[:, :, self.start : end] = keys
        self.values[:, :, self.start : end] = values
        return self.keys[:, :, :end], self.values[:, :, :end]


class KVCache:
    """Keys and values of a `Transformer`, allocated once as [layers, batch, kv_heads, max_length, head_dim].

    A causal model appends to the `length` tokens seen so far. A diffusion model overwrites the positions
    that it recomputes, and is given all `max_length`. With `in_place` set, a causal model does so too and
    masks later positions: every pass then has the same shapes, and each row can be at its own position.

    Args:
        model: The `Transformer`. The cache takes its device and dtype.
        batch_size: The rows that are decoded together.
        max_length: The most tokens in a row, the prompt included.
    """

    def __init__(self, model: Any, batch_size: int, max_length: int) -> None:
        config, weight = model.config, model.model.norm.weight
        # Under tensor parallelism a rank has fewer heads than the config says.
        split = (module.kv_heads for module in model.modules() if hasattr(module, "kv_heads"))
        heads = next(split, config.num_key_value_heads)
        shape = (len(model.model.layers), batch_size, heads, max_length, config.head_dim)
        self.keys: Tensor = weight.new_zeros(shape)
        self.values: Tensor = weight.new_zeros(shape)
        self.length = 0
        self.in_place: bool = config.bidirectional
        self._rows = torch.arange(batch_size, device=weight.device)[:, None]

    def layer(self, number: int) -> LayerCache:
        """Return a view of one layer's keys and values."""
        start = None if self.in_place else self.length
        return LayerCache(self.keys[number], self.values[number], self._rows, start)

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Drop all but these rows, given in order. They move up in place, so no memory is added."""
        for new, old in enumerate(rows):
            if new != old:
                self.keys[:, new], self.values[:, new] = self.keys[:, old], self.values[:, old]
        self.keys, self.values = self.keys[:, : len(rows)], self.values[:, : len(rows)]
        self._rows = self._rows[: len(rows)]
