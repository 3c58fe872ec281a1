"""The cases that time whole calls of `generate`, `generate_batch` and `denoise`.

Contenders need not write the same tokens, since rounding can break a near tie. Instead, an uncached pass scores each
contender's own tokens: the logit of each, divided by the highest, must be about 1. For a wrong token it is about 0.
Guessing is off, since random weights soon repeat one token.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from forge_lab.benchmarks.harness import WIDE, Bench, Contender, Result, compare, held_bytes, peak_bytes
from forge_lab.benchmarks.models import describe, llama_twin, packed_twin, random_model, round_weights
from forge_lab.decoding import Denoising, denoise, generate_batch
from forge_lab.kernels.narrow import narrow_linears
from forge_lab.models import Transformer
from forge_lab.settings import GenerateSettings

SHORT_PROMPT = 16
TOLERANCE = 0.1  # rounding to int8 or bf16 adds up over 32 layers
CHECKED_PASSES = 8  # enough to reach a graph's replay. The dual cache is approximate, and drifts over more


def decode(bench: Bench) -> Result:
    """Time decoding one prompt, ternary and dense, against transformers' dense `generate`."""
    dense = random_model(bench, bench.size.large, bench.dtype).eval()
    ternary = packed_twin(dense)
    round_weights(dense)
    prompt, count = _random_prompt(dense, SHORT_PROMPT), bench.size.new_tokens

    def transformers() -> Contender:
        twin, ids = llama_twin(dense).eval(), torch.tensor([prompt], device=bench.device)
        options = {"max_new_tokens": count, "do_sample": False, "attention_mask": torch.ones_like(ids)}
        return _writing(
            bench, twin, dense, prompt, lambda: twin.generate(ids, **options)[0, len(prompt) :].tolist()
        )

    builders = {}
    for compiled in (
        (False, True) if bench.on_gpu else (False,)
    ):  # so short a call compiles only if it is asked to
        for name, model in {"ours, ternary": ternary, "ours, dense": dense}.items():
            builders[name + ", compiled" * compiled] = partial(
                _generating, bench, model, dense, [prompt], compiled
            )
    work = f"a token of {count}, from {describe(dense)} at batch 1"
    return compare(bench, work, {**builders, "transformers' generate": transformers}, TOLERANCE)


def decode_packed(bench: Bench) -> Result:
    """Time a packed model of width 2,048 against our own dense decoding, with its weights in bf16."""
    config = bench.size.large if bench.smoke else WIDE
    dense = random_model(bench, config, torch.bfloat16).to(bench.dtype).eval()
    packed = packed_twin(dense)
    for weight in round_weights(dense).parameters():
        weight.data.copy_(weight.data.bfloat16())
    narrow_linears(dense)  # the two share their head
    prompts = [_random_prompt(dense, SHORT_PROMPT)]
    builders = {
        name: partial(_generating, bench, model, dense, prompts)
        for name, model in {"ours, ternary": packed, "our dense model": dense}.items()
    }
    return compare(bench, f"a token of {bench.size.new_tokens}, from {describe(dense)}", builders, TOLERANCE)


def decode_batch(bench: Bench) -> Result:
    """Time a token of 16 prompts of different lengths, against a token of one of them."""
    model = random_model(bench, bench.size.large, bench.dtype).eval()
    prompts = [_random_prompt(model, length) for length in range(SHORT_PROMPT, 0, -1)]
    builders = {
        "ours, 16 prompts": partial(_generating, bench, model, model, prompts),
        "one prompt": partial(_generating, bench, model, model, prompts[-1:]),
    }
    return compare(bench, f"a token of {bench.size.new_tokens}, from {describe(model)}", builders, TOLERANCE)


def diffusion(bench: Bench) -> Result:
    """Time `denoise` with the dual cache against no cache, at one token a pass."""
    size = bench.size
    model = random_model(bench, size.diffusion, bench.dtype).eval()
    config, length, prompt = model.config, size.prompt + size.new_tokens, _random_prompt(model, size.prompt)

    def floor(tokens: int) -> float:
        """Return the least seconds of a pass: it reads every weight and, if cached, the keys and values."""
        layers = sum(weight.numel() for weight in model.model.layers.parameters())
        attended = 2 * config.num_hidden_layers * length * config.hidden_size
        flops = 2 * tokens * (layers + attended) + 2 * size.block * model.lm_head.weight.numel()
        cache = attended * bench.dtype.itemsize if tokens < length else 0
        return bench.floor(flops=flops, moved=_read_bytes(model) + cache)

    def contender(cache: str, compiled: bool = False) -> Contender:
        whole = 1 if cache == "none" else 1 / size.block  # the share of passes that cover the whole row
        least = whole * floor(length) + (1 - whole) * floor(size.block)
        return replace(_denoising(bench, model, prompt, cache, compiled), floor_seconds=least)

    builders = {"no cache": partial(contender, "none"), "ours, cached": partial(contender, "dual")}
    if bench.on_gpu:
        builders["ours, cached, compiled"] = partial(contender, "dual", True)
    work = f"a pass of {size.new_tokens}, by {describe(model)} after {size.prompt} tokens"
    return compare(bench, work, builders, TOLERANCE)


def block_pass(bench: Bench) -> Result:
    """Time a block model's pass against a next-token step, with the same weights and prompt. A GPU compiles both."""
    size = bench.size
    blocks = random_model(bench, replace(size.diffusion, block_size=size.block), bench.dtype).eval()
    causal = Transformer.from_weights(
        replace(size.diffusion, mask_token_id=None), blocks.get_parameter
    ).eval()
    prompt = _random_prompt(blocks, size.prompt)
    builders = {
        "ours": partial(_denoising, bench, blocks, prompt, "exact", bench.on_gpu),
        "a next-token step": partial(_generating, bench, causal, causal, [prompt], bench.on_gpu),
    }
    work = f"a pass over a block of {size.block}, by {describe(blocks)} after {size.prompt} tokens"
    return compare(bench, work, builders, TOLERANCE)


def _generating(
    bench: Bench, model: Transformer, judge: Transformer, prompts: list[list[int]], compiled: bool = False
) -> Contender:
    """Return a contender that continues the prompts together. The last one is checked."""
    own = copy.copy(model)  # shares the layers, but keeps its own graphs between turns
    settings = GenerateSettings(gen_length=bench.size.new_tokens, compile=compiled, lookup=False)
    step = _writing(bench, own, judge, prompts[-1], lambda: generate_batch(own, prompts, settings)[-1].tokens)
    floor = bench.floor(moved=_read_bytes(model) / len(prompts))
    return replace(step, units=step.units * len(prompts), floor_seconds=floor)


def _writing(
    bench: Bench, model: nn.Module, judge: Transformer, prompt: list[int], run: Callable[[], list[int]]
) -> Contender:
    """Return a contender whose `run` returns new tokens, which the `judge` model checks."""

    def check(tokens: list[int]) -> list[Tensor]:
        if len(tokens) != bench.size.new_tokens:
            raise ValueError(f"it did not write {bench.size.new_tokens} tokens")
        return [_agreement(_logits(bench, judge, prompt + tokens)[len(prompt) - 1 : -1], tokens)]

    memory = partial(peak_bytes, bench.device, run, list(model.parameters()))
    return Contender(run, check, memory, bench.floor(moved=_read_bytes(model)), bench.size.new_tokens)


def _denoising(bench: Bench, model: Transformer, prompt: list[int], cache: str, compiled: bool) -> Contender:
    """Return a contender that unmasks one token a pass. Its first passes are checked."""
    own, count = copy.copy(model), bench.size.new_tokens
    settings = GenerateSettings(
        gen_length=count, block_length=bench.size.block, cache=cache, compile=compiled
    )

    def run() -> Denoising:
        return denoise(own, [prompt], settings)[0]

    def check(found: Denoising) -> list[Tensor]:
        if max(found.decided_at) != count:
            raise ValueError(f"it did not make {count} passes")
        commits = sorted(zip(found.decided_at, found.positions, found.tokens, strict=True))[:CHECKED_PASSES]
        canvas, logits = prompt + [model.config.mask_token_id or 0] * count, []
        for _, position, token in commits:
            logits.append(_logits(bench, model, canvas)[position].clone())
            canvas[position] = token
        return [_agreement(torch.stack(logits), [token for *_, token in commits])]

    return Contender(
        run, check, partial(peak_bytes, bench.device, run, list(model.parameters())), units=count
    )


@torch.no_grad()
def _logits(bench: Bench, model: Transformer, ids: list[int]) -> Tensor:
    return model(torch.tensor([ids], device=bench.device))[0]


def _agreement(logits: Tensor, tokens: list[int]) -> Tensor:
    """Return the mean of each token's logit over the highest. Raises if rounding cannot explain what it lacks."""
    chosen = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    agreement = (chosen.float() / logits.amax(1)).mean()
    if not agreement >= 1 - TOLERANCE:
        raise ValueError(
            f"its tokens differ from an uncached pass's, with {agreement:.0%} of the highest logit"
        )
    return agreement


def _random_prompt(model: Transformer, length: int) -> list[int]:
    return torch.randint(model.config.mask_token_id or model.config.vocab_size, (length,)).tolist()


def _read_bytes(model: nn.Module) -> int:
    """Return the bytes of the weights that one token reads: all but the embedding."""
    return held_bytes(weight for name, weight in model.named_parameters() if "embed_tokens" not in name)
