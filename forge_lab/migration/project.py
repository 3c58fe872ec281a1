"""A whole migration: read, apply the rules, compile, ask the model, run, write, build and report."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration.builds.flags import Flags
from forge_lab.migration.compiler import Compiler, NoCompilerError, Verdict, choose_arch
from forge_lab.migration.draft import Draft
from forge_lab.migration.repair import Propose, Repairer
from forge_lab.migration.report import INHERITED, Build, Diagnostic, FileReport, Report, Run
from forge_lab.migration.running.build import build
from forge_lab.migration.running.programs import Runner
from forge_lab.migration.tree import File, read_tree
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
    """Port a file or a folder to ROCm, check the result, and save the report beside it.

    Args:
        source: The file or folder. It is never written to.
        out: A new or empty folder for the port.
        arch: The AMD architecture. `auto` takes this machine's GPU, or else gfx942 if hipcc knows it.
        propose: A model, as a function of an instruction and some code. It is asked about what the rules leave.
        settings: Include folders and macros, and whether to build and run. Its `arch` and models are not read here.
    """
    source, out, settings = Path(source), Path(out), settings or MigrateSettings()
    check_output(out)
    files = read_tree(source, out, _given_flags(settings))
    arch = choose_arch(arch)
    try:
        compiler, absence = Compiler.find(arch), ""
    except NoCompilerError as error:
        compiler, absence = None, str(error)
    with tempfile.TemporaryDirectory() as scratch:
        root = source.resolve() if source.is_dir() else source.parent.resolve()
        draft = Draft(files, root, arch, Path(scratch, "port"))
        runner = Runner(draft, compiler, settings, Path(scratch)) if settings.run_programs else None
        verdicts, repairer = {}, None
        if compiler:
            repairer = Repairer(draft, compiler, propose, settings.repair_tries, runner) if propose else None
            verdicts = _compile(draft, compiler, repairer)
        runs = runner.run_all() if runner else []
        judge = _Judge(draft, verdicts, repairer, runs, absence)
        report = Report(arch, compiler.version if compiler else None, judge.reports(), runs=runs)
        stem = REPORT_NAME
        while f"{stem}.txt" in draft.files or f"{stem}.json" in draft.files:
            stem += "_new"
        with atomic_folder(out, last=f"{stem}.txt") as aside:
            draft.write(aside)
            _save(report, aside / stem)
    if settings.build:  # in its final place, since CMake records paths
        report.builds, objects = build(draft, out, compiler, settings.build_target)
        report.files = judge.reports(report.builds, objects)
        with atomic_folder(out) as aside:
            _save(report, aside / stem)
    return report


def migrate_text(
    text: str,
    name: str = "input.cu",
    arch: str = "auto",
    propose: Propose | None = None,
    settings: MigrateSettings | None = None,
) -> Report:
    """`migrate` for one file called `name` that is held in memory. The result is in `report.files[0].after`."""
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


def _given_flags(settings: MigrateSettings) -> Flags:
    folders = [Path(folder).expanduser().resolve() for folder in settings.include_dirs]
    if absent := next((folder for folder in folders if not folder.is_dir()), None):
        raise ForgeError(f"{absent} is not a folder. Give -I a folder of headers, from the current folder.")
    return Flags(tuple(map(str, folders)), settings.defines)


def _save(report: Report, stem: Path) -> None:
    stem.with_suffix(".txt").write_text(f"{report}\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(report.as_json(), indent=2) + "\n", encoding="utf-8")


def _compile(draft: Draft, compiler: Compiler, repairer: Repairer | None) -> dict[str, Verdict]:
    """The final verdict on each unit. Changes are made one unit at a time, since units share headers."""
    units = [unit for unit in draft.units() if draft.concerns_gpu(unit)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:

        def check_all() -> dict[str, Verdict]:
            verdicts = pool.map(lambda unit: draft.check(unit, compiler), units)
            return {unit.output: verdict for unit, verdict in zip(units, verdicts, strict=True)}

        check_all()
        for unit in units:
            draft.settle(unit, compiler)
        if repairer:
            repairer.repair(units)
        return check_all()


class _Judge:
    """Gives each file its state, from the findings, the verdicts, the model's patches, the runs and the builds."""

    def __init__(
        self,
        draft: Draft,
        verdicts: dict[str, Verdict],
        repairer: Repairer | None,
        runs: list[Run],
        absence: str,
    ) -> None:
        self._draft, self._verdicts, self._absence = draft, verdicts, absence
        self._patches = repairer.patches if repairer else []
        self._remarks = repairer.remarks() if repairer else []
        self._runs = {run.file: run for run in runs}

    def reports(
        self, builds: list[Build] | None = None, objects: frozenset[str] = frozenset()
    ) -> list[FileReport]:
        """`objects` names the sources that the `builds` compiled, whose verdict then outranks our check's."""
        compiled: dict[str, bool | None] = {
            b.file: True for b in builds or () if b.outcome in ("links", "compiles")
        }
        found: dict[str, list[Diagnostic]] = defaultdict(list)
        for remark in self._remarks:
            found[remark.file].append(remark)
        for name, verdict in self._verdicts.items():
            if name in objects:
                verdict = Verdict(True, [d for d in verdict.diagnostics if d.severity == "review"], "")
            diagnostics = [_explained(diagnostic) for diagnostic in verdict.diagnostics]
            found[name] += diagnostics
            compiled[name] = verdict.compiled
            for header in self._draft.files[name].closure()[1:]:
                own = [d for d in diagnostics if d.file == header.output]
                found[header.output] += own
                if any(diagnostic.severity == "error" for diagnostic in own):
                    compiled[header.output] = False
                elif verdict.compiled:
                    compiled.setdefault(header.output, True)
        placed = {name: self._placed(name, found[name]) for name in self._draft.ported}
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
        elif self._draft.concerns_gpu(file):
            report.state = "not checked"
            if why := self._absence or ("" if name in compiled else "No file that includes it compiled."):
                report.diagnostics.append(Diagnostic(name, 0, "note", why))
        elif doubtful or report.changed:
            report.state = "needs review" if doubtful else "not checked"
        return report

    def _placed(self, name: str, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
        """The file's findings and `diagnostics`, each with its line in both the input and the output."""
        findings = self._draft.ported[name].findings
        if not findings and not diagnostics:
            return []
        moved = self._draft.lines(name)
        origin = {line: source for source, line in moved.items()}
        found = [Diagnostic(name, moved.get(f.line, 0), "review", f.reason, f.line) for f in findings]
        found += [replace(d, source_line=origin.get(d.line)) if d.file == name else d for d in diagnostics]
        return sorted(dict.fromkeys(found), key=lambda d: (d.file != name, not d.line, d.line))


def _explained(diagnostic: Diagnostic) -> Diagnostic:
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
