import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from forge_lab import ForgeError, runs
from forge_lab.errors import TerminatedError
from forge_lab.launch.supervisor import Failure, root_cause
from forge_lab.launch.trainers import launch, outcome, run_job
from forge_lab.recipes.pretrain import pretrain
from forge_lab.run_writer import RunWriter
from forge_lab.runs import Run, checkpoint_step, has_exited, this_process
from forge_lab.settings import LaunchSettings, PretrainSettings
from forge_lab.storage import write_json
from forge_lab.widgets import dashboard
from forge_lab.widgets.dashboard import Dashboard

from support import contents, edit_json, losses, small_model, start, wait_until

SMALL = {
    "synthetic": True,
    "config": "tiny",
    "context": 8,
    "batch_size": 1,
    "grad_accum": 2,
    "val_examples": 1,
}
SMALL |= {
    "log_every": 1,
    "num_workers": 0,
    "device": "cpu",
    "resume": True,
    "recipe": "classic",
    "max_lr": 3e-4,
}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()]
DETACHED, TWO = LaunchSettings(detach=True), LaunchSettings(nproc=2)


def endless(run, **changes):
    return PretrainSettings(run_dir=run.path, **SMALL | changes)


def supervisor(run):
    return psutil.Process(run.launch()["process"]["pid"])


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run $$ ${local_rank}; `id`")


@pytest.fixture
def shown(monkeypatch):
    displayed = []
    monkeypatch.setattr(dashboard, "display", lambda *things, **_: displayed.extend(things))
    return displayed


def table_of(run, shown):
    Dashboard(run.path).snapshot()
    return shown[-2].html()


def test_two_ranks_meet_on_loopback_and_sigterm_to_the_starter_saves(run):
    with start("pretrain", *FLAGS, "--run_dir", run.path, "--nproc", 2, "--run_name=-auto $$") as process:
        wait_until(lambda: losses(run.path), process)
        everyone = [supervisor(run), *supervisor(run).children()]
        listening = {c.laddr.ip for p in everyone for c in p.net_connections() if c.status == "LISTEN"}
        process.terminate()
        printed = process.communicate()[0]
    assert len(everyone) == 3 and listening == {"127.0.0.1"}
    assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in printed, printed
    assert printed.count("in 2 processes") == 1
    assert checkpoint_step(run.latest_checkpoint()) == max(losses(run.path))
    assert (run.status()["state"], run.name) == ("stopped", "-auto $$")


def test_sigterm_to_a_rank_alone_saves_and_is_raised_in_the_starter(run):
    with ThreadPoolExecutor() as thread:
        job = thread.submit(launch, pretrain, endless(run), TWO)
        wait_until(lambda: losses(run.path) or job.done())
        supervisor(run).children()[-1].terminate()
        with pytest.raises(TerminatedError, match="is saved"):
            job.result()
    assert checkpoint_step(run.latest_checkpoint()) == max(losses(run.path))
    assert run.status()["state"] == "stopped" and "error" not in run.status()


def test_a_launch_is_alive_after_its_machine_has_slept(run, monkeypatch):
    run.path.mkdir()
    alive = {"state": "running", "process": this_process(), "heartbeat": time.time()}
    write_json(run.launch_path, {**alive, "id": "a", "starter": this_process()})
    write_json(run.status_path, {**alive, "launch": "a"})
    monkeypatch.setattr(runs, "DEAD_AFTER_S", -1)
    assert (run.launch()["state"], run.status()["state"]) == ("running", "running")
    for path in (run.launch_path, run.status_path):  # simulate a reused process id
        edit_json(path, heartbeat=psutil.Process().create_time() - 10)
    assert (run.launch()["state"], run.status()["state"]) == ("dead", "dead")


def test_the_job_ends_with_the_error_of_the_rank_that_failed(run, jobs, shown):
    with pytest.raises(ForgeError, match=r"^Rank 1: ZeroDivisionError: division by zero\n.*output.log.$"):
        launch(jobs.second_rank_fails, endless(run), TWO)
    assert run.status()["state"] == "failed" and "in before_step" in table_of(run, shown)
    assert "ChildFailedError" not in run.output_path.read_text()


def test_a_killed_rank_is_named(run):
    with ThreadPoolExecutor() as thread:
        job = thread.submit(launch, pretrain, endless(run), TWO)
        wait_until(lambda: losses(run.path) or job.done())
        next(rank for rank in supervisor(run).children() if rank.environ()["RANK"] == "1").kill()
        with pytest.raises(ForgeError, match=r"^Rank 1 was killed by SIGKILL"):
            job.result()


def test_a_rank_that_torchrun_ended_is_not_blamed():
    follower = Failure(1, {"error": "PeerError: lost", "follows": True})
    failures = {0: follower, 1: Failure(-15, {}), 3: Failure(-11, {}), 2: Failure(-9, {})}
    assert root_cause(failures, 4)["error"].startswith("Rank 3 was killed by SIGSEGV")


def test_a_detached_run_from_its_start_through_a_kill_to_the_stop_button(run, cli, shown):
    assert "in the background" in cli("pretrain", *FLAGS, "--run_dir", run.path, "--detach")
    assert supervisor(run) not in psutil.Process().children(recursive=True)
    assert os.getsid(supervisor(run).pid) != os.getsid(0)
    wait_until(lambda: losses(run.path))
    assert outcome(run.path) is None

    frozen = [supervisor(run), *supervisor(run).children()]
    for process in frozen:
        process.suspend()
    wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in frozen))
    before = contents(run.path)
    for flags in ([], ["--detach"], ["--nproc", 2]):
        assert "Another process" in cli("pretrain", *FLAGS, "--run_dir", run.path, *flags, status=1)
    assert launch(pretrain, endless(run), DETACHED, attach=True) is None
    with pytest.raises(ForgeError, match=r"max_lr: was 0\.0003, now 0\.1"):
        launch(pretrain, endless(run, max_lr=0.1), DETACHED, attach=True)
    assert contents(run.path) == before

    processes = [run.launch()["process"], run.status()["process"]]
    for process in frozen:
        process.kill()
    wait_until(lambda: all(map(has_exited, processes)))
    assert run.status()["state"] == "dead" and "Training from step 0" in table_of(run, shown)
    with pytest.raises(ForgeError, match="died"):
        outcome(run.path)

    with Dashboard(run.path, stay_live=True) as board:
        assert launch(pretrain, endless(run), DETACHED) is None
    [button] = json.loads(board._view.frame)["buttons"]
    board._view._handle_custom_msg({"stop": button["path"]}, [])
    wait_until(lambda: board._thread is None)  # it closes once the run has ended
    result = outcome(run.path)
    assert (result.state, result.step) == ("stopped", max(losses(run.path)))


def test_a_failure_before_the_first_step_is_raised_and_shown(run, jobs, shown):
    with pytest.raises(ForgeError, match="ValueError: <script>"):
        launch(jobs.fails_before_training, endless(run), DETACHED)
    table = table_of(run, shown)
    assert ">failed<" in table and "in fails_before_training" in table
    assert "&lt;script&gt;" in table and "<script>" not in table
    assert pretrain(endless(run, max_steps=1)).state == "finished" and "error" not in run.status()


def test_a_refused_launch_leaves_the_runs_state_and_no_error_unless_it_was_queued(run, shown):
    pretrain(endless(run, max_steps=1))
    with pytest.raises(ForgeError, match="other settings"):
        launch(pretrain, endless(run, max_lr=0.1), DETACHED)
    table = table_of(run, shown)
    assert ">finished<" in table and "other settings" not in table
    edit_json(run.status_path, state="stopped")
    assert run.status()["state"] == "stopped" and "error" not in run.status()
    edit_json(run.launch_path, after="elsewhere")  # its starter would have left before the refusal
    assert "other settings" in table_of(run, shown)


def test_a_starting_run_holds_its_folder_and_a_stop_ends_it_and_its_successor(run, jobs, tmp_path):
    later = Run(tmp_path / "later")
    with ThreadPoolExecutor() as thread:
        job = thread.submit(launch, jobs.never_begins, endless(run), DETACHED)
        wait_until(lambda: "fetching" in run.last_output() or job.done())
        try:
            for second in (lambda: launch(pretrain, endless(run), DETACHED), lambda: pretrain(endless(run))):
                with pytest.raises(ForgeError, match="Another trainer is starting"):
                    second()
            assert launch(pretrain, endless(later), DETACHED, after=run.path) is None
            assert later.status()["state"] == "waiting"
        finally:
            run.request_stop()
        assert job.result() is None
    wait_until(lambda: later.status()["state"] != "waiting")
    assert run.status()["state"] == later.status()["state"] == "stopped" and not later.record()


def test_a_job_that_is_not_detached_saves_when_its_starter_is_killed(run):
    code = (
        "import json, sys; from forge_lab.launch.trainers import launch; from forge_lab import settings as s;"
        "from forge_lab.recipes.pretrain import pretrain;"
        "launch(pretrain, s.PretrainSettings(**json.loads(sys.argv[1])), s.LaunchSettings())"
    )
    given = json.dumps(endless(run).given(), default=str)
    with start("-c", code, given, command=[sys.executable]) as process:
        wait_until(lambda: losses(run.path), process)
        process.kill()
    wait_until(lambda: run.status()["state"] != "running")
    assert outcome(run.path).step == max(losses(run.path))


def test_a_second_interrupt_ends_a_job_that_hangs(run, jobs):
    def interrupt_twice():
        for moment in (lambda: "fetching" in run.last_output(), run.stop_path.exists):
            wait_until(moment)
            os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor() as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt_twice)
        launch(jobs.hangs, endless(run), LaunchSettings())
    wait_until(lambda: run.status()["state"] == "stopped")


def test_a_detached_stage_2_is_watched_in_its_own_folder(cli, shards, tmp_path):
    first = RunWriter(Run(tmp_path))
    first.begin({"job": "qat", "settings": {"stage": 1}, "data": {}}, 0)
    small_model(ternary="latent").save_pretrained(checkpoint := tmp_path / "model")
    flags = ["--stage", 2, "--run_dir", tmp_path, "--init", checkpoint, "--data_dir", shards.path, "--detach"]
    assert "has no labels" in cli("qat", *flags, status=1)
    assert Run(tmp_path / "stage2").status()["state"] == "failed" and not first.run.launch()


def test_any_callable_and_its_settings_reach_a_fresh_process_as_they_are(run, tmp_path):
    class Local(PretrainSettings):  # no fresh process can import this, as with a notebook's class
        gain: float = 1.0

    def job(settings, path):
        path.write_text(repr((settings.given(), settings.gain, sys.stdin.read())))

    settings = Local(
        **endless(run, max_steps=None, run_name="auto", init="--x\n\0 $HOME", max_lr=1 / 3).given()
    )
    assert launch(partial(job, path=tmp_path / "arrived"), settings, LaunchSettings()) is None
    assert (tmp_path / "arrived").read_text() == repr((settings.given(), 1.0, ""))


def test_a_job_runs_in_this_process_by_default(run):
    assert run_job(pretrain, endless(run, max_steps=1), LaunchSettings()).state == "finished"
    assert run.status()["process"] == this_process() and run.launch() is None


def test_a_job_that_cannot_be_copied_is_refused_and_leaves_no_run(run):
    lock = threading.Lock()
    with pytest.raises(ForgeError, match=r"cannot be copied to a fresh process.*lock"):
        launch(lambda _: lock, endless(run), DETACHED)
    assert not run.path.exists()
