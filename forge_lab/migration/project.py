"""Run a migration from start to end: read, apply the rules, compile, ask the model, run, write, build, report."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from forge_lab import children
from forge_lab.errors import ForgeError
from forge_lab.migration.draft import Draft
from forge_lab.migration.repair.repairer import Propose, Repairer
from forge_lab.migration.report import INHERITED, Build, Diagnostic, FileReport, Report, Run
from forge_lab.migration.running.build import build
from forge_lab.migration.running.programs import Runner
from forge_lab.migration.toolchain.compiler import Compiler, Flags, NoCompilerError, Verdict, choose_arch
from forge_lab.migration.tree import File, read_tree
from forge_lab.paths import user_path
from forge_lab.settings import MigrateSettings
from forge_lab.storage import atomic_folder

REPORT_NAME = "migration_report"


def migrate(
    source: str | Path,
    out: str | Path,
    arch: str = "auto",
    propose: Propose | None = None,
    settings: MigrateSettings | None = None,
) -> Report:
    """Port a file or a folder to ROCm, check the result, and save the port and its report in `out`.

    Args:
        source: The file or folder. It is never written to.
        out: A new or empty folder for the port.
        arch: The AMD architecture. `auto` defers to `settings.arch`, whose default is this machine's GPU, or else
            gfx942 if hipcc supports it.
        propose: A model, as a function from an instruction and code to corrected code. It is asked about the errors
            and findings that remain after the rules.
        settings: Include folders, macros, and whether to build and run. To load its `adapter` or `endpoint`, call
            `recipes.migrate.migrate` instead.
    """
    source, out, settings = Path(source), Path(out), settings or MigrateSettings()
    check_output(out)
    files = read_tree(source, out, _user_flags(settings))
    arch = choose_arch(settings.arch if arch == "auto" else arch)
    try:
        compiler, no_compiler = Compiler.find(arch), ""
    except NoCompilerError as error:
        compiler, no_compiler = None, str(error)
    with tempfile.TemporaryDirectory() as scratch:
        root = source.resolve() if source.is_dir() else source.parent.resolve()
        draft = Draft(files, root, arch, Path(scratch, "port"))
        runner = Runner(draft, compiler, settings, Path(scratch)) if settings.run_programs else None
        verdicts, repairer = {}, None
        if compiler:
            repairer = Repairer(draft, compiler, propose, settings.repair_tries, runner) if propose else None
            verdicts = _compile(draft, compiler, repairer)
        runs = runner.run_all() if runner else []
        reporter = _FileReporter(draft, verdicts, repairer, runs, no_compiler)
        report = Report(arch, compiler.version if compiler else None, reporter.reports(), runs=runs)
        stem = REPORT_NAME
        while f"{stem}.txt" in draft.files or f"{stem}.json" in draft.files:
            stem += "_new"
        with atomic_folder(out, last=f"{stem}.txt") as staging:
            draft.write(staging)
            _save(report, staging / stem)
    if settings.build:  # build in the final folder, because CMake records absolute paths
        report.builds, objects = build(draft, out, compiler, settings.build_target)
        report.files = reporter.reports(report.builds, objects)
        with atomic_folder(out) as staging:
            _save(report, staging / stem)
    return report


def migrate_text(
    text: str,
    name: str = "input.cu",
    arch: str = "auto",
    propose: Propose | None = None,
    settings: MigrateSettings | None = None,
) -> Report:
    """Port one file that is held in memory. The ported text is the report's `files[0].after`.

    Args:
        text: The file's contents.
        name: Its name, without a folder. The name selects the rules.
        arch: As for `migrate`.
        propose: As for `migrate`.
        settings: As for `migrate`.
    """
    if name in ("", ".", "..") or re.search(r"[/\0]", name):
        raise ForgeError(f"{name!r} is not a file's name. Give one such as kernel.cu, without a folder.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "in", name)
        path.parent.mkdir()
        path.write_bytes(text.encode(errors="replace"))
        return migrate(path, Path(folder, "out"), arch, propose, settings)


def check_output(out: Path) -> None:
    """Raise `ForgeError` unless `out` is new or empty."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ForgeError(f"{out} is not an empty folder, and nothing is ever written over. Choose a new one.")


def _user_flags(settings: MigrateSettings) -> Flags:
    folders = [user_path(folder).resolve() for folder in settings.include_dirs]
    if absent := next((folder for folder in folders if not folder.is_dir()), None):
        raise ForgeError(f"{absent} is not a folder. Give -I a folder of headers, from the current folder.")
    return Flags(tuple(map(str, folders)), settings.defines)


def _save(report: Report, stem: Path) -> None:
    stem.with_suffix(".txt").write_text(f"{report}\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(report.as_json(), indent=2) + "\n", encoding="utf-8")


def _compile(draft: Draft, compiler: Compiler, repairer: Repairer | None) -> dict[str, Verdict]:
    """Compile, fix and repair each unit, and return the final verdicts.

    Compiling runs in parallel. Edits are made one unit at a time, because units share headers.
    """
    units = [unit for unit in draft.units() if draft.uses_gpu(unit)]
    with children.pool(min(os.cpu_count() or 1, 16)) as pool:

        def check_all() -> dict[str, Verdict]:
            verdicts = pool.map(lambda unit: draft.check(unit, compiler), units)
            return {unit.output: verdict for unit, verdict in zip(units, verdicts, strict=True)}

        check_all()  # fills the draft's cache
        for unit in units:
            draft.compile_and_fix(unit, compiler)
        if repairer:
            repairer.repair(units)
        return check_all()


class _FileReporter:
    """Combines findings, compile results, patches, runs and builds into one `FileReport` for each file."""

    def __init__(
        self,
        draft: Draft,
        verdicts: dict[str, Verdict],
        repairer: Repairer | None,
        runs: list[Run],
        no_compiler: str,
    ) -> None:
        self._draft, self._verdicts, self._no_compiler = draft, verdicts, no_compiler
        self._patches = repairer.patches if repairer else []
        self._remarks = repairer.remarks() if repairer else []
        self._runs = {run.file: run for run in runs}

    def reports(
        self, builds: list[Build] | None = None, objects: frozenset[str] = frozenset()
    ) -> list[FileReport]:
        """Return a report for each file.

        `objects` names the sources that `builds` compiled. They count as compiled even if the standalone check
        failed.
        """
        compiled: dict[str, bool | None] = {
            b.file: True for b in builds or () if b.outcome in ("links", "compiles")
        }
        found: dict[str, list[Diagnostic]] = defaultdict(list)
        for remark in self._remarks:
            found[remark.file].append(remark)
        for name, verdict in self._verdicts.items():
            if name in objects:
                verdict = Verdict(True, [d for d in verdict.diagnostics if d.severity == "review"], "")
            diagnostics = [_with_advice(diagnostic) for diagnostic in verdict.diagnostics]
            found[name] += diagnostics
            compiled[name] = verdict.compiled
            for header in self._draft.files[name].closure()[1:]:
                own = [d for d in diagnostics if d.file == header.output]
                found[header.output] += own
                if any(diagnostic.severity == "error" for diagnostic in own):
                    compiled[header.output] = False
                elif verdict.compiled:
                    compiled.setdefault(header.output, True)
        placed = {name: self._with_line_numbers(name, found[name]) for name in self._draft.ported}
        return [self._report(file, placed, compiled) for file in self._draft.files.values()]

    def _report(
        self, file: File, placed: dict[str, list[Diagnostic]], compiled: dict[str, bool | None]
    ) -> FileReport:
        name, before = file.output, file.text or ""
        after = self._draft.texts.get(name, "")
        report = FileReport(file.source, name, changed=after != before, before=before, after=after)
        report.patches = [patch for patch in self._patches if patch.file == name]
        report.diagnostics = list(placed.get(name, []))
        for header in file.closure()[1:]:
            unread = header.unported and header.kind is None
            if unread or any(d.severity == "review" for d in placed.get(header.output, [])):
                report.diagnostics.append(Diagnostic(name, 0, "review", INHERITED.format(header.output)))
        if file.note:
            report.diagnostics.append(Diagnostic(name, 0, "review" if file.unported else "note", file.note))
        run = self._runs.get(name)
        if run and run.outcome != "runs":
            message = f"On {run.where}, {run.detail}"
            report.diagnostics.append(
                Diagnostic(name, 0, "note" if run.outcome == "not run" else "error", message)
            )
        doubtful = any(diagnostic.severity == "review" for diagnostic in report.diagnostics)
        report.compiled = compiled.get(name)
        if report.compiled is False or (run and run.outcome in ("failed", "timed out")):
            report.state = "failed"
        elif report.compiled:
            report.state = (
                "needs review" if doubtful else "runs" if run and run.outcome == "runs" else "compiles"
            )
        elif self._draft.uses_gpu(file):
            report.state = "not checked"
            if why := self._no_compiler or ("" if name in compiled else "No file that includes it compiled."):
                report.diagnostics.append(Diagnostic(name, 0, "note", why))
        elif doubtful or report.changed:
            report.state = "needs review" if doubtful else "not checked"
        return report

    def _with_line_numbers(self, name: str, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
        """Return the file's findings and `diagnostics`, each with its line in the input and the output."""
        findings = self._draft.ported[name].findings
        if not findings and not diagnostics:
            return []
        moved = self._draft.line_map(name)
        origin = {line: source for source, line in moved.items()}
        found = [Diagnostic(name, moved.get(f.line, 0), "review", f.reason, f.line) for f in findings]
        found += [replace(d, source_line=origin.get(d.line)) if d.file == name else d for d in diagnostics]
        return sorted(dict.fromkeys(found), key=lambda d: (d.file != name, not d.line, d.line))


def _with_advice(diagnostic: Diagnostic) -> Diagnostic:
    if "file not found" in diagnostic.message:
        advice = "If it is the program's own, migrate a folder that holds both, or name its folder with -I."
        return replace(diagnostic, message=f"{diagnostic.message}. {advice}")
    if re.search(
        r"(?:identifier|type name) '(?:hip|HIP|cuda[A-Z]|cu[A-Z])|in 'hipDeviceProp_t'", diagnostic.message
    ):
        message = diagnostic.message.partition("; did you mean")[0]
        return replace(
            diagnostic, message=f"{message}. This release of HIP lacks it, and a newer one may not."
        )
    return diagnostic
