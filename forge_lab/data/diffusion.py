"""Masked-diffusion examples: a random share of the tokens is masked, and their loss is weighted by its inverse."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from forge_lab.data.examples import IGNORE, Example, Examples, TrainingData, shuffled
from forge_lab.data.formats.token_file import PAD_ID, boundaries_of
from forge_lab.data.shards import TAIL_SHARE, Shards, TokenStream
from forge_lab.errors import ForgeError

logger = logging.getLogger(__name__)
MIN_RATE = 0.001  # the lowest masking rate, which keeps the weight 1 / rate finite


class MaskedExamples:
    """Next-token examples, turned into examples whose mean loss bounds the negative log-likelihood.

    Only targets are masked, so a prompt never is. A masked token's loss weight is 1 / the share of tokens
    masked, and an unmasked token's is 0.

    Args:
        examples: Next-token examples.
        mask_id: The id that replaces a masked token.
        seed: With an example's index, it decides the noise.
        block_size: Draw the share for each block of this many tokens. None draws one for the row, as LLaDA does.
        shifted_logits: Put each target one position before its token.
    """

    def __init__(
        self,
        examples: Examples,
        mask_id: int,
        seed: int,
        *,
        block_size: int | None = None,
        shifted_logits: bool = False,
    ) -> None:
        self._examples, self.mask_id, self._seed = examples, mask_id, seed
        self.block_size, self.shifted_logits = block_size, shifted_logits

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        ids, following, _ = self._examples[index]
        predicted = following != IGNORE
        # In plain text the first token can be masked too, except with shifted logits: no position precedes it.
        maskable = np.concatenate([[predicted.all() and not self.shifted_logits], predicted[:-1]])
        generator = np.random.default_rng([self._seed, index, self.mask_id])
        if self.block_size:
            weights = _block_weights(maskable, self.block_size, generator)
        else:
            rate = MIN_RATE + (1 - MIN_RATE) * generator.random()
            weights = (maskable & (generator.random(len(ids)) < rate)) / rate
        noised, targets = np.where(weights > 0, self.mask_id, ids), np.where(maskable, ids, IGNORE)
        if self.shifted_logits:
            if self.block_size:
                # A block's first token is predicted from the last position of the clean block before it, which cannot
                # see the token whether it is masked or not. So it always has a loss.
                weights[:: self.block_size] = maskable[:: self.block_size]
            targets, weights = np.roll(targets, -1), np.roll(weights, -1)
        return Example(noised, targets, weights.astype(np.float32))


def _block_weights(maskable: np.ndarray, block_size: int, generator: np.random.Generator) -> np.ndarray:
    """Choose k of each block's n maskable tokens, with k uniform from 1 to n, and return loss weights [tokens].

    The chosen tokens get n / k, and the others 0. The expected loss is the same as with a random masking rate, with
    less variance: every block has a masked token, and no weight exceeds n. `maskable` is bool [tokens].
    """
    blocks = np.pad(maskable, (0, -len(maskable) % block_size)).reshape(-1, block_size)
    available = blocks.sum(axis=1, keepdims=True)
    chosen = generator.integers(np.maximum(available, 1)) + 1
    ranks = np.where(blocks, generator.random(blocks.shape), 1).argsort(axis=1).argsort(axis=1)
    return np.where(ranks < chosen, available / chosen, 0.0).flatten()[: len(maskable)]


def diffusion_data(
    data: TrainingData,
    mask_id: int,
    seed: int,
    *,
    block_size: int | None = None,
    shifted_logits: bool = False,
) -> TrainingData:
    """Wrap each split of `data` in `MaskedExamples`. The validation noise does not depend on the seed.

    `block_size` and `shifted_logits` must be those of the model's config.
    """
    masked = partial(MaskedExamples, mask_id=mask_id, block_size=block_size, shifted_logits=shifted_logits)
    return replace(
        data,
        train=masked(data.train, seed=seed),
        val=masked(data.val, seed=0),
        val_sources={name: masked(source, seed=0) for name, source in data.val_sources.items()},
        vocab_size=max(data.vocab_size, mask_id + 1),
    )


def mask_id_of(data: TrainingData) -> int:
    """Return the id of the tokenizer's mask token or, if it has none, a new id after the vocabulary."""
    name = data.tokenizer.config.get("mask_token") if data.tokenizer else None
    found = data.tokenizer.backend.token_to_id(name) if data.tokenizer and isinstance(name, str) else None
    return data.vocab_size if found is None else found


class PaddedRows:
    """Shuffled labelled documents as next-token examples, one in each, padded with `end_id`.

    If documents were packed end to end, the next prompt would show a bidirectional model where an answer ends. Here
    the end token fills the rest of the row and is a target, so the model learns to choose its answer's length among
    the masks. A block-diffusion model never sees a later block, so its rows need less filling.

    `documents` is [documents, 2]: each one's start and stop in `stream`. A row has `width` tokens or, with a
    `block_size`, ends with the block in which its document ends, if that comes first.
    """

    def __init__(
        self,
        stream: TokenStream,
        documents: np.ndarray,
        width: int,
        end_id: int,
        seed: int,
        block_size: int | None = None,
    ) -> None:
        self._stream, self._documents = stream, documents
        self._width, self._end_id, self._seed, self._block_size = width, end_id, seed, block_size

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, index: int) -> Example:
        start, stop = self._documents[shuffled(index, len(self), self._seed)].tolist()
        row = self._stream.read(start, min(stop, start + self._width))
        # Drop unlabelled tokens after the last answer. They are never masked, so they would reveal where it ends.
        end = 1 + np.flatnonzero(row.labels_or_ids() != IGNORE)[-1]
        ids, labels = row.input_ids[:end], row.labels_or_ids()[:end]
        room = self._width - end
        if size := self._block_size:
            room = min(room, -end % size)
            labelled = np.pad(labels != IGNORE, (0, -end % size)).reshape(-1, size)
            follows_an_answer = labelled.cumsum(axis=1).flatten()[:end] > 0  # in the same block
            labels = np.where(follows_an_answer & (labels == IGNORE), ids.astype(np.int64), labels)
        padding = np.full(room, self._end_id)
        return Example(np.r_[ids, padding], np.r_[labels[1:], padding, IGNORE])


def padded_row_data(
    shards: Shards, context: int, seed: int, *, full_width: bool = False, block_size: int | None = None
) -> TrainingData:
    """Return one row for each document. Without validation documents, the last ones are held out.

    Rows are as wide as the longest document, up to `context`. With `full_width` they are always `context` wide.
    With a `block_size`, each ends with its own last block instead.
    """
    lengths, count = shards.lengths(), shards.count_documents("train")
    if not shards.count_tokens("val"):
        count -= max(1, int(TAIL_SHARE * count))
    useful = np.array([(row.labels_or_ids()[1:context] != IGNORE).any() for row in shards.rows()], bool)
    if not (useful[:count].any() and useful[count:].any()):
        raise ForgeError(
            f"{shards.path} has too few documents with an answer in their first {context:,} tokens to train on "
            "some and validate on others. Add more, or set a longer context."
        )
    if left_out := int((~useful).sum()):
        logger.warning(
            "%d of %d documents are left out: no answer begins in the context.", left_out, len(useful)
        )
    if cut := int((lengths[useful] > context).sum()):
        logger.warning("%d of %d documents are cut to the context of %d tokens.", cut, len(lengths), context)
    stream, boundaries = TokenStream(shards.files(), shards.vocab_size), boundaries_of(lengths)
    documents = np.column_stack([boundaries[:-1], boundaries[1:]])
    width = context if full_width or block_size else min(context, int(lengths.max()))
    end_id = shards.tokenizer.eos_id if shards.tokenizer else PAD_ID
    return TrainingData(
        train=PaddedRows(stream, documents[:count][useful[:count]], width, end_id, seed, block_size),
        val=PaddedRows(stream, documents[count:][useful[count:]], width, end_id, 0, block_size),
        vocab_size=shards.vocab_size,
        tokenizer=shards.tokenizer,
        fingerprint=shards.fingerprint,
    )
