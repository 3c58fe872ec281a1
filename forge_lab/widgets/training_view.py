"""The dashboard's two halves: a table of each run's latest figures, and the curves."""

from collections.abc import Sequence
from datetime import timedelta

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from forge_lab.widgets.display import Table
from forge_lab.widgets.history import History

_SMALL_PANELS = {"lr": "learning rate", "grad_norm": "gradient norm"}


def status_table(histories: Sequence[History]) -> Table:
    header = [
        "run",
        "state",
        "step",
        "loss",
        "val loss",
        "bits / byte",
        "tokens / s",
        "MFU",
        "memory",
        "time left",
    ]
    rows, notes = [], []
    for history in histories:
        train, val, status = history.train.latest, history.val.latest, history.status
        stop, left = history.settings.get("max_steps"), history.seconds_left()
        rows.append(
            [
                history.name,
                status["state"],
                f"{status.get('step', 0):,}" + (f" / {stop:,}" if stop else ""),
                _number(train.get("loss"), "{:.3f}"),
                _number(val.get("val_loss"), "{:.3f}"),
                _number(val.get("val_bpb"), "{:.3f}"),
                _number(train.get("tok_per_sec"), "{:,.0f}"),
                _number(train.get("mfu"), "{:.1%}"),
                _number(train.get(_memory_key(history)), "{:.1f} GB"),
                "–" if left is None else str(timedelta(seconds=round(left))),
            ]
        )
        if status.get("dropped_steps"):
            notes.append(f"{history.name}: {status['dropped_steps']} non-finite updates were dropped.")
        if status.get("error"):
            notes.append(f"{history.name}: {status['error']}")
    return Table(header, rows, notes)


def curves(histories: Sequence[History]) -> Figure:
    """The loss beside four small panels, each run in its own colour."""
    # Fixed margins: an automatic layout would double the time of a frame.
    figure = Figure(figsize=(11, 4.4), dpi=96)
    margins = {"left": 0.06, "right": 0.985, "top": 0.96, "bottom": 0.11, "wspace": 0.33, "hspace": 0.17}
    # A ternary run's λ takes the place of the speed, which the table still gives.
    blended = any("lambda" in history.train.latest for history in histories)
    small = _SMALL_PANELS | ({"lambda": "λ (1 is ternary)"} if blended else {"tok_per_sec": "tokens / s"})
    panels = figure.subplot_mosaic(
        [["loss", "lr", "grad_norm"], ["loss", list(small)[-1], "memory"]],
        width_ratios=[2.3, 1, 1],
        gridspec_kw=margins,
        sharex=True,
    )
    lines, labels = [], []
    for number, history in enumerate(histories):
        colour = f"C{number}"
        lines += panels["loss"].plot(*history.train.points("loss"), color=colour, alpha=0.45, linewidth=1)
        lines += panels["loss"].plot(*history.val.points("val_loss"), "o-", color=colour, markersize=4)
        labels += [f"{history.name}: training", f"{history.name}: validation"]
        for panel, key in {**{key: key for key in small}, "memory": _memory_key(history)}.items():
            steps, values = history.train.points(key)
            panels[panel].plot(steps, values, "-" if len(steps) > 1 else ".", color=colour, linewidth=1.2)
    for text in panels["loss"].legend(lines, labels, loc="upper right", fontsize=9).get_texts():
        text.set_parse_math(False)

    kinds = sorted({"GPU" if _memory_key(history) == "vram_gb" else "RAM" for history in histories})
    for name, label in {
        "loss": "loss (nats / token)",
        **small,
        "memory": f"{' or '.join(kinds)} (GB)",
    }.items():
        axes = panels[name]
        axes.set_ylabel(label)
        axes.grid(alpha=0.25)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        if name != "loss":
            axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
            axes.yaxis.set_major_locator(MaxNLocator(4))
        if name not in ("lr", "grad_norm"):
            axes.set_xlabel("step")
    panels["loss"].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    panels["lr"].yaxis.set_major_formatter(
        lambda rate, _: f"{rate:.1e}".replace("e-0", "e-") if rate else "0"
    )
    if blended:
        panels["lambda"].set_yticks([0, 0.5, 1])
    else:
        panels["tok_per_sec"].yaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _memory_key(history: History) -> str:
    return "ram_gb" if history.train.latest.get("vram_gb") is None else "vram_gb"


def _number(value: float | None, template: str) -> str:
    return "–" if value is None else template.format(value)
