"""Prompt lookup: guess that a text goes on as it did after an earlier occurrence of its end.

Ports, repairs, edits and infilling mostly repeat their prompt. One pass checks a whole guess, and costs little more
than a pass over one token, since both read every weight once.
"""

from collections.abc import Sequence

import torch

SHORTEST_MATCH = 2  # tokens. What follows a single one is seldom the same again
LONGEST_MATCH = 16
CANDIDATES = 16  # of the latest occurrences, among which the longest match is sought
# The tokens in a row's pass, by the shortest match that earns them. Each width is replayed separately, so they are
# few. A GPU waits for the host after each guess, so it makes only those that are likely to be right.
WIDTHS = {"cpu": {3: 4, 8: 12}, "cuda": {6: 16}}
# In a pass. With more, its arithmetic takes longer than reading the weights.
MOST_TOKENS = {"cpu": 16, "cuda": 64}


class Lookup:
    """A growing text, with an index of where each pair of its tokens occurs."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids: list[int] = []
        self._ends: dict[tuple[int, ...], list[int]] = {}
        self.extend(ids)

    def extend(self, ids: Sequence[int]) -> None:
        for token in ids:
            self._ends.setdefault(tuple(self._ids[-SHORTEST_MATCH:]), []).append(len(self._ids))
            self._ids.append(token)

    def guess(self, count: int) -> tuple[int, list[int]]:
        """Return the length of the longest match of the text's end, and the `count` tokens that followed it."""
        ids, ends = self._ids, self._ends.get(tuple(self._ids[-SHORTEST_MATCH:]), [])
        if not ends:
            return 0, []
        length, start = max((self._match(end), end) for end in ends[-CANDIDATES:])
        # A match that overlaps the text's end is a loop, which is guessed to go on.
        return length, [ids[start + n % (len(ids) - start)] for n in range(count)]

    def _match(self, end: int) -> int:
        most = min(end, LONGEST_MATCH)
        return next((n for n in range(most) if self._ids[end - 1 - n] != self._ids[-1 - n]), most)


def guess_together(lookups: Sequence[Lookup | None], room: int, device: torch.device) -> list[list[int]]:
    """Return guesses of one length for a batch's rows, or none. A row that has ended has no `Lookup`.

    A batch lasts as long as its slowest row, so the shortest match decides. A pass has at most `room` tokens a row.
    """
    kind = "cpu" if device.type == "cpu" else "cuda"
    most = min(MOST_TOKENS[kind] // len(lookups), room)
    if not (widths := {match: width for match, width in WIDTHS[kind].items() if width <= most}):
        return []
    found = [lookup.guess(most) if lookup else (LONGEST_MATCH, [0] * most) for lookup in lookups]
    shortest = min(length for length, _ in found)
    width = max((width for match, width in widths.items() if match <= shortest), default=0)
    return [guess[: width - 1] for _, guess in found] if width else []
