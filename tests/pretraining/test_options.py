"""A model's options survive saving, and a changed one is not resumed."""

import json
from dataclasses import asdict, dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from forge_lab import ForgeError
from forge_lab.decoding import generate
from forge_lab.models import ModelConfig, Transformer, gguf_file, named_config, transformer
from forge_lab.models.ternary import ternarize, ternary_layers
from forge_lab.recipes import pretrain
from forge_lab.settings import GenerateSettings, PretrainSettings
from forge_lab.training import CrossEntropy

from support import small_model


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


def test_an_option_in_the_models_forward_is_trained_and_decoded(monkeypatch):
    def forward(self, input_ids, *, cache=None):
        logits = self.lm_head(self.model(input_ids, cache=cache))
        return -logits if self.config.rope_theta == 7 else logits

    monkeypatch.setattr(Transformer, "forward", forward)
    model, ids = small_model(rope_theta=7), torch.tensor([[5, 6, 7]])
    logits = model(ids)[0]
    torch.testing.assert_close(
        CrossEntropy(model)(ids, ids), F.cross_entropy(logits, ids[0], reduction="sum")
    )
    written = generate(model, [5, 6, 7], GenerateSettings(gen_length=1, temperature=0))
    assert written.tokens == [logits[-1].argmax().item()]


def test_a_compiled_loss_sees_an_option_that_was_turned_on_later(monkeypatch):
    def forward(self, input_ids, *, cache=None):
        logits = self.lm_head(self.model(input_ids, cache=cache))
        return -logits if self.config.rope_theta == 7 else logits

    monkeypatch.setattr(Transformer, "forward", forward)
    model, ids = small_model(), torch.tensor([[5, 6, 7]])
    model.update_config(rope_theta=7)
    compiled = torch.compile(CrossEntropy(model), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, ids), F.cross_entropy(model(ids)[0], ids[0], reduction="sum"))


def test_a_compiled_loss_sees_an_edit_made_after_the_model_was_built(monkeypatch):
    model, ids = small_model(), torch.tensor([[5, 6, 7]])
    monkeypatch.setattr(Transformer, "forward", lambda self, ids: -self.lm_head(self.model(ids)))
    compiled = torch.compile(CrossEntropy(model), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, ids), F.cross_entropy(model(ids)[0], ids[0], reduction="sum"))


@pytest.fixture
def add_to_each_mlp(monkeypatch):
    def add(change):
        build = transformer.SwiGLU.__init__
        monkeypatch.setattr(
            transformer.SwiGLU, "__init__", lambda self, config: (build(self, config), change(self))[0]
        )

    return add


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mlp: mlp.register_parameter("gain", nn.Parameter(torch.zeros(1))), "set_initial_weights"),
        (lambda mlp: mlp.register_buffer("gain", torch.ones(1)), "set_initial_weights"),
        (lambda mlp: mlp.register_buffer("gain", torch.ones(1), persistent=False), "Compute it in forward"),
    ],
)
def test_an_initial_value_that_would_be_lost_is_refused(add_to_each_mlp, change, message):
    add_to_each_mlp(change)
    with pytest.raises(ForgeError, match=rf"mlp\.gain .*{message}"):
        small_model()


def test_a_layer_sets_its_own_initial_weights(add_to_each_mlp, monkeypatch, tmp_path):
    add_to_each_mlp(lambda mlp: mlp.register_parameter("gain", nn.Parameter(torch.empty(1))))
    monkeypatch.setattr(
        transformer.SwiGLU, "set_initial_weights", lambda self: self.gain.fill_(0.25), raising=False
    )
    model = small_model()
    assert [block.mlp.gain.item() for block in model.model.layers] == [0.25, 0.25]
    nn.init.constant_(model.model.layers[0].mlp.gain, 3)
    model.save_pretrained(tmp_path)
    assert [block.mlp.gain.item() for block in Transformer.from_pretrained(tmp_path).model.layers] == [
        3,
        0.25,
    ]


def test_an_added_linear_layer_stays_dense_whatever_its_name(add_to_each_mlp):
    add_to_each_mlp(lambda mlp: mlp.add_module("extra_gate_proj", nn.Linear(4, 4)))
    assert len(ternary_layers(ternarize(small_model()))) == 2 * 7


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
