"""`forge-lab doctor --full`."""

import json
import math
import os
import shlex
import sys
import time

import psutil
import pytest

from forge_lab import checkup
from forge_lab.benchmarks.suite import USUAL
from forge_lab.checkup import Command
from forge_lab.cli.parser import parse
from forge_lab.hardware import report as machine_report

import pretend_gpu
from support import start


def test_every_job_and_benchmark_runs_on_the_pretend_gpu_into_one_report(tmp_path):
    pytest.importorskip("triton")
    environ = os.environ | pretend_gpu.environment(tmp_path) | {"FORGE_LAB_WORK_DIR": str(tmp_path / "work")}
    code = (  # without its time limits, so that a slow machine passes too
        "from forge_lab import cli, checkup as c; import sys; "
        "c.JOB_SECONDS = c.MACHINE_BY = c.JOBS_BY = c.BENCHMARK_BY = 3000; sys.exit(cli.main())"
    )
    process = start(
        "doctor", "--full", "--preset", "smoke", command=[sys.executable, "-c", code], env=environ
    )
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    [path] = (tmp_path / "work" / "doctor").iterdir()
    text = path.read_text()
    assert str(path) in printed and "10 of 10 jobs passed" in text and "Turned off: nothing" in text
    assert all(f"Benchmark {name}: " in text for name in USUAL) and "speed against transformers" in text
    for part in (
        "hip 7.0.0",
        "MI300X",
        "Flash attention",
        "a training step against fp32",
        "decoding against fp32",
    ):
        assert part in text


@pytest.mark.parametrize("preset", checkup.STEPS)
def test_the_commands_of_every_preset_parse(preset):
    convert, first, chains = checkup.plan(preset, gpus=8)
    planned = {job.name: parse(shlex.split(job.line)) for job in (convert, first, *sum(chains, []))}  # noqa: RUF017
    assert planned["pretrain"].settings.config == ("100M" if preset == "gpu" else "tiny")
    assert planned["two GPUs"].flags["nproc"] == 2


def test_a_failure_a_hang_and_the_end_of_time_lose_no_other_part(cli, tmp_path, monkeypatch):
    convert, first, chains = checkup.plan("smoke", 0)
    endless = Command("endless", "pretrain --run_dir endless --synthetic --config tiny --context 8")
    broken = first._replace(line="pretrain --run_dir dense --data_dir missing")
    later = [[endless, Command("after", "runs", "endless")], chains[0][:1]]
    monkeypatch.setattr(checkup, "plan", lambda *_: (convert, broken, later))
    execute = checkup.Runner._execute

    def with_little_time_for_one(runner, job, *files):
        monkeypatch.setattr(checkup, "JOB_SECONDS", 2 if job is endless else math.inf)
        return execute(runner, job, *files)

    monkeypatch.setattr(checkup.Runner, "_execute", with_little_time_for_one)
    monkeypatch.setattr(checkup, "BENCHMARK_BY", 0)
    fine = machine_report.Probe(True, "fine")
    monkeypatch.setattr(machine_report, "run_probes", lambda names, *_, **__: dict.fromkeys(names, fine))
    monkeypatch.setenv("FORGE_LAB_WORK_DIR", str(tmp_path))
    before = set(psutil.Process().children(recursive=True))
    shown = cli("doctor", "--full", "--preset", "smoke", "--json", status=1)

    [path] = (tmp_path / "doctor").iterdir()
    found = json.loads(path.read_text())
    outcomes = [job["outcome"].partition(" after")[0] for job in found["jobs"]]
    assert outcomes == [
        "passed",
        "FAILED: exit status 1",
        "FAILED: stopped",
        "not run: it needs endless",
        "passed",
    ]
    assert "missing" in found["jobs"][1]["output"] and "Failed or not run: pretrain; endless; after." in shown
    assert [case["reason"] for case in found["benchmarks"]["cases"]] == ["out of time"] * len(USUAL)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_no_job_starts_after_the_deadline(tmp_path):
    rows = []
    checkup.Runner(tmp_path, time.monotonic(), rows.append).run_all("gpu", gpus=1, at_once=4)
    assert len(rows) == 10 and all(row["outcome"].startswith("not run") for row in rows)
