"""Run a port's own Makefile, CMake or setup.py, and check that the result contains GPU code."""

import os
import posixpath
import re
import shutil
import sys
from pathlib import Path

from forge_lab.migration.draft import SOURCE_SUFFIXES, Draft
from forge_lab.migration.report import Build
from forge_lab.migration.toolchain import process
from forge_lab.migration.toolchain.compiler import Compiler

_SECONDS = 3600
_BUILD_FILES = ("CMakeLists.txt", "GNUmakefile", "makefile", "Makefile", "setup.py")  # in order of preference
_NO_HIP_LANGUAGE = "does not contain the HIP runtime CMake package"


def build(
    draft: Draft, out: Path, compiler: Compiler | None, target: str | None
) -> tuple[list[Build], frozenset[str]]:
    """Build each project in the written port `out`. Returns the results, and the sources that were compiled."""
    if not (names := _build_files(draft)):
        return [
            Build(".", "not built", "There is no Makefile, CMakeLists.txt or setup.py for the GPU code.")
        ], frozenset()
    if not compiler:
        return [
            Build(name, "not built", "It needs a hipcc for this architecture.") for name in names
        ], frozenset()
    builds, compiled = [], set()
    for name in names:
        before = _modification_times(out)
        result = _run(out.resolve() / name, name, compiler, target)
        made = [path for path, time in _modification_times(out).items() if before.get(path) != time]
        builds.append(result or _inspect_outputs(name, made, out, draft, compiler.arch))
        compiled |= _sources_of(made, draft) if builds[-1].outcome in ("links", "compiles") else set()
    return builds, frozenset(compiled)


def _build_files(draft: Draft) -> list[str]:
    """Return the topmost build file above each GPU source. In one folder, prefer a file that the rules changed."""
    chosen = {}
    for unit in filter(draft.uses_gpu, draft.units()):
        for folder in reversed(Path(unit.output).parents):
            names = [name for base in _BUILD_FILES if (name := (folder / base).as_posix()) in draft.texts]
            names = [name for name in names if not name.endswith(".py") or "Extension" in draft.texts[name]]
            if names:
                chosen[min(names, key=lambda name: draft.texts[name] == draft.files[name].text)] = True
                break
    return list(chosen)


def _run(path: Path, name: str, compiler: Compiler, target: str | None) -> Build | None:
    """Run the build file at `path`. Returns None if that succeeded."""
    search = os.environ.get("PATH", "")
    if shutil.which("hipcc") != compiler.program:
        search = f"{Path(compiler.program).parent}{os.pathsep}{search}"
    if path.name == "CMakeLists.txt":
        folder = "build_rocm" if path.with_name("build").exists() else "build"
        jobs = ["--parallel", str(min(os.cpu_count() or 1, 16))]
        steps = [
            ["cmake", "-B", folder],
            ["cmake", "--build", folder, *jobs, *(["--target", target] if target else [])],
        ]
    elif path.name == "setup.py":
        import torch

        if not torch.version.hip:
            return Build(
                name, "not built", "A PyTorch extension needs PyTorch for ROCm, and this is another build."
            )
        steps = [[sys.executable, "setup.py", "build_ext", "--inplace"]]
    else:  # -B, since objects that were built for CUDA may have been copied along
        steps = [["make", "-B", *([target] if target else [])]]
    for step in steps:
        if not (program := shutil.which(step[0], path=search)):
            return Build(name, "not built", f"There is no {step[0]} on PATH. Install it.")
        environment = {"PATH": search, "PYTORCH_ROCM_ARCH": compiler.arch}
        status, output = process.run([program, *step[1:]], path.parent, _SECONDS, environment)
        if _NO_HIP_LANGUAGE in output:
            return Build(
                name,
                "not built",
                "This CMake cannot find this HIP. With Debian's HIP, use CMake 3.28 or later.",
            )
        if status != 0:
            ending = f"did not end in {_SECONDS} s" if status is None else f"ended with status {status}"
            errors = re.findall(
                r"(?im)^(?! *\d* *\|).*(?:\berror[: ]|undefined reference|not found|\*\*\*).*", output
            )
            shown = process.excerpt(output if "CMake Error" in output else "\n".join(errors) or output)
            return Build(name, "failed", f"`{' '.join(step)}` {ending}.", shown)
    return None


def _modification_times(out: Path) -> dict[Path, int]:
    """Return the modification time of each file under `out`, except CMake's compiler probes."""
    files = (
        path for path in out.rglob("*") if path.is_file() and not re.search(r"/CMakeFiles/\d", str(path))
    )
    return {path: path.stat().st_mtime_ns for path in files}


def _inspect_outputs(name: str, made: list[Path], out: Path, draft: Draft, arch: str) -> Build:
    """Classify a successful build by the files that it `made`.

    A build that finds no CUDA often succeeds with a CPU version, so look for GPU code in its outputs.
    """
    linked, has_gpu_code = [], False
    for path in made:
        content = path.read_bytes()
        gpu_code = f"amdhsa--{arch.partition(':')[0]}".encode() in content
        has_gpu_code = has_gpu_code or gpu_code
        executable_or_shared = content.startswith(b"\x7fELF") and content[16:17] in (b"\2", b"\3")
        uses_hip = (
            gpu_code or re.search(rb"hip(?:Malloc|Module|LaunchKernel)|libamdhip64", content) is not None
        )
        if (executable_or_shared or content.startswith(b"!<arch>")) and uses_hip:  # not a tool for the CPU
            linked.append(path.relative_to(out).as_posix())
    no_kernels = "__global__" in draft.context.words and not has_gpu_code
    if no_kernels and not linked:
        remedy = "If the default is a CPU version, name the GPU's with --build_target, or switch it on."
        return Build(name, "failed", f"The build succeeded, but made no code for {arch}. {remedy}")
    if not made:
        return Build(
            name, "failed", "The build succeeded, but made nothing. Name a target with --build_target."
        )
    if not linked:
        return Build(name, "compiles", "It made objects, and links nothing that uses the GPU.")
    names = ", ".join(sorted(linked)[:8]) + ", ..." * (len(linked) > 8)
    return Build(
        name, "links", f"It made {names}." + " That calls HIP, but no kernel was built." * no_kernels
    )


def _sources_of(made: list[Path], draft: Draft) -> set[str]:
    """Return the sources that were compiled, by matching object files' names. Ambiguous names are skipped."""
    sources = [name for name in draft.texts if name.endswith(SOURCE_SUFFIXES)]
    found = set()
    for path in (path for path in made if path.suffix == ".o"):
        named = [name for name in sources if path.stem in (posixpath.basename(name), Path(name).stem)]
        found |= set(named) if len(named) == 1 else set()
    return found
