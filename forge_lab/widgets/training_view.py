"""What a dashboard shows of its runs: the table, the choice of panels, and the picture that stays in the notebook."""

from collections.abc import Sequence
from datetime import timedelta

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from forge_lab.widgets.display import Table, literal_legend
from forge_lab.widgets.history import History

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


def status_table(histories: Sequence[History], *, preparing: bool = False) -> Table:
    """Tabulate each run's latest figures. With `preparing`, an empty folder is shown as a run yet to begin."""
    header = ["run", "state", "step", "loss", "val loss", "bits / byte", "tokens / s", "MFU", "memory"]
    rows, notes, listings = [], [], []
    for history in histories:
        train, val, status = history.train.latest, history.val.latest, history.status
        stop, left, state = history.settings.get("max_steps"), history.seconds_left(), status["state"]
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
                _number(val.get("val_bpb"), "{:.3f}"),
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
    if len(histories) > 2:  # two entries a run would cover the curves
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
