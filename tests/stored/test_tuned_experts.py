"""Tuning runs of release d884678 on a mixture of experts whose config lacks the end token.

That release had no load-balancing loss, and trained no expert's adapter and no token's rows.
"""

import json
import shutil
from pathlib import Path

import pytest

from support import losses

STORED = Path(__file__).with_name("d884678_experts")


@pytest.mark.parametrize(
    ("name", "flags"), [("full", "--full"), ("lora", "--lora_targets all --lora_rank 2")]
)
def test_the_original_command_continues_a_run_as_it_would_have(cli, tmp_path, name, flags):
    work = shutil.copytree(STORED, tmp_path / "work")
    command = ["tune", "--run_dir", work / name, "--model", work / "base", "--dataset", work / "pairs.jsonl"]
    for stop in (3, 5):  # the first start rewrites run.json
        cli(*command, *flags.split(), "--max_lr", 0.05, "--device", "cpu", "--resume", "--max_steps", stop)
    expected = json.loads((work / "continued.json").read_text())[name]
    assert list(losses(work / name).values()) == pytest.approx(expected, rel=1e-5)
