"""Ask a model about what the rules leave, and keep a patch only on the evidence of the compiler and the runs."""

import difflib
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from forge_lab.errors import ForgeError
from forge_lab.migration.code import COMMENT, Code, Function, Span
from forge_lab.migration.compiler import Compiler
from forge_lab.migration.cuda.names import RUNTIME
from forge_lab.migration.cuda.port import port_code
from forge_lab.migration.cuda.prelude import add_prelude
from forge_lab.migration.draft import Draft
from forge_lab.migration.pairs import repair_prompt
from forge_lab.migration.report import Diagnostic, Patch
from forge_lab.migration.running.programs import Runner
from forge_lab.migration.tree import File

Propose = Callable[[str, str], str]

_ERRORS, _FINDINGS = 12, 4  # how many places of one unit the model is asked about
_LINES = 60  # a longer function is shown only around the problem
_INCLUDE = f"#include <{RUNTIME}>\n"
_INCLUDES = r"(?m)^[ \t]*#[ \t]*include[ \t]*[<\"].*\n?"
# What a patch must not lose, in C++ or in PTX.
_SYNCHRONIZATION = {
    "barrier": r"__syncthreads|\bbar(?:rier)?(?:\.cta)?\.(?:sync|red|arrive)|(?:\.|::)sync\(|s_barrier|arrive_and_wait",
    "memory fence": r"__threadfence|\bmembar\.|\bfence\.|amdgcn_fence",
    "warp barrier": r"syncwarp|\bbar\.warp",
    "atomic operation": r"\batomic(?:_ref|[A-Z])|__hip_atomic|\b(?:atom|red)\.",
    "exchange between lanes": r"shfl|ballot|\bvote\.",
}


class ModelUnavailableError(ForgeError):
    """The model cannot be asked at all, so no more questions are put to it."""


@dataclass(frozen=True)
class _Applied:
    """A patch, the texts from before it, and the rules' findings in it. Lines are counted from the file's end."""

    patch: Patch
    before: dict[str, str]
    from_end: int
    findings: list[tuple[int, str]]


class Repairer:
    """Patches a draft with the answers of `propose`, which gets `tries` for each problem."""

    def __init__(
        self, draft: Draft, compiler: Compiler, propose: Propose, tries: int, runner: Runner | None
    ) -> None:
        self._draft, self._compiler, self._runner = draft, compiler, runner
        self._propose, self._tries = propose, tries
        self._applied: list[_Applied] = []
        self._suggested: list[Patch] = []
        self._notes: list[Diagnostic] = []
        self._asked: set[tuple[str, str]] = set()

    @property
    def patches(self) -> list[Patch]:
        return [applied.patch for applied in self._applied] + self._suggested

    def remarks(self) -> list[Diagnostic]:
        """A finding at each applied patch, and why others were not kept."""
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
        for step in (self._mend_errors, self._mend_findings):
            for unit in units:
                try:
                    step(unit)
                except ModelUnavailableError as error:
                    self._notes.append(
                        Diagnostic(unit.output, 0, "note", f"The model was not asked further: {error}")
                    )
                    return self._undo_what_fails()
        return self._undo_what_fails()

    def _mend_errors(self, unit: File) -> None:
        """Patch one error after another. Unless the unit then compiles, all of those patches are undone."""
        kept = len(self._applied)
        try:
            for _ in range(_ERRORS):
                errors = [
                    d for d in self._draft.check(unit, self._compiler).diagnostics if d.severity == "error"
                ]
                if not errors or not self._can_ask(errors[0]) or not self._patch(unit, errors[0]):
                    break
        finally:
            if not self._draft.check(unit, self._compiler).compiled:
                self._undo(kept)

    def _mend_findings(self, unit: File) -> None:
        """Code that compiles may be right, so a patch for it is applied only if it makes a failing run pass."""
        if not self._draft.check(unit, self._compiler).compiled:
            return
        patched = {applied.patch.file for applied in self._applied}
        findings = [
            (n, f)
            for n in self._draft.texts_of(unit)
            if n not in patched
            for f in self._draft.ported[n].findings
        ]
        for name, finding in findings[:_FINDINGS]:
            failure = self._run_failure(name)
            problem = f"{finding.reason} {failure}".strip()
            place = Diagnostic(name, self._draft.lines(name).get(finding.line, 0), "review", problem)
            if place.line and self._patch(unit, place) and not failure:
                self._suggested.append(replace(self._applied[-1].patch, applied=False))
                self._undo(len(self._applied) - 1)

    def _undo_what_fails(self) -> None:
        """A program of several sources can be run only once all compile, so an early patch may fail only now."""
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
        """A missing header is a question only if it is one of NVIDIA's."""
        foreign = "file not found" in error.message and not re.match(r"'(?:cu|nv|mma)", error.message)
        return error.file in self._draft.texts and error.line > 0 and not foreign

    def _patch(self, unit: File, problem: Diagnostic) -> bool:
        """Ask about one place, with the reason for each refusal, until an answer passes. That one stays applied."""
        name, before = problem.file, self._draft.texts_of(unit)
        start, end = _around(Code(before[name]), problem.line)
        shown = original = before[name][start:end].replace("\r\n", "\n")
        if (name, original) in self._asked:  # a header's problem shows in every unit that includes it
            return False
        message, refusal = problem.message, ""
        for _ in range(self._tries):
            instruction, code = repair_prompt(_INCLUDE + shown, message)
            try:
                answer = code_of(self._propose(instruction, code.encode(errors="replace").decode()))
            except ModelUnavailableError:
                raise
            except ForgeError as error:  # the code does not fit the model
                refusal = str(error)
                break
            answer = answer.removeprefix(_INCLUDE).strip("\n")
            applied = self._apply(name, (start, end), answer, problem, before)
            if isinstance(applied, str):
                refusal = f"The last answer {applied}."
                shown, message = original, f"{problem.message.partition('; did you')[0]}. {refusal}"
                continue
            if not (refusal := self._objection(unit, applied, answer.count("\n"))):
                self._applied.append(applied)
                return True
            self._draft.store(before)
            shown, message = answer, refusal
        self._asked.add((name, original))
        self._notes.append(Diagnostic(name, 0, "note", f"No patch of the model's was kept. {refusal}"))
        return False

    def _apply(
        self, name: str, span: Span, answer: str, problem: Diagnostic, before: dict[str, str]
    ) -> _Applied | str:
        """Put `answer`, after the rules, in place of `span`. Returns what is wrong with it if it is refused."""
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
        if loss := lost(head + old + tail, head + new + tail, rearranged=problem.severity == "review"):
            return loss
        includes = [line for line in includes if line.startswith("#")] + ported.includes
        text = add_prelude(
            head + new + tail, ported.helpers, includes, shared=not name.endswith((".hip", ".cuh"))
        )
        self._draft.store({name: text.replace("\n", "\r\n") if crlf else text})
        diff = difflib.unified_diff(
            (head + old + tail).split("\n"), text.split("\n"), name, name, lineterm=""
        )
        offset = (added + opening).count("\n") + 1
        findings = [(max(finding.line - offset, 0), finding.reason) for finding in ported.findings]
        return _Applied(
            Patch(name, problem.message, "\n".join(diff), True), before, (new + tail).count("\n"), findings
        )

    def _objection(self, unit: File, applied: _Applied, length: int) -> str:
        """The compiler's error in a patch of `length` lines, or a run's failure. Errors elsewhere wait their turn."""
        name = applied.patch.file
        now = self._draft.texts_of(unit)
        self._draft.store(applied.before)
        known = self._draft.check(unit, self._compiler)
        self._draft.store(now)
        verdict = self._draft.settle(unit, self._compiler)
        first = self._draft.texts[name].count("\n") + 1 - applied.from_end
        for error in (d for d in verdict.diagnostics if d.severity == "error"):
            inside = error.file == name and first <= error.line <= first + length
            new_header = "file not found" in error.message and error.message not in known.output
            if inside or new_header or known.compiled or not error.line:
                return error.message
        return self._run_failure(name) if verdict.compiled else ""

    def _run_failure(self, name: str) -> str:
        for run in self._runner.runs_with(name) if self._runner else ():
            if run.outcome in ("failed", "timed out"):
                return f"When the program was run, {run.detail} Its output ended: {' '.join(run.output.split())[-300:]}"
        return ""


def code_of(text: str) -> str:
    """The code in a model's answer. A model may think aloud, fence the code, or go on to invent the next example."""
    text = text.rpartition("</think>")[2].replace("\r\n", "\n")
    text = re.split(r"(?m)^#{2,} (?:Instruction|Input|Response)", text)[0]
    fenced = re.search(r"(?ms)^```[^\n]*\n(.*?)(?:^```|\Z)", text)
    return (fenced[1] if fenced else text).strip("\n")


def survives(before: str, after: str) -> bool:
    """Whether `after` still does all that `before` did, as far as counting shows. An empty kernel compiles too."""
    return not lost(before, after)


def lost(before: str, after: str, rearranged: bool = False) -> str:
    """What the patched file `after` has lost, or an empty string. It may gain functions, includes and macros.

    Code that is `rearranged` may have fewer statements and barriers, as when two branches come to share one.
    """
    old, new = Code(before), Code(after)
    remaining, pairs = list(new.functions), []
    for function in old.functions:
        same = next((f for f in remaining if (f.name, f.kernel) == (function.name, function.kernel)), None)
        if same is None:
            return f"lost the function {function.name}"
        remaining.remove(same)
        pairs.append((function, same))
    if any(not new.has(r"\w", f.body) or _unused(new, f, f, new) for f in remaining):
        return "added a function that ignores its arguments"
    if _directives(old, old) != _directives(new, old):
        return "changed the preprocessor's lines"
    for what, pattern in _SYNCHRONIZATION.items():
        was, now = (
            len(re.findall(pattern, re.sub(COMMENT, "", text, flags=re.S))) for text in (before, after)
        )
        if now < (min(was, 1) if rearranged else was):
            return f"lost {'an' if what[0] in 'ae' else 'a'} {what}"
    kept = {"a launch": r"<<<", "a store": r"(?:\]|\*\s*\w+|->\w+)\s*[-+*/|&^]?=(?!=)|\batomic[A-Z]"}
    kept |= {} if rearranged else {"a statement": r"[^\s;{}]\s*;"}
    for what, pattern in kept.items():
        if len(list(new.find(pattern))) < len(list(old.find(pattern))):
            return f"lost {what}"
    skipping = r"\breturn\b|\bgoto\b|\b(?:if|while)\s*\(\s*(?:0|false)\s*\)|\b_Pragma\b|\(void\)"
    for was_function, function in pairs:
        if len(list(new.find(skipping, function.body))) > len(list(old.find(skipping, was_function.body))):
            return f"skips a part of {function.name}"
        if unused := _unused(old, was_function, function, new):
            return f"no longer uses {unused}"
    return ""


def _unused(old: Code, was: Function, now: Function, new: Code) -> str:
    """A parameter or variable of `was` that `now` declares and does not use, although `was` did or is `now`."""
    parameters = re.findall(r"[\s*&](\w+)\s*(?:\[\w*\]\s*)*[,)]", old.mask[slice(*was.head)])
    variables = [name[1] for name in old.find(r"\b(\w+)\s*[=;,\[]", was.body) if old.declares(name.start())]
    for name in [*parameters, *(variables if was is not now else ())]:
        before, after = (
            len(list(code.find(rf"\b{name}\b", (f.head[0], f.body[1]))))
            for code, f in ((old, was), (new, now))
        )
        dropped = after == 1 or (not after and name in parameters)
        if dropped and (before > 1 or was is now):
            return name
    return ""


def _directives(code: Code, original: Code) -> list[list[str]]:
    """The preprocessor lines that a patch must leave alone: all but includes, unrolling, and macros of new names."""
    words = original.words()
    lines = [[directive[1], *re.findall(r"\w+|\S", directive[2])] for directive in code.directives()]
    free = (["include"], ["pragma", "unroll"])
    return [
        w
        for w in lines
        if w[:1] not in free and w[:2] not in free and not (w[0] == "define" and words.isdisjoint(w[1:2]))
    ]


def _around(code: Code, line: int) -> Span:
    """The whole lines of the function that holds `line` or, if that is long or there is none, those next to it."""
    starts = [0, *(end.end() for end in re.finditer("\n", code.text)), len(code.text) + 1]
    first = last = line = min(line, len(starts) - 1)
    while code.text[starts[last - 1] : starts[last]].rstrip().endswith("\\") and last < len(starts) - 1:
        last += 1
    for function in code.functions:
        top, bottom = code.line(function.head[0]), code.line(function.body[1] - 1)
        if top <= line <= bottom:
            first, last = (
                (top, bottom) if bottom - top < _LINES else (max(line - 6, top), min(line + 6, bottom))
            )
    return starts[first - 1], starts[first - 1] + len(
        code.text[starts[first - 1] : starts[last] - 1].rstrip()
    )
