"""Compare two long sequences of lines or words, in time that is nearly linear in their length."""

import difflib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

_SHORT = 200  # items that difflib compares at once. Its time is quadratic or worse


class Matcher(difflib.SequenceMatcher[str]):
    """difflib's matcher, made fast as in a patience diff: long inputs are first cut at matching anchors."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        """Return the stretches that both sequences share, as difflib does."""
        old, new = self._old, self._new
        pairs, left, right = [], 0, 0
        anchors = _anchors(old, new) if max(len(old), len(new)) > _SHORT else []
        for i, j in [*anchors, (len(old), len(new))]:
            pairs += [(left + a, right + b) for a, b in _shared(old[left:i], new[right:j])] + [(i, j)]
            left, right = i + 1, j + 1
        blocks: list[difflib.Match] = []
        for i, j in pairs[:-1]:
            extends = blocks and i - blocks[-1].a == j - blocks[-1].b == blocks[-1].size
            size = blocks.pop().size if extends else 0
            blocks.append(difflib.Match(i - size, j - size, size + 1))
        return [*blocks, difflib.Match(len(old), len(new), 0)]


def unified(before: str, after: str, name: str) -> str:
    """Return the unified diff of two texts of the file `name`."""
    old, new = before.split("\n"), after.split("\n")
    rows = [f"--- {name}", f"+++ {name}"]
    for group in Matcher(old, new).get_grouped_opcodes():
        (_, start, _, to, _), (_, _, end, _, until) = group[0], group[-1]
        rows.append(f"@@ -{start + 1},{end - start} +{to + 1},{until - to} @@")
        for tag, start, end, to, until in group:
            rows += [(" " if tag == "equal" else "-") + line for line in old[start:end]]
            rows += [f"+{line}" for line in new[to:until] if tag != "equal"]
    return "\n".join(rows)


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """Pair up the items that occur equally often in both. Return the longest chain of pairs that do not cross."""
    places: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((old, new)):
        for index, item in enumerate(items):
            places[item][side].append(index)
    pairs = sorted(pair for a, b in places.values() if len(a) == len(b) for pair in zip(a, b, strict=True))
    ends: list[int] = []  # for each length, the lowest position in `new` at which a chain of that length ends
    ranks = []
    for _, j in pairs:
        ranks.append(rank := bisect_left(ends, j))
        ends[rank : rank + 1] = [j]
    chain: list[tuple[int, int]] = []
    for pair, rank in zip(reversed(pairs), reversed(ranks), strict=True):
        if rank == len(ends) - 1 - len(chain):
            chain.append(pair)
    return chain[::-1]


def _shared(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the positions of the shared items. Long inputs are compared in pieces, counted from their ends."""
    for piece in reversed(range(0, min(len(old), len(new)), _SHORT)):
        left, right = max(len(old) - piece - _SHORT, 0), max(len(new) - piece - _SHORT, 0)
        a, b = old[left : len(old) - piece], new[right : len(new) - piece]
        blocks = [(0, 0, len(a))] if a == b else difflib.SequenceMatcher(None, a, b).get_matching_blocks()
        yield from ((left + i + step, right + j + step) for i, j, size in blocks for step in range(size))
