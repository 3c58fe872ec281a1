"""Fill-in-the-middle: moving a span of a document to its end, so that a causal model learns to infill."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from forge_lab.data.fim.pieces import Cutter
from forge_lab.data.fim.sentinels import Sentinels
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import FimSettings

_ADDED = 4  # three sentinels and an end token


class Segment(NamedTuple):
    """Consecutive ids of an example that share a `role`: plain, sentinel, prefix, middle, suffix, end or pad."""

    role: str
    ids: list[int]


class FimTransform:
    """Rearranges the documents in a sequence of tokens for infilling.

    The unit that is cut, a "piece", is a document or, with `fim_split_sample`, one file of a repository. A piece
    that would not fit is shortened *before* it is rearranged, so it always has its three sentinels and an end
    token. If its own end lies outside the example, the end-of-document token closes it.

    Args:
        tokenizer: The tokenizer that made the ids. It must have the sentinels.
        settings: Which pieces are rearranged, and in which order.
    """

    def __init__(self, tokenizer: Tokenizer, settings: FimSettings) -> None:
        self.settings, self._tokenizer = settings, tokenizer
        self.sentinels = Sentinels.find(tokenizer, settings.fim_extra_tokens)
        self.cutter = Cutter(tokenizer)
        self._separator = self.sentinels.eod
        if name := settings.fim_split_sample:
            separator = tokenizer.backend.token_to_id(name)
            if separator is None or separator in self.sentinels:
                raise ForgeError(
                    f"fim_split_sample {name} must be a token of this tokenizer, and not a sentinel."
                )
            self._separator = separator
        self.ends = (self.sentinels.eod, self._separator)
        self._special = np.zeros(tokenizer.vocab_size, bool)
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special[[*(number for number, token in added.items() if token.special), *self.sentinels]] = True

    def apply(
        self, ids: np.ndarray, seed: int | str, *, start: int = 0, length: int | None = None
    ) -> list[Segment]:
        """Rearrange the chosen pieces of `ids`, and return the result as segments.

        Args:
            ids: [tokens].
            seed: Decides which pieces are chosen, and where they are cut.
            start: Where the example begins. Earlier tokens are read only to find the start of its first document.
            length: The result is cut or padded to this many tokens. None keeps them all.
        """
        rng, segments = random.Random(seed), list[Segment]()
        room = 2**62 if length is None else length
        for begin, stop, chosen in self._pieces(ids, start, rng):
            draws = (rng.random(), rng.random(), rng.random())
            rearranged = self._rearrange(ids, begin, stop, room, draws) if chosen else None
            plain = ids[begin : min(stop + 1, begin + room)]
            new, complete = rearranged or ([Segment("plain", plain.tolist())], True)
            segments += new
            room -= sum(len(segment.ids) for segment in new)
            if not room or not complete:
                break
        if length is not None:
            segments.append(Segment("pad", [self.sentinels.pad] * room))
        return [segment for segment in segments if segment.ids]

    def _pieces(self, ids: np.ndarray, start: int, rng: random.Random) -> Iterator[tuple[int, int, bool]]:
        """Yield each piece's start, the position of its end token, and whether it is to be rearranged."""
        settings, begin = self.settings, 0
        for end in (*np.flatnonzero(ids == self.sentinels.eod).tolist(), len(ids)):
            if end >= start:
                chosen = rng.random() < settings.fim_rate
                inner = np.flatnonzero(ids[begin:end] == self._separator) if settings.fim_split_sample else ()
                for stop in (*(begin + int(place) for place in inner), end):
                    if stop >= start:
                        drawn = chosen and (not len(inner) or rng.random() < settings.fim_fragment_rate)
                        yield max(begin, start), stop, drawn and not self._is_exempt(ids[begin:stop])
                    begin = stop + 1
            begin = end + 1

    def _is_exempt(self, ids: np.ndarray) -> bool:
        """Return whether the piece starts with `fim_no_prefix`, with or without its special tokens."""
        if not (prefix := self.settings.fim_no_prefix):
            return False
        # A token has at least one byte, and a begin token may come first.
        head = ids[: len(prefix.encode()) + 2]
        texts = (self._tokenizer.decode(part.tolist()) for part in (head, head[~self._special[head]]))
        return any(text.startswith(prefix) for text in texts)

    def _rearrange(
        self, ids: np.ndarray, begin: int, stop: int, room: int, draws: Sequence[float]
    ) -> tuple[list[Segment], bool] | None:
        """Cut `ids[begin:stop]` into prefix, middle and suffix, and lay them out in at most `room` tokens.

        `draws` are three uniform numbers: two place the cuts, and the third chooses PSM or SPM. Returns the
        segments and whether they hold the complete piece, or None if the piece has no text to cut.
        """
        continues = self.cutter.continues
        last = min(stop, begin + room - _ADDED)
        # Special tokens (a begin token, a file name's marker) and the rest of a character that began before the
        # example cannot be cut as text. They stay before the first sentinel.
        specials = np.flatnonzero(self._special[ids[begin : max(last, begin)]])
        first = begin + (int(specials[-1]) + 1 if len(specials) else 0)
        while first < last and continues[ids[first]]:
            first += 1
        while True:
            while first < last < len(ids) and continues[ids[last]]:
                last -= 1
            if last <= first or (parts := self.cutter.cut(ids[first:last], draws[:2])) is None:
                return None
            if (excess := first - begin + sum(map(len, parts)) + _ADDED - room) <= 0:
                break
            last -= excess
        complete = last == stop
        end = int(ids[stop]) if complete and stop < len(ids) else self.sentinels.eod
        prefix, middle, suffix = (
            Segment(*pair) for pair in zip(("prefix", "middle", "suffix"), parts, strict=True)
        )
        pre, mid, suf = (Segment("sentinel", [token]) for token in self.sentinels[:3])
        spm = draws[2] < self.settings.fim_spm_rate
        body = [pre, suf, suffix, mid, prefix, middle] if spm else [pre, prefix, suf, suffix, mid, middle]
        return [Segment("plain", ids[begin:first].tolist()), *body, Segment("end", [end])], complete
