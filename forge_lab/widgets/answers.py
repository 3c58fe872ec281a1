"""A few of the answers that a run has just sampled, with their rewards."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError
from forge_lab.storage import is_number, read_json
from forge_lab.widgets.display import Table
from forge_lab.widgets.history import History

GROUPS = 2
MOST_CHARACTERS, MOST_LINES = 300, 6  # of a text


def recent_answers(histories: Sequence[History]) -> list[Table]:
    """Return a table for the run that sampled answers last, or none if no run has."""
    found = []
    for history in histories:
        with suppress(OSError):
            found.append((history.run.answers_path.stat().st_mtime_ns, history))
    if found:
        written, history = max(found, key=lambda each: each[0])
        # A damaged file costs only this table.
        with suppress(ForgeError, OSError, LookupError, TypeError, ValueError, AttributeError):
            size = history.record["settings"]["group_size"]
            return [_table(history.run.answers_path, history.label, size, (written, history.step))]
    return []


@lru_cache(maxsize=8)
def _table(path: Path, label: str, size: int, _version: object) -> Table:
    """Tabulate the best and the worst answer of the groups whose rewards differ most, since those teach most."""
    stored = read_json(path)
    groups = [stored["answers"][start : start + size] for start in range(0, len(stored["answers"]), size)]
    ends = sorted(map(_best_and_worst, groups), key=lambda pair: _score(pair[-1]) - _score(pair[0]))[:GROUPS]
    extras = list(dict.fromkeys(name for pair in ends for each in pair for name in each["extras"]))
    rows = [
        [
            "" if place else _clip(each["prompt"][::-1])[::-1],  # a prompt ends with its question
            "skipped" if each["reward"] is None else f"{each['reward']:.3f}",
            _clip(each["answer"]) + " [cut off]" * each["cut_off"],
            *(_clip(each["extras"].get(name, "")) for name in extras),
        ]
        for pair in ends
        for place, each in enumerate(pair)
    ]
    return Table(
        [f"prompt ({label}, step {stored['step']:,})", "reward", "best and worst answer", *extras], rows
    )


def _best_and_worst(group: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return two answers. Skipped ones count only if the whole group was skipped."""
    ranked = sorted([each for each in group if is_number(each["reward"])] or group, key=_score, reverse=True)
    return ranked[:1] + ranked[1:][-1:]


def _score(answer: dict[str, Any]) -> float:
    return answer["reward"] or 0


def _clip(text: str) -> str:
    kept = "\n".join(text[:MOST_CHARACTERS].split("\n")[:MOST_LINES])
    return kept if kept == text else f"{kept}…"
