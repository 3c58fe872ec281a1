"""Watching runs without a notebook: the list, names, progress and trackers."""

import importlib.util
import io
import json
import math
import os
import subprocess
import sys

import pytest

from forge_lab import ForgeError
from forge_lab.launch import progress
from forge_lab.run_list import list_runs, runs_table
from forge_lab.run_writer import RunWriter
from forge_lab.runs import Run, find_run, name_runs_in
from forge_lab.scores import Score
from forge_lab.widgets.history import History, status_table


def write_run(folder, steps, start=0, job="pretrain", **settings):
    """Write a run with rows as a trainer logs them, with the lowest validation loss at step 2."""
    folder.mkdir(parents=True, exist_ok=True)
    writer = RunWriter(Run(folder))
    writer.begin({"job": job, "settings": {"max_steps": 9, "seed": 0} | settings, "data": {}}, start)
    with writer.alive(step=start):
        for step in range(start + 1, steps + 1):
            writer.log({"step": step, "loss": start + 1 / step, "tok_per_sec": 100 * step, "mfu": None})
            writer.log({"step": step, "val_loss": 3 + abs(step - 2)})
        writer.status.update(state="stopped", step=steps)


def test_runs_lists_state_best_loss_speed_and_what_differs(tmp_path, cli):
    write_run(tmp_path / "a", 3, max_lr=0.1, run_name="first\x1b[2J")
    write_run(tmp_path / "deep" / "b", 1, max_lr=0.2)
    write_run(tmp_path / "deep" / "b" / "stage2", 0, job="qat", max_lr=0.3)
    write_run(tmp_path / "damaged", 1)
    Run(tmp_path / "damaged").record_path.write_text("{")
    first, damaged, second, inner = json.loads(cli("runs", tmp_path, "--json"))
    assert [first[key] for key in ("state", "step", "best_val_loss", "tok_per_sec")] == ["stopped", 3, 3, 200]
    assert [run["differs"] for run in (first, second, inner)] == [{"max_lr": 0.1}, {"max_lr": 0.2}, {}]
    assert damaged["state"] == "unreadable" and "not valid JSON" in damaged["error"]
    assert damaged.keys() == first.keys() and inner["best_val_loss"] is None
    table = cli("runs", tmp_path)
    assert table.splitlines()[3].split() == ["deep/b", "stopped", "1", "/", "9", "4.000", "100", "max_lr=0.2"]
    assert "\x1b" not in table


def test_runs_says_so_when_there_is_none(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("FORGE_LAB_WORK_DIR", str(tmp_path))
    assert cli("runs") == f"{tmp_path} holds no run.\n" and json.loads(cli("runs", "--json")) == []
    assert f"{tmp_path / 'typo'} is not a folder" in cli("runs", tmp_path / "typo", status=1)


def test_a_name_finds_its_run_unless_it_is_a_path_or_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORGE_LAB_WORK_DIR", raising=False)
    runs = tmp_path / "work" / "runs"
    for folder, name in (("cpu/sllm", None), ("smoke/sllm", None), ("cpu/x", "lr 1/2"), ("cpu/work", None)):
        write_run(runs / folder, 0, run_name=name)
    assert find_run("lr 1/2") == runs / "cpu/x" and find_run("smoke/sllm") == runs / "smoke/sllm"
    assert [find_run(name) for name in ("work", "llm", "", "~nobody-at-all", "x" * 300)] == [None] * 5
    with pytest.raises(ForgeError, match="names several runs"):
        find_run("sllm")
    name_runs_in(runs / "smoke")
    assert find_run("sllm") == runs / "smoke/sllm" and find_run("x") == runs / "cpu/x"


DAMAGE = [None, "x\0\ud83d", "/" + "x" * 5000, -1, 10**400, math.nan, True, [], {}, {"pid": 1}, [[[]]]]


def damaged_copies(content):
    """Yield a JSON value with each of its parts in turn left out, or replaced by one of another kind."""
    yield from DAMAGE
    for key, value in content.items() if isinstance(content, dict) else ():
        yield {name: other for name, other in content.items() if name != key}
        yield from (content | {key: changed} for changed in damaged_copies(value))


@pytest.mark.parametrize(
    "name", ["run.json", "status.json", "launch.json", "train_log.jsonl", "scores.jsonl"]
)
def test_no_damage_to_one_run_hides_another(tmp_path_factory, monkeypatch, name):
    tmp_path = tmp_path_factory.mktemp("runs")  # where `leave_no_trainer` does not take us for a supervisor
    write_run(tmp_path / "good", 1, run_name="wanted")
    write_run(bad := tmp_path / "bad", 1, run_dir="/moved", run_name="b", init="/a", context=8, mix={"/a": 1})
    live = json.loads(Run(bad).status_path.read_text()) | {"state": "running", "error": "e", "launch": "1"}
    stored = {
        "run.json": Run(bad).record() | {"model": {"class": "A"}, "custom_optimizer": {"class": "B"}},
        "status.json": live,
        "launch.json": live | {"id": "2", "output_from": 0, "starter": live["process"]},
        "train_log.jsonl": {"step": 1, "loss": 1, "val_loss": 1, "tok_per_sec": 1, "elapsed_s": 1},
        "scores.jsonl": {"step": 1, "scores": [Score("t", "m", 1, None, None, 1).to_json()]},
    }[name]
    monkeypatch.setenv("FORGE_LAB_WORK_DIR", str(tmp_path))
    for text in ("", "{", "[" * 100_000, *map(json.dumps, damaged_copies(stored))):
        (bad / name).write_text(text + "\n")
        entries = list_runs(tmp_path)
        assert json.dumps(entries, allow_nan=False) and runs_table(entries, tmp_path)[1][1][1] == "stopped"
        assert find_run("wanted") == tmp_path / "good"
        histories = [History(folder) for folder in (bad, tmp_path / "good")]
        for history in histories:
            history.refresh()
        assert "wanted" in status_table(histories).html()


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_on_a_terminal_and_a_few_lines_in_a_log(tmp_path, monkeypatch, terminal):
    monkeypatch.setattr(sys, "stderr", printed := io.StringIO())
    monkeypatch.setattr(printed, "isatty", lambda: terminal)
    writer = RunWriter(Run(tmp_path))
    writer.begin({"job": "pretrain", "settings": {"max_steps": 50, "run_name": "a"}, "data": {}}, 0)
    shown = progress.ProgressDisplay(writer.run, lines=True)
    with writer.alive(step=0):
        for step in range(1, 51):
            writer.log({"step": step, "loss": 1 / step})
            assert shown.update()
        writer.status["state"] = "finished"
    shown.close()
    if terminal:
        assert "50/50" in printed.getvalue().split("\r")[-1] and "loss 0.020" in printed.getvalue()
    else:
        assert printed.getvalue() == "a: step 1 of 50, loss 1.000\na: step 50 of 50, loss 0.020\n"


def test_a_terminal_that_reports_no_size_shows_the_bar(tmp_path):
    script = (
        "from forge_lab.cli import main; main(['runs', '.']); from tqdm import tqdm; list(tqdm(range(7)))"
    )
    ours, theirs = os.openpty()  # 0 columns and 0 rows
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb") as terminal:
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stderr=terminal, check=True)
        assert b"0/7" in screen.read(4096)


def test_tensorboard_holds_the_log_from_its_beginning_and_through_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    write_run(tmp_path, 2)
    write_run(tmp_path, 5, start=2, report_to="tensorboard")
    write_run(tmp_path, 6, start=3, report_to="tensorboard")
    read = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert sorted(read.Tags()["scalars"]) == ["loss", "tok_per_sec", "val_loss"]
    for name in ("loss", "val_loss"):
        logged = Run(tmp_path).rows(name)
        assert [event.step for event in read.Scalars(name)] == [1, 2, 3, 4, 5, 6]
        assert [event.value for event in read.Scalars(name)] == pytest.approx([row[name] for row in logged])


def test_wandb_offline_gets_every_row_under_one_id(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    wandb = pytest.importorskip("wandb")
    from wandb.proto.wandb_internal_pb2 import Record

    write_run(run := tmp_path / "run", 1)
    write_run(run, 2, start=1, report_to="wandb")
    write_run(run, 3, start=2, report_to="wandb")
    wandb.teardown()
    rows, files = [], sorted(run.glob("wandb/offline-run-*/*.wandb"))
    for (
        path
    ) in files:  # a header of 7 bytes, then records: a checksum (4), a length (2), a kind (1), the data
        data, at = path.read_bytes(), 7
        while at < len(data):
            end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
            items = Record.FromString(data[at + 7 : end]).history.item
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
            at = end
    assert len({path.name for path in files}) == 1
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == [(1, 1), (2, 1.5), (3, 2 + 1 / 3)]


def test_a_missing_tracker_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ForgeError, match="pip install wandb"):
        write_run(tmp_path, 1, report_to="wandb")
    assert not list(tmp_path.iterdir())
