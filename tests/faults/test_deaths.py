"""Real processes that are killed, or that fail while others wait for them."""

import json
import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from forge_lab.runs import Run

from support import SHARDS_ON_CPU, edit_json, free_port, losses, overriding, torchrun, wait_until


def test_twenty_kills_change_nothing(cli, pretrain, tmp_path):
    command = [*pretrain, "--max_steps", 100, "--save_every", 2, "--val_every", 4, "--keep_last", 2]
    cli(*command, "--run_dir", tmp_path / "undisturbed")
    draw = random.Random(0)
    moments = [("call", 9), *(("call", draw.randint(1, 120_000)) for _ in range(9))]
    moments += [("file", draw.randint(1, 45)) for _ in range(10)]
    draw.shuffle(moments)
    harness = [sys.executable, Path(__file__).with_name("lives.py"), tmp_path / "run", json.dumps(moments)]
    ended = subprocess.run(overriding(harness + command), capture_output=True, text=True, check=True)
    lives = [json.loads(line) for line in ended.stdout.splitlines()]
    print(*lives, sep="\n")

    assert [life["status"] for life in lives] == [-signal.SIGKILL] * 20 + [0], ended.stderr
    assert sum(any(name.endswith(".partial") for name in life["left"]) for life in lives) >= 10
    assert len({max(life["left"], default="") for life in lives}) >= 10  # it advanced between the kills
    assert "damaged" not in ended.stderr
    run, undisturbed = Run(tmp_path / "run"), Run(tmp_path / "undisturbed")
    assert [row["step"] for row in run.rows("loss")] == list(range(1, 101))
    assert [row["step"] for row in run.rows("val_loss")] == list(range(0, 101, 4))
    assert losses(run.path) == losses(undisturbed.path)
    assert lives[-1]["left"] == [folder.name for folder in undisturbed.checkpoints()]
    for name in ("model.safetensors", "optimizer.safetensors"):
        ours, theirs = (each.latest_checkpoint() / name for each in (run, undisturbed))
        assert ours.read_bytes() == theirs.read_bytes()


def test_a_run_killed_after_its_last_save_is_finished_by_a_resume(cli, pretrain, tmp_path):
    command, run = [*pretrain, "--max_steps", 1, "--run_dir", tmp_path / "run"], Run(tmp_path / "run")
    cli(*command)
    edit_json(run.status_path, state="running")
    cli(*command)
    assert run.status()["state"] == "finished"


def ranks_of(job):
    return {int(child.environ()["RANK"]): child for child in psutil.Process(job.pid).children()}


def test_two_machines_stop_at_one_step_when_only_the_second_is_terminated(cli, pretrain, tmp_path):
    run, port = Run(tmp_path / "run"), free_port()
    command = ["-m", "forge_lab", *pretrain, "--run_dir", run.path, "--schedule_steps", 500]
    jobs = [torchrun(*command, per_node=1, nodes=2, node=node, port=port) for node in (0, 1)]
    wait_until(lambda: len(run.rows("loss")) > 2, jobs[0])
    jobs[1].terminate()
    outputs = [job.communicate(timeout=300)[0] for job in jobs]
    assert all(job.returncode for job in jobs)
    step = run.rows("loss")[-1]["step"]
    assert f"Step {step} is saved" in outputs[0]
    assert run.status()["state"] == "stopped"
    cli(*pretrain, "--run_dir", tmp_path / "alone", "--schedule_steps", 500, "--max_steps", step)
    assert losses(run.path) == pytest.approx(losses(tmp_path / "alone"), abs=1e-5, rel=0)


def test_a_killed_rank_ends_the_job(pretrain, tmp_path):
    run = Run(tmp_path / "run")
    job = torchrun("-m", "forge_lab", *pretrain, "--run_dir", run.path, "--num_workers", 1)
    wait_until(lambda: run.rows("loss"), job)
    ranks_of(job)[1].kill()
    output = job.communicate(timeout=300)[0]  # which also waits for the loaders' workers
    assert job.returncode and "SIGKILL" in output
    assert run.status()["state"] == "failed"
    assert "Another process of this job ended" in run.status()["error"]


FAILING = """
import sys
from forge_lab.cli import main
from forge_lab.hardware.processes import rank
from forge_lab.training import loop

def learning_rate(step, settings):
    if rank() == 1 and step == 3:
        raise ArithmeticError("the second rank's own mistake")
    return 1e-3

loop.learning_rate = learning_rate
sys.exit(main(sys.argv[1:]))
"""


def test_a_failing_rank_ends_the_job_with_its_error(pretrain, tmp_path):
    (script := tmp_path / "failing.py").write_text(FAILING)
    job = torchrun(
        script, *pretrain, "--run_dir", tmp_path / "run", "--parallel", "fsdp" if SHARDS_ON_CPU else "ddp"
    )
    output = job.communicate(timeout=300)[0]
    assert job.returncode and "in learning_rate" in output and "Connection" not in output
    status = Run(tmp_path / "run").status()
    assert "Process 1 failed: ArithmeticError: the second rank's own mistake" in status["error"]


LEAVING_EARLY = """
import time
import torch
from forge_lab.hardware.processes import process_group

with process_group("cpu") as group:
    group.wait()
    time.sleep(group.rank)
    torch.distributed.all_reduce(torch.ones(1), async_op=True)
"""


def test_a_rank_exits_while_gloos_thread_still_holds_a_tensor(tmp_path):
    """After any collective, gloo's thread holds the tensor for a moment. A late peer makes that moment long."""
    (script := tmp_path / "leaving.py").write_text(LEAVING_EARLY)
    job = torchrun(script)
    try:
        output = job.communicate(timeout=300)[0]
    finally:
        job.terminate()  # torchrun then ends a rank that hangs
    assert job.returncode == 0, output
