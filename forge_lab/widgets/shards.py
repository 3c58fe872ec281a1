"""Pictures of a shard set: how text is cut into tokens, and how long the documents are."""

from collections.abc import Sequence
from html import escape

import numpy as np
from IPython.display import HTML
from matplotlib.figure import Figure

from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer

_TINTS = ("rgba(31,119,180,.28)", "rgba(255,127,14,.28)")  # translucent, for light and dark themes


def token_view(tokenizer: Tokenizer, ids: Sequence[int]) -> HTML:
    """The text of `ids`, with neighbouring tokens in different tints and each id under the pointer."""
    spans = "".join(
        f'<span title="{token}" style="background:{_TINTS[i % 2]}">{escape(tokenizer.decode([int(token)]))}</span>'
        for i, token in enumerate(ids)
    )
    return HTML(f'<pre style="white-space:pre-wrap">{spans}</pre>')


def length_chart(shards: Shards) -> Figure:
    """A histogram of the documents' lengths in each split."""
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
