"""Masked diffusion: each pass proposes a token for every mask of a block, and some are committed for good."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from forge_lab.decoding.autoregressive import READ_EVERY
from forge_lab.decoding.commits import commit_count, plan_blocks
from forge_lab.decoding.continuations import Generation, check_prompt
from forge_lab.decoding.layers import CompileTimer
from forge_lab.decoding.passes import Passes, kept_passes
from forge_lab.decoding.reuse import replays
from forge_lab.decoding.sampling import draw
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig, Transformer
from forge_lab.settings import GenerateSettings


@dataclass(frozen=True, kw_only=True)
class Denoising(Generation):
    """A generation and its history. `tokens` fill the masks from left to right; each list has one entry a token."""

    positions: list[int]  # counted from the start of the prompt
    decided_at: list[int]  # the pass that committed it, counted from 1
    confidences: list[float]  # its untempered probability in that pass

    def filled(self, prompt: Sequence[int]) -> list[int]:
        """The prompt with its masks filled, and the new tokens after it."""
        ids = dict(enumerate(prompt)) | dict(zip(self.positions, self.tokens, strict=True))
        return list(ids.values())


@torch.inference_mode()
def denoise(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    settings: GenerateSettings,
    *,
    end_ids: Collection[int] = (),
    seeds: Sequence[int] | None = None,
) -> list[Denoising]:
    """Fill the masks in each prompt, and `gen_length` more after it. A row gets what it would get alone.

    One of `end_ids` after the last given token ends a row, as soon as no mask is left before it.
    `seeds` holds one for each prompt, in place of `settings.seed`.
    """
    if not model.config.bidirectional:
        raise ForgeError("This model is autoregressive. Use generate, or train with objective=diffusion.")
    device = model.lm_head.weight.device
    seeded = zip(prompts, [settings.seed] * len(prompts) if seeds is None else seeds, strict=True)
    rows = [_Row(prompt, model.config, settings, end_ids, seed, device) for prompt, seed in seeded]
    if not rows:
        return []
    # Guidance doubles the batch: after the rows come their copies with every given token masked.
    unprompted = [[row.mask_id] * len(row.ids) for row in rows] if settings.cfg_scale else []
    canvases = [row.ids for row in rows] + unprompted
    lengths = tuple(map(len, canvases))
    build = partial(Passes, model, lengths, settings)
    purpose, tokens = (lengths, settings.cache), len(lengths) * max(lengths)
    with (
        kept_passes(model, purpose, tokens, build)
        if replays(model, settings)
        else nullcontext(build()) as passes
    ):
        _fill(rows, passes.canvas(canvases), passes, model.lm_head, settings)
    return [row.result() for row in rows]


def _fill(
    rows: list[_Row], canvas: Tensor, passes: Passes, head: nn.Module, settings: GenerateSettings
) -> None:
    """Run passes until every row is done. Their choices are made on the device, and read back now and then."""
    copies = len(canvas) // len(rows)
    widest_block = max(len(row.blocks[0].positions) for row in rows)
    adaptive = settings.threshold is not None or settings.factor is not None  # each pass then reads anyway
    read_every, unread = READ_EVERY if passes.graphed and not adaptive else 1, 0
    most_passes = max(sum(block.steps for block in row.blocks) for row in rows)
    timer = CompileTimer(settings, most_passes, may_end_early=adaptive or len(rows[0].end_ids) > 0)

    while not all(row.done for row in rows):
        windows = [row.begin_block() for row in rows]
        width = widest_block if settings.cache == "dual" else max(map(len, windows))
        cached = False
        while working := [number for number, row in enumerate(rows) if len(row.open)]:
            passes.use_compiled(timer.decision)
            hidden = passes.window(canvas, windows * copies, width) if cached else passes.whole(canvas)
            opened = []  # only the open masks reach the head, which is the largest matrix of the model
            for number in working:
                places = rows[number].open
                columns = torch.searchsorted(passes.positions[number], places) if cached else places
                opened.append(hidden[number :: len(rows)].index_select(1, columns))
            logits = head(torch.cat(opened, dim=1)).float()
            guided = (
                logits[1] + (settings.cfg_scale + 1) * (logits[0] - logits[1]) if copies > 1 else logits[0]
            )
            for number, own in zip(working, guided.split([len(rows[n].open) for n in working]), strict=True):
                rows[number].step(own, canvas[number :: len(rows)])
            cached, unread = settings.cache != "none", unread + 1
            if unread == read_every or all(row.done for row in rows):
                for row, ids in zip(rows, canvas.tolist(), strict=False):
                    row.look_for_end(ids)
                timer.record(unread)
                unread = 0


class _Row:
    """One prompt's progress. It has its own generator and counts its own passes, so a batch changes nothing."""

    def __init__(
        self,
        prompt: Sequence[int],
        config: ModelConfig,
        settings: GenerateSettings,
        end_ids: Collection[int],
        seed: int,
        device: torch.device,
    ) -> None:
        assert config.mask_token_id is not None
        self.config, self.settings, self.end_ids = config, settings, end_ids
        self.mask_id = config.mask_token_id
        self.appended = _masks_to_append(prompt, config, settings)
        self.ids = [*map(int, prompt), *[self.mask_id] * self.appended]  # as last read from the device
        self.masks = [position for position, token in enumerate(self.ids) if token == self.mask_id]
        if not self.masks:
            raise ForgeError("There is nothing to fill. Put masks in the prompt, or set gen_length above 0.")
        self.tail = 1 + max((i for i, token in enumerate(self.ids) if token != self.mask_id), default=-1)
        self.blocks = plan_blocks(self.masks, settings)
        self.generator = torch.Generator(device).manual_seed(seed)
        self.open = torch.zeros(0, dtype=torch.int64, device=device)  # the current block's masks, in order
        self.decided_at = self.open.new_zeros(len(self.ids))
        self.confidences = self.open.new_zeros(len(self.ids), dtype=torch.float64)
        self.passes = self.steps_left = 0
        self.end: int | None = None

    @property
    def done(self) -> bool:
        return self.end is not None or not (len(self.open) or self.blocks)

    def begin_block(self) -> Sequence[int]:
        """Open the next block, and return the positions that a cached pass recomputes for it."""
        if self.done:
            return [0]  # it stays in the batch, to keep the shapes
        positions, self.steps_left = self.blocks.pop(0)
        self.open = self.open.new_tensor(positions)
        return positions if self.settings.cache == "dual" else range(positions[0], len(self.ids))

    def step(self, logits: Tensor, canvas: Tensor) -> None:
        """Commit some open masks, given their logits, to `canvas`: the row's ids, and its copy under guidance."""
        tokens, confidences = self._propose(logits)
        ranks = confidences
        if self.settings.remasking == "random":
            ranks = torch.rand(len(tokens), generator=self.generator, device=logits.device)
        order = ranks.argsort(descending=True, stable=True)
        count = commit_count(confidences, self.steps_left, self.settings)
        chosen, places = order[:count], self.open[order[:count]]
        self.passes, self.steps_left = self.passes + 1, self.steps_left - 1
        canvas[:, places] = tokens[chosen]
        self.confidences[places] = confidences[chosen]
        self.decided_at.index_fill_(0, places, self.passes)
        self.open = self.open[order[count:]].sort().values

    def look_for_end(self, ids: list[int]) -> None:
        """Take the ids that were read from the device, and stop if an end token has no mask before it."""
        self.ids = ids = ids[: len(self.ids)]
        settled = range(self.tail, ids.index(self.mask_id) if self.mask_id in ids else len(ids))
        self.end = next((position for position in settled if ids[position] in self.end_ids), None)
        if self.end is not None:
            self.open = self.open[:0]

    def _propose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each open mask, and its probability. That is summed in fp64: in fp32, many would tie at 1."""
        weights = (logits - logits.amax(-1, keepdim=True)).exp_()
        logits[:, self.mask_id] = logits[:, self.config.vocab_size :] = -math.inf
        tokens = draw(logits, self.settings.temperature, self.settings.top_p, self.generator)
        return tokens[:, 0], weights.gather(-1, tokens)[:, 0] / weights.sum(-1, dtype=torch.float64)

    def result(self) -> Denoising:
        positions = [position for position in self.masks if self.end is None or position <= self.end]
        reason: Literal["gen_length", "context"] = "gen_length"
        if self.appended < self.settings.gen_length:
            reason = "context"
        decided_at, confidences = (
            values[positions].tolist() for values in (self.decided_at, self.confidences)
        )
        if not all(map(math.isfinite, confidences)):
            raise ForgeError(
                "The model's logits are not finite. Use another checkpoint, or a lower cfg_scale."
            )
        return Denoising(
            [self.ids[position] for position in positions],
            max(decided_at),  # passes made after the end was settled, and before it was read, do not count
            reason if self.end is None else "end",
            positions=positions,
            decided_at=decided_at,
            confidences=confidences,
        )


def _masks_to_append(prompt: Sequence[int], config: ModelConfig, settings: GenerateSettings) -> int:
    """The number of masks changes every token, so only the default `gen_length` is cut to fit the context."""
    context = config.max_position_embeddings
    check_prompt(prompt, config.embedding_rows, context if config.mask_token_id in prompt else context - 1)
    room = context - len(prompt)
    if settings.gen_length > room and "gen_length" in settings.given():
        raise ForgeError(
            f"The prompt's {len(prompt):,} tokens and gen_length {settings.gen_length:,} do not fit in the "
            f"model's context of {context:,}. Shorten the prompt, or set gen_length to {room:,} or less."
        )
    return min(settings.gen_length, room)
