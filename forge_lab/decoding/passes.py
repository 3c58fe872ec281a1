"""The forward passes of decoding, with their KV cache: `Passes` for diffusion, and `Steps` for next tokens."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from forge_lab.decoding.layers import Layers, Pass, joined_layers
from forge_lab.decoding.reuse import replays, reused
from forge_lab.models import KVCache, Transformer
from forge_lab.models.transformer import has_own_forward
from forge_lab.settings import GenerateSettings

Canvas = Tensor | Sequence[list[int]]
PREFILL_PIECE = 1024  # a block model's prompt runs this many tokens at a time, which bounds its mask's memory


def approximates(model: Transformer, settings: GenerateSettings) -> bool:
    """Return whether the chosen cache is approximate, as any cache is when every token attends to every other."""
    return not model.config.block_size and settings.cache in ("prefix", "dual")


class Passes:
    """A diffusion model's forward passes over rows of these `lengths`: over all positions, or over a window.

    Both return hidden states, [rows, tokens, width], which `head` turns into logits. A model with a custom `forward`
    has only full passes, which return its logits.
    """

    def __init__(self, model: Transformer, lengths: Sequence[int], settings: GenerateSettings) -> None:
        self._device, self._width = model.lm_head.weight.device, max(lengths)
        self._block_size = size = model.config.block_size
        visible = None  # without a mask, SDPA can use flash attention
        if min(lengths) < self._width and not size:  # a block model's padding lies in later blocks, unseen
            visible = (torch.arange(self._width) < torch.tensor(lengths)[:, None]).to(self._device)
        cached = settings.cache != "none" if size else approximates(model, settings)
        cached = cached and not has_own_forward(model)
        self.cache = cache = KVCache(model, len(lengths), self._width) if cached else None
        self._backbone = backbone = model.model

        def run(layers: Layers, ids: Tensor, positions: Tensor) -> Tensor:
            return _hidden(backbone, layers, ids, cache=cache, positions=positions, visible=visible)

        self.graphed = replays(model, settings)
        self.layers = layers = joined_layers(model) if self.graphed else []
        self._whole: Callable[..., Tensor] = partial(run, ())
        self._window: Callable[..., Tensor] = self._whole
        self.head: Callable[[Tensor], Tensor] = model.lm_head
        if has_own_forward(model):
            self._whole, self.head = lambda ids, _: model(ids), nn.Identity()
        # A block model has two graphs: for one block, and for its widest window.
        self._by_width: dict[int, Pass] = {}
        self._most_repeated: list[Pass] = []  # with the prefix cache no shape lasts for more than a block
        if self.graphed:
            variant = (visible is None, cached)
            self._whole = whole = Pass(model, layers, run, (*variant, "whole"))
            self._window = window = Pass(model, layers, run, (*variant, "window"))
            for each in (whole, window):  # only the most repeated ones may later be compiled
                each.use_compiled(False)
            if not cached:
                self._most_repeated = [whole]
            elif size:
                widths = (size, (settings.open_blocks + 1) * size)
                self._by_width = {width: Pass(model, layers, run, (*variant, "window")) for width in widths}
                self._most_repeated = [*self._by_width.values()]
            elif settings.cache == "dual":
                self._most_repeated = [window]
        self._everywhere = self.positions = torch.arange(self._width, device=self._device)[None]
        self._windows: tuple[Any, ...] = ()

    def use_compiled(self, decision: bool | None) -> None:
        for each in self._most_repeated:
            each.use_compiled(decision)

    def canvas(self, rows: Canvas) -> Tensor:
        """Return the rows' ids on the device, padded on the right: [rows, width]."""
        if isinstance(rows, Tensor):
            return rows
        return torch.tensor([row + [0] * (self._width - len(row)) for row in rows], device=self._device)

    def whole(self, rows: Canvas) -> Tensor:
        """Compute every position, and fill the cache."""
        return self._whole(self.canvas(rows), self._everywhere)

    def window(self, rows: Canvas, windows: Sequence[Sequence[int]], width: int) -> Tensor:
        """Recompute each row at the positions of its window, which `positions` then holds as [rows, width].

        A short window repeats its last position, to no effect. A block model's windows must be complete
        blocks, and may be padded like this to the shape of a graph.
        """
        width = next((wider for wider in self._by_width if wider >= width), width)
        # A copy to the GPU waits for it, so copy only when the window moves.
        if self._windows != (width, *windows):
            padded = [[*window, *[window[-1]] * (width - len(window))] for window in windows]
            self._windows, self.positions = (width, *windows), torch.tensor(padded, device=self._device)
        ids = self.canvas(rows).gather(1, self.positions)
        if width in self._by_width or not self._block_size:
            return self._by_width.get(width, self._window)(ids, self.positions)
        assert self.cache
        cache = _first_slots(self.cache, 1 + max(window[-1] for window in windows))
        piece = max(PREFILL_PIECE // self._block_size, 1) * self._block_size
        pieces = zip(ids.split(piece, dim=1), self.positions.split(piece, dim=1), strict=True)
        return torch.cat(
            [self._backbone(part, cache=cache, positions=places) for part, places in pieces], dim=1
        )


class Steps:
    """An autoregressive model's forward passes over `rows` texts of at most `capacity` tokens.

    Each row's keys start at the beginning of its cache, and a mask hides those past the row's own position.
    If the steps are `graphed`, they all have the same shapes, and the positions stay on the device.
    """

    def __init__(self, model: Transformer, capacity: int, *, graphed: bool, rows: int = 1) -> None:
        self._backbone, self._head = backbone, head = model.model, model.lm_head
        self.layers = joined_layers(model) if graphed else []
        self.cache = cache = KVCache(model, rows, capacity)

        def run(layers: Layers, ids: Tensor, positions: Tensor) -> Tensor:
            return head(_hidden(backbone, layers, ids, cache=cache, positions=positions)[:, -1])

        self.graphed, self.device = graphed, cache.keys.device
        self._pass = Pass(model, self.layers, run, "step") if graphed else None
        self._positions = torch.zeros((rows, 1), dtype=torch.int64, device=self.device)

    def use_compiled(self, decision: bool | None) -> None:
        if self._pass:
            self._pass.use_compiled(decision)

    def begin(
        self, prompts: Sequence[list[int]], known: int = 0, stored: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Prefill the cache with the prompts, and return the next logits, [rows, vocabulary].

        `stored` is a result of `copy_cache` that covers the first `known` tokens, which are then not computed.
        """
        cache, lengths = self.cache, [len(prompt) for prompt in prompts]
        if cache.length:  # a mask would not hide a NaN that the last text left
            cache.keys.zero_()
            cache.values.zero_()
        if stored:
            restore_cache(cache, stored, known)
        cache.length, cache.in_place = known, False
        # Padding on the right needs no mask: no token sees a later one, and the steps overwrite its keys.
        padded = [prompt[known:] + prompt[-1:] * (max(lengths) - len(prompt)) for prompt in prompts]
        self._positions.copy_(torch.tensor(lengths)[:, None] - 1)
        hidden = _hidden(self._backbone, self.layers, torch.tensor(padded, device=self.device), cache=cache)
        cache.in_place = self.graphed or min(lengths) < max(lengths)
        return self._head(hidden.take_along_dim(self._positions[:, :, None] - known, dim=1)[:, 0])

    def step(self, ids: Tensor) -> Tensor:
        """Map each row's newest token, [rows, 1], to logits, [rows, vocabulary]."""
        cache, positions = self.cache, self._positions.add_(1)
        if self._pass:
            return self._pass(ids, positions)
        if cache.in_place:  # without a graph the shapes may change, so attend only as far as the longest row
            cache.length += 1
            cache = _first_slots(cache, cache.length)
        return self._head(self._backbone(ids, cache=cache, positions=positions)[:, -1])

    def step_back(self) -> None:
        """Forget the last `step`, so that the next one takes its position."""
        self._positions.sub_(1)
        self.cache.length -= not self.graphed


P = TypeVar("P", Passes, Steps)


@contextmanager
def kept_passes(model: Transformer, purpose: Hashable, tokens: int, build: Callable[[], P]) -> Iterator[P]:
    """Yield the graphed passes of the model's last call if they still apply, or else `build()`. See `reused`."""
    layers = joined_layers(model)  # first, since joining may move the weights that a kept graph reads
    with reused(model, purpose, tokens, build) as passes:
        passes.layers[:] = layers
        yield passes
        passes.layers.clear()  # they would keep the weights on the GPU after `model.cpu()`


def obeys_mask(model: Transformer) -> bool:
    """Return whether attention ignores the cache's unused slots, as batches and graphs need. Custom code may not."""
    ids, found = torch.arange(2, device=model.lm_head.weight.device)[None], []
    for unused in (0, 1):
        cache = KVCache(model, 1, 16)
        cache.values.fill_(unused)
        model.model(ids[:, :1], cache=cache)
        cache.in_place = True
        found.append(model.model(ids[:, 1:], cache=cache, positions=ids[:, 1:]).float())
    return not (found[0] - found[1]).norm() > 1e-3 * found[0].norm()


def copy_cache(cache: KVCache, length: int) -> list[Tensor]:
    """Return copies of the keys and the values of the first `length` positions."""
    return [x[:, :, :, :length].clone() for x in (cache.keys, cache.values)]


def restore_cache(cache: KVCache, stored: Sequence[Tensor], length: int) -> None:
    """Write the first `length` positions of a `copy_cache` result into `cache`."""
    for target, source in zip((cache.keys, cache.values), stored, strict=True):
        target[:, :, :, :length] = source[:, :, :, :length]


def _first_slots(cache: KVCache, count: int) -> KVCache:
    """Return a view of the cache's first `count` positions."""
    view = copy.copy(cache)
    view.keys, view.values = cache.keys[:, :, :, :count], cache.values[:, :, :, :count]
    return view


def _hidden(backbone: nn.Module, layers: Layers, ids: Tensor, **options: Any) -> Tensor:
    return backbone(ids, layers=layers, **options) if layers else backbone(ids, **options)
