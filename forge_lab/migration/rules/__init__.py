"""The rewrite rules, selected by file name: `cuda` ports C++, and `builds` ports everything else."""

import re
from pathlib import PurePath

from forge_lab.migration.report import Finding
from forge_lab.migration.rules.builds import make
from forge_lab.migration.rules.builds.cmake import port_cmake
from forge_lab.migration.rules.builds.commands import port_command, port_lines, port_requirement
from forge_lab.migration.rules.builds.python import port_python
from forge_lab.migration.rules.context import Context, Ported
from forge_lab.migration.rules.cuda.port import port_cuda
from forge_lab.migration.toolchain import choose_arch

_KINDS = {
    "c++": r".*\.(?:cu|cuh|hip|c|cc|cpp|cxx|c\+\+|h|hh|hpp|hxx|inl|inc|ipp|tpp|cuinc)",
    "python": r".*\.py",
    "cmake": r"cmakelists\.txt|.*\.cmake",
    "requirements": r".*(?:requirements|constraints).*\.(?:txt|in)",
    "commands": r".*\.(?:sh|bash|zsh|slurm|sbatch|pbs|mk|mak|make|ya?ml|toml|dockerfile)"
    r"|(?:(?:gnu)?makefile|dockerfile|containerfile)(?:[._-](?!md$).*)?|make\.\w+",
}


def kind_of(name: str, text: str = "") -> str | None:
    """Return the kind of the file `name`, or None if no rule reads it. A `#!` line in `text` is the fallback."""
    path = PurePath(name.lower())
    if path.parent.name == "requirements" and path.suffix == ".txt":
        return "requirements"
    if path.suffix == ".inc" and path.stem.startswith("make"):
        return "commands"
    kind = next((kind for kind, names in _KINDS.items() if re.fullmatch(names, path.name, re.S)), None)
    if kind is None and (interpreter := re.match(r"#!.*\b(python|(?:ba|z|da)?sh\b)", text)):
        return "python" if interpreter[1] == "python" else "commands"
    return kind


def port(text: str, name: str, context: Context) -> Ported:
    """Apply the rules for a file called `name`, keeping its line endings."""
    lines = len(re.findall(r"\r\n?|\n", text))
    ending = next((end for end in ("\r\n", "\r") if lines and text.count(end) == lines), "\n")
    ported, aligned, findings = _apply_rules(text.replace(ending, "\n"), name, context)
    findings = sorted(dict.fromkeys(findings), key=lambda finding: finding.line)
    return Ported(ported.replace("\n", ending), aligned, findings)


def _apply_rules(text: str, name: str, context: Context) -> Ported:
    match kind := kind_of(name, text):
        case None:
            return Ported(text, text, [])
        case "c++":
            return port_cuda(text, name.lower(), context)
        case "cmake":
            return port_cmake(text, context)
        case "python":
            return port_python(text, context)
    ported, findings = port_lines(text, port_command if kind == "commands" else port_requirement, context)
    if ported.count("hipcc") > text.count("hipcc"):
        ported = make.add_hipcc_flags(ported, make.is_makefile(name), context)
    return Ported(ported, ported, findings)


def rewrite(text: str, name: str, arch: str = "gfx90a") -> str:
    """Return `text` ported by the rules alone, without compiling it.

    Args:
        text: The contents of a source, build file or script.
        name: Its file name, which selects the rules.
        arch: The AMD architecture that ported build commands compile for.
    """
    return port(text, name, _single_file_context(text, name, arch)).text


def review(text: str, name: str, arch: str = "gfx90a") -> list[Finding]:
    """Return the findings that `rewrite`, with the same arguments, leaves for a person, at the lines of `text`."""
    return port(text, name, _single_file_context(text, name, arch)).findings


def _single_file_context(text: str, name: str, arch: str) -> Context:
    arch = choose_arch(arch)
    return Context.of([text], arch) if kind_of(name) == "c++" else Context.of([], arch, [text])
