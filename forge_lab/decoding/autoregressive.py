"""Next-token decoding. `run` makes the passes with any kind of model, and `extend` samples from their logits."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from forge_lab.decoding.continuations import Continuation, Generation, PrefixCache
from forge_lab.decoding.graphs import replays
from forge_lab.decoding.passes import Steps
from forge_lab.decoding.sampling import Sampler
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.kernels.transformers_calls import use_equal_strides, without_hub_kernels
from forge_lab.models import LanguageModel, Transformer
from forge_lab.models.causal import quietly
from forge_lab.models.logits import states_and_head
from forge_lab.settings import GenerateSettings

# Maps each row's next logits, [rows, vocabulary], to its next id, [rows, 1], or to None, which ends the passes.
Choose = Callable[[Tensor], Tensor | None]
READ_EVERY = 8  # replayed passes between two reads of their tokens. A read leaves the GPU idle for a moment
READ_EVERY_UNWATCHED = 64  # the same, without end tokens, stop strings or streaming


def extend(
    model: LanguageModel,
    rows: Sequence[Continuation],
    settings: GenerateSettings,
    prefix: PrefixCache | None,
    *,
    plain: bool,
) -> list[Generation]:
    """Extend `rows`, the longest prompt first, until each has ended. `prefix` and `plain` need a single row."""
    # transformers gives all rows as many passes, which would take the longer prompts past the context.
    for _, batch in groupby(rows, lambda row: isinstance(model, Transformer) or row.limit):
        _sample(model, list(batch), settings, prefix, plain)
    return [row.result() for row in rows]


def _sample(
    model: LanguageModel,
    rows: list[Continuation],
    settings: GenerateSettings,
    prefix: PrefixCache | None,
    plain: bool,
) -> None:
    """Sample one batch. Rows that have ended stay in it, so that its shapes stay, and their tokens are dropped."""
    if not (count := max(row.limit for row in rows)):
        return
    sampler = Sampler(settings, [row.seed for row in rows], model.device)
    watched = any(row.is_watched for row in rows)
    graphed = not plain and replays(model, settings)
    read_every = (READ_EVERY if watched else READ_EVERY_UNWATCHED) if graphed else 1
    drawn, unread = 0, list[Tensor]()

    def choose(logits: Tensor) -> Tensor | None:
        nonlocal drawn
        unread.append(ids := sampler(logits))
        drawn += 1
        if len(unread) == read_every or drawn == count:
            for row, tokens in zip(rows, torch.cat(unread, dim=1).tolist(), strict=True):
                row.extend(tokens)
            unread.clear()
        # NOT_FINITE is negative. It is reported when it is read.
        return None if all(row.reason for row in rows) else ids.clamp(min=0)

    run(model, [row.prompt for row in rows], count, choose, settings, plain=plain, prefix=prefix, reuse=True)
    if prefix:
        prefix.tokens += rows[0].tokens[:-1]  # no pass was given the last one


def run(
    model: LanguageModel,
    prompts: Sequence[list[int]],
    count: int,
    choose: Choose,
    settings: GenerateSettings,
    *,
    plain: bool = False,
    prefix: PrefixCache | None = None,
    reuse: bool = False,
) -> None:
    """Run a pass over the prompts, and then one over each token that `choose` picks, until it returns None.

    Args:
        model: Our transformer or one of transformers' or, with `plain`, any model.
        prompts: Lists of ids. `plain` and `prefix` need a single one.
        count: The most passes that `choose` will ask for.
        choose: Is called with the logits of each pass.
        settings: Whether to replay graphs, and to compile.
        plain: Use no cache, and give each pass the whole text.
        prefix: Supplies the keys and values of the prompt's start, and then stores those of this call.
        reuse: Use the graphs of the model's last call, and keep these for the next. A check captures its own.
    """
    with without_cudnn_attention():  # cuDNN would plan anew for every length
        if plain:
            _run_plainly(model, prompts[0], choose)
        elif isinstance(model, Transformer):
            steps = Steps(model, len(prompts), max(map(len, prompts)) + count, settings, reuse=reuse)
            _run_steps(steps, prompts, choose, prefix)
            steps.keep()
        else:
            _run_transformers(model, prompts, count, choose, prefix)


def _run_plainly(model: LanguageModel, prompt: list[int], choose: Choose) -> None:
    ids = torch.tensor([prompt], device=model.device)
    while True:
        states, head = states_and_head(model, ids)
        if (chosen := choose(head(states[:, -1]))) is None:
            return
        ids = torch.cat([ids, chosen], dim=1)


def _run_steps(
    steps: Steps, prompts: Sequence[list[int]], choose: Choose, prefix: PrefixCache | None
) -> None:
    known, stored = prefix.take(steps.model, prompts[0]) if prefix else (0, None)
    with fast_cpu_matmul():  # only the prompts' products are large enough to gain from it
        logits = steps.begin(prompts, known, stored)
    del stored
    length = len(prompts[0])
    while (ids := choose(logits)) is not None:
        logits, length = steps.step(ids), length + 1
    if prefix:
        prefix.put(steps.model, prompts[0], steps.copy_cache(length))


def _run_transformers(
    model: Any, prompts: Sequence[list[int]], count: int, choose: Choose, prefix: PrefixCache | None
) -> None:
    """Run the model's own `generate`, which knows its cache, and force the tokens that `choose` picks."""
    from transformers import GenerationConfig
    from transformers.cache_utils import DynamicCache, DynamicLayer

    width, ended = max(map(len, prompts)), False

    def padded(rows: Sequence[list[int]]) -> Tensor:
        return torch.tensor([[0] * (width - len(ids)) + ids for ids in rows], device=model.device)

    def force_choice(_: Tensor, logits: Tensor) -> Tensor:
        nonlocal ended
        if ended or (ids := choose(logits)) is None:
            ended = True
            return logits
        return torch.full_like(logits, -torch.inf).scatter(-1, ids, 0.0)

    known, cache = prefix.take(model, prompts[0]) if prefix else (0, None)
    if cache is not None and (surplus := cache.get_seq_length() - known):
        cache.crop(-surplus)
    use_equal_strides()
    # A model's stored config may ask for sampling or a repetition penalty, which would spoil copied code.
    stored = model.unwrapped.generation_config
    model.unwrapped.generation_config = GenerationConfig(
        max_new_tokens=count, do_sample=False, pad_token_id=0, use_cache=True, return_dict_in_generate=True
    )
    try:
        with quietly(), without_hub_kernels(), fast_cpu_matmul():
            cache = model.network.generate(
                input_ids=padded(prompts),
                attention_mask=padded([[1] * len(prompt) for prompt in prompts]),
                logits_processor=[force_choice],
                stopping_criteria=[lambda ids, *_, **__: torch.full((len(ids),), ended, device=ids.device)],
                **({"past_key_values": cache} if known else {}),
            ).past_key_values
    finally:
        model.unwrapped.generation_config = stored
    # A sliding window or a recurrent state cannot be cut back to a prefix.
    if prefix and type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers):
        prefix.put(model, prompts[0], cache)
