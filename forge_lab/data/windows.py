"""Next-token examples: windows of one context, cut from the documents laid end to end."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from forge_lab.data.examples import Example, TrainingData, shuffled
from forge_lab.data.megatron import MegatronPair
from forge_lab.data.shards import Shards, check_ids
from forge_lab.errors import ForgeError

TAIL_SHARE = 0.05  # of the tokens, held out where the shards have no validation documents


class TokenWindows:
    """The windows within `span` of the shards' tokens, shuffled. In an epoch, each is seen once."""

    def __init__(
        self, pairs: Sequence[MegatronPair], span: range, *, context: int, vocab_size: int, seed: int
    ) -> None:
        self._pairs, self._span = pairs, span
        self._context, self._vocab_size, self._seed = context, vocab_size, seed
        self._starts = [0, *itertools.accumulate(len(pair.tokens) for pair in pairs)]

    def __len__(self) -> int:
        return (len(self._span) - 1) // self._context

    def __getitem__(self, index: int) -> Example:
        start = self._span.start + shuffled(index, len(self), self._seed) * self._context
        ids = self._read(start, start + self._context + 1)
        return Example(ids[:-1], ids[1:])

    def _read(self, start: int, stop: int) -> np.ndarray:
        pieces = []
        while start < stop:
            shard = bisect.bisect_right(self._starts, start) - 1
            pair, first = self._pairs[shard], self._starts[shard]
            pieces.append(pair.tokens[start - first : stop - first])
            check_ids(pieces[-1], self._vocab_size, pair.path)
            start += len(pieces[-1])
        return np.concatenate(pieces, dtype=np.int64)


def next_token_data(shards: Shards, context: int, seed: int) -> TrainingData:
    """Training and validation windows. The validation windows do not depend on the seed."""
    train_pairs, train_span = shards.pairs["train"], range(shards.count_tokens("train"))
    val_pairs, val_span = shards.pairs["val"], range(shards.count_tokens("val"))
    if len(val_span) < 2:
        cut = len(train_span) - max(2, int(TAIL_SHARE * len(train_span)))
        val_pairs, val_span, train_span = train_pairs, train_span[cut:], train_span[:cut]
    if len(train_span) <= context:
        raise ForgeError(
            f"{shards.path} leaves {len(train_span):,} tokens to train on, and one context of {context:,} "
            f"needs {context + 1:,}. Convert more text, or set a shorter context."
        )
    size = shards.vocab_size
    return TrainingData(
        train=TokenWindows(train_pairs, train_span, context=context, vocab_size=size, seed=seed),
        val=TokenWindows(
            val_pairs, val_span, context=min(context, len(val_span) - 1), vocab_size=size, seed=0
        ),
        vocab_size=size,
        tokenizer=shards.tokenizer,
        fingerprint=shards.fingerprint,
    )
