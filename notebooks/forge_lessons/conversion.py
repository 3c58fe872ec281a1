"""Notebook 02: how long the documents of a shard set are, and what padding them would waste."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forge_lab.data import Shards
from forge_lab.recipes.inspect import describe, summary
from forge_lessons.settings import SourceSettings

__all__ = ["SourceSettings", "length_chart", "overview", "padding_chart", "padding_waste", "plot_waste"]


def overview(shards: Shards) -> str:
    """Describe the shards' counts, tokenizer and notes, as `forge-lab convert` does."""
    return describe(summary(shards))


def length_chart(shards: Shards) -> Figure:
    """Plot a histogram of document lengths, with training and validation stacked."""
    lengths = shards.lengths()
    bins = np.geomspace(max(lengths.min(), 1), lengths.max() + 1, 31).tolist()
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.hist(
        [shards.lengths("train"), shards.lengths("val")], bins, stacked=True, label=["training", "validation"]
    )
    axes.set(xscale="log", xlabel="tokens in a document", ylabel="documents")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    return figure


def padding_waste(lengths: np.ndarray, batch_size: int) -> float:
    """Return the share of positions that are padding, if each `batch_size` rows are padded to their longest."""
    starts = np.arange(0, len(lengths), batch_size)
    cells = np.maximum.reduceat(lengths, starts) * np.diff([*starts, len(lengths)])
    return float(1 - lengths.sum() / cells.sum())


def padding_chart(shards: Shards, batch_size: int = 8) -> Figure:
    """Plot the share of padding in one big batch, in random batches, and in batches sorted by length."""
    lengths = shards.lengths()
    wasted = {
        "all rows to the longest": padding_waste(lengths, len(lengths)),
        f"random batches of {batch_size}": padding_waste(
            np.random.default_rng(0).permutation(lengths), batch_size
        ),
        f"batches of {batch_size} of like length": padding_waste(np.sort(lengths), batch_size),
    }
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    plot_waste(figure.subplots(), wasted)
    return figure


def plot_waste(axes: Axes, wasted: Mapping[str, float]) -> None:
    """Draw a bar for each named way of batching, with its share of padding."""
    bars = axes.barh(list(wasted), [100 * share for share in wasted.values()])
    axes.bar_label(bars, fmt="%.0f%%", padding=3)
    axes.set(xlim=(0, 105), xlabel="positions that are padding (%)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
