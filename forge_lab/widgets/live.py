"""What the kernel sends to a live dashboard: rows of the log, which dashboard.js draws in the browser."""

import json
import time
from collections.abc import Sequence
from typing import Any

import ipywidgets
import traitlets

from forge_lab.widgets.answers import recent_answers
from forge_lab.widgets.curves import line_style, log_panels, panels
from forge_lab.widgets.history import History

BEAT_S = 1.0  # dashboard.js says that the view is no longer live when these beats stop
RECENT_ROWS = 32  # a frame holds fewer rows than this of each series; the earlier ones are sent once


class LiveState(ipywidgets.Widget):
    """The data that dashboard.js draws. It is all widget state, so a reloaded page gets the whole curve again."""

    # JSON: the table, the buttons, the panels, recent answers, and each run's latest rows.
    frame = traitlets.Unicode().tag(sync=True)
    # The rows before those, as [run][series][row].
    older: Any = traitlets.List().tag(sync=True, to_json=lambda rows, _: json.dumps(rows))
    beat = traitlets.Int().tag(sync=True)
    choices = traitlets.Dict().tag(sync=True)  # the list of `compare_runs`
    ticked: Any = traitlets.List().tag(sync=True)
    view_id = traitlets.Unicode().tag(sync=True)  # the model id of the `Charts` widget that draws this
    # The id of the cell that shows it, during a `with` block.
    running_cell = traitlets.Unicode().tag(sync=True)
    still = traitlets.Dict().tag(sync=True)  # the output under the view, which a saved notebook shows instead
    final: Any = traitlets.List().tag(sync=True)  # the outputs that replace the view

    def draw(self, histories: Sequence[History], table: str, stoppable: Sequence[History]) -> None:
        """Set the runs' curves, the HTML `table` above them, and a stop button for each `stoppable` run."""
        older, runs = [], []
        for history in histories:
            earlier, recent = zip(*(_split(series.rows()) for series in history.series), strict=True)
            older.append(earlier)
            colour, dashes = line_style(history)
            runs.append({"name": history.label, "colour": colour, "dashes": dashes, "recent": recent})
        frame = {
            "table": table,
            "buttons": list(map(_stop_button, stoppable)),
            "panels": list(panels(histories).items()),
            "logs": log_panels(histories),
            "answers": "".join(each.html() for each in recent_answers(histories)),
            "runs": runs,
        }
        self.older, self.frame, self.beat = older, json.dumps(frame), int(time.monotonic() / BEAT_S)


def _split(rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Split a series into a long start that rarely changes and a short end, so that most updates stay small."""
    cut = max(len(rows) - 1, 0) // RECENT_ROWS * RECENT_ROWS
    return rows[:cut], rows[cut:]


def _stop_button(history: History) -> dict[str, Any]:
    """Describe a run's stop button for dashboard.js."""
    asked = history.run.stop_path.exists()
    label = f"{'Stopping' if asked else 'Stop'} {history.label}"
    return {"label": label, "path": str(history.run.path), "disabled": asked}
