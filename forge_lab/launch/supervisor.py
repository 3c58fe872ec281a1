"""The supervisor process of a launched job: it starts the ranks, forwards a stop, and records how they ended."""

import os
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from forge_lab.errors import ForgeError
from forge_lab.launch.rank import ERROR
from forge_lab.launch.torchrun import root_cause, run_ranks
from forge_lab.runs import ALIVE, HEARTBEAT_S, Run, describe_error, has_exited, this_process
from forge_lab.storage import read_json, write_json

POLL_S = 0.25
SAVE_S = 600.0  # how long the ranks may take to save once nobody waits for them


class Supervisor:
    """Runs the job in a run's launch.json, and keeps that file's state and heartbeat up to date."""

    def __init__(self, run: Run) -> None:
        self._run, self._launch = run, read_json(run.launch_path)
        self._signals: set[int] = set()

    def daemonize(self) -> None:
        """Fork and let the parent exit, so that killing the starter's process tree does not reach the supervisor."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda received, _frame: self._signals.add(received))
        ready, announce = os.pipe()
        if os.fork():
            os.close(announce)
            os._exit(0 if os.read(ready, 1) else 1)
        self._publish(process=this_process())
        os.write(announce, b".")

    def supervise(self) -> None:
        """Wait for any earlier run, run the ranks, and record how the job ended."""
        try:
            ending = self._train() if self._wait_in_queue() else {"state": "stopped"}
        except Exception as error:
            ending = {"state": "failed", **describe_error(error)}
        with suppress(OSError, ForgeError):
            if self._is_current():
                self._run.job_path.unlink(missing_ok=True)
        self._publish(**ending)
        if "error" in ending:
            print(ERROR + ending["error"], ending.get("traceback") or "", sep="\n", end="", flush=True)

    def _wait_in_queue(self) -> bool:
        """Wait for the run that this one is queued after, if any. Return whether to go on and train."""
        if "after" not in self._launch:
            return True
        while (state := Run(self._launch["after"]).status()["state"]) in ALIVE:
            if self._should_stop() or not self._is_current():
                return False
            self._heartbeat()
            time.sleep(POLL_S)
        return state == "finished"

    def _train(self) -> dict[str, Any]:
        """Run the ranks until they exit, forwarding any stop request. Return the final state for launch.json."""
        self._publish(state="running")
        nproc, ended_by_us, abandoned_s = self._launch["nproc"], False, 0.0
        with tempfile.TemporaryDirectory(prefix="forge_lab_") as scratch, ThreadPoolExecutor(1) as thread:
            ranks = thread.submit(run_ranks, self._run.path, nproc, Path(scratch))
            while not wait([ranks], POLL_S).done:
                abandoned_s = abandoned_s + POLL_S if self._is_abandoned() else 0
                patience = SAVE_S
                with suppress(OSError, ForgeError):  # a disk error may be temporary, so keep supervising
                    self._heartbeat()
                    # A running trainer reads the stop request itself. One that is still starting has nothing to save.
                    if self._should_stop() and self._run.status()["state"] == "starting":
                        ended_by_us, patience = _signal_ranks(signal.SIGTERM) or ended_by_us, 0
                    elif not self._is_current():  # the folder is gone, so no request can reach the ranks
                        patience = 0
                if signal.SIGQUIT in self._signals or abandoned_s > patience:
                    ended_by_us = _signal_ranks(signal.SIGKILL) or ended_by_us
        if not (failures := ranks.result()):
            return {"state": "ended"}
        if any(failure.recorded.get("terminated") for failure in failures.values()):  # every rank has saved
            return {"state": "ended", "terminated": not ended_by_us}
        return {"state": "stopped"} if ended_by_us else {"state": "failed", **root_cause(failures, nproc)}

    def _should_stop(self) -> bool:
        """Return whether to stop. A signal requests a stop, as does the death of an attached job's starter."""
        if (self._signals or self._is_abandoned()) and self._is_current():
            self._run.request_stop()
        return self._run.stop_path.exists() and self._is_current()

    def _is_abandoned(self) -> bool:
        """Return whether the starter of a job that is not detached has died."""
        return not self._launch["detach"] and has_exited(self._launch["starter"])

    def _is_current(self) -> bool:
        """Return whether launch.json is still ours. Another launch may replace it once the lock is released."""
        return (self._run.launch() or {}).get("id") == self._launch["id"]

    def _heartbeat(self) -> None:
        """Write a heartbeat if one is due."""
        if time.time() - self._launch["heartbeat"] > HEARTBEAT_S:
            self._publish()

    def _publish(self, **changes: Any) -> None:
        """Write `changes` and a fresh heartbeat to launch.json."""
        self._launch |= {**changes, "heartbeat": time.time()}
        with suppress(OSError):
            if self._is_current():
                write_json(self._run.launch_path, self._launch)


def _signal_ranks(number: signal.Signals) -> bool:
    """Send a signal to every rank. Return False if none has started yet."""
    ranks = psutil.Process().children()
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)
    return bool(ranks)


def main() -> None:
    """Supervise the run whose folder is the argument."""
    supervisor = Supervisor(Run(sys.argv[1]))
    supervisor.daemonize()
    supervisor.supervise()
