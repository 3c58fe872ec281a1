"""Text from a trained model."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from forge_lab import decoding, hardware
from forge_lab.data.chat import HeadingFormat, TemplateFormat
from forge_lab.data.examples import IGNORE
from forge_lab.data.sentinels import Sentinels
from forge_lab.data.text.documents import Turn
from forge_lab.data.tokenizer import Tokenizer, tokenizer_in
from forge_lab.data.tuning import Layout
from forge_lab.decoding.pretrained import generate_batch
from forge_lab.errors import ForgeError
from forge_lab.hardware import processes
from forge_lab.hardware.device import inference_dtype
from forge_lab.models import ModelConfig, Transformer
from forge_lab.models.config import OtherArchitectureError
from forge_lab.models.lora import CausalModel, is_adapter
from forge_lab.models.parallel import load_in_parts
from forge_lab.models.ternary import pack
from forge_lab.recipes.loading import model_folder
from forge_lab.recipes.tune_sources import load_causal
from forge_lab.settings.generate import DrawSettings, GenerateSettings

MASK = "<|mask|>"


def load_model(
    source: str | Path, device: str = "auto", *, trust_remote_code: bool = False
) -> tuple[Transformer | CausalModel, Tokenizer | None]:
    """A run directory's newest checkpoint, a checkpoint, an adapter, or a model from a folder or the Hub.

    A plain Llama or a LLaDA becomes our `Transformer`. Adapters and other architectures go through transformers.
    """
    folder, target = model_folder(source), hardware.pick_device(device)
    if is_adapter(folder) or _is_other_architecture(folder):
        if processes.world_size() > 1:
            raise ForgeError(
                f"Only a plain Llama or a LLaDA can be cut among processes. Decode {source} in one."
            )
        return load_causal(source, device, trust_remote_code=trust_remote_code)
    dtype = inference_dtype(target)
    try:
        if processes.world_size() > 1:
            model = load_in_parts(folder, target, dtype)
        elif ModelConfig.from_pretrained(folder).ternary == "latent":
            # Packed from fp32: rounded to bf16 first, some weights would get another code.
            model = pack(Transformer.from_pretrained(folder)).to(target, dtype)
        else:
            model = Transformer.from_pretrained(folder, device=target, dtype=dtype)
    except torch.OutOfMemoryError:
        raise ForgeError(
            f"{source} does not fit in this GPU's free memory. Free some, or set device to cpu."
        ) from None
    return model, tokenizer_in(folder)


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
    eos = model.end_ids if isinstance(model, CausalModel) else model.config.eos_token_id
    end_ids = [] if eos is None else [eos] if isinstance(eos, int) else eos
    if tokenizer and isinstance(model, CausalModel):
        end_ids = [*end_ids, tokenizer.eos_id]  # tuning ends an answer with it, whatever the config says
    if input is not None or (chosen.chat and isinstance(model, CausalModel)):
        if tokenizer is None or not isinstance(prompt, str):
            raise ForgeError(
                "chat and input need a text prompt, and a model with a tokenizer. Leave them out."
            )
        ids, end_id = Layout(tokenizer).prompt(prompt, input or "")
        end_ids = [*end_ids, end_id]
    else:
        ids = prompt_ids(model, tokenizer, prompt, chat=chosen.chat)
        if tokenizer and chosen.chat:
            end_ids = [*end_ids, _chat_turn(tokenizer, str(prompt))[1]]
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
        ids = _chat_turn(tokenizer, prompt)[0] if chat else tokenizer.encode_prompt(prompt)
        return ids or [tokenizer.eos_id]  # what stands before every document
    if chat:
        raise ForgeError(f"A chat message cannot hold {MASK}. Leave chat off to fill masks.")
    first, *rest = prompt.split(MASK)
    return tokenizer.encode_prompt(first) + [
        i for piece in rest for i in (mask_id, *tokenizer.encode_piece(piece))
    ]


def _chat_turn(tokenizer: Tokenizer, message: str) -> tuple[list[int], int]:
    """The ids before an answer and the one that ends it, laid out as `convert` lays out instructions."""
    layout = (TemplateFormat if tokenizer.config.get("chat_template") else HeadingFormat)(tokenizer)
    [row] = layout.encode_batch([[Turn("user", message), Turn("assistant", "", trained=True)]])
    answer = (row.labels_or_ids() != IGNORE).nonzero()[0]
    return row.input_ids[: answer[0]].tolist(), int(row.input_ids[answer[-1]])


def _refuse_diffusion_settings(settings: GenerateSettings) -> None:
    for name, field in GenerateSettings.model_fields.items():
        if (
            name not in (*DrawSettings.model_fields, "chat", "graph")
            and getattr(settings, name) != field.default
        ):
            raise ForgeError(f"{name} is for diffusion models, and this one is autoregressive. Leave it out.")


def _is_other_architecture(folder: Path) -> bool:
    try:
        ModelConfig.from_pretrained(folder)
    except OtherArchitectureError:
        return True
    return False
