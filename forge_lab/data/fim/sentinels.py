"""The special tokens of fill-in-the-middle, found in a tokenizer under any of their usual spellings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError

_ROLES = ("prefix", "middle", "suffix", "pad")
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),  # Qwen, and ours
    ("<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>"),  # StarCoder
    ("<fim-prefix>", "<fim-middle>", "<fim-suffix>", "<fim-pad>"),  # SantaCoder
    ("▁<PRE>", "▁<MID>", "▁<SUF>", "<pad>"),  # CodeLlama
    ("<PRE>", "<MID>", "<SUF>", "<pad>"),
)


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
