"""Tiny random checkpoints that transformers wrote, one for each family, and small tokenizers of their kinds."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"sliding_window": 4, "use_sliding_window": False}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral_window": ("mistral", {"sliding_window": 5}),
    "bitnet": ("bitnet", {"tie_word_embeddings": True}),
}
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def roughened(model, scale=0.2):
    """At its initial scale attention is nearly even, and would hide a wrong rotation."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += scale * torch.randn(weight.shape, generator=generator)
    return model


def save_family(name, folder, **changes):
    """Returns the transformers model that it saved."""
    kind, fields = FAMILIES[name]
    shape = {"vocab_size": 400, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(
        kind, **shape | {"bos_token_id": 1, "eos_token_id": 0} | fields | changes
    )
    torch.manual_seed(0)
    model = roughened(transformers.AutoModelForCausalLM.from_config(config), 0.1).eval()
    model.save_pretrained(folder)
    return model


def train_tokenizer(kind, text, size=400):
    """A transformers tokenizer, set up as the family's own is. Ids 0 and 1 end and begin a text."""
    specials = ["</s>", "<s>", "<unk>", "<|turn|>", "<|turn_over|>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    options = {"show_progress": False, "vocab_size": size, "special_tokens": specials}
    if kind in ("llama3", "qwen"):
        words = LLAMA3_WORDS if kind == "llama3" else LLAMA3_WORDS.replace("{1,3}", "")
        split = pre_tokenizers.Split(tokenizers.Regex(words), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        backend.decoder = decoders.ByteLevel()
        options["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        options["special_tokens"] = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(**options))
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = definition["added_tokens"][: len(specials)]
    definition["model"] |= {
        "ignore_merges": kind == "llama3",
        "byte_fallback": kind not in ("llama3", "qwen"),
    }
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if kind == "qwen":
        backend.normalizer = normalizers.NFC()
    else:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if kind == "llama2":
        backend.pre_tokenizer = pre_tokenizers.Sequence([])
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if kind == "mistral":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind in ("llama2", "mistral"):
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token="<s>", unk_token="<unk>"
    )


@torch.no_grad()
def block_logits(model, ids, block_size):
    """A transformers model's logits for one row, attending within blocks and back. None attends everywhere."""
    blocks = torch.arange(len(ids)) // (block_size or len(ids))
    mask = torch.zeros(len(ids), len(ids), dtype=model.dtype).masked_fill(
        blocks > blocks[:, None], -torch.inf
    )
    return model(torch.tensor([list(ids)]), attention_mask=mask[None, None], use_cache=False).logits[0]
