"""Fixes that are applied only after a compiler error, because they depend on types or on the HIP release."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from forge_lab.migration.report import Diagnostic
from forge_lab.migration.rules.code import Code, any_of
from forge_lab.migration.rules.cuda.names import default_hip_name
from forge_lab.migration.rules.cuda.prelude import add_prelude
from forge_lab.migration.toolchain import Verdict

_SHARED_CONSTRUCTOR = "initialization is not supported for __shared__"
# An error message, and the helper that fixes it.
_HELPERS = {
    r"'__ldg'": "forge_any_ldg",
    r"'__shfl(?:_up|_down|_xor)?'": "forge_any_shfl",
    r"'(?:rsqrtf?|normcdff?)'": "forge_host_math",
    r"call to 'atomicM(?:in|ax)'": "forge_wide_atomics",
    r"call to 'atomicAdd'": "forge_half_atomics",
    r"call to 'm(?:in|ax)'": "forge_min_max",
    r"call to 'sincos'": "forge_float_sincos",
    r"call to 'atomicCAS'": "forge_short_swap",
    r"identifier 'saturate'": "forge_unit_clamp",
    _SHARED_CONSTRUCTOR: "forge_unconstructed",
    r"'hipStreamLegacy'": "forge_legacy_stream",
    r"named '(?:deviceOverlap|asyncEngineCount|unifiedAddressing|regsPerMultiprocessor)'": "forge_properties",
    r"'atomic(?:Inc|Dec)_system'": "forge_system_atomics",
    r"call to 'hipMem(?:Advise|PrefetchAsync)'|'hipMemLocationTypeHost'": "forge_locations",
}
# Warnings that Clang treats as errors and nvcc accepts. Both compilers give the code the same meaning.
_TOLERATED = re.compile(
    r"\[-W(c\+\+11-narrowing[\w-]*|register|reserved-user-defined-literal|dynamic-exception-spec|enum-constexpr-conversion)\]"
)
# Headers that nvcc or the host compiler includes implicitly, and the names that need each.
_STANDARD_HEADERS = {
    "algorithm": "sort|fill|copy|generate|max_element|min_element|reverse|find",
    "limits": "numeric_limits",
    "string": "string|to_string|stoi",
    "cfloat": r"(?:FLT|DBL)_(?:MAX|MIN|EPSILON)",
    "climits": r"U?(?:INT|LONG|LLONG|SHRT|CHAR)_M(?:AX|IN)",
    "cctype": "isdigit|isalpha|isspace|toupper|tolower",
    "cstdio": "f?printf|snprintf|stderr",
    "cstring": "mem(?:cpy|set|cmp)|str(?:len|cmp|cpy|cat)",
    "cstdlib": "malloc|exit|s?rand|ato[if]",
    "cstdint": r"u?int\d+_t",
    "cassert": "assert",
    "ctime": "time|clock_t",
    "stdexcept": "runtime_error|invalid_argument",
    "hip/hip_fp16.h": "half2?|__half2?|__float2half|__half2float",
}
# (error message, pattern on the error's line, replacement)
_LINE_FIXES = [
    (  # HIP never returns this error, or returns it under a name that an earlier label has
        r"undeclared identifier '(?:hip|cuda)Error|duplicate case value.*'hipError",
        r"(?<!/\* )\bcase\s+(?:hip|cuda)Error\w+\s*:",
        r"/* \g<0> not in HIP */",
    ),
    (  # a structure that begins with a vector, or a vector that is assigned to
        r"from '\w+' to .*HIP_vector_type|constructor is explicit|no viable overloaded '='",
        r"(=\s*(?:\{\s*)*\{)\s*0\.?0*[fF]?\s*(?=\})",
        r"\1",
    ),
    (r"type specifier is required|requires a type specifier", r"^(\s*)main\s*\(", r"\1int main("),
    (r"loop to follow '#pragma unroll'", r"^(\s*)(#\s*pragma\s+unroll)", r"\1// Not on a loop: \2"),
    (
        r"variable-sized object may not be initialized",
        r"\b(\w+)((?:\s*\[[^\]]+\])+)\s*=\s*\{\s*(?:0\.?0*f?)?\s*\}\s*;",
        r"\1\2; __builtin_memset(\1, 0, sizeof \1);",
    ),
]
_LIBRARY = re.compile(
    r"'((hip(?:blaslt|blas|rand|fft|sparselt|sparse|solver|cub)?|thrust|rccl|roctracer|rocrand|omp|mpi)"
    r"(?:/[^']*|\.h))' file not found"
)
# Patterns that show a library is used, where its own name does not.
_USED_AS = {"rccl": "nccl", "roctracer": "roctx|nvtx", "hip": "hip_fp8|hipGL|hipGraphicsGL|hiprtc"}
_USED_AS |= {"rocrand": "mtgp", "omp": r"\bomp_", "mpi": r"\bMPI_", "hipblaslt": r"blasLt"}
_CLANG_FIX_IT = re.compile(
    r'^fix-it:"([^"]+)":\{(\d+):(\d+)-\2:\3\}:"(typename |template |this->|template<> )"', re.M
)
_MISMATCH = re.compile(
    r"out-of-line definition of '([^']+)' does not match|function '([^']+)' cannot overload"
)
_ROCM_SWITCH = r"(?m)^[^\S\n]*#\s*(?:el)?if.*\b(USE_ROCM|USE_HIP|__HIP_PLATFORM_AMD__)\b"
_SPACES = ("__host__", "__device__", "__global__")


def missing_library(message: str) -> str | None:
    """Return the library header that the error `message` reports as missing, or None."""
    match = _LIBRARY.search(message)
    return match[1] if match else None


def fix_errors(files: Mapping[str, str], name: str, verdict: Verdict) -> dict[str, str]:
    """Apply the fixes that match the errors in `verdict`, and return the texts that changed.

    `files` maps names to texts, for the compiled file `name` and everything that it includes.
    """
    errors = "\n".join(diagnostic.message for diagnostic in verdict.diagnostics)
    texts = dict(files)
    fix_its = sorted(set(_CLANG_FIX_IT.findall(verdict.output)), key=lambda fix: -int(fix[2]))
    for file in {fix[0] for fix in fix_its}.intersection(texts):
        rows = texts[file].encode(errors="surrogateescape").split(b"\n")
        for _, line, column, word in (fix for fix in fix_its if fix[0] == file):
            row, at = rows[int(line) - 1], int(column) - 1
            rows[int(line) - 1] = row[:at] + word.encode() + row[at:]
        texts[file] = b"\n".join(rows).decode(errors="surrogateescape")
    placed = [error for error in verdict.diagnostics if error.file in texts and error.line]
    for file in {error.file for error in placed}:
        own = [error for error in placed if error.file == file]
        texts[file] = _fix_expressions(_fix_lines(texts[file], own), own)
    texts |= _unify_execution_spaces(texts, placed)
    if re.search(r"non-scalar arg to printf|__HIP_Coordinates", verdict.output):
        texts = {file: _cast_thread_indices(text) for file, text in texts.items()}
    if library := _LIBRARY.search(errors):
        used = rf"(?i){_USED_AS.get(library[2], library[2])}"
        if not any(Code(text).has(used) for text in texts.values()):
            texts = {file: _make_include_optional(text, library[1]) for file, text in texts.items()}
    helpers = [helper for error, helper in _HELPERS.items() if re.search(error, errors)]
    tolerated = sorted(set(_TOLERATED.findall(errors)))
    lines = [f'#pragma clang diagnostic ignored "-W{warning}"' for warning in tolerated]
    if "identifier '__syncwarp'" in errors:  # in code that was written for a newer HIP
        helpers.append("forge_syncwarp")
        lines.append("#define __syncwarp forge_syncwarp")
    for header, words in _STANDARD_HEADERS.items():
        if re.search(rf"(?:undeclared identifier|named|type name) '(?:{words})'", errors):
            lines.append(f"#include <{header}>")
    # The project's own #if branch for ROCm is compiled only if its macro is defined first.
    if "file not found" in errors or "identifier 'cuda" in errors:
        switches = set(re.findall(_ROCM_SWITCH, "\n".join(texts.values())))
        switches -= set(re.findall(r"#define (\w+) 1", texts[name]))
        lines += [f"#ifndef {switch}\n#define {switch} 1\n#endif" for switch in sorted(switches)]
    if (helpers or lines) and not name.endswith(".c"):
        crlf = "\r\n" in texts[name] and not re.search(r"(?<!\r)\n", texts[name])
        fixed = add_prelude(texts[name].replace("\r\n", "\n") if crlf else texts[name], helpers, lines)
        texts[name] = fixed.replace("\n", "\r\n") if crlf else fixed
    return {file: text for file, text in texts.items() if text != files[file]}


def _fix_lines(text: str, errors: list[Diagnostic]) -> str:
    """Return `text` with `_LINE_FIXES` applied at its `errors`."""
    rows = text.split("\n")
    for error in errors:
        for _, old, new in [fix for fix in _LINE_FIXES if re.search(fix[0], error.message)][:1]:
            # An error about a pragma is reported at the statement below it.
            first = max(error.line - 4, 0) if "pragma" in old else error.line - 1
            for row in reversed(range(first, min(error.line, len(rows)))):
                if len(re.findall(old, rows[row])) == 1:
                    rows[row] = re.sub(old, new, rows[row])
                    break
    return "\n".join(rows)


def _fix_expressions(text: str, errors: list[Diagnostic]) -> str:
    """Return `text` with the names, types and declarations fixed that its `errors` point at."""

    def matching(pattern: str) -> list[tuple[int, re.Match[str]]]:
        return [(error.line, match) for error in errors if (match := re.search(pattern, error.message))]

    code = Code(text)
    # A HIP that is newer than names.txt may have the name. Clang's suggestion shows that it is declared.
    guesses = matching(r"(?:identifier|name) '((?:cu|CU)\w+)'; did you mean '(\w+)'")
    for use in code.find(rf"\b{any_of(m[1] for _, m in guesses if default_hip_name(m[1]) == m[2])}\b"):
        code.replace(use.span(), default_hip_name(use[0]))
    code.commit()
    untyped = matching(r"missing 'typename' prior to dependent type name '.*::(\w+)'")
    dependent, members = {(line, m[1]) for line, m in untyped}, any_of(m[1] for _, m in untyped)
    qualified = rf"(?<!typename )(?<![\w:])(?:\w+(?:<[^;()]*?>)?::)+({members})\b"
    for use in code.find(qualified) if dependent else ():
        if (code.line(use.start()), use[1]) in dependent:
            code.insert(use.start(), "typename ")
    converted = dict(matching(r"__(?:HIP_Coordinates<\w+>|hip_builtin_\w+)' to '(?:const )?uint3"))
    for use in code.find(r"\b(?:threadIdx|blockIdx|blockDim|gridDim)\b(?!\s*\.)"):
        if code.line(use.start()) in converted and code.has(r"\buint3\b", code.statement(use.start())):
            code.replace(use.span(), "make_uint3({0}.x, {0}.y, {0}.z)".format(use[0]))
    code.commit()
    _shared_as_raw_bytes(code, {line for line, _ in matching(_SHARED_CONSTRUCTOR)})
    return code.text


def _shared_as_raw_bytes(code: Code, lines: set[int]) -> None:
    """Redeclare the `__shared__` objects at `lines` as raw bytes plus a reference.

    nvcc accepts a shared variable with a constructor and never runs the constructor. Clang rejects it.
    """
    copying = {code.function_at(capture.start()) for capture in code.find(r"\[\s*=")}
    names = r"\w+\s*(?:\[[^\];]+\]\s*)*"
    declaration = rf"(?:\bstatic\s+)?\b__shared__\s+([\w:]+(?:\s*<[^;]*>)?)\s+({names}(?:,\s*{names})*);"
    for match in code.find(declaration):
        function = code.function_at(match.start())
        here = lines.intersection(range(code.line(match.start()), code.line(match.end() - 1) + 1))
        if not here or not function or match[1].startswith("forge_") or function in copying:
            continue  # a [=] lambda would copy the object through the reference
        parts = [re.split(r"(?=\[)|$", code[part], maxsplit=1) for part in code.split(match.span(2))]
        declared = (
            f"__shared__ forge_unconstructed<{code[match.span(1)]}{sizes}> forge_{name.strip()}_bytes; "
            f"auto& {name.strip()} = forge_{name.strip()}_bytes.value();"
            for name, sizes in parts
        )
        code.replace(match.span(), " ".join(declared))
    code.commit()


def _make_include_optional(text: str, header: str) -> str:
    """Guard the include of an unused library with `__has_include`, so that it need not be installed."""
    include = rf'(?m)^[ \t]*#[ \t]*include[ \t]*[<"]{re.escape(header)}[>"][ \t]*(?://[^\r\n]*)?(\r?\n)'
    return re.sub(include, rf"#if __has_include(<{header}>)  // nothing from it is used\1\g<0>#endif\1", text)


def _cast_thread_indices(text: str) -> str:
    """Cast `threadIdx.x` and the like to unsigned. In HIP 5 they are objects, which break `printf` and `auto`."""
    code = Code(text)
    index = r"(?:threadIdx|blockIdx|blockDim|gridDim)\.[xyz]"
    for use in code.find(rf"(?:[(,?:]|\bauto\b[\s\w]+=)[\s\\]*({index})(?=\s*[,);:])"):
        code.insert(use.start(1), "(unsigned)")
    code.commit()
    return code.text


@dataclass(frozen=True)
class _Declaration:
    file: str
    name: str
    start: int  # of its name, including any `Class::` prefix
    signature: tuple[str, int]  # its class, and the number of its parameters
    spaces: frozenset[str]


def _unify_execution_spaces(files: Mapping[str, str], errors: list[Diagnostic]) -> dict[str, str]:
    """Put the same `__host__` and `__device__` on every declaration of the functions that `errors` name.

    nvcc merges the execution spaces of all declarations, but Clang requires them to match. Returns the new texts.
    Line numbers do not change.
    """
    mismatches = ((error, _MISMATCH.search(error.message)) for error in errors)
    blamed = {(e.file, e.line, (m[1] or m[2]).partition("<")[0]) for e, m in mismatches if m}
    codes = {file: Code(text) for file, text in files.items() if blamed}
    names, functions, at_place = any_of(name for _, _, name in blamed), defaultdict(list), defaultdict(set)
    for file, code in codes.items():
        for one in _declarations(file, code, names):
            functions[one.name, one.signature].append(one)
            at_place[file, code.line(one.start), one.name].add((one.name, one.signature))
    for function in {key for place in blamed if len(at_place[place]) == 1 for key in at_place[place]}:
        spaces = {space for one in functions[function] for space in one.spaces}
        for one in functions[function] if "__global__" not in spaces or len(spaces) == 1 else ():
            codes[one.file].insert(one.start, "".join(f"{s} " for s in _SPACES if s in spaces - one.spaces))
    for code in codes.values():
        code.commit()
    return {file: code.text for file, code in codes.items()}


def _declarations(file: str, code: Code, names: str) -> Iterator[_Declaration]:
    heads = code.find(r"\b(?:struct|class)\s+(\w+)\b(?!\s*[,>=])[^;(){}]*\{")
    classes = {head.end() - 1: head[1] for head in heads}
    matches = list(code.find(rf"(?<![\w~:.])(?:(\w+)(?:<[^;(){{}}<>]*>)?::)?({names})\s*\("))
    blocks = code.enclosing((match.start() for match in matches), "{")
    for match in matches:
        start, function = match.start(), code.function_at(match.start())
        before = code.mask[code.statement(start)[0] : start]
        called = (function and start > function.body[0]) or re.search(r"[=(,]\s*$|#\s*define\b.*$", before)
        if not called:
            owner = classes.get(blocks[start][0], "") if start in blocks else ""
            parameters = [code[part] for part in code.split((match.end(), code.closing(match.end() - 1)))]
            signature = match[1] or owner, len(parameters) - (parameters == ["void"])
            yield _Declaration(file, match[2], start, signature, frozenset(s for s in _SPACES if s in before))
