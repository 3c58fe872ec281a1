"""Time several implementations (variants) of the same work in turn, after checking that their results agree."""

import gc
import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.results import Timing
from forge_lab.decoding.graphs import capture
from forge_lab.errors import first_line
from forge_lab.training.memory import is_out_of_memory, release_memory

SAMPLE_S = 0.2  # quicker work is repeated within a sample, so that waiting for the device does not count
LONG_S = 3  # work that takes longer gets three rounds
PAST_THE_CACHE = 2**30  # bytes: four times the last cache of an MI300X
MOST_COPIES = 128
NOISY = 5
OUT_OF_MEMORY = "out of memory"


class Noisy(NamedTuple):
    """A result that is sensitive to rounding, such as a gradient. It gets `NOISY` times the tolerance."""

    value: Tensor


Found = Sequence[Tensor | float | Noisy]


@dataclass
class Variant:
    """One implementation, ready to time. Its first `run`'s result is compared, or that of `check` if it has one."""

    run: Callable[[], Any]
    check: Callable[[], Found] | None = None
    holds: Callable[[], Iterable[Tensor]] | None = None  # weights and state; None skips measuring memory
    floor_seconds: float | None = None
    units: int = 1  # of work in one run, such as tokens; seconds are for one unit
    warm_runs: int = 2
    peak_bytes: int | None = None  # if it is known already
    tolerance: float | None = None  # if more than rounding separates it from the first variant
    own_seconds: Callable[[], float] | None = None  # of the last run, if only a part of it counts


def compare(bench: Bench, builders: Mapping[str, Callable[[], Variant]]) -> list[Timing]:
    """Build, check, warm up and time each variant. One that fails, or differs from the first, gets no time.

    Args:
        bench: The device, the tolerance and the number of rounds.
        builders: For each variant's name, a function that builds it.
    """
    timings = [Timing(name) for name in builders]
    ready: list[tuple[Timing, Variant, int]] = []
    expected = None
    longest = 0.0
    for timing in timings:
        with noting_failure(timing):
            variant = builders[timing.name]()
            found = variant.run()
            found = variant.check() if variant.check else found
            if expected is None:
                expected = found
            else:
                timing.difference = agree(found, expected, variant.tolerance or bench.tolerance)
            timing.peak_bytes = variant.peak_bytes
            if variant.holds:
                timing.peak_bytes = _working_bytes(bench, variant.run) + held_bytes(variant.holds())
            for _ in range(variant.warm_runs - 1 - bool(variant.holds)):
                variant.run()
            seconds = variant.own_seconds() if variant.own_seconds else seconds_of(bench, variant.run)
            longest = max(longest, seconds)
            ready.append((timing, variant, 1 if bench.smoke else math.ceil(SAMPLE_S / seconds)))
        variant = found = None  # type: ignore[assignment]
        if timing.reason:
            release_memory()

    gc.collect()
    for turn in range(2 if bench.quick else 3 if longest > LONG_S or bench.smoke else 7):
        for timing, variant, runs in ready[:: -1 if turn % 2 else 1]:  # so that a drift favours none
            if not timing.reason:
                with noting_failure(timing):
                    seconds = seconds_of(bench, variant.run, runs)
                    timing.samples.append(
                        (variant.own_seconds() if variant.own_seconds else seconds) / variant.units
                    )
    for timing, variant, _ in ready:
        if not timing.reason:
            timing.seconds, timing.floor_seconds = statistics.median(timing.samples), variant.floor_seconds
    return timings


def agree(found: Found, expected: Found, tolerance: float) -> float:
    """Return the largest relative difference between paired results. Raises if it is over the tolerance."""
    worst = 0.0
    for pair in zip(found, expected, strict=True):
        limit = NOISY * tolerance if isinstance(pair[1], Noisy) else tolerance
        value, wanted = (
            torch.as_tensor(x.value if isinstance(x, Noisy) else x).detach().float() for x in pair
        )
        error = float((value - wanted).norm() / wanted.norm().clamp(min=1e-30))
        if value.shape != wanted.shape or not error <= limit:
            raise ValueError(f"its results differ from the first variant's by {error:.2g}, over {limit:g}")
        worst = max(worst, error)
    return worst


def drop_out_of_memory(peers: list[Timing]) -> list[Timing]:
    """Drop the peers that ran out of memory, unless all did. The target is judged without them."""
    return [peer for peer in peers if peer.reason != OUT_OF_MEMORY] or peers


def seconds_of(bench: Bench, work: Callable[[], object], runs: int = 1) -> float:
    """Return the mean seconds of `runs` calls of `work`, waiting for the GPU before and after."""
    bench.wait()
    began = time.perf_counter()
    for _ in range(runs):
        work()
    bench.wait()
    return (time.perf_counter() - began) / runs


def small_work(bench: Bench, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any]) -> Variant:
    """Return a `Variant` for a function that takes microseconds, called on enough input copies to defeat the cache.

    On a GPU the calls are replayed as one graph, since launching them would take longer than running them.
    """
    size = held_bytes(x for x in inputs if isinstance(x, Tensor))
    room = PAST_THE_CACHE if bench.on_gpu else PAST_THE_CACHE // 8
    count = 2 if bench.smoke else min(math.ceil(room / size), MOST_COPIES)
    copies = [inputs, *([_copy(x) for x in inputs] for _ in range(count - 1))]

    def run_all(*_: Tensor) -> Tensor:
        for copy in copies:
            result = function(*copy)[0]
        while result.ndim > 1:
            result = result[0]
        return result.detach().to(torch.float32, copy=True)  # one row, by which a replay is checked

    function(*inputs)  # compiles and checks a kernel, which a capture cannot
    peak = _working_bytes(bench, lambda: function(*inputs)) + size
    token = torch.zeros(1, device=bench.device)
    run = capture(run_all, (token,)) if bench.on_gpu else run_all
    # A graph knows its tensors only by address, so the check is what keeps the copies alive.
    return Variant(lambda: run(token), check=lambda: function(*copies[-1]), units=count, peak_bytes=peak)


@contextmanager
def noting_failure(timing: Timing) -> Iterator[None]:
    """Record an exception in `timing` instead of raising it."""
    try:
        yield
    except Exception as error:
        timing.reason, timing.failed = explain(error)


def explain(error: Exception) -> tuple[str, bool]:
    """Return why an error prevented a measurement, and whether it counts as a failure."""
    if isinstance(error, NotMeasuredError):
        return str(error), False
    if isinstance(error, ModuleNotFoundError):
        return f"{str(error.name).partition('.')[0]} is not installed", False
    if is_out_of_memory(error):
        return OUT_OF_MEMORY, False
    traceback.print_exception(error)
    return f"{type(error).__name__}: {first_line(error)}", True


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """Sum the tensors' memory, counting shared storage once."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def _working_bytes(bench: Bench, work: Callable[[], object]) -> int:
    """Return the peak memory that one call adds to what was already allocated."""
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats(bench.device)
        before = torch.cuda.memory_allocated(bench.device)
        work()
        return torch.cuda.max_memory_allocated(bench.device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
