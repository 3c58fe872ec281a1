"""A view of runs, which a thread keeps up to date. live.py has what it sends, and still.py what it saves."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from IPython import get_ipython
from IPython.display import DisplayHandle, display
from matplotlib.figure import Figure

from forge_lab.errors import ForgeError
from forge_lab.paths import user_path
from forge_lab.runs import ALIVE, STAGE_2_DIR, Run
from forge_lab.widgets.answers import recent_answers
from forge_lab.widgets.curves import curves
from forge_lab.widgets.display import Table, picture
from forge_lab.widgets.history import History, status_table, tell_apart
from forge_lab.widgets.listing import RunList
from forge_lab.widgets.live import LiveState
from forge_lab.widgets.reloads import answer_reloads
from forge_lab.widgets.still import bundle, busy_still, encode, still_of

POLL_S = 0.5
STILL_S = 60.0  # the saved picture of a live run is redrawn this often
_shown: set[Dashboard] = set()  # those whose threads are running


class Dashboard:
    """Follows runs from a thread, so that it stays live while a cell trains.

    `with Dashboard(run):` is live while its block runs, and then leaves a table and a picture that stay in the saved
    notebook. For runs in other processes, `show()` or a cell's last line is live until `close()`, and `snapshot()`
    gives the picture alone. Outside a block, each live run has a stop button.

    Args:
        *run_dirs: Folders or names of runs, or lists of them. A ternary run's stage 2 is shown too, unless it has
            finished.
        stay_live: Stay live after the block, until the runs have ended.
    """

    def __init__(self, *run_dirs: str | Path | Iterable[str | Path], stay_live: bool = False) -> None:
        if not (sources := _flatten(run_dirs)):
            raise ForgeError("A dashboard needs at least one run directory.")
        self._lock, self._closing = threading.RLock(), threading.Event()
        # Every run that was ever selected, so that it keeps its colour.
        self._known: dict[str | Path, History] = {}
        self._select(sources)
        self._list: RunList | None = None  # only in `compare_runs`
        self._pictured: object = None  # what the still shows
        self._cell_id = ""  # the cell that shows it, if the front end says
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

    def _ipython_display_(self) -> None:
        if self._thread or not _can_be_live():
            self.snapshot()
        else:
            self.show()

    def show(self) -> None:
        """Display the dashboard, and keep it up to date."""
        if self._thread:
            return
        if _can_be_live():
            self._start(LiveState())
        else:
            self._static = True

    def close(self) -> None:
        """Stop following, and replace the live view with a table and a picture."""
        if self._static:
            self._static, curves = False, picture(self.figure())
            display(*self._tables(), curves)
        if not (self._thread and self._view):
            return
        self._halt()
        try:
            image = encode(self.figure())
        finally:
            self._thread, self._lingering = None, False
        outputs = [bundle(self._tables()), {"image/png": image, "text/plain": "The runs' curves"}]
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
        display(*self._tables(), image)

    def figure(self) -> Figure:
        """Read the runs, and plot their curves as they are now."""
        with self._lock:
            self._read()
            return curves(self._histories)

    def _select(self, sources: Iterable[str | Path]) -> None:
        """Follow these runs from now on."""
        with self._lock:
            self._histories = [self._history(source) for source in dict.fromkeys(sources)]

    def _history(self, source: str | Path) -> History:
        if source not in self._known:
            self._known[source] = History(source)
            self._known[source].style = len(self._known) - 1
        return self._known[source]

    def _start(self, view: LiveState) -> None:
        """Display `view` with its still, and start the thread."""
        from forge_lab.widgets.frontend import Charts

        answer_reloads()
        if shell := get_ipython():
            shell.events.register("pre_run_cell", _halt_views_of)  # IPython keeps a callback only once
            self._cell_id = getattr(shell, "parent_header", {}).get("metadata", {}).get("cellId", "")
        self._view, self._handles, self._pictured = view, [], None
        view.on_msg(lambda _view, message, _buffers: self._answer(message))
        self._refresh()
        self._update_still()
        charts = Charts(view)
        view.view_id = charts.model_id
        live = charts._repr_mimebundle_()[0] | {"text/plain": "A live view of training"}
        self._handles = [display(data, raw=True, display_id=True) for data in (live, view.still)]
        self._closing.clear()
        self._thread = threading.Thread(target=self._follow, name="forge_lab dashboard", daemon=True)
        self._thread.start()
        _shown.add(self)

    def _halt(self) -> None:
        """End the thread, and wait for it unless this is that thread."""
        self._closing.set()
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()
        _shown.discard(self)

    def _follow(self) -> None:
        """The thread's loop. After a block with `stay_live`, it closes the view when the last run has ended."""
        while not self._closing.wait(POLL_S):
            self._refresh()
            if self._lingering and not self._alive():
                self.close()
            else:
                self._update_still()

    def _read(self) -> None:
        """Read each run's status and new rows from disk."""
        for history in list(self._histories):
            history.refresh()
            self._add_stage_2(history)
        listed = self._list.entries if self._list else []
        tell_apart(self._histories, {Path(entry["path"]): entry["name"] for entry in listed})
        if self._list:
            states = {str(history.run.path): history.state for history in self._histories}
            self._list.refresh(
                now=any(states.get(each["path"], each["state"]) != each["state"] for each in listed)
            )

    def _add_stage_2(self, first: History) -> None:
        """Follow the stage 2 inside a ternary run's folder too, unless it had finished before we saw it."""
        path = first.run.path / STAGE_2_DIR
        if not path.is_dir() or any(history.run.path == path for history in self._histories):
            return
        if Run(path).status()["state"] != "finished" or first.status["state"] == "new":
            self._histories.append(second := self._history(str(path)))
            second.refresh()
            if first.status["state"] == "new":  # the folder holds nothing else
                self._histories.remove(first)
                second.style = first.style

    def _alive(self) -> list[History]:
        return [history for history in self._histories if history.status["state"] in ALIVE]

    def _tables(self) -> list[Table]:
        """Return the tables that stand above the picture when the view is not live."""
        return [status_table(self._histories), *recent_answers(self._histories)]

    def _table(self) -> Table:
        """Tabulate the runs' latest figures. Under a list, leave out the state and the step, which that shows."""
        table = status_table(self._histories, preparing=self._in_block)
        if not self._list:
            return table
        header, *rows = ([row[0], *row[3:]] for row in (table.header, *table.rows))
        return replace(table, header=list(map(str, header)), rows=rows)

    def _refresh(self) -> None:
        """Send the browser what has changed."""
        with self._lock:
            assert self._view
            try:
                self._read()
                table = self._table().html()
            except (ForgeError, OSError) as error:  # say so, and try again: the disk may come back
                table = escape(str(error))
            # A click may not arrive while a cell runs. There, the interrupt is the stop button.
            stoppable = [] if self._in_block else self._alive()
            table = (table if self._histories else "") + escape(self._stop_error)
            with self._view.hold_sync():
                self._view.draw(self._histories, table, stoppable)
                self._view.choices = self._list.for_browser() if self._list else {}
                self._view.running_cell = self._cell_id if self._in_block else ""

    def _update_still(self) -> None:
        """Redraw the still if it is out of date. In a block it is only a note, as drawing would slow training."""
        with self._lock:
            assert self._view
            drawn = [] if self._in_block else self._histories
            subject = [(history.label, history.state) for history in drawn]
            subject += [(entry["path"], entry["state"]) for entry in self._list.entries] if self._list else []
            if (key := (subject, drawn and self._alive() and time.monotonic() // STILL_S)) == self._pictured:
                return
            if self._in_block:
                still = busy_still(self._histories)
            else:
                still = still_of(self._list.table if self._list else self._table(), drawn)
            self._pictured, self._view.still = key, still
            if self._handles and (handle := self._handles[1]):
                handle.update(still, raw=True)

    def _answer(self, message: dict[str, Any]) -> None:
        """Answer a button: stop a run, or send the figure with the axes that the page shows."""
        if "stop" in message:
            return self._stop(message["stop"])
        with self._lock:
            assert self._view
            self._read()
            self._view.send(
                {"figure": encode(curves(self._histories, message["x"], message["log"]), dpi=200)}
            )

    def _stop(self, path: str) -> None:
        """Answer a stop button: ask the live run in the folder `path` to save and stop."""
        try:
            for history in self._alive():
                if str(history.run.path) == path:
                    history.run.request_stop()
        except OSError as error:  # raised from here, it would go to a log that nobody reads
            self._stop_error = f"Cannot stop the run: {error}"


def _halt_views_of(cell: Any) -> None:
    """End the threads of a cell's views, because running the cell again removes them from the page."""
    for dashboard in list(_shown):
        if dashboard._cell_id and dashboard._cell_id == cell.cell_id:
            dashboard._halt()


@atexit.register
def _halt_all() -> None:
    """End every dashboard's thread. One that is drawing when Python exits aborts the process."""
    for dashboard in list(_shown):
        dashboard._halt()


def compare_runs(folder: str | Path, *ticked: str | Path | Iterable[str | Path]) -> None:
    """List the runs under `folder`, and overlay the curves of those that are ticked.

    Args:
        folder: Any folder that holds runs, at any depth.
        *ticked: Folders or names of the runs to tick at first, or lists of them.
    """
    runs = RunList(user_path(folder).resolve())
    paths = [str(History(source).run.path.resolve()) for source in _flatten(ticked)]
    if not _can_be_live():
        display(runs.table, *([picture(Dashboard(paths).figure())] if paths else []))
        return
    dashboard, view = Dashboard(runs.folder), LiveState(ticked=paths)
    dashboard._list, dashboard._known = runs, {}
    dashboard._select(paths)
    view.observe(lambda change: dashboard._select(change.new), "ticked")
    dashboard._start(view)


def _flatten(given: Iterable[Any]) -> list[str | Path]:
    """Return the folders and names in `given`, and in any lists in it."""
    found: list[Any] = []
    for each in given:
        if not isinstance(each, str | os.PathLike | Iterable):
            raise ForgeError(f"Give a run's folder or name, not a {type(each).__name__}.")
        found += [each] if isinstance(each, str | os.PathLike) else _flatten(each)
    return found


def _can_be_live() -> bool:
    """Return whether anywidget is installed, which it may not be for a batch job. If it is not, print that."""
    if not (found := find_spec("anywidget")):
        print("This view is not live, because anywidget is not installed (`pip install anywidget`).")
    return found is not None
