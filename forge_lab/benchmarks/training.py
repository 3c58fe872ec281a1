"""The cases that time a training step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.models import describe, liger_patches, llama_twin, random_model, round_weights
from forge_lab.benchmarks.results import Result, fastest, judge, ratio, speed_up
from forge_lab.benchmarks.steps import (
    PlainLoop,
    engine_for,
    first_batches,
    real_text,
    step_settings,
    stepping,
)
from forge_lab.benchmarks.timing import OUT_OF_MEMORY, Way, compare, that_fit
from forge_lab.models import Transformer
from forge_lab.models.ternary import ternarize

SMALL_CARD_GB = 4
DRIVER_GB = 0.5  # left for the driver and the libraries, which torch does not count


class _Pretraining:
    """The variants of one pretraining step. All start from the same weights and see the same rows."""

    def __init__(self, bench: Bench, batch_size: int, grad_accum: int = 1) -> None:
        self.bench, self.settings = bench, step_settings(bench, batch_size, grad_accum)
        self.config, data = real_text(bench)
        self.batches = first_batches(data.train, batch_size * grad_accum, 8)
        context, model = self.config.max_position_embeddings, self.model()
        # A causal model needs half of the attention that `flops_per_token` counts.
        flops = model.flops_per_token(context // 2) * self.batches[0].count_tokens()
        self.floor_seconds = bench.floor(flops=flops)
        times = f", {grad_accum} times over" if grad_accum > 1 else ""
        self.work = f"a step of {describe(model)} on {batch_size} × {context} tokens{times}"

    def model(self) -> Transformer:
        return random_model(self.bench, self.config)

    def ours(
        self, change: Callable[[Transformer], Transformer] = lambda model: model, **more: bool | str
    ) -> Way:
        engine = engine_for(change(self.model()), self.settings.replace(**more))
        return stepping(engine, self.batches, self.floor_seconds)

    def transformers(self, *, compiled: bool = False) -> Way:
        loop = PlainLoop(self.bench, llama_twin(self.model()), self.settings, compiled=compiled)
        return stepping(loop, self.batches, self.floor_seconds)

    def liger(self) -> Way:
        if not self.bench.on_gpu:
            raise NotMeasuredError("Liger-Kernel needs a GPU")
        patched = liger_patches()
        with patched():
            way = self.transformers()

        def run() -> object:
            with patched():
                return way.run()

        return replace(way, run=run)


def pretrain(bench: Bench) -> Result:
    """Time a pretraining step against transformers: compiled, with Liger-Kernel, and eager."""
    step = _Pretraining(bench, bench.size.batch)
    ours, *peers = ways = compare(
        bench,
        {
            "ours": step.ours,
            "transformers + torch.compile": partial(step.transformers, compiled=True),
            "transformers + Liger-Kernel": step.liger,
            "transformers, eager": step.transformers,
        },
    )
    peers = that_fit(peers)
    peer = fastest(peers)
    memory = judge(
        f"memory against {peer.name}",
        ratio(ours.peak_bytes, peer.peak_bytes) if ours.seconds and peer.seconds else None,
        0.75,
        better="lower",
        applies=bench.full_size,
        needs=[ours, *peers],
    )
    return Result(step.work, ways, [speed_up(ours, peers, 1.3, applies=bench.full_size), memory])


def muon_step(bench: Bench) -> Result:
    """Time the `gpu` preset's step, with Muon, against compiled transformers with the cheaper AdamW."""
    step = _Pretraining(bench, bench.size.batch, 2)
    ours, peer = ways = compare(
        bench,
        {
            "ours, Muon": partial(step.ours, optimizer="muon"),
            "transformers + torch.compile, AdamW": partial(step.transformers, compiled=True),
        },
    )
    return Result(step.work, ways, [speed_up(ours, [peer], 1.13, applies=bench.full_size)])


def accumulation(bench: Bench) -> Result:
    """Time a step of small micro-batches against eager transformers. Ours may run several as one."""
    step = _Pretraining(bench, bench.size.small_batch, bench.size.batch // bench.size.small_batch)
    ours, peer = ways = compare(bench, {"ours": step.ours, "transformers, eager": step.transformers})
    return Result(step.work, ways, [speed_up(ours, [peer], 5.5, applies=bench.full_size)])


def small_card(bench: Bench) -> Result:
    """Measure a step's peak memory with the allocator limited to a 4 GB card's, so that fragmentation counts."""
    step = _Pretraining(bench, bench.size.small_batch)
    limit, applies = SMALL_CARD_GB - DRIVER_GB, bench.full_size
    if bench.on_gpu:
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(bench.device).total_memory
        room = limit * 1e9 + torch.cuda.memory_reserved(bench.device)  # others' workspaces
        torch.cuda.set_per_process_memory_fraction(min(room / total, 1.0))
    try:
        [ours] = compare(bench, {"ours, grad_checkpoint": partial(step.ours, grad_checkpoint=True)})
    finally:
        if bench.on_gpu:
            torch.cuda.set_per_process_memory_fraction(1.0)
    peak = ratio(ours.peak_bytes, 1e9) if ours.seconds else None
    figure = judge("peak memory", peak, limit, unit=" GB", better="lower", applies=applies, needs=[ours])
    if applies and ours.reason == OUT_OF_MEMORY:
        figure.verdict = "missed"
    return Result(step.work, [ours], [figure])


def qat(bench: Bench) -> Result:
    """Time a ternary training step against a dense one."""
    step = _Pretraining(bench, bench.size.batch)

    def dense() -> Way:  # with the rounded weights, so that only the activations' rounding sets it apart
        return replace(step.ours(round_weights), tolerance=0.1)

    ternary, peer = ways = compare(
        bench, {"ours, ternary": partial(step.ours, ternarize), "ours, dense": dense}
    )
    cost = ratio(ternary.seconds, peer.seconds)
    figure = judge("time against dense", cost, 1.05, better="lower", applies=bench.full_size, needs=ways)
    return Result(step.work, ways, [figure])
