"""A model's options survive saving, and a changed one is not resumed."""

import json
from dataclasses import asdict, dataclass

import pytest
import transformers

from forge_lab import ForgeError
from forge_lab.models import ModelConfig, gguf_file, named_config
from forge_lab.recipes import pretrain
from forge_lab.settings import PretrainSettings


@dataclass(frozen=True, kw_only=True)
class Edited(ModelConfig):
    """ModelConfig after the edit that docs/extending.md describes."""

    mlp_scale: float = 1.0


def test_an_added_option_is_saved_and_nothing_loads_the_model_without_it(tmp_path):
    config = Edited(**asdict(named_config("tiny")), mlp_scale=0.5)
    config.save_pretrained(tmp_path)
    assert Edited.from_pretrained(tmp_path) == config
    with pytest.raises(ForgeError, match="mlp_scale"):
        ModelConfig.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="forge_lab"):
        transformers.AutoConfig.from_pretrained(tmp_path)
    with pytest.raises(ForgeError, match="without mlp_scale"):
        gguf_file.check_exportable(config, "F16")


def test_an_added_option_at_its_default_changes_nothing(tmp_path):
    Edited(**asdict(named_config("tiny"))).save_pretrained(tmp_path)
    assert ModelConfig.from_pretrained(tmp_path) == named_config("tiny")


@pytest.mark.parametrize("objective", ["autoregressive", "diffusion"])
def test_a_run_does_not_resume_once_its_config_file_is_edited(pretrained, shards, tmp_path, objective):
    named_config("tiny", hidden_size=32, num_hidden_layers=1).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    flags = ["--config", file, "--recipe", "modern", "--rope_theta", 500, "--objective", objective]
    pretrained("run", *flags, "--data_dir", shards.path, "--max_steps", 1)
    run = pretrained("run", "--extra_steps", 1)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_act": "gelu"}))
    with pytest.raises(ForgeError, match="hidden_act"):
        pretrain.pretrain(PretrainSettings(run_dir=run.path, resume=True))
