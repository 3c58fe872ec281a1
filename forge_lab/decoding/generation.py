"""`generate_batch`, the one function that decodes with any model, and its short forms."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding import autoregressive, diffusion
from forge_lab.decoding.checks import checked, choose_path, inferring
from forge_lab.decoding.continuations import Continuation, Endings, Generation, PrefixCache, check_prompt
from forge_lab.decoding.diffusion import Denoising, DiffusionRow
from forge_lab.errors import ForgeError
from forge_lab.models import LanguageModel, as_model
from forge_lab.settings.generate import DIFFUSION_SETTINGS, DrawSettings, GenerateSettings


def generate_batch(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    settings: DrawSettings,
    *,
    end_ids: Collection[int] = (),
    tokenizer: Tokenizer | None = None,
    stop: str | Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    batch_size: int = 16,
    progress: Callable[[int], Any] | None = None,
    read: Callable[[str], str] = str,
    on_text: Callable[[str], Any] | None = None,
    cache: PrefixCache | None = None,
) -> list[Generation]:
    """Decode any number of prompts in batches. Batching changes a result only by floating-point rounding.

    Args:
        model: Our transformer, a model of transformers with or without an adapter, or any module from ids to logits.
        prompts: Lists of ids, of any lengths.
        settings: How many tokens to draw, and how.
        end_ids: Tokens that end a continuation.
        tokenizer: If given, each result has its `text`.
        stop: Strings that end a continuation. They are looked for in the new text only, across tokens.
        seeds: One for each prompt, in place of `settings.seed`. Without them, equal prompts get equal samples.
        batch_size: The most prompts in one pass. Those of similar lengths go together. If a batch would
            change the model's logits, as padding does in a recurrent one, each prompt runs alone.
        progress: Called with a number of prompts as they are finished: singly, or for diffusion by the batch.
        read: Maps the text written so far to the part that is the result's `text`, and in which `stop` is sought.
        on_text: For one prompt: called with each new piece of its text. The pieces add up to the result's `text`,
            and none holds half a character or the start of a stop string. A diffusion model gives each piece once
            no mask is left before it.
        cache: For one prompt: with the same one in each turn of a conversation, only new tokens are computed.

    Returns:
        A result for each prompt, in their order. For a diffusion model each is a `Denoising`.
    """
    endings = Endings(end_ids, [stop] if isinstance(stop, str) else stop, tokenizer, read)
    seeds = [settings.seed] * len(prompts) if seeds is None else seeds
    if len(seeds) != len(prompts):
        raise ForgeError(f"There are {len(seeds)} seeds for {len(prompts)} prompts. Give one for each.")
    if batch_size < 1:
        raise ForgeError(f"batch_size cannot be {batch_size}. Give 1 or more.")
    if (on_text or cache) and not (len(prompts) == 1 and tokenizer):
        raise ForgeError("on_text and cache need one prompt and a tokenizer. Give those, or leave them out.")
    model = as_model(model)
    settings = _decoding_settings(model, settings)
    # Longest first: little is padded, and a lack of memory shows at once.
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    results: dict[int, Generation] = {}
    try:
        with inferring(model), diffusion.using_block_size(model, settings.block_size):
            rows = [
                _row(model, prompt, seed, settings, endings, on_text, progress and partial(progress, 1))
                for prompt, seed in zip(prompts, seeds, strict=True)
            ]
            decode: Any = diffusion.fill if model.is_diffusion else autoregressive.extend
            plain, batch_size = choose_path(model, prompts, settings, batch_size)
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
                chosen = checked(model, settings, len(batch), plain=plain)
                found = decode(model, [rows[i] for i in batch], chosen, cache, plain=plain)
                results.update(zip(batch, found, strict=True))
                if progress and (model.is_diffusion or not settings.gen_length):  # no token ends these rows
                    progress(len(batch))
    except torch.OutOfMemoryError:
        batched = min(batch_size, len(prompts)) > 1
        remedy = "Lower batch_size or gen_length." if batched else "Shorten the prompt or gen_length."
        raise ForgeError(f"Decoding does not fit in this GPU's memory. {remedy}") from None
    return [results[i] for i in range(len(prompts))]


def generate(
    model: nn.Module, prompt: Sequence[int], settings: DrawSettings, *, end_ids: Collection[int] = ()
) -> Generation:
    """Continue one prompt with an autoregressive model, until an end token, `gen_length` or the context's end."""
    if as_model(model).is_diffusion:
        raise ForgeError("This is a diffusion model, which does not predict the next token. Use denoise.")
    return generate_batch(model, [prompt], settings, end_ids=end_ids)[0]


def denoise(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    settings: GenerateSettings,
    *,
    end_ids: Collection[int] = (),
    seeds: Sequence[int] | None = None,
) -> list[Denoising]:
    """Fill the masks in each prompt, and `gen_length` more after it, with a diffusion model and in one batch.

    One of `end_ids` ends a row if it comes after the last given token, once no mask is left before it.
    """
    if not as_model(model).is_diffusion:
        raise ForgeError("This model is autoregressive. Use generate, or train with objective=diffusion.")
    found = generate_batch(
        model, prompts, settings, end_ids=end_ids, seeds=seeds, batch_size=len(prompts) or 1
    )
    return cast("list[Denoising]", found)


def stream(
    model: nn.Module,
    prompt: Sequence[int],
    settings: DrawSettings,
    on_text: Callable[[str], Any],
    *,
    tokenizer: Tokenizer,
    **options: Any,
) -> Generation:
    """Decode one prompt, and call `on_text` with each new piece of its text. `options` are `generate_batch`'s."""
    return generate_batch(model, [prompt], settings, on_text=on_text, tokenizer=tokenizer, **options)[0]


def _decoding_settings(model: LanguageModel, settings: DrawSettings) -> GenerateSettings:
    """Return the part of `settings` that decoding reads. Refuse diffusion's settings for any other model."""
    fields = GenerateSettings.model_fields
    chosen = GenerateSettings(**{name: value for name, value in settings.given().items() if name in fields})
    if model.is_diffusion:
        return chosen
    for name in DIFFUSION_SETTINGS:
        if getattr(chosen, name) not in (fields[name].default, "none"):
            raise ForgeError(f"{name} is for diffusion models, and this one is autoregressive. Leave it out.")
    return chosen.replace(gen_length=settings.gen_length)  # a subclass may have another default


def _row(
    model: Any,
    prompt: Sequence[int],
    seed: int,
    settings: GenerateSettings,
    endings: Endings,
    on_text: Callable[[str], Any] | None,
    on_end: Callable[[], Any] | None,
) -> Continuation | DiffusionRow:
    """Check a prompt, and return its state before the first pass."""
    if model.is_diffusion:
        return DiffusionRow(prompt, model.config, settings, endings, seed, model.device, on_text)
    check_prompt(prompt, model.vocab_size, model.context - 1)
    room = model.context - len(prompt)
    return Continuation(prompt, settings.gen_length, room, endings, on_text, seed, on_end)
