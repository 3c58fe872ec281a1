"""Next-token examples: windows of `context` tokens, cut from the concatenated documents."""

import bisect
import itertools
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from forge_lab.data.examples import IGNORE, Example, Examples, TrainingData, shuffled
from forge_lab.data.fim import FimTransform, Segment
from forge_lab.data.formats.recognise import open_token_file
from forge_lab.data.formats.token_file import Row, TokenFile, check_row
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import FimSettings

TAIL_SHARE = 0.05  # the share of tokens held out if the shards have no validation documents
LOOK_AROUND = 65_536  # tokens searched on each side for a document's start and its separators
_SAMPLE = 16_384


class TokenStream:
    """The documents of some shards, concatenated into one sequence of tokens.

    Args:
        files: The shards, in order.
        vocab_size: Reading an id at or above this raises a ForgeError.
        span: The part of the sequence to use. Positions count from its start.
    """

    def __init__(self, files: Iterable[TokenFile], vocab_size: int, span: slice = slice(None)) -> None:
        self._files, self._vocab_size = list(files), vocab_size
        self._starts = [0, *itertools.accumulate(file.tokens for file in self._files)]
        self._span = range(self._starts[-1])[span]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the paths, not the tokens: a spawned worker opens the files itself."""
        paths, span = [file.path for file in self._files], slice(self._span.start, self._span.stop)
        return _reopen, (paths, self._vocab_size, span)

    def __len__(self) -> int:
        return len(self._span)

    def read(self, start: int, stop: int) -> Row:
        """Return the ids and labels from `start` to `stop` as int64, cut short at the stream's end."""
        wanted, pieces = self._span[start:stop], []
        start = wanted.start
        while start < wanted.stop:
            shard = bisect.bisect_right(self._starts, start) - 1
            file, first = self._files[shard], self._starts[shard]
            pieces.append(file.read(start - first, wanted.stop - first))
            check_row(pieces[-1], self._vocab_size, file.path)
            start += len(pieces[-1].input_ids)
        ids = np.concatenate([piece.input_ids.astype(np.int64) for piece in pieces])
        if all(piece.labels is None for piece in pieces):
            return Row(ids)
        return Row(ids, np.concatenate([piece.labels_or_ids().astype(np.int64) for piece in pieces]))


class TokenWindows:
    """Next-token examples: the stream cut into windows of `context` tokens, shuffled anew in every epoch."""

    def __init__(self, stream: TokenStream, context: int, seed: int) -> None:
        self._stream, self._context, self._seed = stream, context, seed

    def __len__(self) -> int:
        return (len(self._stream) - 1) // self._context

    def __getitem__(self, index: int) -> Example:
        start = shuffled(index, len(self), self._seed) * self._context
        row = self._stream.read(start, start + self._context + 1)
        return Example(row.input_ids[:-1], row.labels_or_ids()[1:])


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


def next_token_data(
    shards: Shards,
    context: int,
    seed: int,
    fim: FimSettings | None = None,
    tokenizer: Tokenizer | None = None,
) -> TrainingData:
    """Return training and validation windows. The validation windows depend on neither the seed nor `fim`.

    Args:
        shards: The tokenised documents.
        context: The number of tokens in an example.
        seed: Decides the order of the training windows, and the FIM cuts.
        fim: With a `fim_rate` above 0, training windows are rearranged for infilling.
        tokenizer: Replaces the shards' own. It must give their tokens the same ids, and may have more.
    """
    train, val = token_streams(shards)
    if len(train) <= context:
        raise ForgeError(
            f"{shards.path} leaves {len(train):,} tokens to train on, and one context of {context:,} "
            f"needs {context + 1:,}. Convert more text, or set a shorter context."
        )
    examples: Examples = (
        fim_windows(shards, context, seed, fim, train, tokenizer)
        if fim and fim.fim_rate
        else TokenWindows(train, context, seed)
    )
    return TrainingData(
        train=examples,
        val=TokenWindows(val, min(context, len(val) - 1), seed=0),
        vocab_size=shards.vocab_size,
        tokenizer=tokenizer or shards.tokenizer,
        fingerprint=shards.fingerprint,
    )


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


def token_streams(shards: Shards) -> tuple[TokenStream, TokenStream]:
    """Return the training and validation streams. Without validation documents, the last 5% is held out."""
    files, size = list(shards.files("train")), shards.vocab_size
    if shards.count_tokens("val") > 1:
        return TokenStream(files, size), TokenStream(shards.files("val"), size)
    held_out = max(2, int(TAIL_SHARE * shards.count_tokens("train")))
    return TokenStream(files, size, slice(-held_out)), TokenStream(files, size, slice(-held_out, None))


def _reopen(paths: list[Path], vocab_size: int, span: slice) -> TokenStream:
    return TokenStream(map(open_token_file, paths), vocab_size, span)
