import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from transformers.integrations.bitnet import AutoBitLinear

from forge_lab.errors import ForgeError
from forge_lab.models import Transformer
from forge_lab.models.ternary import (
    PackedLinear,
    TernaryLinear,
    calibrate_sub_norms,
    effective_weights,
    pack,
    ternarize,
    ternary_layers,
    warm_up,
)

from support import small_model

IDS = torch.randint(400, (2, 24), generator=torch.Generator().manual_seed(0))


def assert_same_logits(ours, theirs):
    """A last-bit difference can move an activation to the next of its 255 levels, so a few logits differ more."""
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()


def test_values_and_gradients_are_those_of_transformers_layer():
    torch.manual_seed(0)
    peer = AutoBitLinear(37, 12, online_quant=True)
    layer, x, upstream = TernaryLinear(copy.deepcopy(peer)), torch.randn(3, 5, 37), torch.randn(3, 5, 12)
    x[0, 0] = 0
    x.requires_grad_()
    ours, theirs = (
        (y := each(x), *torch.autograd.grad(y, (x, each.weight, each.bias), upstream))
        for each in (layer, peer)
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(PackedLinear(layer)(x), theirs[0])


def test_lambda_blends_while_training_and_is_1_in_evaluation():
    layer, x = TernaryLinear(nn.Linear(4, 1, bias=False)), torch.tensor([[127.0, 0.4, 2.6, -1.0]])
    layer.weight.data = torch.tensor([[2.0, -0.2, 0.8, -1.0]])  # the mean magnitude is 1
    before_step = warm_up(layer, 4)
    halfway = 127 * 1.5 + 0.2 * -0.1 + 2.8 * 0.9 + 1
    for step, blend, expected in ((0, 0, F.linear(x, layer.weight).item()), (2, 0.5, halfway), (9, 1, 131)):
        assert before_step(step) == {"lambda": blend}
        assert layer.train()(x).item() == pytest.approx(expected)
        assert layer.eval()(x).item() == pytest.approx(131)


def test_a_changing_lambda_is_not_compiled_again():
    model, graphs = ternarize(small_model(num_hidden_layers=1), sub_norms=True), []
    before_step = warm_up(model, 5)
    with torch.compiler.set_stance("default"):
        compiled = torch.compile(
            model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
        )
        for step in range(1, 8):
            before_step(step)
            torch.testing.assert_close(compiled(IDS), model(IDS))
    assert len(graphs) == 2  # one for the warm-up and one for after it


@pytest.mark.parametrize("sub_norms", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_both_forms_load_here_and_in_transformers(tmp_path, sub_norms, tied):
    model = ternarize(
        small_model(num_key_value_heads=2, tie_word_embeddings=tied), sub_norms=sub_norms
    ).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    expected, weights = model(IDS), dict(effective_weights(model))
    assert len(ternary_layers(model)) == 14 and type(model.lm_head) is nn.Linear
    assert all(len(weights[f"{name}.weight"].unique()) == 3 for name in ternary_layers(model))
    for form, each in (("latent", model), ("packed", pack(copy.deepcopy(model)))):
        each.save_pretrained(tmp_path / form)
        loaded = Transformer.from_pretrained(tmp_path / form)
        assert loaded.config.ternary == form and torch.equal(loaded(IDS), each(IDS))
        peer, report = AutoModelForCausalLM.from_pretrained(tmp_path / form, output_loading_info=True)
        assert not any(report.values())
        assert_same_logits(peer(IDS).logits, expected)
        assert_same_logits(loaded(IDS), expected)


@pytest.mark.parametrize("sub_norms", [False, True])
def test_a_transformers_llama_becomes_the_same_ternary_model(tmp_path, sub_norms):
    small_model().to(torch.bfloat16).save_pretrained(tmp_path / "dense")
    ours = ternarize(Transformer.from_pretrained(tmp_path / "dense"), sub_norms=sub_norms)
    peer = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", dtype=torch.bfloat16)
    ternarize(peer, sub_norms=sub_norms)(IDS, labels=IDS).loss.backward()
    assert all(weight.dtype == torch.float32 and weight.grad.any() for weight in peer.parameters())
    assert_same_logits(peer(IDS).logits, ours(IDS))
    peer.save_pretrained(tmp_path / "ternary")
    assert torch.equal(Transformer.from_pretrained(tmp_path / "ternary")(IDS), ours(IDS))


def test_smollm2_is_unchanged_at_lambda_0_and_packs(hub):
    model = AutoModelForCausalLM.from_pretrained(
        hub("HuggingFaceTB/SmolLM2-135M", ["*.json", "*.safetensors"])
    )
    with torch.no_grad():
        dense = model.float()(IDS[:1, :8]).logits
        warm_up(ternarize(model).train(), 10)(0)
        torch.testing.assert_close(model(IDS[:1, :8]).logits, dense)
        layers = ternary_layers(model).values()
        bf16 = sum(2 * layer.weight.numel() for layer in layers)
        assert pack(model)(IDS[:1, :8]).logits.isfinite().all()
    packed = sum(weight.nbytes for layer in ternary_layers(model).values() for weight in layer.parameters())
    assert len(layers) == 7 * 30 and bf16 / packed > 7.5


def test_calibrated_norms_keep_a_model_near_what_it_was():
    model = small_model()
    dense = model(IDS)
    warm_up(ternarize(model, sub_norms=True).train(), 10)(0)
    before = (model(IDS) - dense).norm()
    calibrate_sub_norms(model, IDS)
    assert (model(IDS) - dense).norm() < 0.2 * before


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ternarize(ternarize(small_model())), "ternary already"),
        (lambda: ternarize(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12))), "a Llama's layers"),
        (lambda: ternarize(small_model(mask_token_id=2)), "diffusion"),
        (lambda: pack(small_model()), "no ternary layers"),
        (lambda: pack(ternarize(small_model(intermediate_size=30))), "gate_proj has 30 outputs"),
    ],
)
def test_what_cannot_be_done_is_refused(action, message):
    with pytest.raises(ForgeError, match=message):
        action()


def test_under_bf16_autocast_gradients_are_fp32_and_near_those_without():
    model = ternarize(small_model(), sub_norms=True)
    model.set_grad_checkpoint(True)
    warm_up(model, 2)(1)
    gradients = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled):
            loss = F.cross_entropy(model(IDS).flatten(0, 1), IDS.flatten())
        gradients.append(
            torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
        )
    assert gradients[1].dtype == torch.float32 and F.cosine_similarity(*gradients, dim=0) > 0.999
