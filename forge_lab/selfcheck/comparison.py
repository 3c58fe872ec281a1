"""Decide whether the fast path's results differ from fp32's by more than rounding explains."""

import functools
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from forge_lab.errors import ForgeError, first_line
from forge_lab.selfcheck.reference import plain_fp32, textbook_attention
from forge_lab.selfcheck.stages import Stages

Results = dict[str, Tensor]  # by a name for messages, such as "the loss"
# A relative difference is accepted up to TOLERANCE, plus NOISE_FACTOR times the one that rounding to bf16 causes.
TOLERANCE = 0.02
NOISE_FACTOR = 4
CLEARLY = 4  # wrong attention must exceed the limit this many times, as a real fault may spoil only a part
# After a mismatch, the limit also covers COARSE_FACTOR times the effect of errors that are COARSER times bf16's.
COARSE_FACTOR, COARSER, COARSE_GRIDS = 1.5, 3, (1.1, 1.4, 1.7)
SKETCH_WIDTH = 4
LARGEST_STATE = 2**14  # values. A larger frozen parameter is taken for a weight, and is not copied
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"_buffers"}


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
    """A trial with its reference results, which are computed once. No pass leaves a trace in the model."""

    def __init__(self, trial: Trial, model: nn.Module) -> None:
        self._trial, self._model = trial, model
        self._expected: Results = {}
        self._limits: dict[str, float] = {}
        self._found: dict[str, float] = {}  # the last fast pass's differences
        self._grids = list(COARSE_GRIDS)  # that `reconsider` has yet to use
        self.error: Exception | None = None  # of the last fast pass

    def prepare(self) -> float:
        """Run the reference, and return the error that it allows. Only a finite, non-zero one proves anything."""
        self._expected = _on_host(self._plain())
        noise = self._differences(self._plain(rounding=Tensor.bfloat16))
        self._limits = {name: TOLERANCE + NOISE_FACTOR * noise[name] for name in noise}
        return sum(float(result.norm()) * self._limits[name] for name, result in self._expected.items())

    def run(self, off: Stages) -> Verdict:
        """Run the fast path without these stages."""
        self.error = None
        try:
            with _restoring(self._model):
                self._found = self._differences(self._trial.fast(off))
        except ForgeError:
            raise
        except Exception as error:  # compilers and drivers raise many kinds
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            self.error = error
            return Verdict(False, f"{type(error).__name__}: {first_line(error)}", raised=True)
        return self._verdict()

    def reconsider(self) -> Verdict:
        """Judge the last fast pass again, having looked for choices that rounding can flip, such as an expert's.

        One pass in bf16 may flip none by chance. A few with larger errors flip more than the fast path did. For a
        model without such choices, the limits stay about the same.
        """
        while self._grids:
            noise = self._differences(self._plain(rounding=functools.partial(_coarse, self._grids.pop())))
            for name, change in noise.items():
                if math.isfinite(change):
                    self._limits[name] = max(self._limits[name], TOLERANCE + COARSE_FACTOR * change)
        return self._verdict()

    def _verdict(self) -> Verdict:
        """Describe the result that is nearest to its limit, or furthest past it."""
        worst = max(self._found, key=lambda name: self._found[name] / self._limits[name])
        amount = f"off by {self._found[worst]:.1%}" if math.isfinite(self._found[worst]) else "not finite"
        return Verdict(self._found[worst] <= self._limits[worst], f"{worst}: {amount}")

    def shows_attention(self) -> bool:
        """Return whether wrong attention would clearly fail this trial. Early in training it hardly matters."""
        calls = []

        def wrong_attention(*args: Any, **kwargs: Any) -> Tensor:
            calls.append(1)
            return textbook_attention(*args, **kwargs).roll(1, dims=-1)

        differences = self._differences(self._plain(attention=wrong_attention))
        return not calls or any(differences[name] > CLEARLY * self._limits[name] for name in differences)

    def _plain(self, **options: Any) -> Results:
        with _restoring(self._model), plain_fp32(next(self._model.parameters()).device, **options):
            return self._trial.plain()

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


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Restore the modules' attributes, with the lists, dicts and tensors among them, and their buffers.

    A layer may keep running statistics, or a table that it builds in the precision of its first input.
    """
    attributes = [vars(module) for module in model.modules()]
    values = [value for each in attributes for name, value in each.items() if name not in _TORCHS_OWN]
    containers: list[Any] = [(x, x.copy()) for x in (*attributes, *values) if type(x) in (dict, list)]
    frozen = [w for w in model.parameters() if not w.requires_grad and w.numel() <= LARGEST_STATE]
    tensors = [x for x in (*values, *model.buffers(), *frozen) if type(x) in (Tensor, nn.Parameter)]
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for container, before in containers:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)
        for tensor, before in copies:
            if not torch.equal(tensor, before):
                tensor.data.copy_(before)


@functools.cache
def _directions(width: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal((width, SKETCH_WIDTH), dtype=np.float32))


def _coarse(grid: float, x: Tensor) -> Tensor:
    """Add a multiple of the error of rounding `grid * x` to bf16. Unlike noise, a recomputed layer repeats it."""
    if type(x) is not Tensor:  # such as one rank's partial sum
        return x
    error = (grid * x).bfloat16().float().div_(grid).sub_(x).nan_to_num_(0, 0, 0)
    return error.mul_(COARSER).add_(x)


def _on_host(results: Results) -> Results:
    return {name: result.detach().cpu().double() for name, result in results.items()}
