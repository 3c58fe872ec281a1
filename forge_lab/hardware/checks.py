"""The doctor's checks, each of which compares a computation with a known answer. probes.py starts them."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from forge_lab.errors import first_line
from forge_lab.hardware.device import supports_bf16
from forge_lab.hardware.probes import Probe
from forge_lab.hardware.speed import copy_rates, matmul_rates


def serve() -> None:
    """Run the JSON job in `sys.argv`, which holds the arguments of `run_checks`."""
    run_checks(**json.loads(sys.argv[1]))


def run_checks(names: list[str], device: str, quick: bool, seed: int, out: str) -> None:
    """Run the named checks in this process, and append a line of JSON to the file `out` after each."""
    target = torch.device(device)
    dtype = torch.float32
    if target.type == "cuda":
        torch.cuda.set_device(target.index or 0)
        dtype = torch.bfloat16 if supports_bf16(target) else torch.float16
    checks: dict[str, Callable[[], Probe]] = {
        "matmul": lambda: Probe(True, _dtype_name(dtype), matmul_rates(target, dtype, quick)),
        "bandwidth": lambda: Probe(True, "copy", copy_rates(target, quick)),
        "flash_attention": partial(_attention, SDPBackend.FLASH_ATTENTION, target, dtype),
        "efficient_attention": partial(_attention, SDPBackend.EFFICIENT_ATTENTION, target, dtype),
        "cudnn_attention": partial(_attention, SDPBackend.CUDNN_ATTENTION, target, dtype),
        "math_attention": partial(_attention, SDPBackend.MATH, target, dtype),
        "triton": partial(_triton, target),
        "nf4": partial(_nf4, target, dtype),
    }
    for name in names:
        torch.manual_seed(seed)
        try:
            result = checks[name]()
        except Exception as error:
            result = Probe(False, first_line(error))
        with Path(out).open("a") as file:
            print(json.dumps(result), file=file)
        if target.type == "cuda" and not result.works:
            return  # a failed kernel can corrupt the GPU context, so the rest run in a new process


def _dtype_name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[dtype]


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
    return _verdict(errors, 0.03, f"forward and backward in {_dtype_name(dtype)}")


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
