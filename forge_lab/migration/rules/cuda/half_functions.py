"""Generate C++ for CUDA's half and bfloat16 functions, from their names, where HIP lacks one or differs.

HIP's conversions between these types and integers ignore the rounding mode in their name, and its unordered
comparisons are false for NaN. Those, and the functions that some HIP releases lack, become `forge_` helpers. The
rest are missing only for bfloat16 before HIP 5.7, so they keep their names and gain an overload.
"""

import re

_TYPES = {"half": "__half", "bfloat16": "__hip_bfloat16"}
_INTEGERS = {
    "char": "signed char",
    "uchar": "unsigned char",
    "short": "short",
    "ushort": "unsigned short",
    "int": "int",
    "uint": "unsigned",
    "ll": "long long",
    "ull": "unsigned long long",
}
_INTEGER, _NARROW = "|".join(_INTEGERS), "half|bfloat16"
_TO_INTEGRAL = {"n": "rintf", "z": "truncf", "d": "floorf", "u": "ceilf"}
_COMPARISONS = {
    "eq": "l == r",
    "ne": "l < r || l > r",
    "lt": "l < r",
    "le": "l <= r",
    "gt": "l > r",
    "ge": "l >= r",
}
# Expressions in the float operands l, r and t. The product of two floats is exact in a double.
_ARITHMETIC = {
    "add": "l + r",
    "sub": "l - r",
    "mul": "l * r",
    "div": "l / r",
    "fma": "double(l) * r + t",
    "max": "fmaxf(l, r)",
    "min": "fminf(l, r)",
    "neg": "-l",
    "abs": "fabsf(l)",
}
_MODIFIERS = {
    "_sat": "fmin(fmax(double({0}), 0.0), 1.0)",
    "_relu": "({0}) < 0 ? 0 : ({0})",
    "_nan": "l != l || r != r ? l + r : {0}",
}
_MATH = "exp|exp2|exp10|log|log2|log10|sqrt|rsqrt|rcp|sin|cos|tanh|ceil|floor|rint|trunc"
_REPLACED = re.compile(
    rf"__(?:(?:{_INTEGER})2(?:{_NARROW})_r[nzdu]|(?:{_NARROW})2(?:{_INTEGER})_r[nzdu]|float2(?:{_NARROW})_r[zdu]"
    rf"|float2bfloat16_rn|floats?2bfloat162_rn|double2half|h(?:add|sub|mul)2?_rn|hfma2?_relu|hm(?:in|ax)2?(?:_nan)?"
    r"|hb?(?:eq|ne|lt|le|gt|ge)(?:u2?|u?2_mask))|h2?tanh|make_bfloat162"
)
# Functions that only pack, unpack or reinterpret values: (return type, parameters, returned expression).
_B, _PAIR = "__hip_bfloat16", "__hip_bfloat162"
_MOVES = {
    "float2bfloat16_rn": (_B, "float x", "__float2bfloat16(x)"),
    "float2bfloat162_rn": (_PAIR, "float x", f"forge_pair<{_PAIR}>(x, x)"),
    "floats2bfloat162_rn": (_PAIR, "float x, float y", f"forge_pair<{_PAIR}>(x, y)"),
    "make_bfloat162": (_PAIR, f"{_B} x, {_B} y", f"{_PAIR}{{x, y}}"),
    "bfloat162bfloat162": (_PAIR, f"{_B} x", "{x, x}"),
    "low2bfloat16": (_B, f"{_PAIR} p", "p.x"),
    "high2bfloat16": (_B, f"{_PAIR} p", "p.y"),
    "low2bfloat162": (_PAIR, f"{_PAIR} p", "{p.x, p.x}"),
    "high2bfloat162": (_PAIR, f"{_PAIR} p", "{p.y, p.y}"),
    "lowhigh2highlow": (_PAIR, f"{_PAIR} p", "{p.y, p.x}"),
    "lows2bfloat162": (_PAIR, f"{_PAIR} p, {_PAIR} q", "{p.x, q.x}"),
    "highs2bfloat162": (_PAIR, f"{_PAIR} p, {_PAIR} q", "{p.y, q.y}"),
    "bfloat16_as_short": ("short", f"{_B} x", "x.bits"),
    "bfloat16_as_ushort": ("unsigned short", f"{_B} x", "x.bits"),
    "short_as_bfloat16": (_B, "short x", f"__builtin_bit_cast({_B}, x)"),
    "ushort_as_bfloat16": (_B, "unsigned short x", f"__builtin_bit_cast({_B}, x)"),
}
_OVERLOAD = "forge_overload_"


def overload(name: str) -> str | None:
    """Return the name of the helper that adds a bfloat16 overload of CUDA's function `name`, or None."""
    return _OVERLOAD + name if _function(name, name) else None


def definition(helper: str) -> str | None:
    """Return the C++ of a helper named by `overload`, or of `forge_x` if it replaces CUDA's `__x`, or None."""
    if helper.startswith(_OVERLOAD):
        name = helper.removeprefix(_OVERLOAD)
        body = _function(name, name)
        return body and f"#ifdef FORGE_OWN_BFLOAT16  // adds to forge_bfloat16\n{body}\n#endif"
    bare = helper.removeprefix("forge_")
    original = next((name for name in (bare, f"__{bare}") if _REPLACED.fullmatch(name)), None)
    return original and _function(original, helper)


def _function(name: str, called: str) -> str | None:
    """Return C++ that implements CUDA's function `name` under the name `called`, or None if it is unknown."""
    bare = name.removeprefix("__")
    if bare in _MOVES:
        return _inline_function(called, *_MOVES[bare])
    if match := re.fullmatch(rf"__({_INTEGER}|float|double)2({_NARROW})(?:_r([nzdu]))?", name):
        if match[3] or match[1] == "double":
            narrow = _TYPES[match[2]]
            value = f"forge_to_16_bits<{narrow}>(x, '{match[3] or 'n'}')"
            return _inline_function(called, narrow, f"{_INTEGERS.get(match[1], match[1])} x", value)
    elif match := re.fullmatch(rf"__({_NARROW})2({_INTEGER})_r([nzdu])", name):
        integer = _INTEGERS[match[2]]
        value = f"forge_saturated<{integer}>({_TO_INTEGRAL[match[3]]}(float(x)))"
        return _inline_function(called, integer, f"{_TYPES[match[1]]} x", value)
    elif match := re.fullmatch(rf"__h(2(?=div$))?({'|'.join(_ARITHMETIC)})(2)?(_rn|_sat|_relu|_nan)?", name):
        value = _MODIFIERS.get(match[4], "{0}").format(_ARITHMETIC[match[2]])
        return _elementwise(called, value, paired=bool(match[1] or match[3]))
    elif match := re.fullmatch(rf"h(2)?({_MATH})", name):
        value = {"rcp": "1 / l", "rsqrt": "1 / sqrtf(l)"}.get(match[2], f"{match[2]}f(l)")
        return _elementwise(called, value, paired=bool(match[1]))
    elif match := re.fullmatch(rf"__h(b)?({'|'.join(_COMPARISONS)}|isnan|isinf)(u)?(2)?(_mask)?", name):
        tests = _COMPARISONS | {"isnan": "l != l", "isinf": "(l == INFINITY) - (l == -INFINITY)"}
        test = f"{'l != l || r != r || ' if match[3] else ''}{tests[match[2]]}"
        if not match[4]:
            return _elementwise(called, test, False, "int" if match[2] == "isinf" else "bool", "{0}")
        if match[1]:
            return _elementwise(called, test, True, "bool", "{0} && {1}")
        if match[5]:
            return _elementwise(called, test, True, "unsigned", "0xffffu * {0} | 0xffff0000u * {1}")
        return _elementwise(called, test, paired=True)
    return None


def _inline_function(name: str, result: str, parameters: str, value: str) -> str:
    needs = "// adds to forge_bfloat16" if "bfloat16" in result + parameters else "#include <hip/hip_fp16.h>"
    return f"{needs}\n__host__ __device__ inline {result} {name}({parameters}) {{ return {value}; }}"


def _elementwise(name: str, value: str, paired: bool, result: str = "Value", combined: str = "") -> str:
    """Return a C++ template that computes `value` for a scalar or, if `paired`, for both elements of a pair.

    `combined` is a format string that builds the return value from the elements' results.
    """
    operands = [operand for operand in "lrt" if re.search(rf"\b{operand}\b", value)]
    parts = ("__low2float", "__high2float") if paired else ("float",)
    calls = [f"each({', '.join(f'{part}({o}_in)' for o in operands)})" for part in parts]
    combined = combined or ("forge_pair<Value>({0}, {1})" if paired else "forge_to_16_bits<Value>({0}, 'n')")
    # Only the first operand chooses the type, so that the others may be converted to it.
    parameters = ["Value l_in", *(f"typename std::common_type<Value>::type {o}_in" for o in operands[1:])]
    return (
        "template <class Value, class = typename std::enable_if<std::is_class<Value>::value>::type>\n"
        f"__host__ __device__ inline {result} {name}({', '.join(parameters)}) {{\n"
        f"  const auto each = []({', '.join(f'float {o}' for o in operands)}) {{\n"
        f"#pragma clang fp contract(off)\n    return {value};\n  }};\n"
        f"  return {combined.format(*calls)};\n}}"
    )
