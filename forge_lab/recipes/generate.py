"""Text from a trained model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from forge_lab import decoding, hardware
from forge_lab.data.tokenizer import DEFINITION, Tokenizer
from forge_lab.errors import ForgeError, first_line
from forge_lab.models import Transformer
from forge_lab.runs import Run
from forge_lab.settings import GenerateSettings
from forge_lab.storage import looks_like_hub_name


def load_model(source: str | Path, device: str = "auto") -> tuple[Transformer, Tokenizer | None]:
    """A run directory's newest checkpoint, a checkpoint, or a Llama from a folder or the Hub."""
    folder, target = model_folder(source), hardware.pick_device(device)
    dtype = torch.bfloat16 if target.type == "cuda" and hardware.supports_bf16(target) else torch.float32
    model = Transformer.from_pretrained(folder, device=target, dtype=dtype)
    return model, Tokenizer.from_pretrained(folder) if (folder / DEFINITION).exists() else None


def complete(
    model: Transformer, tokenizer: Tokenizer | None, prompt: str | Sequence[int], settings: GenerateSettings
) -> decoding.Generation:
    """Continue a text or a list of ids. The result's `text` is the new part, without an end token."""
    if not isinstance(prompt, str):
        ids = list(prompt)
    elif tokenizer is None:
        raise ForgeError("This model has no tokenizer. Give the prompt as ids, with prompt_ids.")
    else:
        ids = tokenizer.encode_prompt(prompt) or [tokenizer.eos_id]  # what stands before every document
    eos = model.config.eos_token_id
    end_ids = [] if eos is None else [eos] if isinstance(eos, int) else eos
    result = decoding.generate(model, ids, settings, end_ids=end_ids)
    if tokenizer is None:
        return result
    new = result.tokens[:-1] if result.finish_reason == "end" else result.tokens
    # Some tokenizers drop the space before a text's first word, so decode it behind the prompt.
    before, whole = tokenizer.decode(ids), tokenizer.decode([*ids, *new])
    return replace(result, text=whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new))


def model_folder(source: str | Path) -> Path:
    run = Run(source)
    if run.record():
        return run.latest_checkpoint()
    if run.path.is_dir():
        return run.path
    problem = ""
    if looks_like_hub_name(str(source)):
        from huggingface_hub import snapshot_download

        try:
            patterns = ["config.json", "tokenizer*", "*.jinja", "model*.safetensors*"]
            return Path(snapshot_download(str(source), allow_patterns=patterns))
        except Exception as error:  # the Hub's client raises many kinds
            problem = f", and fetching it from the Hub failed ({first_line(error)})"
    raise ForgeError(
        f"{source} is not a folder{problem}. Give a run directory, a checkpoint or a model's name."
    )
