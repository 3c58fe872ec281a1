"""The doctor's checks, each of which compares a computation with a known answer. probes.py starts them."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from forge_lab.errors import first_line
from forge_lab.hardware.device import supports_bf16
from forge_lab.hardware.probes import WRONG, Probe
from forge_lab.hardware.speed import copy_rates, matmul_rates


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
            return Probe(False, f"{WRONG} (relative error {error:.2g})")
    return Probe(True, detail)


def _attention(backend: SDPBackend, device: torch.device, dtype: torch.dtype) -> Probe:
    """Check an SDPA back end and its gradients: causal, and in three cases that have been wrong on ROCm."""
    cases: dict[str, dict[str, Any]] = {
        "a causal flag": {},
        "a mask at batch 2": {"masked": True},
        "grouped heads": {"kv_heads": 2},
        "a strided V": {"strided": True},
    }
    declined = []
    for name, case in cases.items():
        try:
            with sdpa_kernel(backend):
                errors = _attention_errors(device, dtype, **case)
        except RuntimeError as error:
            # Not every back end takes every case, and PyTorch then picks another.
            if not (case and re.search("No (available|viable)", str(error))):
                raise
            declined.append(name)
            continue
        if not (verdict := _verdict(errors, 0.03, "")).works:
            return Probe(False, f"with {name} it {verdict.detail}")
    detail = f"forward and backward in {_dtype_name(dtype)}"
    return Probe(True, detail + (f"; leaves {' and '.join(declined)} to other back ends" if declined else ""))


def _attention_errors(
    device: torch.device, dtype: torch.dtype, masked: bool = False, kv_heads: int = 4, strided: bool = False
) -> list[float]:
    """Return the relative errors of SDPA's output and three gradients, against fp64 on the CPU."""
    queries, upstream = torch.randn(2, 2, 4, 128, 64).to(dtype)
    inputs = (queries, *torch.randn(2, 2, kv_heads, 128, 64).to(dtype))
    visible = torch.ones(2, 1, 128, 128, dtype=torch.bool).tril()
    if masked:
        visible[1, :, :, 1:50] = False  # each row of the batch has its own mask

    leaves = [x.double().requires_grad_() for x in inputs]
    q, k, v = (x.repeat_interleave(4 // x.shape[1], dim=1) for x in leaves)
    exact = (q @ k.mT / 64**0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v
    expected = [exact, *torch.autograd.grad(exact, leaves, upstream.double())]

    q, k, v = leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
    if strided:  # the layout of V when it is sliced from a fused QKV projection
        v = torch.cat([x.transpose(1, 2) for x in leaves], dim=2)[:, :, -kv_heads:].transpose(1, 2)
    mask = visible.to(device) if masked else None
    output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=kv_heads != 4)
    actual = [output, *torch.autograd.grad(output, leaves, upstream.to(device))]
    return [_relative_error(*pair) for pair in zip(actual, expected, strict=True)]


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
