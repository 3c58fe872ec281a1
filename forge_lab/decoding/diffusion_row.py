"""One prompt of a diffusion batch: its open blocks, the tokens that each pass commits, and its result."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from forge_lab.decoding.commits import commit_count, confident_count, plan_blocks
from forge_lab.decoding.continuations import (
    Continuation,
    Endings,
    Generation,
    check_prompt,
)
from forge_lab.decoding.sampling import draw
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig
from forge_lab.settings import GenerateSettings

# Once the previous block is this full, a block commits its best token even below the threshold.
NEARLY_FULL = 0.9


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


class Row:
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
        # After the prompt's pass, a window has at most one block more than can be open: the one being stored.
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
        for number, (block, tokens, confidences) in enumerate(proposals):
            if number == 0:
                order, count = self._choose(block, confidences)
                block.steps_left -= 1
            else:
                order, count = self._choose_ahead(block, confidences, filled[number - 1] >= NEARLY_FULL)
            chosen, places = order[:count], block.masks[order[:count]]
            canvas[:, places] = tokens[chosen]
            self.confidences[places] = confidences[chosen]
            self.decided_at.index_fill_(0, places, self.passes)
            block.masks = block.masks[order[count:]].sort().values
        self.open = [block for block in self.open if len(block.masks)]

    def _choose(self, block: _OpenBlock, confidences: Tensor) -> tuple[Tensor, int]:
        """Return the ranking of the first open block's masks, and how many of them to commit."""
        ranks = confidences
        if self.settings.remasking == "random":
            ranks = torch.rand(len(ranks), generator=self.generator, device=ranks.device)
        if self.config.block_size and self.config.shifted_logits:
            # A block's first token is predicted from the block before, which cannot see this one. Waiting would
            # not improve its prediction, so it is committed first, and the others are then chosen to fit it.
            first = block.masks % self.config.block_size == 0
            ranks, confidences = ranks.masked_fill(first, 2), confidences.masked_fill(first, 1)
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

    def _propose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return a token and its probability for each open mask. The sum is in fp64: in fp32, many would tie at 1."""
        weights = (logits - logits.amax(-1, keepdim=True)).exp_()
        logits[:, self.mask_id] = logits[:, self.config.vocab_size :] = -math.inf
        tokens = draw(logits, self.settings.temperature, self.settings.top_p, self.generator)
        return tokens[:, 0], weights.gather(-1, tokens)[:, 0] / weights.sum(-1, dtype=torch.float64)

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
