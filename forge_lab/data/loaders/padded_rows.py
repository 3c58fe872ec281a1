"""Labelled documents as padded rows, one document to a row, for a bidirectional model.

If documents were packed end to end, the next prompt would reveal where an answer ends. Here the end token fills the
rest of the row and is a target, so the model learns to choose its answer's length among the masks. A
block-diffusion model never sees a later block, so its rows are filled only to the end of their last block.
"""

import logging

import numpy as np

from forge_lab.data.examples import IGNORE, Example, TrainingData, shuffled
from forge_lab.data.formats.token_file import PAD_ID, boundaries_of
from forge_lab.data.shards import Shards
from forge_lab.data.windows import TAIL_SHARE, TokenStream
from forge_lab.errors import ForgeError

logger = logging.getLogger(__name__)


class PaddedRows:
    """Shuffled documents as next-token examples, padded with `end_id`.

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
