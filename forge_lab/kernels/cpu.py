"""Inference on a CPU through numba's kernels, and `Tape`, which replays a pass as a GPU replays a graph.

Each operation returns None where its kernel does not apply, and its caller then uses PyTorch.
"""

import functools
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from forge_lab.errors import first_line, warn_once
from forge_lab.kernels import switch

logger = logging.getLogger(__name__)
WIDEST_PACKED = 2**16  # beyond it the packed product's 32-bit sums could overflow
SHARED_WORK = 2**16  # multiplications. Fewer do not repay waking a thread
LOADING_WORK = 2**31  # multiplications on which the kernels save the 0.7 s that numba takes to start
# Calls that tell of a tensor without reading its values.
FACTS = frozenset({"size", "dim", "numel", "nelement", "stride", "__len__", "is_contiguous", "element_size"})
IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|\w*div|mod|pow|and|x?or|.shift)__")
_thread = threading.local()
forked = False  # from a process that had numba's OpenMP threads. numba would end this one at its first parallel loop


def _note_fork() -> None:
    global forked
    forked = "numba.np.ufunc.omppool" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


def share_threads() -> int:
    """Give numba as many threads as PyTorch has, and return their number."""
    import numba

    threads = 1 if forked else min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if getattr(_thread, "threads", None) != threads:
        numba.set_num_threads(threads)
        _thread.threads = threads
    return threads


def is_on() -> bool:
    """Return whether the kernels are switched on and work here. The first call that needs them loads them."""
    wanted = switch.chosen and not (switch.all_off or getattr(_thread, "skips", False))
    return bool(wanted) and compiled() is not None


@contextmanager
def only_if_repaid(work: int) -> Iterator[None]:
    """For a process's only job, of this many multiplications: do without the kernels if loading them takes longer."""
    _thread.skips = work < LOADING_WORK
    try:
        yield
    finally:
        _thread.skips = False


@contextmanager
def loading() -> Iterator[None]:
    """Import kernels in this block, which compiles them or reads numba's cache. An error becomes a warning."""
    threads = torch.get_num_threads()
    notice = threading.Timer(4, logger.info, ["Loading the CPU kernels. The first time, they are compiled."])
    notice.start()
    try:
        yield
    except Exception as error:  # numba and LLVM raise many kinds
        warn_once(f"The CPU kernels do not work here ({first_line(error)}), so PyTorch does their work.")
    finally:
        notice.cancel()
        torch.set_num_threads(threads)  # numba starts OpenMP with a count of its own


@functools.cache
def compiled() -> Any:
    """Load the kernels, and check their vector code against PyTorch. Returns None if either fails."""
    with loading():
        from forge_lab.kernels import cpu_numba

        with torch._C.DisableTorchFunction():
            x = (torch.arange(9 * 64, dtype=torch.float32, device="cpu") % 7).view(9, 64)
            out = x.new_empty(9, 9)
            cpu_numba.linear(x.numpy(), x.bfloat16().view(torch.int16).numpy(), out.numpy(), 1)
            if not torch.equal(out.double(), x.double() @ x.double().T):
                raise ArithmeticError("a product is wrong")
        return cpu_numba
    return None


@contextmanager
def fusing(on: bool = True) -> Iterator[None]:
    """Use the kernels for norms, RoPE, gates and cached attention inside this block."""
    before, _thread.fuses = getattr(_thread, "fuses", False), on
    try:
        yield
    finally:
        _thread.fuses = before


def _operation(*, always: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Run an operation only in fp32 inference on a CPU: inside `fusing` or, with `always`, anywhere."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(x: Tensor, *others: Any) -> Any:
            if torch.compiler.is_compiling() or not (always or getattr(_thread, "fuses", False)):
                return None
            traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
            if x.device.type != "cpu" or traced or switch.autocast_type(x):
                return None
            with torch._C.DisableTorchFunction():  # the tape records the launch alone
                tensors = [each for each in (x, *others) if isinstance(each, Tensor)]
                fits = x.dtype == torch.float32 and all(map(_is_readable, tensors))
                return function(x, *others) if fits and is_on() else None

        return run

    return decorate


def _is_readable(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.is_cpu
        and x.numel() > 0
        and x.stride(-1) == 1
        and not (x.requires_grad and torch.is_grad_enabled())
    )


def _launch(kernel: Callable[..., None], *inputs: Any, work: int = 0) -> None:
    """Run a kernel, and record it. With `work`, a count of multiplications, it uses PyTorch's number of threads."""
    arguments = [x.numpy(force=True) if isinstance(x, Tensor) else x for x in inputs]
    if work:
        arguments.append(max(min(share_threads(), work // SHARED_WORK), 1))
    kernel(*arguments)
    if tape := getattr(_thread, "tape", None):
        tape.calls.append(functools.partial(kernel, *arguments))


def _rows(x: Tensor) -> Tensor:
    return x.view(-1, x.shape[-1])


@_operation(always=True)
def linear(x: Tensor, weight: Tensor) -> Tensor | None:
    """Return `x @ weight.T` in fp32, for a weight in fp32 or bf16."""
    kernels, width = compiled(), x.shape[-1]
    if width % kernels.LANES or weight.shape[1:] != (width,) or not x.is_contiguous():
        return None
    out = x.new_empty(*x.shape[:-1], len(weight))
    stored = weight.detach().view(torch.int16) if weight.dtype == torch.bfloat16 else weight
    _launch(kernels.linear, _rows(x), stored, _rows(out), work=out.numel() * width)
    return out


@_operation(always=True)
def packed_linear(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor | None:
    """Return one of `ternary.packed_products`."""
    width = x.shape[-1]
    if (
        width > WIDEST_PACKED
        or packed.shape[1:] != (width,)
        or not x.is_contiguous()
        or scale.dtype != x.dtype
    ):
        return None
    out = x.new_empty(*x.shape[:-1], 4 * len(packed))
    _launch(compiled().packed_linear, _rows(x), packed, scale, _rows(out), work=out.numel() * width // 4 + 1)
    return out


@_operation()
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if not x.is_contiguous() or weight.shape != x.shape[-1:] or weight.dtype != x.dtype:
        return None
    _launch(compiled().rms_norm, _rows(x), weight, eps, _rows(out := torch.empty_like(x)))
    return out


@_operation()
def swiglu(gate: Tensor, up: Tensor) -> Tensor | None:
    if not (gate.is_contiguous() and up.is_contiguous()) or (gate.shape, gate.dtype) != (up.shape, up.dtype):
        return None
    _launch(compiled().swiglu, _rows(gate), _rows(up), _rows(out := torch.empty_like(gate)))
    return out


@_operation()
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    if x.shape[3] != 2 * cos.shape[3] or cos.shape[1] != 1:
        return None
    tables = (table.expand(len(x), 1, x.shape[2], cos.shape[3]) for table in (cos, sin))
    _launch(compiled().rope, x, *tables, out := x.new_empty(x.shape))
    return out


@_operation()
def write_at(new: Tensor, positions: Tensor, cache: Tensor) -> Tensor | None:
    """Write [batch, heads, tokens, head_dim] into `cache` at `positions`, [batch or 1, tokens], and return it."""
    if (*new.shape[:2], new.shape[3], new.dtype) != (*cache.shape[:2], cache.shape[3], cache.dtype):
        return None
    _launch(compiled().write_at, new, positions.expand(len(new), new.shape[2]), cache)
    return cache


@_operation()
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor | None:
    """Return `cached_attention` as [batch, tokens, heads, head_dim]."""
    (batch, heads, tokens, width), keys = q.shape, k.shape[2]
    mask = q.new_ones(1, 1, 1, keys, dtype=torch.bool) if mask is None else mask
    fits = k.shape == v.shape == (batch, k.shape[1], keys, width) and heads % k.shape[1] == 0
    if width % compiled().LANES or not fits or (mask.dtype, mask.shape[1::2]) != (torch.bool, (1, keys)):
        return None
    out, mask = q.new_empty(batch, tokens, heads, width), mask[:, 0].expand(batch, tokens, keys)
    _launch(compiled().attention, q, k, v, mask, out, work=2 * q.numel() * keys)
    return out


def record(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Callable[..., Tensor] | None]:
    """Return `function(*inputs)`, and a function that replays it for other inputs of these shapes, if it can.

    A result is valid until the next replay.
    """
    held = [tensor.clone() for tensor in inputs]
    with Tape() as tape:
        output = function(*held)

    def replay(*inputs: Tensor) -> Tensor:
        for target, tensor in zip(held, inputs, strict=True):
            target.copy_(tensor)
        for call in tape.calls:
            call()
        return output

    return output, replay if tape.complete else None


class Tape(TorchFunctionMode):
    """Records each call of PyTorch or of a kernel, to make it again on the same memory. `F.linear` becomes a kernel.

    A replay runs none of the Python between the calls, which takes as long as a small model's arithmetic.

    Attributes:
        calls: What a replay does.
        complete: False if the code read a tensor's values, and might do something else for others.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.complete = True

    def __enter__(self) -> "Tape":
        _thread.tape = self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _thread.tape = None
        super().__exit__(*error)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in FACTS:
            return function(*args, **kwargs)
        if function is F.linear and not kwargs and (product := stored_linear(*args[:2])) is not None:
            if len(args) == 2 or args[2] is None:
                return product
            function, name, args = Tensor.add_, "add_", (product, args[2])
        _thread.tape = None  # a tensor subclass may launch kernels inside this call, which is recorded whole
        try:
            result = function(*args, **kwargs)
        finally:
            _thread.tape = self
        call = functools.partial(function, *args, **kwargs) if name != "__get__" else None
        if call and (IN_PLACE.fullmatch(name) or kwargs.get("inplace") or "out" in kwargs):
            self.calls.append(call)
        elif call:
            self._record_new(call, result, tree_leaves((args, kwargs)))
        return result

    def _record_new(self, call: Callable[[], Any], result: Any, inputs: Sequence[Any]) -> None:
        """Record a call that copies its results to where they are now. A view of an input needs none."""
        outputs = result if isinstance(result, tuple | list) else [result]
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            self.complete = False
            return
        with torch._C.DisableTorchFunction():
            given = {x.untyped_storage().data_ptr() for x in inputs if type(x) in (Tensor, nn.Parameter)}
            if all(output.untyped_storage().data_ptr() in given for output in outputs):
                return
        if isinstance(result, Tensor):
            self.calls.append(lambda: result.copy_(call()))
        else:
            self.calls.append(lambda: [old.copy_(new) for old, new in zip(outputs, call(), strict=True)])


def stored_linear(x: Tensor, weight: Tensor) -> Tensor | None:
    """Return `linear` of a parameter, without widening it if it is a `NarrowWeight`."""
    return linear(x, getattr(weight, "narrow_values", weight))
