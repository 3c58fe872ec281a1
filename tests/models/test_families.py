import itertools
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_families import FAMILIES, LLAMA3_ROPE, roughened, save_family
from transformers import AutoConfig, AutoModelForCausalLM

from forge_lab import ForgeError
from forge_lab.models import KVCache, ModelConfig, RopeScaling, Transformer, depth_config, named_config
from forge_lab.models.config import ACTIVATIONS, OtherArchitectureError
from forge_lab.models.ternary import pack, ternarize, unpack

from support import edit_json, small_model

IDS = torch.randint(400, (2, 29), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def eager():
    """transformers compiles its BitNet layers, which takes 40 s on a CPU."""
    with torch.compiler.set_stance("force_eager"):
        yield


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits, atol=1e-4, rtol=0)


def assert_same_but_for_rounding(found, expected):
    """A last bit can change an activation's int8 code, which moves that token's logits and no earlier ones."""
    errors = (found - expected).abs().amax(-1)
    assert errors[:, 0].max() < 1e-4 and (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_transformers_logits_and_gradients_and_is_saved_as_itself(name, tmp_path):
    theirs = save_family(name, tmp_path / "theirs")
    ours = Transformer.from_pretrained(tmp_path / "theirs")
    assert_same_logits(ours, theirs)
    ours(IDS).square().mean().backward()
    theirs(IDS).logits.square().mean().backward()
    torch.testing.assert_close(*({n: w.grad for n, w in m.named_parameters()} for m in (ours, theirs)))

    ours.save_pretrained(tmp_path / "ours")
    again, report = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert type(again) is type(theirs) and not any(report.values())
    assert_same_logits(ours, again)
    assert ModelConfig.from_pretrained(tmp_path / "ours") == ours.config


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_the_cache_gives_a_familys_logits(name, in_place, tmp_path):
    save_family(name, tmp_path)
    model = Transformer.from_pretrained(tmp_path)
    cache = KVCache(model, batch_size=2, max_length=32)
    cache.in_place = in_place
    pieces = [
        model.lm_head(model.model(IDS[:, at], cache=cache, positions=at[None]))
        for at in torch.arange(29).split([3, 1, 1, 1, 1, 21, 1])
    ]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_one_compiled_graph_serves_all_of_a_familys_layers(name, tmp_path):
    save_family(name, tmp_path)
    model, graphs = Transformer.from_pretrained(tmp_path), []
    expected = model(IDS)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        for block in model.model.layers:
            block.compile(backend=backend, fullgraph=True)
        torch.testing.assert_close(model(IDS), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_an_absent_key_means_what_it_means_to_transformers(name, tmp_path):
    save_family(name, tmp_path, num_hidden_layers=1)
    required = ("model_type", "vocab_size", "intermediate_size", "num_hidden_layers")
    saved = json.loads((tmp_path / "config.json").read_text())
    saved = {key: saved[key] for key in required} | {"hidden_size": 320, "num_attention_heads": 160}
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(saved))
    ours, theirs = ModelConfig.from_pretrained(tmp_path), AutoConfig.from_pretrained(tmp_path)
    names = ("num_key_value_heads", "max_position_embeddings", "hidden_act", "rms_norm_eps", "eos_token_id")
    assert [getattr(ours, key) for key in names] == [getattr(theirs, key) for key in names]
    assert ours.head_dim == getattr(theirs, "head_dim", 2)
    assert ours.sliding_window == getattr(theirs, "sliding_window", None)
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]


@torch.no_grad()
def test_every_mix_of_fields_is_loaded_rightly_or_refused_by_transformers(tmp_path):
    options = {
        "qkv_bias": True,
        "qk_norm": True,
        "sub_norms": True,
        "head_size": 16,
        "sliding_window": 5,
        "rope_scaling": RopeScaling(8.0, 1.0, 4.0, 16),
        "mask_token_id": 2,
    }
    pairs = [dict(pair) for pair in itertools.combinations(options.items(), 2)]
    mixes = [mix for mix in pairs if mix.keys() != {"sliding_window", "mask_token_id"}]
    mixes += [{"hidden_act": name} for name in ACTIVATIONS] + [{"hidden_act": "gelu", "mask_token_id": 2}]
    mixes += [{"head_size": 8, "num_attention_heads": 3, "num_key_value_heads": 1}]
    kinds = set()
    for number, mix in enumerate(mixes):
        model, folder = roughened(small_model(**mix)), tmp_path / str(number)
        model.save_pretrained(folder)
        assert torch.equal(Transformer.from_pretrained(folder)(IDS), model(IDS)), mix
        kinds.add(model.config.model_type)
        if model.config.model_type in ("forge_lab", "llada"):
            with pytest.raises(ValueError, match="does not recognize this architecture"):
                AutoModelForCausalLM.from_pretrained(folder)
        else:
            assert_same_logits(model, AutoModelForCausalLM.from_pretrained(folder))
    assert kinds == {"llama", "mistral", "qwen2", "qwen3", "bitnet", "llada", "forge_lab"}


@pytest.mark.parametrize(
    ("name", "changes", "field"),
    [
        ("llama3", {"model_type": "smollm3"}, "model_type"),
        ("llama3", {"attention_bias": True}, "attention_bias"),
        ("llama3", {"mlp_bias": True}, "mlp_bias"),
        ("llama3", {"hidden_act": "mish"}, "hidden_act"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama3", {"is_causal": False}, "is_causal"),
        ("llama3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type"),
        ("llama3", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "rope_type"),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (
            "qwen2",
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "use_sliding_window",
        ),
        ("bitnet", {"quantization_config": {"quant_method": "bitnet", "use_rms_norm": True}}, "use_rms_norm"),
    ],
)
def test_any_other_config_is_refused_by_the_field_that_we_lack(name, changes, field, tmp_path):
    save_family(name, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(OtherArchitectureError, match=f"sets [a-z_.]*{field} to"):
        Transformer.from_pretrained(tmp_path)


def test_llama3s_scaling_is_also_read_under_its_older_keys(tmp_path):
    theirs = save_family("llama3", tmp_path)
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=500.0)
    assert_same_logits(Transformer.from_pretrained(tmp_path), theirs)


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_family_made_ternary_runs_in_transformers(name, tmp_path):
    dense = save_family(name, tmp_path / "dense")
    model = ternarize(Transformer.from_pretrained(tmp_path / "dense"))
    for form, change in (("latent", lambda model: model), ("packed", pack)):
        change(model).save_pretrained(tmp_path / form)
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path / form)
        assert type(theirs) is type(dense)
        assert_same_but_for_rounding(model(IDS), theirs(IDS).logits)


@torch.no_grad()
def test_bitnet_2bs_packing_loads_and_can_train_again(cli, shards, tmp_path):
    """Its `autobitlinear` layers multiply by weight_scale, where ours divide."""
    save_family("bitnet", tmp_path)
    pack(ternarize(Transformer.from_pretrained(tmp_path))).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    inverted = {
        name: 1 / value if name.endswith("_scale") else value.clone() for name, value in tensors.items()
    }
    save_file(inverted, tmp_path / "model.safetensors", {"format": "pt"})
    packing = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "offline"}
    edit_json(tmp_path / "config.json", quantization_config=packing)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    model = Transformer.from_pretrained(tmp_path)
    assert_same_but_for_rounding(model(IDS), expected)
    for command in ("pretrain", "qat"):
        run = ["--run_dir", tmp_path / command, "--data_dir", shards.path, "--max_steps", 1, "--max_lr", 1e-9]
        small = "--min_lr 0 --batch_size 1 --grad_accum 1 --val_examples 1 --num_workers 0 --device cpu"
        with torch.enable_grad():
            cli(command, "--init", tmp_path, *run, *small.split())
        trained = Transformer.from_pretrained(tmp_path / command / "checkpoints" / "step_00000001")
        assert trained.config.ternary == "latent"
        assert_same_but_for_rounding(trained(IDS), expected)
    assert_same_but_for_rounding(unpack(model)(IDS), expected)
    assert all(weight.requires_grad for weight in model.parameters()) and not model.custom_modules()


@pytest.mark.parametrize(
    "layout", ["head_only", "both", "two_heads", "no_prefix", "bin", "old_bin", "bin_shards"]
)
def test_weights_load_however_transformers_accepts_them(layout, tmp_path):
    tensors = dict(save_family("qwen3", tmp_path).state_dict())
    (tmp_path / "model.safetensors").unlink()
    if layout == "bin_shards":
        files = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(tensors)}
        for file in set(files.values()):
            torch.save({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
        (tmp_path / "pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    elif layout.endswith("bin"):
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "bin")
    else:
        tensors["lm_head.weight"] = tensors["lm_head.weight"] * (2 if layout == "two_heads" else 1)
        if layout == "head_only":
            del tensors["model.embed_tokens.weight"]
        if layout == "no_prefix":
            tensors = {name[6:]: value for name, value in tensors.items() if name.startswith("model.")}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same_logits(Transformer.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path))


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("damage", ["code", "cut", "empty", "pointer", "absent"])
def test_a_bad_pytorch_model_bin_is_refused_and_runs_no_code(damage, tmp_path):
    model, path = small_model(), tmp_path / "pytorch_model.bin"
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), path)
    contents = {
        "code": pickle.dumps(WritesAFile(tmp_path / "ran"), protocol=2),
        "cut": path.read_bytes()[:5000],
        "empty": b"",
        "pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    path.write_bytes(contents[damage]) if damage in contents else path.unlink()
    with pytest.raises(ForgeError, match=r"pytorch_model\.bin"):
        Transformer.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_added_tokens_leave_the_old_logits_and_load_in_transformers(tied, tmp_path):
    model = roughened(small_model(tie_word_embeddings=tied))
    before = model(IDS)
    model.add_tokens([400, 401, 402])
    torch.testing.assert_close(model(IDS)[..., :400], before)
    assert len(model.lm_head.weight[400:].unique(dim=0)) == 3
    model.save_pretrained(tmp_path)
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_depth_gives_a_whole_shape():
    assert depth_config(12) == named_config("100M")
    for depth in range(1, 41):
        config = depth_config(depth)
        assert config.head_dim == 64 and 8 / 3 <= config.intermediate_size / config.hidden_size <= 3
