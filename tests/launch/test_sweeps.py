"""Sweeps in real processes: the grid, its checks, resuming, failures, and sharing out the cards."""

import json
import os
import shutil
import signal
import statistics
import time
from pathlib import Path

import pytest
import torch

import forge_lab as fl
from forge_lab import ForgeError, sweeps
from forge_lab.cli import main
from forge_lab.hardware.gpus import Gpu, TorchView
from forge_lab.launch import queue
from forge_lab.runs import ALIVE, Run, runs_under
from forge_lab.settings import PretrainSettings
from forge_lab.sweeps import grid
from forge_lab.training import CrossEntropy

from support import contents, losses, small_model, start, wait_until, write_jsonl


@pytest.fixture
def small(shards):
    sizes = {
        "context": 16,
        "max_steps": 4,
        "batch_size": 2,
        "grad_accum": 1,
        "val_examples": 4,
        "log_every": 1,
    }
    return {"data_dir": shards.path, "depth": 1, "device": "cpu"} | sizes


@pytest.fixture
def planned(monkeypatch):
    """The settings of the runs that a sweep would launch."""
    found = []
    monkeypatch.setattr(sweeps, "run_queue", lambda _, jobs, *how: found.extend(each for _, each in jobs))
    return found


def flags_of(settings):
    return [str(word) for name, value in settings.items() for word in (f"--{name}", value)]


def states(folder):
    return {run.path.name: run.status()["state"] for run in runs_under(folder)}


def test_a_grid_is_trained_tabulated_and_extended(tmp_path, small, capsys):
    def sweep(*vary):
        words = [word for each in vary for word in ("--vary", each)]
        assert (
            main(["sweep", "pretrain", "--run_dir", str(tmp_path), "--json", *words, *flags_of(small)]) == 0
        )
        return json.loads(capsys.readouterr().out)

    sweep("max_lr=1e-3,1e-2")
    first = contents(tmp_path / "max_lr=0.001")
    slow, fast = sweep("seed=0,1", "max-lr=0.001,0.01")  # the runs of the default seed are there already
    assert set(states(tmp_path)) == {
        "max_lr=0.001",
        "max_lr=0.01",
        "seed=1,max_lr=0.001",
        "seed=1,max_lr=0.01",
    }
    assert {path for path, was in first.items() if path.read_bytes() != was} == {
        Run(slow["runs"][0]).sweep_path
    }
    assert (slow["differs"], fast["differs"]) == ({"max_lr": 0.001}, {"max_lr": 0.01})
    best = [min(row["val_loss"] for row in Run(path).rows("val_loss")) for path in slow["runs"]]
    assert slow["val_loss_mean"] == pytest.approx(statistics.mean(best))
    assert slow["val_loss_std"] == pytest.approx(statistics.stdev(best)) and slow["val_loss_std"] > 0
    assert slow["validation"] == fast["validation"] and fast["verdict"] == "best"

    alone = fl.pretrain(run_dir=tmp_path.with_name("alone"), max_lr=0.01, seed=1, **small)
    assert losses(alone.run.path) == pytest.approx(losses(tmp_path / "seed=1,max_lr=0.01"), abs=1e-5)


@pytest.mark.parametrize(
    ("vary", "flags", "message"),
    [
        ({"max_lr": [1e-3, -1]}, {}, "max_lr cannot be '-1'"),
        ({"max_lr": ["1e-3", 0.001]}, {}, "each only once"),
        ({"max_lr": 1e-3}, {}, "a list of values"),
        ({"max_lr": []}, {}, "at least one value"),
        ({}, {}, "vary takes"),
        ({"maxlr": [1]}, {}, "Did you mean max_lr"),
        ({"run_dir": ["a"]}, {}, "cannot be varied"),
        ({"depth": [1, 2]}, {}, "both varied and set"),
        ({"seed": range(10**12)}, {}, "Vary fewer"),
        ({"seed": [0]}, {"max_steps": None}, "never end"),
        ({"seed": [0]}, {"extra_steps": 2}, "takes no extra_steps"),
        ({"schedule_steps": [4, 1]}, {"warmup_steps": 2}, "schedule_steps=1: schedule_steps"),
        ({"num_kv_heads": [1, 3]}, {}, "num_kv_heads=3"),
        ({"mlp_size": [64, 10**12]}, {}, "Training this model needs"),
        ({"block_size": [0, 4]}, {}, "for diffusion models"),
        ({"tokenizer": [None, "/no/such/folder"]}, {}, "tokenizer=folder@"),
        ({"build": [None, lambda model: model]}, {}, "has no name"),
        ({"loss": {"mine": "text"}}, {}, "takes a function or a class"),
        ({"build": {"a": None, "A": None}}, {}, "same folder"),
    ],
)
def test_a_mistake_in_any_run_starts_none(tmp_path, small, vary, flags, message):
    with pytest.raises(ForgeError, match=message):
        fl.sweep("pretrain", run_dir=tmp_path / "sweep", vary=vary, **small | flags)
    assert not list(tmp_path.iterdir())


def test_the_command_reads_quoted_lists_and_checks_a_base_s_layers(tmp_path, shards, planned, cli):
    small_model().save_pretrained(base := tmp_path / "base")
    shards.tokenizer.save_pretrained(base)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"instruction": f"{n}", "output": "ab"} for n in range(60)])
    command = ["sweep", "tune", "--run_dir", tmp_path / "s", "--model", base, "--dataset", rows, "--vary"]
    assert "no linear layer x_proj" in cli(*command, "lora_targets=all,x_proj", status=1)
    assert not (tmp_path / "s").exists()
    cli(*command, 'lora_targets="q_proj,v_proj",all')
    assert [each.lora_targets for each in planned] == ["q_proj,v_proj", "all"]
    assert planned[0].max_steps and planned[0].run_dir.name.startswith("lora_targets=q_proj_v_proj@")


def test_a_seed_changes_the_weights_and_the_order_but_not_the_validation(tmp_path, small, planned):
    from forge_lab.recipes import pretrain
    from forge_lab.training.validation import validation_digest

    fl.sweep(fl.pretrain, run_dir=tmp_path, vary={"seed": [0, 1]}, objective="diffusion", **small)
    first, second = data = [pretrain.load_data(each) for each in planned]
    assert validation_digest(first.val, 4) == validation_digest(second.val, 4)
    assert validation_digest(first.train, 4) != validation_digest(second.train, 4)
    tables = [
        pretrain.build_model(*pair).model.embed_tokens.weight for pair in zip(planned, data, strict=True)
    ]
    assert not torch.equal(*tables)


def test_values_become_safe_and_distinct_folder_names(tmp_path):
    values = [
        "../up",
        "a/b",
        "a_b",
        "x" * 300,
        "x" * 301,
        "é\n",
        "https://me:hunter2hunter2@example.org/a",
        0.1 + 0.2,
        0.3,
    ]
    folders = grid.run_dirs(tmp_path, [{"dataset": value} for value in values])
    assert len(set(folders)) == len(values) and all(folder.parent == tmp_path for folder in folders)
    assert all(len(f.name) < 60 and f.name.isprintable() and "hunter" not in f.name for f in folders)
    points = grid.combinations({"max_lr": torch.tensor([0.5, 1]), "seed": range(2)}, PretrainSettings, ())
    assert [tuple(named.values()) for named, _ in points] == [(0.5, 0), (1, 0), (0.5, 1), (1, 1)]


def test_runs_that_fail_or_diverge_are_marked_and_the_others_go_on(tmp_path, small):
    def broken(model):
        raise ValueError("no such layer")

    def killed(model):
        os.kill(os.getpid(), signal.SIGKILL)

    def infinite(model):
        model.lm_head.weight.register_hook(lambda gradient: gradient * float("nan"))
        return model

    vary = {"build": [broken, killed, infinite, None]}
    table = fl.sweep("pretrain", run_dir=tmp_path, vary=vary, **small | {"max_steps": 12})
    assert dict(zip(table.build.fillna("standard"), table.states, strict=True)) == {
        "broken": {"failed": 1},
        "killed": {"failed": 1},
        "infinite": {"diverged": 1},
        "standard": {"finished": 1},
    }
    assert table.val_loss_mean.notna().sum() == 1
    assert "no such layer" in Run(tmp_path / "build=broken").status()["error"]

    def mended(model):
        return model

    diverged = Run(tmp_path / "build=infinite").launch()["id"]
    table = fl.sweep(
        "pretrain",
        run_dir=tmp_path,
        vary={"build": {"broken": mended, "infinite": infinite}},
        **small | {"max_steps": 12},
    )
    assert states(tmp_path)["build=broken"] == "finished"
    assert Run(tmp_path / "build=infinite").launch()["id"] == diverged


def test_a_loss_and_an_optimizer_are_used_and_an_edit_is_refused(tmp_path, small):
    def loss_with(factor):
        class Scaled(CrossEntropy):
            def forward(self, input_ids, targets):
                return {"scaled": factor * self.cross_entropy(input_ids, targets)}

        return Scaled

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    def sweep(loss):
        return fl.sweep(
            "pretrain", run_dir=tmp_path, vary={"optimizer": [sgd], "loss": {"mine": loss}}, **small
        )

    sweep(loss_with(2))
    run = Run(tmp_path / "optimizer=sgd,loss=mine")
    assert run.record()["custom_optimizer"]["class"] == "SGD" and "loss_scaled" in run.rows("loss")[-1]
    before = contents(tmp_path)
    assert sweep(loss_with(2)).states[0] == {"finished": 1}
    for edited in (loss_with(3), None):
        with pytest.raises(ForgeError, match="other code"):
            sweep(edited)
    assert contents(tmp_path) == before
    shutil.rmtree(run.checkpoints_dir)  # its result is still in the table
    with pytest.raises(ForgeError, match="other code"):
        sweep(loss_with(3))


def test_qat_and_tuning_sweep_from_a_model_in_memory(tmp_path, shards, small):
    base = fl.load(small_model(), tokenizer=shards.tokenizer)
    del small["depth"]
    with pytest.raises(ForgeError, match="distill to 0"):
        fl.sweep("qat", run_dir=tmp_path / "qat", vary={"loss": [CrossEntropy]}, init=base, **small)
    table = fl.sweep("qat", run_dir=tmp_path / "qat", vary={"seed": [0, 1]}, init=base, **small)
    assert table.val_loss_count.tolist() == [2] and table.val_loss_std[0] > 0
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"instruction": f"{n}", "output": "ab"} for n in range(60)])
    table = fl.sweep(
        "tune", run_dir=tmp_path / "tune", vary={"seed": [0, 1]}, model=base, dataset=rows, max_steps=4
    )
    assert table.val_loss_count.tolist() == [2] and table.val_loss_std[0] > 0


@pytest.fixture
def in_process(monkeypatch):
    """Sweeps train here, which saves starting a process for each run."""
    monkeypatch.setattr(sweeps, "run_queue", lambda _, jobs, *how: [job(each) for job, each in jobs])


def test_seeds_that_are_added_later_are_joined_only_if_they_train_alike(tmp_path, small, in_process):
    def sweep(seeds, **flags):
        return fl.sweep("pretrain", run_dir=tmp_path, vary={"seed": range(seeds)}, **small | flags)

    sweep(1, weight_decay=0)
    with pytest.raises(ForgeError, match=r"weight_decay: was 0\.0, now 0\.1"):
        sweep(2)
    assert sweep(2, weight_decay=0, log_every=3, keep_last=1).val_loss_count.tolist() == [2]
    with pytest.raises(ForgeError, match="trained 4 steps already"):
        sweep(2, max_steps=3)
    table = sweep(3, weight_decay=0, max_steps=8)
    assert dict(zip(table.lengthened_at, table.val_loss_count, strict=True)) == {"4": 2, "never": 1}


def test_a_base_that_has_trained_further_is_shown(tmp_path, small, in_process):
    fl.pretrain(run_dir=tmp_path / "base", **small)
    del small["depth"]

    def sweep(*rates):
        return fl.sweep(
            "qat", run_dir=tmp_path / "s", vary={"max_lr": rates}, init=tmp_path / "base", **small
        )

    assert "start" not in sweep(1e-3, 2e-3)
    fl.pretrain(run_dir=tmp_path / "base", extra_steps=8)
    first, second, third = sweep(1e-3, 2e-3, 3e-3).start
    assert first == second != third


def test_stage_2_goes_on_from_each_seed_s_stage_1(tmp_path, shards, small, in_process):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"instruction": f"{n}", "output": "ab"} for n in range(40)])
    labelled = fl.convert(rows, out=tmp_path / "labelled", tokenizer=shards.path, val_fraction=0.2)
    both = {"run_dir": tmp_path / "s", "vary": {"seed": [0, 1]}}
    fl.sweep("qat", **both, **small | {"context": 64})
    for epochs in (1, 2):
        table = fl.sweep("qat", **both, stage=2, data_dir=labelled.path, epochs=epochs)
        assert table.stage.tolist() == [1, 2] and table.val_loss_count.tolist() == [2, 2]
        assert {Run(path).settings()["epochs"] for path in table.runs[1]} == {epochs}


def test_each_run_has_a_card_to_itself_and_takes_the_first_free_one(tmp_path, small, monkeypatch):
    monkeypatch.setattr(sweeps, "cards_for", lambda *_: ["3", "5"])
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,5")
    notes = tmp_path / "notes"
    notes.mkdir()

    def held(model):  # keeps its card until the test has seen it
        card = os.environ["CUDA_VISIBLE_DEVICES"] + os.environ["HIP_VISIBLE_DEVICES"]
        Path(notes, f"{torch.initial_seed()} on {card}").touch()
        while not Path(notes, f"go {torch.initial_seed()}").exists():
            time.sleep(0.05)
        return model

    def sweep(*seeds):
        fl.sweep("pretrain", run_dir=tmp_path / "s", vary={"seed": seeds}, build=held, detach=True, **small)

    def seen():
        return sorted(path.name for path in notes.glob("* on *"))

    sweep(0, 1, 2)
    sweep(0, 1, 2, 3)  # the live runs stay, and the new one waits behind them
    wait_until(lambda: len(seen()) == 2)
    assert seen() == ["0 on 33", "1 on 55"]
    assert list(states(tmp_path / "s").values()) == ["starting", "starting", "waiting", "waiting"]
    (notes / "go 1").touch()
    wait_until(lambda: len(seen()) == 3)
    assert seen()[2] == "2 on 55" and states(tmp_path / "s")["seed=3"] == "waiting"
    (tmp_path / "s" / "stop_requested").touch()
    wait_until(lambda: not set(states(tmp_path / "s").values()) & set(ALIVE))
    assert list(states(tmp_path / "s").values()) == ["stopped", "finished", "stopped", "stopped"]
    assert fl.list_runs(tmp_path / "s", group=True).states.tolist() == [{"stopped": 3, "finished": 1}]


@pytest.mark.parametrize(
    ("build", "environment", "nproc", "cards"),
    [
        ("rocm", {}, 1, ["0", "2", "3"]),
        ("rocm", {"HIP": "4,5,6,7", "CUDA": "0,1,2,3"}, 1, ["4", "6", "7"]),
        ("cuda", {"HIP": "9", "CUDA": "GPU-a,GPU-b,GPU-c,GPU-d"}, 2, ["GPU-a,GPU-c"]),
    ],
)
def test_cards_are_the_visible_ones_without_integrated_graphics(
    monkeypatch, build, environment, nproc, cards
):
    gpus = tuple(Gpu("", name, 1, 1, True, None) for name in ("gfx942", "gfx1036", "gfx942", "gfx942"))
    monkeypatch.setattr(queue, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(queue, "query_torch", lambda _: TorchView(build, gpus))
    for name in ("HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert queue.cards_for("auto", nproc) == cards
    with pytest.raises(ForgeError, match="Lower nproc"):
        queue.cards_for("auto", 4)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_saves_the_run_and_the_same_sweep_continues(tmp_path, small, cli, number):
    command = ["sweep", "pretrain", "--run_dir", tmp_path, "--vary", "seed=0,1", *flags_of(small)]
    run = Run(tmp_path / "seed=0")
    with start(*command, "--max_steps", 10**6, "--schedule_steps", 50) as process:
        wait_until(lambda: losses(run.path), process)
        process.send_signal(number)
        printed = process.communicate(timeout=120)[0]
    assert (
        process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
        and "Traceback" not in printed
    )
    wait_until(lambda: states(tmp_path) == {"seed=0": "stopped", "seed=1": "stopped"})
    assert not losses(tmp_path / "seed=1")
    saved = run.rows("loss")
    cli(*command, "--max_steps", len(saved) + 2, "--schedule_steps", 50)
    assert set(states(tmp_path).values()) == {"finished"} and run.rows("loss")[:-2] == saved
