"""What can be shown without a GPU. Triton chooses between interpreting and compiling on import, hence the processes."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from forge_lab.kernels import NAMES

pytestmark = pytest.mark.skipif(not find_spec("triton") and not os.environ.get("CI"), reason="needs Triton")
HERE = Path(__file__).parent
SHARED = {"gfx942": 65_536, "gfx90a": 65_536, "gfx950": 163_840, "gfx1100": 65_536, "90": 232_448}  # bytes
GEMV_INSTRUCTIONS = {  # a load of 16 bytes, and the four-byte dot product
    "nvidia": ("ld.global.v4.b32", "dp4a.s32.s32"),
    "cdna": ("load_dwordx4", "v_dot4_i32_i8"),
    "rdna": ("load_b128", "v_dot4_i32_iu8"),
}
# Only attention chooses a config by the type. The variable names other types to compile for.
TYPES = os.environ.get("FORGE_LAB_COMPILE", "bfloat16 float32:cached_attention").split()


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_values_and_gradients_under_the_interpreter():
    files = [HERE / "test_values.py", HERE / "test_ternary_matmul.py"]
    options = ["-q", "-m", "not gpu", "-p", "no:cacheprovider"]
    summary = python("-m", "pytest", *options, *files, TRITON_INTERPRET="1").splitlines()[-1]
    assert int(summary.split(" passed")[0].split()[-1]) > 100 and "skipped" not in summary


def test_every_config_compiles_within_each_cards_limits():
    lines = python(HERE / "compile_all.py", *TYPES, TRITON_INTERPRET="0").splitlines()
    binaries = [json.loads(line) for line in lines]
    expected = {(arch, name) for arch in SHARED for name in NAMES} | {("gfx1201", "ternary_gemv")}
    assert {(each["arch"], each["name"]) for each in binaries} == expected
    assert {each["arch"] for each in binaries if each["dot"] not in (None, "none")} == {*SHARED, "gfx1201"}
    for binary in binaries:
        arch, function, code = binary["arch"], binary["function"], " ".join(binary.pop("instructions"))
        assert binary["shared"] <= SHARED.get(arch, 65_536) and binary["threads"] <= 1024, binary
        assert binary["spills"] == 0, binary
        if function == "matmul_kernel":
            assert {"90": "mma", "gfx1100": "v_wmma_i32"}.get(arch, "v_mfma_i32") in code, binary
        if function == "split_kernel" and binary["dtype"] != "torch.float32":
            assert {"90": "mma", "gfx1100": "v_wmma_f32"}.get(arch, "v_mfma_f32") in code, binary
        if function == "gemv_kernel":
            family = "nvidia" if arch == "90" else "cdna" if arch.startswith("gfx9") else "rdna"
            load, dot = GEMV_INSTRUCTIONS[family]
            assert load in code and binary["dot"] in (family, "none"), binary
            assert binary["dot"] == "none" or dot in code, binary
