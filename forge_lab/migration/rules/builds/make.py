"""Work out the commands that a Makefile or shell script would run, and add the flags that hipcc needs.

Nothing is executed. Variables, simple conditionals and make's commonest functions are evaluated as text.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping

from forge_lab.migration.rules.builds.commands import COMMAND_START, split_comment
from forge_lab.migration.rules.builds.nvcc import links_device_code
from forge_lab.migration.rules.code import any_of
from forge_lab.migration.rules.context import Context

UNKNOWN = "0"  # stands for the output of $(shell ...), since it is valid in a number, a string and a name
LONGEST = 100_000  # characters of one expansion
_ASSIGNMENT = re.compile(r"\s*(?:(?:export|override|local|ENV)\s+)*([\w.-]+)\s*([:?+!]*)=\s*(.*)", re.S)
_SOURCE, _OBJECT = r"\.(?:hip|cpp|cc|cxx|c)(?!\S)", r"\.(?:o|a|so)(?!\S)"


def is_makefile(name: str) -> bool:
    return bool(re.search(r"(?i)(?:^|/)(?:(?:gnu)?makefile[^/]*|make\.\w+|[^/]*\.(?:mk|mak|make))$", name))


def commands(
    text: str, makefile: bool, read: Callable[[str], str] = lambda name: ""
) -> list[tuple[int, str]]:
    """Return a Makefile's recipes, or a script's lines, expanded and numbered from 0. `read` loads an include."""
    variables = {"CURDIR": ".", "PWD": ".", "CC": "cc", "CXX": "g++"}
    found: list[tuple[int, str, dict[str, str]]] = []
    automatic: dict[str, str] = {}
    specific: dict[str, dict[str, str]] = {}
    for number, line in _active_lines(text, variables, read):
        if makefile and line.startswith("\t") and automatic:
            found.append((number, line, automatic))
        elif (assignment := _ASSIGNMENT.fullmatch(line)) and (makefile or _only_assigns(assignment[3])):
            name, kind, value = assignment.groups()
            if kind == ":" or not makefile:
                value = _expand(value if makefile else _braced(value).strip("\"' "), variables)
            if kind != "?" or name not in variables:
                variables[name] = (
                    f"{variables.get(name, '')} {value}"[:LONGEST] if kind == "+" else value.strip()
                )
        elif not makefile:
            found.append((number, _expand(_braced(line), variables), {}))
        elif ":" in (rule := _expand(line, variables)):
            targets, *_, needed = rule.split(":")
            if own := _ASSIGNMENT.fullmatch(needed):  # a target-specific variable
                for target in targets.split():
                    held = specific.setdefault(target, {})
                    held[own[1]] = f"{held.get(own[1], variables.get(own[1], '')) * (own[2] == '+')} {own[3]}"
                continue
            if suffixes := re.fullmatch(r"(\.\w+)(\.\w+)\s*", targets):
                targets, needed = f"%{suffixes[2]}", f"%{suffixes[1]}"
            automatic = {"@": targets, "^": needed, "+": needed, "<": "".join(needed.split()[:1]), "*": "%"}
    return [
        (number, _expand(line, ChainMap(own, specific.get(own.get("@", "").strip(), {}), variables)))
        for number, line, own in found
    ]


def add_hipcc_flags(text: str, makefile: bool, context: Context) -> str:
    """Add to each hipcc call the flags for nvcc's defaults: an architecture, C++17 and device linking."""
    compiles = [(row, line) for row, line in commands(text, makefile) if re.search(r"\bhipcc\s", line)]
    flags = {"--offload-arch": f"--offload-arch={context.arch}"}
    if not any(re.search(r"\.c(?!\S)", command) for _, command in compiles):  # C refuses a C++ standard
        flags["-std"] = "-std=c++17"
    if links_device_code(context) or "-fgpu-rdc" in text:
        flags["-fgpu-rdc"] = "-fgpu-rdc"
    # A Makefile's `NVCC = hipcc` takes the flags itself. Any other such variable gets them where it is used.
    assignments = re.findall(r"(?m)^[ \t]*(?:export\s+)?(\w+)\s*[:?]?=(.*\bhipcc\b.*)", text)
    names = [name for name, value in assignments if not (makefile and value.lstrip().startswith("hipcc"))]
    program = rf'hipcc|"?\$[({{]?{any_of(names)}\b[)}}]?"?'
    start = rf"{COMMAND_START}|^\s*(?:export\s+)?\w+\s*[:?]?=\s*(?=hipcc)" if makefile else COMMAND_START
    call = re.compile(rf"(?:{start})(?:{program})(?=\s|$)(?!\s*(?:--version|-V|--help|-h)\b)")
    lines = text.split("\n")
    mixed = {
        row
        for row, command in compiles
        if " -c" not in command
        and (source := re.search(_SOURCE, command))
        and re.compile(rf"(?<!-o)\s\S*{_OBJECT}").search(command, source.end())
    }
    for number, whole in _logical_lines(text):
        if number in mixed:
            # hipcc treats every file after a source as source. These flags make Clang use the suffix.
            lines[number] = re.sub(r"^[\s@-]*\S+", r"\g<0> -x hip -x none", lines[number], count=1)
        missing = "".join(f" {flag}" for sign, flag in flags.items() if sign not in whole)
        for row in range(number, number + whole.count("\n") + 1):
            code, comment = split_comment(lines[row])
            new_command = row == number or re.search(r"(?:[;|&]|\b(?:do|then))\s*\\\s*$", lines[row - 1])
            if new_command or "&&" in code:
                lines[row] = call.sub(rf"\g<0>{missing}", code) + comment
    return "\n".join(lines)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    number = 0
    for line in re.split(r"(?<!\\)\n", text):
        yield number, line
        number += line.count("\n") + 1


def _active_lines(
    text: str, variables: dict[str, str], read: Callable[[str], str], depth: int = 0
) -> Iterator[tuple[int, str]]:
    """Yield the numbered logical lines in active branches of make's conditionals, with includes expanded."""
    branches: list[tuple[bool, bool]] = []  # for each open conditional: (active now, any branch taken)
    for number, whole in _logical_lines(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))):
        line = split_comment(whole.replace("\\\n", " "))[0].rstrip()
        if test := re.match(r"\s*(?:(else)\b\s*)?(?:if(n?)(eq|def)\b(.*))?$", line):
            if not line:
                continue
            otherwise, negated, kind, operands = test.groups()
            passes = kind and _condition_holds(kind, _expand(operands, variables), variables)
            holds = not kind or passes != bool(negated)
            taken = bool(otherwise and branches and branches.pop()[1])
            branches.append((holds and not taken, holds or taken))
        elif line.strip() == "endif":
            branches = branches[:-1]
        elif all(active for active, _ in branches):
            if (included := re.match(r" *-?include\s+(.*)", line)) and depth < 4:
                for name in _expand(included[1], variables).split():
                    yield from ((-1, row) for _, row in _active_lines(read(name), variables, read, depth + 1))
            else:
                yield number, line


def _condition_holds(kind: str, operands: str, variables: dict[str, str]) -> bool:
    if kind == "def":
        return bool(variables.get(operands.strip()))
    left, _, right = operands.strip().removeprefix("(").removesuffix(")").replace('" "', ",").partition(",")
    return left.strip("\"' ") == right.strip("\"' ")


def _only_assigns(value: str) -> bool:
    return not re.sub(r"""^(?:"[^"]*"|'[^']*'|\$\([^)]*\)|[^\s"'])*""", "", value, count=1).strip()


def _braced(line: str) -> str:
    return re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", line)


def _expand(text: str, variables: Mapping[str, str], outer: tuple[str, ...] = ()) -> str:
    """Expand the variables and function calls in `text`, as make would. It is the value of the variables `outer`."""

    def value(match: re.Match[str]) -> str:
        inside = match[1] or match[2] or match[3] or ""
        function, _, arguments = inside.partition(" ")
        if arguments:
            return _call_make_function(function, arguments)
        name, _, change = inside.partition(":")
        deeper = name not in outer and len(outer) < 8
        held = _expand(variables.get(name, ""), variables, (*outer, name)) if deeper else ""
        if "=" in change:  # a substitution reference, as in $(SOURCES:.cu=.o)
            return _call_make_function("patsubst", f"{change.replace('=', ',', 1)},{held}")
        return held

    if "$" not in text:
        return text[:LONGEST]
    # The body of a foreach is written out for each word before its references are expanded.
    text = re.sub(
        r"\$\(foreach +(\w+) *,((?:[^(),]|\([^()]*\))*),((?:[^()]|\([^()]*\))*)\)",
        lambda loop: " ".join(
            loop[3].replace(f"$({loop[1]})", word).replace(f"${loop[1]}", word)
            for word in _expand(loop[2], variables, outer).split()
        ),
        text,
    )
    count = 1
    while count and "$" in text and len(text) < LONGEST:  # innermost first
        text, count = re.subn(r"\$(?:\(([^()$]*)\)|\{([^{}$]*)\}|([@<^+*]))", value, text)
    return text[:LONGEST].replace("$", "")


def _call_make_function(function: str, arguments: str) -> str:
    *given, words = arguments.split(",", {"patsubst": 2, "subst": 2, "addprefix": 1}.get(function, 0))
    if function == "shell":
        if program := re.match(r"\s*(?:which|command +-v) +(nvcc|hipcc)\b", words):
            return program[1]
        return {"pwd": ".", "uname": "Linux", "uname -s": "Linux"}.get(words.strip(), UNKNOWN)
    if function == "addprefix" and given:
        return " ".join(given[0].strip() + word for word in words.split())
    if len(given) == 2 and given[0].strip() == "%":
        return " ".join(given[1].strip().replace("%", word, 1) for word in words.split())
    if len(given) == 2:
        old, new = (part.strip().rpartition("%")[2] for part in given)
        return words.replace(old, new) if old else words
    return words.strip() if function in ("strip", "wildcard", "sort", "abspath", "realpath") else ""
