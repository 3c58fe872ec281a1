import functools
import shutil
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from forge_lab.data import instructions
from forge_lab.data.examples import IGNORE
from forge_lab.data.shards import Shards
from forge_lab.errors import ForgeError
from forge_lab.models import Transformer
from forge_lab.models.ternary import ternarize
from forge_lab.presets import QAT_STAGE_1, QAT_STAGE_2
from forge_lab.recipes import origins, qat
from forge_lab.recipes.loading import model_folder
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run, checkpoint_step
from forge_lab.settings import QatSettings
from forge_lab.training.loop import make_batch
from forge_lessons.settings import InstructionSettings
from forge_lessons.ternary import plan_comparison, plan_stage_2

from support import contents, edit_json, losses, small_model

SIZES = {2: 45, 9: 7, 10: 20}  # rows in each shard. In steps of 10: 5 (two rows are held out), 1 and 2


def write_shards(folder, sizes=SIZES):
    """A row begins with its shard's number and its own, and has a label on its second half."""
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    for shard, count in sizes.items():
        ids = [
            torch.cat([torch.tensor([shard, row]), torch.randint(400, (4 + row % 11,), generator=generator)])
            for row in range(count)
        ]
        labels = [row.masked_fill(torch.arange(len(row)) < len(row) // 2, IGNORE) for row in ids]
        torch.save({"input_ids": ids, "labels": labels}, folder / f"slimorca_data_{shard}.pt")
    return folder


def data_of(folder, context=32, seed=0):
    return instructions.labelled_data(
        Shards(folder), context=context, vocab_size=400, step_size=10, seed=seed
    )


def examples_of(folder, context=32):
    return data_of(folder, context).train


def names(examples):
    return [tuple(example.input_ids[:2].tolist()) for example in examples if len(example.input_ids)]


@pytest.fixture
def rows(tmp_path):
    return write_shards(tmp_path / "rows")


@pytest.fixture
def first(shards, tmp_path):
    """A stage 1 whose best checkpoint is not its newest."""
    small_model().save_pretrained(tmp_path / "dense")
    chosen = {
        "max_steps": 2,
        "val_every": 1,
        "val_examples": 2,
        "grad_accum": 1,
        "num_workers": 0,
        "device": "cpu",
    }
    settings = QatSettings(run_dir=tmp_path / "run", init=tmp_path / "dense", data_dir=shards.path, **chosen)
    run = qat.qat(settings.replace(warmup_steps=0, max_lr=0.01)).run
    edit_json(run.checkpoints()[0] / "training_state.json", val_loss=0.1)
    return run


def stage_2(run_dir, rows, **changes):
    chosen = {"stage": 2, "run_dir": run_dir, "data_dir": rows, "log_every": 1, "device": "cpu"}
    return qat.qat(QatSettings(**chosen | changes)).run


def test_shards_come_in_numeric_order_and_validation_rows_never(rows):
    examples = examples_of(rows)
    one, two = (names(examples[i] for i in range(start, start + 80)) for start in (0, 80))
    held_out = names(data_of(rows).val)
    assert [shard for shard, _ in one] == [2] * 43 + [9] * 7 + [10] * 20
    assert [shard for shard, _ in held_out] == [2, 2] and held_out == names(data_of(rows, seed=5).val)
    assert sorted(one + held_out) == [(shard, row) for shard, count in SIZES.items() for row in range(count)]
    assert sorted(one) == sorted(two) and one != two and one != sorted(one)
    assert [step for step in range(1, 17) if examples.ends_shard(step)] == [5, 6, 8, 13, 14, 16]


def test_one_shard_is_in_memory_at_a_time(rows, monkeypatch):
    opened, open_token_file = [], instructions.open_token_file

    def watched(path):
        assert not any(ids() is not None for ids in opened)
        opened.append(weakref.ref((file := open_token_file(path)).ids))
        return file

    monkeypatch.setattr(instructions, "open_token_file", watched)
    examples = examples_of(rows)
    kept = [examples[index] for index in range(len(examples))]
    assert len(names(kept)) == 70 and len(opened) == 2 * len(SIZES)  # once to count, once to train


def test_small_shards_long_rows_and_foreign_ids(tmp_path, rows):
    data = data_of(write_shards(tmp_path / "small", {3: 1, 4: 2}))
    assert names(data.val) == [(3, 0)] and sorted(names(data.train[i] for i in range(10))) == [
        (4, 0),
        (4, 1),
    ]
    with pytest.raises(ForgeError, match="no row to train on"):
        examples_of(write_shards(tmp_path / "single", {0: 1}))
    with pytest.raises(ForgeError, match="outside the vocabulary"):
        examples_of(write_shards(tmp_path / "foreign", {0: 5, 400: 1}))

    lengths, short = Shards(rows).lengths(), examples_of(rows, context=6)
    assert (short.left_out, short.cut) == ((lengths >= 14).sum(), ((lengths > 7) & (lengths < 14)).sum())
    assert make_batch(short, range(len(short))).tensors["input_ids"].shape[1] == 6


@pytest.mark.parametrize("to", ["shards", "npy", "ndlist"])
def test_every_format_gives_the_same_examples(cli, rows, tmp_path, to):
    source = rows / "slimorca_data_2.pt"
    cli("convert", source, "--out", tmp_path / to, "--to", to)
    ours, theirs = data_of(source), data_of(tmp_path / to)
    assert ours.fingerprint == theirs.fingerprint and np.array_equal(
        ours.train[7].targets, theirs.train[7].targets
    )


def test_it_starts_from_the_best_of_stage_1_and_equals_a_plain_loop(cli, first, rows):
    before = contents(first.checkpoints_dir)
    flags = ["--log_every", 1, "--keep_last", 0, "--device", "cpu"]
    assert "Finished at step 8" in cli(
        "qat", "--stage", 2, "--run_dir", first.path, "--data_dir", rows, *flags
    )
    run = Run(first.path / "stage2")
    assert contents(first.checkpoints_dir) == before and model_folder(first.path) == run.latest_checkpoint()
    assert [checkpoint_step(folder) for folder in run.checkpoints()] == [5, 6, 8]
    assert [row["step"] for row in run.rows("val_loss")] == [0, 5, 6, 8]
    assert {(row["lambda"], row["lr"]) for row in run.rows("loss")} == {(1.0, 3e-4)}
    saved = run.record()["settings"]
    assert [saved[name] for name in ("batch_size", "grad_accum", "weight_decay", "save_every")] == [
        2,
        5,
        1e-4,
        1000,
    ]
    assert (run.latest_checkpoint() / "tokenizer.json").exists()  # stage 1's: these shards bring none

    model, examples = Transformer.from_pretrained(first.checkpoints()[0]), examples_of(rows)
    stored = {tuple(row.input_ids[:2].tolist()): row for row in Shards(rows).rows()}
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, betas=(0.9, 0.95), weight_decay=1e-4)

    def mean_loss(chosen):
        pairs = [map(torch.tensor, stored[name]) for name in names(chosen)]
        logits, labels = zip(*((model(ids[None])[0, :-1], labels[1:]) for ids, labels in pairs), strict=True)
        return F.cross_entropy(torch.cat(logits), torch.cat(labels))

    assert run.rows("val_loss")[0]["val_loss"] == pytest.approx(mean_loss(data_of(rows).val).item(), rel=1e-4)
    for step, row in enumerate(run.rows("loss")):
        (loss := mean_loss(examples[index] for index in range(10 * step, 10 * step + 10))).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert row["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


def test_resume_continues_inside_a_shard_and_needs_no_stage_1(first, rows, tmp_path):
    whole = stage_2(tmp_path / "whole", rows, init=first.path, epochs=2, max_lr=1e-3)
    stage_2(first.path, rows, max_steps=3, max_lr=1e-3)
    shutil.rmtree(first.checkpoints_dir)
    parts = stage_2(first.path, rows, resume=True, epochs=2)
    assert losses(parts.path) == losses(whole.path) and len(losses(parts.path)) == 16
    assert {row["lr"] for row in parts.rows("loss")} == {1e-3}
    with pytest.raises(ForgeError, match="other data"):
        stage_2(first.path, write_shards(tmp_path / "other", {2: 45}), resume=True)


def train_further(cli, run):
    cli("qat", "--run_dir", run.path, "--extra_steps", 1)
    edit_json(run.latest_checkpoint() / "training_state.json", val_loss=0.01)


def test_it_is_refused_once_stage_1_has_better_weights(cli, first, rows):
    second = stage_2(first.path, rows, max_steps=1)
    cli("qat", "--run_dir", first.path, "--extra_steps", 1)
    assert not origins.is_outdated(second)  # the best checkpoint is still the one that it began from
    train_further(cli, first)
    assert model_folder(first.path) == first.latest_checkpoint()
    assert model_folder(second.path) == second.latest_checkpoint()
    for folder, changes in (
        (first.path, {}),
        (first.path, {"resume": True}),
        (second.path, {"resume": True}),
    ):
        with pytest.raises(ForgeError, match=r"earlier weights.*Rename"):
            stage_2(folder, rows, max_steps=1, **changes)
    renamed = second.path.rename(first.path / "earlier")
    assert "Finished at step 2" in cli("qat", "--run_dir", renamed, "--extra_steps", 1)
    assert not origins.is_outdated(stage_2(first.path, rows, max_steps=1))
    assert losses(second.path)[1] != losses(renamed)[1]


def test_one_of_an_earlier_release_is_known_to_be_outdated_and_still_resumes(cli, first, rows):
    second = stage_2(first.path, rows, max_steps=1)
    (second.path / "init.json").unlink()
    assert not origins.is_outdated(second)
    train_further(cli, first)
    assert origins.is_outdated(second)
    assert len(losses(stage_2(first.path, rows, extra_steps=1).path)) == 2


def test_the_rate_falls_with_the_width_and_no_preset_changes_how_a_run_learns(rows, tmp_path):
    for width, rate in ((256, 3e-4), (768, 1e-4)):
        chosen = QatSettings(stage=2, random_init=True, run_dir=tmp_path / "run", depth=width // 64)
        assert (qat.resolve(chosen).max_lr, qat.resolve(chosen).min_lr) == (rate, rate)
    sizes = {"max_steps", "batch_size", "grad_accum", "log_every", "val_every", "val_examples", "compile"}
    assert all(preset.keys() <= sizes for preset in (*QAT_STAGE_1.values(), *QAT_STAGE_2.values()))


def test_random_weights_on_request(rows, tmp_path):
    run = stage_2(tmp_path / "random", rows, random_init=True, max_steps=1)
    assert Transformer.from_pretrained(run.latest_checkpoint()).config.ternary == "latent"


def test_a_non_finite_batch_drops_its_whole_step(rows, tmp_path):
    ternarize(small_model()).save_pretrained(tmp_path / "start")
    chosen = {"stage": 2, "init": tmp_path / "start", "data_dir": rows, "max_steps": 1, "device": "cpu"}
    settings = qat.resolve(QatSettings(run_dir=tmp_path / "run", **chosen))
    data = qat.load_data(settings)
    objective, factors = qat.build_objective(settings, data), iter([1, 1, torch.nan, 1, 1])
    objective.register_forward_hook(lambda module, _, loss: loss * next(factors) if module.training else loss)
    assert qat.train(objective, data, settings).dropped_steps == 1
    before = Transformer.from_pretrained(tmp_path / "start").state_dict()
    torch.testing.assert_close(objective.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.gpu
def test_compiled_in_bf16_on_a_gpu_it_follows_the_cpu(first, rows, tmp_path, caplog):
    expected = losses(stage_2(tmp_path / "cpu", rows, init=first.path).path)
    with torch.compiler.set_stance("default"):
        run = stage_2(tmp_path / "gpu", rows, init=first.path, device="cuda", compile=True)
    assert losses(run.path) == pytest.approx(expected, rel=0.02) and "uncompiled" not in caplog.text


def test_rows_of_many_lengths_compile_into_a_few_whole_graphs(rows, tmp_path, monkeypatch):
    ternarize(small_model(num_hidden_layers=1)).save_pretrained(tmp_path / "start")
    graphs = []
    counting = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", counting)
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        stage_2(tmp_path / "run", rows, init=tmp_path / "start", compile=True)
    layers = [graph for graph in graphs if "attention" in graph.code]
    assert 1 <= len(layers) <= 2  # any length, and a single row
    assert len(graphs) - len(layers) <= 2  # the loss: its first size, and any size


def test_a_shard_without_labels_is_refused_by_name(rows):
    torch.save({"input_ids": [torch.tensor([1, 2, 3])]}, rows / "slimorca_data_4.pt")
    with pytest.raises(ForgeError, match=r"slimorca_data_4\.pt has no labels"):
        examples_of(rows)


def test_random_weights_never_hide_a_stage_1(first, rows):
    with pytest.raises(ForgeError, match="would hide"):
        stage_2(first.path, rows, random_init=True)


def test_the_gpu_preset_goes_through_both_stages(shards, rows, tmp_path):
    """With a small model and one step of each, so that a CPU can do it."""
    small_model().save_pretrained(tmp_path / "dense")
    few = {"max_steps": 1, "val_examples": 2, "num_workers": 0, "device": "cpu", "parallel": "fsdp"}
    chosen = QatSettings(init=tmp_path / "dense", data_dir=shards.path, **few)
    workspace = Workspace(tmp_path, "gpu")
    first = plan_comparison(chosen, workspace).qat
    assert first.examples_per_step == 64 and qat.qat(first).step == 1
    second = plan_stage_2(first, chosen, InstructionSettings(instructions_dir=rows), workspace)
    assert (second.max_steps, second.parallel) == (10_000, "fsdp")
    assert qat.qat(second.replace(max_steps=1)).checkpoint.is_relative_to(first.run_dir / "stage2")


def test_the_shards_own_validation_split_is_used(first, rows):
    (rows / "slimorca_data_9.pt").rename(rows / "val.pt")
    (rows / "slimorca_data_10.pt").rename(rows / "test.pt")
    data = qat.load_data(qat.resolve(QatSettings(stage=2, run_dir=first.path, data_dir=rows, device="cpu")))
    assert sorted(names(data.train[i] for i in range(len(data.train)))) == [(2, row) for row in range(45)]
    assert sorted(names(data.val)) == [(9, row) for row in range(7)]
