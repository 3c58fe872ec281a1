"""Autoregressive decoding of a transformers model, through its own `generate`, which manages its cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forge_lab.decoding.continuations import Continuation, PrefixCache
from forge_lab.decoding.sampling import Sampler
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.kernels.transformers_calls import use_equal_strides, without_hub_kernels
from forge_lab.models.causal import CausalModel, quietly
from forge_lab.settings.generate import DrawSettings


@torch.no_grad()
def write(
    model: CausalModel,
    rows: Sequence[Continuation],
    seeds: Sequence[int],
    settings: DrawSettings,
    prefix: PrefixCache | None,
) -> None:
    """Extend `rows`, as one batch, until each has ended. `prefix` needs a batch of one row."""
    if len({row.limit for row in rows}) > 1:  # transformers would run the longer prompts past the context
        for limit in {row.limit for row in rows}:
            same = [i for i, row in enumerate(rows) if row.limit == limit]
            write(model, [rows[i] for i in same], [seeds[i] for i in same], settings, None)
        return
    sampler, unread = Sampler(settings, seeds, model.network.device), []

    def force_sampled_token(_: Tensor, logits: Tensor) -> Tensor:
        unread.append(drawn := sampler(logits))
        return torch.full_like(logits, -torch.inf).scatter(
            -1, drawn.clamp(min=0), 0.0
        )  # NOT_FINITE is negative

    def extend_and_check_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        for row, tokens in zip(rows, unread.pop().tolist(), strict=True):
            row.extend(tokens)
        return torch.tensor([row.reason is not None for row in rows], device=ids.device)

    known, cache = prefix.take(model, rows[0].prompt) if prefix else (0, None)
    if cache is not None and (surplus := cache.get_seq_length() - known):
        cache.crop(-surplus)
    output = call_generate(
        model,
        [row.prompt for row in rows],
        rows[0].limit,
        logits_processor=[force_sampled_token],
        stopping_criteria=[extend_and_check_ended],
        **({"past_key_values": cache} if known else {}),
    )
    with quietly():  # newer releases advise another name for the cache
        cache = output.past_key_values
    if prefix and _can_be_cropped(cache):
        prefix.put(model, (rows[0].prompt + rows[0].tokens)[:-1], cache)


def call_generate(model: CausalModel, prompts: Sequence[list[int]], count: int, **options: Any) -> Any:
    """Have transformers add up to `count` greedy tokens to the prompts, and return its output."""
    from transformers import GenerationConfig

    network, width = model.network, max(map(len, prompts))

    def padded(rows: Sequence[list[int]]) -> Tensor:
        return torch.tensor([[0] * (width - len(ids)) + ids for ids in rows], device=network.device)

    use_equal_strides()
    # A model's stored config may ask for sampling or a repetition penalty, which would spoil copied code.
    owner = model.unwrapped
    stored, training = owner.generation_config, model.training
    owner.generation_config = GenerationConfig(
        max_new_tokens=count, do_sample=False, pad_token_id=0, use_cache=True, return_dict_in_generate=True
    )
    try:
        model.eval()
        with quietly(), without_hub_kernels(), fast_cpu_matmul():
            mask = padded([[1] * len(prompt) for prompt in prompts])
            return network.generate(input_ids=padded(prompts), attention_mask=mask, **options)
    finally:
        owner.generation_config = stored
        model.train(training)


def _can_be_cropped(cache: Any) -> bool:
    """Return whether the cache can be cut back to a prefix. A sliding window or a recurrent state cannot."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    return type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)
