"""A port in progress: the current text of each file, a scratch copy for hipcc, and cached compile results."""

import os
import posixpath
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from forge_lab import children
from forge_lab.migration.diff import Matcher
from forge_lab.migration.report import Diagnostic, Patch
from forge_lab.migration.rules import port
from forge_lab.migration.rules.builds.nvcc import links_device_code
from forge_lab.migration.rules.code import Code, Function
from forge_lab.migration.rules.context import Context
from forge_lab.migration.rules.cuda.error_fixes import fix_errors, missing_library
from forge_lab.migration.toolchain import JOBS, Compiler, NoCompilerError, Verdict
from forge_lab.migration.tree import File

SOURCE_SUFFIXES = (".hip", ".c", ".cc", ".cpp", ".cxx", ".c++")
_ROUNDS = 5
_PYTORCH = r"(?:torch|ATen|c10|THC?|pybind11)/.*|Python\.h"
# Errors in device code that no missing header explains.
_KERNEL_ERROR = r"undeclared identifier '__[a-z]|in asm|no matching function for call to '(?:__|atomic)"
_LIBRARY_WORD = (
    r"(?i)\b(?:hip(?:blas|rand|fft|sparse|solver|cub)|thrust\b|nccl|at::|c10|torch\b|scalar_t\b|AT_)"
)


class Draft:
    """The project after the rules, which later steps compile and patch.

    A unit is a translation unit: a C++ file that is compiled by itself. All dictionaries are keyed by output name.

    Attributes:
        files: Every input file.
        ported: The rules' result for each text file.
        texts: The current text of each, with later fixes and patches.
        compiler: The hipcc for the architecture, or None. `no_compiler` then says why.
        patches: A model's patches and suggestions, and `remarks` the findings and notes about them.
    """

    def __init__(self, files: list[File], root: Path, arch: str, folder: Path) -> None:
        """Apply the rules to `files`, which were read from `root`, and put the C++ in the scratch `folder`."""
        self.files, self.root, self.folder = {file.output: file for file in files}, root, folder
        sources = (file.text or "" for file in files if file.kind == "c++")
        scripts = (file.text or "" for file in files if file.kind in ("cmake", "commands"))
        renamed = {f.path.name: Path(f.output).name for f in files if f.output.endswith("_cu.hip")}
        self.context = replace(Context.of(sources, arch, scripts), renamed=renamed)
        self.ported = {
            file.output: port(file.text, file.source, replace(self.context, local=file.spellings))
            for file in files
            if file.text is not None
        }
        self.texts = {name: ported.text for name, ported in self.ported.items()}
        self.patches: list[Patch] = []
        self.remarks: list[Diagnostic] = []
        self.compiler: Compiler | None = None
        try:
            self.compiler, self.no_compiler = Compiler.find(arch), ""
        except NoCompilerError as error:
            self.no_compiler = str(error)
        self._included = {header.output for file in files for header in file.closure()[1:]}
        self._verdicts: dict[tuple[object, ...], Verdict] = {}
        self._missing: dict[str, dict[str, Diagnostic]] = {}  # for each unit, its stubbed headers
        self.write(folder, only_code=True)

    def write(self, folder: Path, only_code: bool = False) -> None:
        """Write the port into `folder`. Links come last, so that nothing is written through one."""
        for name, file in sorted(self.files.items(), key=lambda item: item[1].link is not None):
            large = file.path.is_file() and file.path.stat().st_size > 2**20
            if only_code and large and file.kind != "c++" and name not in self._included:
                continue
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.link:
                inside = file.link.is_relative_to(self.root)
                target.symlink_to(os.path.relpath(file.link, file.path.parent) if inside else file.link)
            elif file.path.is_file():
                if file.text is not None and (self.texts[name] != file.text or file.kind == "c++"):
                    target.write_bytes(self.texts[name].encode(file.encoding, "surrogateescape"))
                else:
                    shutil.copyfile(file.path, target)
                target.chmod(file.path.stat().st_mode & 0o777 | 0o200)

    def store(self, texts: Mapping[str, str]) -> None:
        """Replace the text of some C++ files."""
        for name, text in texts.items():
            if text != self.texts[name]:
                self.texts[name] = text
                (self.folder / name).write_bytes(text.encode(errors="surrogateescape"))

    def texts_of(self, unit: File) -> dict[str, str]:
        """Return the current text of `unit` and of everything that it includes."""
        return {part.output: self.texts[part.output] for part in unit.closure() if part.text is not None}

    def uses_gpu(self, file: File) -> bool:
        """Return whether `file` is C++ that contains or includes CUDA or HIP code."""
        return file.kind == "c++" and any(
            part.output.endswith((".hip", ".cuh"))
            or self.texts.get(part.output) != part.text
            or re.search(r'#\s*include\s*[<"]hip/', part.text or "")
            for part in file.closure()
        )

    def units(self) -> list[File]:
        """Return the C++ files to compile. A header is checked through the files that include it."""
        code = (file for file in self.files.values() if file.kind == "c++")
        return [file for file in code if file.output not in self._included or _includes_itself(file)]

    def gpu_units(self) -> list[File]:
        return list(filter(self.uses_gpu, self.units()))

    def line_map(self, name: str) -> dict[int, int]:
        """Map each line number of the input to its line number in the current text of the file `name`."""
        old, new = (re.split(r"\r\n?|\n", text) for text in (self.ported[name].aligned, self.texts[name]))
        moved: dict[int, int] = {}
        for tag, start, end, to, until in Matcher(old, new).get_opcodes():
            if tag != "insert":
                moved |= {line + 1: max(until - (end - line), to) + 1 for line in range(start, end)}
        return moved

    def check(self, unit: File) -> Verdict:
        """Compile `unit` in its current state. The result is cached until its text or a header changes."""
        assert self.compiler
        texts, missing = self.texts_of(unit), self._missing.get(unit.output, {})
        key = (*texts.items(), *missing)
        if key not in self._verdicts:
            folders, stubs = unit.include_folders(), list(missing)
            verdict = self.compiler.check_file(self.folder, unit.output, folders, unit.flags, stubs=stubs)
            for index, diagnostic in enumerate(verdict.diagnostics):
                if "-fgpu-rdc" in diagnostic.message and links_device_code(self.context):
                    verdict.diagnostics[index] = replace(diagnostic, severity="note")  # the build passes it
            self._verdicts[key] = _verdict_with_stubs(verdict, texts, missing) if missing else verdict
        return self._verdicts[key]

    def check_all(self) -> dict[File, Verdict]:
        """Compile the units that use the GPU, side by side. Without hipcc, the result is empty."""
        units = self.gpu_units() if self.compiler else []
        with children.pool(JOBS) as pool:
            return dict(zip(units, pool.map(self.check, units), strict=True))

    def compile_and_fix(self, unit: File) -> Verdict:
        """Compile `unit`, apply the fixes that match its errors, and repeat until none matches.

        The header of a library that is not installed is replaced by an empty stub, so that kernels are still
        checked.
        """
        for _ in range(_ROUNDS + len(unit.closure())):
            verdict = self.check(unit)
            if verdict.compiled is not False:
                break
            if changes := fix_errors(self.texts_of(unit), unit.output, verdict):
                self.store(changes)
            elif absent := self._missing_headers(unit, verdict):
                self._missing.setdefault(unit.output, {}).update(absent)
            else:
                break
        return self.check(unit)

    def _missing_headers(self, unit: File, verdict: Verdict) -> dict[str, Diagnostic]:
        """Return the headers to stub, each with a note for the report.

        A missing header is stubbed, along with the rest of its library, if it comes from PyTorch or a known
        library, or if the build generates it.
        """
        for error in verdict.diagnostics:
            if not (match := re.match(r"'([\w./+-]+)' file not found", error.message)) or ".." in match[1]:
                continue
            header, base = match[1], posixpath.basename(match[1])
            family = re.escape(header.partition("/")[0]) + "(?:/[\\w/.]+)?"
            made = rf"(?i:write|append|configure_file|output|>)[^\n]*\b{re.escape(base)}|(?m:^\S*{re.escape(base)}\s*:)"
            if re.fullmatch(_PYTORCH, header):
                family = _PYTORCH
                reason = "This is a PyTorch extension. Build it with PyTorch for ROCm, which ports its use of at::cuda."
            elif missing_library(error.message):
                reason = f"{header} is not installed. Install its package, and run again."
            elif re.search(made, self.context.scripts):
                reason = f"{header} is made by the build. Use --build to check this file."
            else:
                continue
            included = (name for text in self.texts_of(unit).values() for _, name in Code(text).includes())
            others = [name for name in included if re.fullmatch(family, name) and ".." not in name]
            return dict.fromkeys([header, *others], replace(error, severity="note", message=reason))
        return {}


def _includes_itself(file: File) -> bool:
    includers = (part for part in file.closure() if file in part.includes.values())
    return file.output.endswith(SOURCE_SUFFIXES) and any(includers)


def _verdict_with_stubs(
    verdict: Verdict, texts: Mapping[str, str], missing: Mapping[str, Diagnostic]
) -> Verdict:
    """Keep only the errors that stubbed headers cannot explain: those in device code that uses no library."""
    read = cache(lambda name: Code(texts[name]))

    @cache
    def self_contained(name: str, function: Function) -> bool:
        return function.device and not read(name).has(_LIBRARY_WORD, function.span)

    def certain(error: Diagnostic) -> bool:
        if "file not found" in error.message:
            return True
        if error.file not in texts or not re.search(_KERNEL_ERROR, error.message):
            return False
        return any(self_contained(error.file, f) for f in read(error.file).functions_on(error.line))

    errors = [diagnostic for diagnostic in verdict.diagnostics if certain(diagnostic)]
    return Verdict(False if errors else None, [*errors, *dict.fromkeys(missing.values())], "")
