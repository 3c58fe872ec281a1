"""Capture GPU work as a graph, and time calls that take microseconds by replaying one."""

import gc
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor

ROTATED_BYTES = 2**29  # bytes of inputs that a timing rotates through: twice an MI300X's last-level cache
MAX_COPIES = 128
STREAM_POOL = 32  # PyTorch hands out this many streams in turn

_graph_on: dict[torch.cuda.Stream, weakref.ref[torch.cuda.CUDAGraph]] = {}  # each stream's latest graph


def is_timed(device: torch.device) -> bool:
    return device.type == "cuda"


def new_graph(device: torch.device) -> tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]:
    """Return an empty graph, and a stream to capture it on that no other live graph uses.

    Destroying a graph frees its stream's BLAS workspace, which a second graph would go on using (pytorch issue
    193402). A stream whose graph is gone is preferred, since each new stream costs a workspace.
    """
    graph = torch.cuda.CUDAGraph()
    known = [stream for stream in _graph_on if stream.device == device]
    for stream in chain(known, (torch.cuda.Stream(device) for _ in range(STREAM_POOL))):
        if stream not in _graph_on or _graph_on[stream]() is None:
            _graph_on[stream] = weakref.ref(graph)
            return graph, stream
    raise RuntimeError("every stream already has a graph")


@contextmanager
def recording(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Capture into `graph`, without disturbing other threads or later captures.

    Older torch allocates the random state of all graphs as the first one begins. If that were an inference
    tensor, no capture outside inference mode could begin while ours is kept.
    """
    inferring, differentiating = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    with (
        _without_garbage_collection(),
        torch.inference_mode(False),
        # By default an allocation in another thread, such as a data loader's, would be an error.
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
        torch.inference_mode(inferring),
        torch.set_grad_enabled(differentiating),
    ):
        yield


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. Triton's and Inductor's finalizers unload modules, which HIP forbids during a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def rotation(inputs: tuple[Any, ...], most: int = MAX_COPIES) -> list[tuple[Any, ...]]:
    """Return the inputs and enough copies of them to overflow the cache, as the layers of a model do."""
    size, device = sum(x.nbytes for x in inputs if isinstance(x, Tensor)), inputs[0].device
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else ROTATED_BYTES
    count = min(math.ceil(min(ROTATED_BYTES, free // 4) / size), most)

    def copy(x: Any) -> Any:
        return x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x

    return [inputs, *(tuple(map(copy, inputs)) for _ in range(count - 1))]


def microseconds(run: Callable[..., Any], copies: list[tuple[Any, ...]]) -> float:
    """Time a call on each of a `rotation`'s inputs, replayed as a graph: a launch from Python takes longer."""
    graph, stream = new_graph(copies[0][0].device)
    stream.wait_stream(torch.cuda.current_stream())
    times = []
    with torch.cuda.stream(stream):
        run(*copies[-1])  # lets the libraries set up their memory for this stream
        with recording(graph, stream):
            for inputs in copies:
                run(*inputs)
        for _ in range(4):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return 1000 * min(times) / len(copies)
