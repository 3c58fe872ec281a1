import json

import pytest
import tokenizers
import torch

from forge_lab.recipes.tune import tune
from forge_lab.settings import TuneSettings

from support import write_jsonl

RECORDS = [
    {
        "instruction": "Port to HIP.",
        "input": f"cuda{name}(p);" + " x;" * (number % 4),
        "output": f"hip{name}(p);" + " x;" * (number % 4),
    }
    for number, name in enumerate(["Free", "Malloc", "Memset", "Memcpy", "Launch", "Sync", "Event"])
]
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


@pytest.fixture(scope="session")
def records():
    return RECORDS


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", RECORDS)


@pytest.fixture(scope="session")
def make_base(tmp_path_factory):
    """Saves a tiny model of any architecture, with CodeLlama's kind of tokenizer: a begin token, a space
    before the text, bytes for what is unknown, and no pad token."""
    from transformers import AutoConfig, AutoModelForCausalLM, CodeLlamaTokenizer

    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    texts = [text for record in RECORDS for text in record.values()]
    learner.train_from_iterator([*texts, "### Instruction: ### Input: ### Output:"], trainer)
    learnt = json.loads(learner.to_str())["model"]

    def make(kind="llama", seed=0, tokenizer=None, **changes):
        folder = tmp_path_factory.mktemp(kind)
        merges = [tuple(merge) for merge in learnt["merges"]]
        options = {"add_bos_token": True} | (tokenizer or {})
        CodeLlamaTokenizer(vocab=learnt["vocab"], merges=merges, **options).save_pretrained(folder)
        torch.manual_seed(seed)
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE | changes))
        network.to(torch.bfloat16).save_pretrained(folder, max_shard_size="100KB")
        return folder

    return make


@pytest.fixture(scope="session")
def make_experts(make_base):
    """Saves a tiny mixture of experts."""
    sizes = dict.fromkeys(("num_experts", "num_local_experts"), 4) | {"num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_key_value_heads": 2}
    return lambda kind, **changes: make_base(kind, **sizes | changes)


@pytest.fixture(scope="session")
def base(make_base):
    """Shaped like CodeLlama: bf16 in several files, an untied head with spare rows, and its rotary base."""
    return make_base(rope_theta=1e6)


@pytest.fixture(scope="session")
def settings(base, dataset):
    def make(run_dir, **changes):
        usual = {"model": base, "dataset": dataset, "grad_accum": 2, "max_lr": 1e-2, "device": "cpu"}
        return TuneSettings(run_dir=run_dir, **usual | changes)

    return make


@pytest.fixture(scope="session")
def tuned(settings, tmp_path_factory):
    """A run that knows its examples by heart."""
    chosen = {"epochs": 80, "batch_size": 7, "grad_accum": 1}
    return tune(settings(tmp_path_factory.mktemp("tuned"), **chosen))


@pytest.fixture(scope="session")
def chat_base(make_base):
    """Has a chat template that ends each turn with the end token and a line end, and grouped keys."""
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role + ':\\n' + m.content + eos_token + '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
    )
    return make_base(tokenizer={"chat_template": template}, num_key_value_heads=2, vocab_size=400)
