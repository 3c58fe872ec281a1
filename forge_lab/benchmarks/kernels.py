"""The cases that time each Triton kernel against its PyTorch reference, eager and compiled."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.results import Result, speed_up
from forge_lab.benchmarks.timing import Variant, compare, drop_out_of_memory, small_work
from forge_lab.kernels import switch, using
from forge_lab.kernels.cross_entropy import head_cross_entropy
from forge_lab.kernels.examples import example

WINS_BY = 1.03  # less could be noise
# For any preset but `gpu`, which takes the examples' own sizes.
SMALL: dict[str, dict[str, int]] = {
    "cross_entropy": {"rows": 8, "width": 32, "vocabulary": 96},
    "add_rms_norm": {"rows": 8, "width": 64},
    "swiglu": {"rows": 8, "width": 64},
    "rope": {"batch": 1, "tokens": 8, "heads": 2, "head_dim": 32},
    "cached_attention": {"tokens": 4, "keys": 32, "heads": 2, "kv_heads": 2, "head_dim": 32},
    "ternary_gemv": {"outputs": 32, "width": 64},
    "ternary_matmul": {"rows": 4, "outputs": 32, "width": 64},
}
# FLOPs from the first two inputs, with int8's counted half. The other kernels are bound by memory.
_FLOPS: dict[str, Callable[[Tensor, Tensor], int]] = {
    "cross_entropy": lambda hidden, head: 6 * len(hidden) * head.numel(),
    "cached_attention": lambda queries, keys: 4 * queries.numel() * keys.shape[2],
    "ternary_matmul": lambda rows, packed: 4 * len(rows) * packed.numel(),
}


def kernel(name: str, bench: Bench) -> Result:
    """Time the named kernel, with its backward pass if it has one."""
    if not (bench.on_gpu or switch.INTERPRETED):
        raise NotMeasuredError("a Triton kernel needs a GPU")
    case = example(name, bench.device, bench.dtype, **({} if bench.full_size else SMALL[name]))

    def variant(function: Callable[..., Any], *, compiled: bool = False) -> Variant:
        both = partial(_with_gradients, bench.compiled(function) if compiled else function)
        # Each input is read and each result written. A backward pass also reads a gradient of each output.
        outputs = _as_list(function(*case.inputs))
        tensors = [*case.inputs, *both(*case.inputs), *(x for x in outputs if x.requires_grad)]
        moved = sum(x.nbytes for x in tensors if isinstance(x, Tensor))
        del outputs, tensors
        floor = bench.floor(flops=_FLOPS[name](*case.inputs[:2]) if name in _FLOPS else 0, moved=moved)
        return replace(small_work(bench, both, case.inputs), floor_seconds=floor)

    references = {"PyTorch": case.reference}
    if name == "cross_entropy":  # without the kernel, the loss still works in chunks
        references["PyTorch in chunks"] = head_cross_entropy
    builders: dict[str, Callable[[], Variant]] = {}
    for label, reference in references.items():
        builders[f"{label}, eager"] = partial(variant, reference)
        builders[f"{label} + torch.compile"] = partial(variant, reference, compiled=True)
    with using():
        *peers, ours = compare(bench, {**builders, "Triton": partial(variant, case.kernel)})
    if name in switch.failures:  # its fallback was timed
        ours = replace(ours, seconds=None, samples=[], reason=switch.failures[name], failed=True)
    shapes = ", ".join(" × ".join(map(str, x.shape)) for x in case.inputs[:2])
    work = f"inputs of {shapes}" + ("" if bench.on_gpu else ", under Triton's interpreter")
    return Result(
        work, [ours, *peers], [speed_up(ours, drop_out_of_memory(peers), WINS_BY, applies=bench.full_size)]
    )


def _with_gradients(function: Callable[..., Any], *inputs: Any) -> list[Tensor]:
    outputs = _as_list(function(*inputs))
    values = [output.detach() for output in outputs]
    trained = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    return [*values, *torch.autograd.grad(outputs, trained, values)] if trained else values


def _as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
