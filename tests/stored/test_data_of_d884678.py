"""Runs that release d884678 began on folders with a test split, answers marked as bad, and duplicates."""

import json
import shutil
from pathlib import Path

import pytest

from forge_lab.runs import Run

STORED = Path(__file__).parent


def test_it_continues_on_the_data_that_it_began_with(cli, tmp_path):
    shutil.copytree(STORED / "d884678_splits", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / "d884678" / "tune" / "base_b2d9d4a3", tmp_path / "base")
    run = Run(tmp_path / "tune")
    for stop in (3, 4):  # the first start rewrites run.json
        cli("tune", "--run_dir", run.path, "--resume", "--max_steps", stop, "--device", "cpu")
    assert [row["loss"] for row in run.rows("loss")[2:]] == pytest.approx([5.653138, 5.667291], rel=1e-5)
    assert run.rows("val_loss")[-1]["val_loss"] == pytest.approx(5.669232, rel=1e-5)


@pytest.mark.parametrize("name", ["pretrain", "stage_2"])
def test_a_run_on_other_tools_shards_keeps_its_splits(cli, tmp_path, name):
    shutil.copytree(STORED / "d884678_splits", tmp_path, dirs_exist_ok=True)
    run, expected = Run(tmp_path / name), json.loads((tmp_path / "continued.json").read_text())[name]
    cli(run.record()["job"], "--run_dir", run.path, "--resume", "--max_steps", 3, "--device", "cpu")
    assert [run.rows(key)[-1][key] for key in ("loss", "val_loss")] == pytest.approx(expected, rel=1e-5)
