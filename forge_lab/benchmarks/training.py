"""The cases that time a training step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.models import describe, liger_patches, llama_twin, random_model, round_weights
from forge_lab.benchmarks.results import Figure, Result, fastest, judge, ratio, speed_up
from forge_lab.benchmarks.steps import (
    PlainLoop,
    Shiftable,
    engine_for,
    first_batches,
    real_text,
    step_settings,
    stepping,
)
from forge_lab.benchmarks.timing import OUT_OF_MEMORY, Variant, compare, drop_out_of_memory, seconds_of
from forge_lab.data.examples import Examples, SyntheticExamples
from forge_lab.data.loaders.diffusion import MaskedExamples
from forge_lab.models import Transformer
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.models.ternary import ternarize
from forge_lab.recipes.tune import AnswerLoss
from forge_lab.settings import TuneSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import Batch, make_batch
from forge_lab.training.engine import Engine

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
    ) -> Variant:
        engine = engine_for(change(self.model()), self.settings.replace(**more))
        return stepping(engine, self.batches, self.floor_seconds)

    def transformers(self, *, compiled: bool = False) -> Variant:
        loop = PlainLoop(self.bench, llama_twin(self.model()), self.settings, compiled=compiled)
        return stepping(loop, self.batches, self.floor_seconds)

    def liger(self) -> Variant:
        if not self.bench.on_gpu:
            raise NotMeasuredError("Liger-Kernel needs a GPU")
        patched = liger_patches()
        with patched():
            variant = self.transformers()

        def run() -> object:
            with patched():
                return variant.run()

        return replace(variant, run=run)


def pretrain(bench: Bench) -> Result:
    """Time a pretraining step against transformers: compiled, with Liger-Kernel, and eager."""
    step = _Pretraining(bench, bench.size.batch)
    ours, *peers = variants = compare(
        bench,
        {
            "ours": step.ours,
            "transformers + torch.compile": partial(step.transformers, compiled=True),
            "transformers + Liger-Kernel": step.liger,
            "transformers, eager": step.transformers,
        },
    )
    peers = drop_out_of_memory(peers)
    peer = fastest(peers)
    memory = judge(
        f"memory against {peer.name}",
        ratio(ours.peak_bytes, peer.peak_bytes) if ours.seconds and peer.seconds else None,
        0.75,
        better="lower",
        applies=bench.full_size,
        needs=[ours, *peers],
    )
    return Result(step.work, variants, [speed_up(ours, peers, 1.3, applies=bench.full_size), memory])


def muon_step(bench: Bench) -> Result:
    """Time the `gpu` preset's step, with Muon, against compiled transformers with the cheaper AdamW."""
    step = _Pretraining(bench, bench.size.batch, 2)
    ours, peer = variants = compare(
        bench,
        {
            "ours, Muon": partial(step.ours, optimizer="muon"),
            "transformers + torch.compile, AdamW": partial(step.transformers, compiled=True),
        },
    )
    return Result(step.work, variants, [speed_up(ours, [peer], 1.13, applies=bench.full_size)])


def accumulation(bench: Bench) -> Result:
    """Time a step of small micro-batches against eager transformers. Ours may run several as one."""
    step = _Pretraining(bench, bench.size.small_batch, bench.size.batch // bench.size.small_batch)
    ours, peer = variants = compare(bench, {"ours": step.ours, "transformers, eager": step.transformers})
    return Result(step.work, variants, [speed_up(ours, [peer], 5.5, applies=bench.full_size)])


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

    def dense() -> Variant:  # with the rounded weights, so that only the activations' rounding sets it apart
        return replace(step.ours(round_weights), tolerance=0.1)

    ternary, peer = variants = compare(
        bench, {"ours, ternary": partial(step.ours, ternarize), "ours, dense": dense}
    )
    cost = ratio(ternary.seconds, peer.seconds)
    figure = judge("time against dense", cost, 1.05, better="lower", applies=bench.full_size, needs=variants)
    return Result(step.work, variants, [figure])


def block_training(bench: Bench) -> Result:
    """Time a block-diffusion training step against a next-token step on the same text.

    Both start from the same random weights, at which their losses must be alike.
    """
    size, (config, data) = bench.size, real_text(bench)
    mask_id = config.vocab_size - 1  # a new id would give the head an odd size, which a GPU multiplies slowly

    def variant(examples: Examples, **changes: Any) -> Variant:
        engine = engine_for(random_model(bench, replace(config, **changes)), step_settings(bench, size.batch))
        step = stepping(engine, first_batches(examples, size.batch, 8), 0)
        return replace(
            step, check=lambda: step.check()[:1] if step.check else [], floor_seconds=None, tolerance=0.1
        )

    noised = MaskedExamples(data.train, mask_id, bench.workspace.seed, block_size=size.block)
    ours, peer = variants = compare(
        bench,
        {
            "ours, block diffusion": partial(variant, noised, mask_token_id=mask_id, block_size=size.block),
            "ours, next token": partial(variant, data.train),
        },
    )
    cost = ratio(ours.seconds, peer.seconds)
    figure = judge(
        "time against next token", cost, 2.3, better="lower", applies=bench.full_size, needs=variants
    )
    return Result(
        f"a step on {size.batch} × {config.max_position_embeddings} tokens, in blocks of {size.block}",
        variants,
        [figure],
    )


def lora(bench: Bench) -> Result:
    """Time a LoRA step against PEFT. Rows have one length, and dropout is off so that the results can be compared."""
    rows, length = bench.size.tuned_tokens
    frozen = random_model(bench, bench.size.large, bench.dtype)
    settings = TuneSettings(**step_settings(bench, rows).given(), lora_targets="attention")
    examples = SyntheticExamples(frozen.config.vocab_size, length, [settings.seed])
    batches = first_batches(Shiftable(examples), rows, 4)
    multiplied = frozen.count_parameters() - frozen.model.embed_tokens.weight.numel()
    attention = 6 * frozen.config.num_hidden_layers * frozen.config.hidden_size * length
    floor = bench.floor(flops=(4 * multiplied + attention) * rows * length)

    compiling: list[Figure] = []

    def new_engine() -> Engine:
        network = llama_twin(frozen).requires_grad_(False)
        model = LoraModel(ModelFiles("random", Path()), settings, bench.device, bench.dtype, network)
        return Engine(AnswerLoss(model), settings, Accelerator.choose(settings))

    def ours() -> Variant:
        compiling.extend(_cost_of_compiling(bench, new_engine(), frozen.config.vocab_size))
        return stepping(new_engine(), batches, floor)

    def peft() -> Variant:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        )
        network = llama_twin(frozen)
        torch.manual_seed(settings.seed)  # the same adapter as ours
        return stepping(PlainLoop(bench, get_peft_model(network, config), settings), batches, floor)

    mine, peer = variants = compare(bench, {"ours": ours, "PEFT, eager": peft})
    work = f"a step at rank {settings.lora_rank} on {describe(frozen)}, {rows} × {length} tokens"
    return Result(work, variants, [speed_up(mine, [peer], 1.5, applies=bench.full_size), *compiling])


def _cost_of_compiling(bench: Bench, engine: Engine, vocab_size: int) -> list[Figure]:
    """Time the first step on rows of uneven length, and count the compiles that further lengths cause."""
    if not engine.compiled:
        return []
    rows, length = bench.size.tuned_tokens

    def uneven(longest: int) -> Batch:
        examples = [SyntheticExamples(vocab_size, longest - row, [0])[row] for row in range(rows)]
        return make_batch(examples, range(rows))

    first = seconds_of(bench, lambda: engine.update(uneven(length - 1), 0.0))
    compiles: list[None] = []
    if engine.compiled:  # unless it has just failed, which the case's warnings then say
        engine.compiled.on_compile = lambda: compiles.append(None)
    for longest in (length // 2, length // 2 + 3, length):
        engine.update(uneven(longest), 0.0)
    applies = bench.full_size and engine.compiled is not None
    return [
        judge("first step", first, 30, unit=" s", better="lower", applies=applies),
        judge("compiles for three more lengths", len(compiles), 0, unit="", better="lower", applies=applies),
    ]
