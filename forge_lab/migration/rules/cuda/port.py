"""Apply all the C++ rules to one file, in order."""

import re
from typing import NamedTuple

from forge_lab.migration.report import Finding
from forge_lab.migration.rules.code import Code
from forge_lab.migration.rules.context import Context, Ported
from forge_lab.migration.rules.cuda import (
    arch_guards,
    divergence,
    hazards,
    names,
    overloads,
    prelude,
    ptx,
    warps,
)

DEVICE_SUFFIXES = (".cu", ".cuh", ".hip")
_DEVICE_CODE = r"\b__(?:global|device|host|shared|constant|managed)__\b|<\s*<\s*<|\b(?:thread|block)Idx\b"
_LANES = r"__shfl|__ballot|#\s*define.*\bwarpSize\b"
_BUILT_IN = r"\b(?:dim3|(?:make_)?(?:u?(?:char|short|int)|float|double)[234]|hip[A-Z]\w+)\b"
# A mask of 32 bits shows that a call was written for CUDA, whatever the file includes.
_CUDA_MASK = rf"{warps.SYNC_INTRINSICS}\s*\(\s*(?!~0[uU]?[lL]|0x[\da-fA-F]{{9}}|__ballot\b|__activemask)"
_ROCM_SWITCH = r"(?m)^[^\S\n]*#\s*(?:el)?if.*?\b(USE_ROCM|USE_HIP)\b"
# Headers that nvcc includes implicitly and hipcc does not, and the names that need each.
_IMPLICIT = {
    "limits": r"\b(?:U?(?:INT|LONG|LLONG|SHRT|CHAR)_M(?:AX|IN)|CHAR_BIT)\b",
    "ctype": r"\bto(?:upper|lower)\s*\(",
}


class PortedCode(NamedTuple):
    """Ported C++ with the input's line numbers, and the helpers and includes still to be added at its top."""

    text: str
    helpers: set[str]
    includes: list[str]
    needs_runtime: bool
    findings: list[Finding]


def port_cuda(text: str, name: str, context: Context) -> Ported:
    """Port a C++ file, and add the helpers, includes and macros that it needs at its top."""
    code = port_code(text, name, context)
    ported = code.text
    if code.helpers or code.needs_runtime:
        ported = prelude.add_prelude(ported, code.helpers, code.includes, not name.endswith(DEVICE_SUFFIXES))
    added = " ".join({h for _, h in Code(code.text).includes()} - {h for _, h in Code(text).includes()})
    if re.search(r"\b(?:hip[a-z]*|rccl)/", added) and not name.endswith(".cu"):
        ported = prelude.define_macro(ported, "__HIP_PLATFORM_AMD__", "hipcc defines it, and g++ does not")
    if "hipblas/" in added:
        ported = prelude.define_macro(ported, "HIPBLAS_V2", "before ROCm 7, this selects cuBLAS's types")
    # The rules skip such an #if as already ported, so make sure that its ROCm branch is compiled.
    if not name.endswith(".hip") and (name.endswith(DEVICE_SUFFIXES) or "__global__" in context.words):
        for switch in sorted(set(re.findall(_ROCM_SWITCH, Code(text).full_mask))):
            ported = prelude.define_macro(ported, switch, "selects the program's own arm for ROCm")
    return Ported(ported, code.text, code.findings)


def port_code(text: str, name: str, context: Context) -> PortedCode:
    """Apply the rules to `text`, which is the file `name` or some of its functions."""
    code = Code(text)
    included = [header for _, header in code.includes()]
    already_hip = name.endswith(".hip") or re.search(r'(?m)^[^\S\n]*#\s*include\s*[<"]hip/', text) is not None
    device = name.endswith(DEVICE_SUFFIXES) or code.has(_DEVICE_CODE)
    keeps_64_lanes = already_hip and (not code.has(_CUDA_MASK) or code.has(r"0x[fF]{16}|\b__popcll\b"))

    helpers = {f"forge_{helper}" for helper in names.port_includes(code, context)}
    names.rename(code, context)
    arch_guards.port_guards(code)
    ptx.port_ptx(code)
    if keeps_64_lanes:
        hazards.check_wavefronts(code)
    elif device or code.text != text or "__global__" in context.words or code.has(_LANES):
        divergence.check(code, context)
        warps.port_warps(code)
    if not already_hip or code.text != text or not keeps_64_lanes:
        overloads.port_overloads(code, context)
    if not keeps_64_lanes or code.text != text:
        prelude.use_helpers(code, context.defined)
    if device or code.text != text:
        hazards.check(code, context)

    uses_groups = code.has(r"\bcg::|\bcooperative_groups\b|tiled_partition")
    groups = uses_groups and not already_hip and names.needs_groups_helper(context)
    helpers |= prelude.named_helpers(code, groups or "forge_groups" in helpers)
    if not already_hip and context.uses_bfloat16:
        helpers |= prelude.bfloat16_helpers(code, context.defined)
    if not already_hip and (device or code.has(_DEVICE_CODE)) and overloads.needs_min_max(code):
        helpers.add("forge_min_max")
    # A header that calls the runtime without including it also relies on nvcc's implicit include.
    includes_hip = any("hip/" in header for _, header in code.includes())
    counts_on_nvcc = device or (code.text != text and not includes_hip)
    implicit = not already_hip and (code.has(_DEVICE_CODE) or (counts_on_nvcc and code.has(_BUILT_IN)))
    lines = [
        f"#include <{header}.h>"
        for header, use in _IMPLICIT.items()
        if implicit and code.has(use) and not {f"{header}.h", f"c{header}"}.intersection(included)
    ]
    return PortedCode(code.text, helpers, lines, implicit, code.findings)
