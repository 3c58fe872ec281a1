"""A live view of one or more runs. The kernel sends rows of the log, and dashboard.js draws them in the browser."""

from __future__ import annotations

import atexit
import base64
import json
import threading
import time
from collections.abc import Sequence
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ipywidgets
import traitlets
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from forge_lab.errors import ForgeError
from forge_lab.paths import user_path
from forge_lab.run_list import list_runs, runs_table
from forge_lab.runs import ALIVE, STAGE_2_DIR, Run
from forge_lab.widgets.display import Table, picture, png
from forge_lab.widgets.history import History, curves, panels, status_table

POLL_S = 0.5
BEAT_S = 1.0  # dashboard.js says that the view is no longer live when these beats stop
RECENT_ROWS = 32  # a frame holds fewer rows than this of each series; the earlier ones are sent once
# dashboard.css hides this, so it shows only where the widget cannot load.
_NO_VIEW = (
    '<div class="forge-no-view">No chart above? If the kernel has ended, run the cell again. In a Jupyter that '
    "run.sh did not start, run <code>./run.sh kernel</code> and reload the page.</div>"
)


class LiveState(ipywidgets.Widget):
    """The data that dashboard.js draws. It is all widget state, so a reloaded page gets the whole curve again."""

    # JSON: the table, the buttons, the panels, and each run's latest rows.
    frame = traitlets.Unicode().tag(sync=True)
    # The rows before those, as [run][series][row].
    older: Any = traitlets.List().tag(sync=True, to_json=lambda rows, _: json.dumps(rows))
    beat = traitlets.Int().tag(sync=True)
    choices = traitlets.Dict().tag(sync=True)  # the table of `compare_runs`, and each row's folder
    ticked: Any = traitlets.List().tag(sync=True)
    view_id = traitlets.Unicode().tag(sync=True)  # the model id of the `Charts` widget that draws this
    final: Any = traitlets.List().tag(sync=True)  # the outputs that replace the view


class Dashboard:
    """Follows runs from a thread, so that it stays live while a cell trains.

    `with Dashboard(run):` is live while its block runs, and then leaves a table and a picture that stay in the saved
    notebook. For runs in other processes, `show()` is live until `close()`, and `snapshot()` gives the picture
    alone. Outside a block, each live run has a stop button.

    Args:
        *run_dirs: Folders or names of runs. A ternary run's stage 2 is shown too, unless it has finished.
        stay_live: Stay live after the block, until the runs have ended.
    """

    def __init__(self, *run_dirs: str | Path, stay_live: bool = False) -> None:
        if not run_dirs:
            raise ForgeError("A dashboard needs at least one run directory.")
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._select(run_dirs)
        self._view: LiveState | None = None
        self._handles: list[DisplayHandle | None] = []  # None outside IPython
        self._thread: threading.Thread | None = None
        self._stay_live, self._in_block, self._lingering = stay_live, False, False
        self._stop_error = ""
        self._static = False  # shown without anywidget, so only `close` draws anything

    def __enter__(self) -> Dashboard:
        self._in_block = True
        self.show()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._in_block = False
        with self._lock:
            # Also after an error, because a detached run that has already started keeps training.
            if self._stay_live and self._view:
                self._refresh()
                self._lingering = bool(self._alive())
        if not self._lingering:
            self.close()

    def show(self) -> None:
        """Display the dashboard, and keep it up to date."""
        if self._thread:
            return
        if _can_be_live():
            self._start(LiveState(), {"text/plain": "A live view of training"}, below={"text/html": _NO_VIEW})
        else:
            self._static = True

    def close(self) -> None:
        """Stop following, and replace the live view with a table and a picture."""
        if self._static:
            self._static, curves = False, picture(self.figure())
            display(status_table(self._histories), curves)
        if not (self._thread and self._view):
            return
        self._halt()
        try:
            image = base64.b64encode(png(self.figure())).decode()
        finally:
            self._thread, self._lingering = None, False
            atexit.unregister(self._halt)
        table = status_table(self._histories)
        outputs = [
            {"text/html": table.html(), "text/plain": repr(table)},
            {"image/png": image, "text/plain": "The runs' curves"},
        ]
        for handle, output in zip(self._handles, outputs, strict=True):
            if handle:
                handle.update(output, raw=True)
        self._view.final = outputs

    def snapshot(self) -> None:
        """Display the runs as they stand now."""
        image = picture(self.figure())
        for run in (history.run for history in self._histories):
            if not run.exists():
                raise ForgeError(f"{run.path.resolve()} holds no run. Check the path or the name.")
        display(status_table(self._histories), image)

    def figure(self) -> Figure:
        """Read the runs, and plot their curves as they are now."""
        with self._lock:
            self._read()
            return curves(self._histories)

    def _select(self, sources: Sequence[str | Path]) -> None:
        """Follow these runs from now on."""
        with self._lock:
            self._histories = [History(source) for source in sources]

    def _start(self, view: LiveState, fallback: dict[str, str], below: dict[str, str] | None = None) -> None:
        """Display `view` and start the thread. `fallback` is for viewers without widgets; `below` goes under it."""
        from forge_lab.widgets.frontend import Charts

        self._view = view
        view.on_msg(lambda _view, message, _buffers: self._stop(message["stop"]))
        self._refresh()
        charts = Charts(view)
        view.view_id, live = charts.model_id, charts._repr_mimebundle_()[0] | fallback
        self._handles = [display(data, raw=True, display_id=True) for data in (live, below) if data]
        self._closing.clear()
        self._thread = threading.Thread(target=self._follow, name="forge_lab dashboard", daemon=True)
        self._thread.start()
        atexit.register(self._halt)  # a thread that is drawing when Python exits aborts the process

    def _halt(self) -> None:
        """End the thread, and wait for it unless this is that thread."""
        self._closing.set()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _follow(self) -> None:
        """The thread's loop. After a block with `stay_live`, it closes the view when the last run has ended."""
        while not self._closing.wait(POLL_S):
            self._refresh()
            if self._lingering and not self._alive():
                self.close()

    def _read(self) -> None:
        """Read each run's status and new rows from disk."""
        for history in list(self._histories):
            history.refresh()
            self._add_stage_2(history)

    def _add_stage_2(self, first: History) -> None:
        """Follow the stage 2 inside a ternary run's folder too, unless it had finished before we saw it."""
        path = first.run.path / STAGE_2_DIR
        if not path.is_dir() or any(history.run.path == path for history in self._histories):
            return
        if Run(path).status()["state"] != "finished" or first.status["state"] == "new":
            self._histories.append(second := History(path))
            second.refresh()
            if first.status["state"] == "new":  # the folder holds nothing else
                self._histories.remove(first)

    def _alive(self) -> list[History]:
        return [history for history in self._histories if history.status["state"] in ALIVE]

    def _refresh(self) -> None:
        """Send the browser what has changed."""
        with self._lock:
            assert self._view
            try:
                self._read()
                table = status_table(self._histories, preparing=self._in_block).html()
            except (ForgeError, OSError) as error:  # say so, and try again: the disk may come back
                table = escape(str(error))
            older, runs = [], []
            for history in self._histories:
                earlier, recent = zip(*(_split(series.rows()) for series in history.series), strict=True)
                older.append(earlier)
                runs.append({"name": history.name, "recent": recent})
            frame = {
                "table": (table if self._histories else "") + escape(self._stop_error),
                # A click may not arrive while a cell runs. There, the interrupt is the stop button.
                "buttons": [] if self._in_block else [_stop_button(history) for history in self._alive()],
                "panels": list(panels(self._histories).items()),
                "runs": runs,
            }
            with self._view.hold_sync():
                self._view.older, self._view.frame = older, json.dumps(frame)
                self._view.beat = int(time.monotonic() / BEAT_S)

    def _stop(self, path: str) -> None:
        """Answer a stop button: ask the live run in the folder `path` to save and stop."""
        try:
            for history in self._alive():
                if str(history.run.path) == path:
                    history.run.request_stop()
        except OSError as error:  # raised from here, it would go to a log that nobody reads
            self._stop_error = f"Cannot stop the run: {error}"


_comparisons: dict[Path, Dashboard] = {}


def compare_runs(folder: str | Path, *ticked: str | Path) -> None:
    """List the runs under `folder`, and overlay the curves of those that are ticked.

    Args:
        folder: Any folder that holds runs, at any depth.
        *ticked: Folders or names of the runs to tick at first.
    """
    folder = user_path(folder).resolve()
    entries = list_runs(folder) if folder.exists() else []
    table = Table(*runs_table(entries, folder), [] if entries else [f"{folder} holds no run."])
    paths = [str(History(source).run.path.resolve()) for source in ticked]
    if not _can_be_live():
        display(table, *([picture(Dashboard(*paths).figure())] if paths else []))
        return
    view = LiveState(
        choices={"table": table.html(), "paths": [entry["path"] for entry in entries]}, ticked=paths
    )
    if earlier := _comparisons.pop(folder, None):  # or each run of the cell would leave another thread
        earlier._halt()
    _comparisons[folder] = dashboard = Dashboard(folder)
    dashboard._select(view.ticked)
    view.observe(lambda change: dashboard._select(change.new), "ticked")
    dashboard._start(view, {"text/html": table.html(), "text/plain": repr(table)})


def _can_be_live() -> bool:
    """Return whether anywidget is installed, which it may not be for a batch job. If it is not, print that."""
    if not (found := find_spec("anywidget")):
        print("This view is not live, because anywidget is not installed (`pip install anywidget`).")
    return found is not None


def _split(rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Split a series into a long start that rarely changes and a short end, so that most updates stay small."""
    cut = max(len(rows) - 1, 0) // RECENT_ROWS * RECENT_ROWS
    return rows[:cut], rows[cut:]


def _stop_button(history: History) -> dict[str, Any]:
    """Describe a run's stop button for dashboard.js."""
    asked = history.run.stop_path.exists()
    label = f"{'Stopping' if asked else 'Stop'} {history.name}"
    return {"label": label, "path": str(history.run.path), "disabled": asked}
