"""The cases that time decoding, and one row through a packed ternary layer."""

import copy
from collections.abc import Callable, Sized
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from forge_lab.benchmarks.bench import Bench
from forge_lab.benchmarks.models import describe, llama_twin, packed_twin, random_model, round_weights
from forge_lab.benchmarks.results import Result, judge, ratio, speed_up
from forge_lab.benchmarks.timing import Variant, agree, compare, held_bytes, small_work
from forge_lab.decoding import denoise, generate, generate_batch
from forge_lab.decoding.graphs import EAGER_CALLS
from forge_lab.decoding.passes import Passes, Steps
from forge_lab.decoding.reuse import replays
from forge_lab.kernels.ternary import pack_codes, packed_products, round_rows, rounded_products
from forge_lab.models import Transformer
from forge_lab.settings import GenerateSettings

SHORT_PROMPT = 16
DEEP_TOLERANCE = 0.25  # int8 or bf16 rounding adds up over 32 layers; unrelated results would differ by 1.4


def ternary_product(bench: Bench) -> Result:
    """Time one row through a packed layer against `F.linear`, with and without the launch that rounds the row.

    Compiled decoding has no such launch where the rounding is fused into the norm or the gate.
    """
    result = Result("a layer's product with one row, its weights out of the cache", [], [])

    def variant(product: Callable[..., Tensor], x: Tensor, weight: Tensor, *more: Tensor) -> Variant:
        timed = small_work(bench, lambda *inputs: [product(*inputs)], (x, weight, *more))
        return replace(timed, floor_seconds=bench.floor(moved=weight.nbytes))

    def packed(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return packed_products(x, [(weight, scale)])[0]

    def product_alone(x: Tensor, weight: Tensor, scale: Tensor) -> Variant:
        rounded = round_rows(x)
        return variant(lambda _, weight: rounded_products(rounded, [(weight, scale)], x.dtype)[0], x, weight)

    for (outputs, inputs), target in zip(bench.size.products, (5, 6.5), strict=True):
        codes = torch.randint(-1, 2, (outputs, inputs), device=bench.device, dtype=torch.int8)
        row = torch.randint(-127, 128, (1, inputs), device=bench.device).to(bench.dtype)
        row[0, 0] = 127  # rounding the row to int8 then changes nothing
        shape = f"{outputs} × {inputs}"
        layer = (pack_codes(codes), row.new_ones(1))
        alone, rounding, peer = variants = compare(
            bench,
            {
                f"ours, {shape}": partial(product_alone, row, *layer),
                f"ours with rounding, {shape}": partial(variant, packed, row, *layer),
                f"F.linear, {shape}": partial(variant, F.linear, row, codes.to(bench.dtype)),
            },
        )
        result.ways += variants
        for timing, goal in ((alone, target), (rounding, None)):
            gain, name = ratio(peer.seconds, timing.seconds), f"{timing.name}: speed against F.linear"
            result.figures.append(judge(name, gain, goal, applies=bench.full_size, needs=[timing, peer]))
    return result


@torch.no_grad()
def decode(bench: Bench) -> Result:
    """Time whole `generate` calls, ternary and dense, against transformers'.

    One step's logits are compared, and not the tokens, which a near tie would change.
    """
    dense = random_model(bench, bench.size.large, bench.dtype).eval()
    ternary = packed_twin(dense)
    round_weights(dense)
    count = bench.size.new_tokens
    ids = torch.randint(dense.config.vocab_size, (1, SHORT_PROMPT), device=bench.device)

    def variant(model: nn.Module, run: Callable[[], Sized], logits: Callable[[], Tensor]) -> Variant:
        def whole() -> None:
            if len(run()) != count:
                raise ValueError(f"it did not write {count} tokens")

        floor = bench.floor(moved=_read_bytes(model))
        return Variant(whole, lambda: [logits()], model.parameters, floor, count, tolerance=DEEP_TOLERANCE)

    def ours(shared: Transformer, compiled: bool = False) -> Variant:
        model = copy.copy(shared)  # shares the layers, but keeps its own graphs between turns

        @torch.inference_mode()
        def logits() -> Tensor:
            """Return logits from the steps that are timed. On a GPU the last is a graph replay."""
            steps = Steps(model, 2 * SHORT_PROMPT, graphed=replays(model, settings))
            steps.use_compiled(compiled)
            given = SHORT_PROMPT - EAGER_CALLS - 2
            steps.begin([prompt[:given]])
            return [steps.step(token) for token in ids[:, given:].split(1, dim=1)][-1].clone()

        prompt, settings = ids[0].tolist(), GenerateSettings(gen_length=count, compile=compiled)
        return variant(model, lambda: generate(model, prompt, settings).tokens, logits)

    def transformers() -> Variant:
        model = llama_twin(dense).eval()
        options = {"max_new_tokens": count, "do_sample": False, "attention_mask": torch.ones_like(ids)}
        return variant(
            model, lambda: model.generate(ids, **options)[0, SHORT_PROMPT:], lambda: model(ids).logits[:, -1]
        )

    builders = {"ours, ternary": partial(ours, ternary), "ours, dense": partial(ours, dense)}
    if bench.on_gpu:  # a call this short compiles only if it is asked to
        builders["ours, ternary, compiled"] = partial(ours, ternary, True)
        builders["ours, dense, compiled"] = partial(ours, dense, True)
    *timed, peer = variants = compare(bench, {**builders, "transformers' generate": transformers})
    figures = [speed_up(timed[0], [timed[1]], 2.5, applies=bench.full_size)]
    for timing, target in zip(timed, cycle((19, 7)), strict=False):
        gain, name = ratio(peer.seconds, timing.seconds), f"{timing.name}: speed against {peer.name}"
        figures.append(judge(name, gain, target, applies=bench.full_size, needs=[timing, peer]))
    return Result(f"a token of {count}, from {describe(dense)} at batch 1", variants, figures)


@torch.no_grad()
def decode_batch(bench: Bench) -> Result:
    """Time `generate_batch` on 16 prompts of different lengths against one of them."""
    model, count = random_model(bench, bench.size.large, bench.dtype).eval(), bench.size.new_tokens
    lengths = range(SHORT_PROMPT, 0, -1)
    prompts = [torch.randint(model.config.vocab_size, (length,)).tolist() for length in lengths]

    def variant(rows: int) -> Variant:
        own, settings = copy.copy(model), GenerateSettings(gen_length=count, compile=False)

        @torch.inference_mode()
        def logits() -> list[Tensor]:
            """Return the logits of the last row's first step."""
            steps = Steps(own, 2 * SHORT_PROMPT, rows=rows, graphed=replays(own, settings))
            steps.begin(prompts[-rows:])
            return [steps.step(torch.ones(rows, 1, dtype=torch.int64, device=bench.device))[-1]]

        floor = bench.floor(moved=_read_bytes(model))
        run = partial(generate_batch, own, prompts[-rows:], settings)
        return Variant(run, logits, model.parameters, floor, count, tolerance=DEEP_TOLERANCE)

    many, one = variants = compare(
        bench, {"ours, 16 prompts": partial(variant, 16), "ours, one prompt": partial(variant, 1)}
    )
    cost = ratio(many.seconds, one.seconds)
    figure = judge("16 prompts against one", cost, 2, better="lower", applies=bench.full_size, needs=variants)
    return Result(f"a step of {count}, from {describe(model)}", variants, [figure])


@torch.inference_mode()
def diffusion(bench: Bench) -> Result:
    """Time `denoise` with the dual cache against no cache, at one token a pass.

    The cache is exact only at a block's first step, so that step is compared.
    """
    size = bench.size
    model = random_model(bench, size.diffusion, bench.dtype).eval()
    config, length = model.config, size.prompt + size.new_tokens
    prompt = torch.randint(config.mask_token_id or 0, (size.prompt,)).tolist()
    canvas = [prompt + [config.mask_token_id or 0] * size.new_tokens]
    block = range(size.prompt, size.prompt + size.block)
    loose = None if bench.dtype == torch.float32 else DEEP_TOLERANCE

    def settings(cache: str, compiled: bool = False) -> GenerateSettings:
        return GenerateSettings(
            gen_length=size.new_tokens, block_length=size.block, cache=cache, compile=compiled
        )

    def first_step(cache: str, compiled: bool = False) -> Callable[[], list[Tensor]]:
        passes = Passes(model, [length], settings(cache))
        passes.use_compiled(compiled)
        ids = passes.canvas(canvas)
        if cache == "none":
            return lambda: [model.lm_head(passes.whole(ids)[:, block.start : block.stop])]
        passes.whole(ids)
        return lambda: [model.lm_head(passes.window(ids, [block], size.block))]

    def floor(tokens: int) -> float:
        """Return the least seconds of a pass: it reads every weight and, if cached, the keys and values."""
        layers = sum(weight.numel() for weight in model.model.layers.parameters())
        attended = 2 * config.num_hidden_layers * length * config.hidden_size
        flops = 2 * tokens * (layers + attended) + 2 * size.block * model.lm_head.weight.numel()
        cache = attended * bench.dtype.itemsize if tokens < length else 0
        return bench.floor(flops=flops, moved=_read_bytes(model) + cache)

    def whole_call(cache: str, compiled: bool = False) -> Variant:
        own = copy.copy(model)  # shares the layers, but keeps its own graphs between turns

        def run() -> None:
            if denoise(own, [prompt], settings(cache, compiled))[0].forward_passes != size.new_tokens:
                raise ValueError(f"it did not make {size.new_tokens} passes")

        refreshing = 1 if cache == "none" else 1 / size.block
        least = refreshing * floor(length) + (1 - refreshing) * floor(size.block)
        return Variant(
            run,
            lambda: first_step(cache, compiled)(),
            model.parameters,
            least,
            size.new_tokens,
            tolerance=loose,
        )

    def cached_step() -> Variant:
        step = first_step("dual", bench.on_gpu)
        return Variant(step, floor_seconds=floor(size.block), warm_runs=EAGER_CALLS + 2, tolerance=loose)

    builders = {"ours, cached": partial(whole_call, "dual"), "ours, uncached": partial(whole_call, "none")}
    if bench.on_gpu:
        builders["ours, cached, compiled"] = partial(whole_call, "dual", True)
    cached, uncached, *_, step = variants = compare(bench, {**builders, "ours, a cached step": cached_step})
    above = ratio(step.seconds, step.floor_seconds)
    figures = [
        speed_up(cached, [uncached], 6, applies=bench.full_size),
        judge(
            "a cached step against its floor",
            above,
            1.25,
            better="lower",
            applies=bench.full_size,
            needs=[step],
        ),
    ]
    return Result(
        f"a pass of {size.new_tokens}, by {describe(model)} after {size.prompt} tokens", variants, figures
    )


@torch.inference_mode()
def block_pass(bench: Bench) -> Result:
    """Time a block model's cached pass over one block against one next-token step, as far as the logits.

    Both use the same weights and prompt, and compile on a GPU. They compute different things, so each is checked
    against its own model's pass without a cache.
    """
    size, settings = bench.size, GenerateSettings()
    blocks = random_model(bench, replace(size.diffusion, block_size=size.block), bench.dtype).eval()
    causal = Transformer.from_weights(replace(size.diffusion, mask_token_id=None), blocks.get_parameter)
    prompt = torch.randint(blocks.config.mask_token_id or 0, (size.prompt,)).tolist()
    tolerance = bench.tolerance if bench.dtype == torch.float32 else DEEP_TOLERANCE

    def checked(run: Callable[[], Tensor], expected: Tensor) -> Variant:
        for _ in range(EAGER_CALLS + 1):  # on a GPU the next one is a replay
            run()
        agree([run()], [expected], tolerance)
        return Variant(run, check=list)

    def over_a_block() -> Variant:
        block = range(size.prompt, size.prompt + size.block)
        passes = Passes(blocks, [block.stop], settings)
        passes.use_compiled(bench.on_gpu)
        ids = passes.canvas([prompt + [blocks.config.mask_token_id or 0] * size.block])
        passes.window(ids, [range(size.prompt)], size.prompt)
        return checked(
            lambda: blocks.lm_head(passes.window(ids, [block], size.block)), blocks(ids)[:, block.start :]
        )

    def next_token() -> Variant:
        steps = Steps(causal, size.prompt + size.block, graphed=replays(causal, settings))
        steps.use_compiled(bench.on_gpu)
        ids = torch.tensor([[*prompt, 0]], device=bench.device)
        steps.begin([prompt])

        def run() -> Tensor:
            logits = steps.step(ids[:, -1:])
            steps.step_back()
            return logits

        return checked(run, causal(ids)[:, -1])

    ours, peer = variants = compare(
        bench, {"ours, a block": over_a_block, "ours, the next token": next_token}
    )
    cost = ratio(ours.seconds, peer.seconds)
    figure = judge(
        "time against one token", cost, 1.3, better="lower", applies=bench.full_size, needs=variants
    )
    return Result(
        f"a cached pass over {size.block} tokens, by {describe(blocks)} after {size.prompt}",
        variants,
        [figure],
    )


def _read_bytes(model: nn.Module) -> int:
    """Return the bytes of the weights that one token reads: all but the embedding."""
    return held_bytes(weight for name, weight in model.named_parameters() if "embed_tokens" not in name)
