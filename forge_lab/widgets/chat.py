"""A box to chat in, and several models' scores side by side."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any, Protocol

import ipywidgets
from matplotlib.figure import Figure

from forge_lab.errors import ForgeError
from forge_lab.scores import Score
from forge_lab.widgets.display import Table
from forge_lab.widgets.waiting import WaitingSign

_BUBBLE = "white-space:pre-wrap; line-height:1.4; margin:4px 0; padding:6px 10px; border-radius:6px"
_STYLES = {
    "user": f"{_BUBBLE}; margin-left:15%; background:rgba(31,119,180,.18)",
    "model": f"{_BUBBLE}; margin-right:15%; background:rgba(128,128,128,.15); font-family:monospace",
    "notice": "line-height:1.4; opacity:.7; font-style:italic",
}
_PER_TOKEN = ("loss", "perplexity")  # metrics that cannot be compared between tokenizers


class Conversation(Protocol):
    """The part of `forge_lab.recipes.chat.Chat` that `ChatBox` uses."""

    notice: str

    def send(self, message: str, on_text: Callable[[str], Any]) -> str: ...

    def reset(self) -> None: ...


class ChatBox(ipywidgets.VBox):
    """A widget for talking to `chat`, with a transcript and a text field. Answers appear as they are generated."""

    def __init__(self, chat: Conversation) -> None:
        self.chat, self._entries = chat, list[list[str]]()
        self.transcript = ipywidgets.HTML()
        self.field = ipywidgets.Textarea(placeholder="Your message", rows=2, layout={"flex": "1"})
        self.send_button = ipywidgets.Button(description="Send", button_style="primary")
        self.reset_button = ipywidgets.Button(description="New chat")
        waiting = WaitingSign(self.send_button)  # first, so that it clears before the answer is generated
        self.send_button.on_click(lambda _: self.send(self.field.value))
        self.reset_button.on_click(lambda _: self.reset())
        controls = ipywidgets.HBox([self.field, self.send_button, self.reset_button, waiting])
        super().__init__([self.transcript, controls])

    def send(self, message: str) -> None:
        """Send a message, as the button does."""
        if not message.strip():
            return
        answer = ["model", ""]
        self._entries += [["user", message], answer]
        self.field.value, self.send_button.disabled = "", True

        def show(text: str) -> None:
            answer[1] += text
            self._draw()

        try:
            show("")
            self.chat.send(message, show)
            notice = self.chat.notice
        except (ForgeError, KeyboardInterrupt) as error:  # raised in a callback, it would go to a hidden log
            notice, self.field.value = str(error) or "Stopped. The model will not see this exchange.", message
        finally:
            self.send_button.disabled = False
        self._entries.append(["notice", notice])
        self._draw()

    def reset(self) -> None:
        """Clear the transcript and start a new conversation."""
        self.chat.reset()
        self._entries = []
        self._draw()

    def _draw(self) -> None:
        body = "".join(
            f'<div style="{_STYLES[kind]}">{escape(text)}</div>' for kind, text in self._entries if text
        )
        # The classes keep MathJax from typesetting whatever stands between two dollar signs.
        self.transcript.value = f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def comparison_table(models: Mapping[str, Sequence[Score]], notes: Sequence[str] = ()) -> Table:
    """Tabulate each named model's scores in a column, with a row for each task and metric and `notes` below."""
    rows = [
        [
            task,
            metric,
            *(scores.get(name, "-") for name in models),
            "-" if chance is None else f"{chance:.3f}",
        ]
        for (task, metric), (scores, chance) in _group_by_metric(models).items()
    ]
    return Table(["task", "metric", *models, "chance"], rows, notes)


def comparison_chart(models: Mapping[str, Sequence[Score]]) -> Figure:
    """Plot a panel for each task and metric: a bar with its standard error for each model, and a line at chance."""
    measures, names = _group_by_metric(models), list(models)
    columns = min(len(measures), 3)
    rows = -(-len(measures) // columns)
    figure = Figure(figsize=(11, rows * (1.1 + 0.35 * len(names))), dpi=96, layout="constrained")
    for number, ((task, metric), (scores, chance)) in enumerate(measures.items()):
        axes = figure.add_subplot(rows, columns, number + 1)
        for name, score in scores.items():
            place = names.index(name)
            axes.barh(place, score.value, xerr=score.stderr, color=f"C{place}", capsize=3)
        if chance:
            axes.axvline(chance, color="grey", linestyle="--")
        axes.set_yticks(range(len(names)), names if number % columns == 0 else [], parse_math=False)
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.set_title(task, fontsize=10, parse_math=False)
        lower = metric == "bits_per_byte" or "perplexity" in metric
        axes.set_xlabel(metric + " (lower is better)" * lower + "; dashed: chance" * bool(chance), fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _group_by_metric(
    models: Mapping[str, Sequence[Score]],
) -> dict[tuple[str, str], tuple[dict[str, Score], float | None]]:
    """Map each (task, metric) to every model's score, and the first model's chance level."""
    measures: dict[tuple[str, str], tuple[dict[str, Score], float | None]] = {}
    for name, scores in models.items():
        by_bytes = {score.task for score in scores if score.metric == "bits_per_byte"}
        for score in scores:
            if not (score.task in by_bytes and score.metric in _PER_TOKEN):
                measures.setdefault((score.task, score.metric), ({}, score.chance))[0][name] = score
    return measures
