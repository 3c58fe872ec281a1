"""Notebook 09's table never mixes models of different states of the base."""

import pytest

import forge_lab as fl
from forge_lab import ForgeError
from forge_lab.recipes import qat, tune
from forge_lab.recipes.pretrain import pretrain
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.scores import Score
from forge_lab.settings import PretrainSettings, QatSettings, TrainSettings
from forge_lessons import chat
from forge_lessons.settings import ComparisonSettings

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
        return chat.plan_tuning(*given, workspace)

    train_base(2)
    stage_1 = qat.qat(QatSettings(run_dir=of_05, init=base, data_dir=shards.path, max_steps=1, **QUICK))
    first = tune.tune(settings := plan())
    assert plan().run_dir == first.run.path and first.checkpoint.exists()
    assert chat.ternary_model(settings, workspace) == stage_1.checkpoint
    held_out = chat.held_out(settings, tune.load_data(settings), workspace)
    assert [folder.name for folder in held_out] == ["text"]  # one conversation leaves none to hold out

    train_base(6)
    with pytest.raises(ForgeError, match="has changed since"):
        chat.ternary_model(settings, workspace)
    settings = plan()
    assert not Run(settings.run_dir).checkpoints()
    assert Run(workspace.run_dir("tuned_outdated")).checkpoints()
    assert not chat.ternary_model(settings, workspace).is_relative_to(of_05)

    edit_json(Run(base).status_path, state="stopped")
    with pytest.raises(ForgeError, match="has not finished"):
        plan()


def test_the_comparison_leaves_out_what_depends_on_the_tokenizer():
    text = [Score("text", metric, 2.0, 0.1, 4.0, 9) for metric in ("bits_per_byte", "loss", "perplexity")]
    models = {"ours": text, "theirs": [*text, Score("piqa", "acc", 0.7, None, 0.5, 1)]}
    assert chat.comparison_table(models).rows == [
        ["text", "bits_per_byte", text[0], text[0], "4.000", "9"],
        ["piqa", "acc", "-", models["theirs"][-1], "0.500", "1"],
    ]
    assert [[bar.get_width() for bar in axes.patches] for axes in chat.comparison_chart(models).axes] == [
        [2, 2],
        [0.7],
    ]


def test_the_count_is_of_examples_though_one_fills_several_contexts(shards, tmp_path):
    base = pretrain(
        PretrainSettings(run_dir=tmp_path / "run", data_dir=shards.path, max_steps=1, **SHAPE, **QUICK)
    )
    rows = [{"input_ids": [token] * 100, "labels": [token] * 100} for token in (70, 71, 72)]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    long = fl.convert(source, out=tmp_path / "long", tokenizer=shards.path, val_fraction=0)
    given = {"base": base.checkpoint}, [long.path], ComparisonSettings(), Workspace(tmp_path, "smoke")
    [row] = chat.comparison_table(*chat.compare(*given)).rows
    assert row[-1] == "3"
