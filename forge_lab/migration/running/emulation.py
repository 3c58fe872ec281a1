"""Compile HIP for the CPU, with g++ and the headers in `wavefront`, to emulate 64-lane wavefronts.

The source is rewritten first: launches become calls, dynamic shared memory becomes a pointer, and device loops
count their iterations, so that the scheduler knows which lanes are at the same point in the program.
"""

import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from forge_lab.migration import toolchain
from forge_lab.migration.rules.code import Code
from forge_lab.migration.rules.cuda import half_functions, prelude
from forge_lab.migration.tree import File

UNSUPPORTED = "The emulation has no"  # the start of a message from wavefront/hip/hip_runtime.h
_SOURCES = Path(__file__).with_name("wavefront")
# The scheduler orders lanes by code address. Without optimization, that is source order.
_FLAGS = ["-O0", "-w", "-fno-omit-frame-pointer", "-U_FORTIFY_SOURCE", "-ffp-contract=off"]
# ThreadSanitizer's hooks, without its library, synchronize the lanes at each volatile access.
_VOLATILE_HOOKS = [
    "-fsanitize=thread",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
]
_ALIASES = ("hip_runtime_api", "hip_vector_types", "library_types", "device_functions", "hip_common")


def scheduler(scratch: Path) -> Path:
    """Compile wavefront/scheduler.cpp into `scratch` if it is not there yet, and return the object file."""
    path = scratch / "scheduler.o"
    if not path.exists():
        flags = [*_FLAGS, "-O1", "-fno-inline-functions", "-fno-optimize-sibling-calls", "-std=c++17"]
        toolchain.run(["g++", *flags, "-c", _SOURCES / "scheduler.cpp", "-o", path], scratch)
    return path


def compile_unit(unit: File, texts: Mapping[str, str], port: Path, target: Path) -> str:
    """Compile `unit` into the object file `target`, and return g++'s output.

    Args:
        unit: The source.
        texts: Its text and those of its headers, by their names in the port.
        port: A folder that holds the port, for the includes that are not among `texts`.
        target: The object file to write. It is created only if the source compiles.
    """
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        tree, headers = Path(scratch, "port"), Path(scratch, "include")
        shutil.copytree(port, tree, symlinks=True)
        for name, text in texts.items():
            (tree / name).write_bytes(translate(text).encode(errors="surrogateescape"))
        (headers / "hip").mkdir(parents=True)
        for name in _ALIASES:
            (headers / f"hip/{name}.h").write_text("#include <hip/hip_runtime.h>\n")
        groups = prelude.add_prelude("#pragma once\n#include <hip/hip_runtime.h>\n", ["forge_grid_groups"])
        (headers / "hip/hip_cooperative_groups.h").write_text(groups)
        folders = [headers, _SOURCES, *(tree / path for path in unit.include_folders())]
        flags = [*_FLAGS, *(f"-I{folder}" for folder in folders)]
        flags += [f"-D{define}" for define in unit.flags.defines]
        if unit.output.endswith(".c"):
            flags += ["-x", "c"]
        else:
            flags += ["-x", "c++", f"-std=gnu++{max(unit.flags.standard or '17', '17')}", "-fpermissive"]
        if unit.output.endswith(".hip") or any("__global__" in text for text in texts.values()):
            flags += ["-D__HIPCC__", "-D__HIP_DEVICE_COMPILE__=1", "-include", "hip/hip_runtime.h"]
            flags += _VOLATILE_HOOKS * any(Code(text).has(r"\bvolatile\b") for text in texts.values())
        return toolchain.run(["g++", *flags, "-c", f"./{unit.output}", "-o", target], tree)[1]


def translate(text: str) -> str:
    """Rewrite the HIP source `text` as the C++ that the emulation's headers expect."""
    if overloads := set(filter(None, map(half_functions.overload, Code(text).words()))):
        text = prelude.add_prelude(text, overloads)
    code = Code(text)
    code.mask = code.full_mask
    code.sub(r"\bstatic\s+(?=(?:volatile\s+)?__shared__)|(?<=__shared__)\s+static\b", "")
    dynamic = r"\b(?:extern\s+((?:\w+\s+)?)__shared__|__shared__\s+extern)\b([^;]*?)(\w+)\s*\[\s*\]([^;]*);"
    for shared in code.find(dynamic):
        qualifier, kind, name, sizes = shared.groups("")
        kind = re.sub(r"\b(?:__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)", "", qualifier + kind)
        kind = " ".join(kind.split())
        pointer = f"static {kind} (*{name}){sizes} = ({kind} (*){sizes})emulation::dynamic_shared;"
        code.replace(shared.span(), pointer)
    for launch in code.find(r"(?<!operator)<<<([^;]*?)>>>[\s\\]*\("):
        _rewrite_launch(code, launch)
    _count_iterations(code)
    code.commit()
    return code.text


def _rewrite_launch(code: Code, launch: re.Match[str]) -> None:
    """Rewrite `kernel<<<...>>>(...)` as a call of `emulation::launch` with a lambda.

    Arguments are captured, so they are evaluated once, as on a GPU. Literals stay inline, so 0 can still be a
    pointer.
    """
    start = code.skip_back(launch.start(), " \t\r\n\\")
    while start and code.mask[start - 1] in ">)]":  # back over template arguments, an index or parentheses
        depth = 0
        while start and (depth := depth + (code.mask[start - 1] in ">)]") - (code.mask[start - 1] in "<([")):
            start -= 1
        start = max(start - 1, 0)
        if code.mask[start] == "(":
            break
        start = code.skip_back(start)
    if code.mask[start] != "(":
        name = re.search(r"(?:\w|::|\s*##\s*|\.|->)*$", code.mask[max(start - 300, 0) : start])
        start -= len(name[0]) if name else 0
    end = code.closing(launch.end() - 1)
    captures, passed = ["&"], []
    for index, span in enumerate(code.split((launch.end(), end))):
        inline = re.fullmatch(r"\d\w*|[A-Z_][A-Z_\d]*|nullptr|\{.*|.*\.\.\.", code[span])
        captures += [] if inline else [f"argument_{index} = ({code[span]})"]
        passed.append(code[span] if inline else f"argument_{index}")
    call = f"[{', '.join(captures)}]() mutable {{ {code[start, launch.start()]}({', '.join(passed)}); }}"
    code.replace((start, end + 1), f"emulation::launch({call}, {code[launch.span(1)]})")


def _count_iterations(code: Code) -> None:
    """Add an iteration counter to each loop in a device function or a macro."""
    device = (f for f in code.functions if f.device or code.has("__device__", f.body))
    if not (spans := [function.body for function in device if not code.has("constexpr", function.head)]):
        return
    spans += [body for _, body in code.macros]
    loops = {m.start(): m for span in spans for m in code.find(r"\b(?:do\b|(?:for|while)\s*\()", span)}
    for loop in [loop for loop in loops.values() if loop[0] == "do"]:
        if tail := code.at(code.statement_end(loop.end()), r"[\s\\]*(?=while\b)"):
            loops.pop(tail.end(), None)
            if code.at(tail.end(), r"while\s*\(\s*(?:0|false)\s*\)"):
                del loops[loop.start()]
    for start, loop in loops.items():
        code.insert(start, "if (emulation::Loop emulated_loop; false) {} else ")
        body = loop.end() if loop[0] == "do" else code.closing(loop.end() - 1) + 1
        code.insert(body, " if (emulated_loop.next()) {} else ")
