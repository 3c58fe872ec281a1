"""Running a check once, and finding the stages without which the fast path is right."""

import functools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from forge_lab.errors import ForgeError, first_line, suggestion
from forge_lab.hardware import processes
from forge_lab.hardware.processes import Group
from forge_lab.selfcheck import records, stages
from forge_lab.selfcheck.comparison import Comparison, Trial, Verdict
from forge_lab.selfcheck.stages import Stages

logger = logging.getLogger(__name__)
VARIABLE = "FORGE_LAB_CHECK"
MODES = ("once", "always", "never")
LOG_VARIABLE = (
    "FORGE_LAB_CHECK_LOG"  # `doctor --full` names a file here, which gets a line of JSON for each check
)
DEVICE_TYPES = {"cuda"}
Builder = Callable[[], Sequence[Trial]]
_outcomes: dict[Path, Stages] = {}  # what this process's checks have turned off, by their records' paths


def is_checked(device: torch.device) -> bool:
    """Return whether work on this device is checked."""
    return device.type in DEVICE_TYPES and _mode() != "never"


def check(
    work: str,
    model: nn.Module,
    shape: object,
    *builders: Builder,
    own_stages: Sequence[str] = (),
    group: Group | None = None,
) -> Stages:
    """Compare a job's fast path with fp32, unless the outcome is known. Return those of `own_stages` to turn off.

    Attention back ends and kernels that are wrong are turned off here. Raises a ForgeError if nothing agrees.

    Args:
        work: Names the work in messages, such as "a training step".
        model: It is on its device.
        shape: What else the path depends on, such as the batch's shape and the precision.
        builders: Each builds trials of one path on different inputs. One trial that agrees is enough: a fault shows
            in all, and a choice that rounding has flipped, such as an expert's, does not. A later builder is used
            only if the model's reference cannot be computed for the earlier ones.
        own_stages: `GRAPHS` and then `COMPILING`, where the job uses them.
        group: The ranks that check together. By default, those that each hold a part of the model.
    """
    weight = next(model.parameters())
    if group is None:
        group = Group(processes.rank(), processes.world_size()) if hasattr(weight, "full_tensor") else Group()

    def record_path() -> Path:
        return records.path_for(model, weight.device, work, shape, stages.shared_stages(), own_stages)

    path, on = record_path(), [*stages.shared_stages(), *own_stages]
    if not all(group.gather(path in _outcomes)):
        stored = records.read(path) if _mode() == "once" else None
        if all(other and stored and other["off"] == stored["off"] for other in group.gather(stored)):
            outcome = stored
            if stored and stages.BACK_ENDS.keys() & stored["off"]:
                stages.forget_compiled_code()
        else:
            with torch.random.fork_rng([weight.device] * weight.is_cuda, device_type="cuda"):
                outcome = _Check(work, weight.device, group).run(builders, on, path)
        if outcome is None:
            return frozenset()
        _outcomes[path] = frozenset(outcome["off"])
        if outcome["off"]:
            logger.warning(
                "Turned off %s: on this GPU, %s failed its check against fp32 (%s).",
                *(" and ".join(outcome["off"]), work, outcome["detail"]),
            )
    off = _outcomes[path]
    if off:
        stages.turn_off(off)
        _outcomes[record_path()] = off  # the next call finds fewer stages on
    return off.intersection(own_stages)


class _Check:
    """One check. The ranks of `group` make the same passes, and reach the same outcome."""

    def __init__(self, work: str, device: torch.device, group: Group) -> None:
        self._work, self._device, self._group = work, device, group
        self._began = time.monotonic()
        self._comparisons: list[Comparison] = []
        self._verdicts: dict[Stages, Verdict] = {}
        self._obstacle: str | None = None  # why a reference could not be computed

    def run(self, builders: Sequence[Builder], on: list[str], path: Path) -> dict[str, Any] | None:
        """Return the outcome, or None if these weights cannot show a fault: their results are zero or not finite."""
        usable = functools.cache(self._is_usable)
        for build in builders:
            self._comparisons = [Comparison(trial, self._device) for trial in build()]
            if any(map(usable, self._comparisons)):
                break
        else:
            if self._obstacle is None:
                return None
            logger.warning(
                "On this GPU, %s could not be checked against fp32 (%s).", self._work, self._obstacle
            )
            return self._outcome([], f"not checked: {self._obstacle}")

        def agrees(off: Stages) -> bool:
            if off not in self._verdicts:
                self._verdicts[off] = self._verdict(off, filter(usable, self._comparisons))
            return self._verdicts[off].agrees

        off: Stages = frozenset()
        if not agrees(off):
            # From the plainest path upwards, so that only the last attempt compiles.
            stages.forget_compiled_code()
            if not agrees(off := frozenset(on)):
                raise self._error(off)
            for name in on:
                if agrees(off - {name}):
                    off -= {name}
        outcome = self._outcome([name for name in on if name in off], self._verdicts[frozenset()].text)
        if not any(
            verdict.raised for verdict in self._verdicts.values()
        ):  # a missing compiler may be installed
            records.write(path, outcome)
        return outcome

    def _is_usable(self, comparison: Comparison) -> bool:
        """Compute a trial's reference, and return whether it can show a fault."""
        try:
            size, obstacle = comparison.prepare(), None
        except ForgeError:
            raise
        except Exception as error:  # such as a layer that needs 16 bits, or rows of one length
            size, obstacle = math.nan, first_line(error)
        sizes, obstacles = zip(*self._group.gather((size, obstacle)), strict=True)
        self._obstacle = self._obstacle or next(filter(None, obstacles), None)
        return 0 < sum(sizes) < math.inf

    def _verdict(self, off: Stages, comparisons: Iterable[Comparison]) -> Verdict:
        """Return the verdict of the first trial that agrees or raises, or else of the first."""
        verdicts = []
        for comparison in comparisons:
            with stages.turned_off(off):
                own = comparison.run(off)
            verdicts.append(
                min(self._group.gather(own), key=lambda verdict: (verdict.agrees, not verdict.raised))
            )
            if verdicts[-1].agrees or verdicts[-1].raised:
                return verdicts[-1]
        return verdicts[0]

    def _outcome(self, off: list[str] | None, detail: str) -> dict[str, Any]:
        """Return the record of this check, and add it to the doctor's log. `off` is None if nothing agreed."""
        seconds = round(time.monotonic() - self._began, 1)
        outcome = {"work": self._work, "off": off, "detail": detail, "seconds": seconds}
        logger.debug("Checked against fp32: %s", outcome)
        if (log := os.environ.get(LOG_VARIABLE)) and not self._group.rank:
            with Path(log).open("a") as file:
                print(json.dumps(outcome), file=file)
        return outcome

    def _error(self, off: Stages) -> Exception:
        """Return the error for a path that is wrong with every stage off. If it raised one, that is the job's own."""
        detail = self._verdicts[off].text
        self._outcome(None, detail)
        return next((each.error for each in self._comparisons if each.error), None) or ForgeError(
            f"On this GPU, {self._work} does not agree with plain fp32 ({detail}), even without fused attention, "
            "kernels, compiling and graphs. Use another torch or driver, or set device to cpu, and report it with "
            f"`forge-lab doctor --full`. If the model is known to be right, set {VARIABLE}=never."
        )


def _mode() -> str:
    mode = os.environ.get(VARIABLE) or MODES[0]
    if mode not in MODES:
        raise ForgeError(f"{VARIABLE} cannot be {mode!r}. {suggestion(mode, MODES)}")
    return mode
