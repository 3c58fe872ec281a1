"""Autoregressive decoding of our transformer, with a KV cache."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from forge_lab.decoding.continuations import Continuation, PrefixCache
from forge_lab.decoding.graphs import warn_once
from forge_lab.decoding.layers import CompileTimer
from forge_lab.decoding.passes import Steps, copy_cache, kept_passes, obeys_mask
from forge_lab.decoding.reuse import foreign_modules, replays
from forge_lab.decoding.sampling import Sampler
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.models import KVCache, Transformer
from forge_lab.models.transformer import has_own_forward
from forge_lab.settings.generate import DrawSettings

CACHE_UNIT = 256  # a graph's cache is a multiple of this, so that texts of similar lengths share the graph
READ_EVERY = (
    8  # replayed steps between two reads of their tokens, since a read leaves the GPU idle for a moment
)
READ_EVERY_UNWATCHED = 64  # the same, without end tokens, stop strings or streaming


@torch.inference_mode()
def write(
    model: Transformer,
    rows: Sequence[Continuation],
    seeds: Sequence[int],
    settings: DrawSettings,
    prefix: PrefixCache | None,
    timer: CompileTimer,
) -> None:
    """Extend `rows`, as one batch, until each has ended. `prefix` needs a batch of one row."""
    if has_own_forward(model):
        for row, seed in zip(rows, seeds, strict=True):
            next_logits = through_forward(model, len(row.prompt) + row.limit)
            sampler = Sampler(settings, [seed], model.lm_head.weight.device)
            while not row.reason:
                row.extend(sampler(next_logits(row.prompt + row.tokens))[0].tolist())
        return
    graphed, batches = replays(model, settings), [(rows, seeds)]
    if (graphed or len(rows) > 1) and foreign_modules(model) and not obeys_mask(model):
        warn_once(
            "This model's attention ignores layout.mask, so it decodes one prompt at a time, without graphs."
        )
        graphed, batches = False, [([row], [seed]) for row, seed in zip(rows, seeds, strict=True)]
    for own_rows, own_seeds in batches:
        capacity = max(len(row.prompt) for row in own_rows) + max(row.limit for row in own_rows)
        capacity += -capacity % CACHE_UNIT if graphed else 0
        build = partial(Steps, model, capacity, rows=len(own_rows), graphed=graphed)
        purpose, tokens = (len(own_rows), capacity), len(own_rows) * capacity
        with kept_passes(model, purpose, tokens, build) if graphed else nullcontext(build()) as steps:
            sampler = Sampler(settings, own_seeds, steps.device)
            known, state = prefix.take(model, rows[0].prompt) if prefix else (0, None)
            with fast_cpu_matmul():  # only the prompts' products are large enough to gain from it
                logits = steps.begin([row.prompt for row in own_rows], known, state)
            del state
            _sample_and_step(steps, logits, own_rows, sampler, timer)
            if prefix:
                seen = (rows[0].prompt + rows[0].tokens)[:-1]
                prefix.put(model, seen, copy_cache(steps.cache, len(seen)))


def through_forward(model: Transformer, capacity: int) -> Callable[[list[int]], torch.Tensor]:
    """Return a function from a growing text to its next logits, through an overridden or hooked `forward`.

    If that uses no cache, each call gives it the full text.
    """
    cache, device = KVCache(model, 1, capacity), model.lm_head.weight.device
    parameters = inspect.signature(model.forward).parameters.values()
    options = (
        {"cache": cache} if any(p.name == "cache" or p.kind == p.VAR_KEYWORD for p in parameters) else {}
    )
    return lambda ids: model(torch.tensor([ids[cache.length :]], device=device), **options)[:, -1]


def _sample_and_step(
    steps: Steps, logits: torch.Tensor, rows: Sequence[Continuation], sampler: Sampler, timer: CompileTimer
) -> None:
    """Sample from `logits`, [rows, vocabulary], and run the next step, until every row has ended.

    Rows that have ended stay in the batch, so that its shapes stay the same. Their tokens are dropped.
    """
    watched = any(row.endings.possible or row.streams for row in rows)
    read_every = (READ_EVERY if watched else READ_EVERY_UNWATCHED) if steps.graphed else 1
    count, unread = max(row.limit for row in rows), []
    steps.use_compiled(timer.decision)
    for number in range(1, count + 1):
        unread.append(ids := sampler(logits))
        if len(unread) == read_every or number == count:
            for row, tokens in zip(rows, torch.cat(unread, dim=1).tolist(), strict=True):
                row.extend(tokens)
            timer.record(len(unread))
            if all(row.reason for row in rows):
                return
            steps.use_compiled(timer.decision)
            unread = []
        logits = steps.step(ids.clamp(min=0))  # NOT_FINITE is negative. It is reported at the next read
