"""Run a port's own Makefile, CMake or setup.py, and check that the result contains GPU code."""

import os
import posixpath
import re
import shutil
import sys
from pathlib import Path

from forge_lab.migration import toolchain
from forge_lab.migration.draft import SOURCE_SUFFIXES, Draft
from forge_lab.migration.report import Build

_SECONDS = 3600
_BUILD_FILES = ("CMakeLists.txt", "GNUmakefile", "makefile", "Makefile", "setup.py")  # in order of preference
_NO_HIP_LANGUAGE = "does not contain the HIP runtime CMake package"
_ERROR = r"(?im)^(?! *\d* *\|).*(?:\berror[: ]|undefined reference|not found|\*\*\*).*"
_CALLS_HIP = re.compile(rb"hip(?:Malloc|Module|LaunchKernel)|libamdhip64")


def build(draft: Draft, out: Path, target: str | None) -> tuple[list[Build], set[str]]:
    """Build each project in the written port `out`. Return the results, and the sources that were compiled."""
    builds, compiled = [], set()
    for name in _build_files(draft):
        before = _modification_times(out)
        failure = _run(out.resolve() / name, name, draft.compiler, target)
        made = [path for path, time in _modification_times(out).items() if before.get(path) != time]
        builds.append(failure or _inspect_outputs(name, made, out, draft))
        compiled |= _sources_of(made, draft) if builds[-1].outcome in ("links", "compiles") else set()
    nothing = Build(".", "not built", "There is no Makefile, CMakeLists.txt or setup.py for the GPU code.")
    return builds or [nothing], compiled


def _build_files(draft: Draft) -> list[str]:
    """Return the topmost build file above each GPU source. In one folder, prefer a file that the rules changed."""
    chosen = {}
    for unit in draft.gpu_units():
        for folder in reversed(Path(unit.output).parents):
            names = [name for base in _BUILD_FILES if (name := (folder / base).as_posix()) in draft.texts]
            names = [name for name in names if not name.endswith(".py") or "Extension" in draft.texts[name]]
            if names:
                chosen[min(names, key=lambda name: draft.texts[name] == draft.files[name].text)] = True
                break
    return list(chosen)


def _run(path: Path, name: str, compiler: toolchain.Compiler | None, target: str | None) -> Build | None:
    """Run the build file at `path`. Return None if that succeeded."""
    if not compiler:
        return Build(name, "not built", "It needs a hipcc for this architecture.")
    search = os.environ.get("PATH", "")
    if shutil.which("hipcc") != compiler.program:
        search = f"{Path(compiler.program).parent}{os.pathsep}{search}"
    if path.name == "CMakeLists.txt":
        folder = "build_rocm" if path.with_name("build").exists() else "build"
        options = ["--parallel", str(toolchain.JOBS), *(["--target", target] if target else [])]
        steps = [["cmake", "-B", folder], ["cmake", "--build", folder, *options]]
    elif path.name == "setup.py":
        import torch

        if not torch.version.hip:
            reason = "A PyTorch extension needs PyTorch for ROCm, and this is another build."
            return Build(name, "not built", reason)
        steps = [[sys.executable, "setup.py", "build_ext", "--inplace"]]
    else:  # -B, since objects that were built for CUDA may have been copied along
        steps = [["make", "-B", *([target] if target else [])]]
    for step in steps:
        if not (program := shutil.which(step[0], path=search)):
            return Build(name, "not built", f"There is no {step[0]} on PATH. Install it.")
        variables = {"PATH": search, "PYTORCH_ROCM_ARCH": compiler.arch}
        status, output = toolchain.run([program, *step[1:]], path.parent, _SECONDS, **variables)
        if _NO_HIP_LANGUAGE in output:
            reason = "This CMake cannot find this HIP. With Debian's HIP, use CMake 3.28 or later."
            return Build(name, "not built", reason)
        if status != 0:
            ending = f"did not end in {_SECONDS} s" if status is None else f"ended with status {status}"
            errors = "" if "CMake Error" in output else "\n".join(re.findall(_ERROR, output))
            return Build(name, "failed", f"`{' '.join(step)}` {ending}.", toolchain.excerpt(errors or output))
    return None


def _modification_times(out: Path) -> dict[Path, int]:
    """Return the modification time of each file under `out`, except CMake's compiler probes."""
    files = (p for p in out.rglob("*") if p.is_file() and not re.search(r"/CMakeFiles/\d", str(p)))
    return {path: path.stat().st_mtime_ns for path in files}


def _inspect_outputs(name: str, made: list[Path], out: Path, draft: Draft) -> Build:
    """Classify a successful build by the files that it `made`.

    A build that finds no CUDA often succeeds with a CPU version, so look for GPU code in its outputs.
    """
    linked, has_gpu_code, arch = [], False, draft.context.arch
    for path in made:
        content = path.read_bytes()
        gpu_code = f"amdhsa--{arch.partition(':')[0]}".encode() in content
        has_gpu_code = has_gpu_code or gpu_code
        executable_or_shared = content.startswith(b"\x7fELF") and content[16:17] in (b"\2", b"\3")
        uses_hip = gpu_code or _CALLS_HIP.search(content)
        if (executable_or_shared or content.startswith(b"!<arch>")) and uses_hip:  # not a tool for the CPU
            linked.append(path.relative_to(out).as_posix())
    no_kernels = "__global__" in draft.context.words and not has_gpu_code
    if no_kernels and not linked:
        remedy = "If the default is a CPU version, name the GPU's with --build_target, or switch it on."
        return Build(name, "failed", f"The build succeeded, but made no code for {arch}. {remedy}")
    if not made:
        remedy = "Name a target with --build_target."
        return Build(name, "failed", f"The build succeeded, but made nothing. {remedy}")
    if not linked:
        return Build(name, "compiles", "It made objects, and links nothing that uses the GPU.")
    names = ", ".join(sorted(linked)[:8]) + ", ..." * (len(linked) > 8)
    caveat = " That calls HIP, but no kernel was built." if no_kernels else ""
    return Build(name, "links", f"It made {names}.{caveat}")


def _sources_of(made: list[Path], draft: Draft) -> set[str]:
    """Return the sources that were compiled, by matching object files' names. Ambiguous names are skipped."""
    sources = [name for name in draft.texts if name.endswith(SOURCE_SUFFIXES)]
    found = set()
    for path in (path for path in made if path.suffix == ".o"):
        named = [name for name in sources if path.stem in (posixpath.basename(name), Path(name).stem)]
        found |= set(named) if len(named) == 1 else set()
    return found
