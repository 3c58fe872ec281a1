"""Reading a run's log as it grows, in bounded memory."""

import math
from contextlib import suppress
from typing import Any

from forge_lab.errors import ForgeError
from forge_lab.runs import Run, parse_row
from forge_lab.storage import is_number

MOST_POINTS = 1000
MOST_DOTS = 200  # validations are drawn as dots, and more would merge into a band
READ_WHOLE = 1 << 18  # bytes; more than this at once is skimmed
_VALIDATION = b'"val_loss"'


class Thinned:
    """A series of log rows, thinned to at most `most` evenly spaced ones. The latest row is always kept too."""

    def __init__(self, most: int = MOST_POINTS) -> None:
        self.latest: dict[str, Any] = {}
        self._most = most
        self._kept: list[dict[str, Any]] = []
        self._spacing = 1  # one row is kept of every so many steps

    def add(self, row: dict[str, Any]) -> None:
        """Add a row. When there are too many, double the spacing between those that are kept."""
        self.latest = row
        self._keep(row)
        while len(self._kept) > self._most:
            rows, self._kept, self._spacing = self._kept, [], self._spacing * 2
            for kept in rows:
                self._keep(kept)

    def _keep(self, row: dict[str, Any]) -> None:
        """Keep `row` if it is the first in its interval of `_spacing` steps."""
        if not self._kept or row["step"] // self._spacing > self._kept[-1]["step"] // self._spacing:
            self._kept.append(row)

    def rows(self) -> list[dict[str, Any]]:
        """Return the kept rows in order, ending with the latest."""
        return self._kept if not self._kept or self._kept[-1] is self.latest else [*self._kept, self.latest]

    def points(self, key: str) -> tuple[list[int], list[float]]:
        """Return the steps at which the metric `key` has a value, and those values."""
        rows = [row for row in self.rows() if key in row]
        return [row["step"] for row in rows], [row[key] for row in rows]


class History:
    """What a run has logged so far. `refresh` reads only what is new."""

    def __init__(self, run: Run) -> None:
        self.run, self.name = run, run.path.name  # `refresh` reads the real name, or says why it cannot
        self.status: dict[str, Any] = {"state": "new"}
        self.output = ""  # the end of what a trainer printed, if it ended without a traceback
        self._clear()

    def _clear(self) -> None:
        """Forget everything read so far, so that the next refresh starts from the top of the log."""
        self.settings: dict[str, Any] = {}
        self.train, self.val = Thinned(), Thinned(MOST_DOTS)
        self.other = Thinned()  # rows that hold neither loss, such as those of a user's own logger
        self.series = (self.train, self.val, self.other)
        self.metrics: dict[str, None] = {}  # every key that has had a value, in order of appearance
        self._started: object = "never"
        self._job, self._offset = "", 0

    def follow(self, run: Run) -> None:
        """Switch to another run directory. Nothing happens if it is the same one."""
        if run.path != self.run.path:
            self.run = run
            self._clear()

    @property
    def step(self) -> int:
        """The latest step in the log or the status. The status may lag, as it is written only every few seconds."""
        return max(self.status.get("step", 0), self.train.latest.get("step", 0))

    def tokens_per_step(self) -> int | None:
        """Compute the tokens in a step, for older logs that do not count them. None if examples vary in length."""
        if self._job not in ("pretrain", "qat") or self.settings.get("stage") == 2:
            return None
        return math.prod(self.settings.get(name) or 0 for name in ("batch_size", "grad_accum", "context"))

    def refresh(self) -> bool:
        """Read the status and the new rows. Returns whether the curves have changed."""
        try:
            return self._read()
        except (ForgeError, OSError) as error:  # the other runs of the view are still shown
            self.status = {"state": "unreadable", "error": str(error)}
            return False

    def _read(self) -> bool:
        self.status = self.run.status()
        lost = self.status["state"] in ("dead", "failed") and not self.status.get("traceback")
        explained = (self.status.get("error") or "").startswith("ForgeError")
        self.output = self.run.last_output() if lost and not explained else ""
        offset = self._offset
        # Every start of a trainer cuts the log back, and then publishes a new start time.
        if restarted := self.status.get("started") != self._started:
            self._clear()
            record = self.run.record() or {"job": "", "settings": {}}
            self.name, self._job, self.settings = self.run.name, record["job"], record["settings"]
            self._started = self.status.get("started")
        with suppress(FileNotFoundError):
            if (size := self.run.log_path.stat().st_size) - self._offset > READ_WHOLE:
                self._skim(size - READ_WHOLE // 16)
        for row, end in self.run.read_log(self._offset):
            self._add(row)
            self._offset = end
        return restarted or self._offset != offset

    def _add(self, row: dict[str, Any]) -> None:
        """Add a row's finite numbers to the series that the row belongs to."""
        series = self.val if "val_loss" in row else self.train if "loss" in row else self.other
        numbers = {key: value for key, value in row.items() if is_number(value)}
        self.metrics |= dict.fromkeys(numbers)
        series.add(numbers)

    def _skim(self, end: int) -> None:
        """Read a long log up to the byte `end`, parsing only a few training and validation rows of each stretch."""
        stretch = (end - self._offset) // MOST_POINTS
        with self.run.log_path.open("rb") as file:
            file.seek(self._offset)
            while file.tell() < end and (text := file.read(stretch) + file.readline()):
                lines = text.split(b"\n", 2)[:-1][:2]  # one of two neighbours is a training row
                if (found := text.rfind(_VALIDATION)) >= 0:
                    lines.append(text[text.rfind(b"\n", 0, found) + 1 : text.find(b"\n", found)])
                for line in lines:
                    if row := parse_row(line + b"\n"):
                        self._add(row)
                self._offset += text.rfind(b"\n") + 1

    def seconds_left(self) -> float | None:
        """Estimate the time to the stop step from the latest rows, validation and saving included."""
        rows = [row for row in self.train.rows()[-20:] if "elapsed_s" in row]
        steps, elapsed = ([row[key] for row in rows] for key in ("step", "elapsed_s"))
        stop = self.settings.get("max_steps")
        if self.status["state"] != "running" or stop is None or len(steps) < 2 or steps[-1] <= steps[0]:
            return None
        return (stop - self.step) * (elapsed[-1] - elapsed[0]) / (steps[-1] - steps[0])
