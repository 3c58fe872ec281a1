"""Translate inline PTX to C++. An `asm` statement is translated only if all its instructions are known."""

import re
from collections.abc import Iterator

from forge_lab.migration.rules.code import Code, Span, parenthesized

_TYPES = {
    "f32": "float",
    "f64": "double",
    "s32": "int",
    "s64": "long long",
    **dict.fromkeys(["u32", "b32"], "unsigned"),
    **dict.fromkeys(["u64", "b64"], "unsigned long long"),
}
_CONSTRAINTS = {"r": ("u32", "s32", "b32"), "l": ("u64", "s64", "b64"), "f": ("f32",), "d": ("f64",)}
_LANE = "(__lane_id() & 31)"
_INDICES = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_REGISTERS = {
    "laneid": _LANE,
    "lanemask_eq": f"(1u << {_LANE})",
    "lanemask_lt": f"((1u << {_LANE}) - 1)",
    "lanemask_le": f"((2u << {_LANE}) - 1)",
    "lanemask_gt": f"(~1u << {_LANE})",
    "lanemask_ge": f"(~0u << {_LANE})",
    "warpid": "((threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) / 32)",
    "smid": "__smid()",
    "clock": "clock64()",
    "clock64": "clock64()",
    **{f"{name}.{axis}": f"{variable}.{axis}" for name, variable in _INDICES.items() for axis in "xyz"},
}
_INTEGER, _FAST = r"\.[usb](?:32|64)", r"\.(?:approx|rn|full)(?:\.ftz)?\.f32"
# The C++ value of each instruction. {0}, {1}, ... are its source operands, cast to the instruction's type.
_VALUES = {
    r"mov\.\w+": "{0}",
    r"add\.\w+": "{0} + {1}",
    r"sub\.\w+": "{0} - {1}",
    r"mul(?:\.lo)?\.\w+": "{0} * {1}",
    # A rounding mode keeps an instruction from being fused with another.
    **{
        rf"{operation}\.r{mode}\.{kind}": f"__{prefix}{operation}_r{mode}({{0}}, {{1}})"
        for operation in ("add", "sub", "mul")
        for mode in "nz"
        for kind, prefix in (("f32", "f"), ("f64", "d"))
    },
    rf"mad\.lo{_INTEGER}": "{0} * {1} + {2}",
    r"mul\.hi\.u32": "__umulhi({0}, {1})",
    r"mul\.hi\.s32": "__mulhi({0}, {1})",
    r"mul\.hi\.u64": "__umul64hi({0}, {1})",
    r"mul\.wide\.u32": "(unsigned long long){0} * {1}",
    r"mul\.wide\.s32": "(long long){0} * {1}",
    r"(?:fma|mad)\.rn\.f(?:32|64)": "fma({0}, {1}, {2})",
    r"min\.\w+": "min({0}, {1})",
    r"max\.\w+": "max({0}, {1})",
    rf"and{_INTEGER}": "{0} & {1}",
    rf"or{_INTEGER}": "{0} | {1}",
    rf"xor{_INTEGER}": "{0} ^ {1}",
    rf"not{_INTEGER}": "~{0}",
    r"shl\.b32": "{1} < 32 ? {0} << ({1} & 31) : 0",
    r"shr\.[ub]32": "{1} < 32 ? {0} >> ({1} & 31) : 0",
    r"popc\.b32": "__popc({0})",
    r"clz\.b32": "__clz({0})",
    r"brev\.b32": "__brev({0})",
    r"bfind\.u32": "31 - __clz({0})",
    r"bfe\.[us](?:32|64)": "forge_bfe({0}, {1}, {2})",
    r"bfi\.b(?:32|64)": "forge_bfi({0}, {1}, {2}, {3})",
    r"prmt\.b32": "forge_prmt({0}, {1}, {2})",
    r"lop3\.b32": "forge_lop3({0}, {1}, {2}, {3})",
    r"shf\.l\.wrap\.b32": "__funnelshift_l({0}, {1}, {2})",
    r"shf\.r\.wrap\.b32": "__funnelshift_r({0}, {1}, {2})",
    r"dp4a\.(?:u32\.u32|s32\.s32)": "__dp4a({0}, {1}, {2})",
    r"activemask\.b32": "__activemask()",
    rf"ex2{_FAST}": "exp2f({0})",
    rf"lg2{_FAST}": "log2f({0})",
    rf"sin{_FAST}": "__sinf({0})",
    rf"cos{_FAST}": "__cosf({0})",
    rf"tanh{_FAST}": "tanhf({0})",
    rf"sqrt{_FAST}": "sqrtf({0})",
    rf"rsqrt{_FAST}": "rsqrtf({0})",
    rf"rcp{_FAST}": "1.0f / {0}",
    rf"div{_FAST}": "{0} / {1}",
}
_STATEMENTS = {
    r"membar\.cta": "__threadfence_block()",
    r"membar\.gl": "__threadfence()",
    r"membar\.sys": "__threadfence_system()",
    r"bar(?:rier)?\.sync 0": "__syncthreads()",
    r"trap": "__builtin_trap()",
}
_MEMORY = re.compile(
    r"(ld|st)(\.volatile)?(?:\.global)?((?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*)(?:\.v[24])?\.(\w+) (.*)"
)
_LOOKS_LIKE_PTX = re.compile(
    r"\b[a-z]\w*(?:\.[\w:]+)*\.(?:[usbf](?:8|16|32|64)\w*|sync|async|aligned|pred|cta|gl|sys|global)\b|\b(?:exit|trap)\s*;"
    r"|\bbar(?:rier)?\.(?:arrive|red|warp)\b|\bfence\.\w+"
)


class _UntranslatableError(Exception):
    """No rule translates this PTX."""


def port_ptx(code: Code) -> None:
    """Replace each translatable `asm` statement with C++, and flag the others."""
    for span, template, translation in statements(code):
        if translation is None:
            reason = "Inline PTX does not run on AMD GPUs, and no rule translates"
            code.flag(span[0], f"{reason} `{template[:60]}`. Write it in C++.")
            continue
        code.replace(span, translation)
        if "smid" in template:
            code.flag(span[0], "__smid() is not numbered densely from 0, as %smid is. Do not index with it.")
    code.commit()


def statements(code: Code, within: Span | None = None) -> Iterator[tuple[Span, str, str | None]]:
    """Yield the span, instructions and C++ translation (or None) of each `asm` statement that holds PTX."""
    for match in code.find(r"\b(?:asm|__asm__|__asm)\s*(?:(?:volatile|__volatile__)\s*)?\(", within):
        end = code.closing(match.end() - 1)
        parts = code.split((match.end(), end), ":") if end < len(code.mask) else []
        if not parts:
            continue
        literals = re.findall(r'"((?:\\.|[^"\\])*)"', code[parts[0]])
        template = " ".join(re.sub(r"\\[nt]", " ", "".join(literals)).split())
        if not _LOOKS_LIKE_PTX.search(template):
            continue
        operands = [code[operand] for part in parts[1:3] for operand in code.split(part)]
        try:
            if code.has(r"\w", parts[0]):  # a macro builds the text
                raise _UntranslatableError
            translation = _translate(template, operands)
        except (_UntranslatableError, IndexError):
            translation = None
        yield (match.start(), end + 1), template, translation


def _translate(template: str, constraints: list[str]) -> str:
    operands = []
    for constraint in constraints:
        if not (match := re.fullmatch(r'"[=+&]*(\w)"\s*\((.*)\)', constraint)):
            raise _UntranslatableError
        operands.append((match[1], match[2].strip()))
    if template.startswith("{") and template.endswith("}"):
        template = template[1:-1]
    instructions = [part.strip() for part in template.split(";") if part.strip()]
    expressions = [expression for _, expression in operands]
    # An asm reads each input once, before it writes anything.
    if any(re.search(r"\+\+|--", expression) for expression in expressions) or (
        len(instructions) > 1 and len(set(expressions)) < len(expressions)
    ):
        raise _UntranslatableError
    return ", ".join(_instruction(instruction, operands) for instruction in instructions)


def _instruction(instruction: str, operands: list[tuple[str, str]]) -> str:
    for pattern, statement in _STATEMENTS.items():
        if re.fullmatch(pattern, instruction):
            return statement
    if warp := re.fullmatch(r"bar\.warp\.sync (\S+)", instruction):
        return f"__syncwarp({_source(warp[1], 'b32', operands)})"
    if access := _MEMORY.fullmatch(instruction):
        return _memory(access, operands)
    opcode, _, rest = instruction.partition(" ")
    kind, (target, *sources) = opcode.rpartition(".")[2], [word.strip() for word in rest.split(",")]
    value = next((value for pattern, value in _VALUES.items() if re.fullmatch(pattern, opcode)), None)
    if value is None or kind not in _TYPES:
        raise _UntranslatableError
    result = _target(target, kind.replace("32", "64") if ".wide" in opcode else kind, operands)
    return f"{result} = {value.format(*(_source(source, kind, operands) for source in sources))}"


def _memory(access: re.Match[str], operands: list[tuple[str, str]]) -> str:
    """Translate a load or store. One that bypasses the cache becomes volatile, to see other blocks' writes."""
    action, volatile, hints, kind, rest = access.groups()
    address = re.search(r"\[\s*%(\d+)\s*\]", rest)
    if not address or kind not in _TYPES or operands[int(address[1])][0] != "l":
        raise _UntranslatableError
    qualifier = "volatile " if volatile or re.search(r"\.(?:cg|cv|wt)", hints) else ""
    pointer = f"(({qualifier}{_TYPES[kind]}*){parenthesized(operands[int(address[1])][1])})"
    values = re.findall(r"[^\s,{}]+", rest.replace(address[0], ""))
    if action == "st":
        return ", ".join(f"{pointer}[{i}] = {_source(v, kind, operands)}" for i, v in enumerate(values))
    targets = [_target(value, kind, operands) for value in values]
    if len(targets) > 1 and any(target in pointer for target in targets):
        raise _UntranslatableError
    return ", ".join(f"{target} = {pointer}[{i}]" for i, target in enumerate(targets))


def _target(word: str, kind: str, operands: list[tuple[str, str]]) -> str:
    """Return the C++ operand that `%N` refers to.

    Its constraint must match the instruction's type, because PTX reinterprets bits where C++ would convert.
    """
    if not re.fullmatch(r"%\d+", word):
        raise _UntranslatableError
    constraint, expression = operands[int(word[1:])]
    if constraint != "n" and kind not in _CONSTRAINTS.get(constraint, ()):
        raise _UntranslatableError
    return parenthesized(expression)


def _source(word: str, kind: str, operands: list[tuple[str, str]]) -> str:
    if word.lstrip("%") in _REGISTERS:
        return f"({_TYPES[kind]}){_REGISTERS[word.lstrip('%')]}"
    if re.fullmatch(r"-?(?:0x[\da-fA-F]+|\d+(?:\.\d+)?)", word):
        return f"({_TYPES[kind]}){word}"
    if kind.endswith("64") and re.fullmatch(r"%\d+", word) and operands[int(word[1:])][0] == "r":
        return parenthesized(operands[int(word[1:])][1])  # a position or a length
    return f"({_TYPES[kind]}){_target(word, kind, operands)}"
