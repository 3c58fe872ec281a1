"""Flag barriers and lane masks in divergent code, which compiles but may be wrong on a 64-lane wavefront."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from forge_lab.migration.rules.code import Code, Function, Span
from forge_lab.migration.rules.context import BARRIER, Context, macros
from forge_lab.migration.rules.cuda.warps import SYNC_INTRINSICS

_THREAD = (
    r"\bthreadIdx\b|\b__lane_id\b|\bthread_rank\b|\bmeta_group_rank\b|\b__(?:ballot|shfl|any|all)(?:_\w+)?\b"
)
_THREAD_PARAMETER = r"(?i)\b(?:tid|t?lane|warp|thread)_?(?:id|idx|index|rank)?\b"
_FULL_MASK = 0xFFFFFFFF
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


class _DivergentBranch(NamedTuple):
    """Statements that only some threads of a block execute."""

    condition: str
    span: Span


def check(code: Code, context: Context) -> None:
    """Flag divergent barriers, partial masks and mixed warp sizes. Call it before `warps.port_warps`."""
    blocks = code.find(r"\bthread_block\b[\s&]+(\w+)|(\w+)\s*=\s*[\w:]*this_thread_block\b")
    groups = [rf"\b{name}\s*\.\s*sync\b|\bsync\(\s*{name}\s*\)" for name in {b[1] or b[2] for b in blocks}]
    callers = [rf"\b{name}\s*(?:<[^;()]*>\s*)?[(;]" for name in context.with_barrier]
    barrier = "|".join([BARRIER, *groups, *callers])
    for function in code.functions:
        barriers = [use.start() for use in code.find(barrier, function.body)]
        if function.device and len(barriers) > 1:
            _check_barriers(code, function, barriers)
    _check_masks(code)
    lanes = rf"\b__(?:shfl|ballot)\w*|{SYNC_INTRINSICS}|\bwarpSize\b|\btiled_partition\b"
    if context.rocm_branch_uses_64_lanes and (use := next(code.find(lanes), None)):
        code.flag(
            use.start(),
            "The program has a ROCm branch that counts 64 lanes to a warp, but the port keeps shuffles, votes "
            "and warpSize to 32. Use 32 in that branch, or port these calls for 64 lanes.",
        )


def _check_barriers(code: Code, function: Function, barriers: list[int]) -> None:
    """Flag a barrier in a divergent branch if the other threads can reach a different barrier.

    CUDA counts arrivals by warp, so that works there. Two warps in one wavefront run the branches in turn.
    """
    for branch in _divergent_branches(code, function):
        inside = [position for position in barriers if branch.span[0] <= position < branch.span[1]]
        # The other threads can reach a barrier after the branch, or an earlier one on the next loop iteration.
        loops = code.find(r"\b(?:for|while|do)\b", (function.body[0], branch.span[0]))
        reach = min(
            [
                branch.span[0],
                *(loop.start() for loop in loops if code.statement_end(loop.start()) >= branch.span[1]),
            ]
        )
        if inside and any(position not in inside and position >= reach for position in barriers):
            code.flag(
                inside[0],
                "Only some threads reach this barrier, and the others reach another. Two warps share a "
                "wavefront, which runs the branches in turn, so they do not meet. Move it out of the branch.",
            )
            return


def _check_masks(code: Code) -> None:
    """Flag a constant, partial lane mask, unless an enclosing `if (lane < N)` admits exactly its lanes."""
    masked = [(call, 0) for call in code.calls(rf"{SYNC_INTRINSICS}|__syncwarp") if call.arguments]
    for call, _ in masked[:]:  # a helper that takes its mask as a parameter is checked where it is called
        if (helper := code.function_at(call.start)) and helper.name.isidentifier():
            head = next(code.find(rf"\b{helper.name}\s*\(", helper.head), None)
            parameters = code.split((head.end(), code.closing(head.end() - 1))) if head else []
            for index, parameter in enumerate(parameters):
                if re.findall(r"\w+", code[parameter].partition("=")[0])[-1:] == [code[call.arguments[0]]]:
                    masked += [(use, index) for use in code.calls(helper.name) if index < len(use.arguments)]
    for call, index in masked:
        mask = _constant(code, code[call.arguments[index]], call.start)
        if mask is None or mask & _FULL_MASK == _FULL_MASK:
            continue
        mask &= _FULL_MASK
        function = code.function_at(call.start)
        branches = _divergent_branches(code, function) if function else ()
        conditions = [
            branch.condition for branch in branches if branch.span[0] <= call.start < branch.span[1]
        ]
        limits = [re.fullmatch(r"[^<>|!?/]+<\s*(\w+)", condition) for condition in conditions]
        if not any(
            limit and _constant(code, limit[1], call.start) == (mask ^ (mask + 1)).bit_length() - 1
            for limit in limits
        ):
            code.flag(
                call.start,
                f"The mask {mask:#x} of {call.name} leaves out lanes that may call it. CUDA leaves that "
                "undefined, and the port's result may differ. Name every calling lane in the mask.",
            )


def _constant(code: Code, expression: str, position: int, depth: int = 0) -> int | None:
    """Evaluate an integer expression of literals and of names assigned only once, or return None."""

    def value(node: ast.expr) -> int | None:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        if isinstance(node, ast.UnaryOp) and (operand := value(node.operand)) is not None:
            return {ast.Invert: ~operand, ast.USub: -operand}.get(type(node.op), operand) & _FULL_MASK
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            left, right = value(node.left), value(node.right)
            if left is None or right is None or (isinstance(node.op, ast.LShift) and right > 64):
                return None
            return _OPERATORS[type(node.op)](left, right) % 2**64
        if isinstance(node, ast.Name) and depth < 3:
            pattern = rf"#\s*define\s+{node.id}[ \t]+(.+)|\b{node.id}\s*(?:[-+|&^<>]*=(?!=)|\{{)([^;,}}]+)"
            here = code.function_at(position)
            values = [use for use in code.find(pattern) if code.function_at(use.start()) in (None, here)]
            if len(values) == 1:
                return _constant(code, values[0][1] or values[0][2], position, depth + 1)
        return None

    casts = r"\((?:unsigned(?: int)?|uint32_t)\)|\bstatic_cast<[\w :]+>|\b(?:unsigned|uint32_t)(?=\()|'"
    plain = re.sub(r"\b(\d\w*?)[uUlL]+\b", r"\1", re.sub(casts, "", expression))
    try:
        return (
            value(ast.parse(plain.strip(), mode="eval").body)
            if re.fullmatch(r"[^\"\0]{1,200}", plain)
            else None
        )
    except SyntaxError:
        return None


def _divergent_branches(code: Code, function: Function) -> Iterator[_DivergentBranch]:
    """Yield the branches of each `if` and `switch` whose condition depends on the thread."""
    varying = _thread_dependent_pattern(code, function)
    for keyword in code.find(r"(?<![#\w])(if|switch)\s*\(", function.body):
        close = code.closing(keyword.end() - 1)
        if not code.has(varying, (keyword.end(), close)):
            continue
        end = code.statement_end(close + 1)
        if keyword[1] == "switch":
            labels = [label.start() for label in code.find(r"\b(?:case|default)\b", (close, end))]
            yield from (_DivergentBranch("", span) for span in zip(labels, [*labels[1:], end], strict=False))
            continue
        yield _DivergentBranch(code[keyword.end(), close], (close, end))
        if other := re.compile(r"\s*else\b").match(code.mask, end):
            yield _DivergentBranch("", (end, code.statement_end(other.end())))


def _thread_dependent_pattern(code: Code, function: Function) -> str:
    """Return a regex for the names whose value depends on the thread, by following assignments."""
    parameters = [] if function.kernel else [use[0] for use in code.find(_THREAD_PARAMETER, function.head)]
    own = [
        (f.name, f.body)
        for f in code.functions
        if not f.kernel and not code.has(r"\bvoid\s+\w+\s*\(", f.head)
    ]
    names = {
        *parameters,
        *(name for name, body in [*own, *macros(code)] if name.isidentifier() and code.has(_THREAD, body)),
    }
    # Add the parameters that a caller fills from threadIdx.
    if not function.kernel and function.name.isidentifier():
        head = next(code.find(rf"\b{function.name}\s*\(", function.head), None)
        declared = code.split((head.end(), code.closing(head.end() - 1))) if head else []
        for call in code.calls(function.name):
            for parameter, argument in zip(declared, call.arguments, strict=False):
                if code.has(_THREAD, argument):
                    names.update(re.findall(r"\w+", code[parameter].partition("=")[0])[-1:])
    assigned = r"(?<![\w.>])(\w+)\s*=(?!=)([^;,{]*)|\b(?:int|unsigned|bool|auto|\w+_t)\s+(\w+)\s*[{(]([^;]*)"
    assignments = [(m[1] or m[3], m[2] or m[4] or "") for m in code.find(assigned, function.body)]
    while True:
        pattern = "|".join([_THREAD, *(rf"(?<![\w.]){name}\b" for name in names)])
        found = {name for name, value in assignments if re.search(pattern, value)}
        if found <= names:
            return pattern
        names |= found
