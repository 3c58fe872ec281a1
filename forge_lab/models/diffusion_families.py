"""Read the config.json of Dream, SDAR, Fast-dLLM v2 and dllm's converted models.

Each is a Llama or a Qwen whose own code changes only the attention mask and the meaning of the logits.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab.data.tokenizer import CONFIG, DEFINITION
from forge_lab.errors import ForgeError, warn_once
from forge_lab.models import families
from forge_lab.storage import read_json


class DiffusionFamily(NamedTuple):
    """How a diffusion family differs from the causal family that it is built on."""

    base: str  # the family whose tensor names and config keys it has
    shifted_logits: bool
    mask_token_id: int | None  # where neither the config nor the tokenizer names one
    block_size: int | None  # where the config gives none
    block_key: str = "block_size"


DIFFUSION_FAMILIES = {
    "Dream": DiffusionFamily("qwen2", True, 151_666, None),
    "sdar": DiffusionFamily("qwen3", False, 151_669, 4),
    "Fast_dLLM_Qwen": DiffusionFamily("qwen2", True, 151_665, 32, "bd_size"),
    **{f"a2d-{base}": DiffusionFamily(base, False, None, 32) for base in ("llama", "qwen2", "qwen3")},
}


def config_fields(saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the fields of a `ModelConfig`, from the content of the config.json at `path`."""
    family = DIFFUSION_FAMILIES[saved["model_type"]]
    # Qwen2's code has its biases whatever `attention_bias` says.
    ignored = {"is_causal": None} | ({"attention_bias": None} if family.base == "qwen2" else {})
    try:
        fields = families.config_fields({**saved, **ignored, "model_type": family.base}, path)
    except families.OtherArchitectureError as error:
        # Raise a plain ForgeError, or callers would fall back to transformers and decode token by token.
        raise ForgeError(f"{error.reason}. Choose another diffusion model.") from None
    mask_id = saved.get("mask_token_id")
    mask_id = _tokenizers_mask_id(path.parent) if mask_id is None else mask_id
    if mask_id is None and family.mask_token_id is None:
        raise ForgeError(
            f"Neither {path} nor the tokenizer beside it names a mask token. Add mask_token_id to the config."
        )
    block_size = (
        saved[family.block_key] if family.block_key in saved else _guess_block_size(saved["model_type"], path)
    )
    return fields | {
        "mask_token_id": family.mask_token_id if mask_id is None else mask_id,
        "block_size": block_size,
        "shifted_logits": saved.get("shifted_logits", family.shifted_logits),
    }


def _guess_block_size(kind: str, path: Path) -> int | None:
    """Guess a block size that the config lacks. dllm and SDAR often record it only in the model's name."""
    usual = DIFFUSION_FAMILIES[kind].block_size
    name = str(path.absolute()).lower()
    if kind.startswith("a2d"):
        trainers = re.findall(r"(?<![a-z])(mdlm|bd3lm)(?![a-z])", name)
        size = None if trainers[-1:] == ["mdlm"] else usual
    elif kind == "sdar":
        size = int([usual, *re.findall(r"chat-b([1-9]\d*)", name)][-1] or 0)
    else:
        return usual
    attention = f"blocks of {size}" if size else "full attention"
    warn_once(
        f"{path} gives no block_size. Going by its path and family, the model gets {attention}. "
        "If it was trained otherwise, set block_size."
    )
    return size


def _tokenizers_mask_id(folder: Path) -> int | None:
    """Read the id of the tokenizer's `mask_token` from its files, since loading a tokenizer takes seconds."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    name = config.get("mask_token")
    name = name.get("content") if isinstance(name, dict) else name
    added = [{"id": int(key), **token} for key, token in config.get("added_tokens_decoder", {}).items()]
    if name and not added and (folder / DEFINITION).is_file():
        added = read_json(folder / DEFINITION).get("added_tokens", [])
    return next((token["id"] for token in added if token["content"] == name), None)
