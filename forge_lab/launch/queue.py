"""Training several runs that share out the machine's GPUs, whatever becomes of each.

Every run is launched at once. Its supervisor waits for its turn and for a free card, so no process leads the queue.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from forge_lab.errors import ForgeError, TerminatedError
from forge_lab.hardware import pick_device
from forge_lab.hardware.gpus import query_torch
from forge_lab.hardware.system import read_system
from forge_lab.launch.progress import POLL_S, ProgressDisplay
from forge_lab.launch.trainers import kill, start
from forge_lab.runs import ALIVE, Run, run_of, runs_under
from forge_lab.settings import LaunchSettings, TrainSettings
from forge_lab.storage import lock_folder
from forge_lab.training.trainer import deferred_signals

Queued = tuple[Callable[[Any], object], TrainSettings]  # a job, and its settings
SUPERVISOR_BYTES = 25e6


def cards_for(device: str, nproc: int) -> list[str]:
    """Return a `CUDA_VISIBLE_DEVICES` for each run that can train at once. A CPU trains one, with ""."""
    if pick_device(device).type != "cuda":
        return [""]
    view = query_torch(read_system())
    in_force = "HIP" if view.build == "rocm" and "HIP_VISIBLE_DEVICES" in os.environ else "CUDA"
    visible = os.environ.get(f"{in_force}_VISIBLE_DEVICES", "").replace(",", " ").split()
    names = [visible[index] if visible else str(index) for index in view.cards or [view.current]]
    if nproc > len(names):
        raise ForgeError(f"{nproc} processes need a GPU each, and torch sees {len(names)}. Lower nproc.")
    return [",".join(names[first : first + nproc]) for first in range(0, len(names) - nproc + 1, nproc)]


def run_queue(folder: Path, jobs: Sequence[Queued], how: LaunchSettings, cards: Sequence[str]) -> None:
    """Launch runs whose folders are in `folder`, behind any that are alive there.

    Without `how.detach`, wait until all have ended. An interrupt or SIGTERM then saves and stops them, and is raised.
    """
    if (needed := len(jobs) * SUPERVISOR_BYTES) > psutil.virtual_memory().available / 2:
        raise ForgeError(
            f"{len(jobs):,} waiting runs would hold {needed / 1e9:.1f} GB of memory. Sweep a part of the grid, "
            "and add the rest to the same run_dir later."
        )
    for run in (run_of(settings) for _, settings in jobs):  # one that is about to end must be started again
        while _is_alive(run) and (run.stop_path.exists() or run.status()["state"] not in ALIVE):
            time.sleep(POLL_S)
    with deferred_signals() as signals:
        with lock_folder(folder):
            Run(folder).stop_path.unlink(missing_ok=True)
            runs = [run for run in runs_under(folder) if _is_alive(run)]
            for job, settings in jobs:
                if not (signals or _is_alive(run := run_of(settings))):
                    queue = {
                        "after": [str(each.path.resolve()) for each in runs],
                        "cards": list(cards),
                        "stop": str(Run(folder).stop_path),
                    }
                    start(job, settings, how, {"state": "waiting", "queue": queue})
                    runs.append(run)
        if signals or not how.detach:
            _wait(folder, [run_of(settings) for _, settings in jobs], signals)
    stopped = f"The runs in {folder} are saved. Give the same sweep again to continue them."
    if signal.SIGTERM in signals:
        raise TerminatedError(f"Terminated. {stopped}")
    if signals:
        print(stopped, file=sys.stderr)
        raise KeyboardInterrupt


def _wait(folder: Path, runs: list[Run], signals: list[signal.Signals]) -> None:
    """Show each run's progress and its end. Once `signals` is not empty, ask them all to stop."""
    alive = {run: ProgressDisplay(run, lines=False) for run in runs}
    try:
        while alive:
            if signals:
                Run(folder).request_stop()
            for run in list(alive):
                if _is_alive(run):
                    alive[run].update()
                    continue
                alive.pop(run).close()
                with suppress(ForgeError, OSError):  # the table shows a damaged run
                    state = run.outcome_state(run.status())
                    tqdm.write(
                        f"{len(runs) - len(alive)} of {len(runs)}: {run.path.relative_to(folder)} {state}",
                        sys.stderr,
                    )
            time.sleep(POLL_S)
    except KeyboardInterrupt:  # a second Ctrl-C
        for run in alive:
            kill(run)
        raise


def _is_alive(run: Run) -> bool:
    """Return whether a run's trainer or its supervisor is alive."""
    with suppress(ForgeError, OSError):
        return any(state["state"] in ALIVE for state in (run.status(), run.launch() or {"state": "ended"}))
    return False
