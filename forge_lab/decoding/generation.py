"""One interface to decoding, for our transformer, causal or diffusion, and for transformers' models."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding import autoregressive, pretrained
from forge_lab.decoding.checks import checked, decodes_together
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
    """Continue one prompt with an autoregressive model, until an end token, `gen_length` or the context's end.

    Args:
        model: Our transformer, or a model of transformers with or without an adapter.
        prompt: The ids to continue.
        settings: How many tokens to draw, and how.
        end_ids: Tokens that end the continuation.
    """
    if _is_diffusion(model):
        raise ForgeError("This is a diffusion model, which does not predict the next token. Use denoise.")
    return _decode(model, [prompt], settings, Endings(end_ids), [settings.seed], 1)[0]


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
    read: Callable[[str], str] = str,
) -> list[Generation]:
    """Decode any number of prompts in batches. Batching changes a result only by floating-point rounding.

    Args:
        model: Our transformer, or a model of transformers with or without an adapter.
        prompts: Lists of ids, of any lengths.
        settings: How many tokens to draw, and how.
        end_ids: Tokens that end a continuation.
        tokenizer: If given, each result has its `text`.
        stop: Strings that end a continuation. They are looked for in the new text only, across tokens.
        seeds: One for each prompt, in place of `settings.seed`. Without them, equal prompts get equal samples.
        batch_size: The most prompts in one pass. Those of similar lengths go together. If a batch would
            change the model's logits, as padding does in a recurrent one, each prompt runs alone.
        progress: Called after each batch with its number of prompts.
        read: Maps the text written so far to the part that is the result's `text`, and in which `stop` is sought.

    Returns:
        A result for each prompt, in their order. For a diffusion model each is a `Denoising`.
    """
    endings = Endings(end_ids, stop, tokenizer, read)
    seeds = [settings.seed] * len(prompts) if seeds is None else seeds
    if len(seeds) != len(prompts):
        raise ForgeError(f"There are {len(seeds)} seeds for {len(prompts)} prompts. Give one for each.")
    if batch_size < 1:
        raise ForgeError(f"batch_size cannot be {batch_size}. Give 1 or more.")
    _refuse_diffusion_settings(model, settings)
    with _explain_out_of_memory(min(batch_size, len(prompts))):
        return _decode(model, prompts, settings, endings, seeds, batch_size, progress=progress)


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
    read: Callable[[str], str] = str,
) -> Generation:
    """Decode one prompt, and call `on_text` with each new piece of its text. See `generate_batch` for the rest.

    The pieces add up to the result's `text`: none holds half a character or the start of a stop string.
    With the same `cache` in each turn of a conversation, the model computes only the tokens that are new.
    A diffusion model gives each piece once no mask is left before it. It uses `cache` only if it is a block model,
    decoding with its exact cache and without guidance.
    """
    endings = Endings(end_ids, stop, tokenizer, read)
    _refuse_diffusion_settings(model, settings)
    with _explain_out_of_memory(1):
        return _decode(model, [prompt], settings, endings, [settings.seed], 1, on_text, cache)[0]


def _decode(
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
    """Decode the prompts a batch at a time, and return the results in the prompts' order."""
    # Longest first: little is padded, and a lack of memory shows at once.
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    given = settings.given()
    chosen = GenerateSettings(
        **{name: given[name] for name in given if name in GenerateSettings.model_fields}
    )
    rows_at_once = min(batch_size, len(prompts))
    if (
        rows_at_once > 1 and settings.gen_length and not _is_diffusion(model)
    ):  # `fill_masks` checks for itself
        with without_cudnn_attention():
            checked(
                model, chosen, rows_at_once
            )  # first, so that a faulty kernel is not taken for the model's way
        batch_size = batch_size if decodes_together(model, chosen, prompts, settings.gen_length) else 1
    batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    outputs: Iterator[Any]  # a list of results for each batch
    if isinstance(model, Transformer) and model.config.bidirectional:
        outputs = (
            fill_masks(
                model, [prompts[i] for i in batch], chosen, endings, [seeds[i] for i in batch], on_text, cache
            )
            for batch in batches
        )
    else:
        rows = _continuations(model, prompts, settings.gen_length, endings, on_text)
        outputs = _extend_batches(
            model, rows, seeds, batches, chosen.replace(gen_length=settings.gen_length), cache
        )
    results: dict[int, Generation] = {}
    for batch, output in zip(batches, outputs, strict=True):
        results.update(zip(batch, output, strict=True))
        if progress:
            progress(len(batch))
    return [results[i] for i in range(len(prompts))]


def _continuations(
    model: Model,
    prompts: Sequence[Sequence[int]],
    gen_length: int,
    endings: Endings,
    on_text: Callable[[str], Any] | None,
) -> list[Continuation]:
    """Check the prompts of an autoregressive model, and return an empty continuation for each."""
    if isinstance(model, CausalModel):
        vocab_size, context = model.vocab_size, model.context
    else:
        vocab_size, context = model.config.vocab_size, model.config.max_position_embeddings
    for prompt in prompts:
        check_prompt(prompt, vocab_size, context - 1)
    return [Continuation(ids, gen_length, context - len(ids), endings, on_text) for ids in prompts]


def _extend_batches(
    model: Model,
    rows: list[Continuation],
    seeds: Sequence[int],
    batches: list[list[int]],
    settings: GenerateSettings,
    cache: PrefixCache | None,
) -> Iterator[list[Generation]]:
    """Decode token by token, and yield each batch's results. A batch is a list of indices into `rows`."""
    passes = [max(rows[i].limit for i in batch) for batch in batches]
    timer = CompileTimer(settings, sum(passes), may_end_early=any(row.endings.possible for row in rows))
    for number, batch in enumerate(batches):
        own_rows, own_seeds = [rows[i] for i in batch], [seeds[i] for i in batch]
        timer.passes_left = sum(passes[number:])
        if settings.gen_length:
            with without_cudnn_attention():
                chosen = checked(model, settings, len(batch))
                if isinstance(model, CausalModel):
                    pretrained.write(model, own_rows, own_seeds, chosen, cache)
                else:
                    autoregressive.write(model, own_rows, own_seeds, chosen, cache, timer)
        yield [row.result() for row in own_rows]


def _is_diffusion(model: Model) -> bool:
    return not isinstance(model, CausalModel) and model.config.bidirectional


def _refuse_diffusion_settings(model: Model, settings: DrawSettings) -> None:
    """Raise if an autoregressive model is given a setting that only diffusion models use."""
    if _is_diffusion(model) or not isinstance(settings, GenerateSettings):
        return
    for name in DIFFUSION_SETTINGS:
        if getattr(settings, name) not in (GenerateSettings.model_fields[name].default, "none"):
            raise ForgeError(f"{name} is for diffusion models, and this one is autoregressive. Leave it out.")


@contextmanager
def _explain_out_of_memory(rows: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        remedy = "Lower batch_size or gen_length." if rows > 1 else "Shorten the prompt or gen_length."
        raise ForgeError(f"Decoding does not fit in this GPU's memory. {remedy}") from None
