"""The doctor's checks. They run in a child process, so that a library that crashes, hangs or prints does no harm."""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from forge_lab import children
from forge_lab.errors import first_line
from forge_lab.hardware.device import supports_bf16
from forge_lab.hardware.speed import Rates, copy_rates, matmul_rates

OUT_OF_TIME = "not run: out of time"
_TIMEOUT_S = 300
_CHILD = "forge_lab.hardware.checks:serve"
_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class Probe(NamedTuple):
    """The outcome of one check or measurement."""

    works: bool
    detail: str
    rates: Rates = ()  # of a measurement: (size, rate), by growing size


def run_probes(
    names: Sequence[str],
    device: torch.device,
    *,
    quick: bool = False,
    seed: int = 0,
    seconds: float = math.inf,
) -> dict[str, Probe]:
    """Run the checks that `serve` knows by these `names`. After a crash, a new child runs those that are left.

    The options are those of `examine`. One child gets five minutes at most.
    """
    results: dict[str, Probe] = {}
    deadline = time.monotonic() + seconds
    environ = {**os.environ, "TRITON_INTERPRET": "1"} if device.type == "cpu" else None
    while left := [name for name in names if name not in results]:
        if (timeout := min(deadline - time.monotonic(), _TIMEOUT_S)) <= 0:
            return results | dict.fromkeys(left, Probe(False, OUT_OF_TIME))
        with tempfile.NamedTemporaryFile(prefix="forge_lab_") as out:
            job = json.dumps([left, str(device), quick, seed, out.name])
            status, output = children.run(children.python(_CHILD, job), timeout, environment=environ)
            rows = [json.loads(line) for line in out]
        for name, (works, detail, rates) in zip(left, rows, strict=False):
            results[name] = Probe(works, detail, tuple((size, rate) for size, rate in rates))
        if len(rows) < len(left) and (status != 0 or not rows):
            failure = f"gave no answer in {timeout:.3g} s" if status is None else "ended without an answer"
            if status:
                failure = ": ".join(
                    [f"crashed ({children.describe(status)})", *output.strip().splitlines()[-1:]]
                )
            results[left[len(rows)]] = Probe(False, failure)
    return results


@cache
def triton_works(device: torch.device) -> bool:
    """Return whether Triton compiles a correct kernel for the GPU `device`. The first call takes seconds."""
    return device.type == "cuda" and run_probes(["triton"], device)["triton"].works


def serve() -> None:
    """In the child, run the checks that `run_probes` names, and append a line of JSON to its file after each."""
    names, place, quick, seed, out = json.loads(sys.argv[1])
    device, dtype = torch.device(place), torch.float32
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        dtype = torch.bfloat16 if supports_bf16(device) else torch.float16
    checks: dict[str, Callable[[], Probe]] = {
        "matmul": lambda: Probe(True, _DTYPE_NAMES[dtype], matmul_rates(device, dtype, quick)),
        "bandwidth": lambda: Probe(True, "copy", copy_rates(device, quick)),
        "flash_attention": partial(_attention, SDPBackend.FLASH_ATTENTION, device, dtype),
        "efficient_attention": partial(_attention, SDPBackend.EFFICIENT_ATTENTION, device, dtype),
        "cudnn_attention": partial(_attention, SDPBackend.CUDNN_ATTENTION, device, dtype),
        "math_attention": partial(_attention, SDPBackend.MATH, device, dtype),
        "triton": partial(_triton, device),
        "nf4": partial(_nf4, device, dtype),
    }
    for name in names:
        torch.manual_seed(seed)
        try:
            result = checks[name]()
        except Exception as error:
            result = Probe(False, first_line(error))
        with Path(out).open("a") as file:
            print(json.dumps(result), file=file)
        if device.type == "cuda" and not result.works:
            return  # a failed kernel can corrupt the GPU context, so the rest run in a new process


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative error of `actual`, in the Euclidean norm."""
    expected = expected.detach().cpu().double()
    return float((actual.detach().cpu().double() - expected).norm() / expected.norm())


def _verdict(errors: list[float], limit: float, detail: str) -> Probe:
    """Return a passed check with `detail` if every error is within `limit`, and otherwise a failed one."""
    for error in errors:
        if not error <= limit:  # also true of NaN
            return Probe(False, f"runs, but its result is wrong (relative error {error:.2g})")
    return Probe(True, detail)


def _attention(backend: SDPBackend, device: torch.device, dtype: torch.dtype) -> Probe:
    """Check that an SDPA back end runs, forward and backward. A job checks it on the shapes of its own model."""
    *inputs, upstream = torch.randn(4, 2, 4, 128, 64).to(dtype)

    def results(backend: SDPBackend, place: torch.device | torch.dtype) -> list[torch.Tensor]:
        q, k, v = leaves = [x.to(place, copy=True).requires_grad_() for x in inputs]
        with sdpa_kernel(backend):
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return [output, *torch.autograd.grad(output, leaves, upstream.to(place))]

    pairs = zip(results(backend, device), results(SDPBackend.MATH, torch.float64), strict=True)
    errors = [_relative_error(*pair) for pair in pairs]
    return _verdict(errors, 0.03, f"forward and backward in {_DTYPE_NAMES[dtype]}")


def _triton(device: torch.device) -> Probe:
    """Check that Triton compiles and runs a small kernel."""
    if find_spec("triton") is None:
        return Probe(False, "not installed; a GPU build of torch brings it")
    if device.type == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        return Probe(False, "TRITON_INTERPRET=1 turns its compiler off; unset that")
    from forge_lab.hardware.triton_sum import row_sums

    x = torch.randn(8, 100, device=device)
    detail = "compiled and ran a kernel" if device.type == "cuda" else "on the CPU, in its interpreter"
    return _verdict([_relative_error(row_sums(x), x.sum(1))], 1e-4, detail)


def _nf4(device: torch.device, dtype: torch.dtype) -> Probe:
    """Check bitsandbytes' 4-bit kernels. A round trip loses about 9% of a normal matrix, and faulty ones far more."""
    if find_spec("bitsandbytes") is None:
        return Probe(False, "bitsandbytes is not installed")
    import bitsandbytes as bnb

    weight = torch.randn(256, 256, device=device, dtype=dtype)
    packed, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    errors = [_relative_error(bnb.functional.dequantize_4bit(packed, state), weight)]
    for rows in (8, 1):  # a single row uses another kernel
        x = torch.randn(rows, 256, device=device, dtype=dtype)
        errors.append(_relative_error(bnb.matmul_4bit(x, packed.t(), state), x @ weight.T))
    return _verdict(errors, 0.15, f"round trip and matmul; the round trip loses {errors[0]:.1%}")
