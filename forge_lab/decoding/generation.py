"""One interface to decoding, for our transformer, causal or diffusion, and for transformers' models."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding import autoregressive, pretrained
from forge_lab.decoding.continuations import (
    Continuation,
    Endings,
    Generation,
    PrefixCache,
    check_prompt,
)
from forge_lab.decoding.diffusion import fill_masks
from forge_lab.decoding.layers import CompileTimer
from forge_lab.errors import ForgeError
from forge_lab.kernels.attention import without_cudnn_attention
from forge_lab.models import Transformer
from forge_lab.models.causal import CausalModel
from forge_lab.settings.generate import DIFFUSION_SETTINGS, DrawSettings, GenerateSettings

Model = Transformer | CausalModel


def generate(
    model: Model, prompt: Sequence[int], settings: DrawSettings, *, end_ids: Collection[int] = ()
) -> Generation:
    """Continue one prompt of an autoregressive model until one of `end_ids`, `gen_length` or the context's end."""
    if _is_diffusion(model):
        raise ForgeError("This is a diffusion model, which does not predict the next token. Use denoise.")
    return _continue(model, [prompt], settings, Endings(end_ids), [settings.seed], 1)[0]


def generate_batch(
    model: Model,
    prompts: Sequence[Sequence[int]],
    settings: DrawSettings,
    *,
    end_ids: Collection[int] = (),
    tokenizer: Tokenizer | None = None,
    stop: Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    batch_size: int = 16,
    progress: Callable[[int], Any] | None = None,
) -> list[Generation]:
    """Decode any number of prompts. Each gets what it would get alone, but for floating-point rounding.

    Args:
        model: Our transformer, or a model of transformers with or without an adapter.
        prompts: Lists of ids, of any lengths.
        settings: How many tokens to draw, and how.
        end_ids: Tokens that end a continuation.
        tokenizer: If given, each result has its `text`.
        stop: Strings that end a continuation. They are looked for in the new text only, across tokens.
        seeds: One for each prompt, in place of `settings.seed`. Without them, equal prompts get equal samples.
        batch_size: The most prompts in one pass. Those of similar lengths go together.
        progress: Called after each batch with its number of prompts.

    Returns:
        A result for each prompt, in their order. For a diffusion model each is a `Denoising`.
    """
    endings, seeds = (
        Endings(end_ids, stop, tokenizer),
        [settings.seed] * len(prompts) if seeds is None else seeds,
    )
    if len(seeds) != len(prompts):
        raise ForgeError(f"There are {len(seeds)} seeds for {len(prompts)} prompts. Give one for each.")
    if batch_size < 1:
        raise ForgeError(f"batch_size cannot be {batch_size}. Give 1 or more.")
    with _explaining_memory(min(batch_size, len(prompts))):
        if _is_diffusion(model):
            return _denoise(model, prompts, settings, endings, seeds, batch_size, progress=progress)
        _refuse_diffusion_settings(settings)
        return _continue(model, prompts, settings, endings, seeds, batch_size, progress=progress)


def stream(
    model: Model,
    prompt: Sequence[int],
    settings: DrawSettings,
    on_text: Callable[[str], Any],
    *,
    tokenizer: Tokenizer,
    end_ids: Collection[int] = (),
    stop: Sequence[str] = (),
    cache: PrefixCache | None = None,
) -> Generation:
    """Decode one prompt, and call `on_text` with each new piece of its text. See `generate_batch` for the rest.

    The pieces add up to the result's `text`: none holds half a character or the start of a stop string.
    With the same `cache` in each turn of a conversation, the model computes only the tokens that are new.
    A diffusion model leaves `cache` unused, and gives each piece once no mask is left before it.
    """
    endings = Endings(end_ids, stop, tokenizer)
    with _explaining_memory(1):
        if _is_diffusion(model):
            return _denoise(model, [prompt], settings, endings, [settings.seed], 1, on_text)[0]
        _refuse_diffusion_settings(settings)
        return _continue(model, [prompt], settings, endings, [settings.seed], 1, on_text, cache)[0]


@without_cudnn_attention()
def _continue(
    model: Model,
    prompts: Sequence[Sequence[int]],
    settings: DrawSettings,
    endings: Endings,
    seeds: Sequence[int],
    batch_size: int,
    on_text: Callable[[str], Any] | None = None,
    cache: PrefixCache | None = None,
    progress: Callable[[int], Any] | None = None,
) -> list[Generation]:
    """Decode token by token, a batch at a time."""
    if isinstance(model, CausalModel):
        vocab_size, context = model.vocab_size, model.context
    else:
        vocab_size, context = model.config.vocab_size, model.config.max_position_embeddings
    for prompt in prompts:
        check_prompt(prompt, vocab_size, context - 1)
    rows = [Continuation(ids, settings.gen_length, context - len(ids), endings, on_text) for ids in prompts]
    batches = _batches(prompts, batch_size) if settings.gen_length else []
    passes = [max(rows[i].limit for i in batch) for batch in batches]
    timer = CompileTimer(settings, sum(passes), may_end_early=endings.possible)
    for number, batch in enumerate(batches):
        own_rows, own_seeds = [rows[i] for i in batch], [seeds[i] for i in batch]
        if isinstance(model, CausalModel):
            pretrained.write(model, own_rows, own_seeds, settings, cache)
        else:
            timer.passes_left = sum(passes[number:])
            autoregressive.write(model, own_rows, own_seeds, settings, cache, timer)
        if progress:
            progress(len(batch))
    return [row.result() for row in rows]


def _batches(prompts: Sequence[Sequence[int]], batch_size: int) -> list[list[int]]:
    """The prompts' indices, longest first: little is padded, and a lack of memory shows at once."""
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def _denoise(
    model: Model,
    prompts: Sequence[Sequence[int]],
    settings: DrawSettings,
    endings: Endings,
    seeds: Sequence[int],
    batch_size: int,
    on_text: Callable[[str], Any] | None = None,
    progress: Callable[[int], Any] | None = None,
) -> list[Generation]:
    """Fill masks, a batch at a time."""
    assert isinstance(model, Transformer)
    given = {name: value for name, value in settings.given().items() if name in GenerateSettings.model_fields}
    chosen, results = GenerateSettings(**given), dict[int, Generation]()
    for batch in _batches(prompts, batch_size):
        rows, own_seeds = [prompts[i] for i in batch], [seeds[i] for i in batch]
        results.update(zip(batch, fill_masks(model, rows, chosen, endings, own_seeds, on_text), strict=True))
        if progress:
            progress(len(batch))
    return [results[i] for i in range(len(prompts))]


def _is_diffusion(model: Model) -> bool:
    return not isinstance(model, CausalModel) and model.config.bidirectional


def _refuse_diffusion_settings(settings: DrawSettings) -> None:
    for name in DIFFUSION_SETTINGS if isinstance(settings, GenerateSettings) else ():
        if getattr(settings, name) not in (GenerateSettings.model_fields[name].default, "none"):
            raise ForgeError(f"{name} is for diffusion models, and this one is autoregressive. Leave it out.")


@contextmanager
def _explaining_memory(rows: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        remedy = "Lower batch_size or gen_length." if rows > 1 else "Shorten the prompt or gen_length."
        raise ForgeError(f"Decoding does not fit in this GPU's memory. {remedy}") from None
