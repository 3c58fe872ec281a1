"""Masked diffusion decoding: each pass proposes a token for every mask of a block, and commits some of them.

One sampler serves both kinds of model. With full attention, a pass computes every position, unless an approximate
cache is chosen. With block attention, it computes the open blocks and any that have just been finished.

The "canvas" is the batch's ids on the device, [rows, tokens], in which masks are replaced as tokens are committed.
`fill` runs the passes over the batch, and each `DiffusionRow` decides what it commits.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forge_lab.decoding.autoregressive import READ_EVERY
from forge_lab.decoding.continuations import Continuation, Endings, Generation, PrefixCache, check_prompt
from forge_lab.decoding.passes import Passes, approximates
from forge_lab.decoding.sampling import draw
from forge_lab.errors import ForgeError
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.models import ModelConfig, Transformer
from forge_lab.settings import GenerateSettings

# Once the previous block is this full, a block commits its best token even below the threshold.
NEARLY_FULL = 0.9
# The Gumbel noise on the masks' log-odds at temperature 1. It reorders only masks of similar confidence.
ORDER_NOISE = 0.3


@dataclass(frozen=True, kw_only=True)
class Denoising(Generation):
    """A generation and its history. `tokens` fill the masks from left to right; each list has one entry a token."""

    positions: list[int]  # counted from the start of the prompt
    decided_at: list[int]  # the pass that committed it, counted from 1
    confidences: list[float]  # its untempered probability in that pass

    def filled(self, prompt: Sequence[int]) -> list[int]:
        """Return `prompt` with its masks filled, followed by the new tokens. It ends where the generation did."""
        ids = dict(enumerate(prompt)) | dict(zip(self.positions, self.tokens, strict=True))
        ended_early = self.finish_reason in ("end", "stop")  # perhaps among the prompt's own last masks
        return list(ids.values())[: self.positions[-1] + 1 if ended_early else None]


def fill(
    model: Transformer,
    rows: list[DiffusionRow],
    settings: GenerateSettings,
    prefix: PrefixCache | None,
    *,
    plain: bool,
) -> list[Denoising]:
    """Fill the masks of `rows`, as one batch. `prefix` keeps a single row's finished blocks for the next call."""
    size = model.config.block_size
    if plain and approximates(model.config, settings):
        raise ForgeError(f"The {settings.cache} cache would change this model's logits. Leave cache out.")
    # Guidance doubles the batch: after the rows come their copies with every given token masked.
    unprompted = [[row.mask_id] * len(row.ids) for row in rows] if settings.cfg_scale else []
    canvases = [row.ids for row in rows] + unprompted
    passes = Passes(model, [len(ids) for ids in canvases], settings, plain=plain, reuse=True)
    # The keys of guidance's masked copy depend on where the prompt ends, so they cannot be reused.
    prefix, row = prefix if size and passes.cache and not unprompted else None, rows[0]
    if prefix:
        known, state = prefix.take(model, row.ids[: row.masks[0]])
        if known and state[0] == size:
            row.stored = known - known % state[0]
            passes.restore_cache(state[1], row.stored)
        prefix.reused = row.stored
    with attention_for(model, settings):
        _run_passes(rows, passes.canvas(canvases), passes, settings)
    results = [each.result() for each in rows]  # raises on a NaN, so that such a cache is not kept
    if prefix:
        prefix.put(model, row.ids[: row.stored], (size, passes.copy_cache(row.stored)))
    passes.keep()
    return results


def attention_for(model: Any, settings: GenerateSettings) -> AbstractContextManager[Any]:
    """Return a context without cuDNN's attention, unless the passes keep their shapes. It plans anew for each."""
    lasting = model.is_diffusion and not model.config.block_size and settings.cache != "prefix"
    return nullcontext() if lasting else without_cudnn_attention()


def _run_passes(rows: list[DiffusionRow], canvas: Tensor, passes: Passes, settings: GenerateSettings) -> None:
    """Run passes until every row is done. Tokens are chosen on the device, and read back every few passes."""
    copies, approximate = len(canvas) // len(rows), approximates(passes.model.config, settings)
    # A threshold or a factor reads the result after each pass anyway.
    adaptive = settings.threshold is not None or settings.factor is not None
    read_every, unread = READ_EVERY if passes.graphed and not adaptive else 1, 0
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
        whole = refresh or passes.cache is None
        if whole:
            states = passes.whole(canvas)
        else:
            windows = [row.window() for row in rows]
            states = passes.window(canvas, windows * copies, max(narrowest, *map(len, windows)))

        working = [number for number, row in enumerate(rows) if row.open]
        opened = []  # only the open masks reach the head, which is the largest matrix of the model
        for number in working:
            places = rows[number].predicting_positions()
            columns = places if whole else torch.searchsorted(passes.positions[number], places)
            opened.append(states[number :: len(rows)].index_select(1, columns))
        logits = passes.logits(torch.cat(opened, dim=1)).float()
        # Guidance moves the logits away from those of the masked prompt.
        guided = logits[1] + (settings.cfg_scale + 1) * (logits[0] - logits[1]) if copies > 1 else logits[0]
        for number, own in zip(working, guided.split([each.shape[1] for each in opened]), strict=True):
            rows[number].step(own, canvas[number :: len(rows)])

        unread += 1
        if unread == read_every or all(row.done for row in rows):
            start, end = min(row.settled for row in rows), max(row.reach for row in rows)
            for row, ids in zip(rows, canvas[: len(rows), start:end].tolist(), strict=True):
                row.read(ids[row.settled - start :])
            unread = 0


@contextmanager
def using_block_size(model: Any, size: int | None) -> Iterator[None]:
    """Override the model's block size inside this context. 0 is full attention, and None changes nothing."""
    if size is None or (size or None) == (own := model.config.block_size):
        yield
        return
    model.update_config(block_size=size or None)
    try:
        yield
    finally:
        model.update_config(block_size=own)


@dataclass
class _OpenBlock:
    """A block that is being decoded."""

    positions: Sequence[int]  # of the masks that it began with
    steps_left: int
    masks: Tensor  # the positions of those that are left, in order. Only the device knows which they are

    @property
    def filled(self) -> float:
        """The share of the block's masks that have been committed."""
        return (len(self.positions) - len(self.masks)) / len(self.positions)


class DiffusionRow:
    """The decoding state of one prompt. It has its own generator and pass count, so batching changes nothing."""

    def __init__(
        self,
        prompt: Sequence[int],
        config: ModelConfig,
        settings: GenerateSettings,
        endings: Endings,
        seed: int,
        device: torch.device,
        on_text: Callable[[str], Any] | None,
    ) -> None:
        assert config.mask_token_id is not None
        _check_settings(config, settings)
        self.config, self.settings, self.endings, self._on_text = config, settings, endings, on_text
        self.mask_id = config.mask_token_id
        self.appended = _masks_to_append(prompt, config, settings)
        self.ids = [*map(int, prompt), *[self.mask_id] * self.appended]  # as last read from the device
        self.masks = [position for position, token in enumerate(self.ids) if token == self.mask_id]
        if not self.masks:
            raise ForgeError("There is nothing to fill. Put masks in the prompt, or set gen_length above 0.")
        if config.shifted_logits and self.masks[0] == 0:
            raise ForgeError(
                "This model predicts each token from the position before it, so it cannot fill the first one. "
                "Begin the prompt with a token."
            )
        # The position after the last given token.
        self.tail = 1 + max((i for i, token in enumerate(self.ids) if token != self.mask_id), default=-1)
        self.length = len(self.ids)
        # A block model fills all of its last block, as in training, so `gen_length` changes no earlier token.
        spare = range(self.length, min(self._block_end(self.length - 1), config.max_position_embeddings))
        self.ids += [self.mask_id] * len(spare)
        self.waiting = deque(plan_blocks([*self.masks, *spare], settings, config.block_size))
        self.open: list[_OpenBlock] = []
        self.stored = 0  # a block model's cache is final before this position
        self.settled = self.masks[0]  # no mask was left before this position at the last read
        self.reach = self.settled  # no position from here on has been opened
        self.generator = torch.Generator(device).manual_seed(seed)
        self.decided_at = torch.zeros(len(self.ids), dtype=torch.int64, device=device)
        self.confidences = self.decided_at.new_zeros(len(self.ids), dtype=torch.float64)
        self.passes = 0
        self._window: Sequence[int] = [0]  # a row that is done stays in the batch, to keep the shapes
        self._holes_text = ""  # from the first mask to the last given token
        self._continuation: Continuation | None = None  # what follows that token

    @property
    def done(self) -> bool:
        return not (self.open or self.waiting)

    def open_blocks(self) -> None:
        """Open the next block if none is open, or if there is room for it and the newest is `open_at` filled."""
        while self.waiting and (not self.open or self._may_open_another()):
            positions, steps = self.waiting.popleft()
            self.open.append(_OpenBlock(positions, steps, self.decided_at.new_tensor(positions)))
            self.reach = positions[-1] + 1

    def _may_open_another(self) -> bool:
        most, size = self.settings.open_blocks, self.config.block_size
        # After the prompt's pass, a pass covers the open blocks, and one finished block whose keys are not cached yet.
        fits = not (size and self.passes) or self.waiting[0].positions[-1] < self.stored + (most + 1) * size
        return fits and len(self.open) < most and self.open[-1].filled >= self.settings.open_at

    def window(self) -> Sequence[int]:
        """Return the positions that the next cached pass recomputes."""
        if not self.open:
            return self._window[-1:]
        first = self.open[0].positions
        if self.config.block_size:
            self._window = range(self.stored, min(self._block_end(self.reach - 1), len(self.ids)))
        elif self.settings.cache == "dual":
            self._window = self.dual_window(first)
        else:
            self._window = range(first[0] - self.config.shifted_logits, len(self.ids))
        return self._window

    def dual_window(self, masks: Sequence[int]) -> Sequence[int]:
        """Return the positions of these masks, and the positions whose logits predict them."""
        return sorted({*masks, *(position - self.config.shifted_logits for position in masks)})

    def predicting_positions(self) -> Tensor:
        """Return the position whose logits predict each mask of the open blocks: [masks]."""
        return torch.cat([block.masks for block in self.open]) - int(self.config.shifted_logits)

    def step(self, logits: Tensor, canvas: Tensor) -> None:
        """Commit tokens for some of the open blocks' masks.

        Args:
            logits: [masks, vocabulary], in the order of `predicting_positions`.
            canvas: [1, tokens], the row's ids, edited in place. Guidance adds the unprompted copy as a second row.
        """
        self.passes += 1
        # This pass saw no mask before the first open block, so the keys that it stored there are final.
        self.stored = self._block_start(self.open[0].positions[0])
        sizes, filled = [len(block.masks) for block in self.open], [block.filled for block in self.open]
        proposals = zip(self.open, *(each.split(sizes) for each in self._propose(logits)), strict=True)
        for number, (block, tokens, probabilities, confidences) in enumerate(proposals):
            if number == 0:
                order, count = self._choose(block, confidences)
                block.steps_left -= 1
            else:
                order, count = self._choose_ahead(block, confidences, filled[number - 1] >= NEARLY_FULL)
            chosen, places = order[:count], block.masks[order[:count]]
            canvas[:, places] = tokens[chosen]
            self.confidences[places] = probabilities[chosen]
            self.decided_at.index_fill_(0, places, self.passes)
            block.masks = block.masks[order[count:]].sort().values
        self.open = [block for block in self.open if len(block.masks)]

    def _choose(self, block: _OpenBlock, confidences: Tensor) -> tuple[Tensor, int]:
        """Return the ranking of the first open block's masks, and how many of them to commit."""
        ranks = confidences
        if self.settings.remasking == "random":
            ranks = torch.rand(len(ranks), generator=self.generator, device=ranks.device)
        elif self.settings.temperature and not confident_count(confidences, self.settings):
            # Of equally open choices, the most confident is the one that the model has most overestimated.
            noise = torch.empty_like(ranks).exponential_(generator=self.generator).log_()
            ranks = ranks.logit(1e-12) - ORDER_NOISE * self.settings.temperature * noise
        if self.config.block_size and self.config.shifted_logits:
            # A block's first token is predicted from the block before, which cannot see this one. Waiting would
            # not improve its prediction, so it is committed first, and the others are then chosen to fit it.
            first = block.masks % self.config.block_size == 0
            ranks, confidences = ranks.masked_fill(first, math.inf), confidences.masked_fill(first, 1)
        return ranks.argsort(descending=True, stable=True), commit_count(
            confidences, block.steps_left, self.settings
        )

    def _choose_ahead(self, block: _OpenBlock, confidences: Tensor, at_least_one: bool) -> tuple[Tensor, int]:
        """Rank and count as `_choose` does, for a later open block, which commits only confident tokens."""
        if self.config.block_size and self.config.shifted_logits:
            # Hold back the block's first token: training never predicts it from an unfinished block.
            confidences = confidences.masked_fill(block.masks % self.config.block_size == 0, 0)
            at_least_one = at_least_one and len(confidences) > 1
        count = max(confident_count(confidences, self.settings), int(at_least_one))
        return confidences.argsort(descending=True, stable=True), count

    def _propose(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return for each open mask a token, its probability, and the mask's confidence: that of its likeliest token.

        The confidence decides what is committed, so it must not depend on the draw: unlikely tokens would be drawn
        again, and the samples would not follow the model. The sum is in fp64: in fp32, many would tie at 1.
        """
        weights = (logits - logits.amax(-1, keepdim=True)).exp_()
        total = weights.sum(-1, dtype=torch.float64)
        logits[:, self.mask_id] = logits[:, self.config.vocab_size :] = -math.inf
        weights[:, self.mask_id] = weights[:, self.config.vocab_size :] = 0
        tokens = draw(logits, self.settings.temperature, self.settings.top_p, self.generator)
        return tokens[:, 0], weights.gather(-1, tokens)[:, 0] / total, weights.amax(-1) / total

    def read(self, ids: list[int]) -> None:
        """Copy in the canvas's ids from `settled` on. Those before the first mask extend the text, or end the row."""
        known, ids = self.settled, ids[: self.length - self.settled]
        self.ids[known : known + len(ids)] = ids
        while self.settled < self.length and self.ids[self.settled] != self.mask_id:
            self.settled += 1
        if self.settled < self.tail:
            return
        if self._continuation is None:
            self._continuation = self._begin_text()
        self._continuation.extend(self.ids[max(known, self.tail) : self.settled])
        if self._continuation.reason:
            self.open, self.waiting = [], deque()

    def _begin_text(self) -> Continuation:
        first, given = min(self.masks[0], self.tail), self.ids[: self.tail]
        if self.endings.tokenizer:
            self._holes_text = self.endings.tokenizer.text_after(given[:first], given[first:])
        if self._on_text and self._holes_text:
            self._on_text(self._holes_text)
        room = self.length - self.tail
        wanted = room + self.settings.gen_length - self.appended
        return Continuation(given, wanted, room, self.endings, self._on_text)

    def result(self) -> Denoising:
        assert self._continuation
        after = self._continuation.result()
        positions = [position for position in self.masks if position < self.tail + len(after.tokens)]
        decided_at, confidences = (
            values[positions].tolist() for values in (self.decided_at, self.confidences)
        )
        if not all(map(math.isfinite, confidences)):
            raise ForgeError(
                "The model's logits are not finite. Use another checkpoint, or a lower cfg_scale."
            )
        return Denoising(
            [self.ids[position] for position in positions],
            max(decided_at),  # leaves out the passes between committing the end token and reading it back
            after.finish_reason,
            None if after.text is None else self._holes_text + after.text,
            positions=positions,
            decided_at=decided_at,
            confidences=confidences,
        )

    def _block_start(self, position: int) -> int:
        return position - position % (self.config.block_size or 1)

    def _block_end(self, position: int) -> int:
        return self._block_start(position) + (self.config.block_size or 1)


def _masks_to_append(prompt: Sequence[int], config: ModelConfig, settings: GenerateSettings) -> int:
    """Return how many masks follow the prompt: `gen_length`, or as many as fit in the context.

    With full attention their number affects every token, so an explicit `gen_length` that does not fit is an error.
    """
    context = config.max_position_embeddings
    check_prompt(prompt, config.embedding_rows, context if config.mask_token_id in prompt else context - 1)
    room = context - len(prompt)
    if settings.gen_length > room and "gen_length" in settings.given() and not config.block_size:
        raise ForgeError(
            f"The prompt's {len(prompt):,} tokens and gen_length {settings.gen_length:,} do not fit in the "
            f"model's context of {context:,}. Shorten the prompt, or set gen_length to {room:,} or less."
        )
    return min(settings.gen_length, room)


def _check_settings(config: ModelConfig, settings: GenerateSettings) -> None:
    size = config.block_size
    if size and settings.cache == "dual":
        raise ForgeError("The dual cache is approximate, and a block model's own is exact. Leave cache out.")
    if size and settings.given().get("block_length", size) > size:
        raise ForgeError(
            f"block_length ({settings.block_length:,}) exceeds this model's blocks of {size:,}. Leave it out, and "
            "set open_blocks to work on several, or block_size if the model was trained with another size."
        )
    if settings.open_blocks > 1 and approximates(config, settings):
        raise ForgeError(
            f"The {settings.cache} cache serves one block at a time. Leave out cache or open_blocks."
        )


class PlannedBlock(NamedTuple):
    """The positions of masks that are decoded together, and their budget of steps."""

    positions: Sequence[int]
    steps: int  # the most that it may take


def plan_blocks(
    masks: Sequence[int], settings: GenerateSettings, block_size: int | None = None
) -> list[PlannedBlock]:
    """Cut the masks' positions into blocks, and share the steps among those by size.

    With the `block_size` of a block-diffusion model, the cuts are the model's own. A `block_length` adds more.
    """
    length = settings.block_length
    if block_size is None:
        groups = [masks[start : start + length] for start in range(0, len(masks), length)]
    else:
        length = length if "block_length" in settings.given() else block_size
        runs = groupby(masks, lambda position: (position // block_size, position % block_size // length))
        groups = [list(positions) for _, positions in runs]
    steps, left = settings.steps or len(masks), len(masks)
    if steps < len(groups):
        remedy = "Raise steps." if length == block_size else "Raise steps or block_length."
        raise ForgeError(
            f"{len(masks):,} masks in blocks of {length:,} need at least {len(groups):,} steps, "
            f"not {steps:,}. {remedy}"
        )
    blocks = []
    for number, positions in enumerate(groups, 1):
        fair = math.ceil(steps * len(positions) / left)
        blocks.append(PlannedBlock(positions, min(fair, len(positions), steps - (len(groups) - number))))
        steps, left = steps - blocks[-1].steps, left - len(positions)
    return blocks


def commit_count(confidences: Tensor | Sequence[float], steps_left: int, settings: GenerateSettings) -> int:
    """Return how many tokens to commit: an even share of the masks left, or more by `threshold` or `factor`."""
    return max(confident_count(confidences, settings), math.ceil(len(confidences) / steps_left))


def confident_count(confidences: Tensor | Sequence[float], settings: GenerateSettings) -> int:
    """Count the proposals that `threshold` or `factor` accepts. With neither, return 0 without a GPU read."""
    values = torch.as_tensor(confidences, dtype=torch.float64)
    if settings.threshold is not None:
        return int((values >= settings.threshold).sum())
    if settings.factor is not None:
        counts = torch.arange(1, len(values) + 1, device=values.device)
        return int(((counts + 1) * (1 - values.sort(descending=True).values) < settings.factor).sum())
    return 0
