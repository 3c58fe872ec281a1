import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM

from forge_lab import ForgeError
from forge_lab.data.windows import next_token_data
from forge_lab.models import ModelConfig, Transformer, transformer
from forge_lab.settings import TrainSettings
from forge_lab.training import CrossEntropy, fit

from support import small_model

IDS = torch.randint(400, (2, 9), generator=torch.Generator().manual_seed(0))


class SwiGLU(transformer.SwiGLU):
    """It has the name and the weights of the standard one, and computes something else."""

    def forward(self, x):
        return self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x))


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(32))

    def forward(self, x):
        return x + self.shift


def first(model):
    return model.model.layers[0]


EDITS = {
    "swapped": lambda model: setattr(first(model), "mlp", SwiGLU(model.config)),
    "wrapped": lambda model: setattr(first(model), "mlp", nn.Sequential(first(model).mlp, Shift())),
    "activation": lambda model: setattr(first(model).mlp, "act_fn", F.gelu),
    "activation_module": lambda model: setattr(first(model).mlp, "act_fn", nn.Mish()),
    "forward": lambda model: setattr(first(model).mlp, "forward", lambda x: x),
    "norm": lambda model: setattr(model.model, "norm", nn.LayerNorm(32, bias=False)),
    "eps": lambda model: setattr(model.model.norm, "eps", 0.5),
    "untied": lambda model: setattr(model.lm_head, "weight", nn.Parameter(torch.randn(400, 32))),
    "shared": lambda model: setattr(first(model), "mlp", model.model.layers[1].mlp),
    "removed": lambda model: model.model.layers.pop(1),
}


def edited(edit, model=None):
    model = model or small_model()
    EDITS[edit](model)
    return model


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mask_token_id", [None, 2])
def test_an_edited_model_comes_back_as_itself_or_not_at_all(edit, mask_token_id, tmp_path):
    model = edited(edit, small_model(mask_token_id=mask_token_id))
    model.save_pretrained(tmp_path)
    with pytest.raises(ForgeError, match=r"(?s)other modules.*model\.load_weights"):
        Transformer.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not recognize this architecture"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    again = edited(edit, Transformer(ModelConfig.from_pretrained(tmp_path), seed=1))
    again.load_weights(tmp_path)
    assert torch.equal(again(IDS), model(IDS))


def test_a_forward_patched_into_our_class_is_recorded(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transformer.SwiGLU, "forward", SwiGLU.forward)
        small_model().save_pretrained(tmp_path)
        Transformer.from_pretrained(tmp_path)
    with pytest.raises(ForgeError, match="other modules"):
        Transformer.from_pretrained(tmp_path)


def test_a_subclass_loads_its_own_checkpoints_and_standard_ones(tmp_path):
    class Scaled(Transformer):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("scale", torch.tensor(3.0), persistent=False)

        def forward(self, input_ids):
            return self.scale * super().forward(input_ids)

    small_model().save_pretrained(tmp_path / "standard")
    Scaled.from_pretrained(tmp_path / "standard").save_pretrained(tmp_path / "scaled")
    assert torch.equal(Scaled.from_pretrained(tmp_path / "scaled")(IDS), 3 * small_model()(IDS))
    with pytest.raises(ForgeError, match="the model itself: saved as custom Scaled"):
        Transformer.from_pretrained(tmp_path / "scaled")


def test_a_hook_is_recorded_if_it_changes_the_output(tmp_path):
    def hooked(hook):
        first(model := small_model()).mlp.register_forward_hook(hook)
        return model

    doubled, seen = hooked(lambda module, inputs, output: 2 * output), []
    expected = doubled(IDS)
    doubled.save_pretrained(tmp_path / "doubled")
    assert doubled.training and torch.equal(doubled(IDS), expected)
    doubled.load_weights(tmp_path / "doubled")
    with pytest.raises(ForgeError, match=r"the forward hook of model\.layers\.0\.mlp"):
        Transformer.from_pretrained(tmp_path / "doubled")
    hooked(lambda module, inputs, output: seen.append(output)).save_pretrained(tmp_path / "watched")
    assert torch.equal(Transformer.from_pretrained(tmp_path / "watched")(IDS), small_model()(IDS))


@pytest.mark.parametrize("target", ["hf", "gguf"])
def test_a_model_whose_source_was_edited_is_not_exported(cli, shards, tmp_path, monkeypatch, target):
    monkeypatch.setattr(transformer, "swiglu", lambda gate, up: F.gelu(gate) * up)
    small_model().save_pretrained(tmp_path / "model")
    shards.tokenizer.save_pretrained(tmp_path / "model")
    message = cli("export", tmp_path / "model", "--to", target, "--out", tmp_path / "out", status=1)
    assert "other logits than transformers' Llama" in message


def test_compiling_and_freezing_change_no_module():
    model = small_model().requires_grad_(False)
    model.set_grad_checkpoint(True)
    first(model).forward = torch.compile(first(model).forward)
    model.model.layers[1].compile()
    assert model.custom_modules() == {}


def test_a_run_resumes_only_as_the_model_that_it_trained(cli, shards, tmp_path):
    def train(model, name, steps):
        chosen = {
            "max_steps": steps,
            "schedule_steps": 4,
            "batch_size": 2,
            "grad_accum": 1,
            "warmup_steps": 1,
            "val_examples": 2,
        }
        settings = TrainSettings(run_dir=tmp_path / name, num_workers=0, device="cpu", resume=True, **chosen)
        return fit(CrossEntropy(model), next_token_data(shards, 16, seed=0), settings)

    train(edited("swapped"), "swapped", 2)
    train(small_model(), "standard", 2)
    for model, name in ((small_model(), "swapped"), (edited("activation"), "standard")):
        with pytest.raises(ForgeError, match=r"other (code|modules)"):
            train(model, name, 4)
    assert train(edited("swapped"), "swapped", 4).checkpoint.name == "step_00000004"

    run, out = tmp_path / "swapped", tmp_path / "out"
    for command in (
        ["generate", run, "--prompt", "def"],
        ["export", run, "--to", "hf", "--out", out],
        ["export", run, "--to", "gguf", "--out", out],
        ["pretrain", "--init", run, "--data_dir", shards.path, "--run_dir", tmp_path / "new"],
    ):
        assert "model.layers.0.mlp: saved as custom SwiGLU" in cli(*command, status=1)
    assert not out.exists()
