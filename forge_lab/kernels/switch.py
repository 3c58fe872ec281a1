"""Choose how an operation runs: in which dtype, and through Triton or PyTorch.

A kernel is checked against PyTorch, and timed, the first time that it is used.
"""

import functools
import importlib
import inspect
import logging
import math
import os
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab.errors import ForgeError, first_line, suggestion
from forge_lab.kernels import records, timing

logger = logging.getLogger(__name__)
NAMES = (
    *("cross_entropy", "add_rms_norm", "swiglu", "rope"),
    *("cached_attention", "ternary_gemv", "ternary_matmul"),
)
# These save launches in eager inference. In compiled code they would only stop the compiler from fusing.
ELEMENTWISE = ("add_rms_norm", "swiglu", "rope")
AUTO = "auto"
FALLBACK = "PyTorch"
VARIABLE = "FORGE_LAB_KERNELS"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs on the CPU
Operation = Callable[..., list[Tensor]]
TestInputs = Callable[..., tuple[Any, ...]]

all_off = False  # overrides `chosen`, for the check against fp32
failures: dict[str, str] = {}  # the kernels that failed in this process and are now off, and why
_passed: dict[tuple[Any, ...], Operation] = {}  # the implementation for each kind of call that was checked


def _expand(names: Sequence[str], source: str) -> tuple[str, ...]:
    known = (*NAMES, AUTO, "all", "none")
    for name in names:
        if name not in known:
            raise ForgeError(f"{source} names {name!r}, which is no kernel. {suggestion(str(name), known)}")
    return NAMES if "all" in names else tuple(name for name in (AUTO, *NAMES) if name in names)


chosen = _expand(os.environ.get(VARIABLE, "").replace(",", " ").split() or [AUTO], VARIABLE)


@contextmanager
def using(*names: str) -> Iterator[None]:
    """Turn on these kernels and no others, in every thread. Keep a backward pass inside the block too.

    "all" stands for every name. "auto", the default outside any block, uses each kernel where it is faster.

    Args:
        names: Any of `NAMES`, "all", "none" or "auto". With no names, every kernel is off.
    """
    global chosen
    before, chosen = chosen, _expand(names, "using")
    try:
        yield
    finally:
        chosen = before


def enabled(name: str, *tensors: Tensor) -> bool:
    """Return whether the kernel is on and can read these tensors, which rules out fp64 and a DTensor."""
    on = name in chosen
    if not on and AUTO in chosen:
        on = name not in ELEMENTWISE or not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    # A trace would not see the launch, and would return its output uninitialised.
    return (
        on
        and not all_off
        and not torch.jit.is_tracing()
        and all(
            (tensor.is_cuda or (INTERPRETED and tensor.device.type == "cpu"))
            and type(tensor) in (Tensor, nn.Parameter)
            and tensor.dtype != torch.float64
            and tensor.numel() > 0
            for tensor in tensors
        )
    )


def autocast_type(x: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast would cast `x` for a matmul, or None if it would not cast it."""
    device = x.device.type
    active = device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if active else None


def operation(
    name: str, launcher: str | Operation, tilings: Sequence[Any] = (), test_inputs: TestInputs | None = None
) -> Callable[[Operation], Operation]:
    """Return a decorator that runs a kernel in place of the decorated function, which stays its fallback.

    Both return new contiguous tensors. To `torch.compile` the pair is one opaque operator, so the check is made
    when the compiled code runs, and never while it is traced.

    Args:
        name: The kernel's name in `failures` and in warnings.
        launcher: A function, or "module.function" for one in `kernels/module_triton.py`.
        tilings: Values for the launcher's last argument. On a GPU, the fastest correct one is used.
        test_inputs: Maps a call's inputs to those that the kernel is checked on. By default they are the same.
    """

    def decorate(fallback: Operation) -> Operation:
        kernel = _Kernel(name, launcher, tilings, fallback, test_inputs)

        @functools.wraps(fallback)
        def run(*inputs: Any) -> list[Tensor]:
            return kernel.run(inputs)

        # torch 2.6 reads only the old spelling of a list's type.
        run.__signature__ = inspect.signature(fallback).replace(  # type: ignore[attr-defined]
            return_annotation=typing.List[Tensor]  # noqa: UP006
        )
        label = launcher.replace(".", "_") if isinstance(launcher, str) else name
        operator = torch.library.custom_op(f"forge_lab::{label}", run, mutates_args=())
        operator.register_fake(fallback)

        def call(*inputs: Any) -> list[Tensor]:
            return operator(*inputs) if torch.compiler.is_compiling() else run(*inputs)

        return call

    return decorate


@dataclass(frozen=True)
class _Kernel:
    """A launcher and its fallback. `operation` describes the fields."""

    name: str
    launcher: str | Operation
    tilings: Sequence[Any]
    fallback: Operation
    test_inputs: TestInputs | None

    def run(self, inputs: tuple[Any, ...]) -> list[Tensor]:
        """Run the kernel or its fallback. The first call of each kind checks the kernel and chooses its tiling."""
        first, tiled = inputs[0], bool(self.tilings)
        # A fake tensor has nothing to check.
        if all_off or self.name in failures or type(first) not in (Tensor, nn.Parameter):
            return self.fallback(*inputs)
        # A kernel that was asked for runs even if PyTorch is faster.
        forced = AUTO not in chosen or self.name in chosen
        kind = (self.launcher, first.device, forced and tiled, _call_key(inputs, every_size=tiled))
        if kind not in _passed and _capturing(first):  # a capture cannot wait for a comparison
            return self.fallback(*inputs)
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            if kind not in _passed:
                tested = self.test_inputs(*inputs) if self.test_inputs else inputs
                expected = self.fallback(*tested)
                if (best := self._choose(tested, expected, forced)) is None:
                    return self.fallback(*inputs) if self.test_inputs else expected
                _passed[kind] = best
            try:
                return _passed[kind](*inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                expected = self.fallback(*inputs)  # first: if this raises too, the inputs are at fault
                self._disable(first.device, first_line(error))
                return expected

    def _choose(self, inputs: tuple[Any, ...], expected: list[Tensor], forced: bool) -> Operation | None:
        """Return the fastest variant that gives `expected`. If none does, disable the kernel and return None."""
        norms = [_norm(tensor) for tensor in expected]
        if not (all(map(math.isfinite, norms)) and any(norms)):
            return None  # zeros, or an overflow under loss scaling, cannot show that a kernel is right

        def variant(*tiling: Any) -> Operation:
            return lambda *inputs: _load(self.launcher)(*inputs, *tiling)

        device = inputs[0].device
        variants = {str(tiling): variant(tiling) for tiling in self.tilings} or {self.name: variant()}
        path, times = None, {}
        if self.tilings and timing.is_timed(device):
            key = _call_key(inputs, every_size=True)
            path = records.path_for("kernel_times", device, _triton_version(), self.launcher, key)
            times = {label: time for label, time in records.read(path).items() if isinstance(time, float)}

        # Every variant must be checked before they are timed. Otherwise the first correct one is enough.
        correct, problem = {}, None
        for label in sorted(variants, key=lambda label: times.get(label, math.inf)):
            if problem := _check_variant(variants[label], inputs, expected):
                logger.debug("The variant %s of %s does not work here (%s).", label, self.name, problem)
                continue
            correct[label] = variants[label]
            if times or not path:
                break
        if not correct:
            self._disable(device, str(problem))
            return None
        with_fallback = correct | {FALLBACK: self.fallback}
        if path and not times:
            try:
                copies = timing.rotation(inputs)
                times = {label: timing.microseconds(run, copies) for label, run in with_fallback.items()}
                records.write(path, times)
            except RuntimeError as error:  # out of memory, or graphs do not work here
                logger.info(
                    "%s could not be timed (%s), so its first tiling is used.", self.name, first_line(error)
                )
        allowed = correct if forced else with_fallback
        return allowed[min(allowed, key=lambda label: times.get(label, math.inf))]

    def _disable(self, device: torch.device, problem: str) -> None:
        failures[self.name] = problem
        logger.warning(
            "The %s kernel does not work on %s (%s), so its work is done through PyTorch. See `forge-lab doctor`.",
            *(self.name, device, problem),
        )


def _call_key(inputs: tuple[Any, ...], *, every_size: bool) -> tuple[Any, ...]:
    """Return a key for calls that share a check: the dtypes, the flags, the width, and the size to a power of two.

    With `every_size`, each dimension of each input counts too, also to a power of two.
    """
    first = inputs[0]
    facts = [first.shape[-1], first.numel().bit_length(), *(getattr(x, "dtype", None) for x in inputs)]
    if every_size:
        facts += [tuple((n - 1).bit_length() for n in x.shape) for x in inputs if isinstance(x, Tensor)]
    return (*facts, *(x for x in inputs if isinstance(x, torch.dtype | bool)))


def _check_variant(run: Operation, inputs: tuple[Any, ...], expected: list[Tensor]) -> str | None:
    """Return why `run` cannot be used on these inputs, or None if it gives `expected`."""
    try:
        found = run(*inputs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and the driver raise many kinds
        return first_line(error)
    for ours, theirs in zip(found, expected, strict=True):
        share = 0.02 if 2 in (inputs[0].element_size(), theirs.element_size()) else 0.002
        if not _norm(ours - theirs) <= (share * _norm(theirs) if theirs.is_floating_point() else 0):
            return "its result is wrong"
    return None


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"forge_lab.kernels.{name}_triton")


def _load(launcher: str | Operation) -> Operation:
    if callable(launcher):
        return launcher
    module, function = launcher.split(".")
    return getattr(_module(module), function)


def _triton_version() -> str | None:
    try:
        return importlib.import_module("triton").__version__
    except ImportError:  # the launch fails too, and reports it
        return None


def _capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _norm(tensor: Tensor) -> float:
    values = tensor.detach() if tensor.element_size() == 2 else tensor.detach().float()
    return float(torch.linalg.vector_norm(values, dtype=torch.float32))  # a GPU makes no fp32 copy for this
