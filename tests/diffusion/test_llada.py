import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from forge_lab import ForgeError
from forge_lab.models import ModelConfig, Transformer, llada
from forge_lab.recipes.generate import load_model

from support import edit_json, small_model

IDS = torch.randint(400, (2, 13), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def folder(tmp_path):
    small_model(mask_token_id=2, tie_word_embeddings=False).save_pretrained(tmp_path)
    return tmp_path


def test_logits_are_the_published_models(fixtures):
    expected = load_file(fixtures / "llada_tiny" / "expected_logits.safetensors")
    logits = Transformer.from_pretrained(fixtures / "llada_tiny")(expected["input_ids"][None])
    torch.testing.assert_close(logits[0], expected["logits"], atol=1e-4, rtol=0)


def test_what_we_save_is_what_the_published_model_saved(fixtures, tmp_path):
    source = fixtures / "llada_tiny"
    Transformer.from_pretrained(source).save_pretrained(tmp_path)
    ours, theirs = (load_file(path / "model.safetensors") for path in (tmp_path, source))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    ours, theirs = (json.loads((path / "config.json").read_text()) for path in (tmp_path, source))
    assert [key for key in ours if ours[key] != theirs.get(key)] == [
        "layer_norm_with_affine",
        "custom_modules",
    ]


def test_the_8b_config_has_the_published_size(folder):
    edit_json(folder / "config.json", d_model=4096, n_layers=32, n_heads=32, n_kv_heads=32)
    edit_json(folder / "config.json", mlp_hidden_size=12288, vocab_size=126464, embedding_size=126464)
    edit_json(folder / "config.json", mask_token_id=126336, multi_query_attention=None, clip_qkv=None)
    with torch.device("meta"):
        model = Transformer(ModelConfig.from_pretrained(folder))
    assert (model.count_parameters(), len(list(model.parameters()))) == (8_015_581_184, 291)


@pytest.mark.parametrize("tied", [False, True])
def test_shards_with_bias_groups_and_padding_match_transformers(folder, tied):
    """Qwen2 is a Llama with a q/k/v bias. An all-zero attention mask lets it look both ways."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "rms_norm_eps": 1e-5}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    theirs = Qwen2ForCausalLM(Qwen2Config(vocab_size=448, tie_word_embeddings=tied, **shape, **heads))
    tensors = [
        (llada.tensor_name(name), weight.data.normal_(0, 0.3)) for name, weight in theirs.named_parameters()
    ]
    (folder / "model.safetensors").unlink()
    index = {}
    for shard in range(3):
        file = f"model-0000{shard + 1}-of-00003.safetensors"
        save_file(dict(tensors[shard::3]), folder / file)
        index |= {name: file for name, _ in tensors[shard::3]}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    edit_json(
        folder / "config.json", n_kv_heads=2, include_qkv_bias=True, embedding_size=448, weight_tying=tied
    )

    ours = Transformer.from_pretrained(folder)
    expected = theirs(IDS, attention_mask=torch.zeros(2, 1, 13, 13)).logits
    torch.testing.assert_close(ours(IDS), expected, atol=1e-4, rtol=0)
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == tied
    ours.save_pretrained(folder / "again")
    assert Transformer.from_pretrained(folder / "again").config == ours.config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, True) for key in ("alibi", "scale_logits", "input_emb_norm", "attention_layer_norm")],
        *[("include_bias", True), ("rope", False), ("block_type", "sequential"), ("clip_qkv", 8.0)],
        *[("activation_type", "gelu"), ("layer_norm_type", "default"), ("block_group_size", 2)],
        *[("mask_token_id", None), ("mask_token_id", 400), ("d_model", "wide"), ("embedding_size", 300)],
    ],
)
def test_an_unsupported_config_is_refused_by_name(folder, key, value):
    edit_json(folder / "config.json", **{key: value})
    with pytest.raises(ForgeError, match=key):
        Transformer.from_pretrained(folder)


def test_missing_and_extra_tensors_are_named_as_the_file_names_them(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.transformer.wpe.weight"] = tensors.pop("model.transformer.ff_out.weight")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ForgeError, match=r"Missing: model.transformer.ff_out.weight. Extra: \S+wpe.weight"):
        Transformer.from_pretrained(folder)


def test_a_head_that_the_config_calls_tied_must_equal_the_embedding(folder):
    edit_json(folder / "config.json", weight_tying=True)
    with pytest.raises(ForgeError, match=r"Extra: model\.transformer\.ff_out\.weight"):
        Transformer.from_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.transformer.ff_out.weight"] = tensors["model.transformer.wte.weight"].clone()
    save_file(tensors, folder / "copy")
    (folder / "copy").replace(folder / "model.safetensors")
    assert Transformer.from_pretrained(folder).config.tie_word_embeddings


def test_integer_weights_are_refused(folder):
    tensors = {
        name: tensor.to(torch.int8) for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ForgeError, match=r"is torch\.int8"):
        Transformer.from_pretrained(folder)


def test_a_llama_that_names_a_mask_token_stays_causal(tmp_path):
    small_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", mask_token_id=2)
    assert not Transformer.from_pretrained(tmp_path).config.bidirectional


def test_the_hub_is_asked_for_weights_and_no_code(folder, monkeypatch, tmp_path_factory):
    from huggingface_hub.utils import filter_repo_objects

    (folder / "modeling_llada.py").write_text("raise SystemExit")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"weight_map": {"any": "model-00001-of-00001.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    snapshot = tmp_path_factory.mktemp("snapshot")

    def download(name, allow_patterns, **options):
        for file in filter_repo_objects(
            [path.name for path in folder.iterdir()], allow_patterns=allow_patterns
        ):
            shutil.copy(folder / file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert load_model("GSAI-ML/LLaDA-8B-Instruct", "cpu")[0].config.mask_token_id == 2
    assert not list(snapshot.glob("*.py"))
