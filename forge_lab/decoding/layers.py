"""Faster layers for a replayed pass: projections are joined, and code is compiled if that saves time overall."""

import copy
import functools
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from forge_lab.decoding.graphs import Replayed
from forge_lab.decoding.reuse import foreign_modules, is_ours
from forge_lab.errors import first_line
from forge_lab.hardware.compiler import keep_compiler_cache
from forge_lab.kernels import switch
from forge_lab.kernels.switch import autocast_type
from forge_lab.models import Transformer
from forge_lab.models.cache import LayerCache
from forge_lab.models.projections import join
from forge_lab.models.transformer import Backbone, Layout
from forge_lab.settings.generate import DrawSettings

logger = logging.getLogger(__name__)
Layers = Sequence[Callable[..., Tensor]]
JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# Estimates. On an H200 a training layer compiled in 22 to 35 s, and joining and compiling
# together took 18% off a dense 7B model's step and 36% off a ternary one's.
COMPILE_SECONDS = 20.0
COMPILED_SAVING = 0.25
LONGEST_PASS = 1.0  # seconds. A longer gap between two passes is idle time
TOLERANCE = 0.05  # of a layer's output. Compiled code rounds less often, which moves some int8 levels
_ANY_KIND = "any"
_compiles: dict[Hashable, bool] = {}  # whether compiling worked, for each kind of pass that was tried
_seconds_spent: defaultdict[Hashable, float] = defaultdict(float)  # on each kind of pass, over all calls


def distrust_compiled_layers() -> None:
    """Use no compiled layers in this process from now on."""
    _compiles[_ANY_KIND] = False


class CompileTimer:
    """A timer that decides whether the rest of a call is long enough to repay compiling.

    Args:
        settings: If `compile` is true or false, it overrides the timer.
        passes: The most passes that the call can make.
        may_end_early: Whether it can make fewer. If so, at most as many remain as have been made.
    """

    def __init__(self, settings: DrawSettings, passes: int, *, may_end_early: bool) -> None:
        self.decision: bool | None = getattr(settings, "compile", None)  # None: do not start compiling
        self.passes_left, self._passes_done, self._may_end_early = passes, 0, may_end_early
        self._last_read, self._reads = 0.0, 0
        self._seconds = math.inf  # of the fastest pass so far

    def record(self, passes: int) -> None:
        """Record that `passes` passes have run since the last read from the device, and update `decision`."""
        now = time.monotonic()
        self.passes_left, self._passes_done = self.passes_left - passes, self._passes_done + passes
        if self._reads:
            self._seconds = min(self._seconds, (now - self._last_read) / passes)
        self._last_read, self._reads = now, self._reads + 1
        expected = min(self.passes_left, self._passes_done) if self._may_end_early else self.passes_left
        # One interval alone may be slow for other reasons: kernels being timed, or a graph being captured.
        repays = self._reads > 2 and expected * self._seconds * COMPILED_SAVING >= COMPILE_SECONDS
        if repays and self.decision is None:
            self.decision = True


class Pass:
    """A graph-replayed `function(layers, ids, positions)`, run with the given layers or with compiled ones.

    `variant` is whatever the compiled code depends on besides the model and the shape of the ids.
    """

    def __init__(
        self, model: Transformer, layers: Layers, function: Callable[..., Tensor], variant: Hashable
    ) -> None:
        weight = model.model.norm.weight
        classes = frozenset(map(type, model.modules()))
        self._facts = (repr(model.config), classes, weight.dtype, weight.device, switch.chosen, variant)
        self._function, self._layers = function, layers
        self._replayed = Replayed(functools.partial(function, layers), foreign_modules(model))
        self._compiled: Hashable = None  # the kind of pass that `_replayed` has compiled layers for
        self._decision: bool | None = None
        self._last_call = -math.inf

    def use_compiled(self, decision: bool | None) -> None:
        """Choose compiled layers (True) or eager ones (False).

        With None, they are used once this process has compiled them, or has lost as much time as compiling takes.
        """
        self._decision = decision

    def __call__(self, ids: Tensor, positions: Tensor) -> Tensor:
        kind = (self._facts, ids.shape)
        now = time.monotonic()
        if now - self._last_call < LONGEST_PASS:
            _seconds_spent[kind] += now - self._last_call
        self._last_call = now
        due = self._decision or _seconds_spent[kind] * COMPILED_SAVING >= COMPILE_SECONDS
        allowed = self._layers and self._decision is not False and _compiles.get(_ANY_KIND, True)
        wanted = allowed and _compiles.get(kind, due)
        if (kind if wanted else None) != self._compiled and self._replayed.trusted:
            self._compiled = kind if wanted and self._compile(kind, ids, positions) else None
            call = _call_compiled if self._compiled else None
            self._replayed.restart(functools.partial(_run, self._function, self._layers, call))
        return self._replayed(ids, positions)

    def _compile(self, kind: Hashable, *inputs: Tensor) -> bool:
        """Run one pass that compares each compiled layer with the eager one. Return whether they all agree."""
        if kind not in _compiles:
            logger.info("Compiling a layer for decoding. Set compile to false to skip this.")
        try:
            _run(self._function, self._layers, _call_and_compare, *inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler raises many kinds
            logger.warning("Decoding goes on without compiled layers (%s).", first_line(error))
            _compiles[kind] = False
        else:
            _compiles[kind] = True
        return _compiles[kind]


def joined_layers(model: Transformer) -> list[nn.Module]:
    """Return shallow copies of the layers that compute q, k and v in one matmul, and gate and up in another.

    The list is empty for a custom backbone, which may not accept other layers.
    """
    if type(model.model) is not Backbone:
        return []
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    # Joining moves weights. A training step that is replayed as a graph would go on using their old addresses.
    training = any(weight.grad is not None for weight in model.parameters())
    movable = not (training or autocast_type(model.model.norm.weight))

    def joined(module: Any) -> Any:
        if module is None or not is_ours(module):
            return module
        twin = copy.copy(module)  # also drops the training code that `Module.compile` left on it
        twin._modules = {name: joined(child) for name, child in module._modules.items()}
        for names in JOINED:
            parts = [twin._modules.get(name) for name in names]
            if movable and all(
                part is not None and all(uses[id(w)] == 1 for w in part.parameters()) for part in parts
            ):
                join(parts)
        return twin

    return [joined(layer) for layer in model.model.layers]


def _run(
    function: Callable[..., Tensor], layers: Layers, call: Callable[..., Tensor] | None, *inputs: Tensor
) -> Tensor:
    """Run a pass in which each layer goes through `call`, if there is one."""
    return function([functools.partial(call, layer) for layer in layers] if call else layers, *inputs)


def _call_and_compare(layer: nn.Module, x: Tensor, layout: Layout, cache: LayerCache | None) -> Tensor:
    found = _call_compiled(layer, x, layout, cache)
    expected = layer(x, layout, cache).float()
    if expected.isfinite().all() and not (found - expected).norm() <= TOLERANCE * expected.norm():
        raise RuntimeError("a compiled layer gave other values than the ordinary one")
    return found


def _call_compiled(layer: nn.Module, x: Tensor, layout: Layout, cache: LayerCache | None) -> Tensor:
    compiled = _compiler()
    if cache is not None:  # one compile serves caches of every length
        for tensor in (cache.keys, cache.values):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        for mask in (x for x in tree_leaves(layout) if isinstance(x, Tensor) and x.dtype == torch.bool):
            torch._dynamo.maybe_mark_dynamic(mask, 3)
    with torch._dynamo.config.patch(cache_size_limit=64):  # each model and batch size is one entry
        return compiled(layer, x, layout, cache)


@functools.cache
def _compiler() -> Callable[..., Tensor]:
    """Return the compiled call of a layer. All layers share it, so it compiles once, apart from training's code."""

    def call(layer: nn.Module, x: Tensor, layout: Layout, cache: LayerCache | None) -> Tensor:
        return layer.forward(x, layout, cache)

    keep_compiler_cache()
    return torch.compile(call, dynamic=False, fullgraph=True)
