"""What a saved notebook shows in place of a live dashboard, as Jupyter's bundles of MIME types."""

import base64
import os
import shlex
from collections.abc import Sequence
from html import escape

from matplotlib.figure import Figure

from forge_lab.widgets.answers import recent_answers
from forge_lab.widgets.curves import curves
from forge_lab.widgets.display import Table, png
from forge_lab.widgets.history import History

# dashboard.css hides the still. Where JupyterLab cannot load the view, this shows it in place of the error.
_STILL_STYLE = """<style>
.jp-OutputArea-child:not(:has(.forge-dashboard)):has(+ * .forge-still) { display: none; }
.jp-OutputArea-child:not(:has(.forge-dashboard)) + * .forge-still { display: block; }
</style>"""
_BUSY = (
    "If this cell is still running, so is training: <code>forge-lab runs {}</code> in a terminal follows it. "
)
_NOT_LIVE = (
    "<p>This view is not live. {}If the kernel has ended, run the cell again. In a Jupyter that run.sh did not start, "
    "run <code>./run.sh kernel</code> and reload the page.</p>"
)


def still_of(table: Table, histories: Sequence[History]) -> dict[str, str]:
    """Return `table`, with the runs' recent answers and their curves."""
    still = bundle([table, *recent_answers(histories)])
    html = _NOT_LIVE.format("") + still["text/html"]
    if histories:
        still["image/png"] = encode(curves(histories))
        html += f'<img alt="The runs\' curves" src="data:image/png;base64,{still["image/png"]}">'
    return still | _hidden_while_live(html)


def busy_still(histories: Sequence[History]) -> dict[str, str]:
    """Return a note that says how to follow runs that a cell is training."""
    folder = os.path.commonpath([history.run.path.resolve() for history in histories])
    html = _NOT_LIVE.format(_BUSY.format(escape(shlex.quote(folder))))
    return {"text/plain": "Training had not ended when this was saved."} | _hidden_while_live(html)


def bundle(tables: Sequence[Table]) -> dict[str, str]:
    """Return several tables as one output."""
    return {"text/html": "".join(map(Table.html, tables)), "text/plain": "\n\n".join(map(repr, tables))}


def encode(figure: Figure, dpi: int | None = None) -> str:
    """Render a figure as a PNG in base64."""
    return base64.b64encode(png(figure, dpi)).decode()


def _hidden_while_live(html: str) -> dict[str, str]:
    return {"text/html": f'{_STILL_STYLE}<div class="forge-still tex2jax_ignore mathjax_ignore">{html}</div>'}
