"""The list of `compare_runs`: the runs under a folder, kept up to date, with what the browser needs to sort it."""

import csv
import io
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forge_lab.run_list import csv_cell, list_runs, runs_table
from forge_lab.widgets.display import Table

LIST_S = 2.0
_CPU_SHARE = 0.02  # a listing reads every log, so a large folder is listed less often
_NUMBERS = {  # by column
    "steps": "step",
    "best val loss": "best_val_loss",
    "best val reward": "best_val_reward",
    "tokens/s": "tok_per_sec",
}


class RunList:
    """The runs under `folder`, as `refresh` last found them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.refresh(now=True)

    def refresh(self, *, now: bool = False) -> None:
        """List the runs again, if that is due or wanted `now`."""
        if not now and time.monotonic() < self._due:
            return
        began = time.thread_time()
        self.entries = list_runs(self.folder) if self.folder.exists() else []
        notes = [] if self.entries else [f"{self.folder} holds no run."]
        self.table = Table(*runs_table(self.entries, self.folder), notes)
        self._due: float = time.monotonic() + max(LIST_S, (time.thread_time() - began) / _CPU_SHARE)

    def for_browser(self) -> dict[str, Any]:
        """Return the header, and for each run its folder, its cells, the values to sort by and its line of CSV."""
        header, rows = self.table.header, []
        for entry, cells in zip(self.entries, self.table.rows, strict=True):
            values = [
                entry[_NUMBERS[column]] if column in _NUMBERS else cell
                for column, cell in zip(header, cells, strict=True)
            ]
            rows.append({"path": entry["path"], "cells": cells, "values": values, "csv": _csv_line(values)})
        return {"header": header, "csv": _csv_line(header), "rows": rows, "notes": self.table.notes}


def _csv_line(values: Sequence[object]) -> str:
    csv.writer(line := io.StringIO()).writerow(map(csv_cell, values))
    return line.getvalue()
