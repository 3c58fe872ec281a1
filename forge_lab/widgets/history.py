"""What runs have logged: reading it as it grows, in bounded memory, and showing it as a table."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError
from forge_lab.runs import Run, find_run, goal_of, parse_row
from forge_lab.storage import is_number
from forge_lab.upgrade import upgrade
from forge_lab.widgets.display import Table

MOST_POINTS = 1000
MOST_DOTS = 200  # validations are drawn as dots, and more would merge into a band
READ_WHOLE = 1 << 18  # bytes; more than this at once is skimmed
# Thinning keeps the rows with these extremes, so a curve has the outline that all its rows would give it.
_EXTREMES = dict.fromkeys(("loss", "val_loss", "reward", "val_reward"), (min, max)) | {"grad_norm": (max,)}


class Thinned:
    """A series of log rows, thinned to at most `most`, and the latest. Each interval of steps keeps its extremes."""

    def __init__(self, most: int = MOST_POINTS) -> None:
        self.latest: dict[str, Any] = {}
        self._most = most
        self._kept: list[dict[str, Any]] = []
        self._spacing = 1  # the steps in an interval

    def add(self, row: dict[str, Any]) -> None:
        """Add a row. When there are too many, double the length of the intervals."""
        self.latest = row
        self._keep(row)
        while len(self._kept) > self._most:
            rows, self._kept, self._spacing = self._kept, [], self._spacing * 2
            for kept in rows:
                self._keep(kept)

    def _keep(self, row: dict[str, Any]) -> None:
        """Add `row` to its interval, and drop the rows there that hold no extreme. The very first row stays."""
        kept, start = self._kept, len(self._kept)
        while start > 1 and kept[start - 1]["step"] // self._spacing >= row["step"] // self._spacing:
            start -= 1
        rows, chosen = [*kept[start:], row], set()
        for key, picks in _EXTREMES.items():
            if values := {i: each[key] for i, each in enumerate(rows) if key in each}:
                chosen |= {pick(values, key=values.__getitem__) for pick in picks}
        kept[start:] = [rows[i] for i in sorted(chosen or {0})]

    def rows(self) -> list[dict[str, Any]]:
        """Return the kept rows in order, ending with the latest."""
        return self._kept if not self._kept or self._kept[-1] is self.latest else [*self._kept, self.latest]

    def points(self, key: str, x: str = "step") -> tuple[list[float], list[float]]:
        """Return the `x` of each row in which the metric `key` has a value, and those values."""
        rows = [row for row in self.rows() if key in row and x in row]
        return [row[x] for row in rows], [row[key] for row in rows]


class History:
    """What a run has logged so far. `refresh` reads only what is new.

    Args:
        source: The run's folder. A string may also be its name.
    """

    def __init__(self, source: str | Path) -> None:
        self._source = source
        self.run = self._find()
        self.name = self.run.path.name  # `refresh` reads the real name, or says why it cannot
        self.place = ""  # the end of its path, if another run has its name
        self.style = 0  # the number of its colour and dashes
        self.status: dict[str, Any] = {"state": "new"}
        self.state = "new"  # the status's state, or "diverged"
        self._judged: object = None  # the status for which `state` was found
        self.output = ""  # the end of what a trainer printed, if it ended without a traceback
        self._clear()

    def _clear(self) -> None:
        """Forget everything read so far, so that the next refresh starts from the top of the log."""
        self.record: dict[str, Any] = {"job": "", "settings": {}}
        self.train, self.val = Thinned(), Thinned(MOST_DOTS)
        self.other = Thinned()  # rows that hold neither loss, such as those of a user's own logger
        self.series = (self.train, self.val, self.other)
        self.metrics: dict[str, None] = {}  # every key that has had a value, in order of appearance
        self._started: object = "never"
        self._offset = 0

    def _find(self) -> Run:
        return Run((isinstance(self._source, str) and find_run(self._source)) or self._source)

    @property
    def label(self) -> str:
        """What the table and the legends call the run."""
        if not self.place or Path(self.place).name == self.name:
            return self.place or self.name
        return f"{self.name} ({self.place})"

    @property
    def step(self) -> int:
        """The latest step in the log or the status. The status may lag, as it is written only every few seconds."""
        return max(self.status.get("step", 0), self.train.latest.get("step", 0))

    @property
    def max_steps(self) -> int | None:
        """The step at which the run stops, if it has one."""
        return self.record["settings"].get("max_steps")

    @property
    def goal(self) -> str:
        """The metric by which the run is judged: `loss` or `reward`."""
        return goal_of(self.record["settings"])

    def refresh(self) -> None:
        """Read the status and the new rows."""
        # A name's run may begin after the view does, and a new folder of that name comes first.
        is_unsettled = self.status["state"] == "new" or Run(self._source).exists()
        if is_unsettled and (run := self._find()).path != self.run.path:
            self.run = run
            self._clear()
        try:
            self._read()
        except (ForgeError, OSError) as error:  # the other runs of the view are still shown
            self.status = {"state": "unreadable", "error": str(error)}
            self.state, self._judged = "unreadable", None

    def _read(self) -> None:
        self.status = self.run.status()
        if (key := [self.status.get(name) for name in ("state", "step", "started")]) != self._judged:
            self.state, self._judged = self.run.outcome_state(self.status), key  # may read the whole log
        lost = self.status["state"] in ("dead", "failed") and not self.status.get("traceback")
        explained = (self.status.get("error") or "").startswith("ForgeError")
        self.output = self.run.last_output() if lost and not explained else ""
        # Every start of a trainer cuts the log back, and then publishes a new start time.
        if self.status.get("started") != self._started:
            self._clear()
            self.name, self.record = self.run.name, self.run.record() or self.record
            self._started = self.status.get("started")
        with suppress(FileNotFoundError):
            if (size := self.run.log_path.stat().st_size) - self._offset > READ_WHOLE:
                self._skim(size - READ_WHOLE // 16)
        for row, end in self.run.read_log(self._offset):
            self._add(row)
            self._offset = end

    def _add(self, row: dict[str, Any]) -> None:
        """Add a row's finite numbers to the series that the row belongs to."""
        series = self.val if "val_loss" in row else self.train if "loss" in row else self.other
        row = upgrade("log row", row, self.record)
        hidden = () if self.goal == "loss" else ("loss", "val_loss")
        numbers = {key: value for key, value in row.items() if is_number(value) and key not in hidden}
        self.metrics |= dict.fromkeys(numbers)
        series.add(numbers)

    def _skim(self, end: int) -> None:
        """Read a long log up to the byte `end`, parsing only a few training and validation rows of each stretch."""
        stretch = (end - self._offset) // MOST_POINTS
        with self.run.log_path.open("rb") as file:
            file.seek(self._offset)
            while file.tell() < end and (text := file.read(stretch) + file.readline()):
                for start in sorted({text.rfind(b"\n", 0, place) + 1 for place in _worth_parsing(text)}):
                    if row := parse_row(text[start : text.find(b"\n", start) + 1]):
                        self._add(row)
                self._offset += text.rfind(b"\n") + 1

    def seconds_left(self) -> float | None:
        """Estimate the time to the stop step from the latest rows, validation and saving included."""
        rows = [row for row in self.train.rows()[-20:] if "elapsed_s" in row]
        steps, elapsed = ([row[key] for row in rows] for key in ("step", "elapsed_s"))
        stop = self.max_steps
        if self.status["state"] != "running" or stop is None or len(steps) < 2 or steps[-1] <= steps[0]:
            return None
        return (stop - self.step) * (elapsed[-1] - elapsed[0]) / (steps[-1] - steps[0])


def _worth_parsing(text: bytes) -> Iterator[int]:
    """Yield a place in the first line of a stretch of the log, in its last validation, and in each extreme."""
    yield from (0, max(text.rfind(b'"val_loss"'), 0))
    for key, picks in _EXTREMES.items():
        field = f'"{key}": '.encode()
        values = re.findall(field + rb"(-?\d+\.?\d*(?:e[-+]?\d+)?)[,}]", text)
        for found in (field + pick(values, key=float) for pick in picks if values):
            yield max(text.find(found + b","), text.find(found + b"}"))


def tell_apart(histories: Sequence[History], others: Mapping[Path, str]) -> None:
    """Give a `place` to each run that shares its name with another, or with one of `others`, by folder."""
    paths = [history.run.path.resolve() for history in histories]
    names = {**others, **{path: history.name for path, history in zip(paths, histories, strict=True)}}
    for path, history in zip(paths, histories, strict=True):
        parents = [other.parent for other, name in names.items() if name == history.name]
        history.place = os.path.relpath(path, os.path.commonpath(parents)) if len(parents) > 1 else ""


def goals_of(histories: Sequence[History]) -> list[str]:
    """Return the runs' goals, with the loss first. A run that has not begun has none, unless no run has."""
    return sorted({history.goal for history in histories if history.record["job"]}) or ["loss"]


def status_table(histories: Sequence[History], *, preparing: bool = False) -> Table:
    """Tabulate each run's latest figures. With `preparing`, an empty folder is shown as a run yet to begin."""
    figures = [key for goal in goals_of(histories) for key in (goal, f"val_{goal}")]
    figures += ["val_accuracy"] * any("val_accuracy" in history.metrics for history in histories)
    header = [
        "run",
        "state",
        "step",
        *(key.replace("_", " ") for key in figures),
        "tokens / s",
        "MFU",
        "memory",
    ]
    rows, notes, listings = [], [], []
    for history in histories:
        train, val, status = history.train.latest, history.val.latest, history.status
        stop, left, state = history.max_steps, history.seconds_left(), history.state
        if state == "new":
            state = "not begun" if preparing else "no run"
            notes += [] if preparing else [f"{history.run.path.resolve()} holds no run."]
        elif state == "running" and status.get("compiling"):
            state = "compiling"
            notes.append(f"{history.label}: torch.compile is building its kernels, which can take a minute.")
        rows.append(
            [
                history.label,
                state,
                f"{history.step:,}" + (f" / {stop:,}" if stop else ""),
                *(_number((val if key.startswith("val_") else train).get(key), "{:.3f}") for key in figures),
                _number(train.get("tok_per_sec"), "{:,.0f}"),
                _number(train.get("mfu"), "{:.1%}"),
                _number(train.get("vram_gb", train.get("ram_gb")), "{:.1f} GB"),
                "–" if left is None else str(timedelta(seconds=round(left))),
            ]
        )
        if status.get("dropped_steps"):
            notes.append(f"{history.label}: {status['dropped_steps']} non-finite updates were dropped.")
        if status.get("error"):
            notes.append(f"{history.label}: {status['error']}")
        elif state == "diverged":
            notes.append(
                f"{history.label}: its loss blew up. Start a new run with a lower max_lr or a longer warm-up."
            )
        elif state == "dead":
            notes.append(f"{history.label}: its process is gone. Resume it from its last checkpoint.")
        if listing := status.get("traceback") or history.output:
            listings.append(listing)
    return Table([*header, "time left"], rows, notes, listings)


def _number(value: float | None, template: str) -> str:
    return "–" if value is None else template.format(value)
