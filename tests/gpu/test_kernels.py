"""Triton chooses its interpreter on import, so the check with kernels runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import pretend_gpu


def test_the_default_kernels_pass_under_tritons_interpreter(tmp_path):
    pytest.importorskip("triton")
    environ = os.environ | pretend_gpu.environment(tmp_path) | {"FORGE_LAB_KERNELS": "auto"}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("with_kernels.py")],
        env=environ,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
