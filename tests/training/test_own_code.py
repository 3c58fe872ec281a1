"""A run is continued, or shown as finished, only with the code that trained it."""

import ast

import cloudpickle
import pytest
import torch

from forge_lab import ForgeError
from forge_lab.models import transformer
from forge_lab.models.custom_code import describe_code, edits, has_foreign_code
from forge_lab.training import CrossEntropy, Distillation

from support import contents, edit_json, small_model

CELL = """
from dataclasses import dataclass
import argparse, enum, time
import numpy as np
import torch
import torch.nn.functional as F
from forge_lab.training import CrossEntropy
from support import small_model

GAIN, TABLE, TOKEN, seen = 0.5, {"z": 1e-4, "steps": 10}, "hf_0123456789abcdefghij", []
Mode = enum.Enum("Mode", "SOFT HARD")
ARGS, MODE = argparse.Namespace(gain=1.0, steps=10), Mode.SOFT
WIDE, MIX = np.float32(1.5), torch.tensor([1.0, 3.0])

@dataclass
class Options:
    floor: float = 0.0

@torch.no_grad()
def unit(x):
    return x.new_ones(()) * ARGS.gain * WIDE * MIX[1] * MODE.value

def scaled(x, by=2.0):
    return GAIN * x / by * unit(x)

class Layer(torch.nn.Module):
    shift = 0.25
    def __init__(self, inner, options):
        super().__init__()
        self.inner, self.options, self.drop, self.act, self.calls = inner, options, torch.nn.Dropout(0.0), F.relu, 0
        self.started, self.table, self.tail = time.time(), TABLE, torch.nn.Sequential(torch.nn.Tanh())
    def forward(self, x):
        self.calls += 1
        seen.append(len(TOKEN))
        if x.ndim in {3, 4}:
            x = self.act(self.drop(x)).clamp(min=self.options.floor)
        return scaled(self.inner(x)) + self.shift

def build(power):
    class Loss(CrossEntropy):
        def forward(self, input_ids, targets):
            logits = self.model(input_ids).logsumexp(dim=-1)
            return {"text": self.cross_entropy(input_ids, targets), "z": TABLE["z"] * logits.pow(power).sum()}
    model = small_model()
    model.model.layers[0].mlp = Layer(model.model.layers[0].mlp, Options())
    model.model.norm.register_forward_hook(lambda _, inputs, output: 3 * output)
    return Loss(model)

objective = build(2)
optimizer = lambda model: torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-8)
"""
EDITS = {
    "an operator": (") + self.shift", ") - self.shift"),
    "a keyword": ("clamp(min=", "clamp(max="),
    "a helper": ("GAIN * x / by", "GAIN * x * by"),
    "a decorated helper": ("new_ones", "new_zeros"),
    "a default": ("by=2.0", "by=3.0"),
    "a global": ("= 0.5,", "= 0.6,"),
    "a dict": ("1e-4", "2e-4"),
    "a closure": ("build(2)", "build(4)"),
    "a class's attribute": ("0.25", "0.75"),
    "an option": ("Options())", "Options(0.1))"),
    "a torch layer": ("Dropout(0.0)", "Dropout(0.1)"),
    "an activation": ("F.relu", "F.silu"),
    "a namespace": ("gain=1.0", "gain=1.1"),
    "an enum": ("Mode.SOFT", "Mode.HARD"),
    "a numpy number": ("(1.5)", "(2.5)"),
    "a small tensor": ("1.0, 3.0", "1.0, 4.0"),
    "an added torch layer": ("Tanh())", "Tanh(), torch.nn.ReLU())"),
    "a hook's body": ("3 * output", "4 * output"),
    "a removed hook": ("    model.model.norm.register", "    # model.model.norm.register"),
    "an added hook": (
        "objective = build(2)",
        "objective = build(2); objective.model.register_forward_hook(scaled)",
    ),
    "the optimizer": ("1e-8", "1e-6"),
    "an assigned forward": (
        "    return Loss(model)",
        "    model.lm_head.forward = scaled\n    return Loss(model)",
    ),
}


def run_cell(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["objective"], names["optimizer"]


@pytest.mark.parametrize("edit", EDITS)
def test_every_kind_of_edit_shows(edit):
    assert CELL.count(EDITS[edit][0]) == 1
    assert edits(describe_code(*run_cell(CELL)), describe_code(*run_cell(CELL.replace(*EDITS[edit]))))


def test_comments_layout_and_another_process_are_no_edit():
    before = describe_code(*run_cell(CELL))
    tidied = CELL.replace(
        "        self.calls += 1", '        """Scale."""\n\n        self.calls += (\n1)  # count'
    )
    assert describe_code(*run_cell(tidied)) == before
    assert describe_code(*cloudpickle.loads(cloudpickle.dumps(run_cell(CELL)))) == before
    assert "hf_0123" not in str(before)


HARMLESS = {
    "a key that is not read": ('"steps": 10', '"steps": 20'),
    "an attribute that is not read": ("steps=10", "steps=20"),
    "a method that is not called": (
        "    shift = 0.25",
        "    shift = 0.25\n    def show(self): print(self.shift)",
    ),
    "a hook that watches": (
        "objective = build(2)",
        "objective = build(2); objective.register_forward_hook(lambda *given: seen.append(given))",
    ),
}


@pytest.mark.parametrize("edit", HARMLESS)
def test_what_no_training_code_reads_is_no_edit(edit):
    assert CELL.count(HARMLESS[edit][0]) == 1
    assert not edits(describe_code(*run_cell(CELL)), describe_code(*run_cell(CELL.replace(*HARMLESS[edit]))))


def test_a_script_equals_the_same_code_in_cells():
    names = {"__name__": "__main__"}
    for statement in ast.parse(CELL.replace("F.relu, 0", "F.relu, F.relu(MIX).ndim")).body:
        exec(ast.unparse(statement), names)
    script = run_cell(CELL.replace("F.relu, 0", "F.relu, F.relu(MIX).ndim"))
    assert describe_code(names["objective"], names["optimizer"]) == describe_code(*script)


def test_a_patched_library_function_and_an_edited_before_step_show(train, monkeypatch):
    train(fit_with={"before_step": lambda step: {"share": step / 2}}, max_steps=1)
    with pytest.raises(ForgeError, match="before_step: its code was edited"):
        train(fit_with={"before_step": lambda step: {"share": step / 3}}, extra_steps=1)
    monkeypatch.setattr(transformer, "swiglu", lambda gate, up: gate * up)
    with pytest.raises(ForgeError, match=r"was none, now forge_lab\.models\.transformer\.swiglu"):
        train(extra_steps=1)


def test_compiling_is_no_edit():
    before = describe_code(objective := CrossEntropy(small_model()))
    torch.compile(objective.model, backend="aot_eager")(torch.zeros(1, 4, dtype=torch.long))
    assert describe_code(objective) == before and not has_foreign_code(objective)


def test_freezing_a_weight_is_named_and_not_taken_for_damage(train):
    train(max_steps=1)
    (model := small_model()).model.norm.requires_grad_(False)
    with pytest.raises(ForgeError, match=r"while model\.norm\.weight trained, and now it does not"):
        train(objective=model, extra_steps=1)


def test_another_pythons_bytecode_is_not_compared():
    now = describe_code(*run_cell(CELL))
    older = {name: text.replace("Python 3.", "Python 2.") for name, text in now.items()}
    assert older != now and not edits(older, now)


def test_an_edit_is_refused_before_anything_changes_and_state_is_no_edit(train, tmp_path):
    def fit(objective, optimizer, **length):
        return train(objective=objective, fit_with={"optimizer": optimizer}, **length)

    fit(*(same := run_cell(CELL)), max_steps=1)
    fit(*same, extra_steps=1)  # whose counters have moved
    checkpoint = fit(*run_cell(CELL), extra_steps=1).checkpoint
    stored, (edited, optimizer) = contents(tmp_path / "run"), run_cell(CELL.replace(*EDITS["an operator"]))
    for length in ({"max_steps": 3}, {"extra_steps": 1}):
        with pytest.raises(ForgeError, match=r"other code:\n  Layer.forward: its code was edited"):
            fit(edited, optimizer, **length)
    assert contents(tmp_path / "run") == stored
    torch.testing.assert_close(edited.state_dict(), run_cell(CELL)[0].state_dict())
    edit_json(checkpoint / "training_state.json", code=None)  # the message's way out
    assert fit(edited, optimizer, extra_steps=1).step == 4


def test_a_standard_objectives_options_count(train):
    train(objective=Distillation(small_model(), small_model(1), 0.5), max_steps=1)
    with pytest.raises(ForgeError, match=r"share: was 0\.5, now 0\.9"):
        train(objective=Distillation(small_model(), small_model(1), 0.9), max_steps=1)


def test_a_users_layer_or_hook_is_own_code():
    standard = CrossEntropy(small_model())
    assert has_foreign_code(run_cell(CELL)[0].model) and not has_foreign_code(standard)
    standard.model.model.norm.register_forward_hook(lambda _, inputs, output: output - output.mean(0))
    assert has_foreign_code(standard)


def test_a_layer_from_another_package_is_foreign_code():
    model = small_model()
    model.model.norm = type("Mixer", (torch.nn.Identity,), {"__module__": "numpy"})()
    assert has_foreign_code(model)
