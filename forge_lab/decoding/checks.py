"""Checks of decoding: a batch against each of its rows alone, and cached passes against an uncached one in fp32."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from forge_lab import selfcheck
from forge_lab.decoding import autoregressive, layers, pretrained
from forge_lab.decoding.batching import LAST, is_standard, rows_are_independent
from forge_lab.decoding.graphs import EAGER_CALLS
from forge_lab.decoding.passes import Passes, Steps, obeys_mask
from forge_lab.decoding.reuse import foreign_modules, replays
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.kernels.switch import autocast_type
from forge_lab.models import Transformer
from forge_lab.models.causal import CausalModel
from forge_lab.models.transformer import has_own_forward
from forge_lab.selfcheck import COMPILING, GRAPHS, Stages, Trial, logit_results
from forge_lab.settings import GenerateSettings

Rows = list[list[int]]
LENGTH = 128  # of a row: several of the blocks of keys that attention kernels work in
STEPS = EAGER_CALLS + 4  # so that the last ones are replayed
SAMPLES = 3
COMPARED_ROWS = 2
FURTHEST = 4096  # new tokens that `decodes_together` allows for. Few texts reach a larger `gen_length`


def decodes_together(
    model: Transformer | CausalModel,
    settings: GenerateSettings,
    prompts: Sequence[Sequence[int]],
    gen_length: int,
) -> bool:
    """Return whether each of these prompts gets in a batch what it gets alone."""
    if is_standard(model):
        return True
    decode: Any
    if isinstance(model, CausalModel):
        decode, context, block = _through_transformers, model.context, None
    elif has_own_forward(model):  # it takes no padding mask
        return False
    else:
        decode = _passes if model.config.bidirectional else _steps
        context, block = model.config.max_position_embeddings, model.config.block_size
    longest = min(max(map(len, prompts)) + min(gen_length, FURTHEST), context)
    eager = settings.replace(graph=False, compile=False)
    with (
        torch.inference_mode() if isinstance(model, Transformer) else torch.no_grad(),
        without_cudnn_attention(),
    ):
        return rows_are_independent(
            model, lambda rows: decode(model, rows, block or LAST, eager), longest, block
        )


def checked(model: Transformer | CausalModel, settings: GenerateSettings, rows: int) -> GenerateSettings:
    """Check the path that decodes batches of `rows` prompts. Return the settings without the stages that failed."""
    weight = next(model.parameters())
    if not (rows and selfcheck.is_checked(weight.device)):
        return settings
    decode: Any  # from the model and rows to the logits of each row's last positions
    if isinstance(model, CausalModel):
        decode, graphed, custom = _through_transformers, False, True
    else:
        graphed, custom = replays(model, settings), has_own_forward(model) or bool(foreign_modules(model))
        decode = (
            _passes if model.config.bidirectional else _through_forward if has_own_forward(model) else _steps
        )
        rows = 1 if has_own_forward(model) else rows
    # Only a next-token step's compiled code also serves the job, whose batch size it must then have.
    compiled = graphed and bool(settings.compile) and decode is _steps
    rows = rows if compiled else min(rows, COMPARED_ROWS)

    def fast(ids: Rows, count: int, off: Stages) -> dict[str, Tensor]:
        chosen = settings.replace(
            graph=graphed and GRAPHS not in off, compile=compiled and COMPILING not in off
        )
        return logit_results(decode(model, ids, count, chosen)[-COMPARED_ROWS:])

    def trials() -> list[Trial]:
        samples = [_random_rows(model, rows, seed) for seed in range(SAMPLES)]
        found = [Trial(partial(fast, *sample), partial(_uncached, model, *sample)) for sample in samples]
        if custom:  # its cache need not be exact, so it may agree with the same calls in fp32 instead
            found.append(Trial(found[0].fast, partial(found[0].fast, frozenset({GRAPHS}))))
        return found

    shape = (rows, decode.__name__, settings.cache, settings.open_blocks, autocast_type(weight))
    with torch.inference_mode() if isinstance(model, Transformer) else torch.no_grad():
        own_stages = [GRAPHS] * graphed + [COMPILING] * compiled
        off = selfcheck.check("decoding", model, shape, trials, own_stages=own_stages)
    if COMPILING in off:
        layers.distrust_compiled_layers()
    return settings.replace(graph=False) if GRAPHS in off else settings


def _random_rows(model: Transformer | CausalModel, count: int, seed: int) -> tuple[Rows, int]:
    """Return rows of two lengths, so that their masks differ, and how many last positions to compare."""
    if isinstance(model, CausalModel):
        vocab_size, context, block = model.vocab_size, model.context, None
    else:
        config = model.config
        vocab_size, context, block = config.vocab_size, config.max_position_embeddings, config.block_size
    unit = min(block or STEPS + 1, context if block else max(context // 4, 1))
    longest = min(max(LENGTH // unit, 2), context // unit) * unit
    ids = torch.randint(
        vocab_size, (count, longest), generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    lengths = cycle((longest, max(longest // unit // 2, 1) * unit))
    return [row[:length] for row, length in zip(ids.tolist(), lengths, strict=False)], unit


def _uncached(model: Transformer | CausalModel, rows: Rows, count: int) -> dict[str, Tensor]:
    device, rows = next(model.parameters()).device, rows[-COMPARED_ROWS:]
    if isinstance(model, CausalModel):
        model.eval()  # as when it decodes. The comparison restores its mode
    return logit_results(torch.cat([model(torch.tensor([row], device=device))[:, -count:] for row in rows]))


def _steps(model: Transformer, rows: Rows, count: int, settings: GenerateSettings) -> Tensor:
    together = not foreign_modules(model) or obeys_mask(model)
    graphed, found = together and settings.graph, []
    for batch in [rows] if together else [[row] for row in rows]:
        steps = Steps(
            model,
            autoregressive.CACHE_UNIT if graphed else max(map(len, batch)),
            graphed=graphed,
            rows=len(batch),
        )
        steps.use_compiled(settings.compile)
        logits = [steps.begin([row[: len(row) - count + 1] for row in batch])]
        last = torch.tensor([row[-count:] for row in batch], device=steps.device)
        logits += [steps.step(last[:, [number]]).clone() for number in range(1, count)]
        found.append(torch.stack(logits, dim=1))
    return torch.cat(found)


def _through_forward(model: Transformer, rows: Rows, count: int, _: GenerateSettings) -> Tensor:
    [row] = rows
    next_logits = autoregressive.through_forward(model, len(row))
    return torch.stack([next_logits(row[:end]) for end in range(len(row) - count + 1, len(row) + 1)], dim=1)


def _through_transformers(model: CausalModel, rows: Rows, count: int, _: GenerateSettings) -> Tensor:
    found: list[Tensor] = []

    def record_and_force(_: Tensor, logits: Tensor) -> Tensor:
        found.append(logits)
        ids = torch.tensor([[row[len(found) - count]] for row in rows], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter(-1, ids, 0.0)

    prompts = [row[: len(row) - count + 1] for row in rows]
    pretrained.call_generate(model, prompts, count, logits_processor=[record_and_force])
    return torch.stack(found, dim=1)


def _passes(model: Transformer, rows: Rows, count: int, settings: GenerateSettings) -> Tensor:
    """Fill the cache, and recompute the last positions. An approximate cache is exact while no token changes."""
    lengths = [len(row) for row in rows]
    passes = Passes(model, lengths, settings)
    passes.use_compiled(False)
    canvas, windows = passes.canvas(rows), [range(length - count, length) for length in lengths]
    if passes.cache and model.config.block_size:
        passes.window(canvas, [range(length) for length in lengths], max(lengths))
    elif passes.cache:
        passes.whole(canvas)
    for _ in range(EAGER_CALLS + 1 if passes.graphed else 1):
        hidden = passes.window(canvas, windows, count) if passes.cache else passes.whole(canvas)
    starts = [0 if passes.cache else window.start for window in windows]
    return passes.head(
        torch.stack([row[start : start + count] for row, start in zip(hidden, starts, strict=True)])
    )
