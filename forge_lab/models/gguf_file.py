"""Writing a model as a GGUF file for llama.cpp, and reading it back to check it.

llama.cpp loads most wrong files without an error and computes nonsense, so unsupported models are refused here.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.models.config import ModelConfig
from forge_lab.models.gguf_tokenizer import add_tokenizer
from forge_lab.models.ternary import effective_weights, ternary_layers
from forge_lab.models.transformer import Transformer, rope_frequencies

TERNARY_KINDS = ("TQ2_0", "TQ1_0")
ROPE_FACTORS = "rope_freqs.weight"  # Llama 3.1's scaling: what each of RoPE's frequencies is divided by
_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "attn_sub_norm": "attn_sub_norm",
    "o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "ffn_sub_norm": "ffn_sub_norm",
    "down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}
_KEYS = {  # ModelConfig's fields, and their keys after the architecture's name
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rope_theta": "rope.freq_base",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}


def write_gguf(model: Transformer, tokenizer: Tokenizer, path: Path, kind: str) -> None:
    """Write the model, or refuse if llama.cpp would run it wrongly.

    `kind` is Q8_0 or F16 for every matrix, or TQ2_0 or TQ1_0 for the ternary layers and F16 for the other
    matrices. Norms and biases are F32.
    """
    config = model.config
    check_exportable(config, kind)
    if model.custom_modules():
        raise ForgeError("llama.cpp cannot run this model's custom modules. Use it from Python.")
    architecture = _architecture(config)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for field, key in _KEYS.items():
        add = writer.add_float32 if field in ("rope_theta", "rms_norm_eps") else writer.add_uint32
        add(f"{architecture}.{key}", getattr(config, field))
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    add_tokenizer(writer, tokenizer, config.vocab_size, config.end_ids)
    for name, values, stored in _tensors(model, kind):
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def check_exportable(config: ModelConfig, kind: str) -> None:
    """Refuse a model that llama.cpp would run wrongly or not at all, or that `kind` cannot store."""
    if reason := _why_unsupported(config):
        raise ForgeError(f"{reason} Export with `--to hf`.")
    if config.sliding_window and config.sliding_window < config.max_position_embeddings:
        raise ForgeError(
            f"llama.cpp ignores sliding_window, so it would be wrong after {config.sliding_window:,} tokens. "
            "Set max_position_embeddings in config.json to that number, or export with `--to hf`."
        )
    if kind in TERNARY_KINDS and not config.ternary:
        raise ForgeError(
            f"{kind} holds three values a weight, and this model is dense. "
            "Use gguf_type Q8_0 or F16, or train it with `forge-lab qat` first."
        )
    block = gguf.GGML_QUANT_SIZES[Kind[kind]][0]  # weights of a row that share a scale
    widths = (config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim)
    if any(width % block for width in widths):
        listed = " and ".join(f"{width:,}" for width in dict.fromkeys(widths))
        raise ForgeError(
            f"{kind} stores rows in blocks of {block}, and this model's widths are {listed}. "
            f"Use gguf_type F16, or `--to hf`{', which keeps two bits a weight' if config.ternary else ''}."
        )


class WrittenGguf:
    """A GGUF file that `write_gguf` wrote, opened to check it."""

    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self._fields, self._tensors = reader.fields, {tensor.name: tensor for tensor in reader.tensors}

    def differing_tensors(self, model: Transformer, kind: str) -> list[str]:
        """Return the names of tensors that differ from the model's by more than their type's rounding."""
        expected, wrong = set(), []
        for name, values, stored in _tensors(model, kind):
            expected.add(name)
            found = self._values(name) if name in self._tensors else np.empty(0)
            # Q8_0 has 127 steps up to a block's largest weight, so it is off by half a step, plus fp16's rounding.
            slack = np.abs(values).max() / 200 + 1e-5 if stored == Kind.Q8_0 else 0
            if found.shape != values.shape or not np.abs(found - values).max() <= slack:
                wrong.append(name)
        return wrong + sorted(self._tensors.keys() - expected)

    def to_model(self, like: ModelConfig) -> Transformer:
        """Build a dense model from the file's shape and weights. Only RoPE's scaling comes from `like`."""
        architecture = self._fields["general.architecture"].contents()
        shape: dict[str, Any] = {
            field: self._fields[f"{architecture}.{key}"].contents() for field, key in _KEYS.items()
        }
        config = ModelConfig(
            **shape,
            head_size=self._fields[f"{architecture}.attention.key_length"].contents(),
            tie_word_embeddings="output.weight" not in self._tensors,
            rope_scaling=like.rope_scaling if ROPE_FACTORS in self._tensors else None,
            qkv_bias=architecture == "qwen2",
            qk_norm=architecture == "qwen3",
            sub_norms=architecture == "bitnet",
        )

        def weight(name: str) -> Tensor:
            values = torch.tensor(self._values(_gguf_name(name)))
            if _is_interleaved(name, config):
                values = values.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            return values

        return Transformer.from_weights(config, weight)

    def _values(self, name: str) -> np.ndarray:
        tensor = self._tensors[name]
        return gguf.dequantize(tensor.data, tensor.tensor_type)


def _architecture(config: ModelConfig) -> str:
    """Return llama.cpp's name for the model. It runs a Mistral as a Llama."""
    features = {"bitnet": config.sub_norms, "qwen3": config.qk_norm, "qwen2": config.qkv_bias}
    return next((name for name, present in features.items() if present), "llama")


def _why_unsupported(config: ModelConfig) -> str | None:
    architecture = _architecture(config)
    features = [name for name in ("qkv_bias", "qk_norm", "sub_norms") if getattr(config, name)]
    if config.bidirectional:
        return "GGUF export takes autoregressive models, and this is a diffusion model."
    if options := config.added_options():
        return f"llama.cpp would run this model without {', '.join(options)}."
    if config.hidden_act != "silu":
        return (
            f"This model's hidden_act is {config.hidden_act}, and llama.cpp would silently run it with SiLU."
        )
    if len(features) > 1:
        return f"No architecture of llama.cpp has both {features[0]} and {features[1]}."
    if config.rope_scaling and architecture != "llama":
        return f"llama.cpp's {architecture} architecture has no llama3 rope_scaling."
    if (
        architecture in ("qwen2", "bitnet")
        and config.num_attention_heads * config.head_dim != config.hidden_size
    ):
        return f"In llama.cpp's {architecture} architecture, the heads must add up to hidden_size."
    if architecture == "bitnet" and not config.tie_word_embeddings:
        return (
            "Only llama.cpp's bitnet architecture has sub_norms, and it uses the embedding as its head. "
            "This model has a head of its own."
        )
    return None


def _tensors(model: Transformer, kind: str) -> Iterator[tuple[str, np.ndarray, Kind]]:
    """Yield each tensor's name in the file, its values, and the type that it is stored in."""
    config, ternary = model.config, ternary_layers(model)
    if config.rope_scaling:
        factors = rope_frequencies(replace(config, rope_scaling=None)) / rope_frequencies(config)
        yield ROPE_FACTORS, factors.numpy(), Kind.F32
    for name, weight in effective_weights(model):
        if _is_interleaved(name, config):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            stored = Kind.F32
        else:
            stored = (
                Kind.F16 if kind in TERNARY_KINDS and name.rpartition(".")[0] not in ternary else Kind[kind]
            )
            if not (weight := weight.half()).isfinite().all():
                raise ForgeError(f"{name} holds values too large for GGUF's fp16. Export with `--to hf`.")
        yield _gguf_name(name), weight.float().cpu().numpy(), stored


def _is_interleaved(name: str, config: ModelConfig) -> bool:
    """Return whether this weight's rows are reordered: RoPE in llama.cpp's `llama` pairs neighbours, not halves."""
    return _architecture(config) == "llama" and name.endswith(("q_proj.weight", "k_proj.weight"))


def _gguf_name(name: str) -> str:
    parts = name.split(".")
    block = f"blk.{parts[2]}." if "layers" in parts else ""
    return f"{block}{_NAMES[parts[-2]]}.{parts[-1]}"
