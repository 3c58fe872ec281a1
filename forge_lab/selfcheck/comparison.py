"""Deciding whether the fast path's results differ from fp32's by more than rounding explains."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from forge_lab.errors import ForgeError, first_line
from forge_lab.selfcheck.reference import plain_fp32
from forge_lab.selfcheck.stages import Stages

Results = dict[str, Tensor]  # by a name for messages, such as "the loss"
# A relative difference is accepted up to TOLERANCE, plus NOISE_FACTOR times the one that rounding to bf16 causes.
TOLERANCE = 0.02
NOISE_FACTOR = 4
SKETCH_WIDTH = 4


class Trial(NamedTuple):
    """Two ways to compute the same results from one small batch."""

    fast: Callable[[Stages], Results]  # as the job does, without the stages that it is given
    plain: Callable[[], Results]  # is called inside `plain_fp32`


class Verdict(NamedTuple):
    """How one fast pass compares with the reference."""

    agrees: bool
    text: str  # such as "the loss: off by 3.1%"
    raised: bool = False


class Comparison:
    """A trial with its reference results, which are computed once."""

    def __init__(self, trial: Trial, device: torch.device) -> None:
        self._trial, self._device = trial, device
        self._expected: Results = {}
        self._noise: dict[str, float] = {}
        self.error: Exception | None = None  # of the last fast pass

    def prepare(self) -> float:
        """Run the reference, and return the size of its results. Only a finite, non-zero one proves anything."""
        with plain_fp32(self._device):
            self._expected = _on_host(self._trial.plain())
        with plain_fp32(self._device, rounded=True):
            self._noise = self._differences(self._trial.plain())
        return sum(float(result.norm()) for result in self._expected.values())

    def run(self, off: Stages) -> Verdict:
        """Run the fast path, and describe the result that is nearest to its limit, or furthest past it."""
        self.error = None
        try:
            differences = self._differences(self._trial.fast(off))
        except (torch.OutOfMemoryError, ForgeError):
            raise
        except Exception as error:  # compilers and drivers raise many kinds
            self.error = error
            return Verdict(False, f"{type(error).__name__}: {first_line(error)}", raised=True)
        shares = {
            name: differences[name] / (TOLERANCE + NOISE_FACTOR * self._noise[name]) for name in differences
        }
        worst = max(shares, key=shares.__getitem__)
        amount = f"off by {differences[worst]:.1%}" if math.isfinite(differences[worst]) else "not finite"
        return Verdict(shares[worst] <= 1, f"{worst}: {amount}")

    def _differences(self, found: Results) -> dict[str, float]:
        """Return each result's relative error, in the Euclidean norm. It is infinite for a missing one, or a NaN."""
        found, errors = _on_host(found), {}
        for name, wanted in self._expected.items():
            error = float((found[name] - wanted).norm()) if name in found else math.nan
            errors[name] = math.inf if math.isnan(error) else error / max(float(wanted.norm()), 1e-30)
        return errors


def sketch(tensor: Tensor) -> Tensor:
    """Project the last dimension onto a few fixed random directions. This keeps relative errors, in less memory."""
    directions = _directions(tensor.shape[-1]).to(tensor.device, non_blocking=True)
    with torch.autocast(tensor.device.type, enabled=False), _disable_current_modes():  # nor is it rounded
        return (tensor.detach().float() @ directions).flatten()


def logit_results(logits: Tensor) -> Results:
    """Return a sketch of logits [..., vocabulary] as a trial's results. A common offset and -inf do not count."""
    logits = logits.float().nan_to_num(math.nan, math.inf, 0.0)
    return {"the logits": sketch(logits - logits.mean(-1, keepdim=True))}


@functools.cache
def _directions(width: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal((width, SKETCH_WIDTH), dtype=np.float32))


def _on_host(results: Results) -> Results:
    return {name: result.detach().cpu().double() for name, result in results.items()}
