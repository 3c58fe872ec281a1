import logging
import multiprocessing
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import forge_lab.kernels
from forge_lab.kernels import cpu_training, rope, switch
from forge_lab.kernels.cpu_training import fused_loops


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    monkeypatch.setattr(cpu_training, "SMALLEST", 1)


def heads(batch, count, tokens, width, seed=0):
    """Return [batch, count, tokens, width] as a part of a joined projection, so with gaps between the tokens."""
    joined = torch.randn(batch, tokens, 2 * count, width, generator=torch.Generator().manual_seed(seed))
    return joined[:, :, :count].transpose(1, 2).requires_grad_()


def with_gradients(out, *inputs):
    upstream = torch.randn(out.mT.shape, generator=torch.Generator().manual_seed(9)).mT
    return out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))


def is_fused(out):
    return isinstance(out.grad_fn, torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize(
    ("batch", "count", "shared", "tokens", "width", "scale"),
    [(1, 1, 1, 1, 32, None), (2, 9, 3, 37, 64, None), (3, 2, 1, 64, 96, 0.5), (1, 2, 2, 131, 32, 4.0)],
)
def test_attention_and_its_gradients_are_pytorchs(batch, count, shared, tokens, width, scale):
    inputs = [heads(batch, n, tokens, width, seed) for seed, n in enumerate((count, shared, shared))]
    options = {"is_causal": True, "scale": scale, "enable_gqa": True}
    with fused_loops():
        found = with_gradients(F.scaled_dot_product_attention(*inputs, **options), *inputs)
    assert is_fused(found[0])
    exact = F.scaled_dot_product_attention(*(x.double() for x in inputs), **options)
    for ours, theirs in zip(found, with_gradients(exact, *inputs), strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm() + 1e-6


def test_a_later_token_changes_nothing_and_a_nan_is_not_hidden():
    q, k, v = (heads(1, 1, 40, 32, seed).detach() for seed in range(3))
    with fused_loops():
        before = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        k[:, :, 20], v[:, :, 20] = torch.nan, 1e30
        after = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert torch.equal(after[:, :, :20], before[:, :, :20])
    assert after[:, :, 20:].isnan().all()


@pytest.mark.parametrize(
    ("width", "keys", "key_rows", "options"),
    [
        (32, 8, 2, {}),
        (32, 8, 2, {"attn_mask": torch.eye(8, dtype=torch.bool)}),
        (32, 8, 2, {"is_causal": True, "dropout_p": 0.5}),
        (32, 5, 2, {"is_causal": True}),
        (32, 8, 1, {"is_causal": True}),
        (48, 8, 2, {"is_causal": True}),
    ],
)
def test_other_attention_stays_pytorchs(width, keys, key_rows, options):
    q, k = heads(2, 2, 8, width), heads(key_rows, 2, keys, width, 1)
    torch.manual_seed(0)
    expected = with_gradients(F.scaled_dot_product_attention(q, k, k, **options), q, k)
    torch.manual_seed(0)
    with fused_loops():
        found = with_gradients(F.scaled_dot_product_attention(q, k, k, **options), q, k)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_loops_are_off_outside_the_block_and_on_request():
    q = heads(1, 1, 8, 32)

    def fused():
        return is_fused(F.scaled_dot_product_attention(q, q, q, is_causal=True))

    with fused_loops():
        with fused_loops(), sdpa_kernel(SDPBackend.MATH):
            assert not fused()
        assert fused()
    assert not fused()
    with switch.using("none"), fused_loops():
        assert not fused()


@pytest.mark.parametrize("tables", [1, 3])
def test_rope_and_its_gradient_are_pytorchs(tables):
    x, angles = heads(3, 5, 7, 96), heads(tables, 1, 7, 48).detach()
    with fused_loops():
        found = with_gradients(rope.rope(x, angles.cos(), angles.sin()), x)
    assert is_fused(found[0])
    torch.testing.assert_close(found, with_gradients(rope.reference(x, angles.cos(), angles.sin()), x))


def test_a_forked_process_can_train_after_its_parent():
    def attend():
        q = heads(1, 1, 8, 32)
        with fused_loops():
            F.scaled_dot_product_attention(q, q, q, is_causal=True)

    attend()
    child = multiprocessing.get_context("fork").Process(target=lambda: (torch.set_num_threads(1), attend()))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_without_numba_there_is_a_warning_and_pytorch_does_the_work(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "forge_lab.kernels.training_numba", None)
    monkeypatch.delattr(forge_lab.kernels, "training_numba", raising=False)
    monkeypatch.setattr(cpu_training, "_loops", cpu_training._loops.__wrapped__)
    q = heads(1, 1, 8, 32)
    with fused_loops(), caplog.at_level(logging.WARNING):
        assert not is_fused(F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert "do not work here" in caplog.text
