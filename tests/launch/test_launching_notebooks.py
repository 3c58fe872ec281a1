import signal

import pytest

from forge_lab.runs import ALIVE, Run, checkpoint_step

from support import losses, outputs, start, wait_until


@pytest.fixture
def given(tmp_path):
    def flags(**parameters):
        parameters = {"preset": "smoke", "work_dir": tmp_path, "num_workers": 0} | parameters
        return [word for pair in parameters.items() for word in ("-p", *pair)]

    return flags


def ended(*runs):
    wait_until(lambda: not any(run.status()["state"] in ALIVE for run in runs))
    return [run.status()["state"] for run in runs]


def test_04_detached_outlives_its_kernel_and_attaches_when_run_again(cli, given, shards, tmp_path):
    run = Run(tmp_path / "runs" / "smoke" / "sllm")
    flags = given(data_dir=shards.path, max_steps="none", detach="true", context=8, batch_size=1)
    assert "no result yet" in cli("run", "04", *flags)
    step, trainer = max(losses(run.path), default=0), run.status()["process"]
    wait_until(lambda: max(losses(run.path), default=0) > step or run.status()["state"] != "running")

    printed = cli("run", "04", *flags)
    assert "no result yet" in printed and "sample 1" not in printed
    assert (run.status()["state"], run.status()["process"]) == ("running", trainer)
    run.request_stop()
    assert ended(run) == ["stopped"]


def test_sigterm_to_a_batch_run_on_two_ranks_saves_and_starts_no_later_cell(given, shards, tmp_path):
    run = Run(tmp_path / "runs" / "smoke" / "sllm")
    with start("run", "04", *given(data_dir=shards.path, max_steps="none", nproc=2)) as process:
        try:
            wait_until(lambda: losses(run.path), process)
        finally:
            process.terminate()
        printed = process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in printed, printed
    assert checkpoint_step(run.latest_checkpoint()) == max(losses(run.path))
    assert "in 2 processes" in run.last_output() and "sample 1" not in printed


def test_07_detached_trains_its_runs_in_turn_and_then_shows_them(cli, given, tmp_path):
    kinds = ("diffusion", "block", "autoregressive")
    runs = [Run(tmp_path / "runs" / "smoke" / f"words_{kind}") for kind in kinds]
    flags = given(detach="true", max_steps=10, problems=1)
    assert "no result yet" in cli("run", "07", *flags)
    assert ended(*runs) == ["finished"] * 3
    assert runs[0].status()["heartbeat"] < runs[1].status()["started"]

    assert cli("run", "07", *flags).count("Finished at step 10") == 3
    trials = map(Run, tmp_path.glob("sweeps/smoke/words_diffusion_*/variant=*"))
    assert ended(*trials) == ["finished"] * 4  # the closing cell left them to the background
    shown = str(outputs(tmp_path / "executed" / "07_diffusion_decoding.ipynb"))
    assert "forge-player" in shown and "ms a problem" in shown
