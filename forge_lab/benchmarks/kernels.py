"""The cases that take microseconds: each Triton kernel, and one row through a packed ternary layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forge_lab.benchmarks.harness import (
    Bench,
    Contender,
    NotMeasuredError,
    Result,
    compare,
    peak_bytes,
)
from forge_lab.decoding.graphs import capture
from forge_lab.kernels import switch, timing, using
from forge_lab.kernels.cross_entropy import head_cross_entropy
from forge_lab.kernels.examples import example
from forge_lab.kernels.ternary import pack_codes, packed_products, round_rows, rounded_products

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
    """Time the named kernel against PyTorch, eager and compiled, with the backward pass if it has one."""
    if not (bench.on_gpu or switch.INTERPRETED):
        raise NotMeasuredError("a Triton kernel needs a GPU")
    case = example(
        name, bench.device, bench.dtype, **({} if bench.workspace.preset == "gpu" else SMALL[name])
    )

    def contender(function: Callable[..., Any], *, compiled: bool = False) -> Contender:
        both = partial(_with_gradients, bench.compiled(function) if compiled else function)
        # Each input is read and each result written. A backward pass also reads a gradient of each output.
        moved = sum(x.nbytes for x in (*case.inputs, *both(*case.inputs)) if isinstance(x, Tensor))
        moved += sum(x.nbytes for x in _as_list(function(*case.inputs)) if x.requires_grad)
        flops = _FLOPS[name](*case.inputs[:2]) if name in _FLOPS else 0
        return _small_work(bench, both, case.inputs, bench.floor(flops=flops, moved=moved))

    def ours() -> Contender:
        built = contender(case.kernel)
        if name in switch.failures:  # its fallback would be timed
            raise ValueError(switch.failures[name])
        return built

    references = {"PyTorch": case.reference}
    if name == "cross_entropy":  # without the kernel, the loss still works in chunks
        references["PyTorch in chunks"] = head_cross_entropy
    builders: dict[str, Callable[[], Contender]] = {}
    for label, reference in references.items():
        builders[f"{label}, eager"] = partial(contender, reference)
        builders[f"{label} + torch.compile"] = partial(contender, reference, compiled=True)
    shapes = ", ".join(" × ".join(map(str, x.shape)) for x in case.inputs[:2])
    work = f"inputs of {shapes}" + ("" if bench.on_gpu else ", under Triton's interpreter")
    with using():
        return compare(bench, work, builders | {"ours": ours})


def ternary_product(bench: Bench) -> Result:
    """Time one row through a packed layer against `F.linear`, with and without the launch that rounds the row.

    Compiled decoding has no such launch, since the rounding is fused into the norm or the gate.
    """

    def contender(product: Callable[..., list[Tensor]], *inputs: Tensor) -> Contender:
        return _small_work(bench, product, inputs, bench.floor(moved=inputs[1].nbytes))

    def at_size(outputs: int, inputs: int) -> Result:
        codes = torch.randint(-1, 2, (outputs, inputs), device=bench.device, dtype=torch.int8)
        row = torch.randint(-127, 128, (1, inputs), device=bench.device).to(bench.dtype)
        row[0, 0] = 127  # rounding the row to int8 then changes nothing
        packed, scale, rounded, shape = (
            pack_codes(codes),
            row.new_ones(1),
            round_rows(row),
            f"{outputs} × {inputs}",
        )
        contenders = {
            "ours": (lambda x, weight: rounded_products(rounded, [(weight, scale)], x.dtype), row, packed),
            "ours with rounding": (lambda x, weight: packed_products(x, [(weight, scale)]), row, packed),
            "F.linear": (lambda x, weight: [F.linear(x, weight)], row, codes.to(bench.dtype)),
        }
        if not bench.on_gpu:  # its one kernel always rounds
            contenders["ours"] = contenders.pop("ours with rounding")
        return compare(
            bench, "", {f"{name}, {shape}": partial(contender, *each) for name, each in contenders.items()}
        )

    small, large = (at_size(*shape) for shape in bench.size.products)
    work = "a layer's product with one row, its weights out of the cache"
    return Result(work, small.ways + large.ways, small.figures + large.figures)


def _small_work(
    bench: Bench, function: Callable[..., Sequence[Tensor]], inputs: tuple[Any, ...], floor_seconds: float
) -> Contender:
    """Return a contender that calls `function` on enough copies of its inputs to overflow the cache.

    On a GPU the calls are replayed as one graph, since launching them would take longer than running them.
    """
    copies = timing.rotation(inputs, 2 if bench.smoke else timing.MAX_COPIES)

    def run_all(*_: Tensor) -> Tensor:
        for copy in copies:
            result = function(*copy)[0]
        while result.ndim > 1:
            result = result[0]
        return result.detach().to(torch.float32, copy=True)  # one row, by which a replay is checked

    function(*inputs)  # compiles and checks a kernel, which a capture cannot
    peak = peak_bytes(bench.device, lambda: function(*inputs), (x for x in inputs if isinstance(x, Tensor)))
    token = torch.zeros(1, device=bench.device)
    run = capture(run_all, (token,)) if bench.on_gpu else run_all
    # A graph knows its tensors only by address, so the check is what keeps the copies alive.
    return Contender(
        lambda: run(token), lambda _: function(*copies[-1]), lambda: peak, floor_seconds, len(copies)
    )


def _with_gradients(function: Callable[..., Any], *inputs: Any) -> list[Tensor]:
    outputs = _as_list(function(*inputs))
    values = [output.detach() for output in outputs]
    trained = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    return [*values, *torch.autograd.grad(outputs, trained, values)] if trained else values


def _as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
