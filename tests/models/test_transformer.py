import pytest
import torch
from tiny_families import roughened
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from forge_lab import ForgeError
from forge_lab.models import KVCache, Transformer, named_config

from support import edit_json, small_model

IDS = torch.randint(400, (3, 29), generator=torch.Generator().manual_seed(0))
SHAPES = [
    {},
    {"num_key_value_heads": 2, "tie_word_embeddings": False, "rope_theta": 500.0, "rms_norm_eps": 0.01},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_and_gradients_match_transformers(shape, tmp_path):
    ours = roughened(small_model(**shape))
    ours.save_pretrained(tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-5, rtol=1e-5)
    ours(IDS).square().mean().backward()
    theirs(IDS).logits.square().mean().backward()
    torch.testing.assert_close(*({n: w.grad for n, w in m.named_parameters()} for m in (ours, theirs)))


def test_we_load_what_transformers_saves_in_several_files(tmp_path):
    config = LlamaConfig(
        vocab_size=400,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        rope_parameters={"rope_type": "default", "rope_theta": 321.0},
    )
    theirs = roughened(LlamaForCausalLM(config))
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    torch.testing.assert_close(
        Transformer.from_pretrained(tmp_path)(IDS), theirs(IDS).logits, atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_the_cache_gives_the_logits_of_one_pass(shape):
    model = roughened(small_model(**shape))
    cache = KVCache(model, batch_size=3, max_length=29)
    pieces = [model(piece, cache=cache) for piece in IDS.split([7, 1, 1, 19, 1], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(IDS), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("name", "millions"), [("tiny", 3.7), ("100M", 109.5), ("150M", 152.0)])
def test_the_named_sizes(name, millions):
    config = named_config(name)
    with torch.device("meta"):
        assert round(Transformer(config).count_parameters() / 1e6, 1) == millions
    assert config.hidden_size % 256 == config.intermediate_size % 256 == 0


def test_the_seed_alone_decides_the_weights():
    state = torch.get_rng_state()
    first, same, other = (small_model(seed).lm_head.weight for seed in (1, 1, 2))
    assert torch.equal(first, same) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "sets model_type to 'gpt2'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "sets rope_type to 'llama3'"),
        ({"rope_theta": "5e5"}, "rope_theta must be a positive number"),
        ({"eos_token_id": "a"}, "eos_token_id and mask_token_id must be whole"),
        ({"head_dim": 4}, r"has the shape \[32, 32\]"),
        ({"hidden_size": None}, "hidden_size must be a positive whole number"),
        ({"num_hidden_layers": 3}, "Missing: model.layers.2"),
        ({"num_hidden_layers": 1}, "Extra: model.layers.1"),
        ({"vocab_size": 401}, r"has the shape \[400, 32\]"),
    ],
)
def test_a_config_that_we_would_get_wrong_is_refused(tmp_path, changes, message):
    small_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ForgeError, match=message):
        Transformer.from_pretrained(tmp_path)
