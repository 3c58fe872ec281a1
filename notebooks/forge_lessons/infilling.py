"""Notebook 03, and the holes of 04: fill-in-the-middle (FIM) in colour, with sliders, in counts, and learnt."""

import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from itertools import permutations, product
from string import ascii_lowercase
from typing import Any, NamedTuple

import ipywidgets
import numpy as np
from IPython.display import HTML
from matplotlib.figure import Figure

from forge_lab.data import FimTransform, FimWindows, Segment, Shards, Tokenizer, TrainingData, token_streams
from forge_lab.data.fim import Sentinels
from forge_lab.data.spelling import spell
from forge_lab.evaluation import Scorer, continuation_row
from forge_lab.lab import Lab
from forge_lab.models import Transformer
from forge_lab.recipes import pretrain
from forge_lab.recipes.convert import convert
from forge_lab.recipes.infill import infill, middle_loss
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ConvertSettings, FimSettings, GenerateSettings, PretrainSettings
from forge_lab.storage import atomic_write
from forge_lab.widgets import Table
from forge_lab.widgets.tokens import BLUE, GREEN, GREY, ORANGE, coloured
from forge_lessons.settings import FimDataSettings as FimDataSettings

_COLOURS = {"prefix": BLUE, "middle": GREEN, "suffix": ORANGE, "sentinel": GREY, "plain": "none"}
_RATES = {"fim_rate": "rate", "fim_spm_rate": "SPM rate", "fim_fragment_rate": "fragment rate"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_FUNCTIONS: dict[str, Any] = {
    "fim_rate": 0.9,
    "depth": 3,
    "hidden_size": 64,
    "num_heads": 4,
    "head_dim": 16,
    "mlp_size": 128,
    "qk_norm": True,
    "context": 32,
    "rope_theta": 100,  # the usual 10,000 leaves most features too slow to tell so few positions apart
    "batch_size": 16,
    "grad_accum": 1,
    "max_lr": 8e-3,
    "log_every": 10,
    "save_every": 1000,
    "num_workers": 0,
    "dtype": "fp32",  # at this size, neither bf16 nor compiling is faster
    "compile": False,
    "resume": True,
}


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


def function_shards(workspace: Workspace) -> Shards:
    """Return shards of 2,600 different two-line functions, whose body determines their signature."""
    path = workspace.shards_dir.with_name("functions.jsonl")
    if not path.exists():
        texts = [
            f"def {name}({x}, {y}):\n    return {x} {operator} {y}\n"
            for name, operator in _OPERATORS.items()
            for x, y in permutations(ascii_lowercase, 2)
        ]
        random.Random(0).shuffle(texts)  # or a function would give away the next
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    return convert([path], path.with_suffix(""), ConvertSettings(vocab_size=400, val_fraction=0.1))


def plan_functions(shards: Shards, lab: Lab) -> PretrainSettings:
    """Return the settings of a three-layer model that learns to fill holes in `function_shards`."""
    steps = 20 if lab.preset == "smoke" else 2000
    given = PretrainSettings(
        **lab.notebook.model_dump(include={"seed", "device"}),
        **_FUNCTIONS,
        run_name=f"fim_seed{lab.notebook.seed}",
        data_dir=shards.path,
        max_steps=steps,
        val_every=steps // 5,
    )
    return pretrain.resolve(given, lab.workspace)


class Hole(NamedTuple):
    """A text in three parts."""

    prefix: str
    middle: str
    suffix: str


def signature_holes(shards: Shards, count: int) -> list[Hole]:
    """Return up to `count` held-out functions of `function_shards`, each with its signature as the middle."""
    assert shards.tokenizer
    stream = token_streams(shards)[1]
    text = shards.tokenizer.decode(stream.read(0, len(stream)).input_ids.tolist())
    return [Hole(*parts) for parts in re.findall(r"(def )(.*)(:\n.*\n)", text)[:count]]


def suffix_table(model: Transformer, tokenizer: Tokenizer, holes: Sequence[Hole]) -> Table:
    """Tabulate the loss on the middles and the share filled exactly, with the true suffix, a wrong one and none."""
    suffixes = [hole.suffix for hole in holes]
    shown = {"true": suffixes, "another function's": suffixes[1:] + suffixes[:1], "none": [""] * len(holes)}
    sentinels, encode, greedy = (
        Sentinels.find(tokenizer),
        tokenizer.encode_piece,
        GenerateSettings(gen_length=12),
    )
    rows = []
    for (order, spm), (label, given) in product({"PSM": 0, "SPM": 1}.items(), shown.items()):
        scored, exact = [], 0
        for (prefix, middle, _), suffix in zip(holes, given, strict=True):
            prompt = sentinels.arrange(encode(prefix), [], encode(suffix), bool(spm))
            scored.append(continuation_row(prompt, encode(middle)))
            text = infill(model, tokenizer, prefix, suffix, greedy, FimSettings(fim_spm_rate=spm)).text or ""
            # Without a suffix the model rightly goes on to write a body.
            exact += (text if suffix else text.partition(":")[0]) == middle
        nats = -sum(each.log_prob for each in Scorer(model, tokenizer).likelihoods(scored))
        loss = nats / sum(len(encode(hole.middle)) for hole in holes)
        rows.append([order, label, f"{loss:.3f}", f"{exact / len(holes):.0%}"])
    header = ["order", "suffix", "loss (nats / token)", "exact match"]
    return Table(header, rows, [f"The signatures of {len(holes)} held-out functions."])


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
