"""Code whose meaning depends on which lanes execute it. It compiles, and may be wrong on a 64-lane wavefront."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from forge_lab.migration.code import Code, Function, Span
from forge_lab.migration.context import BARRIER, Context
from forge_lab.migration.cuda.warps import SYNC_INTRINSICS

_THREAD = (
    r"\bthreadIdx\b|\b__lane_id\b|\bthread_rank\b|\bmeta_group_rank\b|\b__(?:ballot|shfl|any|all)(?:_\w+)?\b"
)
_THREAD_PARAMETER = r"(?i)\b(?:tid|t?lane|warp|thread)_?(?:id|idx|index|rank)?\b"
_FULL_MASK = 0xFFFFFFFF


class _Arm(NamedTuple):
    """Statements that only some threads of a block execute."""

    condition: str
    span: Span


def check(code: Code, context: Context) -> None:
    """Flag the hazards in `code`, before its warp intrinsics are rewritten."""
    barrier = "|".join([BARRIER, *(rf"\b{name}\s*(?:<[^;()]*>\s*)?\(" for name in context.with_barrier)])
    for function in code.functions:
        barriers = [use.start() for use in code.find(barrier, function.body)]
        if function.device and len(barriers) > 1:
            _check_barriers(code, function, barriers)
    _check_masks(code)
    if context.rocm_arm_has_64 and (use := next(code.find(r"\b__(?:shfl|ballot)\w*|\bwarpSize\b"), None)):
        code.flag(
            use.start(),
            "The program has an arm for ROCm that counts 64 lanes to a warp, but the port keeps shuffles, votes "
            "and warpSize to 32. Make that arm 32, or port these calls for 64 lanes.",
        )


def _check_barriers(code: Code, function: Function, barriers: list[int]) -> None:
    """CUDA counts a barrier's arrivals by warp, so two warps may meet at different barriers of the source."""
    for arm in _arms(code, function):
        inside = [position for position in barriers if arm.span[0] <= position < arm.span[1]]
        # The other threads can reach a barrier after the arm, or in a loop's next iteration one before it.
        loops = code.find(r"\b(?:for|while|do)\b", (function.body[0], arm.span[0]))
        reach = min(
            [arm.span[0], *(loop.start() for loop in loops if code.controlled(loop.start()) >= arm.span[1])]
        )
        if inside and any(position not in inside and position >= reach for position in barriers):
            code.flag(
                inside[0],
                "Only some threads reach this barrier, and the others reach another. Two warps share a "
                "wavefront, which runs the branches in turn, so they do not meet. Move it out of the branch.",
            )
            return


def _check_masks(code: Code) -> None:
    for call in code.calls(rf"{SYNC_INTRINSICS}|__syncwarp"):
        mask = _constant(code, code[call.arguments[0]]) if call.arguments else None
        if mask is None or mask & _FULL_MASK == _FULL_MASK:
            continue
        function = code.function_at(call.start)
        arms = _arms(code, function) if function else ()
        conditions = [arm.condition for arm in arms if arm.span[0] <= call.start < arm.span[1]]
        limits = [re.fullmatch(r"[^<>|!?]+<\s*(\w+)", condition) for condition in conditions]
        if not any(
            limit and _constant(code, limit[1]) == (mask ^ (mask + 1)).bit_length() - 1 for limit in limits
        ):
            code.flag(
                call.start,
                f"The mask {mask:#x} of {call.name} leaves out lanes that may call it. CUDA leaves that "
                "undefined, and the port's result may differ. Name every calling lane in the mask.",
            )


def _constant(code: Code, expression: str, depth: int = 0) -> int | None:
    """The value of a literal, of `(1 << n) - 1`, or of a name that the file defines as one of those."""
    plain = re.sub(r"\(unsigned(?: int)?\)|[\s()']|(?<=[\da-fA-F])[uUlL]+\b", "", expression)
    if re.fullmatch(r"0[xX][\da-fA-F]+|0[bB][01]+|[1-9]\d*|0", plain):
        return int(plain, 0)
    if bits := re.fullmatch(r"1<<(\d\d?)-1", plain):
        return 2 ** int(bits[1]) - 1
    name = expression.strip("() ")
    if depth < 3 and name.isidentifier():
        values = list(code.find(rf"#\s*define\s+{name}[ \t]+(.+)|\b{name}\s*[-+|&^<>]*=(?!=)([^;,]+)"))
        if len(values) == 1:
            return _constant(code, (values[0][1] or values[0][2]).strip(), depth + 1)
    return None


def _arms(code: Code, function: Function) -> Iterator[_Arm]:
    """The arms of each `if` and `switch` whose condition depends on the thread."""
    varying = _varying(code, function)
    for branch in code.find(r"(?<![#\w])(if|switch)\s*\(", function.body):
        close = code.closing(branch.end() - 1)
        if not code.has(varying, (branch.end(), close)):
            continue
        end = code.controlled(close + 1)
        if branch[1] == "switch":
            labels = [label.start() for label in code.find(r"\b(?:case|default)\b", (close, end))]
            yield from (_Arm("", span) for span in zip(labels, [*labels[1:], end], strict=False))
            continue
        yield _Arm(code[branch.end(), close], (close, end))
        if other := re.compile(r"\s*else\b").match(code.mask, end):
            yield _Arm("", (end, code.controlled(other.end())))


def _varying(code: Code, function: Function) -> str:
    """A pattern for the values that differ between the threads of a block, as far as assignments show."""
    parameters = [] if function.kernel else [use[0] for use in code.find(_THREAD_PARAMETER, function.head)]
    macros = [macro[1] for macro in code.find(rf"#\s*define\s+(\w+).*(?:{_THREAD})")]
    names = {*parameters, *macros}
    assignments = [(m[1], m[2]) for m in code.find(r"(?<![\w.>])(\w+)\s*=(?!=)([^;,{]*)", function.body)]
    while True:
        pattern = "|".join([_THREAD, *(rf"(?<![\w.]){name}\b" for name in names)])
        found = {name for name, value in assignments if re.search(pattern, value)}
        if found <= names:
            return pattern
        names |= found
