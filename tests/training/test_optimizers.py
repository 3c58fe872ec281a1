import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forge_lab.data.shards import Shards
from forge_lab.data.windows import next_token_data
from forge_lab.models import Transformer
from forge_lab.runs import Run
from forge_lab.settings import TrainSettings
from forge_lab.training import CrossEntropy, fit, optimizers
from forge_lab.training.optimizers import build_optimizer

from support import losses, small_model

TESTS = Path(__file__).parents[1]
needs_torchs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
SHAPES = [(24, 40), (40, 24), (24, 40), (32, 32), (24, 40), (1, 7)]


def changes_made_by(make_optimizer, steps=3):
    """How far an optimizer moves random matrices under random gradients."""
    generator = torch.Generator().manual_seed(0)
    before = [torch.randn(shape, generator=generator) for shape in SHAPES]
    weights = [weight.clone().requires_grad_() for weight in before]
    optimizer = make_optimizer(weights)
    for _ in range(steps):
        for number, weight in enumerate(weights):  # of very different sizes within one stack
            weight.grad = 10.0**-number * torch.randn(weight.shape, generator=generator)
        optimizer.step()
    return [weight.detach() - start for weight, start in zip(weights, before, strict=True)]


@needs_torchs_muon
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.005), (torch.float32, 0.04)])
def test_muon_updates_as_torchs_does(dtype, tolerance):
    """torch's always computes in bf16, whose rounding is all that separates it from ours in fp32."""
    chosen = {"lr": 0.02, "weight_decay": 0.3, "momentum": 0.8}
    ours = changes_made_by(lambda weights: optimizers.Muon(weights, **chosen, dtype=dtype))
    theirs = changes_made_by(
        lambda weights: torch.optim.Muon(weights, **chosen, adjust_lr_fn="match_rms_adamw")
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


def test_orthogonalising_keeps_the_singular_vectors_and_brings_the_values_near_one():
    stack = torch.randn(3, 40, 24, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(stack, full_matrices=False)
    middle = left.mT @ optimizers.orthogonalise(stack) @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(middle, values.diag_embed(), atol=1e-4, rtol=0)
    assert values.min() > 0.65 and values.max() < 1.25
    assert not optimizers.orthogonalise(torch.zeros(1, 4, 4)).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("decades", [0, 1, 2, 6, 100])
def test_quick_orthogonalising_is_bounded_and_as_large_as_the_usual_kind(dtype, decades):
    """The singular values fall by this many powers of ten. With 100, the rank is 1."""
    left, _, right = torch.linalg.svd(
        torch.randn(3, 96, 64, generator=torch.Generator().manual_seed(0)), False
    )
    stack = ((left * torch.logspace(0, -decades, 64)) @ right).to(dtype)
    quick, usual = (optimizers.orthogonalise(stack, quick).float() for quick in (True, False))
    assert torch.linalg.svdvals(quick).max() < 1.45
    if decades in (1, 2):  # both kinds oscillate around 1, which only a spread of values averages out
        assert torch.cosine_similarity(quick.flatten(), usual.flatten(), 0) > 0.85
        assert 0.8 < quick.norm() / usual.norm() < 1.2
    assert not optimizers.orthogonalise(torch.zeros(1, 4, 4), quick=True).any()


def test_the_size_of_a_stack_changes_no_update(monkeypatch):
    stacked = changes_made_by(lambda weights: optimizers.Muon(weights, 0.02, dtype=torch.float32))
    monkeypatch.setattr(optimizers, "STACK_ELEMENTS", 1)
    torch.testing.assert_close(
        changes_made_by(lambda weights: optimizers.Muon(weights, 0.02, dtype=torch.float32)), stacked
    )


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_muon_computes_in_fp32_where_bf16_is_slow(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert optimizers.Muon([torch.ones(2, 2)], 0.1).dtype == dtype


def test_muon_takes_the_layers_matrices_and_adamw_the_rest():
    ours = small_model(tie_word_embeddings=False)
    theirs = copy.deepcopy(ours)
    named = dict(theirs.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.endswith("_proj.weight")]
    groups = [
        {"params": [named.pop("lm_head.weight")]},
        {"params": [named.pop("model.embed_tokens.weight")], "weight_decay": 0, "lr": 0.2},
        {"params": list(named.values()), "weight_decay": 0, "lr": 0.05},
    ]
    settings = TrainSettings(optimizer="muon", max_lr=0.01, embedding_lr=0.2, muon_momentum=0.8)
    settings = settings.replace(norm_lr=0.05, adam_beta1=0.6, adam_beta2=0.99, quick_muon=True)
    combined = build_optimizer(ours, settings)
    apart = [
        optimizers.Muon(matrices, 0.01, momentum=0.8, quick=True),
        torch.optim.AdamW(groups, 0.01, betas=(0.6, 0.99), weight_decay=0.1, fused=True),
    ]
    scaler, ids = torch.amp.GradScaler("cpu"), torch.arange(24).reshape(2, 12)
    for _ in range(3):
        scaler.scale(ours(ids).square().mean()).backward()
        theirs(ids).square().mean().backward()
        combined.load_state_dict(combined.state_dict())
        scaler.unscale_(combined)
        for optimizer in (combined, *apart):
            optimizer.step()
            optimizer.zero_grad()
        scaler.update()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_a_muon_run_resumes_to_the_byte(train):
    chosen = {"optimizer": "muon", "embedding_lr": 0.05, "schedule_steps": 8}
    whole = train("whole", max_steps=8, **chosen)
    train("halves", max_steps=4, **chosen)
    halves = train("halves", resume=True, max_steps=8)
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (whole.checkpoint / name).read_bytes() == (halves.checkpoint / name).read_bytes()
    kinds = {name.rsplit("/")[-1] for name in load_file(whole.checkpoint / "optimizer.safetensors")}
    assert kinds == {"momentum_buffer", "exp_avg", "exp_avg_sq", "step"}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-4), (torch.float32, 2e-3)])
def test_a_run_that_release_0_1_trained_with_torchs_muon_goes_on(tmp_path, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(optimizers, "fast_dtype", lambda device: dtype)
    run = Run(shutil.copytree(TESTS / "pretraining/stored_muon/run", tmp_path / "run"))
    data = next_token_data(Shards(TESTS / "stored/v1/text"), 8, 0)
    model = Transformer.from_pretrained(run.latest_checkpoint())
    fit(CrossEntropy(model), data, TrainSettings(run_dir=run.path, extra_steps=5, device="cpu"))
    undisturbed = json.loads((TESTS / "pretraining/stored_muon/losses_of_eight_steps.json").read_text())
    assert list(losses(run.path).values()) == pytest.approx(undisturbed, rel=tolerance)
