"""A benchmark report as tables and charts. Each takes what `run_benchmarks` returns, or its JSON."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from forge_lab.widgets.display import Table

OURS, PEER = "C0", "0.7"


def figures_table(report: dict[str, Any]) -> Table:
    """Tabulate each case's figures. What failed or was not measured is listed below them, with the reason."""
    rows, notes = [], [_caption(report)]
    absent: dict[str, list[str]] = {}  # the names for each reason
    for case in report["cases"]:
        name = case["name"]
        rows += [[name, each["label"], f"{each['value']:.3g}{each['unit']}"] for each in case["figures"]]
        notes += [f"{name}: {warning}" for warning in case["warnings"]]
        for label, row in [(name, case), *((f"{name} ({way['name']})", way) for way in case["ways"])]:
            if row["reason"]:
                absent.setdefault(_absence(row), []).append(label)
    notes += [f"{', '.join(labels)}: {reason}" for reason, labels in absent.items()]
    return Table(["case", "figure", "here"], rows, notes)


def times_chart(report: dict[str, Any]) -> Figure:
    """Plot a panel for each case that ran beside a peer, with the median times, their ranges and their floors."""
    timed = [case | {"ways": [way for way in case["ways"] if way["seconds"]]} for case in report["cases"]]
    cases = [case for case in timed if len(case["ways"]) > 1] or [case for case in timed if case["ways"]]
    heights = [len(case["ways"]) + 0.5 for case in cases] or [1]
    figure = Figure(figsize=(10, 1 + 0.22 * sum(heights) + 0.75 * len(cases)), dpi=96, layout="constrained")
    figure.suptitle(_caption(report), fontsize=10, parse_math=False)
    if not cases:
        figure.text(0.5, 0.4, "Nothing was timed.", ha="center")
        return figure
    for axes, case in zip(
        figure.subplots(len(cases), squeeze=False, height_ratios=heights)[:, 0], cases, strict=True
    ):
        ways = case["ways"]
        ends = [max(*way["samples"], way["floor_seconds"] or 0) for way in ways]
        longest = max(ends)
        scale, unit = (1, "s") if longest >= 1 else (1e3, "ms") if longest >= 1e-3 else (1e6, "µs")
        for row, (way, end) in enumerate(zip(ways, ends, strict=True)):
            label = f"{way['seconds'] * scale:.3g} {unit}"
            if (way["peak_bytes"] or 0) >= 1e6:
                label += f", peak {way['peak_bytes'] / 1e6:,.0f} MB"
            colour = OURS if way["name"].startswith("ours") else PEER
            axes.barh(row, way["seconds"] * scale, height=0.7, color=colour)
            axes.hlines(
                row, min(way["samples"]) * scale, max(way["samples"]) * scale, color="black", linewidth=1
            )
            if way["floor_seconds"]:
                axes.vlines(way["floor_seconds"] * scale, row - 0.45, row + 0.45, color="C1", linewidth=2)
            axes.text(end * scale, row, f"  {label}", va="center", fontsize=8, parse_math=False)
        axes.set_yticks(range(len(ways)), [way["name"] for way in ways])
        axes.set(xlim=(0, 1.3 * longest * scale), ylim=(len(ways) - 0.5, -0.5))
        axes.set_title(f"{case['name']}: {case['work']}", loc="left", fontsize=9, parse_math=False)
        axes.set_xlabel(f"time ({unit})", fontsize=8, labelpad=1)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    keys = {"ours": OURS, "peer": PEER, "floor": "C1", "fastest to slowest round": "black"}
    handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def _absence(row: dict[str, Any]) -> str:
    return f"{'failed' if row['failed'] else 'not measured'}: {row['reason']}"


def _caption(report: dict[str, Any]) -> str:
    warning = " Too small to judge speed." if report["preset"] == "smoke" else ""
    return f"{report['card'] or report['cpu']}. Preset {report['preset']}, {report['dtype']}.{warning}"
