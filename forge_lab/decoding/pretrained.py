"""Autoregressive decoding of a transformers model, through its own `generate`, which manages its cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forge_lab.decoding.continuations import Continuation, PrefixCache
from forge_lab.decoding.sampling import NOT_FINITE, Sampler
from forge_lab.errors import ForgeError
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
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
    from transformers import GenerationConfig

    if len({row.limit for row in rows}) > 1:  # transformers would run the longer prompts past the context
        for limit in {row.limit for row in rows}:
            same = [i for i, row in enumerate(rows) if row.limit == limit]
            write(model, [rows[i] for i in same], [seeds[i] for i in same], settings, None)
        return
    network, width = model.network, max(len(row.prompt) for row in rows)
    sampler = Sampler(settings, seeds, network.device)

    def force_sampled_token(_: Tensor, logits: Tensor) -> Tensor:
        if (drawn := sampler(logits)).min() == NOT_FINITE:
            raise ForgeError("The model's logits are not finite. Use another checkpoint.")
        return torch.full_like(logits, -torch.inf).scatter(-1, drawn, 0.0)

    def extend_and_check_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        for row, tokens in zip(rows, ids[:, width:].tolist(), strict=True):
            row.extend(tokens[len(row.tokens) :])
        return torch.tensor([row.reason is not None for row in rows], device=ids.device)

    def padded(prompts: Sequence[list[int]]) -> Tensor:
        return torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=network.device)

    known, cache = prefix.take(model, rows[0].prompt) if prefix else (0, None)
    if cache is not None and (surplus := cache.get_seq_length() - known):
        cache.crop(-surplus)
    # A model's stored config may ask for sampling or a repetition penalty, which would spoil copied code.
    owner = model.unwrapped
    stored, training = owner.generation_config, model.training
    owner.generation_config = GenerationConfig(
        max_new_tokens=rows[0].limit,
        do_sample=False,
        pad_token_id=0,
        use_cache=True,
        return_dict_in_generate=True,
    )
    try:
        model.eval()
        with quietly(), fast_cpu_matmul():
            output = network.generate(
                input_ids=padded([row.prompt for row in rows]),
                attention_mask=padded([[1] * len(row.prompt) for row in rows]),
                logits_processor=[force_sampled_token] if settings.temperature else [],
                stopping_criteria=[extend_and_check_ended],
                **({"past_key_values": cache} if known else {}),
            )
    finally:
        owner.generation_config = stored
        model.train(training)
    if prefix and _can_be_cropped(output.past_key_values):
        prefix.put(model, (rows[0].prompt + rows[0].tokens)[:-1], output.past_key_values)


def _can_be_cropped(cache: Any) -> bool:
    """Return whether the cache can be cut back to a prefix. A sliding window or a recurrent state cannot."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    return type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)
