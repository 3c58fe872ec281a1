"""Text from a trained model."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch

from forge_lab import decoding, hardware
from forge_lab.data.chat import Layout
from forge_lab.data.sentinels import Sentinels
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding.pretrained import generate_batch
from forge_lab.errors import ForgeError
from forge_lab.models import Transformer
from forge_lab.models.causal import CausalModel
from forge_lab.recipes.loading import find_model, load_causal, load_model
from forge_lab.settings.generate import DrawSettings, GenerateSettings

__all__ = ["MASK", "Answerer", "answerer", "complete", "load_model", "prompt_ids"]

logger = logging.getLogger(__name__)
MASK = "<|mask|>"
ANSWER_LENGTH = 512


def complete(
    model: Transformer | CausalModel,
    tokenizer: Tokenizer | None,
    prompt: str | Sequence[int],
    settings: DrawSettings,
    *,
    input: str | None = None,
) -> decoding.Generation:
    """Continue a text or a list of ids. The result's `text` is the new part, without an end token.

    A diffusion model also fills the prompt's masks, and `text` then begins at the first of them.
    With `input`, the prompt is an instruction, and the two are laid out as in tuning.
    """
    chosen = GenerateSettings(
        **{k: v for k, v in settings.given().items() if k in GenerateSettings.model_fields}
    )
    end_ids = model.end_ids if isinstance(model, CausalModel) else model.config.end_ids
    if input is not None:
        if tokenizer is None or not isinstance(prompt, str):
            raise ForgeError("input needs a text prompt, and a model with a tokenizer. Leave it out.")
        ids = Layout(tokenizer).prompt(prompt, input)[0]
    else:
        ids = prompt_ids(model, tokenizer, prompt, chat=chosen.chat)
    if tokenizer and (chosen.chat or input is not None):
        end_ids = [*end_ids, Layout(tokenizer).end_id]
    if tokenizer and isinstance(prompt, str):
        with suppress(ForgeError):  # after training on infilling, a sentinel is where a plain text stops
            end_ids = [*end_ids, *Sentinels.find(tokenizer)[:3]]
    result: decoding.Generation
    try:
        if not isinstance(model, CausalModel) and model.config.bidirectional:
            result = denoised = decoding.denoise(model, [ids], chosen, end_ids=end_ids)[0]
            start, sequence = denoised.positions[0], denoised.filled(ids)
        else:
            _refuse_diffusion_settings(chosen)
            if isinstance(model, CausalModel):
                [result] = generate_batch(model, [ids], chosen, end_ids=end_ids)
            else:
                result = decoding.generate(model, ids, chosen, end_ids=end_ids)
            start, sequence = len(ids), ids + result.tokens
    except torch.OutOfMemoryError:
        raise ForgeError(
            "Decoding does not fit in this GPU's memory. Shorten the prompt or gen_length."
        ) from None
    if tokenizer is None:
        return result
    if result.finish_reason == "end":
        sequence.pop()
    # Some tokenizers drop the space before a text's first word, so decode it behind the prompt.
    before, whole = tokenizer.decode(sequence[:start]), tokenizer.decode(sequence)
    text = whole[len(before) :] if whole.startswith(before) else tokenizer.decode(sequence[start:])
    return replace(result, text=text)


def prompt_ids(
    model: Transformer | CausalModel,
    tokenizer: Tokenizer | None,
    prompt: str | Sequence[int],
    *,
    chat: bool = False,
) -> list[int]:
    """The ids that the model is given. For a diffusion model, each `<|mask|>` in a text is one mask."""
    if not isinstance(prompt, str):
        if chat:
            raise ForgeError("chat needs a text. Give prompt in place of prompt_ids, or leave chat off.")
        return list(prompt)
    if tokenizer is None:
        raise ForgeError("This model has no tokenizer. Give the prompt as ids, with prompt_ids.")
    mask_id = None if isinstance(model, CausalModel) else model.config.mask_token_id
    if mask_id is None or MASK not in prompt:
        ids = Layout(tokenizer).prompt(prompt)[0] if chat else tokenizer.encode_prompt(prompt)
        return ids or [tokenizer.eos_id]  # what stands before every document
    if chat:
        raise ForgeError(f"A chat message cannot hold {MASK}. Leave chat off to fill masks.")
    first, *rest = prompt.split(MASK)
    return tokenizer.encode_prompt(first) + [
        i for piece in rest for i in (mask_id, *tokenizer.encode_piece(piece))
    ]


def _refuse_diffusion_settings(settings: GenerateSettings) -> None:
    for name, field in GenerateSettings.model_fields.items():
        if (
            name not in (*DrawSettings.model_fields, "chat", "graph")
            and getattr(settings, name) != field.default
        ):
            raise ForgeError(f"{name} is for diffusion models, and this one is autoregressive. Leave it out.")


class Answerer:
    """Greedy answers of at most `gen_length` tokens, to prompts that are laid out as in training.

    `untuned` switches off the adapter of a `LoraModel`, which gives its base's answers without a second copy.
    """

    def __init__(
        self,
        model: CausalModel,
        tokenizer: Tokenizer,
        gen_length: int = ANSWER_LENGTH,
        *,
        untuned: bool = False,
    ) -> None:
        self.model, self._layout = model, Layout(tokenizer)
        self._switched = model.network.disable_adapter if untuned else nullcontext
        self._settings = DrawSettings(gen_length=gen_length)

    def __call__(self, instruction: str, input: str = "") -> str:
        """Raises `ForgeError` if the prompt leaves no room in the model's context."""
        return self._answer([self._layout.prompt(instruction, input)])[0]

    def answers(self, prompts: Sequence[tuple[str, str]], batch_size: int = 16) -> list[str]:
        """An answer to each (instruction, input). It is empty where the prompt leaves no room for one."""
        laid_out = [self._layout.prompt(*prompt) for prompt in prompts]
        fitting = [place for place, (ids, _) in enumerate(laid_out) if len(ids) < self.model.context]
        if too_long := len(prompts) - len(fitting):
            logger.warning("%d prompts fill the model's whole context, and get no answer.", too_long)
        fitting.sort(key=lambda place: len(laid_out[place][0]))
        found: dict[int, str] = {}
        for start in range(0, len(fitting), batch_size):
            batch = fitting[start : start + batch_size]
            found.update(zip(batch, self._answer([laid_out[place] for place in batch]), strict=True))
        return [found.get(place, "") for place in range(len(prompts))]

    def _answer(self, prompts: list[tuple[list[int], int]]) -> list[str]:
        end_ids = {self._layout.tokenizer.eos_id, *(end_id for _, end_id in prompts)}
        try:
            with self._switched():
                results = generate_batch(
                    self.model, [ids for ids, _ in prompts], self._settings, end_ids=end_ids
                )
        except torch.OutOfMemoryError:
            raise ForgeError(
                "Answering does not fit in this GPU's memory. Lower batch_size or gen_length."
            ) from None
        return [self._text(result) for result in results]

    def _text(self, result: decoding.Generation) -> str:
        return self._layout.decode(result.tokens[:-1] if result.finish_reason == "end" else result.tokens)


def answerer(
    source: str | Path,
    device: str = "auto",
    *,
    gen_length: int = ANSWER_LENGTH,
    trust_remote_code: bool = False,
) -> Answerer:
    """`source` is a tuning run, an adapter's folder, or a model's name, folder or run."""
    model, tokenizer = load_causal(find_model(source), hardware.pick_device(device), trust_remote_code)
    if tokenizer is None:
        raise ForgeError(f"{source} has no tokenizer. Save one in its folder.")
    return Answerer(model, tokenizer, gen_length)
