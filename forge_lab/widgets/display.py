"""Tables and pictures that stay in an executed notebook."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from IPython.display import Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forge_lab.settings import Settings

_CELL = 'style="text-align:left; padding:2px 14px 2px 0; white-space:pre-wrap; line-height:1.4"'
_LISTING = (
    'style="white-space:pre-wrap; overflow:auto; max-height:22em; font-size:12px; line-height:1.3; '
    'margin:4px 0; padding:6px; background:rgba(128,128,128,.15)"'
)
_LONGEST_OPEN = 15  # rows; a longer table of settings starts folded


@dataclass(frozen=True)
class Table:
    """Rows under a header, with notes below. Every value is shown as text, never as markup."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()
    listings: Sequence[str] = ()  # such as tracebacks
    summary: str = ""  # if given, the table is folded under this line

    def html(self) -> str:
        """Return the table and its notes as HTML."""

        def line(tag: str, cells: Sequence[object]) -> str:
            return "<tr>" + "".join(f"<{tag} {_CELL}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(line("td", row) for row in self.rows)
        table = f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
        if self.summary:
            table = (
                f'<details><summary style="cursor:pointer">{escape(self.summary)}</summary>{table}</details>'
            )
        notes = "".join(f"<div {_CELL}>{escape(note)}</div>" for note in self.notes)
        notes += "".join(f"<pre {_LISTING}>{escape(listing)}</pre>" for listing in self.listings)
        # The classes keep MathJax from typesetting whatever stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'

    _repr_html_ = html

    def __repr__(self) -> str:
        lines = (" | ".join(map(str, row)) for row in (self.header, *self.rows))
        return "\n".join([*lines, *self.notes, *self.listings])


def settings_table(settings: Settings, *more: Settings) -> Table:
    """Tabulate each setting's value and meaning. If several objects have a setting, the first one's is shown."""
    rows: dict[str, list[object]] = {}
    for each in (settings, *more):
        for name, value in each.model_dump().items():
            rows.setdefault(name, [name, value, type(each).model_fields[name].description])
    summary = f"All {len(rows)} settings, with their values and meanings" if len(rows) > _LONGEST_OPEN else ""
    return Table(["setting", "value", "meaning"], list(rows.values()), summary=summary)


def literal_legend(
    owner: Axes | Figure, handles: Sequence[Any], labels: Sequence[str], **options: Any
) -> None:
    """Add a legend to `owner` that shows `labels` exactly as written. `options` go to matplotlib's `legend`.

    By default matplotlib typesets text between dollar signs, and drops a label that begins with an underscore.
    """
    legend = owner.legend(handles, ["label"] * len(labels), **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def png(figure: Figure, dpi: int | None = None) -> bytes:
    """Render a figure as PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def picture(figure: Figure) -> Image:
    """Render a figure as an image that a cell can display. This avoids pyplot, which keeps every figure alive."""
    return Image(png(figure), format="png")
