"""Notebook 09's table never mixes models of different states of the base."""

import pytest

from forge_lab import ForgeError
from forge_lab.recipes import chat_comparison, qat, tune
from forge_lab.recipes.pretrain import pretrain
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.settings import ComparisonSettings, PretrainSettings, QatSettings, TrainSettings

from support import edit_json, write_jsonl

SHAPE = {"hidden_size": 32, "num_layers": 1, "num_heads": 2, "mlp_size": 32, "context": 32}
QUICK = {
    "batch_size": 2,
    "grad_accum": 1,
    "num_workers": 0,
    "val_examples": 2,
    "device": "cpu",
    "resume": True,
}


def test_a_base_that_trained_further_is_tuned_and_made_ternary_again(shards, tmp_path):
    workspace = Workspace(tmp_path, "smoke")
    base, of_05 = workspace.run_dir("sllm"), workspace.run_dir("ternary") / "qat"
    talks = write_jsonl(tmp_path / "talks.jsonl", [{"instruction": "Add.", "output": "2"}])

    def train_base(steps):
        pretrain(PretrainSettings(run_dir=base, data_dir=shards.path, max_steps=steps, **SHAPE, **QUICK))

    def plan():
        given = TrainSettings(max_steps=1, **QUICK), ComparisonSettings(conversations=talks)
        return chat_comparison.plan_tuning(*given, workspace)

    train_base(2)
    stage_1 = qat.qat(QatSettings(run_dir=of_05, init=base, data_dir=shards.path, max_steps=1, **QUICK))
    first = tune.tune(settings := plan())
    assert plan().run_dir == first.run.path and first.checkpoint.exists()
    assert chat_comparison.ternary_model(settings, workspace) == stage_1.checkpoint
    held_out = chat_comparison.held_out(settings, tune.load_data(settings), workspace)
    assert [folder.name for folder in held_out] == ["text"]  # one conversation leaves none to hold out

    train_base(6)
    with pytest.raises(ForgeError, match="has changed since"):
        chat_comparison.ternary_model(settings, workspace)
    settings = plan()
    assert not Run(settings.run_dir).checkpoints()
    assert Run(workspace.run_dir("tuned_outdated")).checkpoints()
    assert not chat_comparison.ternary_model(settings, workspace).is_relative_to(of_05)

    edit_json(Run(base).status_path, state="stopped")
    with pytest.raises(ForgeError, match="has not finished"):
        plan()
