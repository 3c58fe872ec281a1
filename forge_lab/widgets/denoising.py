"""Watching a diffusion model decode: a player, and a map of when each position was decided."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING

import numpy as np
from IPython.display import HTML
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from forge_lab.data import Tokenizer
from forge_lab.data.spelling import character_groups, spell

if TYPE_CHECKING:  # it loads torch, which the dashboard does without
    from forge_lab.decoding import Denoising

# Confidences that get evenly spaced colours. They crowd towards 1, as a trained model's do.
_STOPS = (0, 0.5, 0.9, 0.99, 0.999, 1)
_COLOURS = ListedColormap(colormaps["RdYlBu"](np.linspace(0.15, 0.85, 256)))  # light enough for black text

_SHOW = "this.closest('.forge-player').style.setProperty('--pass', this.value); this.nextSibling.value = this.value"
_PLAY = """
const slider = this.nextSibling, last = +slider.max;
const show = pass => { slider.value = pass; slider.oninput() };
const stop = () => { this.timer = clearInterval(this.timer); this.textContent = 'Play' };
if (this.timer) return stop();
if (+slider.value === last) show(0);
this.textContent = 'Pause';
this.timer = setInterval(() => {
  show(+slider.value + 1);
  if (+slider.value === last) stop();
}, Math.max(40, Math.min(600, 6000 / last)));
"""


def player(result: Denoising, prompt: Sequence[int], tokenizer: Tokenizer | None) -> HTML:
    """Show a decoding pass by pass, with tokens coloured by confidence. It plays without a kernel too.

    Args:
        result: One result of `denoise`.
        prompt: The ids that `denoise` was given.
        tokenizer: Turns ids into text. Without one, the ids themselves are shown.
    """
    history = dict(
        zip(result.positions, zip(result.decided_at, result.confidences, strict=True), strict=True)
    )
    ids, spans = result.filled(prompt), []
    for group in character_groups(tokenizer, ids):
        text = escape(spell(tokenizer, ids[group]))
        if decided := [history[at] for at in range(group.start, group.stop) if at in history]:
            steps, confidences = zip(*decided, strict=True)
            step, confidence = max(steps), min(confidences)  # a character appears with the last of its tokens
            text = (
                '<span style="background:rgba(128,128,128,.3); margin-right:1px; padding:3px 0">'
                f'<span title="pass {step}, confidence {confidence:.4f}" style="{_tint(confidence)}; padding:3px 1px; '
                f'opacity:clamp(0, var(--pass) - {step - 1}, 1)">{text}</span></span>'
            )
        spans.append(text)
    last = result.forward_passes
    legend = "".join(f'<span style="{_tint(stop)}; padding:1px 8px">{stop}</span>' for stop in _STOPS)
    return HTML(
        f'<div class="forge-player tex2jax_ignore mathjax_ignore" style="--pass:{last}">'
        '<div style="display:flex; flex-wrap:wrap; align-items:center; gap:6px">'
        f'<button style="width:5em" onclick="{escape(_PLAY)}">Play</button>'
        f'<input type="range" aria-label="pass" min="0" max="{last}" value="{last}" oninput="{escape(_SHOW)}">'
        f'<output style="min-width:2em; text-align:right">{last}</output><span>of {last} passes</span>'
        f'<span style="margin-left:2em">confidence {legend}</span></div>'
        '<pre style="white-space:pre-wrap; overflow-wrap:anywhere; font-size:16px; line-height:1.9; margin:8px 0">'
        f"{''.join(spans)}</pre></div>"
    )


def decision_map(results: Mapping[str, Denoising]) -> Figure:
    """Plot, for each named result, the pass at which each position was unmasked. Grey means still masked."""
    figure = Figure(figsize=(1.2 + 3.2 * max(len(results), 2), 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    passes = np.arange(1, max(result.forward_passes for result in results.values()) + 1)[:, None]
    for axes, (name, result) in zip(panels, results.items(), strict=True):
        cells = np.ones((len(passes), len(result.tokens), 4))
        cells[passes < np.array(result.decided_at)] = (0.88, 0.88, 0.88, 1)
        cells[np.array(result.decided_at) - 1, range(len(result.tokens))] = _colour(result.confidences)
        extent = (0.5, len(result.tokens) + 0.5, len(passes) + 0.5, 0.5)
        axes.imshow(cells, extent=extent, aspect="auto", interpolation="nearest")
        count = f"{result.forward_passes} pass{'es' * (result.forward_passes > 1)}"
        axes.set_title(f"{name}: {count}", fontsize=10, parse_math=False)
        axes.set_xlabel("new token")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    panels[0].set_ylabel("pass")
    bar = figure.colorbar(ScalarMappable(cmap=_COLOURS), ax=list(panels), label="confidence", pad=0.02)
    bar.set_ticks(np.linspace(0, 1, len(_STOPS)).tolist(), labels=[str(stop) for stop in _STOPS])
    return figure


def _colour(confidences: Sequence[float]) -> np.ndarray:
    """Return an RGBA colour for each confidence, [count, 4]."""
    return _COLOURS(np.interp(confidences, _STOPS, np.linspace(0, 1, len(_STOPS))))


def _tint(confidence: float) -> str:
    """Return the CSS for a token with this confidence."""
    return f"background:{to_hex(_colour([confidence])[0])}; color:#000"
