"""Read the -I, -D and -std flags of each source from the project's build files, without running them."""

import contextlib
import fnmatch
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from forge_lab.migration.rules.builds import cmake, make
from forge_lab.migration.rules.builds.nvcc import split_lists
from forge_lab.migration.toolchain import Flags

_COMPILER = r"(?:nvcc|hipcc|[gc]\+\+|g?cc|clang(?:\+\+)?|mpic\w+)(?:-\d+)?\"?\s"
_ON = ("ON", "TRUE", "YES", "1")


@dataclass
class _Step:
    """Options given in `folder`, and glob patterns for the sources that they apply to. No patterns means all."""

    sources: list[str]
    words: list[str]
    folder: str

    @cached_property
    def flags(self) -> Flags:
        return _parse(self.words, self.folder)


class BuildFlags:
    """The flags of every build file in a tree."""

    def __init__(self, scripts: Mapping[str, tuple[str, str]]) -> None:
        """Parse `scripts`, which maps each build file's path to its kind and text."""
        self._scripts = scripts
        self._steps = {name: list(self._read(name)) for name in scripts if not name.endswith(".cmake")}

    def of(self, source: str) -> Flags:
        """Return the flags for the file `source`, from the nearest build files above it."""
        kinds = {name: self._scripts[name][0] for name in self._steps}
        above = [name for name in kinds if source.startswith(posixpath.join(posixpath.dirname(name), ""))]
        above.sort(key=lambda name: (-name.count("/"), kinds[name] != "cmake", not make.is_makefile(name)))
        base = posixpath.basename(source)
        nearest = next((name for name in above if self._steps[name]), None)
        if nearest is None:
            return Flags()
        if kinds[nearest] in ("cmake", "python"):  # flags accumulate from the top folder down
            alike = [name for name in reversed(above) if kinds[name] == kinds[nearest]]
            steps = [step for name in alike for step in self._steps[name]]
            return Flags.merged(s.flags for s in steps if not s.sources or _matches(base, s.sources))
        steps = [step for name in above for step in self._steps[name]]
        named = (step for step in steps if base in step.sources)
        matched = (step for step in steps if _matches(base, step.sources))
        return (next(named, None) or next(matched, steps[0])).flags

    def _read(self, name: str) -> Iterator[_Step]:
        (kind, text), folder = self._scripts[name], posixpath.dirname(name)
        if kind == "cmake":
            yield from _cmake_steps(text, folder)
        elif kind == "python" and "Extension" in text:
            words = re.findall(r"""["'](-(?:[DI]|std=)[^"']+)["']""", text)
            for listed in re.findall(r"include_dirs\s*=\s*\[([^\]]*)", text):
                words += [f"-I{path}" for path in re.findall(r"""["']([^"']+)["']""", listed)]
            for listed in re.findall(r"define_macros\s*\+?=\s*\[([^\]]*)", text):
                pairs = re.findall(r"""\(\s*["'](\w+)["']\s*,\s*["']?([^"')]*)""", listed)
                words += [f"-D{macro}={'1' if value == 'None' else value}" for macro, value in pairs]
            yield _Step([], words, folder)
        elif kind == "commands":

            def included(path: str) -> str:
                return self._scripts.get(posixpath.normpath(posixpath.join(folder, path)), ("", ""))[1]

            for _, command in make.commands(text, make.is_makefile(name), included):
                words = _words(split_lists(command) if "nvcc" in command else command)
                paths = (word for word in words if "." in word and re.search(r"\.(?:c\w*|hip)$", word))
                sources = [posixpath.basename(path).replace("%", "*") for path in paths]
                if sources and re.search(_COMPILER, command):
                    yield _Step(sources, words, folder)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _words(text: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if re.search(r"""["'\\]""", text):  # shlex is slow
            return shlex.split(text)
    return text.split()


def _parse(words: list[str], folder: str) -> Flags:
    flags = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if option := re.fullmatch(r"(-I|-isystem|-D)(.*)", word):
            value = option[2] or following
            if option[1] != "-D":
                flags.append(Flags(include_dirs=(posixpath.normpath(posixpath.join(folder, value)),)))
            elif re.fullmatch(r"[A-Za-z_]\w*(?:=.*)?", value):
                flags.append(Flags(defines=(value,)))
        elif standard := re.fullmatch(r"--?std=(?:c|gnu)\+\+(\d\d)", word):
            flags.append(Flags(standard=standard[1]))
        elif word in ("-Xcompiler", "--compiler-options"):
            flags.append(_parse(re.split(r"[\s,]+", following), folder))
    return Flags.merged(flags)


def _cmake_steps(text: str, folder: str) -> Iterator[_Step]:
    """Yield the flags that a CMakeLists.txt in `folder` sets.

    A definition under an `if` counts only if the condition is a single variable, so that its default is known.
    """
    top = posixpath.relpath(".", folder or ".")
    variables = dict.fromkeys(["CMAKE_SOURCE_DIR", "PROJECT_SOURCE_DIR"], top)
    variables |= dict.fromkeys(["CMAKE_CURRENT_SOURCE_DIR", "CMAKE_CURRENT_LIST_DIR"], ".")
    variables |= dict.fromkeys(["CUDA_FOUND", "CUDAToolkit_FOUND", "CMAKE_CUDA_COMPILER", "UNIX"], "ON")
    sources: dict[str, list[str]] = {}
    branches: list[bool | None] = []  # whether each open `if` is taken, or None if unknown

    def value_of(reference: re.Match[str]) -> str:
        return variables.get(reference[1], "")

    for name, arguments, _, _ in cmake.commands(text):
        appends = re.match(r'(\w+) "?\$\{\1\}(?="?$|"?[\s;])', " ".join(arguments)) if name == "set" else None
        if appends:  # `set(A ${A} b)` need not read A again
            name, arguments = "list", ["APPEND", appends[1], appends.string[appends.end() :]]
        expanded = (re.sub(r"\$\{(\w+)\}", value_of, word) for word in arguments)
        plain = re.sub(r"\$<\$<COMPILE_LANGUAGE:\w+>:([^<>]*)>", r"\1", " ".join(expanded))[: make.LONGEST]
        words = [word for word in re.split(r'[\s;]+|(?<!\\)"', plain) if word and "$<" not in word]
        words = [word.replace('\\"', '"') for word in words]
        first = "".join(words[:1])
        rest = [word for word in words[1:] if word not in ("PRIVATE", "PUBLIC", "INTERFACE")]
        if name == "if":
            negated = first == "NOT"
            simple = len(words) == 1 + negated
            branches.append((variables.get(words[-1], "").upper() in _ON) != negated if simple else None)
        elif name in ("else", "elseif") and branches:
            taken = branches.pop()
            branches.append(False if taken else True if name == "else" and taken is False else None)
        elif name == "endif":
            branches = branches[:-1]
        elif False in branches:
            continue
        elif name in ("include_directories", "cuda_include_directories", "target_include_directories"):
            yield _Step([], [f"-I{word}" for word in (rest if "target" in name else words)], folder)
        elif None in branches:
            continue
        elif name == "project":
            variables |= {"PROJECT_SOURCE_DIR": ".", "PROJECT_NAME": first}
        elif name == "option":
            variables[first] = words[-1] if words else ""
        elif name in ("set", "list", "string", "file"):
            variable, values = (first, rest) if name == "set" else ("".join(rest[:1]), rest[1:])
            values = values[: values.index("CACHE")] if "CACHE" in values else values
            held = [variables.get(variable, "")] if first == "APPEND" else []
            variables[variable] = " ".join(held + values)[: make.LONGEST]
            if re.fullmatch(r"CMAKE_(?:CUDA|CXX)_FLAGS|CUDA_NVCC_FLAGS", variable):
                yield _Step([], values, folder)
            elif variable == "CMAKE_CUDA_STANDARD":
                yield _Step([], [f"-std=c++{variables[variable]}"], folder)
        elif name.endswith(("add_executable", "add_library")):
            sources[first] = [posixpath.basename(word) for word in rest if "." in word]
            yield _Step(sources[first], rest, folder)
        elif name.endswith(("_definitions", "compile_options")):
            private = "PRIVATE" in words and "PUBLIC" not in words
            values = rest if name.startswith("target") else words
            if "compile_definitions" in name:
                values = [f"-D{value.removeprefix('-D')}" for value in values]
            yield _Step(sources.get(first, []) if private else [], values, folder)
