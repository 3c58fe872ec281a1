"""Cutting tokenised text at any character, so that each part has the ids that it would have alone."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from forge_lab.data.conversion.words import has_known_pretokenizer
from forge_lab.data.tokenizer import Tokenizer, bytes_of

# Positions at which every known pre-tokenizer starts a new word, whatever the surrounding text: before a space that
# follows a visible ASCII character, and before a line end that follows a letter or a digit. BPE never merges across
# words, so the tokens between two such positions do not change.
_WORD_START = re.compile(rb"(?<=[!-~]) |(?<=[0-9A-Za-z])[\r\n]")
_LAST_WORD_START = re.compile(rb"(?s:.*)(?:(?<=[!-~])(?= )|(?<=[0-9A-Za-z])(?=[\r\n]))")


class Cutter:
    """Cuts tokenised text for fill-in-the-middle.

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
