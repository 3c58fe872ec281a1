"""Masked diffusion decoding: each pass proposes a token for every mask of a block, and commits some of them.

One sampler serves both kinds of model. With full attention, a pass computes every position, unless an approximate
cache is chosen. With block attention, it computes the open blocks and any that have just been finished.

The "canvas" is the batch's ids on the device, [rows, tokens], in which masks are replaced as tokens are committed.
This file runs the passes over the batch, and diffusion_row.py decides what each row commits.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forge_lab.decoding.autoregressive import CACHE_UNIT, READ_EVERY
from forge_lab.decoding.checks import checked, decodes_together
from forge_lab.decoding.continuations import (
    Endings,
    PrefixCache,
)
from forge_lab.decoding.diffusion_row import Denoising as Denoising
from forge_lab.decoding.diffusion_row import Row
from forge_lab.decoding.layers import CompileTimer
from forge_lab.decoding.passes import Passes, approximates, copy_cache, kept_passes, restore_cache
from forge_lab.decoding.reuse import replays
from forge_lab.errors import ForgeError
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.models import KVCache, Transformer
from forge_lab.models.transformer import has_own_forward
from forge_lab.settings import GenerateSettings


def denoise(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    settings: GenerateSettings,
    *,
    end_ids: Collection[int] = (),
    seeds: Sequence[int] | None = None,
) -> list[Denoising]:
    """Fill the masks in each prompt, and `gen_length` more after it. Batching does not change a prompt's result.

    Args:
        model: A diffusion model, with full or block attention.
        prompts: Lists of ids, which may hold the model's mask token.
        settings: The length, the rule for committing tokens, and the cache.
        end_ids: Tokens that end a row. One counts after the last given token, once no mask is left before it.
        seeds: One for each prompt, in place of `settings.seed`.
    """
    seeds = [settings.seed] * len(prompts) if seeds is None else seeds
    return fill_masks(model, prompts, settings, Endings(end_ids), seeds)


@torch.inference_mode()
def fill_masks(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    settings: GenerateSettings,
    endings: Endings,
    seeds: Sequence[int],
    on_text: Callable[[str], Any] | None = None,
    prefix: PrefixCache | None = None,
) -> list[Denoising]:
    """Do the work of `denoise`, with stop strings and text.

    `on_text` and `prefix` are for a single prompt. `on_text` gets each piece of text once no mask is left before it.
    `prefix` keeps a block model's finished blocks for the next call.
    """
    if not model.config.bidirectional:
        raise ForgeError("This model is autoregressive. Use generate, or train with objective=diffusion.")
    with using_block_size(model, settings.block_size):
        _check_settings(model, settings)
        config, device = model.config, model.lm_head.weight.device
        seeded = zip(prompts, seeds, strict=True)
        rows = [Row(prompt, config, settings, endings, seed, device, on_text) for prompt, seed in seeded]
        if not rows:
            return []
        # Guidance doubles the batch: after the rows come their copies with every given token masked.
        unprompted = [[row.mask_id] * len(row.ids) for row in rows] if settings.cfg_scale else []
        canvases = [row.ids for row in rows] + unprompted
        lengths = tuple(map(len, canvases))
        # cuDNN would plan anew for every shape.
        back_ends = (
            without_cudnn_attention if config.block_size or settings.cache == "prefix" else nullcontext
        )
        with back_ends():
            settings = checked(model, settings, len(canvases))
        if len(prompts) > 1 and not decodes_together(model, settings, prompts, settings.gen_length):
            pairs = zip(prompts, seeds, strict=True)
            return [fill_masks(model, [prompt], settings, endings, [seed])[0] for prompt, seed in pairs]
        graphed = replays(model, settings)
        # Extra length changes none of a block model's tokens, and lets other prompts share the graphs.
        if config.block_size and graphed:
            spare = -max(lengths) % CACHE_UNIT
            lengths = (min(max(lengths) + spare, config.max_position_embeddings),) * len(lengths)
        build = partial(Passes, model, lengths, settings)
        purpose, tokens = (lengths, settings.cache, settings.open_blocks), len(lengths) * max(lengths)
        with (
            back_ends(),
            kept_passes(model, purpose, tokens, build) if graphed else nullcontext(build()) as passes,
        ):
            # The keys of guidance's masked copy depend on where the prompt ends, so they cannot be reused.
            reusable = passes.cache if config.block_size and not settings.cfg_scale else None
            if prefix and reusable:
                _restore_blocks(prefix, model, rows[0], reusable)
            _fill(rows, passes.canvas(canvases), passes, model, settings)
            results = [row.result() for row in rows]  # raises on a NaN, so that such a cache is not kept
            if prefix and reusable:
                finished = rows[0].ids[: rows[0].stored]
                prefix.put(model, finished, (config.block_size, copy_cache(reusable, len(finished))))
            return results


def _restore_blocks(prefix: PrefixCache, model: Transformer, row: Row, cache: KVCache) -> None:
    """Copy into `cache` the complete blocks that the row's prompt shares with the last call's text."""
    known, state = prefix.take(model, row.ids[: row.masks[0]])
    if known and state[0] == model.config.block_size:
        row.stored = known - known % state[0]
        restore_cache(cache, state[1], row.stored)
    prefix.reused = row.stored


def _fill(
    rows: list[Row], canvas: Tensor, passes: Passes, model: Transformer, settings: GenerateSettings
) -> None:
    """Run passes until every row is done. Tokens are chosen on the device, and read back every few passes."""
    copies, approximate = len(canvas) // len(rows), approximates(model, settings)
    # A threshold or a factor reads the result after each pass anyway.
    adaptive = settings.threshold is not None or settings.factor is not None
    read_every, unread = READ_EVERY if passes.graphed and not adaptive else 1, 0
    most_passes = max(sum(block.steps for block in row.waiting) for row in rows)
    timer = CompileTimer(settings, most_passes, may_end_early=adaptive or rows[0].endings.possible)
    # All `dual` windows are made as wide as the widest, so that one graph serves them.
    narrowest = (
        max(len(row.dual_window(b.positions)) for row in rows for b in row.waiting)
        if settings.cache == "dual"
        else 1
    )

    while not all(row.done for row in rows):
        # An approximate cache is refreshed for the whole batch at once, so its rows begin their blocks together.
        refresh = approximate and not any(row.open for row in rows)
        if refresh or not approximate:
            for row in rows:
                row.open_blocks()
        passes.use_compiled(timer.decision)
        whole = refresh or passes.cache is None
        if whole:
            hidden = passes.whole(canvas)
        else:
            windows = [row.window() for row in rows]
            hidden = passes.window(canvas, windows * copies, max(narrowest, *map(len, windows)))

        working = [number for number, row in enumerate(rows) if row.open]
        opened = []  # only the open masks reach the head, which is the largest matrix of the model
        for number in working:
            places = rows[number].predicting_positions()
            columns = places if whole else torch.searchsorted(passes.positions[number], places)
            opened.append(hidden[number :: len(rows)].index_select(1, columns))
        logits = passes.head(torch.cat(opened, dim=1)).float()
        guided = logits[1] + (settings.cfg_scale + 1) * (logits[0] - logits[1]) if copies > 1 else logits[0]
        for number, own in zip(working, guided.split([each.shape[1] for each in opened]), strict=True):
            rows[number].step(own, canvas[number :: len(rows)])

        unread += 1
        if unread == read_every or all(row.done for row in rows):
            start, end = min(row.settled for row in rows), max(row.reach for row in rows)
            for row, ids in zip(rows, canvas[: len(rows), start:end].tolist(), strict=True):
                row.read(ids[row.settled - start :])
            timer.record(unread)
            unread = 0


def _check_settings(model: Transformer, settings: GenerateSettings) -> None:
    size = model.config.block_size
    if size and settings.cache == "dual":
        raise ForgeError("The dual cache is approximate, and a block model's own is exact. Leave cache out.")
    if size and settings.given().get("block_length", size) > size:
        raise ForgeError(
            f"block_length ({settings.block_length:,}) exceeds this model's blocks of {size:,}. Leave it out, and "
            "set open_blocks to work on several, or block_size if the model was trained with another size."
        )
    if approximates(model, settings) and has_own_forward(model):
        raise ForgeError(
            f"The {settings.cache} cache would skip this model's own forward or hook. Leave cache out."
        )
    if settings.open_blocks > 1 and approximates(model, settings):
        raise ForgeError(
            f"The {settings.cache} cache serves one block at a time. Leave out cache or open_blocks."
        )


@contextmanager
def using_block_size(model: Transformer, size: int | None) -> Iterator[None]:
    """Override the model's block size inside this context. 0 is full attention, and None changes nothing."""
    own = model.config.block_size
    if size is None or (size or None) == own:
        yield
        return
    model.update_config(block_size=size or None)
    try:
        yield
    finally:
        model.update_config(block_size=own)
