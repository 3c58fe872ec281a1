"""Timing a kernel's variants on the user's GPU, and keeping the times on disk for later processes."""

import functools
import gc
import hashlib
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forge_lab.errors import ForgeError, first_line
from forge_lab.paths import cache_folder
from forge_lab.storage import read_json, write_json

logger = logging.getLogger(__name__)
ROTATED_BYTES = 2**29  # bytes of inputs that a timing rotates through: twice an MI300X's last-level cache
MAX_COPIES = 128
STREAM_POOL = 32  # PyTorch hands out this many streams in turn

_graph_on: dict[torch.cuda.Stream, weakref.ref[torch.cuda.CUDAGraph]] = {}  # each stream's latest graph


def is_timed(device: torch.device) -> bool:
    return device.type == "cuda"


def stored_times(device: torch.device, kind: str) -> dict[str, float]:
    """Return the microseconds that `measure` found for this kind of call on this card. Empty if there are none."""
    times = _read(device).get(kind)
    valid = isinstance(times, dict) and all(isinstance(time, float) for time in times.values())
    return times if valid else {}  # type: ignore[return-value]


def measure(
    variants: Mapping[str, Callable[..., Any]], inputs: tuple[Any, ...], kind: str
) -> dict[str, float]:
    """Time each variant on these inputs, in microseconds, and store the times. Empty if timing fails."""
    device = inputs[0].device
    try:
        copies = _copies(inputs)
        times = {label: _microseconds(run, copies) for label, run in variants.items()}
    except RuntimeError as error:  # out of memory, or graphs do not work here
        logger.info("The kernel's variants could not be timed (%s), so its first is used.", first_line(error))
        return {}
    try:
        (path := _path(device)).parent.mkdir(parents=True, exist_ok=True)
        write_json(path, _read(device) | {"card": _card(device), kind: times})
    except OSError as error:
        logger.info("The kernel's times could not be stored (%s).", error)
    return times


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


def _copies(inputs: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Copy the inputs until together they overflow the GPU's cache, as the layers of a model do."""
    size, device = sum(x.nbytes for x in inputs if isinstance(x, Tensor)), inputs[0].device
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    count = min(math.ceil(min(ROTATED_BYTES, free // 4) / size), MAX_COPIES)
    return [
        inputs,
        *(tuple(x.clone() if isinstance(x, Tensor) else x for x in inputs) for _ in range(count - 1)),
    ]


def _microseconds(run: Callable[..., Any], copies: list[tuple[Any, ...]]) -> float:
    """Time one call, replayed in a graph as in decoding: launching it from Python would take longer."""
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


@functools.cache
def _card(device: torch.device) -> str:
    """Describe all that the times depend on: the card, the libraries' versions and the kernels' source."""
    import triton

    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*_triton.py")))
    return (
        f"{card.name}, {architecture}, {card.multi_processor_count} compute units, torch {torch.__version__}, "
        f"runtime {torch.version.hip or torch.version.cuda}, Triton {triton.__version__}, kernels {_digest(source)}"
    )


def _path(device: torch.device) -> Path:
    return cache_folder() / "kernel_times" / f"{_digest(_card(device).encode())}.json"


def _read(device: torch.device) -> dict[str, Any]:
    try:
        return read_json(_path(device))
    except (ForgeError, OSError):  # a missing or damaged file is measured again
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
