"""A model's scores: how they are shown, and how a run's folder keeps them. Needs no torch."""

import json
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

SCORES_FILE = "scores.jsonl"
LOWER_IS_BETTER = ("loss", "perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")
# Settings that a task's name stands for, and those that change no score.
_NOT_SHOWN = {"data_dir", "split", "tasks", "include_path", "code"}
_NOT_SHOWN |= {"device", "batch_size", "graph", "compile", "run_code", "trust_remote_code"}
_STAMPED_BYTES = 1 << 16  # at each end of a large file
_STAMPED_WHOLE = 1 << 26


@dataclass(frozen=True)
class Score:
    """One metric of one task.

    Attributes:
        stderr: The standard error over the task's items. None if it cannot be estimated.
        chance: What a uniform guess scores. None if that is not defined.
        count: The items scored: documents, problems or windows of text.
        bound: Whether the value comes from a diffusion model's bound on the likelihood.
        settings: Of a stored score, the settings that were given and that bear on it, such as `limit=100`.
    """

    task: str
    metric: str
    value: float
    stderr: float | None
    chance: float | None
    count: int
    bound: bool = False
    settings: str = field(default="", compare=False)

    def __str__(self) -> str:
        """Format as "value ± error". `≤` marks an upper bound, and `*` a score whose choices were ranked by bounds."""
        text = _number(self.value) + ("" if self.stderr is None else f" ± {_number(self.stderr, self.value)}")
        if not self.bound:
            return text
        return f"≤ {text}" if self.metric in LOWER_IS_BETTER else f"{text} *"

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


def record_scores(
    run_dir: Path,
    checkpoint: Path,
    scores: Sequence[Score],
    settings: Mapping[str, Any],
    data: Sequence[Path],
) -> None:
    """Append the scores of a checkpoint to the run's file, with what identifies it and the `data` that was scored."""
    line = json.dumps(
        {
            "step": int(checkpoint.name.removeprefix("step_")),
            "scores": [score.to_json() for score in scores],
            "settings": settings,
            "checkpoint": _stamp(checkpoint),
            "data": {str(path.resolve()): _stamp(path) for path in data if path.exists()},
        }
    )
    with (run_dir / SCORES_FILE).open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")  # a full disk or a kill cut the last line short
        file.write(b"\n" * torn + line.encode() + b"\n")


def latest_scores(run_dir: Path) -> tuple[int | None, list[Score]]:
    """Return the highest step that has current scores, and its latest score on each task.

    A score is current while its checkpoint is there, and neither that nor its data has changed. Damaged lines are
    skipped.
    """
    steps: dict[int, dict[str, list[Score]]] = {}
    stamp = cache(_stamp)
    with suppress(FileNotFoundError), (run_dir / SCORES_FILE).open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError, OSError):
                entry, tasks = json.loads(line), dict[str, list[Score]]()
                weights = stamp(run_dir / "checkpoints" / f"step_{entry['step']:08d}")  # raises if it is gone
                data = ((Path(name), value) for name, value in entry.get("data", {}).items())
                if entry.get("checkpoint", weights) != weights or any(
                    path.exists() and stamp(path) != value for path, value in data
                ):
                    continue
                given = (
                    f"{name}={value}"
                    for name, value in entry["settings"].items()
                    if name not in _NOT_SHOWN and value is not None
                )
                shown = " ".join(given)
                for score in (replace(Score(**fields), settings=shown) for fields in entry["scores"]):
                    scores_table([score])  # raises if a field has the wrong type
                    tasks.setdefault(score.task, []).append(score)
                steps.setdefault(entry["step"], {}).update(tasks)
    if not steps:
        return None, []
    return max(steps), [score for scores in steps[max(steps)].values() for score in scores]


def scores_in_brief(scores: Sequence[Score], most: int = 4) -> str:
    """Format the first metric of the first `most` tasks as one line, for a list of runs."""
    first: dict[str, Score] = {}
    for score in scores:
        first.setdefault(score.task, score)
    shown = [
        f"{s.task} {s.metric} {s}" + f" ({s.settings})" * bool(s.settings)
        for s in list(first.values())[:most]
    ]
    return "; ".join(shown + ([f"{len(first) - most} more"] if len(first) > most else []))


def _stamp(path: Path) -> int:
    """Return a checksum of a file, or of a folder's files. It survives a copy, and is quick for gigabytes.

    Of a large file it covers the size and both ends. Checkpoints and shards list their files' checksums in a small one.
    """
    checksum = 0
    # A checkpoint's optimizer may be deleted to save room.
    for part in sorted(path.iterdir()) if path.is_dir() else [path]:
        if part == path or (part.is_file() and not part.name.startswith((".", "optimizer"))):
            with part.open("rb") as file:
                size = part.stat().st_size
                whole = part == path or part.suffix.startswith(".json")
                head = file.read(_STAMPED_WHOLE if whole else _STAMPED_BYTES)
                file.seek(-min(size, _STAMPED_BYTES), os.SEEK_END)
                checksum = zlib.crc32(b"%d %b %b" % (size, head, file.read()), checksum)
    return checksum


def _number(value: float, like: float = 0) -> str:
    """Format a number. Pass a standard error's score as `like`, so that both get the same decimals."""
    size = abs(like or value)
    return format(value, ".3f" if size < 100 else ",.0f" if size < 1e7 else ".2e")
