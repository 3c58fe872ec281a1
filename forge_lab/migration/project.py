"""Run a migration from start to end: read, apply the rules, compile, ask the model, run, write, build, report."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from forge_lab.errors import ForgeError
from forge_lab.migration.draft import Draft
from forge_lab.migration.repair import Propose, Repairer
from forge_lab.migration.report import INHERITED, Build, Diagnostic, FileReport, Report, Run, State
from forge_lab.migration.running.build import build
from forge_lab.migration.running.programs import Runner
from forge_lab.migration.toolchain import Flags, Verdict, choose_arch
from forge_lab.migration.tree import File, read_tree, root_of
from forge_lab.paths import user_path
from forge_lab.settings import MigrateSettings
from forge_lab.storage import atomic_folder

REPORT_NAME = "migration_report"
_NOT_IN_HIP = r"(?:identifier|type name) '(?:hip|HIP|cuda[A-Z]|cu[A-Z])|in 'hipDeviceProp_t'"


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
    with TemporaryDirectory() as scratch:
        draft = Draft(files, root_of(source), arch, Path(scratch, "port"))
        runner = Runner(draft, settings, Path(scratch)) if settings.run_programs else None
        for unit in draft.check_all():  # units share headers, so they are fixed one at a time
            draft.compile_and_fix(unit)
        if propose and draft.compiler:
            Repairer(draft, propose, settings.repair_tries, runner).repair()
        verdicts = draft.check_all()
        runs = runner.run_all() if runner else []
    report, stem = _report(draft, verdicts, runs), REPORT_NAME
    while f"{stem}.txt" in draft.files or f"{stem}.json" in draft.files:
        stem += "_new"
    with atomic_folder(out, last=f"{stem}.txt") as staging:
        draft.write(staging)
        _save(report, staging / stem)
    if settings.build:  # build in the final folder, because CMake records absolute paths
        report = _report(draft, verdicts, runs, *build(draft, out, settings.build_target))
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
    """Port `text` as a file called `name`, which selects the rules. The result is the report's `files[0].after`.

    The other arguments are those of `migrate`.
    """
    if name in ("", ".", "..") or re.search(r"[/\0]", name):
        raise ForgeError(f"{name!r} is not a file's name. Give one such as kernel.cu, without a folder.")
    with TemporaryDirectory() as folder:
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


def _report(
    draft: Draft,
    verdicts: dict[File, Verdict],
    runs: list[Run],
    builds: Sequence[Build] = (),
    built: Collection[str] = (),
) -> Report:
    """Combine findings, compile results, patches, runs and builds into a report.

    The sources in `built` were compiled by `builds`. They count as compiled even if hipcc rejected them alone.
    """
    compiled: dict[str, bool | None] = {b.file: True for b in builds if b.outcome in ("links", "compiles")}
    found: dict[str, list[Diagnostic]] = defaultdict(list)
    for remark in draft.remarks:
        found[remark.file].append(remark)
    for unit, verdict in verdicts.items():
        if unit.output in built:
            verdict = Verdict(True, [d for d in verdict.diagnostics if d.severity == "review"], "")
        diagnostics = [_with_advice(diagnostic) for diagnostic in verdict.diagnostics]
        found[unit.output] += diagnostics
        compiled[unit.output] = verdict.compiled
        for header in unit.closure()[1:]:
            found[header.output] += [d for d in diagnostics if d.file == header.output]
            if any(error.file == header.output for error in verdict.errors):
                compiled[header.output] = False
            elif verdict.compiled:
                compiled.setdefault(header.output, True)
    placed = {name: _with_findings(draft, name, found[name]) for name in draft.ported}
    ran = {run.file: run for run in runs}
    files = [_file_report(draft, file, placed, compiled, ran.get(name)) for name, file in draft.files.items()]
    version = draft.compiler.version if draft.compiler else None
    return Report(draft.context.arch, version, files, list(builds), runs)


def _file_report(
    draft: Draft,
    file: File,
    placed: dict[str, list[Diagnostic]],
    compiled: dict[str, bool | None],
    run: Run | None,
) -> FileReport:
    """Decide the state of `file`, given each file's diagnostics and compile result, and its program's `run`."""
    name, before, after = file.output, file.text or "", draft.texts.get(file.output, "")
    found, changed = list(placed.get(name, [])), after != before
    for header in file.closure()[1:]:
        if header.unported or any(d.severity == "review" for d in placed.get(header.output, [])):
            found.append(Diagnostic(name, 0, "review", INHERITED.format(header.output)))
    if file.note:
        found.append(Diagnostic(name, 0, "review" if file.unported else "note", file.note))
    if run and run.outcome != "runs":
        found.append(Diagnostic(name, 0, "error" if run.failed else "note", f"On {run.where}, {run.detail}"))
    doubtful = any(diagnostic.severity == "review" for diagnostic in found)
    state: State = "needs review" if doubtful else "not checked" if changed else "unchanged"
    if compiled.get(name) is False or (run and run.failed):
        state = "failed"
    elif compiled.get(name):
        state = "needs review" if doubtful else "runs" if run and run.outcome == "runs" else "compiles"
    elif draft.uses_gpu(file):
        state = "not checked"
        if draft.no_compiler or name not in compiled:
            why = draft.no_compiler or "No file that includes it compiled."
            found.append(Diagnostic(name, 0, "note", why))
    patches = [patch for patch in draft.patches if patch.file == name]
    return FileReport(file.source, name, state, changed, compiled.get(name), found, before, after, patches)


def _with_findings(draft: Draft, name: str, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """Return the rules' findings in a file and its `diagnostics`, each with its line in the input and the output."""
    findings = draft.ported[name].findings
    if not findings and not diagnostics:
        return []
    moved = draft.line_map(name)
    origin = {line: source for source, line in moved.items()}
    found = [Diagnostic(name, moved.get(f.line, 0), "review", f.reason, f.line) for f in findings]
    found += [replace(d, source_line=origin.get(d.line)) if d.file == name else d for d in diagnostics]
    return sorted(dict.fromkeys(found), key=lambda d: (d.file != name, not d.line, d.line))


def _with_advice(diagnostic: Diagnostic) -> Diagnostic:
    """Add a remedy to hipcc's error about a missing header, or a name that HIP lacks."""
    message = diagnostic.message
    if "file not found" in message:
        advice = "If it is the program's own, migrate a folder that holds both, or name its folder with -I."
        message = f"{message}. {advice}"
    elif re.search(_NOT_IN_HIP, message):
        message = f"{message.partition('; did you mean')[0]}. This release of HIP lacks it, and a newer one may not."
    return replace(diagnostic, message=message)
