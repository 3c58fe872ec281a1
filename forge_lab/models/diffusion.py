"""Converting an autoregressive model into a diffusion model."""

from dataclasses import replace

import torch

from forge_lab.errors import ForgeError
from forge_lab.models.transformer import Transformer


@torch.no_grad()
def to_diffusion(
    model: Transformer, mask_token_id: int, *, block_size: int | None = None, shifted_logits: bool = False
) -> Transformer:
    """Return a copy of the model that is a diffusion model. It needs training: it has never seen a mask.

    Args:
        model: An autoregressive model.
        mask_token_id: The mask. The vocabulary grows if it lacks this id.
        block_size: Attend both ways only inside blocks of this many tokens. None attends everywhere.
        shifted_logits: Go on predicting the next position, which keeps what the model has learnt. Without
            this, it has to learn to predict each position's own token.
    """
    size = max(model.config.vocab_size, mask_token_id + 1)
    if custom := model.custom_modules():
        raise ForgeError(
            f"A copy would lose this model's custom modules, such as {next(iter(custom)) or 'its own class'}. "
            "Call to_diffusion first, and then change the modules."
        )
    config = replace(model.config, mask_token_id=mask_token_id, vocab_size=size, sliding_window=None)
    copy = Transformer(replace(config, block_size=block_size, shifted_logits=shifted_logits))
    for new, old in zip(copy.parameters(), model.parameters(), strict=True):
        new[: len(old)] = old
        new[len(old) :] = old.mean(0)  # a mask token that the vocabulary lacked
    return copy
