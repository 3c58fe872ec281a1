"""Starting a training job: in this process, in one process for each GPU, or in the background.

For new processes, the caller (the "starter") writes launch.json into the run directory and starts a supervisor, which
starts the ranks. From then on they communicate only through files in that directory.
"""

from __future__ import annotations

import json
import logging
import math
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from forge_lab.checksums import read_state
from forge_lab.errors import ForgeError, TerminatedError, differences
from forge_lab.interpreter import python_command
from forge_lab.keys import keys_in, storable
from forge_lab.launch.progress import ProgressDisplay
from forge_lab.launch.rank import ERROR, WARNING, as_rank, job_file
from forge_lab.runs import ALIVE, Run, checkpoint_step, refuse_if_launched, run_of, this_process
from forge_lab.settings import LaunchSettings, TrainSettings
from forge_lab.storage import lock_folder, write_json

if TYPE_CHECKING:
    from forge_lab.training import FitResult

logger = logging.getLogger(__name__)
T = TypeVar("T", bound=TrainSettings)
POLL_S = 0.1


def run_job(
    job: Callable[[T], FitResult],
    settings: T,
    how: LaunchSettings,
    *,
    after: str | Path | None = None,
    attach: bool = False,
) -> FitResult | None:
    """Call `job(settings)` where `how` says: in this process by default, and otherwise through `launch`.

    In a process that torchrun started, it joins the other ranks. `after`, `attach` and a result of None are `launch`'s.
    """
    if not how.in_process:
        return launch(job, settings, how, after=after, attach=attach)
    with as_rank(settings.device, *keys_in(settings.given())):
        return job(settings)


def launch(
    job: Callable[[T], object],
    settings: T,
    how: LaunchSettings,
    *,
    after: str | Path | None = None,
    attach: bool = False,
) -> FitResult | None:
    """Call `job(settings)` in new processes, and return its `outcome`.

    By default this waits until the run ends, and an interrupt or SIGTERM saves and stops the run. With `how.detach`
    it waits only until training has begun, so that a mistake in the settings is still raised here. Signals to the
    caller do not reach a detached run.

    Args:
        job: Any callable that trains. One that cannot be imported, such as a notebook's, is copied with the objects
            that it uses.
        settings: Passed to `job`. `run_dir` must be set.
        how: The number of processes, and whether to detach.
        after: Another run's folder. If that run is alive, this one waits, and starts only if that one finishes.
        attach: With `how.detach`, return None if the run is already alive with these settings. Otherwise a live run
            is refused.
    """
    run = run_of(settings)
    if how.detach and attach and run.status()["state"] in ALIVE:
        check_same_settings(run, settings)
        return None
    request: dict[str, Any] = {"state": "running"}
    if after and Run(after).status()["state"] in ALIVE:
        request |= {"state": "waiting", "after": str(Run(after).path.resolve())}
    if how.detach:
        _wait_for_training(run, start(job, settings, how, request))
        return outcome(run.path)

    from forge_lab.training.trainer import deferred_signals

    with deferred_signals() as signals:
        _wait_for_end(run, start(job, settings, how, request), signals)
    result = outcome(run.path)
    if signal.SIGTERM in signals or (run.launch() or {}).get("terminated"):
        saved = f" Step {result.step} is saved in {run.path}: resume from it." if result else ""
        raise TerminatedError(f"Terminated.{saved}")
    return replace(result, interrupted=bool(signals)) if result else None


def outcome(run_dir: str | Path | None) -> FitResult | None:
    """Return the result of the run in `run_dir`. None if it is alive or saved nothing; raise if it failed."""
    run = Run(str(run_dir))
    status = run.status()
    _raise_if_failed(run, status)
    if status["state"] in ALIVE or not run.checkpoints():
        return None

    from forge_lab.training import FitResult

    checkpoint = run.latest_checkpoint()
    saved = read_state(checkpoint)
    return FitResult(
        run=run,
        state="finished" if status["state"] == "finished" else "stopped",
        step=checkpoint_step(checkpoint),
        val_loss=saved["val_loss"],
        dropped_steps=saved["dropped_steps"],
        checkpoint=checkpoint,
    )


def start(job: Callable[[T], object], settings: T, how: LaunchSettings, request: Mapping[str, Any]) -> str:
    """Write launch.json with `request`, start a supervisor for the job, and return the launch's id at once."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ForgeError("torchrun has started the processes already. Leave out nproc and detach.")
    _release_gpu_memory()
    run, kind = run_of(settings), f"{type(settings).__module__}:{type(settings).__name__}"
    described = {"settings_class": kind, "settings": storable(_given_as_json(settings))}
    request = {"job": described, **how.model_dump(), **request}
    status, us, folder = run.status(), this_process(), str(run.path.resolve())
    # A POSIX lock does not exclude the process that holds it.
    if status["state"] == "running" and status.get("process") == us:
        raise ForgeError(
            f"This process is training in {run.path}. Stop that, or choose a new {run.chosen_by}."
        )
    with job_file(job, settings) as pickled, lock_folder(run.path):
        refuse_if_launched(run)
        run.stop_path.unlink(missing_ok=True)
        with run.output_path.open("ab") as output:
            launch_id = uuid.uuid4().hex
            own = {"id": launch_id, "starter": us, "process": us, "run_dir": folder}
            write_json(
                run.launch_path, {**request, **own, "output_from": output.tell(), "heartbeat": time.time()}
            )
            # The supervisor forks and its parent exits at once, so it is neither our child nor in our session.
            command = python_command("forge_lab.launch.supervisor:main", private=[run.path], tied=False)
            failed = subprocess.call(
                [*command, folder], stdin=pickled, stdout=output, stderr=output, start_new_session=True
            )
        if failed:
            printed = run.last_output()
            run.launch_path.unlink()
            raise ForgeError(f"{sys.executable} cannot start forge_lab. Install it there.\n{printed}")
    return launch_id


def _wait_for_training(run: Run, launch_id: str) -> None:
    """Wait until training has begun. For a run with no step left, wait for its end, so that it has a result."""
    for _ in _follow(run, launch_id):
        status = run.status()
        if status["state"] == "running":
            if status["step"] < (run.settings().get("max_steps") or math.inf):
                return
        elif status["state"] != "starting":
            return


def _wait_for_end(run: Run, launch_id: str, signals: list[signal.Signals]) -> None:
    """Show progress until the run ends, and request a stop once `signals` is not empty.

    The request is a file, because torchrun would give a signalled rank only 30 s to save.
    """
    with closing(ProgressDisplay(run, lines=False)) as progress:
        try:
            for _ in _follow(run, launch_id):
                if signals:
                    run.request_stop()
                progress.update()
        except KeyboardInterrupt:  # a second Ctrl-C
            kill(run, launch_id)
            raise


def kill(run: Run, launch_id: str | None = None) -> None:
    """Kill a run's ranks without saving, if this process launched it."""
    launch = run.launch(launch_id)
    if launch and launch["state"] in ALIVE and launch["starter"] == this_process() != launch["process"]:
        with suppress(ProcessLookupError):
            os.kill(launch["process"]["pid"], signal.SIGQUIT)


def _follow(run: Run, launch_id: str) -> Iterator[None]:
    """Yield at intervals while a launch is alive. Log what its trainer prints, and raise its error."""
    with run.output_path.open("rb") as output:
        while launch := run.launch(launch_id):  # a later launch may take over the folder
            output.seek(max(output.tell(), launch["output_from"]))
            _log_lines(output)
            if launch["state"] == "dead":  # the supervisor died, so stop the ranks that it left
                run.request_stop()
            _raise_if_failed(run, launch)
            if launch["state"] not in ALIVE:
                return
            yield
            time.sleep(POLL_S)


def _log_lines(output: IO[bytes]) -> None:
    """Log the complete lines that follow in output.log, up to an error message, which is raised instead."""
    for line in output:
        text = line.decode(errors="replace")
        if not text.endswith("\n") or text.startswith(ERROR):
            output.seek(-len(line), os.SEEK_CUR)
            return
        logger.log(logging.WARNING if text.startswith(WARNING) else logging.INFO, "%s", text.rstrip())


def _release_gpu_memory() -> None:
    """Free the GPU memory that this process has cached, because the first rank needs that GPU."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        from forge_lab.training.memory import release_memory

        release_memory()


def _raise_if_failed(run: Run, status: Mapping[str, Any]) -> None:
    """Raise the error of a failed or dead run, saying where its traceback is."""
    if status["state"] in ("failed", "dead"):
        error = status.get("error") or f"The trainer of {run.path} died. Resume it from its last checkpoint."
        where = run.output_path if run.launch() else run.status_path
        hint = f"\nThe traceback is in {where}." if status.get("traceback") else ""
        raise ForgeError(error.removeprefix("ForgeError: ") + hint)


def _given_as_json(settings: TrainSettings) -> dict[str, Any]:
    return json.loads(json.dumps(settings.given(), default=lambda path: str(path.resolve())))


def check_same_settings(run: Run, settings: TrainSettings) -> None:
    """Raise `ForgeError` if `settings` differ from those of the live run, as given or as resolved."""
    now = _given_as_json(settings)
    record = run.record() or {"settings": {}, "planned": []}
    settled = record["settings"]
    # An unset schedule stands for the one that the trainer planned.
    now = {name: value for name, value in now.items() if value is not None or name not in record["planned"]}
    given = run.launched_job().get("settings", {})
    changed = {name: value for name, value in now.items() if name not in settled or settled[name] != value}
    if changes := differences(settled | given, changed):
        raise ForgeError(
            f"{run.path} is being trained with other settings:{changes}\nStop it, or choose a new {run.chosen_by}."
        )
