"""Running a job's ranks until they exit, and finding which of them caused a failure."""

import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab.interpreter import python_command
from forge_lab.launch.rank import ERROR_VARIABLE
from forge_lab.storage import read_json

LOOPBACK = "127.0.0.1"


class Failure(NamedTuple):
    """How one rank failed."""

    exit_status: int  # negative for a signal
    recorded: Mapping[str, Any]  # the content of the rank's error file, or empty


def run_ranks(run_dir: Path, nproc: int, scratch: Path) -> dict[int, Failure]:
    """Run the job in `run_dir` on `nproc` ranks, and return the failed ranks in the order they were seen to fail.

    Call it off the main thread, so that torchrun installs no signal handlers. Error files go into `scratch`.
    """
    command = [*python_command("forge_lab.launch.rank:main"), str(run_dir)]
    if nproc > 1:
        return _torchrun(command, nproc, scratch)
    error_file = scratch / "error.json"
    status = subprocess.call(command, env=os.environ | {ERROR_VARIABLE: str(error_file)})
    return {0: Failure(status, read_json(error_file) if error_file.exists() else {})} if status else {}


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


def _torchrun(command: list[str], nproc: int, scratch: Path) -> dict[int, Failure]:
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
