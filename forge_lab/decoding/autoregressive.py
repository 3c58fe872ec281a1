"""One token after another, with a KV cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from forge_lab.errors import ForgeError
from forge_lab.models import KVCache, Transformer
from forge_lab.settings.generate import DrawSettings


@dataclass(frozen=True)
class Generation:
    """The new tokens, an end token included, and why there are no more."""

    tokens: list[int]
    forward_passes: int
    finish_reason: Literal["end", "gen_length", "context"]
    text: str | None = None


@torch.inference_mode()
def generate(
    model: Transformer, prompt: Sequence[int], settings: DrawSettings, *, end_ids: Collection[int] = ()
) -> Generation:
    """Continue `prompt` until one of `end_ids`, `settings.gen_length` or the end of the context."""
    if model.config.bidirectional:
        raise ForgeError("This is a diffusion model, which does not predict the next token. Use denoise.")
    context = model.config.max_position_embeddings
    check_prompt(prompt, model.config.vocab_size, context - 1)
    device = model.lm_head.weight.device
    generator = torch.Generator(device).manual_seed(settings.seed)
    count = min(settings.gen_length, context - len(prompt))
    cache = KVCache(model, 1, len(prompt) + count)
    ids = torch.tensor([list(prompt)], device=device)
    tokens: list[int] = []
    for _ in range(count):
        logits = model.lm_head(model.model(ids, cache=cache)[:, -1])
        ids = draw(logits, settings.temperature, settings.top_p, generator)
        tokens.append(int(ids))
        if tokens[-1] in end_ids:
            return Generation(tokens, len(tokens), "end")
    return Generation(tokens, len(tokens), "gen_length" if count == settings.gen_length else "context")


def draw(logits: Tensor, temperature: float, top_p: float, generator: torch.Generator) -> Tensor:
    """One id for each row of logits, from the fewest likeliest tokens whose probabilities reach `top_p`."""
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    scaled = (logits.double() - logits.amax(-1, keepdim=True)) / temperature
    probabilities, order = scaled.softmax(-1).sort(descending=True)
    probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    return order.gather(-1, torch.multinomial(probabilities, 1, generator=generator))


def check_prompt(prompt: Sequence[int], vocab_size: int, longest: int) -> None:
    if not len(prompt):
        raise ForgeError("The prompt is empty. Give at least one token.")
    if len(prompt) > longest:
        raise ForgeError(
            f"The prompt has {len(prompt):,} tokens, and the model's context has room for {longest:,}. Shorten it."
        )
    if outside := [token for token in prompt if not 0 <= token < vocab_size]:
        raise ForgeError(
            f"The prompt's id {outside[0]} is outside the model's vocabulary. Use ids from 0 to {vocab_size - 1}."
        )
