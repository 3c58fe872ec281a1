"""Port warp intrinsics so that a warp stays 32 lanes, two to each 64-lane wavefront.

A block's threads fill wavefronts in the same order as warps, so each half of a wavefront is one warp. Every `32`,
`& 31` and 32-bit mask in the program then stays right, and only the intrinsics have to change.
"""

import re
from collections.abc import Iterator

from forge_lab.migration.rules.code import Code, Span, parenthesized, within

SYNC_INTRINSICS = r"__(?:shfl(?:_up|_down|_xor)?|ballot|any|all|uni|match_a(?:ny|ll)|reduce_[a-z]+)_sync"
MEMBER = r"\b\w+(?:\[[^\[\]]*\]|\(\))*(?:\s*(?:\.|->|::)\s*\w+(?:\[[^\[\]]*\]|\(\))*){0,16}?\s*(?:\.|->)\s*"


def port_warps(code: Code) -> None:
    """Rewrite `warpSize`, shuffles and votes for 32 lanes."""
    _warp_size(code)
    _shuffles(code)
    for call in code.calls("__ballot|__any|__all"):  # the forms from before CUDA 9
        already_ported = code.at(call.end, r"\s*>>\s*\(\s*__lane_id\(\)", 40)
        if call.arguments and not already_ported:
            code.replace((call.start, call.arguments[0][0]), f"{call.name}_sync(0xffffffffu, ")
    code.commit()


def only_printed(code: Code, span: Span) -> bool:
    """Return whether the value at `span` is passed directly to `printf`, `cout` or `cerr`."""
    start, end = code.statement(span[0])
    alone = re.search(r"(?:,|<<)\s*(?:\(\w+\)\s*)?$", code.mask[start : span[0]])
    ends = re.match(r"\s*(?:[,)]|<<|$)", code.mask[span[1] : end])
    return bool(alone and ends and code.has(r"printf|\bc(?:out|err)\b", (start, end)))


def _shuffles(code: Code) -> None:
    for call in code.calls(r"__shfl(?:_up|_down|_xor)?(?:_sync)?"):
        name = call.name.removesuffix("_sync")
        arguments = call.arguments[name != call.name :]
        if len(arguments) not in (2, 3) or code.has("__VA_ARGS__", (call.start, call.end)):
            code.flag(call.start, f"The arguments of {call.name} are hidden. Give it a width of 32 or less.")
            continue
        if name != call.name:
            if re.search(r"\+\+|--|(?<![=!<>])=(?!=)", code[call.arguments[0]]):
                code.flag(call.start, f"The mask of {call.name} has a side effect. Move it out of the call.")
                continue
            # Drop the mask. It only says which lanes to wait for, and a wavefront runs in lockstep.
            code.replace((call.start, arguments[0][0]), f"{name}(")
        if name == "__shfl":
            _wrap_source_lane(code, arguments)
        if len(arguments) == 2:
            code.insert(arguments[1][1], ", 32")
    code.commit()
    for alias in code.find(r"#\s*define\s+\w+\s+(__shfl\w*)\s*$"):
        code.flag(alias.start(1), f"{alias[1]} is renamed by a macro. Give each use a width of 32 or less.")


def _wrap_source_lane(code: Code, arguments: list[Span]) -> None:
    """Take a shuffle's source lane modulo the width, as CUDA does. HIP 5 would read from the other warp."""
    lane, width = code[arguments[1]], code[arguments[2]] if len(arguments) == 3 else "32"
    if lane == "0" or (width == "32" and re.fullmatch(r"(?:\w+|\([^()]*\)) & 31", lane)):
        return
    if lane.isdecimal() and width.isdecimal() and int(lane) < int(width):
        return
    last = int(width) - 1 if width.isdecimal() else f"({parenthesized(width)} - 1)"
    in_macro = code.function_at(arguments[1][0]) is None  # where a bare name may stand for an expression
    left, right = ("", "") if parenthesized(lane) == lane and not in_macro else ("(", ")")
    code.insert(arguments[1][0], left)
    code.insert(arguments[1][1], f"{right} & {last}")


def _warp_size(code: Code) -> None:
    """Replace the built-in `warpSize`, and the host's queries of it, with 32."""
    uses = code.find(r"(?<![.>])\bwarpSize\b(\s*=(?!=))?")
    own = within(_scopes(code, [use.start() for use in uses if use[1] or code.declares(use.start())]))
    for use in code.find(r"(?<![\w.])(?<!->)(?<!\w::)(?:::)?warpSize\b"):
        if not own(use.start()):
            code.replace(use.span(), "32")
    # If a struct of the program also has a member warpSize, replace it only on hipDeviceProp_t variables.
    fields = code.find(r"\bwarpSize\b")
    member = any(code.declares(f.start()) and not code.function_at(f.start()) for f in fields)
    devices = {name[1] for name in code.find(r"\bhipDeviceProp_t\b[\s*&]+(\w+)")}
    for use in code.find(rf"{MEMBER}warpSize\b(?!\s*(?:[-+*/]?=[^=]|\(|\+\+|--))"):
        if member and not devices.intersection(re.findall(r"\w+", use[0])):
            continue
        chained = code.follows(use.start(), ".", "->", "::", "(&", ", &")
        if not chained and not only_printed(code, use.span()) and not use[0].startswith("this"):
            code.replace(use.span(), "32")
    code.commit()
    for use in code.find(r"(?:\.|->)\s*warpSize\b(?!\s*=[^=])"):
        if not code.has(r"printf|\bc(?:out|err)\b|\bthis\b", code.statement(use.start())):
            code.flag(use.start(), "The device reports 64 lanes, but ported kernels work in groups of 32.")
    for call in code.calls("hipDeviceGetAttribute"):
        if len(call.arguments) == 3 and code[call.arguments[1]] == "hipDeviceAttributeWarpSize":
            code.replace(call.name_span, "forge_warp_size")
    code.commit()


def _scopes(code: Code, declarations: list[int]) -> Iterator[Span]:
    """Yield the span in which each variable declared at `declarations` shadows the built-in `warpSize`."""
    parentheses, blocks = (code.enclosing(declarations, bracket) for bracket in "({")
    for declaration in declarations:
        function = code.function_at(declaration)
        if function and declaration < function.body[0]:
            yield declaration, function.body[1]
        elif declaration in parentheses and not function:
            yield declaration, declaration + 1  # a parameter of a prototype
        else:
            start, end = blocks.get(declaration, (declaration, len(code.mask)))
            yield declaration if function else start, end
