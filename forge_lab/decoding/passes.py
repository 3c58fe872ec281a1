"""Our transformer's cached passes, eager or replayed: `Steps` for next tokens, and `Passes` for diffusion."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from forge_lab.decoding import graphs
from forge_lab.decoding.prefixes import PASS_TOKENS, Tree
from forge_lab.kernels import cpu
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.models import KVCache, ModelConfig, Transformer
from forge_lab.models.logits import states_and_head
from forge_lab.settings import GenerateSettings

CACHE_UNIT = 256  # a graph's cache is a multiple of this, so that texts of similar lengths share the graph
PREFILL_PIECE = 1024  # a block model's prompt runs this many tokens at a time, which bounds its mask's memory
TAPED_TOKENS = 64  # in a pass that a CPU replays. A tape holds all of its activations
TAPES = 3  # that are kept at once


class _Forward:
    """Calls of a model's `forward` that share a KV cache for `rows` texts of `length` tokens.

    With `reuse`, it takes over the cache and the graphs that the model's last call kept, if they fit.
    """

    def __init__(
        self,
        model: Transformer,
        rows: int,
        length: int,
        *,
        cached: bool,
        graphed: bool,
        taped: bool,
        reuse: bool,
    ) -> None:
        self.model, self.graphed, self._shape = model, graphed, (rows, length, cached)
        self._reuses, self.taped = graphed and reuse, taped
        self._tapes: dict[tuple[Any, ...], Callable[..., Tensor] | None] = {}
        # Joining comes first, since it may move the weights that a kept graph reads.
        self._layers = graphs.joined_layers(model) if graphed else []
        kept = graphs.take_kept(model, self._shape) if self._reuses else None
        self.cache: Any
        self.head: nn.Module  # maps the states that a pass returns to logits
        self._graphs: dict[str, graphs.Replayed]
        self.cache, self.head, self._graphs = kept or (
            KVCache(model, rows, length) if cached else None,
            nn.Identity(),
            {},
        )

    def keep(self) -> None:
        """Keep the cache and the graphs for the model's next call, if `reuse` was given."""
        if self._reuses:
            graphs.keep(self.model, self._shape, (self.cache, self.head, self._graphs))

    def copy_cache(self, length: int) -> list[Tensor]:
        """Return copies of the keys and the values of the first `length` positions."""
        return [x[:, :, :, :length].clone() for x in (self.cache.keys, self.cache.values)]

    def restore_cache(self, stored: Sequence[Tensor], length: int) -> None:
        """Write the first `length` positions of a `copy_cache` result into the cache."""
        for target, source in zip((self.cache.keys, self.cache.values), stored, strict=True):
            target[:, :, :, :length] = source[:, :, :, :length]

    def _states(
        self,
        layers: graphs.Layers,
        ids: Tensor,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        *,
        slots: int | None = None,
    ) -> Tensor:
        """Run one pass, and return states [rows, tokens, width]. It attends to the first `slots` of the cache."""
        cache = self.cache
        if slots is not None:
            cache = copy.copy(cache)
            cache.keys, cache.values = cache.keys[:, :, :, :slots], cache.values[:, :, :, :slots]
        options = {"cache": cache, "positions": positions, "visible": visible, "layers": layers or None}
        given = {name: value for name, value in options.items() if value is not None}
        with cpu.fusing(self.taped):
            states, self.head = states_and_head(self.model, ids, **given)
        return states

    def _replay(self, name: str, compile: bool | None, function: Any, *inputs: Tensor) -> Tensor:
        """Return `function(layers, *inputs)`. If `graphed`, the passes of each `name` have a graph."""
        if self._fits_tape(inputs[0]):
            return self._play(name, partial(function, ()), inputs)
        if not self.graphed:
            with fast_cpu_matmul() if inputs[0].numel() > TAPED_TOKENS else nullcontext():
                return function((), *inputs)
        if name not in self._graphs:
            self._graphs[name] = graphs.Replayed(graphs.kind_of(self.model, name, self.cache is None))
        replayed = self._graphs[name]
        layers = replayed.choose_layers(self._layers, compile, function, inputs)
        return replayed(partial(function, layers), *inputs)

    def _fits_tape(self, ids: Tensor) -> bool:
        return self.taped and ids.numel() <= TAPED_TOKENS

    def _play(self, name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """Replay a pass on the CPU, or record it. No tape outlasts the call, so none misses a change to the model."""
        key = (name, *(x.shape for x in inputs))
        if key in self._tapes:
            return (self._tapes[key] or function)(*inputs)
        if len(self._tapes) == TAPES:
            del self._tapes[next(iter(self._tapes))]
        output, self._tapes[key] = cpu.record(function, inputs)
        return output


class Steps(_Forward):
    """An autoregressive model's forward passes over `rows` texts of at most `length` tokens.

    Each row's keys start at the beginning of its cache, and a mask hides those past the row's own position.
    Steps that are replayed attend to the whole cache, so that their shapes stay. The positions stay on the device.

    Attributes:
        lengths: The tokens that each row has been given.
    """

    def __init__(
        self, model: Transformer, rows: int, length: int, settings: GenerateSettings, *, reuse: bool = False
    ) -> None:
        graphed, taped = graphs.replays(model, settings), graphs.tapes(model, settings)
        length += -length % CACHE_UNIT if graphed else 0
        super().__init__(model, rows, length, cached=True, graphed=graphed, taped=taped, reuse=reuse)
        self._compile, self._size = settings.compile, length
        self.lengths = [0] * rows
        self._next = torch.zeros((rows, 1), dtype=torch.int64, device=model.device)  # the same, on the device

    def begin(
        self, prompts: Sequence[list[int]], known: int = 0, stored: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Prefill the cache with the prompts, and return the next logits, [rows, 1, vocabulary].

        `stored` is a result of `copy_cache` that covers the first `known` tokens, which are then not computed.
        """
        cache, lengths = self.cache, [len(prompt) for prompt in prompts]
        if cache.length:  # a mask would not hide a NaN that the last text left
            cache.keys.zero_()
            cache.values.zero_()
        if stored:
            self.restore_cache(stored, known)
        cache.length, cache.in_place, self.lengths = known, False, lengths
        self._next.copy_(torch.tensor(lengths)[:, None])
        if len(prompts) > 1 and not graphs.own_code(self.model):
            tree = Tree([np.array(prompt) for prompt in prompts], [np.array([n - 1]) for n in lengths])
            if tree.suits(self.model, padded=self.taped):  # on a CPU, padding costs as much as text
                with cpu.fusing(self.taped):
                    return self._begin_shared(tree)
        # Padding on the right needs no mask: no token sees a later one, and the steps overwrite its keys.
        padded = [prompt[known:] + prompt[-1:] * (max(lengths) - len(prompt)) for prompt in prompts]
        ids = torch.tensor(padded, device=self._next.device)
        states = self._in_pieces(ids, known) if self.taped else self._states(self._layers, ids)
        return self.head(states.take_along_dim(self._next[:, :, None] - 1 - known, dim=1)[:, 0])[:, None]

    def _in_pieces(self, ids: Tensor, start: int) -> Tensor:
        """Return the states of the prompts' tokens from `start` on. A piece's activations fit in a CPU's cache."""
        self.cache.in_place, states = True, []  # with a mask, attention goes to the CPU's kernel
        for piece in ids.split(max(PASS_TOKENS["cpu"] // len(ids), 16), dim=1):
            positions = torch.arange(start, start := start + piece.shape[1], device=ids.device)[None]
            states.append(self._states((), piece, positions, slots=start))
        return torch.cat(states, dim=1)

    def _begin_shared(self, tree: Tree) -> Tensor:
        """Compute what the prompts share once, and copy its keys and values to each row."""
        last = {}
        for branches, states, self.head, shared in tree.passes(self.model):  # noqa: B020
            for row, slots, places in branches:
                index = torch.from_numpy(slots).to(states.device)
                self.cache.keys[:, row, :, : len(slots)] = shared.keys[:, 0, :, index]
                self.cache.values[:, row, :, : len(slots)] = shared.values[:, 0, :, index]
                last[row] = states[int(places[0])].clone()
        self.cache.length = max(self.lengths)
        return self.head(torch.stack([last[row] for row in sorted(last)]))[:, None]

    def step(self, ids: Tensor, rejected: Sequence[int] = (), kept: Sequence[int] = ()) -> Tensor:
        """Map each row's newest tokens, [rows, tokens], to logits, [rows, tokens, vocabulary].

        First each row forgets its last `rejected` tokens, and if there are `kept` rows, the others are dropped.
        """
        cache, width = self.cache, ids.shape[1]
        if any(rejected) or kept:
            lengths = [length - wrong for length, wrong in zip_longest(self.lengths, rejected, fillvalue=0)]
            self.lengths = [lengths[row] for row in kept] or lengths
            self._next = self._next.new_tensor(self.lengths)[:, None]
        if kept:
            self._tapes.clear()
            cache.keep_rows(kept)
        replayed, longest = self.graphed or self._fits_tape(ids), max(self.lengths)
        cache.length, cache.in_place = longest, replayed or min(self.lengths) < longest
        slots = longest + width if cache.in_place and not replayed else None
        positions = self._next if width == 1 else self._next + torch.arange(width, device=ids.device)
        if longest + width > self._size:  # a row that has ended stays in the batch
            positions = positions.clamp(max=self._size - 1)
        self._next, self.lengths = self._next + width, [length + width for length in self.lengths]

        def logits(layers: graphs.Layers, ids: Tensor, positions: Tensor) -> Tensor:
            states = self._states(layers, ids, positions, slots=slots)
            return self.head(states.flatten(0, 1)).unflatten(0, ids.shape)

        return self._replay("step" if width == 1 else "guess", self._compile, logits, ids, positions)


class Passes(_Forward):
    """A diffusion model's forward passes over rows of these `lengths`: over all positions, or over a window.

    Both return states, [rows, tokens, width], which `head` then turns into logits. If `plain`, there are only
    whole passes, in which the model is given each row alone and nothing else.
    """

    def __init__(
        self,
        model: Transformer,
        lengths: Sequence[int],
        settings: GenerateSettings,
        *,
        plain: bool = False,
        reuse: bool = False,
    ) -> None:
        size, width, device = model.config.block_size, max(lengths), model.device
        graphed = not plain and graphs.replays(model, settings)
        if size and graphed:  # extra length changes none of a block model's tokens
            width = min(width + -width % CACHE_UNIT, model.context)
        cached = settings.cache != "none" if size else approximates(model.config, settings)
        cached, taped = cached and not plain, not plain and graphs.tapes(model, settings)
        super().__init__(model, len(lengths), width, cached=cached, graphed=graphed, taped=taped, reuse=reuse)
        self._width, self._settings, self._plain = width, settings, plain
        # Without a mask, SDPA can use flash attention. A block model's padding lies in later blocks, unseen.
        padded = min(lengths) < width and not size
        self._visible = [(torch.arange(width) < torch.tensor(lengths)[:, None]).to(device)] if padded else []
        self._everywhere = self.positions = torch.arange(width, device=device)[None]
        self._windows: tuple[Any, ...] = ()
        # A block model has two graphs: for one block, and for its widest window.
        widths = {size: "block", (settings.open_blocks + 1) * size: "blocks"} if size else {}
        self._graph_of_width = widths if graphed else {}

    def canvas(self, rows: Sequence[list[int]]) -> Tensor:
        """Return the rows' ids on the device, padded on the right: [rows, width]."""
        padded = [row + [0] * (self._width - len(row)) for row in rows]
        return torch.tensor(padded, device=self.positions.device)

    def whole(self, canvas: Tensor) -> Tensor:
        """Compute every position, and fill the cache."""
        if self._plain:
            return torch.cat([self._states((), row) for row in canvas.split(1)])
        compile = False if self.cache else self._settings.compile  # with a cache, few passes are whole
        return self._replay("whole", compile, self._states, canvas, self._everywhere, *self._visible)

    def window(self, canvas: Tensor, windows: Sequence[Sequence[int]], width: int) -> Tensor:
        """Recompute each row at the positions of its window, which `positions` then holds as [rows, width].

        A short window repeats its last position, to no effect. A block model's windows must be complete
        blocks, and may be padded like this to the shape of a graph.
        """
        width = next((wider for wider in self._graph_of_width if wider >= width), width)
        # A copy to the GPU waits for it, so copy only when the window moves.
        if self._windows != (width, *windows):
            padded = [[*window, *[window[-1]] * (width - len(window))] for window in windows]
            self._windows, self.positions = (width, *windows), torch.tensor(padded, device=canvas.device)
        ids, size = canvas.gather(1, self.positions), self.model.config.block_size
        if not size or width in self._graph_of_width or self._fits_tape(ids):
            # With the prefix cache, no shape lasts for more than a block.
            compile = self._settings.compile if size or self._settings.cache == "dual" else False
            name = self._graph_of_width.get(width, "window")
            return self._replay(name, compile, self._states, ids, self.positions, *self._visible)
        slots, piece = 1 + max(window[-1] for window in windows), max(PREFILL_PIECE // size, 1) * size
        pieces = zip(ids.split(piece, dim=1), self.positions.split(piece, dim=1), strict=True)
        with fast_cpu_matmul():
            return torch.cat([self._states((), part, places, slots=slots) for part, places in pieces], dim=1)

    def logits(self, states: Tensor) -> Tensor:
        """Apply the head to some of a pass's states. Their number keeps changing, so this is not replayed."""
        if self.taped and type(self.head) is nn.Linear and self.head.bias is None:
            found = cpu.stored_linear(states, self.head.weight)
            if found is not None:
                return found
        return self.head(states)


def approximates(config: ModelConfig, settings: GenerateSettings) -> bool:
    """Return whether the chosen cache is approximate, as any cache is when every token attends to every other."""
    return not config.block_size and settings.cache in ("prefix", "dual")
