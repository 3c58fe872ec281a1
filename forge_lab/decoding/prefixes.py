"""Compute rows that begin alike, such as a question's choices or a prompt's samples, with each shared token once.

The rows form a tree. A pass lays some of its branches end to end, and a mask shows each token its own ancestors.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from forge_lab.models import KVCache, Transformer
from forge_lab.models.logits import states_and_head

# New tokens in a pass, unless one row has more. Attention is computed between all of them, and then masked.
PASS_TOKENS = {"cpu": 384, "cuda": 2048}
WORTHWHILE = 0.75  # the most that may be left of the tokens. A mask makes attention slower


class Branch(NamedTuple):
    """One row of a tree's pass."""

    row: int
    slots: np.ndarray  # where in the cache each of its tokens is
    places: np.ndarray  # where in the pass's states each of its wanted positions is


class Tree:
    """Rows of ids for a standard next-token `Transformer`.

    Args:
        rows: Their ids.
        wanted: For each row, the positions whose states are needed.
    """

    def __init__(self, rows: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> None:
        self._rows, self._wanted = rows, wanted
        self._order = sorted(range(len(rows)), key=lambda i: rows[i].tobytes())
        self._shared = [0] * len(rows)  # with the row before it in that order. A wanted token is never shared
        for before, row in zip(self._order, self._order[1:], strict=False):
            most = min(len(rows[before]), wanted[row].min())
            self._shared[row] = int(np.append(rows[before][:most] != rows[row][:most], True).argmax())

    def suits(self, model: Transformer, *, padded: bool = False) -> bool:
        """Return whether a tree saves enough tokens, and the model attends to all of each row.

        With `padded`, it also saves those that would pad the rows to the longest.
        """
        lengths, window = [len(row) for row in self._rows], model.config.sliding_window
        otherwise = len(lengths) * max(lengths) if padded else sum(lengths)
        saves = sum(lengths) - sum(self._shared) < WORTHWHILE * otherwise
        return saves and not model.is_diffusion and not (window and max(lengths) > window)

    def passes(self, model: Transformer) -> Iterator[tuple[list[Branch], Tensor, nn.Module, KVCache]]:
        """Yield each pass's rows, its states [tokens, width], the head that gives their logits, and the cache."""
        most = PASS_TOKENS.get(model.device.type, PASS_TOKENS["cuda"])
        room = min(max(map(len, self._rows)) + most, sum(map(len, self._rows)) - sum(self._shared))
        cache, slots = KVCache(model, 1, room), np.arange(0)
        for group in self._groups(most):
            # The next row goes on from the last one, whose keys therefore move to the start of the cache.
            kept = torch.from_numpy(slots[: self._shared[group[0]]]).to(model.device)
            for stored in (*cache.keys, *cache.values):
                stored[:, :, : len(kept)] = stored[:, :, kept]
            start = end = cache.length = len(kept)
            slots, branches = np.arange(start), []
            for row in group:
                shared, length = self._shared[row], len(self._rows[row])
                slots, end = (
                    np.append(slots[:shared], end + np.arange(length - shared)),
                    end + length - shared,
                )
                branches.append(Branch(row, slots, slots[self._wanted[row]] - start))
            ids = np.concatenate([self._rows[row][self._shared[row] :] for row in group])
            options = self._layout(branches, start, end) if len(group) > 1 else {}
            inputs = {name: torch.from_numpy(x)[None].to(model.device) for name, x in options.items()}
            states, head = states_and_head(
                model, torch.from_numpy(ids)[None].to(model.device), cache=cache, **inputs
            )
            yield branches, states[0], head, cache

    def _groups(self, most: int) -> Iterator[list[int]]:
        group, tokens = list[int](), 0
        for row in self._order:
            new = len(self._rows[row]) - self._shared[row]
            if group and tokens + new > most:
                yield group
                group, tokens = [], 0
            group.append(row)
            tokens += new
        yield group

    def _layout(self, branches: list[Branch], start: int, end: int) -> dict[str, Any]:
        """Return the positions of the tokens in the slots from `start` to `end`, and the slots that each sees."""
        positions, visible = np.empty(end - start, np.int64), np.zeros((end - start, end), bool)
        for row, slots, _ in branches:
            new = slots[self._shared[row] :]
            positions[new - start] = np.arange(self._shared[row], len(slots))
            visible[np.ix_(new - start, slots)] = slots <= new[:, None]
        return {"positions": positions, "visible": visible}
