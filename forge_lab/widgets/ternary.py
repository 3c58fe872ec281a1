"""Histograms that show how ternary rounding changes a layer's weights."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from forge_lab.models.ternary_layers import quantise_weight

REACH = 3.05  # in mean magnitudes; with 61 bins, -1, 0 and 1 each lie in the middle of one


def weight_histograms(weights: Mapping[str, Tensor], blends: Sequence[float] = (0, 0.5, 0.8, 1)) -> Figure:
    """Plot a row of histograms for each weight matrix, as it is blended towards its ternary form.

    Args:
        weights: Each row's label, and its latent (unrounded) weights, [out_features, in_features].
        blends: Each column's λ. At 0 the weights are unchanged, and at 1 they are ternary.
    """
    figure = Figure(figsize=(11, 0.6 + 2 * len(weights)), dpi=96, layout="constrained")
    panels = figure.subplots(len(weights), len(blends), sharex=True, squeeze=False)
    edges = torch.linspace(-REACH, REACH, 62).numpy()
    for row, (label, weight) in zip(panels, weights.items(), strict=True):
        codes, scale = quantise_weight(weight)
        for axes, blend in zip(row, blends, strict=True):
            values = torch.lerp(weight.detach().float() / scale, codes, blend).cpu()
            shares = values.histc(len(edges) - 1, -REACH, REACH) / values.numel()
            axes.stairs(shares.numpy(), edges, fill=True, color="C0")
            axes.set_title(f"λ = {blend:g}", fontsize=10)
            axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel(label, parse_math=False)
    figure.supxlabel("weight / mean magnitude", fontsize=10)
    return figure
