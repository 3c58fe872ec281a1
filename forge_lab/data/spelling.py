"""Tokens as text for a reader. A token may hold only part of a character, which cannot be decoded alone."""

import codecs
import re
from collections.abc import Iterator, Sequence

from tokenizers import decoders

from forge_lab.data.tokenizer import BYTE_TOKEN, INCOMPLETE, Tokenizer, bytes_of

_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as `surrogateescape` decodes one


def spell(tokenizer: Tokenizer | None, ids: Sequence[int]) -> str:
    """Return the text of `ids`. A byte that makes no whole character is written as `<0xE4>`.

    Without a tokenizer, write the ids themselves.
    """
    if tokenizer is None:
        return "".join(f"{token} " for token in ids)
    if INCOMPLETE not in (text := tokenizer.decode_piece([int(token) for token in ids])):
        return text
    text = b"".join(_bytes(tokenizer, token) for token in ids).decode(errors="surrogateescape")
    return _STRAY_BYTE.sub(lambda stray: f"<0x{ord(stray[0]) & 0xFF:02X}>", text)


def character_groups(tokenizer: Tokenizer | None, ids: Sequence[int]) -> Iterator[slice]:
    """Split `ids` into the shortest slices that cut no character. Most hold one token."""
    decoder, start = codecs.getincrementaldecoder("utf-8")("ignore"), 0
    for stop, token in enumerate(ids, 1):
        decoder.decode(_bytes(tokenizer, token) if tokenizer else b"")
        unfinished, _ = decoder.getstate()
        if not unfinished or stop == len(ids):
            yield slice(start, stop)
            start = stop


def first_tokens(tokenizer: Tokenizer | None, ids: Sequence[int], count: int) -> list[int]:
    """Return the first `count` of `ids`, and any more that their last character needs."""
    ends = (group.stop for group in character_groups(tokenizer, ids) if group.stop >= count)
    return [int(token) for token in ids[: next(ends, None)]]


def _bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """Return the UTF-8 bytes that a token stands for."""
    if INCOMPLETE in (text := tokenizer.decode_piece([int(token)])):
        name = tokenizer.backend.id_to_token(int(token)) or ""
        if BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(name[3:5])
        if isinstance(tokenizer.backend.decoder, decoders.ByteLevel):
            return bytes_of(name)
    return text.encode()
