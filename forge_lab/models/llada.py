"""LLaDA's names for a config's keys and for tensors. A diffusion model that fits them is stored under them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError

MODEL_TYPE = "llada"
_KEYS = {  # ours: theirs
    "vocab_size": "vocab_size",
    "embedding_size": "embedding_size",
    "hidden_size": "d_model",
    "intermediate_size": "mlp_hidden_size",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
    "qkv_bias": "include_qkv_bias",
    "rope_theta": "rope_theta",
    "rms_norm_eps": "rms_norm_eps",
    "eos_token_id": "eos_token_id",
    "mask_token_id": "mask_token_id",
}
_REQUIRED = (
    "vocab_size",
    "d_model",
    "mlp_hidden_size",
    "n_layers",
    "n_heads",
    "max_sequence_length",
    "mask_token_id",
)
# What our transformer always does. A config that asks for anything else is refused.
_FIXED = {
    "block_type": "llama",
    "block_group_size": 1,
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "rope": True,
    "alibi": False,
    "scale_logits": False,
    "input_emb_norm": False,
    "attention_layer_norm": False,
    "include_bias": False,
    "bias_for_layer_norm": False,
    "multi_query_attention": None,
    "clip_qkv": None,
    "rope_scaling": None,
    "quantization_config": None,
}
_OUTER_MODULES = {"model.embed_tokens": "wte", "model.norm": "ln_f", "lm_head": "ff_out"}
_BLOCK_MODULES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "q_proj",
    "self_attn.k_proj": "k_proj",
    "self_attn.v_proj": "v_proj",
    "self_attn.o_proj": "attn_out",
    "post_attention_layernorm": "ff_norm",
    "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj",
    "mlp.down_proj": "ff_out",
}


def config_fields(saved: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the fields of a `ModelConfig`, from the content of a LLaDA's config.json."""
    values = {key: value for key, value in saved.items() if value is not None}
    for key, supported in _FIXED.items():
        if key in values and (values[key] or None) != (supported or None):
            raise ForgeError(
                f"{path} sets {key} to {values[key]!r}. Only a LLaDA with {key} {supported!r} loads here."
            )
    for key in _REQUIRED:
        if not isinstance(values.get(key), int):
            raise ForgeError(f"{path} gives no whole number for {key}. Restore it from the model's source.")
    values.setdefault("n_kv_heads", values["n_heads"])
    if values.get("embedding_size") == values["vocab_size"]:
        del values["embedding_size"]
    return {ours: values[theirs] for ours, theirs in _KEYS.items() if theirs in values}


def write_config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json, from the fields of a `ModelConfig`."""
    return {
        "architectures": ["LLaDAModelLM"],
        "model_type": MODEL_TYPE,
        **{key: value for key, value in _FIXED.items() if value is not None},
        **{theirs: fields[ours] for ours, theirs in _KEYS.items()},
        "embedding_size": fields["embedding_size"] or fields["vocab_size"],
    }


def tensor_name(ours: str) -> str:
    """Return the name under which a LLaDA checkpoint holds one of our parameters."""
    module, _, kind = ours.rpartition(".")
    if module in _OUTER_MODULES:
        return f"model.transformer.{_OUTER_MODULES[module]}.{kind}"
    layer, _, part = module.removeprefix("model.layers.").partition(".")
    if part not in _BLOCK_MODULES:
        return ours
    return f"model.transformer.blocks.{layer}.{_BLOCK_MODULES[part]}.{kind}"
