"""What tuning examples look like, and what padding them costs."""

import numpy as np
from IPython.display import HTML
from matplotlib.figure import Figure

from forge_lab.data.examples import IGNORE, Example, TrainingData
from forge_lab.data.formats.token_file import Row
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.settings import TuneSettings
from forge_lab.widgets.shard_charts import padding_waste
from forge_lab.widgets.tokens import label_view

_STEPS, _BATCHES = 50, 8  # the steps to sample, and the least number of batches in each


def example_view(tokenizer: Tokenizer | None, example: Example) -> HTML:
    """Show an example's text, with the tokens that count towards the loss in green."""
    ids = np.r_[example.input_ids, example.targets[-1:]]
    known = ids != IGNORE  # a chat template may put a newline after the end token
    return label_view(tokenizer, Row(ids[known], np.r_[IGNORE, example.targets][known]))


def padding_chart(data: TrainingData, settings: TuneSettings) -> Figure:
    """Plot the lengths of a sample of training examples, and the share of padding under three kinds of batching."""
    size, rng = settings.batch_size * max(settings.grad_accum, _BATCHES), np.random.default_rng(0)
    steps = np.reshape([len(data.train[index].input_ids) for index in range(_STEPS * size)], (-1, size))

    def waste(rows: np.ndarray) -> float:
        return padding_waste(rows[rows > 0], settings.batch_size)

    wasted = {
        f"to {settings.context:,} tokens": 1 - steps[steps > 0].mean() / int(settings.context or 0),
        "to the batch's longest": waste(rng.permuted(steps, axis=1)),
        f"sorted, in steps of {size}": waste(np.sort(steps)),
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.hist(steps[steps > 0], 30)
    left.set(xlabel="tokens in an example", ylabel="examples in a sample")
    bars = right.barh(list(wasted), [100 * share for share in wasted.values()])
    right.bar_label(bars, fmt="%.0f%%", padding=3)
    right.set(xlabel="positions that are padding (%)", xlim=(0, 105))
    right.invert_yaxis()
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure
