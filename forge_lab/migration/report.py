"""The report of a migration: the state of each file, and the results of builds and runs."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

State = Literal["runs", "compiles", "needs review", "failed", "not checked", "unchanged"]
INHERITED = "It includes {}, which needs review."
NARROW_BALLOT = "A ballot has 64 bits on a 64-lane wavefront, and only 32 are kept here."


@dataclass(frozen=True)
class Finding:
    """Code that a person should review, and why. `line` counts from 1, and 0 means the whole file."""

    line: int
    reason: str


@dataclass(frozen=True)
class Diagnostic:
    """An error, finding or note at `line` of an output `file`. `source_line` is that line in the input."""

    file: str
    line: int
    severity: Literal["error", "review", "note"]
    message: str
    source_line: int | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        moved = self.source_line not in (None, self.line)
        origin = f" (line {self.source_line} of the input)" if moved else ""
        return f"{self.place}: {self.severity}: {self.message}{origin}"


@dataclass(frozen=True)
class Patch:
    """A model's change as a unified `diff`, and the `problem` it addresses. `applied` is false for a suggestion."""

    file: str
    problem: str
    diff: str
    applied: bool

    def __str__(self) -> str:
        what = "A model's patch, applied" if self.applied else "A model's suggestion, not applied"
        return f"{what}, for: {self.problem}\n{textwrap.indent(self.diff, '  ')}"


@dataclass(frozen=True)
class Build:
    """The result of running one ported build file. `compiles` means that it made objects but linked nothing."""

    file: str
    outcome: Literal["links", "compiles", "failed", "not built"]
    detail: str  # what it made, or what went wrong
    output: str = ""

    def __str__(self) -> str:
        head = f"{self.outcome:<13}{self.file}: {self.detail}"
        return f"{head}\n{textwrap.indent(self.output, '  | ')}".rstrip()


@dataclass(frozen=True)
class Run:
    """The result of running one program. `file` has its `main`, and `where` names the GPU or the emulation."""

    file: str
    where: str
    outcome: Literal["runs", "failed", "timed out", "not run"]
    detail: str
    output: str = ""

    @property
    def failed(self) -> bool:
        return self.outcome in ("failed", "timed out")

    def __str__(self) -> str:
        head = f"{self.outcome:<13}{self.file} on {self.where}: {self.detail}"
        return f"{head}\n{textwrap.indent(self.output, '  | ')}".rstrip()


@dataclass
class FileReport:
    """The result for one file.

    Attributes:
        source: Its path in the input.
        output: Its path in the port.
        state: Its outcome. docs/migration.md explains each state.
        changed: Whether its text changed.
        compiled: Whether it compiled, or None if that was not checked.
        diagnostics: Its errors, findings and notes.
        before: Its original text, or "" if no rule reads this kind of file.
        after: Its ported text, likewise.
        patches: The model's patches and suggestions for it.
    """

    source: str
    output: str
    state: State = "unchanged"
    changed: bool = False
    compiled: bool | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)
    before: str = field(default="", repr=False)
    after: str = field(default="", repr=False)
    patches: list[Patch] = field(default_factory=list)


@dataclass
class Report:
    """The result of a migration for `arch`. `compiler` is hipcc's version, or None if there was no hipcc."""

    arch: str
    compiler: str | None
    files: list[FileReport]
    builds: list[Build] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)

    @property
    def checked(self) -> bool:
        """Return whether anything was compiled or run."""
        ran = any(run.outcome != "not run" for run in self.runs)
        return ran or any(file.compiled is not None for file in self.files)

    def succeeded(self, strict: bool = False) -> bool:
        """Return whether nothing failed. `strict` also requires that all was checked and nothing needs review."""
        outcomes: list[str] = [file.state for file in self.files]
        outcomes += [build.outcome for build in self.builds] + [run.outcome for run in self.runs]
        if not strict:
            return not {"failed", "timed out"}.intersection(outcomes)
        # A script that the rules changed is "not checked" too, but has no diagnostic that says why.
        unchecked = any(file.state == "not checked" and file.diagnostics for file in self.files)
        doubts = {"failed", "timed out", "needs review", "not built", "not run"}.intersection(outcomes)
        return self.checked and not unchecked and not doubts

    def causes(self) -> list[str]:
        """Return one line for each distinct cause, with its count and first locations. Errors come first."""
        groups: dict[tuple[str, str], list[Diagnostic]] = defaultdict(list)
        for diagnostic in (d for file in self.files for d in file.diagnostics):
            if not re.fullmatch(INHERITED.format(".*"), diagnostic.message):
                cause = re.split(r"(?<=[.`]) (?=[A-Z])|; did you mean| \(", diagnostic.message)[0]
                cause = re.sub(r" `.*`", " this instruction", cause).rstrip(".")
                groups[diagnostic.severity, cause].append(diagnostic)
        order = ("error", "review", "note")
        lines = []
        for severity, cause in sorted(groups, key=lambda key: (order.index(key[0]), -len(groups[key]))):
            places = list(dict.fromkeys(diagnostic.place for diagnostic in groups[severity, cause]))
            shown = ", ".join(places[:3]) + ", ..." * (len(places) > 3)
            lines.append(f"{len(places):>4} {severity}: {cause} ({shown})")
        return lines

    def summary(self) -> str:
        """Return one line with the number of files in each state, and what checked them."""
        counts = Counter(file.state for file in self.files)
        parts = [", ".join(f"{state}: {count}" for state, count in sorted(counts.items())) + "."]
        if self.compiler:
            parts.append(f"Compiler: {self.compiler}, for {self.arch}.")
        else:
            parts.append(f"No compiler has checked the result for {self.arch}.")
        for title, outcomes in (
            ("Builds", [build.outcome for build in self.builds]),
            (f"Programs on {self.runs[0].where}" if self.runs else "", [run.outcome for run in self.runs]),
        ):
            if outcomes:
                parts.append(f"{title}: {', '.join(f'{n} {one}' for one, n in Counter(outcomes).items())}.")
        if not self.checked:
            parts.append("Nothing could be checked.")
        elif not self.runs:
            parts.append("Nothing was run." if self.builds else "Nothing was linked or run.")
        return " ".join(parts)

    def as_json(self) -> dict[str, Any]:
        """Return the report as JSON-serialisable data, without the files' texts."""
        content = asdict(self)
        for file in content["files"]:
            del file["before"], file["after"]
        return {"summary": self.summary(), "causes": [line.strip() for line in self.causes()], **content}

    def __str__(self) -> str:
        causes = self.causes()
        more = [f"     and {len(causes) - 20} more causes"] * (len(causes) > 20)
        sections = [["Summary by cause", *(causes[:20] or ["     No errors and no findings."]), *more], []]
        for file in self.files:
            if file.state != "unchanged" or file.diagnostics:
                renamed = f" (from {file.source})" if file.source != file.output else ""
                sections[1].append(f"{file.state:<13}{file.output}{renamed}")
                sections[1] += [textwrap.indent(str(one), "  ") for one in (*file.diagnostics, *file.patches)]
        sections += [[str(one) for one in (*self.builds, *self.runs)], [self.summary()]]
        text = "\n\n".join("\n".join(lines) for lines in sections if lines)
        return text.encode(errors="replace").decode()  # a source's bytes may be of any encoding
