"""A model's scores: how they are shown, and how a run's folder keeps them. Needs no torch."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

SCORES_FILE = "scores.jsonl"
_LOSSES = ("loss", "perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")


@dataclass(frozen=True)
class Score:
    """One metric of one task.

    Attributes:
        stderr: The standard error over the task's items. None if it cannot be estimated.
        chance: What a uniform guess scores. None if that is not defined.
        count: The items scored: documents, problems or windows of text.
        bound: Whether the value comes from a diffusion model's bound on the likelihood.
    """

    task: str
    metric: str
    value: float
    stderr: float | None
    chance: float | None
    count: int
    bound: bool = False

    def __str__(self) -> str:
        """Format as "value ± error". `≤` marks an upper bound, and `*` a score whose choices were ranked by bounds."""
        text = _number(self.value) + ("" if self.stderr is None else f" ± {_number(self.stderr, self.value)}")
        if not self.bound:
            return text
        return f"≤ {text}" if self.metric in _LOSSES else f"{text} *"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def scores_table(scores: Sequence[Score]) -> tuple[list[str], list[list[str]]]:
    """Return a header, and a row of text for each score."""
    rows = [
        [s.task, s.metric, str(s), "-" if s.chance is None else _number(s.chance), f"{s.count:,}"]
        for s in scores
    ]
    return ["task", "metric", "score ± standard error", "chance", "items"], rows


def ratio_with_error(totals: Sequence[float], sizes: Sequence[float]) -> tuple[float, float | None]:
    """Return sum(totals) / sum(sizes), and its standard error over the items. With sizes of 1 it is a mean."""
    count, ratio = len(totals), sum(totals) / sum(sizes)
    if count < 2:
        return ratio, None
    squares = sum((total - ratio * size) ** 2 for total, size in zip(totals, sizes, strict=True))
    return ratio, math.sqrt(squares * count / (count - 1)) / sum(sizes)


def record_scores(run_dir: Path, step: int, scores: Sequence[Score], settings: Mapping[str, Any]) -> None:
    """Append the scores of the checkpoint at `step` to the run's file, so that no earlier score is lost."""
    line = json.dumps({"step": step, "scores": [s.to_json() for s in scores], "settings": settings})
    with (run_dir / SCORES_FILE).open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")  # a full disk or a kill cut the last line short
        file.write(b"\n" * torn + line.encode() + b"\n")


def latest_scores(run_dir: Path) -> tuple[int | None, list[Score]]:
    """Return the highest step that was scored, and its latest score on each task. Damaged lines are skipped."""
    steps: dict[int, dict[str, list[Score]]] = {}
    with suppress(FileNotFoundError), (run_dir / SCORES_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                entry, tasks = json.loads(line), dict[str, list[Score]]()
                for score in (Score(**fields) for fields in entry["scores"]):
                    scores_table([score])  # raises if a field has the wrong type
                    tasks.setdefault(score.task, []).append(score)
                steps.setdefault(int(entry["step"]), {}).update(tasks)
    if not steps:
        return None, []
    return max(steps), [score for scores in steps[max(steps)].values() for score in scores]


def scores_in_brief(scores: Sequence[Score], most: int = 4) -> str:
    """Format the first metric of the first `most` tasks as one line, for a list of runs."""
    first: dict[str, Score] = {}
    for score in scores:
        first.setdefault(score.task, score)
    shown = [f"{s.task} {s.metric} {s}" for s in list(first.values())[:most]]
    return "; ".join(shown + ([f"{len(first) - most} more"] if len(first) > most else []))


def _number(value: float, like: float = 0) -> str:
    """Format a number. Pass a standard error's score as `like`, so that both get the same decimals."""
    size = abs(like or value)
    return format(value, ".3f" if size < 100 else ",.0f" if size < 1e7 else ".2e")
