"""Build and run a port's programs, on this machine's AMD GPU or else on the CPU emulation."""

import re
import shlex
import shutil
import signal
import tempfile
from functools import partial
from pathlib import Path

from forge_lab.migration import toolchain
from forge_lab.migration.draft import SOURCE_SUFFIXES, Draft
from forge_lab.migration.report import Run
from forge_lab.migration.rules.code import Code
from forge_lab.migration.running import emulation
from forge_lab.migration.tree import File
from forge_lab.settings import MigrateSettings

EMULATION = "a CPU emulation of 64-lane wavefronts"
# Many programs print their verdict and exit with 0 whatever it is.
_FAILURE = (
    r"fail(?:s|ed|ures?)?|mismatch(?:es|ed)?|incorrect|wrong|differs?|unsuccessful"
    r"|(?:not|n't) (?:match|equal|correct|pass|ok)\w*"
)
# A count of none, as in "0 failed" or "mismatches: 0", is no failure. "Test 0 failed" and "mismatch at i = 0" are.
_ZERO_FAILURES = (
    rf"(?:(?:^|[,:;(]|with|found|and)\s*0|\bno)(?: tests?| checks?)? (?:{_FAILURE})"
    rf"|\b(?:{_FAILURE})(?: count| tests| elements)?\s*[:=]\s*0(?![.\d]*[1-9])"
)
_SAYS_FAILURE = re.compile(
    rf"(?i)(?<![a-z])(?:{_FAILURE})(?![a-z])|\berrors?\s*[:=]\s*(?:[1-9]\d*\s*$|-?(?:nan|inf)\b)|\b[1-9]\d* errors?\b"
    r"|^\W*(?:(?:cuda|hip|gpu|fatal)\s*)?error(?:\s*!|\s+(?:at|in)\b|\s*:\s*(?!no error|none)[a-z])"
)
_LIBRARIES = ("hipblas", "hiprand", "hipfft", "hipsparse", "hipsolver", "hiprtc")


class _CannotBuildError(Exception):
    """Compiling or linking failed. The message is the tool's output."""


class Runner:
    """Runs each source of a draft that has a `main`, linked with the other sources that it needs."""

    def __init__(self, draft: Draft, settings: MigrateSettings, scratch: Path) -> None:
        self._draft, self._settings, self._scratch, compiler = draft, settings, scratch, draft.compiler
        on_gpu = compiler is not None and toolchain.present_gpu() == compiler.arch.partition(":")[0]
        self._gpu_compiler = compiler if on_gpu else None
        self.where = f"this machine's {draft.context.arch} GPU" if on_gpu else EMULATION
        sources = [unit for unit in draft.units() if unit.output.endswith(SOURCE_SUFFIXES)]
        mains = [unit for unit in sources if any(map(_has_main, draft.texts_of(unit).values()))]
        self._others = [unit for unit in sources if unit not in mains]
        # A main without GPU code may call some in another source.
        elsewhere = any(map(draft.uses_gpu, self._others))
        self._programs = [unit for unit in mains if elsewhere or draft.uses_gpu(unit)]
        self._runs: dict[tuple[object, ...], Run] = {}
        self._objects: dict[tuple[object, ...], Path] = {}

    def run_all(self) -> list[Run]:
        """Run every program, and return the results."""
        nothing = Run(".", self.where, "not run", "no source with GPU code has a main function.")
        return [self._run(program) for program in self._programs] or [nothing]

    def runs_with(self, name: str) -> list[Run]:
        """Run the programs that may contain the file `name`. Results are cached until a source changes."""
        shared = any(name in self._draft.texts_of(unit) for unit in self._others)
        return [self._run(p) for p in self._programs if shared or name in self._draft.texts_of(p)]

    def _run(self, program: File) -> Run:
        key = tuple(item for unit in (program, *self._others) for item in self._draft.texts_of(unit).items())
        if key not in self._runs:
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                self._runs[key] = self._build_and_run(program, Path(folder))
        return self._runs[key]

    def _build_and_run(self, program: File, work: Path) -> Run:
        draft, seconds = self._draft, self._settings.run_seconds
        result = partial(Run, program.output, self.where)
        if draft.compiler and draft.uses_gpu(program) and draft.check(program).compiled is False:
            return result("not run", "it was not run, since it does not compile.")
        if not self._gpu_compiler and not shutil.which("g++"):
            return result("not run", "it was not run: the emulation needs g++ 12 or later on PATH.")
        try:
            self._link(program, work / "program")
        except _CannotBuildError as error:
            lines = re.findall(r"(?m)(?:error: |undefined reference).*", str(error)) or [str(error)]
            limit = "" if self._gpu_compiler else " The emulation has the runtime's core, and no libraries."
            shown = toolchain.excerpt("\n".join(dict.fromkeys(lines)), 6)
            return result("not run", f"it could not be built.{limit}", shown)
        # It runs in a copy, so that it finds its data and leaves nothing in the port.
        draft.write(work / "port")
        command = [str(work / "program"), *shlex.split(self._settings.run_args)]
        status, output = toolchain.run(command, (work / "port" / program.output).parent, seconds)
        result = partial(result, output=toolchain.excerpt(output))
        if status is None:
            return result("timed out", f"it did not end in {seconds:g} s (run_seconds).")
        if emulation.UNSUPPORTED in output:
            return result("not run", "it needs what the emulation lacks.")
        if status < 0:
            return result("failed", f"it was stopped by a signal: {signal.strsignal(-status)}.")
        if status:
            return result("failed", f"it ended with status {status}.")
        if said := _failure_in(output):
            return result("failed", f"it ended with status 0, but printed {said.strip()[:100]!r}.")
        return result("runs", "it ended with status 0, and printed no failure.")

    def _link(self, program: File, executable: Path) -> None:
        """Link `program` alone or, if that leaves symbols undefined, with an archive of the other sources."""
        work = executable.parent
        if self._gpu_compiler:
            words = " ".join(self._draft.texts.values())
            command = [self._gpu_compiler.program, f"--offload-arch={self._gpu_compiler.arch}"]
            command += ["-fgpu-rdc"] * self._needs_rdc()
            libraries = [f"-l{name}" for name in _LIBRARIES if re.search(rf"#\s*include.*\b{name}", words)]
        else:
            command, libraries = ["g++", "-pthread", str(emulation.scheduler(self._scratch))], []
        command += ["-o", executable.name, "main.o"]
        shutil.copyfile(self._object(program), work / "main.o")
        status, output = toolchain.run([*command, *libraries], work)
        if status and self._others:
            objects, folder = [], Path(program.output).parent
            # The nearest come first, since the linker takes the first definition that it finds.
            for unit in sorted(self._others, key=lambda unit: Path(unit.output).parent != folder):
                try:
                    objects.append(self._object(unit))
                except _CannotBuildError as error:
                    output = f"{error}\n{output}"
            toolchain.run(["ar", "rcs", "libothers.a", *objects], work)
            status, again = toolchain.run([*command, "-L.", "-lothers", *libraries], work)
            output = f"{output}\n{again}" if len(objects) < len(self._others) else again
        if status != 0:
            raise _CannotBuildError(output)

    def _needs_rdc(self) -> bool:
        """Return whether any source calls device code in another, which needs -fgpu-rdc."""
        units = filter(self._draft.uses_gpu, [*self._programs, *self._others])
        return any("-fgpu-rdc" in d.message for unit in units for d in self._draft.check(unit).diagnostics)

    def _object(self, unit: File) -> Path:
        """Compile `unit`, or reuse its cached object file."""
        texts = self._draft.texts_of(unit)
        key = tuple(texts.items())
        if key not in self._objects:
            path = self._scratch / f"object_{len(self._objects)}.o"
            if self._gpu_compiler:
                folder, folders = self._draft.folder, unit.include_folders()
                output = self._gpu_compiler.check_file(
                    folder, unit.output, folders, unit.flags, separate=self._needs_rdc(), keep=path
                ).output
            else:
                output = emulation.compile_unit(unit, texts, self._draft.folder, path)
            if not path.exists():
                raise _CannotBuildError(output)
            self._objects[key] = path
        return self._objects[key]


def _failure_in(output: str) -> str:
    """Return the first line of `output` that reports a failure, or ""."""
    for line in output.splitlines():
        if _SAYS_FAILURE.search(re.sub(_ZERO_FAILURES, "", line, flags=re.I)):
            return line
    return ""


def _has_main(text: str) -> bool:
    return "main" in text and any(function.name == "main" for function in Code(text).functions)
