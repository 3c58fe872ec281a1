"""What block diffusion costs beside next-token prediction: a decoding pass, and a training step."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forge_lab.benchmarks.bench import Bench
from forge_lab.benchmarks.inference import DEEP_TOLERANCE
from forge_lab.benchmarks.models import describe, random_model
from forge_lab.benchmarks.results import Result, judge, ratio
from forge_lab.benchmarks.steps import engine_for, first_batches, real_text, step_settings, stepping
from forge_lab.benchmarks.timing import Way, agree, compare
from forge_lab.data.examples import Examples
from forge_lab.data.loaders.diffusion import MaskedExamples
from forge_lab.decoding.graphs import EAGER_CALLS
from forge_lab.decoding.passes import Passes, Steps
from forge_lab.decoding.reuse import replays
from forge_lab.models import Transformer
from forge_lab.settings import GenerateSettings


@torch.inference_mode()
def block_pass(bench: Bench) -> Result:
    """Both run the same weights after the same prompt, as far as their logits, and compile on a GPU.

    They compute different things, so each is checked against its own model's pass without a cache.
    """
    size, settings = bench.size, GenerateSettings()
    blocks = random_model(bench, replace(size.diffusion, block_size=size.block), bench.dtype).eval()
    causal = Transformer.from_weights(replace(size.diffusion, mask_token_id=None), blocks.get_parameter)
    prompt = torch.randint(blocks.config.mask_token_id or 0, (size.prompt,)).tolist()
    tolerance = bench.tolerance if bench.dtype == torch.float32 else DEEP_TOLERANCE

    def checked(run: Callable[[], Tensor], expected: Tensor) -> Way:
        for _ in range(EAGER_CALLS + 1):  # on a GPU the next one is a replay
            run()
        agree([run()], [expected], tolerance)
        return Way(run, check=list)

    def over_a_block() -> Way:
        block = range(size.prompt, size.prompt + size.block)
        passes = Passes(blocks, [block.stop], settings)
        passes.use_compiled(bench.on_gpu)
        ids = passes.canvas([prompt + [blocks.config.mask_token_id or 0] * size.block])
        passes.window(ids, [range(size.prompt)], size.prompt)
        return checked(
            lambda: blocks.lm_head(passes.window(ids, [block], size.block)), blocks(ids)[:, block.start :]
        )

    def next_token() -> Way:
        steps = Steps(causal, size.prompt + size.block, graphed=replays(causal, settings))
        steps.use_compiled(bench.on_gpu)
        ids = torch.tensor([[*prompt, 0]], device=bench.device)
        steps.begin([prompt])

        def run() -> Tensor:
            logits = steps.step(ids[:, -1:])
            steps.step_back()
            return logits

        return checked(run, causal(ids)[:, -1])

    ours, peer = ways = compare(bench, {"ours, a block": over_a_block, "ours, the next token": next_token})
    cost = ratio(ours.seconds, peer.seconds)
    figure = judge("time against one token", cost, 1.3, better="lower", applies=bench.full_size, needs=ways)
    return Result(
        f"a cached pass over {size.block} tokens, by {describe(blocks)} after {size.prompt}", ways, [figure]
    )


def block_training(bench: Bench) -> Result:
    """Both start from the same weights and see the same text. At random weights their losses must be alike."""
    size, (config, data) = bench.size, real_text(bench)
    mask_id = config.vocab_size - 1  # a new id would give the head an odd size, which a GPU multiplies slowly

    def way(examples: Examples, **changes: Any) -> Way:
        engine = engine_for(random_model(bench, replace(config, **changes)), step_settings(bench, size.batch))
        step = stepping(engine, first_batches(examples, size.batch, 8), 0)
        return replace(
            step, check=lambda: step.check()[:1] if step.check else [], floor_seconds=None, tolerance=0.1
        )

    noised = MaskedExamples(data.train, mask_id, bench.workspace.seed, block_size=size.block)
    ours, peer = ways = compare(
        bench,
        {
            "ours, block diffusion": partial(way, noised, mask_token_id=mask_id, block_size=size.block),
            "ours, next token": partial(way, data.train),
        },
    )
    cost = ratio(ours.seconds, peer.seconds)
    figure = judge("time against next token", cost, 2.3, better="lower", applies=bench.full_size, needs=ways)
    return Result(
        f"a step on {size.batch} × {config.max_position_embeddings} tokens, in blocks of {size.block}",
        ways,
        [figure],
    )
