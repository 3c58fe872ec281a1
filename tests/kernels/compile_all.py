"""Compiles, for each card, whatever the launchers would launch there. Prints a line of JSON for each binary.

Usage: compile_all.py DTYPE[:KERNEL,KERNEL]... It needs no GPU: Triton is given a driver that only names a target.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from forge_lab.kernels import NAMES, attention, attention_triton, norm_triton, switch, target_triton
from forge_lab.kernels.examples import example

LANES = {"gfx942": 64, "gfx90a": 64, "gfx950": 64, "gfx1100": 32, "gfx1201": 32, "90": 32}
# One size for each config that a launcher can choose.
SIZES = {
    "cross_entropy": [{"rows": 2, "width": 16, "vocabulary": 32}],
    "add_rms_norm": [{"rows": 2, "width": width} for width in norm_triton.WARPS],
    "swiglu": [{"rows": 2, "width": 32}],
    "rope": [{"batch": 2, "tokens": 16}],
    "cached_attention": [
        {"tokens": tokens, "keys": 256, "heads": 2, "kv_heads": 2, "head_dim": head_dim}
        for tokens in attention_triton.ROWS
        for head_dim in attention_triton.FEATURES
    ],
    "ternary_gemv": [{"outputs": 64, "width": 4096}],
    "ternary_matmul": [{"rows": rows, "outputs": 64, "width": 256} for rows in (1, 64)],
}


def spills(binary):
    """In registers on AMD, and in bytes of stack on NVIDIA."""
    if "amdgcn" in binary.asm:
        found = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", binary.asm["amdgcn"])
    else:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "kernel.cubin").write_bytes(binary.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
            found = re.findall(r"(?:STACK|LOCAL):(\d+)", subprocess.check_output(command, text=True))
    assert len(found) == 2
    return sum(map(int, found))


def launches(name, dtype, size):
    """The Triton calls of a forward and a backward pass, which are noted and not run."""
    noted, run = [], JITFunction.run
    JITFunction.run = lambda kernel, *inputs, **options: noted.append((kernel, inputs, options))
    case = example(name, "cpu", dtype, **size)
    result = case.kernel(*case.inputs)
    results = result if isinstance(result, tuple) else (result,)
    if results[0].requires_grad:
        torch.autograd.backward(results, [torch.ones_like(each) for each in results])
    JITFunction.run = run
    return noted


def every_tiling(kernel, inputs):
    extras = [(tiling,) for tiling in kernel.tilings] or [()]
    return [switch._load(kernel.launcher)(*inputs, *extra) for extra in extras][0]  # noqa: RUF015


def main():
    switch._Kernel.run = every_tiling
    work = [
        (name, getattr(torch, dtype), size)
        for dtype, _, names in (argument.partition(":") for argument in sys.argv[1:])
        for name in (names.split(",") if names else NAMES)
        for size in SIZES[name]
        if name != "cached_attention"
        or size["head_dim"] <= attention.WIDEST_HEAD[getattr(torch, dtype).itemsize]
    ]
    seen = set()
    for arch, lanes in LANES.items():
        target = GPUTarget("cuda", int(arch), lanes) if arch.isdigit() else GPUTarget("hip", arch, lanes)
        target_triton.target.cache_clear()
        driver = SimpleNamespace(
            get_current_device=lambda arch=arch: arch,
            get_current_stream=lambda _: 0,
            get_current_target=lambda target=target: target,
        )
        triton.runtime.driver.set_active(driver)
        for name, dtype, size in work:
            if arch == "gfx1201" and name != "ternary_gemv":  # only its dot product differs from the others'
                continue
            for kernel, inputs, options in launches(name, dtype, size):
                binary = kernel.run(*inputs, **options | {"warmup": True})
                if binary.hash in seen:
                    continue
                seen.add(binary.hash)
                code = binary.asm["ptx" if arch.isdigit() else "amdgcn"]
                facts = {
                    "arch": arch,
                    "name": name,
                    "function": binary.name,
                    "dtype": str(dtype),
                    "size": size,
                    "dot": inputs[-1] if binary.name == "gemv_kernel" else None,
                    "shared": binary.metadata.shared,
                    "threads": binary.metadata.num_warps * lanes,
                    "spills": spills(binary),
                    "instructions": sorted(
                        set(re.findall(r"^\s+(?:@\S+ )?([a-z][\w.]+)\s", code, re.MULTILINE))
                    ),
                }
                print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
