import json
from typing import get_args

import pytest
import torch
import transformers

from forge_lab import ForgeError
from forge_lab.models import ModelConfig, Transformer, config, named_config
from forge_lab.recipes import pretrain
from forge_lab.recipes.shape import model_config
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import PretrainSettings
from forge_lab.settings.training import NAMED_SIZES, ShapeSettings

from support import edit_json, losses

SHAPE = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_the_settings_know_the_models_sizes_and_activations():
    """They are written twice, because the settings may not import torch."""
    assert NAMED_SIZES == config.NAMED_SIZES
    assert get_args(get_args(ShapeSettings.model_fields["activation"].annotation)[0]) == config.ACTIVATIONS
    assert all(model_config(ShapeSettings(config=name)) == named_config(name) for name in NAMED_SIZES)


def test_every_setting_reaches_the_checkpoint_and_transformers_reads_it(pretrained):
    flags = "--hidden_size 48 --num_layers 3 --num_heads 6 --num_kv_heads 2 --head_dim 16 --mlp_size 40"
    flags += " --activation relu2 --qk_norm --tie_embeddings false --rope_theta 500 --synthetic --max_steps 1"
    folder = pretrained("run", *flags.split()).latest_checkpoint()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = {
        "model_type": "qwen3",
        "hidden_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "intermediate_size": 40,
        "hidden_act": "relu2",
        "tie_word_embeddings": False,
    }
    assert {name: getattr(theirs.config, name) for name in expected} == expected
    assert theirs.config.rope_parameters["rope_theta"] == 500
    ids = torch.arange(20)[None]
    torch.testing.assert_close(Transformer.from_pretrained(folder)(ids), theirs(ids).logits)


def test_key_value_heads_follow_the_heads_unless_they_were_grouped():
    assert model_config(ShapeSettings(config="tiny", num_heads=8)).num_key_value_heads == 8
    assert model_config(ShapeSettings(config="1B", num_heads=32)).num_key_value_heads == 4


def test_depth_replaces_a_presets_config(tmp_path):
    settings = pretrain.resolve(PretrainSettings(depth=2, synthetic=True), Workspace(tmp_path, "smoke"))
    shape = pretrain.build_model(settings, pretrain.load_data(settings)).config
    assert (shape.num_hidden_layers, shape.hidden_size, shape.num_attention_heads) == (2, 128, 2)


def test_a_config_file_gives_the_shape_and_may_be_deleted_once_the_run_has_begun(
    pretrained, shards, tmp_path, monkeypatch
):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    transformers.Qwen2Config(**sizes, num_hidden_layers=5, bos_token_id=151643).save_pretrained(
        tmp_path / "qwen"
    )
    monkeypatch.chdir(tmp_path)
    flags = ["--num_layers", 1, "--data_dir", shards.path, "--schedule_steps", 4]
    whole = pretrained("whole", "--config", "qwen", *flags, "--max_steps", 4)
    pretrained("parts", "--config", "qwen/config.json", *flags, "--max_steps", 2)
    (tmp_path / "qwen/config.json").unlink()
    parts = pretrained("parts", "--extra_steps", 2)
    assert losses(parts.path) == losses(whole.path)
    saved = ModelConfig.from_pretrained(parts.latest_checkpoint())
    assert (saved.model_type, saved.num_hidden_layers, saved.intermediate_size) == ("qwen2", 1, 24)
    assert (saved.vocab_size, saved.bos_token_id) == (shards.vocab_size, None)


def test_a_resumed_run_says_that_it_keeps_its_validation_set(pretrained, caplog):
    pretrained("run", "--depth", 1, "--synthetic", "--max_steps", 1)
    pretrained("run", "--extra_steps", 1)
    assert "val_examples" not in caplog.text
    pretrained("run", "--extra_steps", 1, "--val_examples", 50)
    assert "keeps its 8 validation examples" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"config": "100m"}, "Did you mean 100M"),
        ({"config": "missing.json"}, "missing.json"),
        ({"config": "tiny", "depth": 4}, "each give a whole shape"),
        ({"config": "tiny", "num_kv_heads": 3}, "multiple of"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(given, message):
    with pytest.raises(ForgeError, match=message):
        pretrain.resolve(PretrainSettings(**given))


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("num_kv_heads", "num_key_value_heads"),
        ("tie_embeddings", "tie_word_embeddings"),
        ("rope_thetha", "rope_theta"),
        ("Head_Dim", "head_dim"),
    ],
)
def test_a_misspelt_key_in_a_config_file_is_refused(tmp_path, key, meant):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(SHAPE | {key: 1}))
    with pytest.raises(ForgeError, match=f"{key}.*Did you mean {meant}"):
        model_config(PretrainSettings(config=path))


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3", "BitNet"])
def test_no_key_of_transformers_counts_as_misspelt(tmp_path, family):
    getattr(transformers, f"{family}Config")().to_json_file(tmp_path / "config.json", use_diff=False)
    assert model_config(PretrainSettings(config=tmp_path)).family == family.lower()


@pytest.mark.parametrize("command", [["pretrain"], ["qat"], ["qat", "--sub_norms"]])
def test_a_run_resumes_only_while_its_config_file_gives_the_same_shape(cli, shards, tmp_path, command):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(SHAPE))
    run = [*command, "--run_dir", tmp_path / "run", "--device", "cpu", "--num_workers", 0]
    small = ["--context", 16, "--batch_size", 2, "--grad_accum", 1, "--val_examples", 2]
    cli(*run, *small, "--config", path, "--data_dir", shards.path, "--max_steps", 1)
    cli(*run, "--extra_steps", 1)
    edit_json(path, intermediate_size=48)
    assert "intermediate_size: was 24, now 48" in cli(*run, "--extra_steps", 1, status=1)
