"""The results of a benchmark case. The report holds these as plain dictionaries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Timing:
    """The result for one implementation. Without `seconds`, `reason` says why it was not measured."""

    name: str
    seconds: float | None = None  # the median
    samples: list[float] = field(default_factory=list)
    floor_seconds: float | None = None
    peak_bytes: int | None = None
    difference: float | None = None  # from the first variant's results, relative
    reason: str | None = None
    failed: bool = False  # an error or a wrong result, as opposed to a missing package or too little memory


@dataclass
class Figure:
    """A ratio or other number, and its verdict: `met`, `missed`, `not judged` or `not measured`."""

    label: str
    value: float | None
    unit: str
    target: float | None
    better: Literal["higher", "lower"]
    verdict: str
    reason: str | None = None


@dataclass
class Result:
    """A case's description of its work, its timings and its figures."""

    work: str
    ways: list[Timing]  # one for each variant, under the name that the JSON report uses
    figures: list[Figure]


def judge(
    label: str,
    value: float | None,
    target: float | None,
    *,
    applies: bool,
    unit: str = "×",
    better: Literal["higher", "lower"] = "higher",
    needs: Sequence[Timing] = (),
) -> Figure:
    """Compare a value with its target.

    Args:
        label: The figure's name in the report.
        value: None if it was not measured.
        target: None if there is none.
        applies: Whether this run has the size that the target was set for.
        unit: Printed after the numbers.
        better: Which side of the target meets it.
        needs: Timings that must all have been measured for the target to count as met.
    """
    absent = (
        "; ".join(f"{variant.name}: {variant.reason}" for variant in needs if variant.seconds is None) or None
    )
    if value is None:
        return Figure(label, None, unit, target, better, "not measured", absent)
    if target is None or not applies:
        reason = None if target is None else "the target is for another size"
        return Figure(label, value, unit, target, better, "not judged", reason)
    met = value >= target if better == "higher" else value <= target
    if met and absent:
        return Figure(label, value, unit, target, better, "not judged", absent)
    return Figure(label, value, unit, target, better, "met" if met else "missed")


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def fastest(variants: Sequence[Timing]) -> Timing:
    return min(variants, key=lambda variant: variant.seconds or float("inf"))


def speed_up(ours: Timing, peers: Sequence[Timing], target: float | None, *, applies: bool) -> Figure:
    """Judge how many times faster `ours` is than the fastest of the `peers`."""
    peer = fastest(peers)
    value = ratio(peer.seconds, ours.seconds)
    return judge(f"speed against {peer.name}", value, target, applies=applies, needs=[ours, *peers])
