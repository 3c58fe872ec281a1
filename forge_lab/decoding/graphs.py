"""Fast passes on a GPU. A pass is replayed as a CUDA or HIP graph, which saves launching its kernels one by one.

Inside a graph, projections are joined and the layers may be compiled. Graphs are kept from one call to the next.
"""

import copy
import functools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from forge_lab.errors import first_line, warn_once
from forge_lab.hardware.device import keep_compiler_cache
from forge_lab.kernels import cpu, switch
from forge_lab.kernels.switch import autocast_type
from forge_lab.kernels.timing import new_graph, recording
from forge_lab.models import LanguageModel, Transformer
from forge_lab.models.custom_code import own_changes
from forge_lab.models.projections import is_hooked, is_plain, join
from forge_lab.models.transformer import Attention, Backbone
from forge_lab.selfcheck import shared_stages
from forge_lab.settings import GenerateSettings

logger = logging.getLogger(__name__)
Layers = Sequence[Callable[..., Tensor]]
EAGER_CALLS = 4  # a capture costs several passes, so it waits until a shape has lasted this many calls
COMPILE_AFTER = 10_000  # passes of one kind. Compiling takes about as long as it would have saved on these
TOLERANCE = 0.05  # of a layer's output. Compiled code rounds less often, which moves some int8 levels
KEPT_SHARE = 1 / 32  # of the GPU's memory. A larger cache is freed, for whatever runs next
JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_OUR_CODE = ("forge_lab.models.", "torch.nn.")
_THEIR_CODE = ("transformers", "peft.", "bitsandbytes.", "accelerate.")
_ANY_KIND = "any"
_compiles: dict[Hashable, bool] = {}  # whether compiling worked, for each kind of pass that was tried
_passes: Counter[Hashable] = Counter()  # of each kind, over all calls
_kept: WeakKeyDictionary[nn.Module, tuple[Hashable, Any]] = WeakKeyDictionary()


def own_code(model: LanguageModel) -> list[str]:
    """Name the user's code in a model: modules with a class or a `forward` of theirs, and hooks that return a value.

    Nothing is assumed of that code. It may keep state, wait for the GPU, or mix a batch's rows.
    """
    known = _OUR_CODE if isinstance(model, Transformer) else _OUR_CODE + _THEIR_CODE
    modules = list(model.modules())
    names = {
        type(module).__name__
        for module in modules
        for code in (type(module), module.forward)
        if not str(getattr(code, "__module__", "")).startswith(known)
    }
    attention = [module for module in modules if isinstance(module, Attention)]
    shapes = {(each.kv_heads, each.head_dim, each.bidirectional) for each in attention}
    if len(shapes) > 1:  # a cache has one shape
        names.add("attention layers that differ")
    if not all(map(is_plain, modules)):
        names.update(change for change in own_changes(model) if change.startswith("a hook"))
    return sorted(names)


def is_observed(model: LanguageModel) -> bool:
    """Return whether any of a user's Python runs in a pass: their code, a hook, or a function that a module holds."""
    modules, shared = list(model.modules()), nn.modules.module
    held = (value for module in modules for value in vars(module).values() if callable(value))
    known = ("forge_lab.", "torch", *_THEIR_CODE)
    return bool(
        shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or any(map(is_hooked, modules))
        or any(not str(getattr(value, "__module__", "")).startswith(known) for value in held)
        or own_code(model)
    )


def replays(model: LanguageModel, settings: GenerateSettings) -> bool:
    """Return whether to decode from graphs. A replay runs no Python, so a user's code needs `compile` to ask for it."""
    if (
        not (settings.graph and isinstance(model, Transformer) and _gpu_bytes(model.device))
        or Replayed.failed
    ):
        return False
    if hasattr(
        next(model.parameters()), "full_tensor"
    ):  # under tensor parallelism, ranks wait for each other
        return False
    if hooked := [name or "the model" for name, module in model.named_modules() if not is_plain(module)]:
        warn_once(
            f"Decoding is not replayed as a graph, which would skip the hook or wrapper on {hooked[0]}."
        )
        return False
    if not settings.compile and (own := own_code(model)):
        warn_once(
            f"Decoding is not replayed as a graph, which would skip the Python in {', '.join(own)}. If that code "
            "keeps no state and never reads a tensor's value, set compile to true."
        )
        return False
    return True


def tapes(model: LanguageModel, settings: GenerateSettings) -> bool:
    """Return whether to replay passes on a CPU. Like a graph, a tape would skip a user's Python."""
    if not (settings.graph and isinstance(model, Transformer) and model.device.type == "cpu"):
        return False
    standard = all(map(is_plain, model.modules())) and not is_observed(model)
    weight = model.model.norm.weight
    return standard and weight.dtype == torch.float32 and not autocast_type(weight) and cpu.is_on()


class Replayed:
    """A pass that is replayed as a graph once its input shapes have been the same for a few calls.

    It must not wait for the device, and running it twice must do what running it once does. A result is valid
    until the next call. `kind` is what compiled code depends on, besides the shapes.
    """

    failed: ClassVar[bool] = False  # after one failure, this process captures no more

    def __init__(self, kind: Hashable = None) -> None:
        self._kind, self._compiled = kind, False
        self._shapes: list[torch.Size] = []
        self._calls = 0
        self._replay: Callable[..., Tensor] | None = None

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`. The function is not stored, so a kept graph holds no model."""
        if (shapes := [tensor.shape for tensor in inputs]) != self._shapes:
            self._shapes, self._calls, self._replay = shapes, 0, None
        self._calls += 1
        if self._replay is None and self._calls > EAGER_CALLS and not Replayed.failed:
            try:
                self._replay = capture(function, inputs)
            except FloatingPointError:  # caused by the model's values, so try again later
                self._calls = 0
            except (RuntimeError, AssertionError, ValueError) as error:  # the last two mean no GPU
                Replayed.failed = True
                logger.warning("Graphs do not work here (%s), so decoding does without.", first_line(error))
        return (self._replay or function)(*inputs)

    def choose_layers(
        self, layers: Layers, compile: bool | None, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Layers:
        """Return `layers`, or compiled ones, for the pass `function(layers, *inputs)`. A change drops the graph."""
        kind = (self._kind, inputs[0].shape, len(inputs))
        _passes[kind] += 1
        wanted = kind in _compiles or _passes[kind] > COMPILE_AFTER if compile is None else compile
        wanted = bool(wanted and layers and _compiles.get(_ANY_KIND, True) and _compiles.get(kind, True))
        if wanted and not (self._compiled and kind in _compiles):
            wanted = _compiles[kind] = _compiled_layers_agree(layers, function, inputs, kind not in _compiles)
        if wanted != self._compiled:
            self._compiled, self._shapes = wanted, []
        return [functools.partial(_call_compiled, layer) for layer in layers] if wanted else layers


def capture(function: Callable[..., Tensor], example: tuple[Tensor, ...]) -> Callable[..., Tensor]:
    """Capture the function as a graph, check one replay against an eager call, and return the replaying function."""
    held = [tensor.clone() for tensor in example]
    device = example[0].device
    graph, stream = new_graph(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):  # the outer context restores the stream even if the capture fails
        expected = function(*held).float()  # also lets the libraries set up their memory for this stream
        if not expected.isfinite().all():
            raise FloatingPointError("its results are not finite, so a replay cannot be checked")
        with recording(graph, stream):
            output = function(*held)
    torch.cuda.current_stream(device).wait_stream(stream)

    def replay(*inputs: Tensor) -> Tensor:
        for target, tensor in zip(held, inputs, strict=True):
            target.copy_(tensor)
        graph.replay()
        return output

    output.fill_(torch.nan)  # or an empty graph would pass
    if not (replay(*example).float() - expected).norm() <= 0.02 * expected.norm():
        raise RuntimeError("a replay gave other values than an ordinary pass")
    return replay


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
        if module is None or not type(module).__module__.startswith(_OUR_CODE):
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


def kind_of(model: Transformer, *variant: Hashable) -> Hashable:
    """Return what a pass's compiled code depends on, besides the shapes of its inputs."""
    weight, classes = next(model.parameters()), frozenset(map(type, model.modules()))
    return repr(model.config), classes, weight.dtype, weight.device, switch.chosen, variant


def distrust_compiled_layers() -> None:
    """Use no compiled layers in this process from now on."""
    _compiles[_ANY_KIND] = False


def _compiled_layers_agree(
    layers: Layers, function: Callable[..., Tensor], inputs: Sequence[Tensor], first: bool
) -> bool:
    """Run one pass that compares each compiled layer with the eager one."""

    def call_and_compare(layer: Callable[..., Tensor], *arguments: Any) -> Tensor:
        found, expected = _call_compiled(layer, *arguments), layer(*arguments).float()
        if expected.isfinite().all() and not (found - expected).norm() <= TOLERANCE * expected.norm():
            raise RuntimeError("a compiled layer gave other values than the ordinary one")
        return found

    if first:
        logger.info("Compiling a layer for decoding. Set compile to false to skip this.")
    try:
        function([functools.partial(call_and_compare, layer) for layer in layers], *inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler raises many kinds
        logger.warning("Decoding goes on without compiled layers (%s).", first_line(error))
        return False
    return True


def _call_compiled(layer: Any, x: Tensor, layout: Any, cache: Any) -> Tensor:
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

    def call(layer: nn.Module, x: Tensor, layout: Any, cache: Any) -> Tensor:
        return layer.forward(x, layout, cache)

    keep_compiler_cache()
    return torch.compile(call, dynamic=False, fullgraph=True)


def keep(model: Transformer, shape: tuple[int, int, bool], value: Any) -> None:
    """Keep a call's graphs and its cache, whose `shape` begins with the rows and the length, if they may last.

    `value` may refer to the model's parts but not to `model` itself, or it would never be freed.
    """
    config, size = model.config, next(model.parameters()).element_size()
    stored = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    needed = shape[0] * shape[1] * (stored + 4 * (config.hidden_size + config.intermediate_size)) * size
    # Autocast frees its copies of the weights at its end, and a graph would go on reading them.
    # A user's module may have a switch that the fingerprint does not see.
    lasting = not (torch.is_autocast_enabled(model.device.type) or own_code(model))
    if lasting and needed <= KEPT_SHARE * _gpu_bytes(model.device):
        _kept[model] = (shape, _fingerprint(model)), value


def take_kept(model: Transformer, shape: Hashable) -> Any:
    """Return what `keep` was given, if its graphs are still valid. It is kept no longer, so an error discards it."""
    key, value = _kept.pop(model, (None, None))
    return value if key and key == (shape, _fingerprint(model)) else None


def release_graphs() -> None:
    """Free the graphs and caches that decoding has kept. Deleting a model also frees those kept for it."""
    _kept.clear()


def _fingerprint(model: Transformer) -> Hashable:
    """Return all that a graph depends on. It reads weights by address, so they may change in value but not move."""
    facts: list[Any] = [model.config, switch.chosen, len(switch.failures), *shared_stages()]
    facts.append(torch.is_autocast_enabled(model.device.type))
    for module in model.modules():
        facts += [id(module), type(module).forward]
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
