"""A model's `forward` is always called, and whatever it does to its logits reaches the loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from forge_lab import ForgeError
from forge_lab.data.examples import IGNORE, SyntheticExamples
from forge_lab.models import Transformer, as_model, transformer
from forge_lab.models.logits import LazyLogits, logits_at, logits_of, states_and_head
from forge_lab.training import CrossEntropy, Distillation
from forge_lab.training.contracts import check_model

from support import small_model

IDS = torch.randint(400, (2, 9), generator=torch.Generator().manual_seed(0))
TARGETS = IDS.roll(-1, 1).where(IDS % 3 > 0, IGNORE)


def cap(x):
    return 0.1 * torch.tanh(x / 0.1)


class PassesOn(Transformer):
    def forward(self, ids, **options):
        return cap(super().forward(ids, **options))


class PassesTargetsOn(Transformer):
    def forward(self, ids, targets=None, **options):
        return cap(super().forward(ids, targets, **options))


class InPlace(Transformer):
    """As `Transformer.forward` would be after an edit."""

    def forward(self, input_ids, targets=None, weights=None, *, lazy=False):
        hidden = self.model(input_ids)
        logits = LazyLogits.of(self.lm_head, hidden) if lazy or targets is not None else self.lm_head(hidden)
        self.edit(logits)
        return logits if targets is None else transformer.cross_entropy(logits, targets, weights)

    def edit(self, logits):
        with torch.no_grad():
            self.largest = logits.max()
        logits[..., ::2] *= 30


class Capped(Transformer):
    def forward(self, input_ids, targets=None, weights=None, *, lazy=False):
        logits = cap(super().forward(input_ids, lazy=lazy or targets is not None))
        return logits if targets is None else transformer.cross_entropy(logits, targets, weights)


class MeanLoss(nn.Module):
    """As nanoGPT's, it has a loss of its own that is not ours."""

    def __init__(self, config):
        super().__init__()
        self.model = nn.Embedding(400, 400)

    def forward(self, ids, targets=None):
        return self.model(ids) if targets is None else F.cross_entropy(self.model(ids).mT, targets)


def changed(change):
    def build(config):
        change(model := Transformer(config))
        return model

    return build


MODELS = {
    **{kind.__name__: kind for kind in (Transformer, PassesOn, PassesTargetsOn, InPlace, Capped, MeanLoss)},
    "hooked": changed(lambda model: model.register_forward_hook(lambda *call: cap(call[-1]))),
    "hooked head": changed(lambda model: model.lm_head.register_forward_hook(lambda *call: cap(call[-1]))),
    "swapped head": changed(lambda model: setattr(model, "lm_head", nn.Linear(32, 400))),
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_use_of_a_model_gets_the_logits_of_its_forward(kind):
    model = MODELS[kind](small_model().config)
    logits, weights = model(IDS), list(model.parameters())
    expected = F.cross_entropy(logits.mT, TARGETS, reduction="sum")
    gradients = torch.autograd.grad(expected, weights)
    for objective in (CrossEntropy(model), Distillation(model, small_model(1), 0.0)):
        loss = objective(IDS, TARGETS)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, weights), gradients, atol=1e-4, rtol=1e-3)
    states, head = states_and_head(model, IDS)
    torch.testing.assert_close(head(states[:, -1]), logits[:, -1])
    places = torch.tensor([0, 8, 11])
    found = torch.cat([*logits_at(as_model(model), IDS, places, 2)])
    torch.testing.assert_close(found, logits.flatten(0, 1)[places])
    check_model(model, SyntheticExamples(400, 9, [0])[0], 400)


def test_the_standard_loss_runs_forward_and_never_the_head(monkeypatch):
    model, linear, widths = small_model(), F.linear, []
    monkeypatch.setattr(
        F, "linear", lambda x, weight, bias: widths.append(len(weight)) or linear(x, weight, bias)
    )
    assert model(IDS, TARGETS) == CrossEntropy(model)(IDS, TARGETS)
    assert widths and 400 not in widths


def test_a_compiled_model_keeps_its_kind():
    assert as_model(torch.compile(small_model(mask_token_id=2), backend="eager")).is_diffusion


def test_lazy_logits_keep_the_autocast_that_they_were_made_in():
    model = small_model()
    with torch.autocast("cpu", torch.bfloat16):
        lazy, expected = logits_of(model, IDS, lazy=True), model(IDS)
    assert torch.equal(lazy + 0, expected)


@pytest.mark.parametrize("spoil", [cap, lambda loss: loss / 9, lambda loss: (loss, None)])
def test_a_forward_whose_loss_is_not_that_of_its_logits_is_refused(spoil):
    class Spoilt(Transformer):
        def forward(self, input_ids, targets=None, weights=None):
            output = super().forward(input_ids, targets, weights)
            return output if targets is None else spoil(output)

    with pytest.raises(ForgeError, match="must return the sum"):
        check_model(Spoilt(small_model().config), SyntheticExamples(400, 9, [0])[0], 400)
