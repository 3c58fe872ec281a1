"""Notebook 01: a hardware report as tables and a chart."""

import re
from html import escape

from IPython.display import HTML
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forge_lab.hardware import Report, examine
from forge_lab.widgets.display import literal_legend

__all__ = ["diagnosis_list", "examine", "report_table", "speed_chart"]

_LEFT = "text-align:left;vertical-align:top"
_COLOURS = {"error": "#d62728", "warning": "#e69f00"}


def report_table(report: Report, *headings: str) -> HTML:
    """Tabulate the report's sections that `headings` names: Machine, Versions, Checks or Speed."""
    sections = report.sections()
    rows = []
    for heading in headings:
        rows.append(f'<tr><th colspan="2" style="{_LEFT}">{escape(heading)}</th></tr>')
        for row in sections[heading]:
            rows.append("<tr>" + "".join(f'<td style="{_LEFT}">{_html(cell)}</td>' for cell in row) + "</tr>")
    return HTML(f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>')


def diagnosis_list(report: Report) -> HTML:
    """List each problem in the report with its fix."""
    items = [
        f'<p style="border-left:4px solid {_COLOURS[d.severity]};padding-left:0.8em">'
        f"<b>{d.severity.capitalize()}:</b> {_html(d.problem)}<br><b>Fix:</b> {_html(d.fix)}</p>"
        for d in report.diagnoses
    ]
    nothing = _html(report.refusal or "Nothing is wrong.")
    return HTML(f'<div class="tex2jax_ignore mathjax_ignore">{"".join(items) or nothing}</div>')


def speed_chart(report: Report) -> Figure:
    """Plot the measured matmul rate and bandwidth by size, with the card's peak rates where they are known."""
    figure = Figure(figsize=(10, 3.8), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2)
    peak = report.peak
    figure.suptitle(report.gpu.name if report.gpu else f"CPU: {report.cpu}", parse_math=False)
    left.set(title="Matrix multiplication", xlabel="side of the square matrices", ylabel="TFLOP/s")
    right.set(
        title="Memory bandwidth", xlabel="size of the copied tensor (MiB)", ylabel="GB/s, read + written"
    )
    _plot(left, report.matmul.rates, report.matmul.detail, peak.bf16_tflops if peak else None)
    _plot(right, report.bandwidth.rates, report.bandwidth.detail, peak.bandwidth_gbs if peak else None)
    return figure


def _plot(axes: Axes, rates: tuple[tuple[int, float], ...], detail: str, peak: float | None) -> None:
    """Draw a bar for each (size, rate) pair, and a line at `peak`."""
    if not rates:
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        return
    values = [rate for _, rate in rates]
    bars = axes.bar([str(size) for size, _ in rates], values, width=0.6, label=f"measured ({detail})")
    labels = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values]
    if peak:
        axes.axhline(peak, color="0.3", linestyle="--", label=f"data-sheet peak: {peak:,.0f}")
        labels = [f"{label} ({value / peak:.0%})" for label, value in zip(labels, values, strict=True)]
    axes.bar_label(bars, labels, padding=3, fontsize=8, bbox={"facecolor": "white", "linewidth": 0, "pad": 1})
    axes.set_ylim(0, 1.25 * max(*values, peak or 0))
    literal_legend(
        axes, *axes.get_legend_handles_labels(), loc="upper center", ncols=2, frameon=False, fontsize=9
    )
    axes.spines[["top", "right"]].set_visible(False)


def _html(text: str) -> str:
    """Escape text for HTML, and set what stands in backticks as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
