"""Runs' curves as a matplotlib figure, and the panels and styles that the live view shares with it."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from forge_lab.widgets.display import literal_legend
from forge_lab.widgets.history import History, goals_of

_TITLES = {
    "loss": "loss (nats / token)",
    "reward": "reward",
    "reward_std": "reward's deviation",
    "length": "length (tokens)",
    "cut_off": "share cut off",
    "equal_groups": "share of equal groups",
    "accuracy": "accuracy",
    "margin": "margin",
    "chosen_reward": "chosen reward",
    "rejected_reward": "rejected reward",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "tok_per_sec": "tokens / s",
    "vram_gb": "GPU (GB)",
    "ram_gb": "RAM (GB)",
    "lambda": "λ (1 is ternary)",
}
# Keys that get no panel: they are x axes, or another panel or the table shows them already.
_WITHOUT_PANEL = {"step", "tokens", "elapsed_s", "val_bpb", "mfu", "dropped_steps"}
_COLUMNS = 4
_X_TITLES = {"step": "step", "tokens": "tokens", "elapsed_s": "time (s)"}
_COLOURS = (  # matplotlib's ten, and ten that lie between them
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf "
    "4b2bff f5c400 00e08a a00048 f012e6 007a70 fa9a85 a5b4ff 6b7000 44506b"
)
_DASHES: list[list[int]] = [[], [6, 2], [1, 2], [6, 2, 1, 2]]
_BLOWN_UP = 3  # a loss this many times the highest first loss would flatten the other curves
_MOST_INSIDE = 6  # runs; a longer legend goes under the panels


def line_style(history: History) -> tuple[str, list[int]]:
    """Return a run's colour, and the lengths of its dashes and gaps. Lines are dashed once the colours are used up."""
    colours = _COLOURS.split()
    turn, colour = divmod(history.style, len(colours))
    return f"#{colours[colour]}", _DASHES[turn % len(_DASHES)]


def log_panels(histories: Sequence[History]) -> list[str]:
    """Return the metrics that get a log axis unless the user chooses: none, until a loss has blown up."""
    losses = [history.train.points("loss")[1] for history in histories]
    losses += [history.val.points("val_loss")[1] for history in histories]
    if not (losses := [each for each in losses if each]) or min(map(min, losses)) <= 0:
        return []
    return (
        ["loss", "grad_norm"] if max(map(max, losses)) > _BLOWN_UP * max(each[0] for each in losses) else []
    )


def panels(histories: Sequence[History]) -> dict[str, str]:
    """Return the title of each metric that gets a panel: the goal, the package's metrics, then any others.

    A metric's panel also shows its `val_NAME`.
    """
    logged = dict.fromkeys([*goals_of(histories), *(key for history in histories for key in history.metrics)])
    hidden = _WITHOUT_PANEL | {f"val_{key}" for key in logged}
    if all("vram_gb" in history.metrics for history in histories if "ram_gb" in history.metrics):
        hidden.add("ram_gb")
    titles = {
        key: _TITLES.get(key, key) for key in (*_TITLES, *logged) if key in logged and key not in hidden
    }
    if any(history.record["settings"].get("method") == "dpo" for history in histories):
        titles["loss"] = "loss"  # of a pair, not of a token
    return titles if histories else {}


def curves(histories: Sequence[History], x: str = "step", log: bool | None = None) -> Figure:
    """Plot the goal in a large panel and each other metric in a small one, against `x`. `log` sets every y axis."""
    titles = panels(histories)
    logs = log_panels(histories) if log is None else list(titles) if log else []
    rows = max(2, (len(titles) + 2) // _COLUMNS + 1)  # the goal takes four cells
    figure = Figure(figsize=(11, 2.2 * rows), dpi=96, layout="constrained")
    grid = figure.add_gridspec(rows, _COLUMNS)
    small = (grid[row, column] for row in range(rows) for column in range(2 if row < 2 else 0, _COLUMNS))
    goal, main = goals_of(histories)[0], figure.add_subplot(grid[:2, :2])
    lines, labels = [], []
    styles: list[dict[str, Any]] = [
        {"color": colour, "linestyle": (0, dashes) if dashes else "-"}
        for colour, dashes in map(line_style, histories)
    ]
    for history, style in zip(histories, styles, strict=True):
        lines += main.plot(*history.train.points(goal, x), alpha=0.45, linewidth=1, **style)
        lines += main.plot(*history.val.points(f"val_{goal}", x), marker="o", markersize=4, **style)
        labels += [f"{history.label}: training", f"{history.label}: validation"]
    legend: dict[str, Any] = {"fontsize": 9, "title_fontsize": 9}
    if len(labels) > 4 or sum(map(len, labels)) > 100:  # two entries a run would cover the curves
        lines, labels = lines[1::2], [history.label for history in histories]
        legend |= {"title": "dots: validation", "handlelength": 3.5}
    if len(labels) > _MOST_INSIDE:
        columns = max(130 // (max(map(len, labels)) + 10), 1)
        figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) // columns + 3))
        literal_legend(figure, lines, labels, loc="outside lower center", ncols=columns, **legend)
    else:
        literal_legend(main, lines, labels, loc="best", **legend)
        main.get_legend().set_in_layout(False)  # type: ignore[union-attr]  # a long name would squeeze the panels

    for key, label in titles.items():
        axes = main if key == goal else figure.add_subplot(next(small), sharex=main)
        for history, style in zip(histories, styles, strict=True) if key != goal else ():
            for series in history.series:
                held_out = series is history.val and f"val_{key}" in history.metrics
                steps, values = series.points(f"val_{key}" if held_out else key, x)
                if steps:
                    marker = "." if series is history.val or len(steps) == 1 else ""
                    faint = series is history.train and f"val_{key}" in history.metrics
                    axes.plot(
                        steps, values, marker=marker, linewidth=1.2, alpha=0.45 if faint else 1, **style
                    )
        axes.set_ylabel(label, parse_math=False)
        axes.set_xlabel(_X_TITLES[x], fontsize=9, labelpad=1)
        axes.grid(alpha=0.25)
        axes.tick_params(which="both", labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if key in logs and axes.dataLim.y1 > 0:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
        elif key != goal:
            axes.yaxis.set_major_locator(MaxNLocator(4))
            axes.yaxis.set_major_formatter(EngFormatter(sep="") if key == "tok_per_sec" else "{x:g}")
    main.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure
