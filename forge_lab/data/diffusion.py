"""Masked-diffusion examples: some tokens hidden, and the loss weighted by how few were."""

from dataclasses import replace

import numpy as np

from forge_lab.data.examples import IGNORE, Example, Examples, TrainingData

LEAST_RATE = 0.001  # of masking, which keeps the weight 1 / rate finite


class MaskedExamples:
    """Next-token examples, turned into examples of LLaDA's objective.

    Each draws a rate, and masks at that rate the tokens that had been targets; a prompt is never masked.
    A masked token weighs 1 / rate and an unmasked one 0, so the mean loss bounds the negative log-likelihood.
    """

    def __init__(self, examples: Examples, mask_id: int, seed: int) -> None:
        self._examples, self.mask_id, self._seed = examples, mask_id, seed

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        ids, following, _ = self._examples[index]
        predicted = following != IGNORE
        maskable = np.concatenate([[predicted.all()], predicted[:-1]])  # the first token too, in plain text
        generator = np.random.default_rng([self._seed, index, self.mask_id])
        rate = LEAST_RATE + (1 - LEAST_RATE) * generator.random()
        masked = maskable & (generator.random(len(ids)) < rate)
        return Example(
            np.where(masked, self.mask_id, ids),
            np.where(maskable, ids, IGNORE),
            (masked / rate).astype(np.float32),
        )


def diffusion_data(data: TrainingData, mask_id: int, seed: int) -> TrainingData:
    """The same rows under the diffusion objective. The validation noise does not depend on the seed."""
    return replace(
        data,
        train=MaskedExamples(data.train, mask_id, seed),
        val=MaskedExamples(data.val, mask_id, 0),
        val_sources={name: MaskedExamples(source, mask_id, 0) for name, source in data.val_sources.items()},
        vocab_size=max(data.vocab_size, mask_id + 1),
    )


def mask_id_of(data: TrainingData) -> int:
    """The tokenizer's mask token or, where it has none, a new id after the vocabulary."""
    name = data.tokenizer.config.get("mask_token") if data.tokenizer else None
    found = data.tokenizer.backend.token_to_id(name) if data.tokenizer and isinstance(name, str) else None
    return data.vocab_size if found is None else found
