import os
from pathlib import Path

import pytest

from forge_lab.migration import toolchain
from forge_lab.migration.toolchain import Compiler


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    """The tests give the same results on a machine with an AMD GPU."""
    monkeypatch.setattr(toolchain, "KFD", tmp_path / "no_driver")


@pytest.fixture(scope="session")
def found_hipcc(program):
    program("hipcc")
    return Compiler.find("gfx90a")


@pytest.fixture
def hipcc(found_hipcc, monkeypatch):
    """The compiler on PATH, probed once for all the tests. In CI it is Debian's HIP 5.2."""
    monkeypatch.setattr(Compiler, "find", lambda arch: found_hipcc)
    return found_hipcc


@pytest.fixture(scope="session")
def current_hip():
    """The folder that scripts/install_current_hip.sh printed."""
    folder = Path(os.environ.get("FORGE_LAB_CURRENT_HIP", "/var/cache/current_hipcc/commands"))
    as_root = os.geteuid() == 0
    if not (as_root and (folder / "hipcc").exists()):
        (pytest.fail if os.environ.get("CI") and as_root else pytest.skip)(
            "needs scripts/install_current_hip.sh"
        )
    return folder


@pytest.fixture
def current_hipcc(current_hip, monkeypatch):
    """A compiler for gfx942, with its make, cmake and hipify-perl first on PATH."""
    monkeypatch.setenv("PATH", f"{current_hip}{os.pathsep}{os.environ['PATH']}")
    return Compiler.find("gfx942")


@pytest.fixture(params=["hipcc", "current_hipcc"])
def each_hipcc(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def no_hipcc(monkeypatch):
    """No compiler is found. Other programs, such as g++, still are."""

    def find(arch):
        raise toolchain.NoCompilerError("There is no hipcc on PATH.")

    monkeypatch.setattr(Compiler, "find", find)


@pytest.fixture
def tree(tmp_path):
    """Writes files, given as text or bytes by their names, and returns their folder."""

    def write(files, folder="src"):
        for name, content in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return tmp_path / folder

    return write
