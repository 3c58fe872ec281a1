"""Notebook 06: what its examples look like, what padding them costs, and its adapter before and after tuning."""

import numpy as np
from IPython.display import HTML
from matplotlib.figure import Figure

from forge_lab.data import IGNORE, Example, Row, Tokenizer, TrainingData
from forge_lab.recipes import migration_scores, tune
from forge_lab.recipes.loading import find_model
from forge_lab.recipes.migrate import proposer
from forge_lab.recipes.tune import Answerer
from forge_lab.recipes.tune_base import pretrained_run
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import TuneSettings
from forge_lab.widgets import Table, label_view
from forge_lessons.conversion import padding_waste, plot_waste

__all__ = ["Answerer", "example_view", "padding_chart", "plan_trial", "proposer", "score_table"]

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
    left.spines[["top", "right"]].set_visible(False)
    plot_waste(right, wasted)
    return figure


def score_table(before: Answerer, after: Answerer, arch: str, preset: str, note: str) -> Table:
    """Score the rules, and the model `before` and `after` tuning, on as many test pairs as suit the preset."""
    tests = migration_scores.held_out(per_family=6 if preset == "gpu" else 1)
    tests = tests[::5] if preset == "smoke" else tests
    scores = migration_scores.compare(tests, before, after, arch)
    return Table(*migration_scores.table(scores), [f"On {len(tests)} pairs, {note}."])


def plan_trial(settings: TuneSettings, workspace: Workspace) -> TuneSettings:
    """Return the settings for the same adapter on notebook 04's model as it is now, and the kit's own pairs."""
    small = find_model(pretrained_run(workspace, settings))
    trial = TuneSettings(
        **settings.model_dump(include={"seed", "device", "lora_rank", "lora_alpha"}),
        model=small.folder,
        run_dir=workspace.run_dir(f"small_base_lora_{small.fingerprint[:6]}"),
    )
    return tune.resolve(trial, workspace)
