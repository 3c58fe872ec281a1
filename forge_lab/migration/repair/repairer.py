"""Ask a model about the errors and findings that the rules leave, and keep the patches that compile and run."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from forge_lab.errors import ForgeError, first_line
from forge_lab.keys import hide_keys
from forge_lab.migration.diff import unified
from forge_lab.migration.draft import Draft
from forge_lab.migration.pairs import repair_prompt
from forge_lab.migration.repair.checks import rejection_reason
from forge_lab.migration.report import Diagnostic, Patch
from forge_lab.migration.rules.code import Code, Span
from forge_lab.migration.rules.cuda.names import RUNTIME
from forge_lab.migration.rules.cuda.port import port_code
from forge_lab.migration.rules.cuda.prelude import add_prelude
from forge_lab.migration.running.programs import Runner
from forge_lab.migration.toolchain.compiler import Compiler
from forge_lab.migration.tree import File

Propose = Callable[[str, str], str]  # a model: (instruction, code) -> answer

_MAX_ERRORS, _MAX_FINDINGS = 12, 4  # the most problems of one unit that the model is asked about
_MAX_LINES = 60  # a longer function is shown only around the problem
_MAX_ADDED = 20_000  # characters that an answer may add
_INCLUDE = f"#include <{RUNTIME}>\n"
_INCLUDES = r"(?m)^[ \t]*#[ \t]*include[ \t]*[<\"].*\n?"


class ModelUnavailableError(ForgeError):
    """The model cannot be reached, so the migration continues without it."""


@dataclass(frozen=True)
class _AppliedPatch:
    """A patch, with what is needed to undo and report it."""

    patch: Patch
    before: dict[str, str]  # the unit's texts before the patch
    from_end: int  # its first line, counted from the file's end because helpers are added at the top
    findings: list[tuple[int, str]]  # the rules' findings in it: (lines after its start, reason)


class Repairer:
    """Patches a draft with the answers of the model `propose`, which gets `tries` attempts at each problem."""

    def __init__(
        self, draft: Draft, compiler: Compiler, propose: Propose, tries: int, runner: Runner | None
    ) -> None:
        self._draft, self._compiler, self._runner = draft, compiler, runner
        self._propose, self._tries = propose, tries
        self._applied: list[_AppliedPatch] = []
        self._suggested: list[Patch] = []
        self._notes: list[Diagnostic] = []
        self._asked: set[tuple[str, str]] = set()

    @property
    def patches(self) -> list[Patch]:
        return [applied.patch for applied in self._applied] + self._suggested

    def remarks(self) -> list[Diagnostic]:
        """Return a finding for each applied patch, and a note for each problem that stayed unpatched."""
        remarks = list(self._notes)
        for applied in self._applied:
            name = applied.patch.file
            line = max(self._draft.texts[name].count("\n") + 1 - applied.from_end, 1)
            reason = (
                "A model patched the code from here. Read its diff: compiling does not show that it is right."
            )
            remarks += [
                Diagnostic(name, line + at, "review", why) for at, why in [(0, reason), *applied.findings]
            ]
        return remarks

    def repair(self, units: list[File]) -> None:
        """Ask about the errors of every unit, and then about the findings in those that compile."""
        for step in (self._repair_errors, self._repair_findings):
            for unit in units:
                try:
                    step(unit)
                except Exception as error:  # whatever a model does or writes, the rules' port is still saved
                    why = (
                        error
                        if isinstance(error, ForgeError)
                        else f"{type(error).__name__}: {first_line(error)}."
                    )
                    note = hide_keys(f"The model was not asked further: {why}")
                    self._notes.append(Diagnostic(unit.output, 0, "note", note))
                    return self._undo_failing_patches()
        return self._undo_failing_patches()

    def _repair_errors(self, unit: File) -> None:
        """Patch the unit's errors one by one. Undo all those patches if it still does not compile."""
        kept = len(self._applied)
        try:
            for _ in range(_MAX_ERRORS):
                errors = [
                    d for d in self._draft.check(unit, self._compiler).diagnostics if d.severity == "error"
                ]
                if not errors or not self._can_ask(errors[0]) or not self._patch(unit, errors[0]):
                    break
        finally:
            if not self._draft.check(unit, self._compiler).compiled:
                self._undo(kept)

    def _repair_findings(self, unit: File) -> None:
        """Ask about the findings in a unit that compiles.

        The code may already be right, so a patch is kept only if it makes a failing run pass. Otherwise it becomes
        a suggestion.
        """
        if not self._draft.check(unit, self._compiler).compiled:
            return
        patched = {applied.patch.file for applied in self._applied}
        findings = [
            (n, f)
            for n in self._draft.texts_of(unit)
            if n not in patched
            for f in self._draft.ported[n].findings
        ]
        for name, finding in findings[:_MAX_FINDINGS]:
            failure = self._run_failure(name)
            problem = f"{finding.reason} {failure}".strip()
            place = Diagnostic(name, self._draft.line_map(name).get(finding.line, 0), "review", problem)
            if place.line and self._patch(unit, place) and not failure:
                self._suggested.append(replace(self._applied[-1].patch, applied=False))
                self._undo(len(self._applied) - 1)

    def _undo_failing_patches(self) -> None:
        """Undo the first patch whose program fails, and all later patches.

        A program with several sources can run only after they all compile, so an early patch may be untested until
        now.
        """
        for index, applied in enumerate(self._applied):
            if failure := self._run_failure(applied.patch.file):
                self._notes.append(
                    Diagnostic(applied.patch.file, 0, "note", f"The model's patches were undone. {failure}")
                )
                return self._undo(index)
        return None

    def _undo(self, kept: int) -> None:
        while len(self._applied) > kept:
            self._draft.store(self._applied.pop().before)

    def _can_ask(self, error: Diagnostic) -> bool:
        """Return whether the model could fix `error`. It is asked about a missing header only if it is NVIDIA's."""
        foreign = "file not found" in error.message and not re.match(r"'(?:cu|nv|mma)", error.message)
        return error.file in self._draft.texts and error.line > 0 and not foreign

    def _patch(self, unit: File, problem: Diagnostic) -> bool:
        """Ask the model to fix `problem`, and return whether a patch was applied.

        After a rejected answer, the next prompt includes the reason.
        """
        name, before = problem.file, self._draft.texts_of(unit)
        start, end = _snippet_around(Code(before[name]), problem.line)
        shown = original = before[name][start:end].replace("\r\n", "\n")
        if (name, original) in self._asked:  # a header's problem shows in every unit that includes it
            return False
        message, refusal = problem.message, ""
        for _ in range(self._tries):
            instruction, code = repair_prompt(_INCLUDE + shown, message)
            try:
                answer = extract_code(self._propose(instruction, code.encode(errors="replace").decode()))
            except ModelUnavailableError:
                raise
            except ForgeError as error:  # the code does not fit the model
                refusal = str(error)
                break
            answer = answer.removeprefix(_INCLUDE).strip("\n")
            applied = _why_unreadable(answer, original) or self._apply(
                name, (start, end), answer, problem, before
            )
            if isinstance(applied, str):
                refusal = f"The last answer {applied}."
                shown, message = original, f"{problem.message.partition('; did you')[0]}. {refusal}"
                continue
            try:
                if not (refusal := self._check_patch(unit, applied, answer.count("\n"))):
                    self._applied.append(applied)
                    return True
            finally:
                if applied not in self._applied:
                    self._draft.store(before)
            shown, message = answer, refusal
        self._asked.add((name, original))
        self._notes.append(Diagnostic(name, 0, "note", f"No patch of the model's was kept. {refusal}"))
        return False

    def _apply(
        self, name: str, span: Span, answer: str, problem: Diagnostic, before: dict[str, str]
    ) -> _AppliedPatch | str:
        """Apply the rules to `answer` and substitute it for `span`. Return the patch, or why it is rejected."""
        crlf = "\r\n" in before[name]
        head, old, tail = (
            part.replace("\r\n", "\n")
            for part in (before[name][: span[0]], before[name][slice(*span)], before[name][span[1] :])
        )
        added = "".join(
            line.strip() + "\n" for line in re.findall(_INCLUDES, answer) if line.strip() not in old
        )
        body = re.sub(_INCLUDES, lambda line: line[0] * (line[0].strip() in old), answer).strip("\n")
        # The rules see the whole function, even where the model saw a part of it.
        context = replace(self._draft.context, words=self._draft.context.words | Code(answer).words())
        opening = "__device__ void f() {\n" if Code(head + old + tail).on_device(len(head) - 1) else ""
        ported = port_code(f"{added}{opening}{body}", "patch.cu", context)
        rows = ported.text.split("\n")
        includes, new = rows[: added.count("\n")], "\n".join(rows[(added + opening).count("\n") :])
        if new.split() == old.split() and not added:
            return "changed nothing"
        if loss := rejection_reason(
            head + old + tail, head + new + tail, rearranged=problem.severity == "review"
        ):
            return loss
        includes = [line for line in includes if line.startswith("#")] + ported.includes
        text = add_prelude(
            head + new + tail, ported.helpers, includes, shared=not name.endswith((".hip", ".cuh"))
        )
        offset = (added + opening).count("\n") + 1
        findings = [(max(finding.line - offset, 0), finding.reason) for finding in ported.findings]
        patch = Patch(name, problem.message, unified(head + old + tail, text, name), True)
        self._draft.store({name: text.replace("\n", "\r\n") if crlf else text})
        return _AppliedPatch(patch, before, (new + tail).count("\n"), findings)

    def _check_patch(self, unit: File, applied: _AppliedPatch, length: int) -> str:
        """Compile and run a patch of `length` lines, and return the error that it causes, or "".

        Errors elsewhere in a unit that already failed do not count against the patch.
        """
        name = applied.patch.file
        now = self._draft.texts_of(unit)
        self._draft.store(applied.before)
        known = self._draft.check(unit, self._compiler)
        self._draft.store(now)
        verdict = self._draft.compile_and_fix(unit, self._compiler)
        first = self._draft.texts[name].count("\n") + 1 - applied.from_end
        for error in (d for d in verdict.diagnostics if d.severity == "error"):
            inside = error.file == name and first <= error.line <= first + length
            new_header = "file not found" in error.message and error.message not in known.output
            if inside or new_header or known.compiled or not error.line:
                return error.message
        return self._run_failure(name) if verdict.compiled else ""

    def _run_failure(self, name: str) -> str:
        """Describe the first failing program that contains the file `name`, or return ""."""
        for run in self._runner.runs_with(name) if self._runner else ():
            if run.outcome in ("failed", "timed out"):
                return f"When the program was run, {run.detail} Its output ended: {' '.join(run.output.split())[-300:]}"
        return ""


def extract_code(text: str) -> str:
    """Return the code in a model's answer, without reasoning, code fences or an invented next example."""
    text = text.split("</think>", 1)[-1].replace("\r\n", "\n")
    text = re.split(r"(?m)^#{2,} (?:Instruction|Input|Response)", text)[0]
    fenced = re.search(r"(?ms)^```[^\n]*\n(.*?)(?:^```|\Z)", text)
    return (fenced[1] if fenced else text).strip("\n")


def _why_unreadable(answer: str, shown: str) -> str:
    """Return why `answer` is no patch for the code `shown`, before any rule or compiler reads it, or ""."""
    if len(answer) > len(shown) + _MAX_ADDED:
        return "was too long"
    return "held characters that are not text" if re.search(r"[\0\ud800-\udfff]", answer) else ""


def _snippet_around(code: Code, line: int) -> Span:
    """Return the span to show the model: the function around `line`, or nearby lines if it is long.

    Outside a function, it is that line and its continuations.
    """
    starts = [0, *(end.end() for end in re.finditer("\n", code.text)), len(code.text) + 1]
    first = last = line = min(line, len(starts) - 1)
    while code.text[starts[last - 1] : starts[last]].rstrip().endswith("\\") and last < len(starts) - 1:
        last += 1
    for function in code.functions:
        top, bottom = code.line(function.head[0]), code.line(function.body[1] - 1)
        if top <= line <= bottom:
            first, last = (
                (top, bottom) if bottom - top < _MAX_LINES else (max(line - 6, top), min(line + 6, bottom))
            )
    return starts[first - 1], starts[first - 1] + len(
        code.text[starts[first - 1] : starts[last] - 1].rstrip()
    )
