"""Runs as release d884678 wrote them, with default settings. Each `*_continued.json` is how that release went on."""

import json
import shutil
from pathlib import Path

import pytest

from forge_lab.runs import Run, checkpoint_step
from forge_lab.training.checkpoints import best_checkpoint

STORED = Path(__file__).parent


@pytest.fixture
def work(tmp_path):
    for name in ("v1", "d884678"):  # the runs were trained on version 1's shards and pairs
        shutil.copytree(STORED / name, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.parametrize("name", ["pretrain", "modern", "pretrain_27acae4", "qat", "tune"])
def test_a_run_continues_past_its_schedule_as_it_would_have(cli, work, name):
    run, expected = Run(work / name), json.loads((work / f"{name}_continued.json").read_text())
    for stop in (5, expected["steps"]):  # the first start rewrites run.json
        cli(run.record()["job"], "--run_dir", run.path, "--resume", "--max_steps", stop, "--device", "cpu")
    rows = run.rows("loss")
    assert [row["loss"] for row in rows[:6]] == pytest.approx(expected["first_losses"], rel=1e-5)
    assert rows[-1]["lr"] == pytest.approx(expected["last_lr"])
    # Muon rounds to bf16 on some CPUs, and a hundred steps amplify that.
    close = 0.1 if name == "modern" else 1e-4
    assert rows[-1]["loss"] == pytest.approx(expected["last_loss"], rel=close)
    assert run.rows("val_loss")[-1]["val_loss"] == pytest.approx(expected["val_loss"], rel=close)


def test_the_command_that_made_a_run_still_finds_it_finished(cli, work):
    run = Run(work / "pretrain")
    before = run.log_path.read_text()
    cli("pretrain", "--run_dir", run.path, "--max_steps", checkpoint_step(run.latest_checkpoint()))
    assert run.log_path.read_text() == before


def test_the_best_checkpoint_outlives_better_ones_since_a_stored_run_may_have_begun_from_it(cli, work):
    began = best_checkpoint(run := Run(work / "pretrain"))
    cli("pretrain", "--run_dir", run.path, "--extra_steps", 20, "--keep_last", 1, "--device", "cpu")
    assert run.checkpoints() == [began, best_checkpoint(run)]
