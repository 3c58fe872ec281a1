"""A diffusion model's passes over a batch: whole, or over a window with the rest read from a cache."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from forge_lab.decoding.graphs import Replayed
from forge_lab.models import KVCache, Transformer
from forge_lab.settings import GenerateSettings


class Passes:
    """Owns the cache of one batch, whose rows have these `lengths`. Both kinds of pass give hidden states."""

    def __init__(self, model: Transformer, lengths: Sequence[int], settings: GenerateSettings) -> None:
        self._device, self._width = model.lm_head.weight.device, max(lengths)
        visible = None  # without a mask, SDPA can use flash attention
        if min(lengths) < self._width:
            visible = (torch.arange(self._width) < torch.tensor(lengths)[:, None]).to(self._device)
        cache = None if settings.cache == "none" else KVCache(model, len(lengths), self._width)
        backbone = partial(model.model, cache=cache, visible=visible)

        def run(ids: Tensor, positions: Tensor) -> Tensor:
            return backbone(ids, positions=positions)

        graphed = settings.graph and self._device.type == "cuda"
        self._whole: Callable[..., Tensor] = Replayed(run) if graphed else run
        self._window: Callable[..., Tensor] = Replayed(run) if graphed else run
        self._everywhere = torch.arange(self._width, device=self._device)[None]

    def whole(self, rows: Sequence[list[int]]) -> Tensor:
        """Compute every position, and fill the cache."""
        ids = [row + [0] * (self._width - len(row)) for row in rows]
        return self._whole(torch.tensor(ids, device=self._device), self._everywhere)

    def window(self, rows: Sequence[list[int]], windows: Sequence[Sequence[int]], width: int) -> Tensor:
        """Recompute each row at the positions of its window. A short one repeats its last, to no effect."""
        positions = [[*window, *[window[-1]] * (width - len(window))] for window in windows]
        ids = [[row[position] for position in window] for row, window in zip(rows, positions, strict=True)]
        return self._window(*torch.tensor([ids, positions], device=self._device))
