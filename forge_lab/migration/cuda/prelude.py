"""The helpers that a ported file needs, written at its top so that it compiles by itself."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from forge_lab.migration.code import COMMENT, Code
from forge_lab.migration.cuda import halves, intrinsics
from forge_lab.migration.cuda.names import RUNTIME

_NEXT_COMMENT = re.compile(rf"\s*(?:{COMMENT})", re.S)
_GAP = re.compile(r"[ \t\r]*\n(?=[ \t\r]*[#\n])")
_HELPER = re.compile(r"\b(?:(?:forge_|FORGE_CUDA_|CUDART_|HIP_)\w+|FORGE_PREFERRED)")
_FP8 = re.compile(r"forge_(?:\w*fp8\w*|saturation_t|E4M3|E5M2|NOSAT|SATFINITE)")
_MACROS = (
    r"(?:#ifndef (?P<macro>__HIP_PLATFORM_AMD__|HIPBLAS_V2|USE_\w+)\b.*\n#define (?P=macro) 1\n#endif\n)*"
)
_OPENING, _CLOSING = (
    "// What CUDA has and HIP lacks, added by forge-lab migrate.\n",
    "// End of the additions.\n",
)


@cache
def _sections() -> dict[str, tuple[list[str], str]]:
    """Each section of helpers/*.h: the words of cooperative groups that call for it, and its text."""
    sections = {}
    for file in sorted(files(__package__).joinpath("helpers").iterdir(), key=str):
        for section in file.read_text(encoding="utf-8").split("\n//@ ")[1:]:
            title, _, body = section.partition("\n")
            name, _, words = title.partition(":")
            sections[name] = words.split(), body.strip()
    return sections


def definition(name: str) -> str | None:
    return (
        _sections()[name][1]
        if name in _sections()
        else intrinsics.definition(name) or halves.definition(name)
    )


def use_helpers(code: Code, defined: frozenset[str]) -> None:
    """Call `forge_x` in place of `__x` wherever there is such a helper."""
    for use in code.find(r"(?<![\w.])(?:__(\w+)|((?:u|ll|ull)m(?:in|ax))(?=\s*\())"):
        helper = f"forge_{use[1] or use[2]}"
        if definition(helper) and not (use[2] and use[0] in defined):
            # A program's own version, for a CUDA that lacked it, keeps its callers under another name.
            own = code.declares(use.start()) and not code.has(rf"#\s*define\s+{use[0]}\b")
            if not code.declares(use.start()) or own:
                code.replace(use.span(), f"own_{use[1]}" if own else helper)
    for use in code.find(r"(?<![\w.])(?:h2?tanh|make_bfloat162)(?=\s*\()"):
        if use[0] not in defined:
            code.replace(use.span(), f"forge_{use[0]}")
    code.commit()


def named_helpers(code: Code, groups: bool) -> set[str]:
    """The helpers that `code` uses. With `groups`, they include the parts of our cooperative groups."""
    words = code.words()
    names = {word for word in words if _HELPER.fullmatch(word) and definition(word)}
    names |= {"forge_fp8" for word in words if _FP8.fullmatch(word)}
    names -= {match[1] for match in code.find(r"#\s*define\s+(\w+)")}
    if groups:
        if "cooperative_groups/" not in code.text and not code.has(r"::reduce\b"):
            words.discard("reduce")  # a common name for a program's own kernel
        names |= {name for name, (calls, _) in _sections().items() if words.intersection(calls)}
    return names


def bfloat16_helpers(code: Code, defined: frozenset[str]) -> set[str]:
    """The bfloat16 type, if `code` names it or a function for it, and the overloads that an older HIP lacks."""
    words = code.words() - defined
    overloads = set(filter(None, map(halves.overload, words)))
    named = any(re.match(r"__\w*bfloat16", word) for word in words)
    return overloads | {"forge_bfloat16"} if named else overloads


def define_macro(text: str, macro: str, reason: str) -> str:
    """`text` with `macro` defined ahead of all its code, so that no build file has to pass it."""
    if re.search(rf"#\s*define\s+{macro}\b", text):
        return text
    top = _top(text)
    return f"{text[:top]}#ifndef {macro}  // {reason}\n#define {macro} 1\n#endif\n{text[top:]}"


def add_prelude(
    text: str, helpers: Iterable[str] = (), lines: Iterable[str] = (), shared: bool = False
) -> str:
    """`text` with HIP's runtime, `lines` and `helpers` ahead of its code, as nvcc puts CUDA's runtime there.

    A `shared` file may also be read by a host compiler, which must not see device code.
    """
    blocks: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in blocks and (body := definition(name)) and f"#define {_guard(name)}\n" not in text:
            for needed in _HELPER.findall(body):
                if needed != name:
                    add(needed)
            blocks[name] = f"#ifndef {_guard(name)}\n#define {_guard(name)}\n{body}\n#endif\n"

    for name in sorted(helpers):
        add(name)
    added = "".join(f"{line}\n" for line in lines if line not in text)
    for body in blocks.values():
        added += f"#ifdef __HIPCC__\n{body}#endif\n" if shared and "__device__" in body else body
    if _CLOSING in text:
        return text.replace(_CLOSING, added + _CLOSING, 1)
    code = Code(text)
    start, included = _start(code)
    runtime = "" if included else f"#include <{RUNTIME}>\n"
    if runtime and shared:
        runtime = f"#ifdef __HIPCC__\n{runtime}#endif\n"
    if start and text[start - 1] not in "\n\ufeff":
        runtime = "\n" + runtime
    return text[:start] + runtime + (_OPENING + added + _CLOSING if blocks else added) + text[start:]


def _guard(name: str) -> str:
    return f"FORGE_HAS_{name.upper().removeprefix('FORGE_')}"


def _start(code: Code) -> tuple[int, bool]:
    """Where additions go, and whether the runtime is included by then: after its include, or else at the top."""
    position = top = _top(code.text)
    for span, name in code.includes():
        before = code.mask[position : code.mask.rfind("#", 0, span[0])]
        if re.sub(
            r"#\s*pragma\s+once|\ufeff|\A\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b", "", before
        ).strip():
            break
        position = span[1] + 1
        end = code.mask.find("\n", position) + 1 or len(code.mask)
        if name == RUNTIME and code.text.count("/*", position, end) == code.text.count("*/", position, end):
            return end, True
        if code.text[span[1]] == '"' or "/" in name:
            break  # any but a standard header may need the runtime
    return top, False


def _top(text: str) -> int:
    """The position after the comments that open the file, and after the macros of `define_macro`.

    A comment that stands right above a function belongs to it, and is not passed.
    """
    top = position = int(text.startswith("\ufeff"))
    while comment := _NEXT_COMMENT.match(text, position):
        position = comment.end()
        if gap := _GAP.match(text, position):
            top = gap.end()
    macros = re.compile(_MACROS).match(text, top)
    return macros.end() if macros else top
