"""Notebook 03, and the holes of 04: fill-in-the-middle (FIM) in colour, with sliders, and in counts."""

from collections import Counter
from collections.abc import Sequence

import ipywidgets
import numpy as np
from IPython.display import HTML
from matplotlib.figure import Figure

from forge_lab.data import FimTransform, FimWindows, Segment, Shards, Tokenizer, TrainingData
from forge_lab.lab import Lab
from forge_lab.models import Transformer
from forge_lab.recipes import pretrain
from forge_lab.recipes.infill import infill, middle_loss
from forge_lab.settings import FimSettings, GenerateSettings, PretrainSettings
from forge_lab.widgets import Table
from forge_lab.widgets.tokens import BLUE, GREEN, GREY, ORANGE, coloured, spell
from forge_lessons.settings import FimDataSettings

_COLOURS = {"prefix": BLUE, "middle": GREEN, "suffix": ORANGE, "sentinel": GREY, "plain": "none"}
_RATES = {"fim_rate": "rate", "fim_spm_rate": "SPM rate", "fim_fragment_rate": "fragment rate"}


def fim_view(tokenizer: Tokenizer, segments: Sequence[Segment]) -> HTML:
    """Show an example's `segments` in the order in which the model reads them, coloured by role."""
    spans = (
        (spell(tokenizer, ids) + ("\n" if role == "end" else ""), _COLOURS.get(role, GREY), role)
        for role, ids in segments
    )
    return HTML(coloured(spans, _COLOURS))


def infill_view(prefix: str, middle: str, suffix: str) -> HTML:
    """Show a generated `middle` between the `prefix` and the `suffix` that the model was given."""
    parts = {"prefix": prefix, "middle": middle, "suffix": suffix}
    legend = {role: _COLOURS[role] for role in parts}
    return HTML(coloured(((text, legend[role], role) for role, text in parts.items()), legend))


def fim_explorer(tokenizer: Tokenizer, ids: Sequence[int], settings: FimSettings) -> ipywidgets.VBox:
    """Show the FIM transform of the document `ids`, with sliders for the rates in `settings` and for the draw."""
    sliders = {
        name: ipywidgets.FloatSlider(getattr(settings, name), min=0, max=1, step=0.05, description=label)
        for name, label in _RATES.items()
    }
    draw, view = ipywidgets.IntSlider(0, min=0, max=99, description="draw"), ipywidgets.HTML()
    transform = FimTransform(tokenizer, settings)

    def redraw(_change: object = None) -> None:
        transform.settings = settings.replace(**{name: slider.value for name, slider in sliders.items()})
        view.value = fim_view(tokenizer, transform.apply(np.array(ids), draw.value)).data

    for slider in (*sliders.values(), draw):
        slider.style.description_width = "7em"
        slider.observe(redraw, "value")
    redraw()
    return ipywidgets.VBox(
        [ipywidgets.HBox([*sliders.values(), draw], layout={"flex_flow": "row wrap"}), view]
    )


def role_chart(windows: FimWindows, count: int = 300) -> Figure:
    """Plot the share of tokens in each FIM role, over the first `count` training examples of `windows`."""
    tokens = Counter[str]()
    for index in range(count):
        for role, ids in windows.segments(index):
            tokens[role] += len(ids)
    roles = ["plain", "prefix", "middle", "suffix", "sentinel", "end", "pad"]
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["0.75", "C0", "C2", "C1", "0.45", "0.45", "0.45"]
    bars = axes.bar(roles, [100 * tokens[role] / tokens.total() for role in roles], color=colours)
    axes.bar_label(bars, fmt="%.1f%%", padding=2)
    axes.set(xlabel=f"role, in {count} examples", ylabel="share of tokens (%)")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plan_trial(settings: FimDataSettings, shards: Shards, steps: int, lab: Lab) -> PretrainSettings:
    """Return the settings of a two-layer model that trains on `shards` for `steps` steps."""
    given = settings.model_dump() | lab.notebook.model_dump(include={"seed", "device"})
    small = PretrainSettings(**given, run_name="fim_cuts", depth=2, num_workers=0, max_steps=steps)
    return pretrain.resolve(small.replace(data_dir=shards.path), lab.workspace)


def fill_hole(
    model: Transformer, data: TrainingData, prefix: str, suffix: str, settings: FimSettings
) -> HTML:
    """Show the likeliest middle between `prefix` and `suffix`, from a model that trained with `settings`."""
    assert data.tokenizer  # a run with FIM has one
    middle = infill(model, data.tokenizer, prefix, suffix, GenerateSettings(gen_length=24), settings)
    return infill_view(prefix, middle.text or "", suffix)


def middle_table(model: Transformer, data: TrainingData, settings: FimSettings) -> Table:
    """Tabulate the loss on holes in the validation text, with the true suffix, a wrong one and none."""
    assert data.tokenizer  # a run with FIM has one
    holes = middle_loss(model, data.tokenizer, data.val, settings)
    rows = [
        ["with the suffix", f"{holes.with_suffix:.3f}"],
        ["with another text's suffix", f"{holes.with_wrong_suffix:.3f}"],
        ["without the suffix, left to right", f"{holes.without_suffix:.3f}"],
    ]
    return Table(["the middle", "loss (nats / token)"], rows, [f"Over {holes.tokens:,} tokens."])
