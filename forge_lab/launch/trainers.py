"""Starting a trainer in new processes: one for each GPU, or in the background.

The calling process (the "starter") writes the job into the run directory and starts a supervisor, which starts the
ranks. From then on they communicate only through files in that directory.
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
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from forge_lab.checksums import read_state
from forge_lab.errors import ForgeError, TerminatedError, differences
from forge_lab.interpreter import python_command
from forge_lab.keys import storable
from forge_lab.launch.progress import Progress
from forge_lab.launch.rank import ERROR, SECRET_VARIABLE, WARNING, as_rank, describe_job, save_job
from forge_lab.runs import ALIVE, LAUNCH_VARIABLE, Run, checkpoint_step, refuse_if_launched, this_process
from forge_lab.settings import LaunchSettings, TrainSettings
from forge_lab.storage import lock_folder, write_json

if TYPE_CHECKING:
    from forge_lab.training import FitResult

logger = logging.getLogger(__name__)
T = TypeVar("T", bound=TrainSettings)
POLL_S = 0.1


def run_job(job: Callable[[T], FitResult], settings: T, how: LaunchSettings) -> FitResult | None:
    """Call `job(settings)` where `how` says: in this process by default, and otherwise through `launch`.

    In a process that torchrun started, it joins the other ranks. Only a launched job can return None.
    """
    if not how.in_process:
        return launch(job, settings, how)
    with as_rank(settings.device):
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
        job: The function that trains. One that cannot be imported, such as a notebook's, is pickled with the
            objects that it uses.
        settings: Passed to `job`. `run_dir` must be set.
        how: The number of processes, and whether to detach.
        after: Another run's folder. If that run is alive, this one waits, and starts only if that one finishes.
        attach: With `how.detach`, return None if the run is already alive with these settings. Otherwise a live run
            is refused.
    """
    if settings.run_dir is None:
        raise ForgeError("There is no run_dir. Name a folder for the run's log and checkpoints.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ForgeError("torchrun has started the processes already. Leave out nproc and detach.")
    run, described = Run(settings.run_dir), describe_job(job, settings)
    if how.detach and attach and run.status()["state"] in ALIVE:
        _check_same_job(run, described["settings"])
        return None
    request = {"job": described, "nproc": how.nproc, "detach": how.detach, "state": "running"}
    if after and Run(after).status()["state"] in ALIVE:
        request |= {"state": "waiting", "after": str(Run(after).path.resolve())}
    _release_gpu_memory()
    if how.detach:
        _Launcher(run, request, job).wait_for_start()
        return outcome(run.path)

    from forge_lab.training.signals import deferred_signals

    with deferred_signals() as signals:
        _Launcher(run, request, job).wait_for_end(signals)
    result = outcome(run.path)
    if signal.SIGTERM in signals or (run.launch() or {}).get("terminated"):
        saved = f" Step {result.step} is saved in {run.path}: resume from it." if result else ""
        raise TerminatedError(f"Terminated.{saved}")
    return replace(result, interrupted=bool(signals)) if result else None


def outcome(run_dir: str | Path | None) -> FitResult | None:
    """Return the result of the run in `run_dir`. None if it is alive or saved nothing; raise if it failed."""
    run = Run(str(run_dir))
    status = run.status()
    if status["state"] in ("failed", "dead"):
        raise _failure(run, status)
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


class _Launcher:
    """One launch, seen from the process that starts it: writes launch.json, starts the supervisor, and waits."""

    def __init__(self, run: Run, request: Mapping[str, Any], job: Callable[..., object]) -> None:
        self._run, self._id = run, uuid.uuid4().hex
        status = run.status()
        # A POSIX lock does not exclude the process that holds it.
        if status["state"] == "running" and status.get("process") == this_process():
            raise ForgeError(
                f"This process is training in {run.path}. Stop that, or choose a new {run.chosen_by}."
            )
        given = request["job"]["settings"]
        stored = storable(given)
        secret = json.dumps({name: value for name, value in given.items() if value != stored[name]})
        request = {**request, "job": request["job"] | {"settings": stored}}
        with lock_folder(run.path):
            refuse_if_launched(run)
            if request["job"]["function"] is None:
                save_job(job, run)
            run.stop_path.unlink(missing_ok=True)
            with run.output_path.open("ab") as output:
                self._output_offset = output.tell()
                own = {"id": self._id, "starter": this_process(), "process": this_process()}
                own["run_dir"] = str(run.path.resolve())
                write_json(
                    run.launch_path,
                    {**request, **own, "output_from": self._output_offset, "heartbeat": time.time()},
                )
                # The supervisor forks and its parent exits at once, so it is neither our child nor in our session.
                command = python_command("forge_lab.launch.supervisor:main", private=[run.path], tied=False)
                began = subprocess.run(
                    [*command, str(run.path.resolve())],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=os.environ | {LAUNCH_VARIABLE: self._id, SECRET_VARIABLE: secret},
                    start_new_session=True,
                )
            if began.returncode:
                printed = run.last_output()
                run.launch_path.unlink()
                raise ForgeError(f"{sys.executable} cannot start forge_lab. Install it there.\n{printed}")

    def wait_for_start(self) -> None:
        """Wait until training has begun. For a run with no step left, wait for its end, so that it has a result."""
        while self._state() in ALIVE:
            status = self._run.status()
            if status["state"] not in ("starting", "running"):
                return
            if status["state"] == "running" and status["step"] < (self._stop_step() or math.inf):
                return
            time.sleep(POLL_S)

    def wait_for_end(self, signals: list[signal.Signals]) -> None:
        """Show progress until the run ends, and request a stop once `signals` is not empty.

        The request is a file, because torchrun would give a signalled rank only 30 s to save.
        """
        progress = Progress(self._run, lines=False)
        try:
            while self._state() in ALIVE:
                if signals:
                    self._run.request_stop()
                progress.update()
                time.sleep(POLL_S)
        except KeyboardInterrupt:  # a second Ctrl-C: kill the ranks without saving
            if (launch := self._run.launch()) and launch["id"] == self._id and launch["state"] in ALIVE:
                with suppress(ProcessLookupError):
                    os.kill(launch["process"]["pid"], signal.SIGQUIT)
            raise
        finally:
            progress.close()

    def _stop_step(self) -> int | None:
        return (self._run.record() or {})["settings"]["max_steps"]

    def _state(self) -> str:
        """Return the launch's state. Also logs what the trainer has printed, and raises its error."""
        launch = self._run.launch()
        if launch is None or launch["id"] != self._id:  # a later launch has taken over the folder
            return "ended"
        self._forward_output()
        if launch["state"] == "dead":  # the supervisor died, so stop the ranks that it left
            self._run.request_stop()
        if launch["state"] in ("failed", "dead"):
            raise _failure(self._run, launch)
        return launch["state"]

    def _forward_output(self) -> None:
        """Log the lines that the trainer has printed since the last call, up to its error message."""
        with self._run.output_path.open("rb") as output:
            output.seek(self._output_offset)
            for line in output:
                text = line.decode(errors="replace")
                if not text.endswith("\n") or text.startswith(ERROR):
                    return
                self._output_offset += len(line)
                logger.log(logging.WARNING if text.startswith(WARNING) else logging.INFO, "%s", text.rstrip())


def _release_gpu_memory() -> None:
    """Free the GPU memory that this process has cached, because the first rank needs that GPU."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        from forge_lab.training.memory import release_memory

        release_memory()


def _failure(run: Run, status: Mapping[str, Any]) -> ForgeError:
    """Make the error to raise for a failed or dead run, saying where its traceback is."""
    error = status.get("error") or f"The trainer of {run.path} died. Resume it from its last checkpoint."
    where = run.output_path if run.launch() else run.status_path
    hint = f"\nThe traceback is in {where}." if status.get("traceback") else ""
    return ForgeError(error.removeprefix("ForgeError: ") + hint)


def _check_same_job(run: Run, now: Mapping[str, Any]) -> None:
    """Raise `ForgeError` if the settings `now` differ from those of the live run, as given or as resolved."""
    record = run.record() or {"settings": {}, "planned": []}
    settled = record["settings"]
    # An unset schedule stands for the one that the trainer planned.
    now = {name: value for name, value in now.items() if value is not None or name not in record["planned"]}
    given = (run.launch() or {}).get("job", {}).get("settings", {})
    changed = {name: value for name, value in now.items() if name not in settled or settled[name] != value}
    if changes := differences(settled | given, changed):
        raise ForgeError(
            f"{run.path} is being trained with other settings:{changes}\nStop it, or choose a new {run.chosen_by}."
        )
