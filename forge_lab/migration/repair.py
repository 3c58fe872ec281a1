"""Ask a model about the errors and findings that the rules leave, and keep the patches that compile and run."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

from forge_lab.errors import ForgeError, first_line
from forge_lab.keys import hide_keys
from forge_lab.migration.diff import unified
from forge_lab.migration.draft import Draft
from forge_lab.migration.pairs import repair_prompt
from forge_lab.migration.report import Diagnostic, Patch
from forge_lab.migration.rules.code import COMMENT, Code, Function, Span
from forge_lab.migration.rules.cuda.names import RUNTIME
from forge_lab.migration.rules.cuda.port import port_code
from forge_lab.migration.rules.cuda.prelude import add_prelude
from forge_lab.migration.running.programs import Runner
from forge_lab.migration.tree import File

Propose = Callable[[str, str], str]  # a model: (instruction, code) -> answer

_MAX_ERRORS, _MAX_FINDINGS = 12, 4  # the most problems of one unit that the model is asked about
_MAX_LINES = 60  # a longer function is shown only around the problem
_MAX_ADDED = 20_000  # characters that an answer may add
_PATCHED = "A model patched the code from here. Read its diff: compiling does not show that it is right."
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

    def __init__(self, draft: Draft, propose: Propose, tries: int, runner: Runner | None) -> None:
        self._draft, self._propose, self._tries, self._runner = draft, propose, tries, runner
        self._applied: list[_AppliedPatch] = []
        self._suggested: list[Patch] = []
        self._asked: set[tuple[str, str]] = set()

    def repair(self) -> None:
        """Ask about every unit's errors, and then about the findings. Record the patches and remarks in the draft."""
        draft = self._draft
        for step, unit in product((self._repair_errors, self._repair_findings), draft.gpu_units()):
            try:
                step(unit)
            except Exception as error:  # whatever a model does or writes, the rules' port is still saved
                crash = f"{type(error).__name__}: {first_line(error)}."
                why = error if isinstance(error, ForgeError) else crash
                self._note(unit.output, hide_keys(f"The model was not asked further: {why}"))
                break
        # A program of several sources runs only once they all compile, so an early patch may still be untested.
        for index, applied in enumerate(self._applied):
            if failure := self._run_failure(applied.patch.file):
                self._note(applied.patch.file, f"The model's patches were undone. {failure}")
                self._undo(index)
                break
        draft.patches = [applied.patch for applied in self._applied] + self._suggested
        for applied in self._applied:
            first = max(self._first_line(applied), 1)
            for offset, reason in [(0, _PATCHED), *applied.findings]:
                draft.remarks.append(Diagnostic(applied.patch.file, first + offset, "review", reason))

    def _repair_errors(self, unit: File) -> None:
        """Patch the unit's errors one by one. Undo all those patches if it still does not compile."""
        kept = len(self._applied)
        try:
            for _ in range(_MAX_ERRORS):
                errors = self._draft.check(unit).errors
                if not errors or not self._can_ask(errors[0]) or not self._patch(unit, errors[0]):
                    break
        finally:
            if not self._draft.check(unit).compiled:
                self._undo(kept)

    def _repair_findings(self, unit: File) -> None:
        """Ask about the findings in a unit that compiles.

        The code may already be right, so a patch is kept only if it makes a failing run pass. Otherwise it becomes
        a suggestion.
        """
        if not self._draft.check(unit).compiled:
            return
        patched = {applied.patch.file for applied in self._applied}
        names = [name for name in self._draft.texts_of(unit) if name not in patched]
        findings = [(name, finding) for name in names for finding in self._draft.ported[name].findings]
        for name, finding in findings[:_MAX_FINDINGS]:
            failure = self._run_failure(name)
            problem = f"{finding.reason} {failure}".strip()
            place = Diagnostic(name, self._draft.line_map(name).get(finding.line, 0), "review", problem)
            if place.line and self._patch(unit, place) and not failure:
                self._suggested.append(replace(self._applied[-1].patch, applied=False))
                self._undo(len(self._applied) - 1)

    def _note(self, name: str, message: str) -> None:
        self._draft.remarks.append(Diagnostic(name, 0, "note", message))

    def _first_line(self, applied: _AppliedPatch) -> int:
        return self._draft.texts[applied.patch.file].count("\n") + 1 - applied.from_end

    def _undo(self, kept: int) -> None:
        """Undo all but the first `kept` patches."""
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
            applied = self._apply(problem, before, (start, end), answer)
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
        self._note(name, f"No patch of the model's was kept. {refusal}")
        return False

    def _apply(
        self, problem: Diagnostic, before: dict[str, str], span: Span, answer: str
    ) -> _AppliedPatch | str:
        """Apply the rules to `answer` and substitute it for `span`. Return the patch, or why it is rejected."""
        name, whole = problem.file, before[problem.file]
        parts = whole[: span[0]], whole[slice(*span)], whole[span[1] :]
        head, old, tail = (part.replace("\r\n", "\n") for part in parts)
        if len(answer) > len(old) + _MAX_ADDED:
            return "was too long"
        if re.search(r"[\0\ud800-\udfff]", answer):
            return "held characters that are not text"
        # New includes go to the top of the file.
        wanted = (line.strip() for line in re.findall(_INCLUDES, answer))
        added = "".join(f"{line}\n" for line in wanted if line not in old)
        body = re.sub(_INCLUDES, lambda line: line[0] * (line[0].strip() in old), answer).strip("\n")
        context = replace(self._draft.context, words=self._draft.context.words | Code(answer).words())
        # If the answer is only a part of a device function, a stand-in head tells the rules so.
        opening = "__device__ void f() {\n" if Code(head + old + tail).on_device(len(head) - 1) else ""
        ported = port_code(f"{added}{opening}{body}", "patch.cu", context)
        rows, skipped = ported.text.split("\n"), (added + opening).count("\n")
        new = "\n".join(rows[skipped:])
        if new.split() == old.split() and not added:
            return "changed nothing"
        if loss := rejection_reason(head + old + tail, head + new + tail, problem.severity == "review"):
            return loss
        includes = [line for line in rows[: added.count("\n")] if line.startswith("#")] + ported.includes
        text = add_prelude(head + new + tail, ported.helpers, includes, not name.endswith((".hip", ".cuh")))
        findings = [(max(finding.line - skipped - 1, 0), finding.reason) for finding in ported.findings]
        patch = Patch(name, problem.message, unified(head + old + tail, text, name), True)
        self._draft.store({name: text.replace("\n", "\r\n") if "\r\n" in whole else text})
        return _AppliedPatch(patch, before, (new + tail).count("\n"), findings)

    def _check_patch(self, unit: File, applied: _AppliedPatch, length: int) -> str:
        """Compile and run a patch of `length` lines, and return the error that it causes, or "".

        Errors elsewhere in a unit that already failed do not count against the patch.
        """
        name = applied.patch.file
        now = self._draft.texts_of(unit)
        self._draft.store(applied.before)
        known = self._draft.check(unit)
        self._draft.store(now)
        verdict = self._draft.compile_and_fix(unit)
        first = self._first_line(applied)
        for error in verdict.errors:
            inside = error.file == name and first <= error.line <= first + length
            new_header = "file not found" in error.message and error.message not in known.output
            if inside or new_header or known.compiled or not error.line:
                return error.message
        return self._run_failure(name) if verdict.compiled else ""

    def _run_failure(self, name: str) -> str:
        """Describe the first failing program that contains the file `name`, or return ""."""
        for run in self._runner.runs_with(name) if self._runner else ():
            if run.failed:
                return f"When the program was run, {run.detail} Its output ended: {' '.join(run.output.split())[-300:]}"
        return ""


def extract_code(text: str) -> str:
    """Return the code in a model's answer, without reasoning, code fences or an invented next example."""
    from forge_lab.data.conversations.chat import AnswerReader  # a port without a model needs no tokenizers

    text = AnswerReader(chat=True)(text).replace("\r\n", "\n")
    text = re.split(r"(?m)^#{2,} (?:Instruction|Input|Response)", text)[0]
    fenced = re.search(r"(?ms)^```[^\n]*\n(.*?)(?:^```|\Z)", text)
    return (fenced[1] if fenced else text).strip("\n")


def _snippet_around(code: Code, line: int) -> Span:
    """Return the span to show the model: the function around `line`, or nearby lines if it is long.

    Outside a function, it is that line and its continuations.
    """
    starts = [*code.line_starts, len(code.text) + 1]
    first = last = line = min(line, len(starts) - 1)
    while code.text[starts[last - 1] : starts[last]].rstrip().endswith("\\") and last < len(starts) - 1:
        last += 1
    for function in code.functions_on(line):
        first, last = code.line(function.head[0]), code.line(function.body[1] - 1)
        if last - first >= _MAX_LINES:
            first, last = max(line - 6, first), min(line + 6, last)
    start = starts[first - 1]
    return start, start + len(code.text[start : starts[last] - 1].rstrip())


def rejection_reason(before: str, after: str, rearranged: bool = False) -> str:
    """Return why the patched file `after` is rejected, such as "lost a barrier", or "" if it is accepted.

    Compiling is not enough, because an empty kernel compiles too. A patch may add functions, includes and macros. With
    `rearranged` it may also have fewer statements and barriers, as when a barrier is moved out of two branches.
    """
    old, new = Code(before), Code(after)
    unpaired, pairs = defaultdict(list), []
    for function in reversed(new.functions):
        unpaired[function.name, function.kernel].append(function)
    for function in old.functions:
        if not (same := unpaired[function.name, function.kernel]):
            return f"lost the function {function.name}"
        pairs.append((function, same.pop()))
    remaining = [function for same in unpaired.values() for function in same]
    if any(not new.has(r"\w", f.body) or _dropped_variable(new, f, f, new) for f in remaining):
        return "added a function that ignores its arguments"
    if _protected_directives(old, old) != _protected_directives(new, old):
        return "changed the preprocessor's lines"
    uncommented = [re.sub(COMMENT, "", text, flags=re.S) for text in (before, after)]
    for what, pattern in _SYNCHRONIZATION.items():
        was, now = (len(re.findall(pattern, text)) for text in uncommented)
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
        if unused := _dropped_variable(old, was_function, function, new):
            return f"no longer uses {unused}"
    return ""


def _dropped_variable(old: Code, was: Function, now: Function, new: Code) -> str:
    """Return a parameter or variable that the function `was` used and its patched version `now` does not.

    For a newly added function, pass it as both: the result is then a parameter that it ignores.
    """
    parameters = re.findall(r"[\s*&](\w+)\s*(?:\[\w*\]\s*)*[,)]", old.mask[slice(*was.head)])
    variables = [name[1] for name in old.find(r"\b(\w+)\s*[=;,\[]", was.body) if old.declares(name.start())]
    counts = [Counter(word[0] for word in code.find(r"\w+", f.span)) for code, f in ((old, was), (new, now))]
    for name in [*parameters, *(variables if was is not now else ())]:
        before, after = (count[name] for count in counts)
        dropped = after == 1 or (not after and name in parameters)
        if dropped and (before > 1 or was is now):
            return name
    return ""


def _protected_directives(code: Code, original: Code) -> list[list[str]]:
    """Return the preprocessor lines that a patch must keep: all but includes, unrolling and new macros."""
    words, kept = original.words(), []
    for directive in code.directives():
        line = [directive[1], *re.findall(r"\w+|\S", directive[2])]
        new_macro = line[0] == "define" and words.isdisjoint(line[1:2])
        if not new_macro and line[0] != "include" and line[:2] != ["pragma", "unroll"]:
            kept.append(line)
    return kept
