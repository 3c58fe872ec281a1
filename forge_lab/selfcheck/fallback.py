"""Run a check once, remember its outcome, and find the stages without which the fast path is right."""

import functools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from forge_lab.errors import ForgeError, first_line, suggestion
from forge_lab.hardware import processes
from forge_lab.hardware.processes import Group
from forge_lab.hardware.report import installed_versions
from forge_lab.kernels import records, switch
from forge_lab.selfcheck import stages
from forge_lab.selfcheck.comparison import Comparison, Trial, Verdict
from forge_lab.selfcheck.stages import Stages

logger = logging.getLogger(__name__)
VARIABLE = "FORGE_LAB_CHECK"
MODES = ("once", "always", "never")
LOG_VARIABLE = "FORGE_LAB_CHECK_LOG"  # a file that gets a line of JSON for each check, for `doctor --full`
NOT_CHECKED = "not checked"
DEVICE_TYPES = {"cuda"}
Builder = Callable[[], Sequence[Trial]]
_FIELDS = {"work": str, "off": list, "detail": str}  # of a stored outcome
_versions = functools.cache(installed_versions)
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

    def record_path(*more: object) -> Path:
        facts = (_versions(), switch.chosen, stages.shared_stages(), own_stages, work, shape, *more)
        return records.path_for("checks", weight.device, _architecture(model), *facts)

    path = for_any_weights = record_path()
    if not (_recall(path, group) or _recall(path := record_path(_fingerprint(model)), group)):
        attempt = _Check(work, model, group)
        with torch.random.fork_rng([weight.device] * weight.is_cuda, device_type="cuda"):
            outcome = attempt.run(builders, [*stages.shared_stages(), *own_stages])
        if outcome is None:
            return frozenset()
        if attempt.is_general:
            path = for_any_weights
        if attempt.is_lasting:
            records.write(path, outcome)
        _adopt(path, outcome)
    if off := _outcomes[path]:
        stages.turn_off(off)
        _outcomes[record_path()] = off  # the next call finds fewer stages on
    return off.intersection(own_stages)


def _recall(path: Path, group: Group) -> bool:
    """Return whether every rank knows this check's outcome, from this process or from an earlier one."""
    if all(group.gather(path in _outcomes)):
        return True
    stored = records.read(path) if _mode() == "once" else {}
    valid = all(isinstance(stored.get(name), kind) for name, kind in _FIELDS.items())
    found = group.gather(stored["off"] if valid else None)
    if not valid or any(off != stored["off"] for off in found):
        return False
    if stages.BACK_ENDS.keys() & stored["off"]:
        stages.forget_compiled_code()
    _adopt(path, stored)
    return True


def _adopt(path: Path, outcome: dict[str, Any]) -> None:
    """Keep an outcome for the rest of the process, and say what it turns off."""
    _outcomes[path] = frozenset(outcome["off"])
    if outcome["off"]:
        logger.warning(
            "Turned off %s: on this GPU, %s failed its check against fp32 (%s).",
            *(" and ".join(outcome["off"]), outcome["work"], outcome["detail"]),
        )


def _architecture(model: nn.Module) -> object:
    """Return all that decides a model's path, apart from its weights' values."""
    classes = sorted({f"{kind.__module__}.{kind.__qualname__}" for kind in map(type, model.modules())})
    weights = [(name, tuple(w.shape), w.dtype, w.requires_grad) for name, w in model.named_parameters()]
    config = next((module.config for module in model.modules() if hasattr(module, "config")), None)
    # Neither the config's text nor a weight's shape shows these.
    attention = [getattr(config, f"_{part}_implementation", None) for part in ("attn", "experts")]
    heads = [
        x for module in model.modules() for key, x in vars(module).items() if "head" in key and type(x) is int
    ]
    return classes, weights, config, attention, heads


def _fingerprint(model: nn.Module) -> list[float]:
    """Return the norms of this rank's weights, which tell one set of values from another."""
    weights = [getattr(w, "to_local", w.detach)() for w in model.parameters() if w.is_floating_point()]
    return torch.stack([weight.detach().norm().float() for weight in weights]).tolist()


class _Check:
    """One check. The ranks of `group` make the same passes, and reach the same outcome."""

    def __init__(self, work: str, model: nn.Module, group: Group) -> None:
        self._work, self._model, self._group = work, model, group
        self._began = time.monotonic()
        self._comparisons: list[Comparison] = []
        self._usable = functools.cache(self._is_usable)
        self._verdicts: dict[Stages, Verdict] = {}
        self._obstacle: str | None = None  # why a reference could not be computed
        self.is_general = True  # whether the outcome also holds for other weights
        # Whether it holds for later processes. One that involved an error does not, as its cause may be mended.
        self.is_lasting = False

    def run(self, builders: Sequence[Builder], on: list[str]) -> dict[str, Any] | None:
        """Return the outcome, or None if these weights cannot show a fault: their results are zero or not finite."""
        for build in builders:
            self._comparisons = [Comparison(trial, self._model) for trial in build()]
            if first := next(filter(self._usable, self._comparisons), None):
                break
        else:
            if self._obstacle is None:
                return None
            logger.warning(
                "On this GPU, %s could not be checked against fp32 (%s).", self._work, self._obstacle
            )
            return self._outcome([], f"{NOT_CHECKED}: {self._obstacle}")

        off: Stages = frozenset()
        if not self._agrees(off):
            if isinstance(first.error, torch.OutOfMemoryError):  # the job's own pass does not fit
                raise first.error
            off = self._search(on, first)
        elif not torch.is_grad_enabled():  # gradients always show a fault of attention, and logits may not
            self.is_general = all(self._group.gather(first.shows_attention()))
        self.is_lasting = not any(verdict.raised for verdict in self._verdicts.values())
        return self._outcome([name for name in on if name in off], self._verdicts[frozenset()].text)

    def _search(self, on: list[str], first: Comparison) -> Stages:
        """Turn stages off until the path agrees, and then turn on again each one that keeps it so.

        Fused attention goes last, since the math back end needs far more memory. Only the last attempt compiles.
        """
        stages.forget_compiled_code()
        back_ends = [name for name in on if name in stages.BACK_ENDS]
        others, everything = frozenset(on).difference(back_ends), frozenset(on)
        off = next(filter(self._agrees, [others, *(others | {name} for name in back_ends), everything]), None)
        if off is None:
            raise self._error(everything, first)
        for name in on:
            if self._agrees(off - {name}):
                off -= {name}
        return off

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

    def _agrees(self, off: Stages) -> bool:
        """Return whether a trial agrees on every rank. Keep its verdict, or else that of the first trial."""
        if off in self._verdicts:
            return self._verdicts[off].agrees
        for comparison in filter(self._usable, self._comparisons):
            with stages.turned_off(off):
                verdict = self._worst(comparison.run(off))
            if not (verdict.agrees or verdict.raised):
                verdict = self._worst(comparison.reconsider())
            if verdict.agrees or off not in self._verdicts:
                self._verdicts[off] = verdict
            if verdict.agrees or verdict.raised:
                break
        return self._verdicts[off].agrees

    def _worst(self, own: Verdict) -> Verdict:
        return min(self._group.gather(own), key=lambda verdict: (verdict.agrees, not verdict.raised))

    def _outcome(self, off: list[str] | None, detail: str) -> dict[str, Any]:
        """Return the record of this check, and add it to the doctor's log. `off` is None if nothing agreed."""
        seconds = round(time.monotonic() - self._began, 1)
        outcome = {"work": self._work, "off": off, "detail": detail, "seconds": seconds}
        logger.debug("Checked against fp32: %s", outcome)
        if (log := os.environ.get(LOG_VARIABLE)) and not self._group.rank:
            with Path(log).open("a") as file:
                print(json.dumps(outcome), file=file)
        return outcome

    def _error(self, off: Stages, first: Comparison) -> Exception:
        """Return the error for a path that is wrong with every stage off. If it raised one, that is the job's own."""
        detail = self._verdicts[off].text
        self._outcome(None, detail)
        return first.error or ForgeError(
            f"On this GPU, {self._work} does not agree with plain fp32 ({detail}), even without fused attention, "
            "kernels, compiling and graphs. Use another precision, torch or driver, or set device to cpu. Report it "
            f"with `forge-lab doctor --full`. If the model is known to be right, set {VARIABLE}=never."
        )


def _mode() -> str:
    mode = os.environ.get(VARIABLE) or MODES[0]
    if mode not in MODES:
        raise ForgeError(f"{VARIABLE} cannot be {mode!r}. {suggestion(mode, MODES)}")
    return mode
