"""Dream, SDAR, Fast-dLLM v2 and dllm's checkpoints, judged by transformers' Qwen under an explicit mask."""

import json

import pytest
import torch
from tiny_families import block_logits, save_family, train_tokenizer

from forge_lab import ForgeError
from forge_lab.data.tokenizer import tokenizer_in
from forge_lab.models import ModelConfig, Transformer

from support import edit_json

MASK = 4
PROMPT = [9, 77, 120, 31, 250, 8]
FAMILIES = {  # the weights, what config.json adds, the block size and the shift
    "Dream": ("qwen2", {"mask_token_id": MASK}, None, True),
    "sdar": ("qwen3", {"mask_token_id": MASK, "block_size": 4}, 4, False),
    "Fast_dLLM_Qwen": ("qwen2", {"mask_token_id": MASK, "bd_size": 8}, 8, True),
    "a2d-llama": ("llama3", {"mask_token_id": MASK, "block_size": None, "shifted_logits": True}, None, True),
    "a2d-qwen2": ("qwen2", {"mask_token_id": MASK, "attention_bias": True}, 32, False),
    "a2d-qwen3": ("qwen3", {"mask_token_id": MASK}, 32, False),
}


def publish(kind, folder, **changes):
    """Its config names code that is not there, so running any would fail."""
    weights, keys, *_ = FAMILIES[kind]
    model = save_family(weights, folder, eos_token_id=None)
    code = {"AutoConfig": "absent.Config", "AutoModel": "absent.Model"}
    edit_json(folder / "config.json", model_type=kind, auto_map=code, **keys | changes)
    return model


def greedy(model, count, size, shifted):
    """One token a pass, recomputing everything."""
    ids = PROMPT + [MASK] * count
    while MASK in ids:
        first = ids.index(MASK)
        end = first - first % size + size if size else len(ids)
        shares = block_logits(model, ids, size).roll(int(shifted), 0).softmax(-1)
        confidences, tokens = shares.index_fill(1, torch.tensor(MASK), 0).max(-1)
        best = max((i for i in range(end) if ids[i] == MASK), key=lambda i: confidences[i])
        best = first if shifted and size and first % size == 0 else best
        ids[best] = int(tokens[best])
    return ids[len(PROMPT) :]


@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_and_greedy_tokens_are_those_of_the_base_under_the_familys_mask(cli, tmp_path, kind):
    theirs, (_, _, size, shifted) = publish(kind, tmp_path), FAMILIES[kind]
    ours, ids = Transformer.from_pretrained(tmp_path), list(range(3, 43))
    torch.testing.assert_close(
        ours(torch.tensor([ids]))[0], block_logits(theirs, ids, size), atol=1e-4, rtol=0
    )
    count = 58 if size == 32 else 18
    flags = ["--prompt_ids", ",".join(map(str, PROMPT)), "--gen_length", count, "--device", "cpu", "--json"]
    assert json.loads(cli("generate", tmp_path, *flags))["tokens"] == greedy(theirs, count, size, shifted)
    ours.save_pretrained(tmp_path / "again")
    assert ModelConfig.from_pretrained(tmp_path / "again") == ours.config


@pytest.mark.parametrize(
    ("kind", "name", "size"),
    [
        ("a2d-qwen3", "bd3lm/Qwen3-0.6B-diffusion-mdlm-v0.1", None),
        ("a2d-qwen3", "Qwen3-0.6B-diffusion-bd3lm-v0.1", 32),
        ("sdar", "models--JetLM--SDAR-4B-Chat-b16/snapshots/0", 16),
        ("sdar", "SDAR-1.7B-Chat", 4),
    ],
)
def test_what_a_config_leaves_out_comes_from_the_tokenizer_and_the_name(tmp_path, caplog, kind, name, size):
    save_family("qwen3", folder := tmp_path / name)
    edit_json(folder / "config.json", model_type=kind)
    tokenizer = train_tokenizer("qwen", "some words", size=300)
    tokenizer.add_special_tokens({"mask_token": "<|mask|>"})
    tokenizer.save_pretrained(folder)
    config = ModelConfig.from_pretrained(folder)
    assert (config.mask_token_id, config.block_size) == (tokenizer.mask_token_id, size)
    assert "gives no block_size" in caplog.text


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("a2d-qwen3", {"mask_token_id": None}, "names a mask token"),
        ("sdar", {"block_size": "four"}, "block_size must be a positive whole number"),
        ("Dream", {"rope_scaling": {"rope_type": "yarn"}}, "yarn.*another diffusion model"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, kind, changes, message):
    publish(kind, tmp_path, **changes)
    with pytest.raises(ForgeError, match=message):
        ModelConfig.from_pretrained(tmp_path)


def test_dreams_tokenizer_loads_without_its_code(cli, tmp_path):
    publish("Dream", tmp_path)
    theirs, text = train_tokenizer("qwen", "some words and more words"), "more words, 12"
    theirs.backend_tokenizer.model.save(str(tmp_path))  # vocab.json and merges.txt, as Dream has them
    code = {
        "tokenizer_class": "DreamTokenizer",
        "auto_map": {"AutoTokenizer": ["absent.DreamTokenizer", None]},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(code | {"eos_token": "</s>"}))
    assert tokenizer_in(tmp_path).encode(text) == theirs.encode(text)
    assert json.loads(cli("generate", tmp_path, "--prompt", text, "--gen_length", 8, "--json"))["text"]


def test_a_diffusion_model_that_calls_itself_a_llama_is_not_run_as_one(cli, tmp_path):
    save_family("llama3", tmp_path)
    edit_json(tmp_path / "config.json", architectures=["StableDiffcoderForCausalLM"])
    assert "block-diffusion" in cli("generate", tmp_path, "--prompt_ids", "5", status=1)
