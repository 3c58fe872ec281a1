import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

from forge_lab.kernels import cpu_matmul
from forge_lab.kernels.cpu_matmul import fast_cpu_matmul
from forge_lab.models import Transformer, named_config
from forge_lab.training import CrossEntropy

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture
def products(monkeypatch):
    """Sends products of any size to oneDNN on any CPU, and lists them."""
    seen, product = [], cpu_matmul._onednn_matmul
    monkeypatch.setattr(cpu_matmul, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_matmul, "SMALLEST", 1)
    monkeypatch.setattr(cpu_matmul, "_onednn_matmul", lambda *x: seen.append(x[0].shape) or product(*x))
    torch.manual_seed(0)
    return seen


def layouts(rows, columns):
    return [
        torch.randn(rows, columns),
        torch.randn(columns, rows).T,
        torch.randn(rows + 1, columns)[1:],
        torch.randn(rows, 2 * columns)[:, ::2],
        torch.randn(columns).expand(rows, columns),
    ]


@pytest.mark.parametrize(("rows", "inner", "columns"), [(37, 65, 19), (131, 17, 5), (1, 33, 7), (0, 4, 3)])
def test_products_have_the_precision_of_fp32_in_every_layout(products, rows, inner, columns):
    for a, b in itertools.product(layouts(rows, inner), layouts(inner, columns)):
        bias, full = torch.randn(columns), torch.randn(rows, columns)
        with fast_cpu_matmul():
            found = [a @ b, torch.addmm(bias, a, b), torch.addmm(full, a, b), bias.addmm(a, b, alpha=2)]
        exact = a.double() @ b.double()
        for value, wanted in zip(found, [exact, exact + bias, exact + full, 2 * exact + bias], strict=True):
            torch.testing.assert_close(value, wanted.float(), atol=3e-5, rtol=1e-5)
            assert value.is_contiguous()
    assert bool(products) == (rows > 1)


def test_other_types_and_wrong_shapes_stay_with_torch(products):
    a = torch.randn(8, 8)
    with fast_cpu_matmul():
        assert torch.equal(a.double() @ torch.eye(8).double(), a.double())
        with torch.autocast("cpu", torch.bfloat16):
            assert F.linear(a, a, a[0]).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ a[:5]
    assert not products


def test_the_swap_nests_and_ends_with_its_block_even_after_an_error(products):
    a = torch.randn(8, 8)
    with pytest.raises(KeyError), fast_cpu_matmul():
        with fast_cpu_matmul():
            a @ a
        with torch.inference_mode():
            a @ a
        raise KeyError
    a @ a
    assert len(products) == 2


def test_turning_off_onednn_in_torch_turns_it_off(products, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with fast_cpu_matmul():
        torch.randn(8, 8) @ torch.randn(8, 8)
    assert not products


@pytest.mark.parametrize("mode", ["plain", "checkpointed", "compiled"])
def test_a_model_gets_the_same_gradients(products, mode):
    config = named_config(
        "tiny", vocab_size=101, hidden_size=32, num_hidden_layers=1, qkv_bias=True, mask_token_id=0
    )
    reference, ids = CrossEntropy(Transformer(config)), torch.randint(101, (3, 11))
    objective = copy.deepcopy(reference)
    objective.model.set_grad_checkpoint(mode == "checkpointed")
    reference(ids, ids).backward()
    with fast_cpu_matmul():
        (torch.compile(objective, backend="aot_eager") if mode == "compiled" else objective)(
            ids, ids
        ).backward()
    assert len(products) >= 3 * 8  # each linear layer's output and two gradients
    for found, wanted in zip(objective.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad, wanted.grad, atol=1e-4, rtol=1e-4)
