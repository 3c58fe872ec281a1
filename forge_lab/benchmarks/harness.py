"""The harness: `compare` checks that several implementations of some work agree, and then times them in turn.

A case is a function from a `Bench` to a `Result`, listed in `suite.CASES`:

    def negation(bench: Bench) -> Result:
        x = torch.randn(2**20, device=bench.device)
        contenders = {"ours": lambda: Contender(lambda: [-x]), "a product": lambda: Contender(lambda: [-1 * x])}
        return compare(bench, "negating a million numbers", contenders)

`torch.utils.benchmark` does not fit: it cannot alternate contenders, and it repeats its warm-up for every sample.
"""

from __future__ import annotations

import functools
import gc
import itertools
import math
import statistics
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import forge_lab as fl
from forge_lab.data.shards import Shards
from forge_lab.errors import first_line
from forge_lab.hardware.device import inference_dtype
from forge_lab.hardware.speed import copy_rates, matmul_rates, seconds_per_call
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.kernels.narrow import stored_values
from forge_lab.models import ModelConfig, named_config
from forge_lab.recipes.preset_data import preset_shards
from forge_lab.recipes.workspace import Workspace
from forge_lab.training.memory import is_out_of_memory, release_memory

OURS = "ours"  # begins the name of each contender that is not a peer
OUT_OF_MEMORY = "out of memory"
SAMPLE_S = 0.2  # quicker work is repeated within a sample, so that waiting for the device does not count
LONG_S = 3  # work that takes longer gets three rounds
NOISY = 5


class NotMeasuredError(Exception):
    """Raised when a case, or one contender in it, cannot be measured on this machine."""


class Size(NamedTuple):
    """The model shapes and the amounts of work of one preset."""

    trained: ModelConfig  # its context is the length of a row
    large: ModelConfig  # is decoded, tuned and scored
    diffusion: ModelConfig
    batch: int = 4
    small_batch: int = 1
    race_steps: int = 100
    trainer_steps: int = 16
    watched_seconds: float = 40
    text_megabytes: float = 50
    products: tuple[tuple[int, int], ...] = ((2752, 1024), (7168, 2048))  # outputs and inputs
    tuned_tokens: tuple[int, int] = (2, 256)  # rows, and their length
    prompt: int = 128  # of the diffusion model
    new_tokens: int = 32
    block: int = 16


def _llama(width: int, mlp: int, layers: int, vocabulary: int, **more: Any) -> ModelConfig:
    heads = max(width // 128, 2)
    config = named_config(
        "100M",
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        vocab_size=vocabulary,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
    )
    return replace(config, **more)


WIDE = _llama(2048, 5632, 12, 32_000, num_key_value_heads=4)
SIZES = {
    "gpu": Size(
        trained=named_config("100M"),
        large=_llama(4096, 11008, 32, 32_000),  # Llama 2 7B
        diffusion=_llama(4096, 12288, 32, 126_464, mask_token_id=126_336),  # LLaDA-8B
        batch=32,
        small_batch=4,
        products=((11008, 4096), (28672, 8192)),
        tuned_tokens=(4, 1024),
        prompt=1024,
        new_tokens=256,
        block=32,
    ),
    "cpu": Size(
        trained=named_config("tiny"),
        large=_llama(768, 2048, 4, 4096),
        diffusion=_llama(256, 768, 4, 4096, mask_token_id=4095),
        race_steps=500,
    ),
    "smoke": Size(
        trained=_llama(64, 128, 1, 1024, max_position_embeddings=32, tie_word_embeddings=True),
        large=_llama(64, 128, 2, 1024),
        diffusion=_llama(64, 128, 2, 256, mask_token_id=255),
        small_batch=2,
        race_steps=60,
        trainer_steps=3,
        watched_seconds=1.2,
        text_megabytes=0.05,
        products=((96, 64), (192, 128)),
        tuned_tokens=(2, 16),
        prompt=16,
        new_tokens=8,
        block=4,
    ),
}


@dataclass(frozen=True)
class Bench:
    """The device and the preset of a run. `quick` makes fewer rounds, and skips compiled peers and the race."""

    workspace: Workspace
    device: torch.device
    quick: bool = False

    @property
    def size(self) -> Size:
        return SIZES[self.workspace.preset]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def smoke(self) -> bool:
        return self.workspace.preset == "smoke"

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        return inference_dtype(self.device)

    @property
    def tolerance(self) -> float:
        """The relative difference that rounding explains."""
        return 1e-3 if self.dtype == torch.float32 else 0.05

    @functools.cached_property
    def shards(self) -> Shards:
        """Token shards of Python's standard library: real text that needs no network."""
        if self.workspace.preset != "gpu":
            return preset_shards(self.workspace)
        out = self.workspace.path / "benchmarks" / "shards"
        return fl.convert("stdlib", out=out, vocab_size=self.size.trained.vocab_size, val_fraction=0.05)

    @functools.cached_property
    def ceilings(self) -> dict[str, float]:
        """The `flops` a second of a large matmul and the `bytes` a second of a large copy, both measured here."""
        flops = 1e12 * max(rate for _, rate in matmul_rates(self.device, self.dtype, self.smoke))
        if not self.on_gpu:  # that was PyTorch's default library, and training may use a faster one
            x = torch.randn(2 * [512 if self.smoke else 2048])
            with fast_cpu_matmul():
                flops = max(flops, 2 * len(x) ** 3 / min(self.seconds(lambda: x @ x.T) for _ in range(6)))
        return {"flops": flops, "bytes": 1e9 * copy_rates(self.device, self.smoke)[-1][1]}

    def floor(self, *, flops: float = 0, moved: float = 0) -> float:
        """Return the least seconds that `flops` operations and `moved` bytes can take: the roofline model."""
        return max(flops / self.ceilings["flops"], moved / self.ceilings["bytes"])

    def seconds(self, work: Callable[[], object], calls: int = 1) -> float:
        """Return the mean seconds of some calls, waiting for the GPU before and after."""
        return seconds_per_call(work, self.device, calls)

    def on_cpu(self) -> Bench:
        """Return this run on the CPU, at a size that suits it."""
        if not self.on_gpu:
            return self
        workspace = self.workspace if self.smoke else replace(self.workspace, preset="cpu")
        return Bench(workspace, torch.device("cpu"), self.quick)

    def compiled(self, function: Any) -> Any:
        """Compile a peer, or raise `NotMeasuredError` in a quick run."""
        if self.quick:
            raise NotMeasuredError("quick leaves out torch.compile")
        return torch.compile(function)


class Noisy(NamedTuple):
    """A result that is sensitive to rounding, such as a gradient. It gets `NOISY` times the tolerance."""

    value: Tensor


Found = Sequence[Tensor | float | Noisy]


@dataclass
class Contender:
    """One implementation, ready to time.

    Attributes:
        run: Does the work once.
        check: Maps the first run's result to the values that must agree. By default they are that result.
        peak_bytes: Measures a run's memory, usually through the function of this name.
        floor_seconds: From `Bench.floor`, for one unit.
        units: The work in one run, such as its tokens. Times are reported for one unit.
    """

    run: Callable[[], Any]
    check: Callable[[Any], Found] = list
    peak_bytes: Callable[[], int] | None = None
    floor_seconds: float | None = None
    units: int = 1


@dataclass
class Timing:
    """What was measured of one contender. Without `seconds`, `reason` says why."""

    name: str
    seconds: float | None = None  # the median
    samples: list[float] = field(default_factory=list)
    floor_seconds: float | None = None
    peak_bytes: int | None = None
    difference: float | None = None  # from the first contender's results, relative
    reason: str | None = None
    failed: bool = False  # an error or a wrong result, as opposed to a missing package or too little memory


@dataclass
class Figure:
    """A headline number of a case, such as a speed-up."""

    label: str
    value: float
    unit: str = "×"


@dataclass
class Result:
    """A case's description of its work, a timing for each contender, and its figures."""

    work: str
    ways: list[Timing] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)


def compare(
    bench: Bench, work: str, builders: Mapping[str, Callable[[], Contender]], tolerance: float | None = None
) -> Result:
    """Build, check, warm up and time each contender. One that fails, or differs from the first, gets no time.

    Args:
        bench: The device and the number of rounds.
        work: Describes one unit of the work.
        builders: A function that builds each contender, by its name. Ours begin with `OURS`.
        tolerance: The relative difference that is allowed, if more than rounding separates the contenders.
    """
    timings = [Timing(name) for name in builders]
    ready: list[tuple[Timing, Contender, float]] = []  # with the seconds of a run
    expected: Found | None = None

    def prepare(timing: Timing) -> None:
        nonlocal expected
        contender = builders[timing.name]()
        found = contender.check(contender.run())
        if expected is None:
            expected = found
        else:
            timing.difference = agree(found, expected, tolerance or bench.tolerance)
        if contender.peak_bytes:
            timing.peak_bytes = contender.peak_bytes()
        else:
            contender.run()  # a second call may compile again, or capture a graph
        ready.append((timing, contender, bench.seconds(contender.run)))

    for timing in timings:
        with _noting_failure(timing):
            prepare(timing)
        if timing.reason:
            release_memory()

    gc.collect()
    long = bench.smoke or any(seconds > LONG_S for *_, seconds in ready)
    for turn in range(2 if bench.quick else 3 if long else 7):
        for timing, contender, seconds in ready[:: -1 if turn % 2 else 1]:  # so that a drift favours none
            if not timing.reason:
                with _noting_failure(timing):
                    mean = bench.seconds(contender.run, 1 if bench.smoke else math.ceil(SAMPLE_S / seconds))
                    timing.samples.append(mean / contender.units)
    for timing, contender, _ in ready:
        if not timing.reason:
            timing.seconds, timing.floor_seconds = statistics.median(timing.samples), contender.floor_seconds
    return Result(work, timings, ratios(timings))


def ratios(timings: Sequence[Timing]) -> list[Figure]:
    """Return the speed of each of our contenders against the fastest peer's, and likewise the memory."""
    timed = [(timing, timing.seconds) for timing in timings if timing.seconds]
    peers = [(timing, seconds) for timing, seconds in timed if not timing.name.startswith(OURS)]
    if not peers:
        return []
    peer, peer_seconds = min(peers, key=lambda pair: pair[1])
    figures = []
    for ours, seconds in timed:
        if ours.name.startswith(OURS):
            subject = "" if ours.name == OURS else f"{ours.name}: "
            figures.append(Figure(f"{subject}speed against {peer.name}", peer_seconds / seconds))
            if ours.peak_bytes and peer.peak_bytes:
                figures.append(
                    Figure(f"{subject}memory against {peer.name}", ours.peak_bytes / peer.peak_bytes)
                )
    return figures


def agree(found: Found, expected: Found, tolerance: float) -> float:
    """Return the largest relative difference between paired results. Raises if it is over the tolerance."""
    worst = 0.0
    for pair in zip(found, expected, strict=True):
        limit = NOISY * tolerance if isinstance(pair[1], Noisy) else tolerance
        value, wanted = (torch.as_tensor(x.value if isinstance(x, Noisy) else x).detach() for x in pair)
        error = float((value.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-30))
        if value.shape != wanted.shape or not error <= limit:
            raise ValueError(f"its results differ from the first contender's by {error:.2g}, over {limit:g}")
        worst = max(worst, error)
    return worst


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


@contextmanager
def _noting_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        timing.reason, timing.failed = explain(error)


def peak_bytes(device: torch.device, work: Callable[[], object], held: Iterable[Tensor] = ()) -> int:
    """Return the most memory that one call adds, plus that of the `held` tensors, such as weights and state."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before + held_bytes(held)
    gc.collect()  # or earlier garbage that is freed meanwhile would be subtracted
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0)) + held_bytes(held)


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """Sum the tensors' memory, counting shared storage once."""
    storages = [stored_values(tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
