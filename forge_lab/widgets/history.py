"""What runs have logged: reading it as it grows, in bounded memory, and showing it as a table and as curves."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from forge_lab.errors import ForgeError
from forge_lab.runs import Run, find_run, parse_row
from forge_lab.storage import is_number
from forge_lab.upgrade import upgrade
from forge_lab.widgets.display import Table, literal_legend

MOST_POINTS = 1000
MOST_DOTS = 200  # validations are drawn as dots, and more would merge into a band
READ_WHOLE = 1 << 18  # bytes; more than this at once is skimmed
_VALIDATION = b'"val_loss"'
_TITLES = {
    "loss": "loss (nats / token)",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "tok_per_sec": "tokens / s",
    "vram_gb": "GPU (GB)",
    "ram_gb": "RAM (GB)",
    "lambda": "λ (1 is ternary)",
}
# Keys that get no panel: they are x axes, or the loss's panel or the table shows them already.
_WITHOUT_PANEL = {"step", "tokens", "elapsed_s", "val_loss", "val_bpb", "mfu", "dropped_steps"}
_COLUMNS = 4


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
    """What a run has logged so far. `refresh` reads only what is new.

    Args:
        source: The run's folder. A string may also be its name.
    """

    def __init__(self, source: str | Path) -> None:
        self._source = source
        self.run = self._find()
        self.name = self.run.path.name  # `refresh` reads the real name, or says why it cannot
        self.status: dict[str, Any] = {"state": "new"}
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
    def step(self) -> int:
        """The latest step in the log or the status. The status may lag, as it is written only every few seconds."""
        return max(self.status.get("step", 0), self.train.latest.get("step", 0))

    @property
    def max_steps(self) -> int | None:
        """The step at which the run stops, if it has one."""
        return self.record["settings"].get("max_steps")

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

    def _read(self) -> None:
        self.status = self.run.status()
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
        stop = self.max_steps
        if self.status["state"] != "running" or stop is None or len(steps) < 2 or steps[-1] <= steps[0]:
            return None
        return (stop - self.step) * (elapsed[-1] - elapsed[0]) / (steps[-1] - steps[0])


def status_table(histories: Sequence[History], *, preparing: bool = False) -> Table:
    """Tabulate each run's latest figures. With `preparing`, an empty folder is shown as a run yet to begin."""
    header = ["run", "state", "step", "loss", "val loss", "tokens / s", "MFU", "memory"]
    rows, notes, listings = [], [], []
    for history in histories:
        train, val, status = history.train.latest, history.val.latest, history.status
        stop, left, state = history.max_steps, history.seconds_left(), status["state"]
        if state == "new":
            state = "not begun" if preparing else "no run"
            notes += [] if preparing else [f"{history.run.path.resolve()} holds no run."]
        elif state == "running" and status.get("compiling"):
            state = "compiling"
            notes.append(f"{history.name}: torch.compile is building its kernels, which can take a minute.")
        rows.append(
            [
                history.name,
                state,
                f"{history.step:,}" + (f" / {stop:,}" if stop else ""),
                _number(train.get("loss"), "{:.3f}"),
                _number(val.get("val_loss"), "{:.3f}"),
                _number(train.get("tok_per_sec"), "{:,.0f}"),
                _number(train.get("mfu"), "{:.1%}"),
                _number(train.get("vram_gb", train.get("ram_gb")), "{:.1f} GB"),
                "–" if left is None else str(timedelta(seconds=round(left))),
            ]
        )
        if status.get("dropped_steps"):
            notes.append(f"{history.name}: {status['dropped_steps']} non-finite updates were dropped.")
        if status.get("error"):
            notes.append(f"{history.name}: {status['error']}")
        elif state == "dead":
            notes.append(f"{history.name}: its process is gone. Resume it from its last checkpoint.")
        if listing := status.get("traceback") or history.output:
            listings.append(listing)
    return Table([*header, "time left"], rows, notes, listings)


def panels(histories: Sequence[History]) -> dict[str, str]:
    """Return the title of each metric that gets a panel: the loss, the loop's own metrics, then any others."""
    logged = {key: None for history in histories for key in history.metrics if key not in _WITHOUT_PANEL}
    if all("vram_gb" in history.metrics for history in histories if "ram_gb" in history.metrics):
        logged.pop("ram_gb", None)
    known = {key: title for key, title in _TITLES.items() if key in logged or key == "loss"}
    return known | {key: key for key in logged if key not in known} if histories else {}


def curves(histories: Sequence[History]) -> Figure:
    """Plot the loss in a large panel and each other metric in a small one, with a colour for each run."""
    titles = panels(histories)
    rows = max(2, (len(titles) + 2) // _COLUMNS + 1)  # the loss takes four cells
    figure = Figure(figsize=(11, 2.2 * rows), dpi=96, layout="constrained")
    grid = figure.add_gridspec(rows, _COLUMNS)
    small = (grid[row, column] for row in range(rows) for column in range(2 if row < 2 else 0, _COLUMNS))
    loss = figure.add_subplot(grid[:2, :2])
    lines, labels = [], []
    for number, history in enumerate(histories):
        lines += loss.plot(*history.train.points("loss"), color=f"C{number}", alpha=0.45, linewidth=1)
        lines += loss.plot(*history.val.points("val_loss"), "o-", color=f"C{number}", markersize=4)
        labels += [f"{history.name}: training", f"{history.name}: validation"]
    title = None
    if len(labels) > 4 or sum(map(len, labels)) > 100:  # two entries a run would cover the curves
        lines, labels, title = lines[1::2], [history.name for history in histories], "dots: validation"
    literal_legend(loss, lines, labels, loc="best", fontsize=9, title=title, title_fontsize=9)
    loss.get_legend().set_in_layout(False)  # type: ignore[union-attr]  # a long name would squeeze the panels

    for key, label in titles.items():
        axes = loss if key == "loss" else figure.add_subplot(next(small), sharex=loss)
        for number, history in enumerate(histories if key != "loss" else ()):
            for series in history.series:
                steps, values = series.points(key)
                if steps:
                    marker = "." if series is history.val or len(steps) == 1 else ""
                    axes.plot(steps, values, marker=marker, color=f"C{number}", linewidth=1.2)
        axes.set_ylabel(label, parse_math=False)
        axes.set_xlabel("step", fontsize=9, labelpad=1)
        axes.grid(alpha=0.25)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if key != "loss":
            axes.yaxis.set_major_locator(MaxNLocator(4))
            axes.yaxis.set_major_formatter(EngFormatter(sep="") if key == "tok_per_sec" else "{x:g}")
    loss.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _number(value: float | None, template: str) -> str:
    return "–" if value is None else template.format(value)
