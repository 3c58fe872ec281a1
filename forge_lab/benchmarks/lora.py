"""A step of LoRA tuning, beside PEFT in a plain loop."""

from pathlib import Path

import torch

from forge_lab.benchmarks.bench import Bench
from forge_lab.benchmarks.models import describe, llama_twin, random_model
from forge_lab.benchmarks.results import Figure, Result, judge, speed_up
from forge_lab.benchmarks.steps import PlainLoop, Shiftable, first_batches, step_settings, stepping
from forge_lab.benchmarks.timing import Way, compare, seconds_of
from forge_lab.data.examples import SyntheticExamples
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.recipes.tune import AnswerLoss
from forge_lab.settings import TuneSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import Batch, make_batch
from forge_lab.training.engine import Engine


def lora(bench: Bench) -> Result:
    """Time a LoRA step against PEFT. Rows have one length, and dropout is off so that the results can be compared."""
    rows, length = bench.size.tuned_tokens
    frozen = random_model(bench, bench.size.large, bench.dtype)
    settings = TuneSettings(**step_settings(bench, rows).given(), lora_dropout=0)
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

    def ours() -> Way:
        compiling.extend(_cost_of_compiling(bench, new_engine(), frozen.config.vocab_size))
        return stepping(new_engine(), batches, floor)

    def peft() -> Way:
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

    mine, peer = ways = compare(bench, {"ours": ours, "PEFT, eager": peft})
    work = f"a step at rank {settings.lora_rank} on {describe(frozen)}, {rows} × {length} tokens"
    return Result(work, ways, [speed_up(mine, [peer], 1.5, applies=bench.full_size), *compiling])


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
