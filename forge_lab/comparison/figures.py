"""Figures for a paper, each of one panel: mean curves, the final loss against a setting, and a scaling law."""

import json
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from forge_lab.comparison.groups import (
    MAIN_MEASURES,
    Entry,
    Group,
    count_states,
    group_runs,
    label,
    mean_and_deviation,
    sort_key,
)
from forge_lab.comparison.tables import output_path
from forge_lab.errors import ForgeError, suggestion
from forge_lab.run_list import format_setting, list_runs, summarise
from forge_lab.runs import Run
from forge_lab.storage import atomic_write, is_number
from forge_lab.upgrade import upgrade
from forge_lab.widgets.display import literal_legend, png

MOST_POINTS = 1000
# The log's key for each x axis of a curve.
_ALONG = {"step": "step", "steps": "step", "tokens": "tokens", "time": "elapsed_s"}
_TITLES = {
    "elapsed_s": "time (s)",
    "val_loss": "validation loss",
    "loss": "training loss",
    "val_reward": "held-out reward",
    "reward": "training reward",
    "val_bpb": "bits per byte",
}


class Plot(Figure):
    """A figure that a notebook shows as a cell's last line, though pyplot has not been imported."""

    _repr_png_ = png


def plot(runs: Any, x: str, y: str, out: str | Path | None = None) -> Figure:
    """Draw one figure. The arguments are those of `forge_lab.plot`."""
    path = output_path(out, (".pdf", ".png", ".svg")) if out is not None else None
    if isinstance(runs, str | os.PathLike):
        entries = list_runs(Path(runs))
    elif "runs" in getattr(runs, "columns", ()):
        entries = summarise(Run(each) for paths in runs["runs"] for each in paths)
    else:
        raise ForgeError("Give a folder of runs, or rows of a sweep's table with their `runs` column.")
    if not (groups := group_runs([entry for entry in entries if entry["state"] != "unreadable"])):
        raise ForgeError("There is no run to plot. Check the folder.")
    root = Path(os.path.commonpath([entry["path"] for entry in entries]))
    if y in MAIN_MEASURES:  # a loss and a reward share no axis
        groups = [group for group in groups if group.main_measure == y] or groups
        y = groups[0].main_measure if y == "val_loss" else y
    if len({group.validation for group in groups} - {None}) > 1 and y.startswith("val_"):
        for group in groups:
            group.differs["validation set"] = group.validation

    figure = Plot(figsize=(5.5, 3.6), dpi=120, layout="constrained")
    axes = figure.add_subplot()
    if x in _ALONG:
        legend = _curves(axes, groups, _ALONG[x], y, root)
    else:
        legend = _scaling_law(axes, groups, y, root) if x == "compute" else _finals(axes, groups, x, y, root)
    axes.set_ylabel(("" if x in _ALONG else "final ") + _TITLES.get(y, y), parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if legend := [(handle, text) for handle, text in legend if text]:
        _add_legend(figure, legend)
    if path:  # publishers refuse the Type 3 fonts that matplotlib embeds by default
        with matplotlib.rc_context({"pdf.fonttype": 42}), atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=300)
    return figure


Legend = list[tuple[Any, str]]


def _curves(axes: Axes, groups: Sequence[Group], x: str, y: str, root: Path) -> Legend:
    """Draw each group's mean at each step, with a band of one deviation. `x` is the runs' median at that step."""
    legend = []
    for number, group in enumerate(groups):
        usable = group.complete() or [entry for entry in group.entries if entry["state"] != "diverged"]
        curves = [curve for entry in usable if (curve := _logged(entry, "step", x, y)).size]
        along, values = np.empty(0), np.empty((1, 0))
        if curves:
            steps = min(curves, key=lambda curve: curve[0, -1])[0]
            steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), MOST_POINTS)).round().astype(int)]
            along = np.median([np.interp(steps, curve[0], curve[1]) for curve in curves], axis=0)
            values = np.array([np.interp(steps, curve[0], curve[2]) for curve in curves])
        mean = values.mean(axis=0)
        [line] = axes.plot(along, mean, marker="." if len(along) < 20 else "", **_style(number))
        if len(values) > 1:
            deviation = values.std(axis=0, ddof=1)
            axes.fill_between(
                along, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2, lw=0
            )
        legend.append((line, label(group.differs, root) + _left_out(group)))
    if not any(len(np.asarray(line.get_xdata())) for line in axes.lines):
        raise ForgeError(_nothing_logged(groups, y))
    axes.set_xlabel(_TITLES.get(x, x))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=x != "elapsed_s"))
    if x == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return legend


def _finals(axes: Axes, groups: Sequence[Group], x: str, y: str, root: Path) -> Legend:
    """Draw the final values against the setting `x`, with a line for each combination of the other settings."""
    if not (names := list(dict.fromkeys(name for group in groups for name in group.differs))):
        raise ForgeError(
            "These runs differ in nothing but their seed. Plot them against step, tokens or time."
        )
    x = names[0] if x == "setting" else x
    if x not in names:
        raise ForgeError(f"The runs do not differ in {x}. {suggestion(x, [*names, *_ALONG, 'compute'])}")
    groups = sorted((group for group in groups if x in group.differs), key=lambda g: sort_key(g.differs[x]))
    values = [group.differs[x] for group in groups]
    texts = [format_setting(value, root) for value in values]
    numeric = all(map(is_number, values))
    places = values if numeric else [list(dict.fromkeys(texts)).index(text) for text in texts]
    lines: dict[str, list[tuple[float, list[float]]]] = {}
    ticks = {}
    for place, text, group in zip(places, texts, groups, strict=True):
        others = {name: value for name, value in group.differs.items() if name != x}
        lines.setdefault(label(others, root), []).append((place, finals := _final_values(group, y)))
        if finals:
            ticks[place] = text
    legend = [
        (_error_bars(axes, points, **_style(number) | ({} if numeric else {"linestyle": ""})), text)
        for number, (text, points) in enumerate(lines.items())
    ]
    if not ticks:
        raise ForgeError(_nothing_logged(groups, y))
    if numeric and min(ticks) > 0 and max(ticks) >= 4 * min(ticks):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(list(ticks), list(ticks.values()), parse_math=False)
    gaps = np.diff(axes.xaxis.get_transform().transform(np.array(list(ticks), float)).flatten())
    if gaps.size and gaps.min() * 50 < gaps.sum() * max(map(len, texts)):  # about 50 characters fit the axis
        axes.tick_params(axis="x", labelrotation=90, labelsize=8)
    axes.margins(x=0.08 if numeric else 0.3)
    axes.set_xlabel(x, parse_math=False)
    return legend + _omitted(groups, root)


def _scaling_law(axes: Axes, groups: Sequence[Group], y: str, root: Path) -> Legend:
    """Draw the final values against training FLOPs, and fit a power law to the lowest at each amount of compute."""
    if y.endswith("reward"):
        raise ForgeError("A power law fits a loss, not a reward. Plot these runs against step, or a setting.")
    finals = [(group, values) for group in groups if (values := _final_values(group, y))]
    if not finals:
        raise ForgeError(_nothing_logged(groups, y))
    if any("validation set" in group.differs for group in groups):
        raise ForgeError(
            "These runs were validated on different examples, so no one law fits them. Plot some of them."
        )
    firsts = [group.complete()[0] for group, _ in finals]
    per_token = [(Run(entry["path"]).record() or {}).get("flops_per_token") or 0 for entry in firsts]
    if not (counted := all(per_token)):  # a model of the user's need not count its FLOPs
        per_token = [6 * entry["settings"].get("parameters", 0) for entry in firsts]
    tokens = [_logged(entry, "step", "tokens")[1].max(initial=0) for entry in firsts]
    points = []
    lowest: dict[float, tuple[float, Group]] = {}
    for flops, (group, values) in zip(np.multiply(per_token, tokens).tolist(), finals, strict=True):
        points.append((flops, values))
        if flops > 0 and 0 < np.mean(values) < lowest.get(flops, (np.inf,))[0]:
            lowest[flops] = float(np.mean(values)), group
    if len(lowest) < 2:
        raise ForgeError("A power law needs finished runs of two or more sizes. Vary depth, or max_steps.")
    compute = np.array(sorted(lowest))
    slope, offset = np.polyfit(np.log(compute), np.log([lowest[flops][0] for flops in compute]), 1)
    dots = _error_bars(axes, points, color="C0", linestyle="")
    [law] = axes.plot(compute, np.exp(offset) * compute**slope, "--", color="C1")
    for flops, (value, group) in lowest.items():
        beside: Any = {"xytext": (5, 4), "textcoords": "offset points", "fontsize": 7, "parse_math": False}
        axes.annotate(label(group.differs, root), (flops, value), **beside).set_in_layout(False)
    axes.set(
        xscale="log",
        yscale="log",
        xlabel=f"training compute C ({'FLOPs' if counted else '6 × weights × tokens'})",
    )
    axes.margins(0.15)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_minor_formatter(NullFormatter())
    if compute[-1] < 100 * compute[0]:
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:.0e}")
    axes.yaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())
    return [(dots, ""), (law, f"{np.exp(offset):.4g} × C^{slope:.4f}"), *_omitted(groups, root)]


def _error_bars(axes: Axes, points: Sequence[tuple[float, list[float]]], **style: Any) -> Any:
    """Draw the mean of each point's values at its place, with a bar of one deviation. One without any leaves a gap."""
    places = [place for place, _ in points]
    means, deviations = np.array([mean_and_deviation(values) for _, values in points], float).T
    return axes.errorbar(places, means, deviations, marker="o", ms=4, capsize=3, **style)


def _final_values(group: Group, y: str) -> list[float]:
    return [float(curve[1, -1]) for entry in group.complete() if (curve := _logged(entry, "step", y)).size]


def _logged(entry: Entry, *keys: str) -> np.ndarray:
    """Return the values of `keys` in the rows of a run's log that have them all, as [keys, rows]."""
    run = Run(entry["path"])
    record = run.record()
    # `upgrade` adds tokens to old rows, so no line can be skipped for lacking them.
    rarest = b"" if keys[-1] == "tokens" else json.dumps(keys[-1]).encode()
    rows = (upgrade("log row", row, record) for row, _ in run.read_log(containing=rarest))
    points = ([row.get(key) for key in keys] for row in rows)
    return np.array([point for point in points if all(map(is_number, point))], float).reshape(-1, len(keys)).T


def _left_out(group: Group) -> str:
    """Say how many of a group's runs are not complete, or return ""."""
    return "" if len(group.complete()) == len(group.entries) else f" ({count_states(group.states())})"


def _omitted(groups: Sequence[Group], root: Path) -> Legend:
    """Return a legend entry without a mark for each group that lacks some of its runs."""
    texts = [label(group.differs, root) + _left_out(group) for group in groups if _left_out(group)]
    return [(Line2D([], [], linestyle=""), text) for text in texts]


def _nothing_logged(groups: Sequence[Group], y: str) -> str:
    logged = {
        name
        for group in groups
        for entry in group.entries
        for row in Run(entry["path"]).last_rows()
        for name in row
    }
    if y in logged or not logged:
        return f"No run has a {y} to plot yet: they are unfinished, or have failed or diverged."
    return f"No run has logged {y}. {suggestion(y, logged)}"


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}


def _add_legend(figure: Figure, legend: Legend) -> None:
    """Put a short legend inside the panel. A long one goes below it, and the figure grows to keep the panel's size."""
    handles, texts = [handle for handle, _ in legend], [textwrap.fill(text, 80) for _, text in legend]
    longest = max(map(len, texts))
    if len(texts) <= 6 and longest <= 45:
        literal_legend(figure.axes[0], handles, texts, frameon=False, fontsize=8)
        return
    columns = max(80 // (longest + 8), 1)
    literal_legend(
        figure, handles, texts, frameon=False, fontsize=8, loc="outside lower center", ncols=columns
    )
    figure.set_figheight(
        figure.get_figheight() + 0.17 * sum(text.count("\n") + 1 for text in texts) / columns
    )
