"""Port calls whose overloads differ in HIP, and syntax that nvcc accepts but Clang does not."""

import re

from forge_lab.migration.rules.code import Code, Span, any_of
from forge_lab.migration.rules.context import Context

# CUDA has templates for these, which take any pointer as the first argument.
_CASTS = {
    "hipFuncSetAttribute|hipFuncSetCacheConfig|hipFuncSetSharedMemConfig|hipLaunchKernel": "const void*",
    "hipMallocPitch|hipHostGetDevicePointer|hipGetSymbolAddress": "void**",
}
# Overloads that HIP gives a name of their own, by their number of arguments.
_OVERLOADS = {
    ("hipEventCreate", 2): "hipEventCreateWithFlags",
    ("hipGraphInstantiate", 3): "hipGraphInstantiateWithFlags",
}
_DEFAULTS = {
    ("hipStreamWaitEvent", 2): ", 0",
    ("hipGraphInstantiate", 2): ", nullptr, nullptr, 0",
    ("hipLaunchCooperativeKernel", 4): ", 0, nullptr",
    ("hipLaunchCooperativeKernel", 5): ", nullptr",
}
# A block of an AMD GPU may use all the shared memory of its compute unit without asking.
_PROPERTIES = {
    "sharedMemPerMultiprocessor": "maxSharedMemoryPerMultiProcessor",
    "sharedMemPerBlockOptin": "sharedMemPerBlock",
}
_SCALAR = "u?(?:char|short|int|long|longlong)|float|double"
_VECTOR = rf"(?:{_SCALAR})[1-4]|hip(?:fft)?(?:Float|Double)?Complex"
_COMPLEX = r"(?:float|double)2|hip(?:fft)?(?:Float|Double)?Complex"
_PREFERRED = " FORGE_PREFERRED"


def port_overloads(code: Code, context: Context) -> None:
    """Apply this file's rules to `code`, whose names have already been ported to HIP."""
    _fix_launch_syntax(code)
    for names, pointer in _CASTS.items():
        for call in code.calls(names):
            _cast(code, call.arguments[:1], pointer)
    for call in code.calls("hipFuncGetAttributes"):
        _cast(code, call.arguments[1:2], "const void*")
    for call in code.calls(r"hip\w+"):
        key = call.name, len(call.arguments)
        if key in _OVERLOADS:
            code.replace(call.name_span, _OVERLOADS[key])
        elif key in _DEFAULTS:
            code.insert(call.arguments[-1][1], _DEFAULTS[key])
    for old, new in _PROPERTIES.items():
        if not any(code.declares(use.start()) for use in code.find(rf"\b{old}\b")):
            code.sub(rf"(?:\.|->)\s*({old})\b", new)
    code.sub(r"\b(__device__\s+)__shared__|__shared__(\s+__device__)\b", "")
    code.sub(r"\b(?:inline\s+(?=(?:__\w+__\s+)*__forceinline__)|(?<=__forceinline__ )inline\s+)", "")
    _prefer_own_overloads(code, context)
    for size in (2, 3, 4):
        _pad_vector_initialisers(code, size)
    _cast_bit_counts(code)
    code.commit()


def needs_min_max(code: Code) -> bool:
    """Return whether `min` or `max` may be called on anything but ints, which HIP's might convert to int."""
    calls = [c for c in code.calls("min|max") if c.name not in code.macro_names and len(c.arguments) == 2]
    ints = _only_ints(code) | {"min", "max", "int"} if calls else set()
    return any(
        re.search(r"\.|->|\d[uUlLeE]|0[xX]|\d{10}", inside)
        or not ints.issuperset(re.findall(r"\b[A-Za-z_]\w*", inside))
        for inside in (code.mask[call.start : call.end] for call in calls)
    )


def _only_ints(code: Code) -> set[str]:
    """Return the names that are declared as int or defined as a number, and are nowhere declared otherwise."""
    ints = {match[1] for match in code.find(r"#\s*define\s+(\w+)\s+\d+\s*$")}
    ints.update(word for match in code.find(r"\bint\b([^;(){}]*)") for word in re.findall(r"\w+", match[1]))
    other = r"\b(?:float|double|long|unsigned|auto|u?int\d*_t|uint|size_t|[A-Z]\w*)\b[\s*&]+"
    ints -= {match[1] for match in code.find(rf"{other}(?=(?:int\s+)?(\w+))")}
    lists = (rest[1] for rest in code.find(rf"{other}([^;(){{}}]*)"))
    return ints - {name for rest in lists for name in re.findall(r",\s*(\w+)", rest)}


def _fix_launch_syntax(code: Code) -> None:
    """Join `<< <` and `>> >`, which formatters write and only nvcc accepts, and turn `{x, y}` into `dim3`."""
    for launch in code.find(r"(?<!operator)(?<!operator )(<\s*<\s*<)(?:(?!<<<)[^;])*?(>\s*>\s*>)(?=\s*\()"):
        for group, tight in ((1, "<<<"), (2, ">>>")):
            if launch[group] != tight:
                code.replace(launch.span(group), tight)
    for launch in code.find(r"<\s*<\s*<((?:(?!<<<)[^;])*?)>\s*>\s*>\s*\("):
        for start, end in code.split(launch.span(1))[:2]:
            if code.mask[start] + code.mask[end - 1] == "{}":
                code.replace((start, start + 1), "dim3(")
                code.replace((end - 1, end), ")")


def _cast_bit_counts(code: Code) -> None:
    """Cast `__popc` and `__ffs` to int in subtractions. HIP's are unsigned, so a negative result would wrap."""
    for call in code.calls("__popc|__popcll|__ffs|__ffsll"):
        start, end = code.statement(call.start)
        before = code.mask[start : call.start]
        around = f"{before} {code.mask[call.end : end]}".replace("->", ".").replace("--", "")
        # The wrapping is undone if the difference goes straight into 32 bits.
        narrowed = re.fullmatch(r"\s*(?:const\s+)?(?:int|unsigned(?: int)?)\s+\w+\s*=[\w\s+*-]*", around)
        if "-" in around and not narrowed and not before.endswith("(int)"):
            code.insert(call.start, "(int)")


def _with_aliases(code: Code, types: str) -> str:
    """Return a regex for `types` and for the file's typedefs, aliases and macros of them."""
    aliases = code.find(
        rf"\btypedef\s+(?:{types})\s+(\w+)\s*;|\busing\s+(\w+)\s*=\s*(?:{types})\s*;"
        rf"|#\s*define\s+(\w+)[ \t]+(?:{types})\s*$"
    )
    return f"{types}|{any_of(alias[1] or alias[2] or alias[3] for alias in aliases)}"


def _cast(code: Code, arguments: list[Span], pointer: str) -> None:
    for start, end in arguments:
        if not re.match(r"\(\s*(?:const\s+)?void\b|\w+_cast\b", code[start, end]):
            simple = re.fullmatch(r"&?\s*[\w:.\[\]()]+(?:<.*|->[\w.\[\]]+)?", code[start, end])
            code.insert(start, f"({pointer})" if simple else f"({pointer})(")
            code.insert(end, "" if simple else ")")


def _pad_vector_initialisers(code: Code, size: int) -> None:
    """Pad initialisers of vectors of `size` elements, such as `float4 v = {1}`, with zeros.

    CUDA's vectors are plain structs, so missing members are zero. HIP would repeat the first, or reject the code.
    """
    types = _with_aliases(code, f"(?:{_SCALAR}){size}")
    for match in code.find(rf"\b({types})\s+\w+\s*((?:\[[^\]]*\]\s*)*)=?\s*\{{([^{{}}]*)\}}"):
        given = code.split(match.span(3))
        first = code[given[0]] if given else ""
        named = [code.first(r"\.\s*(\w)\s*=\s*", span) for span in given]
        if not match[2] and first.startswith(".") and not re.match(r"\.\d", first):
            if "xyzw".startswith("".join(name[1] if name else "?" for name in named)):
                for name in filter(None, named):
                    code.replace(name.span(), "")
                code.insert(given[-1][1], ", 0" * (size - len(given)))
        elif match[2]:
            if len(given) == 1 and re.fullmatch(r"0\.?0*[fF]?", first):
                code.replace(given[0], "")
        elif 0 < len(given) < size and code[given[-1]] and (given[1:] or re.match(r"-?\.?\d", first)):
            code.insert(given[-1][1], ", 0" * (size - len(given)))


def _prefer_own_overloads(code: Code, context: Context) -> None:
    """Make the program's own float atomics and vector operators win over HIP's, which CUDA lacks."""
    atomics = (
        r"\batomic(?:Add|Sub|Min|Max|CAS|Exch)\s*(\()\s*(?:volatile\s+)?(?:float|double|unsigned long)\b"
    )
    shuffles = r"\b__shfl(?:_up|_down|_xor)?\s*(\()\s*(?:double|long|unsigned)\b"
    vector, signs = _with_aliases(code, _VECTOR), r"[-+*/%&|^]=|-(?=\s*\([^,()]*\))"
    signs += rf"|[*/](?=\s*\([^,()]*,\s*(?:const\s+)?(?:{vector})\b)"  # HIP 6 has these as plain functions
    # The header for complex numbers, which the libraries include, has binary operators that are no templates.
    library = re.compile(r"cu(?:Float|Double)?Complex|cu(?:fft|blas|sparse|solver)|hip_complex")
    if any(map(library.search, [*context.words, *(name for _, name in code.includes())])):
        signs += rf"|(?:[-+*/]|[=!]=)(?=\s*\(\s*(?:const\s+)?(?:{_with_aliases(code, _COMPLEX)})\b[^,()]*,)"
    operators = rf"\boperator\s*(?:{signs})\s*(\()\s*(?:const\s+)?(?:{vector})\b"
    for match in code.find(f"{atomics}|{shuffles}|{operators}"):
        end = code.closing(match.start(match.lastindex or 0)) + 1
        declaration = match[3] or code.declares(match.start())
        if declaration and code.at(end, r"\s*[{;]", 200):
            code.insert(end, _PREFERRED)
    # HIP's headers use the result of `+=` and the like, so the program's void versions must return a reference.
    void = rf"\b(void)\s+operator\s*[-+*/]=\s*\(\s*({vector})\s*&\s*(\w+)[^(){{}};]*\)\s*([{{;])"
    for match in code.find(void):
        end = code.closing(match.start(4)) if match[4] == "{" else match.end()
        if not code.has(r"\breturn\b", (match.end(), end)):
            code.replace(match.span(1), f"{match[2]}&")
            if match[4] == "{":
                code.insert(match.end() + len(code.mask[match.end() : end].rstrip()), f" return {match[3]};")
