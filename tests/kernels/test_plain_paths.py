"""The fast paths that need no Triton."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from forge_lab import kernels
from forge_lab.kernels import attention, cross_entropy
from forge_lab.models import Transformer
from forge_lab.models.projections import project
from forge_lab.models.ternary import pack, ternarize, warm_up
from forge_lab.training import CrossEntropy, Distillation

from support import small_model

IDS, TARGETS = torch.randint(400, (2, 3, 9), generator=torch.Generator().manual_seed(0))
TARGETS[0, :7] = -100
WEIGHTS = torch.rand(3, 9, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(cross_entropy, "MIN_CHUNK_ROWS", 5)


class Operators(TorchDispatchMode):
    """The name and the result's shape of each one that runs."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.seen.append((operator.__name__.split(".")[0], tuple(getattr(result, "shape", ()))))
        return result

    def count(self, name):
        return sum(name == seen for seen, _ in self.seen)


def textbook(model, targets=TARGETS, weights=WEIGHTS):
    return (F.cross_entropy(model(IDS).float().mT, targets, reduction="none") * weights).sum()


def gradients(loss, model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])


@pytest.mark.parametrize("head", ["tied", "own", "frozen", "alone"])
def test_the_chunked_loss_is_the_textbooks_at_no_more_products(head):
    model = small_model(tie_word_embeddings=head == "tied")
    model.lm_head.requires_grad_(head != "frozen")
    model.model.requires_grad_(head != "alone")
    with Operators() as operators:
        found = gradients(0.3 * (loss := CrossEntropy(model)(IDS, TARGETS, WEIGHTS)), model)
    with Operators() as plain:
        expected = gradients(0.3 * textbook(model), model)
    torch.testing.assert_close((loss, found), (textbook(model), expected))
    assert {shape[0] for _, shape in operators.seen if shape[-1:] == (400,)} <= {2, 5, 32}
    assert ("mm", (27, 400)) in plain.seen
    flops = []
    for function in (lambda: CrossEntropy(model)(IDS, TARGETS, WEIGHTS), lambda: textbook(model)):
        with FlopCounterMode(display=False) as counter:
            function().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1]


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.02), (torch.float16, 0.002)])
def test_autocast_and_a_loss_scale(dtype, error):
    """These weights' gradients lie below fp16's range until they are scaled."""
    model, weights = small_model(), 1e-8 * WEIGHTS
    expected = gradients(1e10 * textbook(model, weights=weights), model)
    with torch.autocast("cpu", dtype):
        loss = CrossEntropy(model)(IDS, TARGETS, weights)
    found = gradients(1e10 * loss, model)
    assert loss.dtype == found.dtype == torch.float32
    assert (found - expected).norm() < error * expected.norm()


def test_compiled_for_any_shape_it_has_the_same_gradients():
    hidden, head = torch.randn(2, 14, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    compiled = torch.compile(cross_entropy.head_cross_entropy, fullgraph=True, backend="aot_eager")
    for rows in (7, 13):
        inputs = (
            hidden[:rows],
            head,
            TARGETS.flatten()[:rows].clamp(max=13).flip(0),
            WEIGHTS.flatten()[:rows],
        )
        inputs[2][0] = 3
        losses = compiled(*inputs), cross_entropy.reference(*inputs)
        torch.testing.assert_close(*((loss, torch.autograd.grad(loss, inputs[:2])) for loss in losses))


def doubled(kind):
    class Doubled(Transformer):
        def forward(self, input_ids):
            return 2 * super().forward(input_ids)

    class Wrapper(nn.Module):
        def forward(self, input_ids):
            return 2 * model(input_ids)

        def __getattr__(self, name):
            return getattr(model, name)

    model = small_model()
    if kind in ("model", "head"):
        (model if kind == "model" else model.lm_head).register_forward_hook(lambda *call: 2 * call[-1])
        return model
    return Wrapper() if kind == "wrapper" else Doubled(model.config)


@pytest.mark.parametrize("kind", ["model", "head", "wrapper", "subclass"])
def test_a_model_that_changes_its_logits_is_called_for_them(kind):
    model = doubled(kind)
    torch.testing.assert_close(CrossEntropy(model)(IDS, TARGETS, WEIGHTS), textbook(model))


def test_the_floor_on_memory_counts_logits_only_where_they_exist():
    chunked = CrossEntropy(small_model()).activations_per_token()
    assert CrossEntropy(doubled("head")).activations_per_token() == chunked + 3 * 400
    # The student's loss stays chunked, so only the teacher's logits are held, and they have no gradient.
    assert Distillation(small_model(), doubled("head"), 0.5).activations_per_token() == chunked + 400
    assert Distillation(small_model(), small_model(), 0.5).activations_per_token() == chunked


def test_weights_that_train_get_their_gradient():
    model, weights = small_model(), WEIGHTS.clone().requires_grad_()
    losses = CrossEntropy(model)(IDS, TARGETS, weights), textbook(model, weights=weights)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weights) for loss in losses))


@pytest.mark.parametrize("build", [small_model, lambda: doubled("head")])
def test_no_target_gives_a_zero_that_can_be_differentiated(build):
    loss = CrossEntropy(model := build())(IDS, torch.full_like(TARGETS, -100))
    assert loss == 0 and not gradients(loss, model).any()


@pytest.mark.parametrize("bias", [False, True])
def test_projections_are_not_joined_in_training(bias):
    layers = nn.ModuleList(nn.Linear(8, width, bias) for width in (6, 2, 2))
    x = torch.randn(3, 8)

    def products():
        with Operators() as operators:
            found = project(x, *layers)
        expected = [layer(x) for layer in layers]
        torch.testing.assert_close(found, expected)
        if torch.is_grad_enabled():
            torch.testing.assert_close(
                *(gradients(torch.cat(ys, 1).square().sum(), layers) for ys in (found, expected))
            )
        return operators.count("addmm" if bias else "mm")

    assert products() == 3
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert products() == 3


@pytest.mark.parametrize(
    ("dtype", "stream"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)]
)
def test_the_residual_stream_under_autocast_and_a_hooked_norm(dtype, stream, recwarn):
    model, seen = small_model(), []
    model.model.layers[1].register_forward_hook(lambda *call: seen.append(call[-1].dtype))
    model.model.layers[0].post_attention_layernorm.register_forward_hook(lambda *_: seen.append("norm"))
    with torch.autocast("cpu", dtype):
        model(IDS)
    assert seen == ["norm", stream] and not recwarn


@pytest.mark.parametrize("packed", [False, True])
def test_a_shared_ternary_input_is_rounded_once(packed):
    model = ternarize(small_model(num_hidden_layers=1))
    warm_up(model, 2)(1)
    model, results = pack(model) if packed else model, []
    for inputs in (4, 7):
        with kernels.using(), Operators() as operators:  # the CPU's kernel rounds for itself
            loss = textbook(model)
        assert operators.count("amax") == inputs
        results.append(loss if packed else (loss, gradients(loss, model)))
        for layer in model.modules():
            layer.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("queries", [1, 5])
def test_cached_attention_never_asks_for_a_mask_and_grouped_heads_at_once(monkeypatch, queries):
    """On a GPU only cuDNN fuses that pair, and without it SDPA stores every score."""
    generator, attend, asked = torch.Generator().manual_seed(0), F.scaled_dot_product_attention, []
    q, k, v = (torch.randn(2, *shape, 8, generator=generator) for shape in ((6, queries), (2, 7), (2, 7)))
    mask = torch.rand(2, 1, queries, 7, generator=generator) < torch.linspace(1, 0.3, 7)
    expected = attend(q, k, v, mask, enable_gqa=True)
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *given, **more: asked.append(more) or attend(*given, **more)
    )
    torch.testing.assert_close(attention.reference(q, k, v, mask), expected)
    assert len(asked) == 1 and not asked[0].get("enable_gqa")
