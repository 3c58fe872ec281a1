"""Text with its tokens coloured: by boundary, by whether they are trained on, or by their part in infilling."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import groupby

from IPython.display import HTML

from forge_lab.data import IGNORE, Row, Tokenizer

# Translucent, for light and dark themes.
BLUE, ORANGE = "rgba(31,119,180,.30)", "rgba(255,127,14,.35)"
GREEN, GREY = "rgba(44,160,44,.35)", "rgba(128,128,128,.30)"


def token_view(tokenizer: Tokenizer | None, ids: Sequence[int]) -> HTML:
    """Show the text of `ids` with tokens in alternating colours. Pointing at a token shows its id."""
    spans = ((spell(tokenizer, [token]), (BLUE, ORANGE)[i % 2], str(token)) for i, token in enumerate(ids))
    return HTML(coloured(spans))


def label_view(tokenizer: Tokenizer | None, row: Row) -> HTML:
    """Show a row's text, with the tokens that count towards the loss in green."""
    pairs = zip(row.input_ids.tolist(), (row.labels_or_ids() != IGNORE).tolist(), strict=True)
    runs = [(trained, [token for token, _ in run]) for trained, run in groupby(pairs, lambda pair: pair[1])]
    spans = ((spell(tokenizer, ids), GREEN if trained else "none", "") for trained, ids in runs)
    return HTML(coloured(spans, {"trained": GREEN, "read, but not trained": "none"}))


def spell(tokenizer: Tokenizer | None, ids: Sequence[int]) -> str:
    """Decode `ids` to text. Without a tokenizer, write the ids themselves."""
    return (
        tokenizer.decode_piece([int(token) for token in ids]) if tokenizer else "".join(f"{i} " for i in ids)
    )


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
