"""A live view of one or more run directories."""

from __future__ import annotations

import threading
import time
from html import escape
from pathlib import Path

import ipywidgets
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from forge_lab.errors import ForgeError
from forge_lab.runs import Run
from forge_lab.widgets.display import picture, png
from forge_lab.widgets.history import History
from forge_lab.widgets.training_view import curves, status_table

POLL_S = 1.0
DRAWING_SHARE = 0.03  # of the time at most: drawing holds the interpreter, which the trainer needs too


class Dashboard:
    """Follows runs from a thread, because a busy cell starves everything else. It only reads their folders.

    `with Dashboard(run_dir):` is live while its block runs, and then leaves a table and a picture that stay
    in the saved notebook. For runs in other processes, `show()` is live until `close()`, and `snapshot()`
    gives the picture alone.
    """

    def __init__(self, *run_dirs: str | Path) -> None:
        if not run_dirs:
            raise ForgeError("A dashboard needs at least one run directory.")
        self._histories = [History(Run(run_dir)) for run_dir in run_dirs]
        self._table = ipywidgets.HTML()
        self._image = ipywidgets.Image(format="png", layout={"max_width": "100%", "width": "1056px"})
        self._handles: list[DisplayHandle] = []
        self._thread: threading.Thread | None = None
        self._closing, self._lock = threading.Event(), threading.RLock()
        self._stale, self._next_frame = True, 0.0

    def __enter__(self) -> Dashboard:
        self.show()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def show(self) -> None:
        """Display the dashboard, and keep it up to date."""
        if self._thread:
            return
        self._refresh()
        self._handles = [display(widget, display_id=True) for widget in (self._table, self._image)]
        self._closing.clear()
        self._thread = threading.Thread(target=self._follow, name="forge_lab dashboard", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop following, and put the last state in the widgets' place."""
        if not self._thread:
            return
        self._closing.set()
        self._thread.join()
        self._thread = None
        image = picture(self.figure())
        for handle, still in zip(self._handles, (status_table(self._histories), image), strict=True):
            if handle:  # there is none outside IPython
                handle.update(still)

    def snapshot(self) -> None:
        """Display the runs as they stand now."""
        if missing := [history.run.path for history in self._histories if not history.run.record()]:
            raise ForgeError(f"{missing[0]} holds no run. Check the path.")
        image = picture(self.figure())
        display(status_table(self._histories), image)

    def figure(self) -> Figure:
        """The curves as they stand now."""
        with self._lock:
            self._read()
            return curves(self._histories)

    def _read(self) -> None:
        for history in self._histories:
            self._stale |= history.refresh()

    def _refresh(self) -> None:
        with self._lock:
            self._read()
            self._table.value = status_table(self._histories).html()
            if self._stale and time.monotonic() >= self._next_frame:
                began = time.thread_time()
                self._image.value, self._stale = png(curves(self._histories)), False
                self._next_frame = time.monotonic() + min((time.thread_time() - began) / DRAWING_SHARE, 10)

    def _follow(self) -> None:
        while not self._closing.wait(POLL_S):
            try:
                self._refresh()
            except (ForgeError, OSError) as error:  # say so, and try again: the disk may come back
                self._table.value = escape(str(error))
