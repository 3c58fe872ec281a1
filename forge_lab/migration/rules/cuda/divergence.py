"""Flag barriers and lane masks in divergent code, which compiles but may be wrong on a 64-lane wavefront."""

import ast
import operator
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise

from forge_lab.migration.rules.code import Code, Function, Span, any_of, within
from forge_lab.migration.rules.context import BARRIER, Context, spread
from forge_lab.migration.rules.cuda.warps import SYNC_INTRINSICS

_THREAD = (
    r"\bthreadIdx\b|\b__lane_id\b|\bthread_rank\b|\bmeta_group_rank\b|\b__(?:ballot|shfl|any|all)(?:_\w+)?\b"
)
_THREAD_PARAMETER = r"(?i)\b(?:tid|t?lane|warp|thread)_?(?:id|idx|index|rank)?\b"
_WORD = r"(?<![\w.])\w+"
_ASSIGNMENT = r"(?<![\w.>])(\w+)\s*=(?!=)([^;,{]*)|\b(?:int|unsigned|bool|auto|\w+_t)\s+(\w+)\s*[{(]([^;]*)"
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


class _Values:
    """Which expressions of a file are constant, and which depend on the thread."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._varying_arguments: dict[str, set[int]] = {}

    def constant(self, expression: str, here: Function | None, depth: int = 0) -> int | None:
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
                inner, outer = (self._assigned.get((node.id, scope), []) for scope in (here, None))
                if len(inner) + len(outer) * (here is not None) == 1:
                    return self.constant((inner or outer)[0], here, depth + 1)
            return None

        casts = r"\((?:unsigned(?: int)?|uint32_t)\)|\bstatic_cast<[\w :]+>|\b(?:unsigned|uint32_t)(?=\()|'"
        plain = re.sub(r"\b(\d\w*?)[uUlL]+\b", r"\1", re.sub(casts, "", expression))
        if not re.fullmatch(r"[^\"\0]{1,200}", plain):
            return None
        try:
            return value(ast.parse(plain.strip(), mode="eval").body)
        except SyntaxError:
            return None

    def divergent_branches(self, function: Function) -> Iterator[tuple[str, Span]]:
        """Yield the condition and span of each branch that only some threads take. An `else` or `case` has ""."""
        code, names = self.code, self._varying_in(function)
        for keyword in code.find(r"(?<![#\w])(if|switch)\s*\(", function.body):
            close = code.closing(keyword.end() - 1)
            if not self._varies(code.mask[keyword.end() : close], names):
                continue
            end = code.statement_end(close + 1)
            if keyword[1] == "switch":
                labels = [label.start() for label in code.find(r"\b(?:case|default)\b", (close, end))]
                yield from (("", span) for span in pairwise([*labels, end]))
                continue
            yield code[keyword.end(), close], (close, end)
            if other := code.at(end, r"\s*else\b"):
                yield "", (end, code.statement_end(other.end()))

    @cached_property
    def _assigned(self) -> dict[tuple[str, Function | None], list[str]]:
        """Map each name, and the function in which it is assigned or defined, to its values there."""
        found = defaultdict(list)
        pattern = r"#\s*define\s+(\w+)[ \t]+(?=(.+))|\b(\w+)\s*(?:[-+|&^<>]*=(?!=)|\{)(?=([^;,}]+))"
        for use in self.code.find(pattern):
            found[use[1] or use[3], self.code.function_at(use.start())].append(use[2] or use[4])
        return found

    @cached_property
    def _varying_everywhere(self) -> set[str]:
        """Return the functions and macros whose value depends on the thread."""
        code = self.code
        valued = (f for f in code.functions if not f.kernel and not code.has(r"\bvoid\s+\w+\s*\(", f.head))
        bodies = [*((function.name, function.body) for function in valued), *code.macros]
        return {name for name, body in bodies if code.has(_THREAD, body)}

    def _varies(self, expression: str, names: set[str]) -> bool:
        """Return whether `expression` depends on the thread, if the variables `names` do."""
        words = set(re.findall(_WORD, expression))
        return bool(re.search(_THREAD, expression) or words & names or words & self._varying_everywhere)

    def _varying_in(self, function: Function) -> set[str]:
        """Return the variables of `function` that depend on the thread, by following assignments."""
        code, name = self.code, function.name
        names = set() if function.kernel else {use[0] for use in code.find(_THREAD_PARAMETER, function.head)}
        if not function.kernel and name.isidentifier():  # add parameters that a caller fills from threadIdx
            if name not in self._varying_arguments:
                given = (argument for call in code.calls(name) for argument in enumerate(call.arguments))
                self._varying_arguments[name] = {index for index, span in given if code.has(_THREAD, span)}
            indices = self._varying_arguments[name]
            names |= {word for index, word in enumerate(code.parameters(function)) if index in indices}
        assignments = [(m[1] or m[3], m[2] or m[4] or "") for m in code.find(_ASSIGNMENT, function.body)]
        names |= {variable for variable, value in assignments if self._varies(value, set())}
        return spread(names, ((variable, re.findall(_WORD, value)) for variable, value in assignments))


def check(code: Code, context: Context) -> None:
    """Flag divergent barriers, partial masks and mixed warp sizes. Call it before `warps.port_warps`."""
    blocks = code.find(r"\bthread_block\b[\s&]+(\w+)|\b(\w+)\s*=\s*[\w:]*this_thread_block\b")
    group = any_of(block[1] or block[2] for block in blocks)
    barrier = (
        rf"{BARRIER}|\b{group}\s*\.\s*sync\b|\bsync\(\s*{group}\s*\)"
        rf"|\b{any_of(context.with_barrier)}\s*(?:<[^;()]*>\s*)?[(;]"
    )
    search, values = re.compile(barrier).finditer, _Values(code)
    for function in code.functions:
        barriers = [use.start() for use in search(code.mask, *function.body)]
        if function.device and len(barriers) > 1:
            _check_barriers(values, function, barriers)
    _check_masks(values)
    lanes = rf"\b__(?:shfl|ballot)\w*|{SYNC_INTRINSICS}|\bwarpSize\b|\btiled_partition\b"
    if context.rocm_branch_uses_64_lanes and (use := code.first(lanes)):
        code.flag(
            use.start(),
            "The program has a ROCm branch that counts 64 lanes to a warp, but the port keeps shuffles, votes "
            "and warpSize to 32. Use 32 in that branch, or port these calls for 64 lanes.",
        )


def _check_barriers(values: _Values, function: Function, barriers: list[int]) -> None:
    """Flag a barrier in a divergent branch if the other threads can reach a different barrier.

    CUDA counts arrivals by warp, so that works there. Two warps in one wavefront run the branches in turn.
    """
    code = values.code
    loops = [loop.start() for loop in code.find(r"\b(?:for|while|do)\b", function.body)]
    furthest = list(accumulate(map(code.statement_end, loops), max))
    for _, (start, end) in values.divergent_branches(function):
        first, after = bisect_left(barriers, start), bisect_left(barriers, end)
        # The other threads can reach a barrier after the branch, or an earlier one on the next loop iteration.
        outermost = bisect_left(furthest, end)
        reach = min([start, *loops[outermost : outermost + 1]])
        if first < after and (after < len(barriers) or bisect_left(barriers, reach) < first):
            code.flag(
                barriers[first],
                "Only some threads reach this barrier, and the others reach another. Two warps share a "
                "wavefront, which runs the branches in turn, so they do not meet. Move it out of the branch.",
            )
            return


def _check_masks(values: _Values) -> None:
    """Flag a constant, partial lane mask, unless an enclosing `if (lane < N)` admits exactly its lanes."""
    code = values.code
    masked = [(call, 0) for call in code.calls(rf"{SYNC_INTRINSICS}|__syncwarp") if call.arguments]
    # A helper that takes its mask as a parameter is checked where it is called.
    passed = dict.fromkeys((code.function_at(call.start), code[call.arguments[0]]) for call, _ in masked)
    helpers = dict.fromkeys(
        (helper.name, index)
        for helper, name in passed
        if helper and helper.name.isidentifier()
        for index, parameter in enumerate(code.parameters(helper))
        if parameter == name
    )
    masked += [(use, at) for name, at in helpers for use in code.calls(name) if at < len(use.arguments)]
    guards: dict[Function, dict[int | None, Callable[[int], bool]]] = {}
    for call, index in masked:
        function = code.function_at(call.start)
        mask = values.constant(code[call.arguments[index]], function)
        if mask is None or mask & _FULL_MASK == _FULL_MASK:
            continue
        mask &= _FULL_MASK
        if function and function not in guards:
            guards[function] = _lane_guards(values, function)
        guarded = guards[function].get((mask ^ (mask + 1)).bit_length() - 1) if function else None
        if not guarded or not guarded(call.start):
            code.flag(
                call.start,
                f"The mask {mask:#x} of {call.name} leaves out lanes that may call it. CUDA leaves that "
                "undefined, and the port's result may differ. Name every calling lane in the mask.",
            )


def _lane_guards(values: _Values, function: Function) -> dict[int | None, Callable[[int], bool]]:
    """Map each N to a test of whether a position of `function` is under an `if (lane < N)`."""
    spans = defaultdict(list)
    for condition, span in values.divergent_branches(function):
        if limit := re.fullmatch(r"[^<>|!?/]+<\s*(\w+)", condition):
            spans[values.constant(limit[1], function)].append(span)
    return {lanes: within(found) for lanes, found in spans.items()}
