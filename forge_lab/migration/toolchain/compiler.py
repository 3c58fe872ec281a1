"""Find hipcc, compile a file with it, and parse its errors. No GPU is needed."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration.report import Diagnostic
from forge_lab.migration.toolchain import process
from forge_lab.settings.migrate import ARCH

_SECONDS = 600
KFD = Path("/sys/class/kfd")
_STUB = "#ifdef __HIPCC__\n#include <hip/hip_runtime.h>\n#include <hip/hip_fp16.h>\n#endif\n"
_MESSAGE = re.compile(r"(.+?):(\d+):\d+: (?:fatal )?(error|warning): (.*)")
_WITHIN = re.compile(r"(?:In file included from )?(.+?):(\d+):(?:\d+: note: |$)")


class NoCompilerError(ForgeError):
    """No installed hipcc can compile for the architecture."""


@dataclass(frozen=True)
class Flags:
    """The compiler flags of one source file.

    Attributes:
        include_dirs: The -I folders, absolute or relative to the project's root.
        defines: The -D macros, as `NAME` or `NAME=VALUE`.
        standard: The year of the C++ standard, such as "17".
    """

    include_dirs: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    standard: str | None = None

    @classmethod
    def merged(cls, parts: Iterable[Flags]) -> Flags:
        """Merge sets of flags. The last wins where several set a macro or the standard."""
        parts = list(parts)
        defines = {define.partition("=")[0]: define for part in parts for define in part.defines}
        folders = dict.fromkeys(folder for part in parts for folder in part.include_dirs)
        standard = next((part.standard for part in reversed(parts) if part.standard), None)
        return cls(tuple(folders), tuple(defines.values()), standard)


NO_FLAGS = Flags()


@dataclass(frozen=True)
class Verdict:
    """The result of compiling one file.

    Attributes:
        compiled: None if undecided, after a timeout or for lack of a library.
        diagnostics: The errors, and warnings such as a 64-bit ballot truncated to 32 bits.
        output: What hipcc printed.
    """

    compiled: bool | None
    diagnostics: list[Diagnostic]
    output: str


@dataclass(frozen=True)
class Compiler:
    """A hipcc that compiles for `arch`."""

    program: str
    arch: str
    version: str

    @classmethod
    def find(cls, arch: str = "gfx90a") -> Compiler:
        """Find hipcc on PATH or in ROCm's folder, and check that it compiles a kernel for `arch`."""
        arch = choose_arch(arch)
        if not re.fullmatch(ARCH, arch):
            raise ForgeError(f"{arch!r} is not an AMD architecture. Write one such as gfx90a or gfx942.")
        rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
        program = shutil.which("hipcc") or shutil.which("hipcc", path=f"{rocm}/bin")
        if not program:
            raise NoCompilerError("There is no hipcc on PATH. Install ROCm, or Debian's package hipcc.")
        return cls._probed(str(Path(program).absolute()), arch)

    @classmethod
    @cache
    def _probed(cls, program: str, arch: str) -> Compiler:
        probe = "#include <hip/hip_runtime.h>\n#define TEXT(x) #x\n#define SHOW(x) TEXT(x)\n"
        probe += '#pragma message("HIP " SHOW(HIP_VERSION_MAJOR) "." SHOW(HIP_VERSION_MINOR))\n'
        verdict = cls(program, arch, "").check(probe + "__global__ void probe() {}\n")
        if not verdict.compiled:
            cause = verdict.diagnostics[0].message.partition(";")[0]
            raise NoCompilerError(f"{program} cannot compile for {arch} ({cause}). Install a newer ROCm.")
        version = re.search(r"HIP \d+\.\d+", verdict.output)
        return cls(program, arch, f"hipcc of {version[0]}" if version else "hipcc")

    def check(self, text: str) -> Verdict:
        """Compile `text` as a standalone HIP file."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "input.hip").write_text(text, encoding="utf-8", errors="surrogateescape")
            return self.check_file(Path(folder), "input.hip")

    def check_file(
        self,
        root: Path,
        name: str,
        includes: Sequence[str] = (),
        flags: Flags = NO_FLAGS,
        *,
        stubs: Sequence[str] = (),
        separate: bool = False,
        keep: Path | None = None,
    ) -> Verdict:
        """Compile the file `name` under `root`.

        Args:
            includes: The folders to search for headers: under `root`, or absolute.
            flags: The macros to define, and the C++ standard, which is 17 by default.
            stubs: Headers that are replaced by empty ones.
            separate: Compile relocatable device code (-fgpu-rdc), to be linked later.
            keep: Where to save the object file. By default it is discarded.
        """
        root = root.resolve()
        # hipcc passes its arguments through a shell, so keep the user's paths and macros off the command line.
        # They reach it through symbolic links and a wrapper file.
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            for index, target in enumerate([".", *includes]):
                (work / f"d{index}").symlink_to(root / target)
            for stub in stubs:
                (work / f"stubs/{stub}").parent.mkdir(parents=True, exist_ok=True)
                (work / f"stubs/{stub}").write_text(_STUB)
            plain_c = name.endswith(".c")
            unit = "unit.c" if plain_c else "unit.hip"
            macros = (
                define.replace("=", " ", 1) if "=" in define else f"{define} 1" for define in flags.defines
            )
            lines = [*(f"#define {macro}" for macro in macros), f'#include "d0/{name}"', ""]
            (work / unit).write_bytes(os.fsencode("\n".join(lines)))
            options = (
                ["-x", "c", "-D__HIP_PLATFORM_AMD__"] if plain_c else [f"-std=c++{flags.standard or 17}"]
            )
            options += ["-ferror-limit=0", "-Istubs", *(f"-Id{index + 1}" for index in range(len(includes)))]
            options += [
                "-Wshorten-64-to-32",
                "-fdiagnostics-parseable-fixits",
                "-fno-color-diagnostics",
                "-fPIC",
            ]
            status, output = self._run(
                [*options, *["-fgpu-rdc"] * (separate and not plain_c), "-c", unit], work
            )
            needs_rdc = (
                bool(status) and re.search(r"undefined (?:hidden |protected )?symbol", output) is not None
            )
            if needs_rdc:
                status, output = self._run([*options, "-fgpu-rdc", "-c", unit], work)
            if keep and status == 0:
                shutil.copyfile(work / "unit.o", keep)
            output = re.sub(
                r'(?m)(^|from |fix-it:")(?:\./)?(d\d+/[^:"\n]+)',
                lambda m: m[1] + _relative_to(root, work / m[2]),
                output,
            )
        if status is None:
            return Verdict(None, [Diagnostic(name, 0, "note", f"hipcc did not end in {_SECONDS} s.")], output)
        diagnostics = _parse_diagnostics(output, name, failed=status != 0)
        if needs_rdc:
            reason = "It uses device code that it does not define. Build it, and link it, with -fgpu-rdc."
            diagnostics.append(Diagnostic(name, 0, "review", reason))
        return Verdict(status == 0, diagnostics, output)

    def _run(self, arguments: list[str], folder: Path) -> tuple[int | None, str]:
        command = [self.program, f"--offload-arch={self.arch}", *arguments, "-o", "unit.o"]
        return process.run(command, folder, _SECONDS, {"TMPDIR": str(folder)})


def present_gpu() -> str | None:
    """Return the architecture of this machine's AMD GPU, preferring a discrete card, or None."""
    if not KFD.exists():  # no AMD driver: return before importing torch
        return None
    from forge_lab.hardware.system import INTEGRATED, read_system

    names = [gpu.gfx for gpu in read_system().amd_gpus if gpu.gfx]
    return min(names, key=INTEGRATED.__contains__, default=None)


def choose_arch(arch: str) -> str:
    """Resolve `auto` to this machine's GPU, or else to gfx942, or to gfx90a if hipcc is too old for gfx942."""
    if arch != "auto":
        return arch
    if gpu := present_gpu():
        return gpu
    for candidate in ("gfx942", "gfx90a"):
        with contextlib.suppress(NoCompilerError):
            return Compiler.find(candidate).arch
    return "gfx942"


def _relative_to(root: Path, path: Path) -> str:
    path = path.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _parse_diagnostics(output: str, name: str, failed: bool) -> list[Diagnostic]:
    found = []
    lines = output.split("\n")
    places = [
        m if (m := _WITHIN.match(line)) and not m[1].startswith(("/", "unit.", "<")) else None
        for line in lines
    ]
    latest = None
    for index, line in enumerate(lines):
        latest = places[index] or latest
        if not (message := _MESSAGE.fullmatch(line)):
            continue
        file, number, severity, text = message.groups()
        if severity == "error":
            if Path(file).is_absolute():  # in a system header: report the user's line that led there
                own = next(filter(None, places[index : index + 30]), latest)
                file, number = own.groups() if own else (name, "0")
            found.append(Diagnostic(name if file.startswith("unit.") else file, int(number), "error", text))
        elif "shorten-64-to-32" in text and re.search(r"__(?:ballot|activemask|lanemask_)", lines[index + 1]):
            reason = "A ballot has 64 bits on a 64-lane wavefront, and only 32 are kept here."
            found += [Diagnostic(file, int(number), "review", reason)] * (not Path(file).is_absolute())
    if failed and not any(diagnostic.severity == "error" for diagnostic in found):
        last = next(
            (line for line in lines if "error" in line), output.strip() or "hipcc failed and printed nothing"
        )
        found.append(Diagnostic(name, 0, "error", last.split("error: ")[-1][:300]))
    return list(dict.fromkeys(found))
