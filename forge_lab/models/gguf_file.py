"""A model as a GGUF file for llama.cpp, which loads most mistakes without a word and then computes nonsense."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from forge_lab.data.tokenizer import Tokenizer
from forge_lab.errors import ForgeError
from forge_lab.models.ternary import effective_weights, ternary_layers
from forge_lab.models.transformer import Transformer

BLOCK = 256  # weights of a row that share a scale in TQ1_0 and TQ2_0
_NAMES = {
    **{"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    **{"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"},
    **{"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"},
    **{"attn_sub_norm": "attn_sub_norm", "ffn_sub_norm": "ffn_sub_norm"},
}
# llama.cpp does not read how a text is split before merging. It has a name for each way that it knows.
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_SPLITTERS = {"gpt-2": [_BYTE_LEVEL], "smollm": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL]}


def write_gguf(model: Transformer, tokenizer: Tokenizer, path: Path, kind: str) -> None:
    """`kind` (TQ2_0, TQ1_0 or F16) is for the ternary layers. Other matrices are F16, and norms F32."""
    _check_shape(model, kind)
    config = model.config
    writer = gguf.GGUFWriter(path, "bitnet" if config.sub_norms else "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    for name, values, stored in _tensors(model, kind):
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def differing_tensors(model: Transformer, path: Path, kind: str) -> list[str]:
    """Reads the file back: the names whose values are not the model's, once those are rounded to fp16."""
    found, wrong = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}, []
    for name, values, _ in _tensors(model, kind):
        tensor = found.pop(name, None)
        if tensor is None or not np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), values):
            wrong.append(name)
    return [*wrong, *found]


def _tensors(model: Transformer, kind: str) -> Iterator[tuple[str, np.ndarray, Kind]]:
    config, ternary = model.config, ternary_layers(model)
    for name, weight in effective_weights(model):
        module = name.removesuffix(".weight")
        parts = module.split(".")
        if parts[-1] in ("q_proj", "k_proj") and not config.sub_norms:
            # Its `llama` rotates neighbouring features, and we a head's two halves. Its `bitnet` does as we do.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = Kind.F32 if weight.ndim == 1 else Kind[kind] if module in ternary else Kind.F16
        if stored != Kind.F32 and not (weight := weight.half()).isfinite().all():
            raise ForgeError(f"{name} holds values too large for GGUF's fp16. Export with `--to hf`.")
        block = f"blk.{parts[2]}." if "layers" in parts else ""
        yield f"{block}{_NAMES[parts[-1]]}.weight", weight.float().cpu().numpy(), stored


def _check_shape(model: Transformer, kind: str) -> None:
    config = model.config
    if kind != "F16" and not config.ternary:
        raise ForgeError(
            f"{kind} holds three values a weight, and this model is dense. "
            "Use gguf_type F16, or train it with `forge-lab qat` first."
        )
    if kind != "F16" and (config.hidden_size % BLOCK or config.intermediate_size % BLOCK):
        raise ForgeError(
            f"{kind} stores rows in blocks of {BLOCK}, and this model's widths are {config.hidden_size:,} and "
            f"{config.intermediate_size:,}. Use gguf_type F16, or `--to hf`, which keeps two bits a weight."
        )
    if config.sub_norms and not config.tie_word_embeddings:
        raise ForgeError(
            "Only llama.cpp's bitnet architecture has sub_norms, and it uses the embedding as its head. "
            "This model has a head of its own: export it with `--to hf`."
        )


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    definition = json.loads(tokenizer.backend.to_str())
    bpe, splitter = definition["model"], definition["pre_tokenizer"] or {}
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in splitter.get("pretokenizers", [splitter])
    ]
    name = next((name for name, known in _SPLITTERS.items() if known == steps), None)
    if name is None or bpe["type"] != "BPE" or bpe.get("ignore_merges") or definition["normalizer"]:
        raise ForgeError(
            "GGUF export knows byte-level BPEs that split text as ours, GPT-2's or SmolLM's do. With this "
            "tokenizer llama.cpp would give other ids. Export with `--to hf`."
        )
    if tokenizer.vocab_size > size:
        raise ForgeError(
            f"The tokenizer has {tokenizer.vocab_size:,} ids and the model {size:,}. Export with `--to hf`."
        )
    tokens = [tokenizer.backend.id_to_token(number) for number in range(size)]
    types = [gguf.TokenType.UNUSED if token is None else gguf.TokenType.NORMAL for token in tokens]
    for number, added in tokenizer.backend.get_added_tokens_decoder().items():
        types[number] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    begin = tokenizer.encode_prompt("")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([token or f"<|unused_{number}|>" for number, token in enumerate(tokens)])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(begin[0] if begin else tokenizer.eos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_add_bos_token(bool(begin))
    if isinstance(template := tokenizer.config.get("chat_template"), str):
        writer.add_chat_template(template)
