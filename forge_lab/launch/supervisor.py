"""The supervisor process of a launched job: it starts the ranks, forwards a stop, and records how they ended."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from forge_lab.errors import ForgeError
from forge_lab.interpreter import python_command
from forge_lab.launch.rank import ERROR, ERROR_VARIABLE, close_job_file
from forge_lab.runs import ALIVE, HEARTBEAT_S, Run, describe_error, has_exited, this_process
from forge_lab.storage import read_json, write_json

POLL_S = 0.25
SAVE_S = 600.0  # how long the ranks may take to save once nobody waits for them
LOOPBACK = "127.0.0.1"


class Failure(NamedTuple):
    """How one rank failed."""

    exit_status: int  # negative for a signal
    recorded: Mapping[str, Any]  # the content of the rank's error file, or empty


def main() -> None:
    """Supervise the run whose folder is the argument. The standard input is the job, which the ranks inherit."""
    supervisor = Supervisor(Run(sys.argv[1]))
    supervisor.daemonize()
    supervisor.supervise()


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
        self._publish(**ending)
        if "error" in ending:
            print(ERROR + ending["error"], ending.get("traceback") or "", sep="\n", end="", flush=True)

    def _wait_in_queue(self) -> bool:
        """Wait for the run that this one is queued after, if any. Return whether to go on and train."""
        if "queue" in self._launch:
            return self._wait_for_card()
        if "after" not in self._launch:
            return True
        while (state := Run(self._launch["after"]).status()["state"]) in ALIVE:
            if self._should_stop() or not self._is_current():
                return False
            self._heartbeat()
            time.sleep(POLL_S)
        return state == "finished"

    def _wait_for_card(self) -> bool:
        """Wait until the earlier runs of the queue have begun and a card is free, and take it. False after a stop.

        Only the first waiting run chooses a card, so no two take the same one.
        """
        queue = self._launch["queue"]
        earlier = [Run(path) for path in queue["after"]]
        while not self._should_stop() and self._is_current():
            if free := _free_cards(earlier, queue["cards"]):
                self._publish(state="running", queue=queue | {"card": free[0], "after": []})
                if free[0]:
                    names = {"CUDA_VISIBLE_DEVICES", *(os.environ.keys() & {"HIP_VISIBLE_DEVICES"})}
                    os.environ.update(dict.fromkeys(names, free[0]))
                return True
            self._heartbeat()
            time.sleep(POLL_S)
        return False

    def _train(self) -> dict[str, Any]:
        """Run the ranks until they exit, forwarding any stop request. Return the final state for launch.json."""
        self._publish(state="running")
        nproc, ended_by_us, abandoned_s = self._launch["nproc"], False, 0.0
        with ThreadPoolExecutor(1) as thread:
            ranks = thread.submit(_run_ranks, nproc)
            while not wait([ranks], POLL_S).done:
                abandoned_s = abandoned_s + POLL_S if self._is_abandoned() else 0
                patience = SAVE_S
                with suppress(OSError, ForgeError):  # a disk error may be temporary, so keep supervising
                    self._heartbeat()
                    should_stop, status = self._should_stop(), self._run.status()
                    if status.get("launch") == self._launch["id"]:  # every rank has read the job
                        close_job_file()
                    # A running trainer reads the stop request itself. One that is still starting has nothing to save.
                    if should_stop and status["state"] == "starting":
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
        """Return whether to stop. A signal or a stop of the queue requests it, as does an attached starter's death."""
        all_stop = "queue" in self._launch and Path(self._launch["queue"]["stop"]).exists()
        if (self._signals or all_stop or self._is_abandoned()) and self._is_current():
            self._run.request_stop()
        return self._run.stop_path.exists() and self._is_current()

    def _is_abandoned(self) -> bool:
        """Return whether the starter of a job that is not detached has died."""
        return not self._launch["detach"] and has_exited(self._launch["starter"])

    def _is_current(self) -> bool:
        """Return whether launch.json is still ours. Another launch may replace it once the lock is released."""
        return self._run.launch(self._launch["id"]) is not None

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


def _free_cards(earlier: list[Run], cards: list[str]) -> list[str]:
    """Return the cards that the `earlier` runs of a queue leave free. There are none while one of those waits."""
    taken = set()
    for run in reversed(earlier.copy()):
        launch: dict[str, Any] = {"state": "ended"}
        with suppress(ForgeError, OSError):  # one damaged run must not hold up the others
            launch = run.launch() or launch
        if launch["state"] not in ALIVE:
            earlier.remove(run)  # if it is started again, it is behind this run
        elif launch["state"] == "waiting":
            return []
        else:
            taken |= set(launch.get("queue", {}).get("card", "").split(","))
    return [card for card in cards if taken.isdisjoint(card.split(","))]


def _signal_ranks(number: signal.Signals) -> bool:
    """Send a signal to every rank. Return False if none has started yet."""
    ranks = psutil.Process().children()
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)
    return bool(ranks)


def _run_ranks(nproc: int) -> dict[int, Failure]:
    """Run the job on `nproc` ranks, and return the failed ranks in the order in which they were seen to fail.

    Call it off the main thread, so that torchrun installs no signal handlers.
    """
    command = python_command("forge_lab.launch.rank:main")
    with tempfile.TemporaryDirectory(prefix="forge_lab_") as scratch:
        if nproc > 1:
            return _torchrun(command, nproc, scratch)
        error_file = Path(scratch, "error.json")
        status = subprocess.call(command, env=os.environ | {ERROR_VARIABLE: str(error_file)})
        return {0: Failure(status, read_json(error_file) if error_file.exists() else {})} if status else {}


def _torchrun(command: list[str], nproc: int, scratch: str) -> dict[int, Failure]:
    """Run `command` on `nproc` ranks that meet on the loopback interface. Return the failed ranks."""
    import torch
    from torch.distributed import TCPStore
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable()  # torchrun's report of a failure is many screens long
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // nproc, 1)))
    # torchrun's own store would listen on every interface. Start a loopback-only store first, which it reuses.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.9",  # before 2.9, the libuv server cannot adopt a socket
    )
    flags = [f"--nproc-per-node={nproc}", f"--master-addr={LOOPBACK}", f"--master-port={store.port}"]
    flags += [f"--local-addr={LOOPBACK}", f"--log-dir={scratch}", "--no-python"]
    try:
        # torchrun substitutes `${local_rank}` in arguments, so escape each `$` as `$$`.
        torchrun.run(torchrun.parse_args([*flags, *(word.replace("$", "$$") for word in command)]))
    except ChildFailedError as error:
        return {rank: Failure(each.exitcode, each.error_file_data) for rank, each in error.failures.items()}
    return {}


def root_cause(failures: Mapping[int, Failure], nproc: int) -> dict[str, Any]:
    """Return the `error` and any `traceback` of the rank that failed first, not of those that lost it as a peer."""

    def suspicion(rank: int) -> int:
        status, recorded = failures[rank]
        if "error" in recorded:
            return 1 if recorded["follows"] else 3
        return 0 if status == -signal.SIGTERM else 2  # torchrun ends the others with SIGTERM

    rank = max(failures, key=suspicion)
    status, recorded = failures[rank]
    who = f"Rank {rank}" if nproc > 1 else "The trainer"
    if "error" in recorded:
        named = f"{who}: " if nproc > 1 and "traceback" in recorded else ""
        return {"error": named + recorded["error"], "traceback": recorded.get("traceback")}
    if status >= 0:
        return {"error": f"{who} exited with status {status}. See the end of output.log."}
    hint = ", which the system sends when memory runs out" if -status == signal.SIGKILL else ""
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return {"error": f"{who} was killed by {name}{hint}. Resume the run from its last checkpoint."}
