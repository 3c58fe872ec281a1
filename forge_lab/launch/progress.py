"""Showing the progress of a run that trains in another process."""

import json
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from forge_lab.errors import ForgeError
from forge_lab.runs import Run, goal_of
from forge_lab.storage import is_number

POLL_S = 0.25
LINE_EVERY_S = 30.0


class ProgressDisplay:
    """Shows a run's progress: a bar on a terminal, or elsewhere a line every `LINE_EVERY_S` if `lines` is set."""

    def __init__(self, run: Run, *, lines: bool) -> None:
        self._run, self._lines = run, lines
        self._bar: tqdm | None = None
        self._printed_at = -LINE_EVERY_S
        self._printed = ""

    def update(self) -> bool:
        """Read the run's status and show it. Returns whether the run is still training."""
        status = self._run.status()
        running = status["state"] == "running"
        if self._bar is None and not running:
            return False
        goal = goal_of(settings := self._run.settings())
        rows = [row for row in self._run.last_rows() if is_number(row.get(goal))]
        row = rows[-1] if rows else {}
        step, value = max(status.get("step", 0), row.get("step", 0)), row.get(goal)
        stop, name = settings.get("max_steps"), self._run.name
        name = name if name.isprintable() else repr(name)
        if self._bar is None:
            self._bar = tqdm(desc=name, total=stop, initial=step, unit="step", disable=None)
        detail = "compiling" if status.get("compiling") else "" if value is None else f"{goal} {value:.3f}"
        if not self._bar.disable:
            self._bar.set_postfix_str(detail, refresh=False)
            if not self._bar.update(step - self._bar.n):
                self._bar.refresh()
        elif self._lines and detail and (not running or time.monotonic() > self._printed_at + LINE_EVERY_S):
            line = f"{name}: step {step:,}" + (f" of {stop:,}" if stop else "") + f", {detail}"
            if line != self._printed:
                print(line, file=sys.stderr, flush=True)
                self._printed, self._printed_at = line, time.monotonic()
        return running

    def close(self) -> None:
        """Show the final state and close the bar."""
        if self._bar is not None:
            with suppress(ForgeError, OSError):
                self.update()
            self._bar.close()


@contextmanager
def show_started_runs(listing: Path) -> Iterator[None]:
    """Show, from a thread, the progress of each run whose folder a trainer appends to the file `listing`."""
    listing.touch()
    done = threading.Event()

    def follow() -> None:
        progress = None
        with listing.open("rb") as started:
            while not done.wait(POLL_S):
                with suppress(ForgeError, OSError):  # the trainer reports its own errors
                    if progress and not progress.update():
                        progress.close()
                        progress = None
                    if progress is None and (line := started.readline()):
                        progress = ProgressDisplay(Run(json.loads(line)), lines=True)
        if progress:
            progress.close()

    thread = threading.Thread(target=follow, name="forge_lab progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
