"""Text with its tokens coloured: by boundary, by whether they are trained on, or by their part in infilling."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle, groupby

from IPython.display import HTML

from forge_lab.data import IGNORE, Row, Tokenizer
from forge_lab.data.spelling import character_groups, spell

# Translucent, for light and dark themes.
BLUE, ORANGE = "rgba(31,119,180,.30)", "rgba(255,127,14,.35)"
GREEN, GREY = "rgba(44,160,44,.35)", "rgba(128,128,128,.30)"


def token_view(tokenizer: Tokenizer | None, ids: Sequence[int]) -> HTML:
    """Show the text of `ids` with tokens in alternating colours. Pointing at a token shows its id.

    Tokens that share a character get one colour, and show all their ids.
    """
    groups = (ids[group] for group in character_groups(tokenizer, ids))
    spans = (
        (spell(tokenizer, tokens), colour, " ".join(map(str, tokens)))
        for tokens, colour in zip(groups, cycle([BLUE, ORANGE]))
    )
    return HTML(coloured(spans))


def label_view(tokenizer: Tokenizer | None, row: Row) -> HTML:
    """Show a row's text, with the tokens that count towards the loss in green."""
    ids, trained = row.input_ids.tolist(), row.labels_or_ids() != IGNORE
    runs = groupby(character_groups(tokenizer, ids), lambda group: GREEN if trained[group].any() else "none")
    spans = ((spell(tokenizer, [i for group in run for i in ids[group]]), colour, "") for colour, run in runs)
    return HTML(coloured(spans, {"trained": GREEN, "read, but not trained": "none"}))


def coloured(spans: Iterable[tuple[str, str, str]], legend: Mapping[str, str] | None = None) -> str:
    """Return HTML for (text, background colour, tooltip) spans, under a `legend` of names and colours."""
    keys = "".join(
        f'<span style="background:{colour};border:1px solid {GREY};padding:1px 6px;margin-right:6px">'
        f"{escape(name)}</span>"
        for name, colour in (legend or {}).items()
    )
    body = "".join(
        f'<span title="{escape(title)}" style="background:{colour}">{escape(text)}</span>'
        for text, colour, title in spans
    )
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><div style="margin-bottom:6px">{keys}</div>'
        f'<pre style="white-space:pre-wrap;font-family:monospace;line-height:1.35;margin:0 0 8px">{body}</pre></div>'
    )
