"""Next-token examples: windows of `context` tokens, cut from the concatenated documents."""

from forge_lab.data.examples import Example, Examples, TrainingData, shuffled
from forge_lab.data.fim import fim_windows
from forge_lab.data.shards import Shards, TokenStream, token_streams
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.settings import FimSettings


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
