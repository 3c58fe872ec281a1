"""Rules that only the compiler can call for, since they depend on types or on the release of HIP."""

import re
from collections.abc import Mapping

from forge_lab.migration.code import Code
from forge_lab.migration.compiler import Verdict
from forge_lab.migration.cuda.names import regular
from forge_lab.migration.cuda.prelude import add_prelude
from forge_lab.migration.cuda.spaces import agree_on_spaces
from forge_lab.migration.report import Diagnostic

_CONSTRUCTED = "initialization is not supported for __shared__"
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
    _CONSTRUCTED: "forge_unconstructed",
    r"'hipStreamLegacy'": "forge_legacy_stream",
    r"named '(?:deviceOverlap|asyncEngineCount|unifiedAddressing|regsPerMultiprocessor)'": "forge_properties",
    r"'atomic(?:Inc|Dec)_system'": "forge_system_atomics",
    r"call to 'hipMem(?:Advise|PrefetchAsync)'|'hipMemLocationTypeHost'": "forge_locations",
}
# What nvcc lets pass and Clang stops at, though both give it the same meaning.
_TOLERATED = re.compile(
    r"\[-W(c\+\+11-narrowing[\w-]*|register|reserved-user-defined-literal|dynamic-exception-spec|enum-constexpr-conversion)\]"
)
# Standard headers that come with CUDA's, or with the host compiler's.
_STANDARD = {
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
# An error, what is on its line, and what to put there.
_LINES = [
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
# What shows that a library is used, where that is not its own name.
_USED_AS = {"rccl": "nccl", "roctracer": "roctx|nvtx", "hip": "hip_fp8|hipGL|hipGraphicsGL|hiprtc"}
_USED_AS |= {"rocrand": "mtgp", "omp": r"\bomp_", "mpi": r"\bMPI_", "hipblaslt": r"blasLt"}
_FIX = re.compile(r'^fix-it:"([^"]+)":\{(\d+):(\d+)-\2:\3\}:"(typename |template |this->|template<> )"', re.M)


def missing_library(message: str) -> str | None:
    """The header, if `message` says that a library's is not installed."""
    match = _LIBRARY.search(message)
    return match[1] if match else None


def mend(files: Mapping[str, str], name: str, verdict: Verdict) -> dict[str, str]:
    """The files that change in answer to `verdict` on `name`. `files` has it and what it includes."""
    errors = "\n".join(diagnostic.message for diagnostic in verdict.diagnostics)
    texts = dict(files)
    for file, line, column, word in sorted(set(_FIX.findall(verdict.output)), key=lambda fix: -int(fix[2])):
        if file in texts:
            rows = texts[file].encode(errors="surrogateescape").split(b"\n")
            row, at = rows[int(line) - 1], int(column) - 1
            rows[int(line) - 1] = row[:at] + word.encode() + row[at:]
            texts[file] = b"\n".join(rows).decode(errors="surrogateescape")
    for error in verdict.diagnostics:
        if error.file in texts and error.line:
            texts[error.file] = _mend_line(texts[error.file], error)
            texts |= agree_on_spaces(texts, error)
    if re.search(r"non-scalar arg to printf|__HIP_Coordinates", verdict.output):
        texts = {file: _plain_indices(text) for file, text in texts.items()}
    if library := _LIBRARY.search(errors):
        used = rf"(?i){_USED_AS.get(library[2], library[2])}"
        if not any(Code(text).has(used) for text in texts.values()):
            texts = {file: _if_installed(text, library[1]) for file, text in texts.items()}
    helpers = [helper for error, helper in _HELPERS.items() if re.search(error, errors)]
    lines = [
        f'#pragma clang diagnostic ignored "-W{warning}"'
        for warning in sorted(set(_TOLERATED.findall(errors)))
    ]
    if "identifier '__syncwarp'" in errors:  # in code that was written for a newer HIP
        helpers.append("forge_syncwarp")
        lines.append("#define __syncwarp forge_syncwarp")
    for header, words in _STANDARD.items():
        if re.search(rf"(?:undeclared identifier|named|type name) '(?:{words})'", errors):
            lines.append(f"#include <{header}>")
    # A program that has an arm for ROCm takes it only if told to, or once HIP's header has been read.
    switches = set(
        re.findall(
            r"(?m)^\s*#\s*(?:el)?if.*\b(USE_ROCM|USE_HIP|__HIP_PLATFORM_AMD__)\b", "\n".join(texts.values())
        )
    )
    if "file not found" in errors or "identifier 'cuda" in errors:
        switches -= set(re.findall(r"#define (\w+) 1", texts[name]))
        lines += [f"#ifndef {switch}\n#define {switch} 1\n#endif" for switch in sorted(switches)]
    if (helpers or lines) and not name.endswith(".c"):
        crlf = "\r\n" in texts[name] and not re.search(r"(?<!\r)\n", texts[name])
        mended = add_prelude(texts[name].replace("\r\n", "\n") if crlf else texts[name], helpers, lines)
        texts[name] = mended.replace("\n", "\r\n") if crlf else mended
    return {file: text for file, text in texts.items() if text != files[file]}


def _mend_line(text: str, error: Diagnostic) -> str:
    # A HIP that is newer than names.txt may have the name. Clang's suggestion shows that it is declared.
    guess = re.search(r"(?:identifier|name) '((?:cu|CU)\w+)'; did you mean '(\w+)'", error.message)
    if guess and regular(guess[1]) == guess[2]:
        code = Code(text)
        for use in code.find(rf"\b{guess[1]}\b"):
            code.replace(use.span(), guess[2])
        code.commit()
        return code.text
    if _CONSTRUCTED in error.message:
        return _unconstructed(text, error.line)
    for message, old, new in _LINES:
        if re.search(message, error.message):
            rows = text.split("\n")
            # An error about a pragma is reported at the statement below it.
            first = max(error.line - 4, 0) if "pragma" in old else error.line - 1
            for row in reversed(range(first, min(error.line, len(rows)))):
                if len(re.findall(old, rows[row])) == 1:
                    rows[row] = re.sub(old, new, rows[row])
                    break
            return "\n".join(rows)
    dependent = re.search(r"missing 'typename' prior to dependent type name '.*::(\w+)'", error.message)
    if not dependent and not re.search(
        r"__(?:HIP_Coordinates<\w+>|hip_builtin_\w+)' to '(?:const )?uint3", error.message
    ):
        return text
    code = Code(text)
    if dependent:
        for use in code.find(rf"(?<!typename )(?<![\w:])(?:\w+(?:<[^;()]*?>)?::)+{dependent[1]}\b"):
            if code.line(use.start()) == error.line:
                code.insert(use.start(), "typename ")
    else:
        for use in code.find(r"\b(?:threadIdx|blockIdx|blockDim|gridDim)\b(?!\s*\.)"):
            if code.line(use.start()) == error.line and code.has(r"\buint3\b", code.statement(use.start())):
                code.replace(use.span(), "make_uint3({0}.x, {0}.y, {0}.z)".format(use[0]))
    code.commit()
    return code.text


def _unconstructed(text: str, line: int) -> str:
    """nvcc takes shared variables of a class with a constructor, and does not run it. Clang takes only their bytes."""
    code = Code(text)
    names = r"\w+\s*(?:\[[^\];]+\]\s*)*"
    declaration = rf"(?:\bstatic\s+)?\b__shared__\s+([\w:]+(?:\s*<[^;]*>)?)\s+({names}(?:,\s*{names})*);"
    for match in code.find(declaration):
        function = code.function_at(match.start())
        here = code.line(match.start()) <= line <= code.line(match.end() - 1)
        if not here or not function or match[1].startswith("forge_") or code.has(r"\[\s*=", function.body):
            continue  # a lambda would copy what a reference names
        parts = [re.split(r"(?=\[)|$", code[part], maxsplit=1) for part in code.split(match.span(2))]
        code.replace(
            match.span(),
            " ".join(
                f"__shared__ forge_unconstructed<{code[match.span(1)]}{sizes}> forge_{name.strip()}_bytes; "
                f"auto& {name.strip()} = forge_{name.strip()}_bytes.value();"
                for name, sizes in parts
            ),
        )
    code.commit()
    return code.text


def _if_installed(text: str, header: str) -> str:
    """A program that includes a library and never uses it builds without that library."""
    include = rf'(?m)^[ \t]*#[ \t]*include[ \t]*[<"]{re.escape(header)}[>"][ \t]*(?://[^\r\n]*)?(\r?\n)'
    return re.sub(include, rf"#if __has_include(<{header}>)  // nothing from it is used\1\g<0>#endif\1", text)


def _plain_indices(text: str) -> str:
    """In HIP 5 `threadIdx.x` is an object, which `printf`, `auto` and templates do not take for a number."""
    code = Code(text)
    index = r"(?:threadIdx|blockIdx|blockDim|gridDim)\.[xyz]"
    for use in code.find(rf"(?:[(,?:]|\bauto\b[\s\w]+=)[\s\\]*({index})(?=\s*[,);:])"):
        code.insert(use.start(1), "(unsigned)")
    code.commit()
    return code.text
