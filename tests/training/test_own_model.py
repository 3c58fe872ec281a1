"""A researcher's own model loads through the function that built it, and through no other."""

import pytest
import torch
import transformers
from torch import nn

from forge_lab import ForgeError
from forge_lab.models import KVCache, Transformer, as_model, ternarize
from forge_lab.models.files import ModelFiles
from forge_lab.models.interface import apply_builder
from forge_lab.models.own_model import load_built
from forge_lab.models.transformer import SwiGLU

from support import edit_json, small_model

IDS = torch.arange(8)[None]


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return self.factor * x


def ours(model, factor=2):
    model.model.norm = nn.Sequential(model.model.norm, Scale(factor))
    return model


def plain(factor=2):
    return nn.Sequential(nn.Embedding(400, 8), Scale(factor), nn.Linear(8, 400))


def plain_from_standard(model, factor=2):
    width = model.config.intermediate_size
    return nn.Sequential(nn.Embedding(model.vocab_size, width), Scale(factor), nn.Linear(width, 400))


def gpt2(factor=2, **changes):
    config = transformers.GPT2Config(vocab_size=400, n_embd=8, n_layer=1, n_head=2, **changes)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.h[0].mlp.act = Scale(factor)
    return model


@pytest.mark.parametrize("build", [ours, plain, plain_from_standard, gpt2])
def test_a_checkpoint_loads_only_through_its_builder(train, build):
    trained = apply_builder(build, small_model)
    folder = train(objective=trained, max_steps=1).checkpoint
    loaded = as_model(load_built(folder, build))
    assert torch.equal(loaded(IDS), as_model(trained).eval()(IDS))
    assert (loaded.vocab_size, loaded.is_diffusion, loaded.device.type) == (400, False, "cpu")
    assert ModelFiles.open(folder).needs_builder
    for load in (lambda: load_built(folder, None), lambda: Transformer.from_pretrained(folder)):
        with pytest.raises(ForgeError, match=r"build=|model_type to 'gpt2'"):
            load()
    with pytest.raises(ForgeError, match=r"other model|modules"):
        load_built(folder, small_model)

    takes_model = build in (ours, plain_from_standard)
    edited = (lambda model: build(model, 3)) if takes_model else (lambda: build(3))
    with pytest.raises(ForgeError, match="factor: was 2, now 3"):
        load_built(folder, edited)
    edit_json(folder / "training_state.json", code=None)  # the message's way out
    load_built(folder, edited)


def test_a_hook_a_torch_layer_or_a_config_that_differs_is_refused(train):
    def hooked():
        (model := plain()).register_forward_hook(lambda _, inputs, output: 2 * output)
        return model

    def with_layer(layer):
        return lambda: plain().append(layer())

    for name, first, second in (
        ("hook", hooked, plain),
        ("layer", with_layer(nn.ReLU), with_layer(nn.Tanh)),
        ("config", gpt2, lambda: gpt2(layer_norm_epsilon=0.1)),
    ):
        folder = train(name, objective=first(), max_steps=1).checkpoint
        load_built(folder, first)
        with pytest.raises(ForgeError, match=r"other model|other modules"):
            load_built(folder, second)


@pytest.mark.parametrize("rounded_first", [False, True])
def test_a_ternary_model_loads_whether_it_was_changed_before_or_after_rounding(tmp_path, rounded_first):
    def build(model):
        model.model.layers[0].mlp = SwiGLU(model.config)
        return ours(model)

    model = build(ternarize(small_model())) if rounded_first else ternarize(build(small_model()))
    model.save_pretrained(tmp_path)
    assert torch.equal(load_built(tmp_path, build)(IDS), model.eval()(IDS))


class RandomFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("features", torch.randn(32, 32), persistent=False)
        self.order = torch.randperm(32)

    def forward(self, x):
        return (x @ self.features)[..., self.order]


def test_tensors_that_no_checkpoint_holds_are_drawn_again_or_refused(train):
    def build(model):
        model.model.norm = nn.Sequential(model.model.norm, RandomFeatures())
        return model

    trained = apply_builder(build, small_model, seed=5)
    folder = train(objective=trained, max_steps=1).checkpoint
    assert torch.equal(load_built(folder, build)(IDS), trained.eval()(IDS))
    with pytest.raises(ForgeError, match=r"checksum of model\.model\.norm\.1\.features"):
        train(objective=apply_builder(build, small_model, seed=6), extra_steps=1)


def test_a_model_with_an_added_block_decodes_with_a_cache():
    model = small_model()
    model.model.layers.append(model.model.layers[0])
    cache = KVCache(model, 1, 8)
    torch.testing.assert_close(torch.cat([model(ids, cache=cache) for ids in IDS.split(1, 1)], 1), model(IDS))


def test_a_plain_modules_checkpoint_loads_without_its_config(train):
    folder = train(objective=plain(), max_steps=1).checkpoint
    (folder / "config.json").unlink()
    edit_json(folder / "training_state.json", files={"model.safetensors": None})
    assert ModelFiles.open(folder).needs_builder and load_built(folder, plain)
    with pytest.raises(ForgeError, match="without arguments"):
        load_built(folder, plain_from_standard)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (nn.Identity(), "must be a function"),
        (lambda model, width: model, "one argument"),
        (lambda model: None, "return model"),
    ],
)
def test_a_mistaken_builder_is_explained(build, message):
    with pytest.raises(ForgeError, match=message):
        apply_builder(build, small_model)
