"""Fill-in-the-middle (FIM): moving a span of a document to its end, so that a causal model learns to infill."""

from __future__ import annotations

import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from forge_lab.data.examples import IGNORE, Example, shuffled
from forge_lab.data.shards import Shards, TokenStream, token_streams
from forge_lab.data.tokenizer import Tokenizer, bytes_of, has_known_pretokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import FimSettings

_ROLES = ("prefix", "middle", "suffix", "pad")
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),  # Qwen, and ours
    ("<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"),  # StarCoder
    ("<fim-prefix>", "<fim-middle>", "<fim-suffix>", "<fim-pad>"),  # SantaCoder
    ("▁<PRE>", "▁<MID>", "▁<SUF>", "<pad>"),  # CodeLlama
    ("<PRE>", "<MID>", "<SUF>", "<pad>"),
)
# Positions at which every known pre-tokenizer starts a new word, whatever the surrounding text: before a space that
# follows a visible ASCII character, and before a line end that follows a letter or a digit. BPE never merges across
# words, so the tokens between two such positions do not change.
_WORD_START = re.compile(rb"(?<=[!-~]) |(?<=[0-9A-Za-z])[\r\n]")
_LAST_WORD_START = re.compile(rb"(?s:.*)(?:(?<=[!-~])(?= )|(?<=[0-9A-Za-z])(?=[\r\n]))")
_ADDED = 4  # three sentinels and an end token
LOOK_AROUND = 65_536  # tokens searched on each side for a document's start and its separators
_SAMPLE = 16_384  # tokens read at each of 16 places, to estimate the documents' lengths


class Sentinels(NamedTuple):
    """The ids of the three FIM sentinels, of padding, and of the end-of-document token."""

    prefix: int
    middle: int
    suffix: int
    pad: int
    eod: int

    @classmethod
    def find(cls, tokenizer: Tokenizer, extra_tokens: Mapping[Any, str] | None = None) -> Sentinels:
        """Look up the ids. Raises a ForgeError if a token is missing, or is given two roles.

        Args:
            tokenizer: Searched for the spellings of Qwen, StarCoder, SantaCoder and CodeLlama.
            extra_tokens: Other spellings, by role: prefix, middle, suffix, pad or eod.
        """
        id_of = tokenizer.backend.token_to_id
        nearest = max(
            _SPELLINGS, key=lambda spelling: sum(id_of(token) is not None for token in spelling[:3])
        )
        names = dict(zip(_ROLES, nearest, strict=True)) | {"eod": tokenizer.config["eos_token"]}
        if id_of(names["pad"]) is None:  # padding is never trained on, so any token will do
            own = tokenizer.config.get("pad_token")
            names["pad"] = own if isinstance(own, str) and id_of(own) is not None else names["eod"]
        names |= extra_tokens or {}
        if missing := [f"{role} ({token})" for role, token in names.items() if id_of(token) is None]:
            raise ForgeError(
                f"The tokenizer lacks the sentinels for {', '.join(missing)}. Spell them in fim_extra_tokens, "
                "use a tokenizer that has them, or set fim_rate to 0."
            )
        for one, other in combinations(names, 2):
            if names[one] == names[other] and {one, other} != {"pad", "eod"}:
                raise ForgeError(
                    f"The sentinels for {one} and {other} are both {names[one]}. Give each its own token."
                )
        return cls(**{role: id_of(token) or 0 for role, token in names.items()})

    def arrange(
        self, prefix: Sequence[int], middle: Sequence[int], suffix: Sequence[int], spm: bool
    ) -> list[int]:
        """Return the parts with their sentinels, in SPM order if `spm` and else in PSM order.

        With an empty `middle`, the result is the prompt for infilling.
        """
        if spm:
            return [self.prefix, self.suffix, *suffix, self.middle, *prefix, *middle]
        return [self.prefix, *prefix, self.suffix, *suffix, self.middle, *middle]


def with_sentinels(tokenizer: Tokenizer, extra_tokens: Mapping[Any, str] | None = None) -> Tokenizer:
    """Return the tokenizer itself if it has any of the three sentinels, and else a copy with all three added.

    The new tokens take the next ids, and are spelt as `extra_tokens` says or as Qwen's are.
    """
    names = dict(zip(_ROLES[:3], _SPELLINGS[0], strict=False))
    spelt = [(extra_tokens or {}).get(role, name) for role, name in names.items()]
    known = [*spelt, *(token for spelling in _SPELLINGS for token in spelling[:3])]
    if any(tokenizer.backend.token_to_id(token) is not None for token in known):
        return tokenizer
    return tokenizer.with_special_tokens(spelt)


class Cutter:
    """Cuts tokenised text at any character, so that each part has the ids that it would have alone.

    If `fast`, only the tokens near a cut are encoded again. Otherwise each part is encoded again in full.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bytes = _bytes_of_tokens(tokenizer)
        self._sizes = np.array([len(token) for token in self._bytes])
        self.fast = has_known_pretokenizer(tokenizer)
        # [vocab_size]: whether a token starts in the middle of a UTF-8 character. Text cannot be cut before one.
        self.continues = np.array([token[:1] >= b"\x80" and token[:1] < b"\xc0" for token in self._bytes])

    def cut(self, ids: np.ndarray, places: Sequence[float]) -> list[list[int]] | None:
        """Cut the text of `ids`, and return each part's ids. Return None if `ids` start or end inside a character.

        Args:
            ids: [length].
            places: Numbers in [0, 1). Each picks one of the positions between characters, or at either end.
        """
        tokens = ids.tolist()
        if not self.fast:
            text = self._tokenizer.decode_piece(tokens)
            if "\ufffd" in text and not self._is_text(tokens):
                return None
            edges = _edges(text, places)
            return [self._tokenizer.encode_piece(text[a:b]) for a, b in pairwise(edges)]

        data = b"".join(map(self._bytes.__getitem__, tokens))
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return None
        edges = _edges(text, places)
        if len(text) < len(data):
            edges = [len(text[:edge].encode()) for edge in edges]
        ends = self._sizes[ids].cumsum()
        return [self._encode_part(tokens, ends, data, a, b) for a, b in pairwise(edges)]

    def _encode_part(
        self, tokens: list[int], ends: np.ndarray, data: bytes, start: int, stop: int
    ) -> list[int]:
        """Encode the bytes from `start` to `stop`, reusing the tokens between their first and last word boundary."""
        encode = self._tokenizer.encode_piece
        first, last = _WORD_START.search(data, start + 1, stop), _LAST_WORD_START.match(data, start, stop)
        if first and last:
            left, right = first.start(), last.end()
            i, j = ends.searchsorted((left, right)).tolist()
            if ends[i] == left and ends[j] == right:  # always, if this tokenizer wrote the ids
                return (
                    encode(data[start:left].decode())
                    + tokens[i + 1 : j + 1]
                    + encode(data[right:stop].decode())
                )
        return encode(data[start:stop].decode())

    def _is_text(self, tokens: list[int]) -> bool:
        """Return whether the tokens' bytes are valid UTF-8."""
        data = b"".join(map(self._bytes.__getitem__, tokens))
        return data.decode(errors="ignore").encode() == data


def _edges(text: str, places: Sequence[float]) -> list[int]:
    """Turn `places` in [0, 1) into sorted character offsets, with 0 before them and `len(text)` after."""
    return [0, *sorted(int(place * (len(text) + 1)) for place in places), len(text)]


def _bytes_of_tokens(tokenizer: Tokenizer) -> list[bytes]:
    """Return the bytes of each id. They are exact for a byte-level BPE, and for byte tokens such as <0xE6>."""
    definition = json.loads(tokenizer.backend.to_str())
    byte_level = '"ByteLevel"' in json.dumps(definition["decoder"])
    added = {token["id"] for token in definition["added_tokens"]}
    table = [b""] * tokenizer.vocab_size
    for token, number in tokenizer.backend.get_vocab().items():
        if byte_level and number not in added:
            table[number] = bytes_of(token)
        elif re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            table[number] = bytes.fromhex(token[3:5])
        else:
            table[number] = token.encode()
    return table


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


class FimWindows:
    """Windows in which some documents are rearranged for infilling, anew in every epoch.

    Rearranging adds tokens, which push a window's last ones out. The windows therefore overlap by a little more
    than the expected number of added tokens, so that the text lost from one window begins the next.
    """

    def __init__(self, stream: TokenStream, context: int, seed: int, transform: FimTransform) -> None:
        self._stream, self._context, self._seed, self.transform = stream, context, seed, transform
        settings = transform.settings
        starts = range(0, len(stream), max(len(stream) // 16, _SAMPLE))
        sample = np.concatenate([stream.read(start, start + _SAMPLE).input_ids for start in starts])
        pieces = context * np.isin(sample, transform.ends).mean()  # in an average window
        overlap = math.ceil(12 * (1 + 2 * settings.fim_rate * pieces)) if settings.fim_rate else 0
        self._stride = context - min(overlap, context // 2)
        self._around = LOOK_AROUND if settings.fim_no_prefix or settings.fim_split_sample else 1

    def __len__(self) -> int:
        return (len(self._stream) - 1) // self._stride

    def __getitem__(self, index: int) -> Example:
        segments = self.segments(index)
        ids = np.array(list(itertools.chain.from_iterable(segment.ids for segment in segments)), np.int64)
        targets = ids[1:].copy()
        if segments[-1].role == "pad":
            targets[-len(segments[-1].ids) :] = IGNORE
        return Example(ids[:-1], targets)

    def segments(self, index: int) -> list[Segment]:
        """Return the `context` + 1 tokens of example `index`, split into segments by their role."""
        start, length = shuffled(index, len(self), self._seed) * self._stride, self._context + 1
        first = max(start - self._around, 0)
        ids = self._stream.read(first, start + length + self._around).input_ids
        return self.transform.apply(ids, f"{self._seed} {index}", start=start - first, length=length)


def fim_windows(
    shards: Shards,
    context: int,
    seed: int,
    settings: FimSettings,
    stream: TokenStream | None = None,
    tokenizer: Tokenizer | None = None,
) -> FimWindows:
    """Return the training windows, rearranged for infilling.

    Args:
        shards: Plain text, without labels.
        context: The number of tokens in an example.
        seed: Decides the order of the windows, and the cuts.
        settings: Which documents are rearranged, and how.
        stream: The tokens to cut windows from. By default, the shards' training tokens.
        tokenizer: A tokenizer that has the sentinels. By default, the shards' own.
    """
    tokenizer = tokenizer or shards.tokenizer
    if tokenizer is None:
        raise ForgeError(
            f"Fill-in-the-middle needs the tokenizer of {shards.path}. Name it, or set fim_rate to 0."
        )
    if shards.labelled:
        raise ForgeError(f"Fill-in-the-middle would lose the labels of {shards.path}. Set fim_rate to 0.")
    transform = FimTransform(tokenizer, settings)
    return FimWindows(stream or token_streams(shards)[0], context, seed, transform)
