"""The notebooks down their GPU branches, on real text, with the pretend MI300X in each kernel."""

import json
import os
import re
from collections import Counter

import pytest

from forge_lab.runs import Run
from forge_lab.selfcheck.fallback import LOG_VARIABLE

import pretend_gpu
from support import outputs, start

NUMBERS = ("02", "04", "05", "06", "07", "09", "10")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work, records = tmp_path_factory.mktemp("work"), tmp_path_factory.mktemp("records")
    environ = os.environ | pretend_gpu.environment(records) | {LOG_VARIABLE: str(work / "checks.jsonl")}
    process = start("run", *NUMBERS, "-p", "preset", "smoke", "-p", "work_dir", work, env=environ)
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    counts = sum((Counter(json.loads(path.read_text())) for path in records.glob("*.json")), Counter())
    return work, counts


@pytest.mark.parametrize("number", NUMBERS)
def test_each_runs_without_a_warning(work, number):
    [path] = (work[0] / "executed").glob(f"{number}_*.ipynb")
    assert outputs(path) and not [output for output in outputs(path) if output.get("name") == "stderr"]


def test_every_run_trains_on_the_gpu_and_the_text_is_learnt(work):
    runs = {path.parent.name: Run(path.parent) for path in work[0].rglob("run.json")}
    assert len(runs) > 10 and all(run.rows("loss")[-1]["vram_gb"] is not None for run in runs.values())
    validations = [row["val_loss"] for row in runs["sllm"].rows("val_loss")]
    assert validations[-1] < validations[0] - 0.7


def test_every_path_is_checked_and_keeps_all_its_stages(work):
    checks = [json.loads(line) for line in (work[0] / "checks.jsonl").read_text().splitlines()]
    assert {check["work"] for check in checks} == {"a validation", "a training step", "decoding", "scoring"}
    assert not [
        check for check in checks if check["off"] or not re.search(r"off by [\d.]+%", check["detail"])
    ]
    counts = work[1]
    assert counts["replays"] > 100 and counts["flash attention"] > 100 and not counts["unequal strides"]
