"""Generate C++ helpers, from their names, for families of CUDA intrinsics and constants."""

import math
import re

_REDUCTIONS = {"add": "l + r", "min": "r < l ? r : l", "max": "l < r ? r : l"}
_REDUCTIONS |= {"and": "l & r", "or": "l | r", "xor": "l ^ r"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# What the SIMD intrinsics __vNAME2 and __vNAME4 compute for each element. A final s means signed.
_PACKED = {
    "add|add[us]s": "l + r",
    "sub|sub[us]s": "l - r",
    "neg|negss": "-l",
    "abs|absss": "l < 0 ? -l : l",
    "absdiff[us]|sad[us]": "l < r ? r - l : l - r",
    "min[us]": "r < l ? r : l",
    "max[us]": "l < r ? r : l",
    "avgu": "(l + r + 1) >> 1",
    "avgs": "(l + r + (l + r >= 0)) >> 1",
    "haddu": "(l + r) >> 1",
    **{f"cmp{name}[us]?": f"-(l {sign} r)" for name, sign in _COMPARISONS.items()},
    **{f"set{name}[us]?": f"l {sign} r" for name, sign in _COMPARISONS.items()},
}
# Directed rounding: (return type, parameters, expression). A double holds a product of floats exactly,
# and their quotient or root precisely enough to be rounded a second time.
_ROUNDED = {
    "fadd": ("float", "float l, float r", "forge_rounded_sum(l, r, MODE)"),
    "fsub": ("float", "float l, float r", "forge_rounded_sum(l, -r, MODE)"),
    "dadd": ("double", "double l, double r", "forge_rounded_sum(l, r, MODE)"),
    "dsub": ("double", "double l, double r", "forge_rounded_sum(l, -r, MODE)"),
    "fmul": ("float", "float l, float r", "forge_narrowed(double(l) * r, MODE)"),
    "dmul": ("double", "double l, double r", "forge_rounded(l * r, fma(l, r, -(l * r)), MODE)"),
    "fdiv": ("float", "float l, float r", "forge_narrowed(double(l) / r, MODE)"),
    "frcp": ("float", "float l", "forge_narrowed(1.0 / l, MODE)"),
    "fsqrt": ("float", "float l", "forge_narrowed(sqrt(double(l)), MODE)"),
    "double2float": ("float", "double l", "forge_narrowed(l, MODE)"),
    "int2float": ("float", "int l", "forge_narrowed(l, MODE)"),
    "uint2float": ("float", "unsigned l", "forge_narrowed(l, MODE)"),
}
# CUDA never fuses these into a multiply-add. HIP's are plain operators, which Clang does fuse.
_UNFUSED = {"add": "+", "sub": "-", "mul": "*"}
_EXTREMES = {"u": "unsigned", "ll": "long long", "ull": "unsigned long long"}
_CONSTANTS = {
    "ZERO": 0.0,
    "ONE": 1.0,
    "THIRD": 1 / 3,
    "PI": math.pi,
    "PIO2": math.pi / 2,
    "PIO4": math.pi / 4,
    "2_OVER_PI": 2 / math.pi,
    "SQRT_TWO": math.sqrt(2),
    "SQRT_HALF": math.sqrt(0.5),
    "SQRT_2_OVER_PI": math.sqrt(2 / math.pi),
    "L2E": math.log2(math.e),
    "L2T": math.log2(10),
    "LG2": math.log10(2),
    "LGE": math.log10(math.e),
    "LN2": math.log(2),
    "LNT": math.log(10),
}


def definition(name: str) -> str | None:
    """Return the C++ of the helper `name`, or None if it belongs to none of these families."""
    if match := re.fullmatch(r"forge_reduce_(add|min|max|and|or|xor)_sync", name):
        return (
            f"template <class Word> __device__ inline Word {name}(unsigned members, Word held) {{\n"
            f"  return forge_fold(members, held, [](Word l, Word r) {{ return {_REDUCTIONS[match[1]]}; }});\n}}"
        )
    if match := re.fullmatch(r"forge_v([a-z]+)([24])", name):
        return _packed(name, match[1], int(match[2]))
    if (match := re.fullmatch(r"forge_(\w+)_r([duz])", name)) and match[1] in _ROUNDED:
        result, parameters, value = _ROUNDED[match[1]]
        return _function(f"{result} {name}({parameters})", value.replace("MODE", repr(match[2])))
    if match := re.fullmatch(r"forge_([fd])(add|sub|mul)_rn", name):
        kind = "float" if match[1] == "f" else "double"
        head, value = f"{kind} {name}({kind} l, {kind} r)", f"l {_UNFUSED[match[2]]} r"
        return f"__device__ inline {head} {{\n#pragma clang fp contract(off)\n  return {value};\n}}"
    if match := re.fullmatch(r"forge_f(r?)sqrt_rn", name):  # HIP's are approximate
        return _function(f"float {name}(float l)", f"{'1 / ' if match[1] else ''}sqrt(double(l))")
    if match := re.fullmatch(r"forge_(u|ll|ull)(min|max)", name):
        kind = _EXTREMES[match[1]]
        return "__host__ " + _function(f"{kind} {name}({kind} l, {kind} r)", _REDUCTIONS[match[2]])
    if match := re.fullmatch(r"forge_(r|u|ur)hadd", name):  # HIP 5's versions overflow, or return only 0 or 1
        kind, up = "unsigned" if "u" in match[1] else "int", int("r" in match[1])
        return _function(f"{kind} {name}({kind} l, {kind} r)", f"({up}ll + l + r) >> 1")
    if re.fullmatch(r"forge_ld(?:ca|cs|lu)", name):
        return "template <class Value> " + _function(f"Value {name}(const Value* address)", "*address")
    if re.fullmatch(r"forge_st(?:wb|cg|cs|wt)", name):  # an AMD GPU's L1 cache is write-through
        head = f"void {name}(Value* address, typename std::common_type<Value>::type stored)"
        return f"template <class Value> __device__ inline {head} {{ *address = stored; }}"
    if match := re.fullmatch(r"(?:CUDART|HIP)_(\w+?)(_F)?", name):
        suffix = "f" if match[2] else ""
        special = {"INF": f"__builtin_inf{suffix}()", "NAN": f'__builtin_nan{suffix}("")'}
        special["MAX_NORMAL"] = "__FLT_MAX__" if suffix else "__DBL_MAX__"
        if match[1] in special or match[1] in _CONSTANTS:
            value = special.get(match[1]) or f"{_CONSTANTS[match[1]]!r}{suffix}"
            return f"#ifndef {name}  // adds to forge_math_constants\n#define {name} {value}\n#endif"
    return None


def _function(head: str, value: str) -> str:
    return f"__device__ inline {head} {{ return {value}; }}"


def _packed(name: str, operation: str, parts: int) -> str | None:
    """Return the C++ of a SIMD intrinsic on a 32-bit word of `parts` elements, or None if it is unknown."""
    value = next((value for names, value in _PACKED.items() if re.fullmatch(names, operation)), None)
    if value is None:
        return None
    bits, unary = 32 // parts, re.fullmatch(r"(?:neg|abs)(?:ss)?", operation)
    signed = bool(unary) or (operation.endswith("s") and not operation.endswith("us"))
    if re.fullmatch(r"(?:add|sub|neg|abs)[us]s", operation):
        low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
        value = f"min(max({value}, {low}), {high})"
    part = f"{'signed' if signed else 'unsigned'} {'char' if parts == 4 else 'short'}"
    packed = (
        f"forge_packed<{part}>(left, {'0' if unary else 'right'}, [](int l, int r) {{ return {value}; }})"
    )
    total = " + ".join(f"(parts >> {at} & {2**bits - 1})" for at in range(0, 32, bits))
    body = f"const unsigned parts = {packed};\n  return {total};" if "sad" in name else f"return {packed};"
    return f"__device__ inline unsigned {name}(unsigned left{'' if unary else ', unsigned right'}) {{\n  {body}\n}}"
