"""Reject a model's patch that drops work. Compiling is not enough, because an empty kernel compiles too."""

import re
from collections import Counter, defaultdict

from forge_lab.migration.rules.code import COMMENT, Code, Function

# What a patch must not lose, in C++ or in PTX.
_SYNCHRONIZATION = {
    "barrier": r"__syncthreads|\bbar(?:rier)?(?:\.cta)?\.(?:sync|red|arrive)|(?:\.|::)sync\(|s_barrier|arrive_and_wait",
    "memory fence": r"__threadfence|\bmembar\.|\bfence\.|amdgcn_fence",
    "warp barrier": r"syncwarp|\bbar\.warp",
    "atomic operation": r"\batomic(?:_ref|[A-Z])|__hip_atomic|\b(?:atom|red)\.",
    "exchange between lanes": r"shfl|ballot|\bvote\.",
}


def rejection_reason(before: str, after: str, rearranged: bool = False) -> str:
    """Return why the patched file `after` is rejected, such as "lost a barrier", or "" if it is accepted.

    A patch may add functions, includes and macros. With `rearranged` it may also have fewer statements and barriers
    than `before`, as when a barrier is moved out of two branches.
    """
    old, new = Code(before), Code(after)
    unpaired, pairs = defaultdict(list), []
    for function in reversed(new.functions):
        unpaired[function.name, function.kernel].append(function)
    for function in old.functions:
        if not (same := unpaired[function.name, function.kernel]):
            return f"lost the function {function.name}"
        pairs.append((function, same.pop()))
    remaining = [function for same in unpaired.values() for function in same]
    if any(not new.has(r"\w", f.body) or _dropped_variable(new, f, f, new) for f in remaining):
        return "added a function that ignores its arguments"
    if _protected_directives(old, old) != _protected_directives(new, old):
        return "changed the preprocessor's lines"
    for what, pattern in _SYNCHRONIZATION.items():
        was, now = (
            len(re.findall(pattern, re.sub(COMMENT, "", text, flags=re.S))) for text in (before, after)
        )
        if now < (min(was, 1) if rearranged else was):
            return f"lost {'an' if what[0] in 'ae' else 'a'} {what}"
    kept = {"a launch": r"<<<", "a store": r"(?:\]|\*\s*\w+|->\w+)\s*[-+*/|&^]?=(?!=)|\batomic[A-Z]"}
    kept |= {} if rearranged else {"a statement": r"[^\s;{}]\s*;"}
    for what, pattern in kept.items():
        if len(list(new.find(pattern))) < len(list(old.find(pattern))):
            return f"lost {what}"
    skipping = r"\breturn\b|\bgoto\b|\b(?:if|while)\s*\(\s*(?:0|false)\s*\)|\b_Pragma\b|\(void\)"
    for was_function, function in pairs:
        if len(list(new.find(skipping, function.body))) > len(list(old.find(skipping, was_function.body))):
            return f"skips a part of {function.name}"
        if unused := _dropped_variable(old, was_function, function, new):
            return f"no longer uses {unused}"
    return ""


def _dropped_variable(old: Code, was: Function, now: Function, new: Code) -> str:
    """Return a parameter or variable that the function `was` used and its patched version `now` does not.

    For a newly added function, pass it as both: the result is then a parameter that it ignores.
    """
    parameters = re.findall(r"[\s*&](\w+)\s*(?:\[\w*\]\s*)*[,)]", old.mask[slice(*was.head)])
    variables = [name[1] for name in old.find(r"\b(\w+)\s*[=;,\[]", was.body) if old.declares(name.start())]
    counts = [
        Counter(re.findall(r"\w+", code.mask[f.head[0] : f.body[1]])) for code, f in ((old, was), (new, now))
    ]
    for name in [*parameters, *(variables if was is not now else ())]:
        before, after = (count[name] for count in counts)
        dropped = after == 1 or (not after and name in parameters)
        if dropped and (before > 1 or was is now):
            return name
    return ""


def _protected_directives(code: Code, original: Code) -> list[list[str]]:
    """Return the preprocessor lines that a patch must keep: all but includes, unrolling and new macros."""
    words = original.words()
    lines = [[directive[1], *re.findall(r"\w+|\S", directive[2])] for directive in code.directives()]
    free = (["include"], ["pragma", "unroll"])
    return [
        w
        for w in lines
        if w[:1] not in free and w[:2] not in free and not (w[0] == "define" and words.isdisjoint(w[1:2]))
    ]
