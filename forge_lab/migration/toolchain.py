"""Run the external programs: hipcc, which needs no GPU, and the two hipify tools that the rules are compared with."""

from __future__ import annotations

import io
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from forge_lab import children
from forge_lab.errors import ForgeError
from forge_lab.migration.report import NARROW_BALLOT, Diagnostic
from forge_lab.settings.migrate import ARCH

JOBS = min(os.cpu_count() or 1, 16)  # compilers that run side by side
KFD = Path("/sys/class/kfd")
_SECONDS = 600
_STUB = "#ifdef __HIPCC__\n#include <hip/hip_runtime.h>\n#include <hip/hip_fp16.h>\n#endif\n"
_MESSAGE = re.compile(r"(.+?):(\d+):\d+: (?:fatal )?(error|warning): (.*)")
_WITHIN = re.compile(r"(?:In file included from )?(.+?):(\d+):(?:\d+: note: |$)")
_LEADING_INCLUDES = re.compile(r"(?:\s*(?:#include .*|//.*)(?:\n|\Z))*")
# Code that changes meaning inside a namespace, or would affect the next snippet.
_UNSHAREABLE = re.compile(
    r'#\s*(?:include|line|undef|pragma(?! unroll))|extern\s*"C|\bmain\s*\(|(?<![\w>])::\w|\bnamespace\s+\w+\s*\{'
)
_BALANCED = ((r"\{", r"\}"), (r"\(", r"\)"), (r"/\*", r"\*/"), (r"#\s*if", r"#\s*endif"))
_BLAMED = re.compile(r"^snippet_(\d+):\d+:\d+: (?:fatal )?error: .*", re.MULTILINE)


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

    @property
    def errors(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error"]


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
        with TemporaryDirectory() as folder:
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
        with TemporaryDirectory() as folder:
            work = Path(folder)
            for index, target in enumerate([".", *includes]):
                (work / f"d{index}").symlink_to(root / target)
            for stub in stubs:
                (work / f"stubs/{stub}").parent.mkdir(parents=True, exist_ok=True)
                (work / f"stubs/{stub}").write_text(_STUB)
            plain_c = name.endswith(".c")
            unit = "unit.c" if plain_c else "unit.hip"
            macros = (d.replace("=", " ", 1) if "=" in d else f"{d} 1" for d in flags.defines)
            lines = [*(f"#define {macro}" for macro in macros), f'#include "d0/{name}"', ""]
            (work / unit).write_bytes(os.fsencode("\n".join(lines)))
            language = f"-std=c++{flags.standard or 17}"
            options = ["-x", "c", "-D__HIP_PLATFORM_AMD__"] if plain_c else [language]
            options += ["-fPIC", "-Istubs", *(f"-Id{index + 1}" for index in range(len(includes)))]
            options += ["-ferror-limit=0", "-Wshorten-64-to-32"]
            options += ["-fdiagnostics-parseable-fixits", "-fno-color-diagnostics"]
            command = [self.program, f"--offload-arch={self.arch}", *options, "-c", unit, "-o", "unit.o"]
            status, output = run([*command, *["-fgpu-rdc"] * (separate and not plain_c)], work, TMPDIR=folder)
            if needs_rdc := status and re.search(r"undefined (?:hidden |protected )?symbol", output):
                status, output = run([*command, "-fgpu-rdc"], work, TMPDIR=folder)
            if keep and status == 0:
                shutil.copyfile(work / "unit.o", keep)
            linked = r'(?m)(^|from |fix-it:")(?:\./)?(d\d+/[^:"\n]+)'
            output = re.sub(linked, lambda m: m[1] + _relative_to(root, work / m[2]), output)
        if status is None:
            return Verdict(None, [Diagnostic(name, 0, "note", f"hipcc did not end in {_SECONDS} s.")], output)
        diagnostics = _parse_diagnostics(output, name, failed=status != 0)
        if needs_rdc:
            reason = "It uses device code that it does not define. Build it, and link it, with -fgpu-rdc."
            diagnostics.append(Diagnostic(name, 0, "review", reason))
        return Verdict(status == 0, diagnostics, output)

    def errors_of(self, snippets: Iterable[str]) -> dict[str, str]:
        """Map each snippet to hipcc's error, or to "" if it compiles.

        hipcc takes seconds for HIP's headers and milliseconds for a snippet, so snippets share a file. They do so
        only if they include the same headers, so that none compiles because of another's includes.
        """
        errors: dict[str, str] = {}
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for snippet in dict.fromkeys(snippets):
            body = _LEADING_INCLUDES.sub("", snippet, count=1)
            balanced = all(len(re.findall(a, body)) == len(re.findall(b, body)) for a, b in _BALANCED)
            if balanced and not _UNSHAREABLE.search(body):
                lines = re.findall(r"^\s*(#include .*)", snippet.removesuffix(body), re.MULTILINE)
                groups["\n".join(lines)].append((snippet, body))
            else:
                errors[snippet] = self._error(snippet)
        for includes, group in groups.items():
            errors |= self._together(includes, group)
        return errors

    def _error(self, text: str) -> str:
        verdict = self.check(text)
        return "" if verdict.compiled else verdict.output or "error: hipcc failed and printed nothing"

    def _together(self, includes: str, group: list[tuple[str, str]]) -> dict[str, str]:
        """Compile the (snippet, body) pairs of `group` as one file. Remove those with errors, and retry the rest."""
        if len(group) <= 1:
            return {snippet: self._error(snippet) for snippet, _ in group}
        output = self._error(includes + "".join(_in_namespace(n, body) for n, (_, body) in enumerate(group)))
        blamed: dict[str, str] = {}
        for error in _BLAMED.finditer(output):
            blamed.setdefault(group[int(error[1])][0], error[0])
        if blamed:
            return blamed | self._together(includes, [one for one in group if one[0] not in blamed])
        if not output or (output := self._error(includes)):  # all compile, or their headers do not
            return {snippet: output for snippet, _ in group}
        half = len(group) // 2  # an error inside a header's template, or from the assembler, names no snippet
        return self._together(includes, group[:half]) | self._together(includes, group[half:])


def run(
    command: Sequence[str | Path], folder: Path, seconds: float = _SECONDS, **variables: str
) -> tuple[int | None, str]:
    """Run a compiler, a build or a ported program. Return its status, or None if it timed out, and its output."""
    # Without HIP_PLATFORM, hipcc calls nvcc if it finds one.
    environment = {**os.environ, "HIP_PLATFORM": "amd", "PWD": str(folder), **variables}
    return children.run(command, seconds, folder, environment)


def excerpt(output: str, lines: int = 30) -> str:
    """Shorten `output` to its first and last lines, for a report."""
    rows = [row[:300] for row in output.rstrip().split("\n")]
    if len(rows) > lines:
        rows[lines // 3 : lines // 3 - lines] = [f"... {len(rows) - lines} more lines ..."]
    return "\n".join(rows)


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
        with suppress(NoCompilerError):
            return Compiler.find(candidate).arch
    return "gfx942"


def hipify_perl(texts: Sequence[str]) -> list[str]:
    """Port each of `texts` as a `.cu` file with the hipify-perl on PATH."""
    if not (program := shutil.which("hipify-perl")):
        raise ForgeError(
            "There is no hipify-perl on PATH. Install ROCm, or run scripts/install_current_hip.sh."
        )
    with TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.cu") for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode(errors="surrogateescape"))
        command = [program, "-inplace", "-quiet-warnings", *(path.name for path in paths)]
        status, output = run(command, Path(folder), 600 + 60 * len(paths)) if paths else (0, "")
        if status != 0:
            raise ForgeError(f"hipify-perl failed. Check its installation.\n{excerpt(output, 6)}")
        return [path.read_bytes().decode(errors="surrogateescape") for path in paths]


def hipify(text: str) -> str:
    """Port the CUDA source `text` with `torch.utils.hipify`. Kernel launches stay `<<<...>>>`."""
    from torch.utils.hipify import hipify_python

    with (
        TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        path = Path(folder).resolve() / "input.cu"
        # hipify's patterns need a character on both sides of a name.
        path.write_text(f"\n{text}\n", encoding="utf-8", errors="replace")
        results = hipify_python.hipify(
            str(path.parent),
            output_directory=str(path.parent),
            extra_files=[str(path)],
            hipify_extra_files_only=True,
            hip_clang_launch=True,
            is_pytorch_extension=True,
            show_progress=False,
        )
        ported = Path(results.pop(str(path)).hipified_path).read_text(encoding="utf-8")
    ported = ported.removeprefix(hipify_python.HIPIFY_C_BREADCRUMB)
    added, _, rest = ported.partition("\n")
    return (added + rest if added else rest).removesuffix("\n")


def _in_namespace(number: int, body: str) -> str:
    macros = dict.fromkeys(re.findall(r"#\s*define\s+(\w+)", body))
    push, pop = ("".join(f'#pragma {verb}_macro("{name}")\n' for name in macros) for verb in ("push", "pop"))
    return f'\n{push}namespace snippet_{number} {{\n#line 1 "snippet_{number}"\n{body}\n\n}}\n{pop}'


def _relative_to(root: Path, path: Path) -> str:
    path = path.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _parse_diagnostics(output: str, name: str, failed: bool) -> list[Diagnostic]:
    found = []
    lines = output.split("\n")
    mentions = map(_WITHIN.match, lines)  # of which `places` keeps those of the user's own files
    places = [m if m and not m[1].startswith(("/", "unit.", "<")) else None for m in mentions]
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
            found += [Diagnostic(file, int(number), "review", NARROW_BALLOT)] * (not Path(file).is_absolute())
    if failed and not any(diagnostic.severity == "error" for diagnostic in found):
        last = next((line for line in lines if "error" in line), output.strip())
        last = last or "hipcc failed and printed nothing"
        found.append(Diagnostic(name, 0, "error", last.split("error: ")[-1][:300]))
    return list(dict.fromkeys(found))
