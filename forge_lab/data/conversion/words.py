"""Faster tokenising with a cache of words. BPE never merges across words, so each is encoded only once."""

import json
import re
from array import array

import numpy as np

from forge_lab.data.tokenizer import Tokenizer

_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KNOWN_SPLITS = (_QWEN, _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"))  # the second is Llama 3's
# Matches up to the next place where an ASCII letter or digit is followed by any other ASCII character. Every known
# tokenizer ends a word there. The first alternative is only a fast path for the usual case.
_STRETCH = re.compile(
    r"[^0-9A-Za-z]*[0-9A-Za-z]+(?![0-9A-Za-z\x80-\U0010ffff])"
    r"|.+?(?:(?<=[0-9A-Za-z])(?![0-9A-Za-z\x80-\U0010ffff])|\Z)",
    re.DOTALL,
)
MAX_CACHED = 4_000_000  # characters, which take about 50 MB


class WordCache:
    """Encodes texts to the same ids as the tokenizer, but calls it only for words that are not cached."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder().values()
        self.usable = has_known_pretokenizer(tokenizer) and all(token.special for token in added)
        self._known: dict[str, bytes] = {}
        self._size = 0

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """Return the ids of each text, as int32 [length]."""
        if not self.usable:
            return [np.array(ids, np.intc) for ids in self._tokenizer.encode_batch(texts)]
        if self._size > MAX_CACHED:
            self._known, self._size = {}, 0
        known, split = self._known, [_STRETCH.findall(text) for text in texts]
        new = list(set[str]().union(*split).difference(known))
        known.update(
            zip(new, (array("i", ids).tobytes() for ids in self._tokenizer.encode_batch(new)), strict=True)
        )
        self._size += sum(map(len, new))
        return [np.frombuffer(b"".join(map(known.__getitem__, stretches)), np.intc) for stretches in split]


def has_known_pretokenizer(tokenizer: Tokenizer) -> bool:
    """Return whether this is a byte-level BPE that splits words as GPT-2, StarCoder, Qwen or Llama 3 does."""
    definition = json.loads(tokenizer.backend.to_str())
    model, splitter = definition["model"], definition["pre_tokenizer"] or {}
    *earlier, last = splitter.get("pretokenizers") or [splitter]
    patterns = [step for step in earlier if step["type"] != "Digits"]
    known = [
        step
        for step in patterns
        if step.get("pattern", {}).get("Regex") in _KNOWN_SPLITS
        and step["behavior"] == "Isolated"
        and not step["invert"]
    ]
    return bool(
        model["type"] == "BPE"
        and not any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))
        and (definition["normalizer"] or {"type": "NFC"})["type"] == "NFC"
        and (definition["decoder"] or {}).get("type") == last.get("type") == "ByteLevel"
        and not last["add_prefix_space"]
        and patterns == known
        and len(known) + last.get("use_regex", True) == 1
        and all(
            token["special"] or not (token["lstrip"] or token["rstrip"] or re.search(r"\s", token["content"]))
            for token in definition["added_tokens"]
        )
    )
