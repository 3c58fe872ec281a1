"""A table and a chart of the speed and accuracy of decoding strategies."""

from collections.abc import Sequence
from itertools import cycle

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from forge_lab.decoding.comparison import Score
from forge_lab.widgets.display import Table, literal_legend


def score_table(scores: Sequence[Score]) -> Table:
    """Tabulate each strategy's accuracy, passes and time. Speed is relative to the first of `scores`."""
    return Table(
        ["strategy", "right", "passes", "tokens a pass", "ms a problem", "speed"],
        [
            [
                s.name,
                f"{s.accuracy:.1%}",
                f"{s.passes:.1f}",
                f"{s.tokens_a_pass:.2f}",
                f"{s.seconds * 1e3:.1f}",
                f"{scores[0].seconds / s.seconds:.1f}×",
            ]
            for s in scores
        ],
    )


def score_chart(scores: Sequence[Score]) -> Figure:
    """Plot accuracy against tokens a pass and against speed, with a line for each family of strategies.

    Scores without a family are left out, unless none has one. Markers are hollow, because many coincide.
    """
    lines: dict[str, list[Score]] = {}
    for score in [score for score in scores if score.family] or scores:
        lines.setdefault(score.family or score.name, []).append(score)
    figure = Figure(figsize=(11, 4), layout="constrained")
    by_tokens, by_speed = figure.subplots(1, 2, sharey=True)
    for line, marker in zip(lines.values(), cycle("osDd^v<>pPXh*")):
        line.sort(key=lambda score: score.tokens_a_pass)
        right = [100 * score.accuracy for score in line]
        style = {"marker": marker, "markersize": 9, "markeredgewidth": 1.6, "fillstyle": "none"}
        by_tokens.plot([score.tokens_a_pass for score in line], right, **style)
        by_speed.plot([scores[0].seconds / score.seconds for score in line], right, **style)
    for axes, label in ((by_tokens, "tokens a pass"), (by_speed, "speed, relative to the table's first row")):
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    by_tokens.set(ylabel="right answers (%)", ylim=(-4, 104))
    literal_legend(figure, list(by_tokens.lines), list(lines), loc="outside right center", labelspacing=0.8)
    return figure
