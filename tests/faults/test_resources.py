"""A disk and a memory that really run out, through the system's limits on a process."""

import json
import resource
import subprocess
import sys

import torch

from forge_lab.runs import Run
from forge_lab.settings import TrainSettings
from forge_lab.training import memory

from support import contents, losses, start


def test_a_save_that_runs_out_of_room_leaves_the_last_checkpoint_whole(cli, pretrain, tmp_path):
    run, pretrain = Run(tmp_path / "run"), [*pretrain, "--schedule_steps", 4]
    cli(*pretrain, "--run_dir", run.path, "--max_steps", 2, "--keep_last", 1)
    before = contents(run.checkpoints_dir)
    room = (run.latest_checkpoint() / "optimizer.safetensors").stat().st_size - 1000  # the weights fit

    job = start(
        *(*pretrain, "--run_dir", run.path, "--max_steps", 4),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    output = job.communicate(timeout=300)[0]
    assert job.returncode == 1 and "make room on the disk" in output and "Traceback" not in output
    assert contents(run.checkpoints_dir) == before
    assert run.status()["state"] == "failed"

    cli(*pretrain, "--run_dir", run.path, "--max_steps", 4)
    cli(*pretrain, "--run_dir", tmp_path / "undisturbed", "--max_steps", 4)
    assert losses(run.path) == losses(tmp_path / "undisturbed")


KERNEL = """
import json, resource, sys
import psutil
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()  # it keeps a cell's exception, as a notebook's kernel does
shell.run_cell('''
from forge_lab.recipes.pretrain import pretrain
from forge_lab.settings import PretrainSettings
small = PretrainSettings(synthetic=True, config="tiny", device="cpu", max_steps=1, batch_size=1,
                         grad_accum=1, val_examples=1, num_workers=0, run_dir="first")
pretrain(small)
''').raise_error()
before = psutil.Process().memory_info().vms
resource.setrlimit(resource.RLIMIT_AS, (before + 600_000_000, -1))
failure = shell.run_cell('pretrain(small.replace(batch_size=32, run_dir="large"))').error_in_exec
held = psutil.Process().memory_info().vms - before
shell.run_cell('pretrain(small.replace(batch_size=4, grad_accum=2, run_dir="large"))').raise_error()
print(json.dumps({"error": repr(failure), "held": held}))
"""


def test_running_out_of_memory_gives_advice_and_the_memory_back(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that what is freed leaves the process
    ended = subprocess.run([sys.executable, "-c", KERNEL], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    report = json.loads(ended.stdout.splitlines()[-1])
    assert report["error"].startswith("ForgeError('A batch of 32 × 256 tokens needs at least")
    assert "does not fit" in report["error"]
    assert "GB" in report["error"] and "batch_size 16 with grad_accum 2" in report["error"]
    assert report["held"] < 150_000_000


def test_the_advice_starts_from_the_batch_that_one_of_eight_processes_has(monkeypatch):
    monkeypatch.setattr(memory, "world_size", lambda: 8)
    monkeypatch.setattr(memory, "_capacity", lambda _: 192 * 10**9)
    settings, needed = TrainSettings(batch_size=32, grad_accum=1), memory.Estimate(160 * 10**9, 10**9)
    advice = str(memory.explain_need(needed, settings, 64, torch.device("cuda")))
    assert "A batch of 4 × 64" in advice and "batch_size 2 with grad_accum 16" in advice
    assert "parallel=fsdp" in advice


def test_the_advice_needs_no_estimate():
    settings, cpu = TrainSettings(batch_size=8, grad_accum=1), torch.device("cpu")
    advice = str(memory.too_large(settings, 64, cpu))
    assert "8 × 64 tokens does not fit" in advice and "batch_size 4 with grad_accum 2" in advice
    assert "tokens needs 9 GB, and does not" in str(memory.too_large(settings, 64, cpu, "needs 9 GB, and "))
