"""A run's log, followed as it grows, in bounded memory."""

from typing import Any

from forge_lab.runs import Run

MOST_POINTS = 2000


class Thinned:
    """Evenly spaced rows of a series, and always its latest."""

    def __init__(self) -> None:
        self.latest: dict[str, Any] = {}
        self._kept: list[dict[str, Any]] = []
        self._count, self._stride = 0, 1

    def add(self, row: dict[str, Any]) -> None:
        if self._count % self._stride == 0:
            self._kept.append(row)
        if len(self._kept) > MOST_POINTS:
            self._kept, self._stride = self._kept[::2], self._stride * 2
        self._count += 1
        self.latest = row

    def points(self, key: str) -> tuple[list[int], list[float]]:
        """Steps and values, where there is a value."""
        rows = self._kept if not self._kept or self._kept[-1] is self.latest else [*self._kept, self.latest]
        rows = [row for row in rows if row.get(key) is not None]
        return [row["step"] for row in rows], [row[key] for row in rows]


class History:
    """What a run has logged so far. `refresh` reads only what is new."""

    def __init__(self, run: Run) -> None:
        self.run, self.name = run, run.name
        self.status: dict[str, Any] = {"state": "new"}
        self.settings: dict[str, Any] = {}
        self.train, self.val = Thinned(), Thinned()
        self._started: float | None = None
        self._offset = 0

    def refresh(self) -> bool:
        """Whether the curves have changed."""
        self.status = self.run.status()
        offset = self._offset
        # Every start of a trainer rewrites the log, and then publishes a new start time.
        if restarted := self.status.get("started") != self._started:
            self.train, self.val = Thinned(), Thinned()
            self._started, self._offset = self.status.get("started"), 0
            self.name, self.settings = self.run.name, (self.run.record() or {}).get("settings", {})
        for row, end in self.run.read_log(self._offset):
            (self.val if "val_loss" in row else self.train).add(row)
            self._offset = end
        return restarted or self._offset != offset

    def seconds_left(self) -> float | None:
        """At the pace of the latest rows, validation and saving included."""
        steps, elapsed = (values[-20:] for values in self.train.points("elapsed_s"))
        stop = self.settings.get("max_steps")
        if self.status["state"] != "running" or stop is None or len(steps) < 2:
            return None
        return (stop - self.status["step"]) * (elapsed[-1] - elapsed[0]) / (steps[-1] - steps[0])
