"""Joining the runs that differ only in their seed, and saying whether two groups differ by more than the noise."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forge_lab.run_list import BOOKKEEPING, differing, format_setting, main_measure, traits_of
from forge_lab.scores import LOWER_IS_BETTER

VAL_LOSS = "val_loss"
MAIN_MEASURES = (VAL_LOSS, "val_reward")  # asked for either, a table ranks each run by the one that it has
CONFIDENCE = 0.95
Entry = dict[str, Any]  # of `list_runs`


@dataclass
class Group:
    """Runs that differ only in their seed.

    Attributes:
        traits: What they have in common.
        differs: The traits that tell it from the other groups.
        validation: Numbers its validation examples, from 1. None if no run has begun.
    """

    traits: dict[str, Any]
    entries: list[Entry] = field(default_factory=list)
    differs: dict[str, Any] = field(default_factory=dict)
    validation: int | None = None

    @property
    def main_measure(self) -> str:
        return main_measure(self.entries[0])

    def complete(self) -> list[Entry]:
        """Return the runs that count: those that finished, or that had no last step and were stopped."""
        return [
            entry
            for entry in self.entries
            if entry["state"] == "finished" or (entry["state"] == "stopped" and not entry["max_steps"])
        ]

    def measures(self) -> dict[str, list[float]]:
        """Return each complete run's best value of the main measure, and of each stored score."""
        found: dict[str, list[float]] = {self.main_measure: []}
        for entry in self.complete():
            for name, value in measures_of(entry).items():
                found.setdefault(name, []).append(value)
        return found

    def states(self) -> dict[str, int]:
        return dict(Counter(entry["state"] for entry in self.entries))


def group_runs(entries: Sequence[Entry]) -> list[Group]:
    """Join the runs that differ only in their seed, and sort the groups by their settings.

    A run joins the first group that agrees with all that is known of it, and that lacks its seed. A repeated seed is
    no new sample, and would make the noise look small.
    """
    groups: list[Group] = []
    # Runs that have begun come first, since more is known of them.
    for entry in sorted(entries, key=lambda entry: -len(traits_of(entry))):
        ignored = BOOKKEEPING - entry["varied"].keys()
        traits = {name: value for name, value in traits_of(entry).items() if name not in ignored}
        seed = traits.pop("seed", None)
        if entry["state"] == "stopped" and not entry["max_steps"]:
            traits["max_steps"] = entry["step"]
        for group in groups:
            agrees = all(group.traits.get(name, value) == value for name, value in traits.items())
            if agrees and all(traits_of(other).get("seed") != seed for other in group.entries):
                break
        else:
            groups.append(group := Group(traits))
        group.entries.append(entry)

    chosen = [{name for entry in group.entries for name in entry["chosen"]} for group in groups]
    several_jobs = len({(group.traits["job"], group.traits.get("stage")) for group in groups}) > 1
    for group, differs in zip(groups, differing([group.traits for group in groups], chosen), strict=True):
        group.entries.sort(key=lambda entry: entry["path"])
        kind = {name: group.traits[name] for name in ("job", "stage") if name in group.traits}
        group.differs = (kind if several_jobs else {}) | differs
    alike = Counter(repr(group.differs) for group in groups)
    for group in groups:
        if alike[repr(group.differs)] > 1:
            group.differs["run"] = group.entries[0]["path"]
    groups.sort(key=lambda group: [sort_key(value) for value in group.differs.values()])
    numbers: dict[str, int] = {}
    for group in groups:
        if digest := group.traits.get("validation"):
            group.validation = numbers.setdefault(digest, len(numbers) + 1)
    return groups


def measures_of(entry: Entry) -> dict[str, float]:
    """Return a run's best validation loss or reward, and the scores of its last or best checkpoint as `task/metric`."""
    found = {name: best for name in MAIN_MEASURES if (best := entry[f"best_{name}"]) is not None}
    for score in entry["scores"] if entry["scored_step"] in (entry["step"], entry["best_step"]) else ():
        settings = f" ({score['settings']})" if score["settings"] else ""
        found[f"{score['task']}/{score['metric']}{settings}"] = score["value"]
    return found


def ranked_by(entry: Entry, measure: str) -> str:
    """Return the measure that ranks a run when `measure` is asked for."""
    return main_measure(entry) if measure in MAIN_MEASURES else measure


def sign_of(measure: str) -> int:
    """Return 1 if a lower value of this measure is better, and otherwise -1."""
    metric = measure.partition(" (")[0].rpartition("/")[2]
    return 1 if metric in (VAL_LOSS, *LOWER_IS_BETTER) else -1


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and the sample standard deviation, each None if there are too few values."""
    return statistics.fmean(values) if values else None, statistics.stdev(values) if values[1:] else None


def describe(groups: Sequence[Group], measure: str = VAL_LOSS) -> list[dict[str, Any]]:
    """Return JSON values for each group. It is compared in `measure` with the best on the same validation examples."""
    measured = [group.measures() for group in groups]
    ranking = [ranked_by(group.entries[0], measure) for group in groups]
    rivals: dict[int | None, list[list[float]]] = {}
    for group, values, own in zip(groups, measured, ranking, strict=True):
        if values.get(own):
            rivals.setdefault(group.validation, []).append(values[own])
    rows = []
    for group, values, own in zip(groups, measured, ranking, strict=True):
        row: dict[str, Any] = {"differs": group.differs, "runs": [entry["path"] for entry in group.entries]}
        row |= {"states": group.states(), "validation": group.validation}
        for name in dict.fromkeys(name for each in measured for name in each):
            mean, deviation = mean_and_deviation(values.get(name, []))
            row |= {
                f"{name}_mean": mean,
                f"{name}_std": deviation,
                f"{name}_count": len(values.get(name, [])),
            }
        row |= _against_best(values.get(own), rivals.get(group.validation, []), sign_of(own))
        if values.get(own) and (lost := row["states"].get("diverged")):  # the mean flatters it
            row["verdict"] += f", leaving out {lost} that diverged"
        rows.append(row)
    return rows


def welch_margin(first: Sequence[float], second: Sequence[float]) -> float:
    """Return half the width of Welch's confidence interval for the difference of two means."""
    from scipy.special import stdtrit

    errors = [statistics.variance(values) / len(values) for values in (first, second)]
    if not sum(errors):
        return 0.0
    freedom = sum(errors) ** 2 / (errors[0] ** 2 / (len(first) - 1) + errors[1] ** 2 / (len(second) - 1))
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(sum(errors))


def label(differs: dict[str, Any], root: Path | None) -> str:
    """Spell the settings that differ, for a legend or a sentence."""
    return ", ".join(f"{name}={format_setting(value, root)}" for name, value in differs.items())


def count_states(states: dict[str, int]) -> str:
    return ", ".join(f"{count} {state}" for state, count in states.items())


def sort_key(value: object) -> tuple[int, Any]:
    """Order values of any type: None, then numbers by size, then the rest as text."""
    return (0, 0) if value is None else (1, value) if isinstance(value, int | float) else (2, str(value))


def _against_best(values: list[float] | None, rivals: list[list[float]], sign: int) -> dict[str, Any]:
    """Return a group's `difference` from the best of `rivals`, its `interval`, and a `verdict` in words."""
    difference = interval = None
    if not values:
        verdict = "no result"
    elif len(rivals) == 1:
        verdict = "nothing to compare with"
    elif values is (best := min(rivals, key=lambda each: sign * statistics.fmean(each))):
        difference, verdict = 0.0, "best"
    else:
        difference, verdict = statistics.fmean(values) - statistics.fmean(best), "one seed: noise unknown"
        if values[1:] and best[1:]:
            margin = welch_margin(values, best)
            interval = [difference - margin, difference + margin]
            verdict = "within the noise" if abs(difference) <= margin else "worse, beyond the noise"
    return {"difference": difference, "interval": interval, "verdict": verdict}
