"""An autoregressive model as the start of a diffusion model."""

from dataclasses import replace

import torch

from forge_lab.errors import ForgeError
from forge_lab.models.transformer import Transformer


@torch.no_grad()
def to_diffusion(model: Transformer, mask_token_id: int) -> Transformer:
    """A bidirectional copy. It needs training: its logits are still for the next position, not their own."""
    size = max(model.config.vocab_size, mask_token_id + 1)
    if custom := model.custom_modules():
        raise ForgeError(
            f"A copy would lose this model's custom modules, such as {next(iter(custom)) or 'its own class'}. "
            "Call to_diffusion first, and then change the modules."
        )
    copy = Transformer(
        replace(model.config, mask_token_id=mask_token_id, vocab_size=size, sliding_window=None)
    )
    for new, old in zip(copy.parameters(), model.parameters(), strict=True):
        new[: len(old)] = old
        new[len(old) :] = old.mean(0)  # a mask token that the vocabulary lacked
    return copy
