"""A pretend GPU, on which the tests take every branch that asks for `cuda`. docs/architecture.md has its limits.

`installed` pretends in this process, and `environment` in the processes that a test starts.
"""

import contextvars
import functools
import os
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.overrides import _pop_mode_temporarily
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from forge_lab.kernels import switch, timing
from forge_lab.models.causal import _import_bitsandbytes

from pretend_gpu.tensors import (
    GPU,
    Device,
    GpuGenerator,
    as_they_are,
    names_gpu,
    on_gpu,
    storage_of,
    tag,
    tensors_in,
)


class Card(NamedTuple):
    name: str
    gib: int
    compute_units: int
    capability: tuple[int, int]
    hip: str | None


MI300X = Card("AMD Instinct MI300X VF", 192, 304, (9, 4), "7.0.0")
RTX_4090 = Card("NVIDIA GeForce RTX 4090", 24, 128, (8, 9), None)
_compile = torch.compile


def environment(records):
    """Variables under which Python starts with a pretend MI300X, and leaves its counts in the folder `records`."""
    here = Path(__file__).parent
    return {
        "PYTHONPATH": os.pathsep.join([str(here / "startup"), str(here.parent)]),
        "PRETEND_GPU_RECORDS": str(records),
        "TRITON_INTERPRET": "1",
        "FORGE_LAB_KERNELS": "none",  # interpreted in every step, they would take many minutes
        "XDG_CACHE_HOME": str(records / "cache"),
    }


@contextmanager
def installed(card=MI300X):
    """Pretend to have this card, and yield its `Device`. Triton kernels run only under Triton's interpreter."""
    # These must be imported before they can see a GPU.
    _import_bitsandbytes()
    import peft  # noqa: F401
    import transformers.generation
    import transformers.modeling_utils

    device = Device(card.hip)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*pin_memory")
        _patch_cuda(patch, device, card)
        _patch_torch(patch, device)
        _patch_loading(patch, transformers.modeling_utils.PreTrainedModel)
        patch.setattr(timing, "_graph_on", {})
        if switch.INTERPRETED:
            _patch_triton(patch, device)
        else:
            patch.setattr(switch, "chosen", ())
        try:
            with device:
                yield device
        finally:
            for answer in vars(sys.modules["transformers.utils.import_utils"]).values():
                getattr(answer, "cache_clear", lambda: None)()  # such as whether there is a GPU


def tracing(device, backend):
    """A `torch.compile` that really traces, with this back end. Inside it, tensors are on the CPU."""

    def compile(function, **options):
        compiled = _compile(function, backend=backend, **options)

        def call(*args, **kwargs):
            if device.capturing is not None:  # the tracer does not run under a dispatch mode
                return function(*args, **kwargs)
            with _pop_mode_temporarily():
                return tag(compiled(*args, **kwargs))

        return call

    return compile


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it skips all Python, and reads and writes the memory that it was captured on."""

    def __init__(self, device):
        super().__init__()
        self.device, self.calls = device, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with as_they_are():
            result = operator(*args, **kwargs or {})
            given = {storage_of(tensor)._cdata for tensor in tensors_in((args, kwargs))}
            new = {i: x for i, x in enumerate(tensors_in(result)) if storage_of(x)._cdata not in given}
            if (new and "empty" not in operator.__name__) or operator._schema.is_mutable:
                self.record(operator, args, kwargs or {}, new)
        return result

    def record(self, function, *parts):
        self.calls.append((function, *tree_map_only(torch.Tensor, torch.detach, parts)))

    def replay(self):
        self.device.counts["replays"] += 1
        with as_they_are(), torch.inference_mode(), torch._C._DisableAutocast():
            for function, args, kwargs, outputs in self.calls:
                results = tensors_in(function(*args, **kwargs))
                for index, output in outputs.items():
                    output.copy_(results[index])


def _patch_cuda(patch, pretend, card):
    class Stream:
        device = GPU

        def __init__(self, *_, **__): ...

        def wait_stream(self, other): ...

        def synchronize(self):
            pretend.wait("synchronize")

    class Event(Stream):
        def record(self, *_):
            self.time = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    @contextmanager
    def capture(graph, **_):
        pretend.counts["captures"] += 1
        pretend.capturing = graph
        try:
            with graph:
                yield
        finally:
            pretend.capturing = None

    properties = SimpleNamespace(
        name=card.name,
        total_memory=card.gib * 2**30,
        multi_processor_count=card.compute_units,
        gcnArchName="gfx942:sramecc+:xnack-",
        major=card.capability[0],
        minor=card.capability[1],
    )
    answers = {
        **dict.fromkeys(("init", "set_device", "empty_cache", "reset_peak_memory_stats", "manual_seed_all")),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 1),
        "set_per_process_memory_fraction": None,
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": properties,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "mem_get_info": (2**22, properties.total_memory),  # so little is free that measurements stay small
        "stream": nullcontext(),
        "device": nullcontext(),
    }
    parts = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "synchronize": lambda *_: pretend.wait("synchronize"),
        "is_current_stream_capturing": lambda: pretend.capturing is not None,
        "default_generators": (torch.default_generator,),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "CUDAGraph": lambda: Graph(pretend),
        "graph": capture,
        "Stream": Stream,
        "current_stream": Stream,
        "Event": Event,
    }
    for name, part in parts.items():
        patch.setattr(torch.cuda, name, part)
    # A CUDA build would take its answer from the patches above, and the tracer would then ask the driver.
    patch.setattr(torch.accelerator, "is_available", lambda: False)
    patch.setattr(torch.version, "hip", card.hip)
    patch.setattr(torch.version, "cuda", None if card.hip else "13.0")


def _patch_torch(patch, pretend):
    real_generator, begin_autocast = torch.Generator, torch.autocast.__init__

    class AnyGenerator(type):
        def __instancecheck__(cls, value):
            return isinstance(value, real_generator)

        def __call__(cls, device="cpu"):
            return GpuGenerator() if names_gpu(device) else real_generator(device)

    def on_cpu(device_type):
        return "cpu" if device_type == "cuda" else device_type

    @functools.wraps(begin_autocast)
    def autocast_on_cpu(self, device_type, *args, **kwargs):
        begin_autocast(self, on_cpu(device_type), *args, **kwargs)

    def run_backward(*args, **kwargs):
        """As on a GPU, Python code in the backward pass does not see its caller's context variables."""
        before, pretend.in_backward = pretend.in_backward, True
        try:
            with pretend:
                engine = torch.autograd.Variable._execution_engine
                return contextvars.Context().run(engine.run_backward, *args, **kwargs)
        finally:
            pretend.in_backward = before

    def group_by_device(lists, *args, group=torch._C._group_tensors_by_device_and_dtype):
        place = GPU if any(map(on_gpu, tensors_in(lists))) else None
        return {(place or device, dtype): parts for (device, dtype), parts in group(lists, *args).items()}

    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", group_by_device)
    # Checkpointing notes a saved tensor's device from inside an operator, where the tensor reports the CPU.
    patch.setitem(checkpoint._allowed_determinism_checks_to_fns, "default", lambda x: (x.shape, x.dtype))
    patch.setattr(torch, "Generator", AnyGenerator("Generator", (), {}))
    patch.setattr(torch, "compile", lambda function, **_: function)
    patch.setattr(torch.autograd, "_engine_run_backward", run_backward)
    patch.setattr(torch.autocast, "__init__", autocast_on_cpu)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        patch.setattr(torch, name, lambda kind="cuda", ask=getattr(torch, name): ask(on_cpu(kind)))  # noqa: B008


def _patch_loading(patch, model_class):
    """transformers reads weights in other threads, which the mode does not reach. Move them afterwards."""
    load = model_class.from_pretrained.__func__

    def from_pretrained(cls, *args, device_map=None, **kwargs):
        loaded = load(cls, *args, device_map=device_map and {"": "cpu"}, **kwargs)
        if device_map:
            (loaded[0] if isinstance(loaded, tuple) else loaded).to(device_map[""])
        return loaded

    patch.setattr(model_class, "from_pretrained", classmethod(from_pretrained))


def _in_fp16(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.float16).copy_(tensor)


def _patch_triton(patch, pretend):
    from triton.runtime.interpreter import GridExecutor

    call = GridExecutor.__call__

    def interpret(kernel, *args, **kwargs):
        if kernel.fn.__name__ == "split_kernel":  # the interpreter cannot multiply bf16 matrices
            args = [*(_in_fp16(x) if x.dtype == torch.bfloat16 else x for x in args[:3]), *args[3:]]
        return call(kernel, *args, **kwargs)

    def launch(kernel, *args, **kwargs):
        if not (pretend.in_backward or all(map(on_gpu, tensors_in(args)))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        pretend.counts[kernel.fn.__name__] += 1
        with as_they_are(), _disable_current_modes():
            if pretend.capturing is not None:
                pretend.capturing.record(lambda *a, **k: interpret(kernel, *a, **k), args, kwargs, {})
            return interpret(kernel, *args, **kwargs)

    patch.setattr(GridExecutor, "__call__", launch)
