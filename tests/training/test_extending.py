"""`fit` with a researcher's own model, optimizer, loss and metrics."""

import json
import math
import re
from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_model
from torch import nn

from forge_lab import ForgeError
from forge_lab.data.examples import IGNORE
from forge_lab.runs import Run
from forge_lab.settings import TrainSettings
from forge_lab.training import CrossEntropy, checkpoints, validation_loss
from forge_lab.training.loop import make_batch

from support import contents, losses, small_model


@pytest.fixture(autouse=True)
def only_warnings(caplog):
    """Some tests assert that nothing was logged, and an earlier test's command leaves the level at INFO."""
    caplog.set_level("WARNING", "forge_lab")


class Recurrent(nn.Module):
    """Has a tied weight, dropout, and a buffer that training changes."""

    def __init__(self, seed=0, width=16, vocabulary=400):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.dropout = nn.Embedding(vocabulary, width), nn.Dropout(0.1)
        self.gru, self.head = nn.GRU(width, width, batch_first=True), nn.Linear(width, vocabulary)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += self.training
        return self.head(self.gru(self.dropout(self.embedding(ids)))[0]) / (1 + self.calls / 10)


def pretrained(kind, seed=0, **changes):
    torch.manual_seed(seed)
    shape = {"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "mixtral":  # whose experts are stored under other names than they have in memory
        shape |= {"intermediate_size": 16, "num_key_value_heads": 1, "num_local_experts": 2}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **shape | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


MODELS = {
    "module": Recurrent,
    "gpt2": lambda seed=0: pretrained("gpt2", seed),
    "mixtral": lambda seed=0: pretrained("mixtral", seed),
}


@pytest.mark.parametrize("kind", MODELS)
def test_any_model_trains_and_resumes_exactly(train, data, kind):
    model, more = MODELS[kind](), {"grad_checkpoint": kind == "gpt2"}
    whole = train("whole", objective=model, max_steps=6, **more)
    train(objective=MODELS[kind](), max_steps=3, schedule_steps=6, **more)
    halves = train(objective=MODELS[kind](seed=9), extra_steps=3, **more)
    assert losses(halves.run.path) == losses(whole.run.path)
    assert halves.val_loss == whole.val_loss < whole.run.rows("val_loss")[0]["val_loss"]
    assert whole.run.record()["model"]["parameters"] == sum(weight.numel() for weight in model.parameters())
    if kind == "module":
        load_model(loaded := Recurrent(seed=9), halves.checkpoint / "model.safetensors")
        torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(halves.checkpoint)
        ids, targets = make_batch(data.val, range(6)).tensors.values()
        assert loaded(ids, labels=targets, shift_labels=targets).loss.item() == pytest.approx(whole.val_loss)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Recurrent, lambda: Recurrent(width=8), "embedding_dim: was 16, now 8"),
        (MODELS["gpt2"], lambda: pretrained("gpt2", activation_function="relu"), "was gelu_new, now relu"),
    ],
)
def test_a_run_is_not_continued_with_another_model(train, tmp_path, first, second, message):
    train(objective=first(), max_steps=1)
    before = contents(tmp_path / "run")
    with pytest.raises(ForgeError, match=message):
        train(objective=second(), max_steps=1)
    assert contents(tmp_path / "run") == before


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_transformers_model_with_a_swapped_layer_resumes_and_never_loads_as_the_standard_one(
    train, cli, family
):
    class Square(nn.Module):
        def forward(self, x):
            return x * x

    def swapped():
        model = pretrained(family)
        for module in list(model.modules()):
            for name in {"act", "act_fn"} & module._modules.keys():
                setattr(module, name, Square())
        return model

    train(objective=swapped(), max_steps=1)
    run = train(objective=swapped(), extra_steps=1).run
    assert "modules" in cli("generate", run.path, "--prompt", "a", status=1)
    with pytest.raises(ForgeError, match=r"your changes: was Square\.forward, now none"):
        train(objective=pretrained(family), extra_steps=1)


@pytest.mark.parametrize(
    ("change", "is_standard"),
    [
        (lambda mlp: setattr(mlp, "act", nn.ReLU()), False),
        (lambda mlp: mlp.register_forward_hook(lambda _, inputs, output: 2 * output), False),
        (lambda mlp: mlp.register_forward_hook(lambda _, inputs, output: [].append(output)), True),
    ],
)
def test_a_transformers_model_is_standard_unless_a_hook_or_library_layer_changes_it(
    train, change, is_standard
):
    change((model := pretrained("gpt2")).transformer.h[0].mlp)
    config = json.loads((train(objective=model, max_steps=1).checkpoint / "config.json").read_text())
    assert ("custom_modules" not in config) == is_standard
    with nullcontext() if is_standard else pytest.raises(ForgeError, match=r"your changes: .*mlp"):
        assert train(objective=pretrained("gpt2"), extra_steps=1).step == 2


class Stateful(Recurrent):
    def get_extra_state(self):
        return {"seen": 1}


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (lambda: len, {}, "torch.nn.Module"),
        (lambda: Recurrent().requires_grad_(False), {}, "no weight that requires a gradient"),
        (lambda: Recurrent(vocabulary=300), {}, "300 logits a token, and the data has 400"),
        (lambda: nn.Sequential(Recurrent(), nn.Flatten(0, 1)), {}, r"returns the shape \[64, 400\]"),
        (Stateful, {}, "_extra_state, which is not a tensor"),
        (Recurrent, {"grad_checkpoint": True}, "cannot recompute"),
        (lambda: pretrained("gpt2", n_positions=8), {}, "a context of 8 tokens"),
        (lambda: pretrained("gpt2").transformer, {}, "no logits"),
        (lambda: small_model().to("meta"), {}, "meta device"),
    ],
)
def test_what_a_model_lacks_is_said_before_the_first_step(train, tmp_path, model, changes, message):
    with pytest.raises(ForgeError, match=message):
        train(objective=model(), max_steps=1, **changes)
    assert not Run(tmp_path / "run").rows()


def test_a_model_that_sees_its_targets_or_has_16_bit_weights_gets_a_warning(train, caplog):
    train("causal", objective=Recurrent(), max_steps=1)
    assert not caplog.text
    encoder = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    model = nn.Sequential(nn.Embedding(400, 16), encoder, nn.Linear(16, 400)).bfloat16()
    train(objective=model, max_steps=1)
    assert "depend on later tokens" in caplog.text and "converted to fp32" in caplog.text
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_run_json_has_the_shape_that_trained(train):
    model = small_model(hidden_size=16, num_hidden_layers=3)
    recorded = train(objective=model, max_steps=1).run.record()["model"]
    assert (recorded["config"]["hidden_size"], recorded["config"]["num_hidden_layers"]) == (16, 3)


def two_rates(model):
    embedding, *rest = model.parameters()
    return torch.optim.SGD([{"params": [embedding], "lr": 0.5}, {"params": rest}], lr=0.05, momentum=0.9)


def test_a_users_optimizer_equals_a_plain_loop_with_torchs_scheduler(train, data):
    model, peer = small_model(), small_model()
    run = train(objective=model, fit_with={"optimizer": two_rates}, max_steps=3, grad_clip=0).run
    optimizer = two_rates(peer)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 3)
    for step in range(3):
        ids, targets = make_batch(data.train, range(4 * step, 4 * step + 4)).tensors.values()
        F.cross_entropy(peer(ids).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), peer.state_dict())
    assert [row["lr"] for row in run.rows("lr")] == pytest.approx([0.5 / 3, 1 / 3, 0.5])


class Hoarder(torch.optim.Optimizer):
    """Keeps state of every kind, and its updates depend on all of it."""

    def __init__(self, model, extra=None):
        super().__init__(model.parameters(), {"lr": 0.1, "updates": 0})
        self.extra = extra

    @torch.no_grad()
    def step(self, closure=None):
        [group] = self.param_groups
        group["updates"] += 1
        self.state["overall"] = {"scale": self.state["overall"].get("scale", 1.0) * 0.9, "extra": self.extra}
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state.update(count=0, past=[], mode="sign", votes=torch.zeros_like(weight, dtype=torch.int8))
            assert (state["mode"], state["votes"].dtype) == ("sign", torch.int8)
            state["count"] += 1
            state["past"] = [*state["past"][-1:], weight.grad.clone()]
            state["votes"] += weight.grad.sign().to(torch.int8)
            change = sum(state["past"]) + state["votes"] / (state["count"] + group["updates"]) / 10
            weight -= group["lr"] * self.state["overall"]["scale"] * change


OPTIMIZERS = {
    "hoarder": Hoarder,
    "nadam": lambda model: torch.optim.NAdam(model.parameters()),
    "adafactor": lambda model: transformers.Adafactor(model.parameters(), lr=0.01, relative_step=False),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_state_is_restored(train, kind):
    given = {"optimizer": OPTIMIZERS[kind]}
    whole = train("whole", fit_with=given, max_steps=6)
    train(fit_with=given, max_steps=3)
    for other in ({}, {"optimizer": two_rates}):
        with pytest.raises(ForgeError, match=r"(in another way|with other code):\n  optimizer"):
            train(fit_with=other, extra_steps=3)
    assert losses(train(fit_with=given, extra_steps=3).run.path) == losses(whole.run.path)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (torch.optim.SGD, "must be a function"),
        (two_rates(small_model()), "must be a function"),
        (lambda model: torch.optim.LBFGS(model.parameters()), "needs a closure"),
        (lambda _: two_rates(small_model()), "weights of another model"),
        (lambda model: transformers.Adafactor(model.parameters()), "has none"),
        (lambda model: Hoarder(model, extra=Fraction(1, 3)), "could not be resumed"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_at_once(train, tmp_path, optimizer, message):
    with pytest.raises(ForgeError, match=message):
        train(fit_with={"optimizer": optimizer}, max_steps=50)
    assert not Run(tmp_path / "run").rows("loss")


def test_a_large_checkpoint_is_written_in_parts(train, monkeypatch):
    whole = train("whole", objective=Recurrent(), max_steps=4)
    monkeypatch.setattr(checkpoints, "PART_BYTES", 20_000)
    folder = train(objective=Recurrent(), max_steps=2).checkpoint
    assert all(len(list(folder.glob(f"{stem}-*.safetensors"))) > 1 for stem in ("model", "optimizer"))
    assert losses(train(objective=Recurrent(seed=9), extra_steps=2).run.path) == losses(whole.run.path)


class Penalised(CrossEntropy):
    """Has a weight of its own."""

    def __init__(self, combine=lambda text, penalty: {"text": text, "penalty": penalty.sum()}):
        super().__init__(small_model())
        self.combine, self.centre = combine, nn.Parameter(torch.ones(()))

    def forward(self, input_ids, targets):
        penalty = (self.model(input_ids).logsumexp(-1) - self.centre).square()
        return self.combine(self.cross_entropy(input_ids, targets), 0.01 * penalty)


def test_a_custom_loss_logs_its_parts_resumes_and_leaves_val_loss_alone(train, data, caplog):
    objective = Penalised()
    whole = train("whole", objective=objective, max_steps=4)
    assert not caplog.text
    for row in whole.run.rows("loss"):
        assert (
            row["loss"] == pytest.approx(row["loss_text"] + row["loss_penalty"]) and row["loss_penalty"] > 0.1
        )
    assert whole.run.rows("loss")[0]["loss_text"] == pytest.approx(
        losses(train("plain", max_steps=1).run.path)[1]
    )
    ids, targets = make_batch(data.val, range(6)).tensors.values()
    assert whole.val_loss == pytest.approx(F.cross_entropy(objective.model(ids).mT, targets).item())

    train(objective=Penalised(), max_steps=2, schedule_steps=4)
    assert losses(train(objective=Penalised(), extra_steps=2).run.path) == losses(whole.run.path)
    with pytest.raises(ForgeError, match="objective: was CrossEntropy, now Penalised"):
        train("plain", objective=Penalised(), max_steps=1)


class MeanInTraining(CrossEntropy):
    def forward(self, input_ids, targets):
        return super().forward(input_ids, targets) / (targets.numel() if self.training else 1)


@pytest.mark.parametrize(
    ("objective", "symptom"),
    [
        (lambda: Penalised(lambda text, penalty: text / penalty.numel()), "(loss)"),
        (lambda: Penalised(lambda text, penalty: {"text": text, "penalty": penalty.mean()}), "(penalty)"),
        (lambda: Penalised(lambda text, penalty: text + penalty.mean()), "(what it adds to"),
        (lambda: MeanInTraining(small_model()), "where the cross-entropy is 6"),
        (lambda: Penalised(lambda text, penalty: text + penalty.sum()), None),
        (lambda: Penalised(lambda text, _: {"loss": text, "zero": 0 * text}), None),
    ],
)
def test_a_mean_in_place_of_a_sum_gets_one_warning(train, caplog, objective, symptom):
    train(objective=objective(), max_steps=2)
    assert caplog.text.count("may be a mean") == bool(symptom) and (symptom or "") in caplog.text


def test_a_validation_hook_adds_to_the_log(train):
    model = small_model()

    def measure(step):
        assert not model.training and not torch.is_grad_enabled()
        return {"twice": 2 * step, "size": model.lm_head.weight.norm()}

    rows = train(objective=model, fit_with={"on_validation": measure}, max_steps=3, val_every=2).run.rows(
        "val_loss"
    )
    assert [(row["step"], row["twice"], row["tokens"]) for row in rows] == [
        (0, 0, 0),
        (2, 4, 256),
        (3, 6, 384),
    ]
    assert rows[-1]["size"] == pytest.approx(model.lm_head.weight.norm().item())
    for returned, message in (
        ({"loss": 1}, "already has"),
        (1.5, "a dict"),
        ({"a": torch.ones(2)}, "a dict"),
    ):
        with pytest.raises(ForgeError, match=message):
            train("other", fit_with={"on_validation": lambda _, returned=returned: returned}, max_steps=1)


def test_the_validation_set_does_not_depend_on_batch_size(train, data):
    runs = [train(f"{size}", val_examples=None, batch_size=size, max_steps=1).run for size in (1, 7)]
    assert [run.record()["data"]["val_examples"] for run in runs] == [80, 80]
    found = [run.rows("val_loss")[0]["val_loss"] for run in runs]
    resumed = TrainSettings(**runs[1].record()["settings"])
    assert [*found, validation_loss(small_model(), data, resumed)] == pytest.approx([found[0]] * 3, rel=1e-6)


def test_a_run_from_before_val_examples_keeps_its_validation_set(train):
    run = train(max_steps=1).run
    record = json.loads(run.record_path.read_text())
    del record["settings"]["val_examples"], record["model"], record["objective"], record["custom_optimizer"]
    record["settings"]["val_steps"] = 3
    run.record_path.write_text(json.dumps(record))
    assert train(max_steps=1, val_examples=32).state == "finished"
    assert train(extra_steps=1, val_examples=32).run.record()["data"]["val_examples"] == 6


def test_each_source_of_a_mix_has_its_validation_loss(train, data):
    sources = {"held": data.val, "seen": [data.train[0]]}
    model = small_model()
    row = train(objective=model, data=replace(data, val_sources=sources), max_steps=2).run.rows("val_loss")[
        -1
    ]
    ids, targets = make_batch(data.train, [0]).tensors.values()
    assert row["val_loss_held"] == row["val_loss"]
    assert row["val_loss_seen"] == pytest.approx(F.cross_entropy(model(ids).mT, targets).item())


def masked(example):
    return example._replace(targets=np.full_like(example.targets, IGNORE))


def test_steps_without_a_target_change_nothing_and_log_no_loss(train, data, caplog):
    examples = [data.train[index] if index < 4 else masked(data.train[index]) for index in range(56)]
    first = train("first", max_steps=1)
    result = train(data=replace(data, train=examples), max_steps=14)
    assert list(losses(result.run.path).values())[1:] == [None] * 13
    assert (result.val_loss, result.dropped_steps) == (first.val_loss, 0)
    assert caplog.text.count("has no target") == 1


def test_a_validation_without_a_target_is_refused_or_null(train, data):
    empty = replace(data, val=[masked(data.val[0])])
    with pytest.raises(ForgeError, match="have no target"):
        train(data=empty, max_steps=1)
    unvalidated = train("none held out", data=replace(data, val=[]), max_steps=1)
    assert (unvalidated.state, unvalidated.val_loss, unvalidated.run.rows("val_loss")) == (
        "finished",
        None,
        [],
    )
    with pytest.raises(ForgeError, match="have no target"):
        validation_loss(small_model(), empty, TrainSettings(device="cpu"))
    train(max_steps=1)
    result = train(data=empty, extra_steps=1)  # as a run that an earlier release began
    assert (result.state, result.val_loss, result.run.rows("val_loss")[-1]["val_loss"]) == (
        "finished",
        None,
        None,
    )


def test_the_examples_of_the_guide_run(shards, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("work").mkdir()
    Path("work/my_shards").symlink_to(shards.path)
    guide, names = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(), {"__name__": "guide"}
    for code in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
        exec(code, names)
    runs = {path.name: Run(path) for path in Path("work/ablations").iterdir()}
    assert len(runs) == 7 and not caplog.text
    assert (
        len({run.rows("val_loss")[-1]["val_loss"] for run in runs.values()}) == 6
    )  # a metric changes nothing
    assert all(run.rows("val_loss")[-1]["val_loss"] < math.log(400) for run in runs.values())
    assert runs["z_loss"].rows("loss_z") and runs["accuracy"].rows("accuracy")
