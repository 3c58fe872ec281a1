"""Views of fill-in-the-middle (FIM): one example in colour, sliders to change it, and counts over many."""

from collections import Counter
from collections.abc import Sequence

import ipywidgets
import numpy as np
from IPython.display import HTML
from matplotlib.figure import Figure

from forge_lab.data.fim import FimTransform, Segment
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.data.windows import FimWindows
from forge_lab.settings import FimSettings
from forge_lab.widgets.tokens import BLUE, GREEN, GREY, ORANGE, coloured, spell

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
