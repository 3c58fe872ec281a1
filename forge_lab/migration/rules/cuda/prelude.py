"""Insert the helpers that a ported file needs at its top, so that it compiles without any header of ours."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from forge_lab.migration.rules.code import COMMENT, Code
from forge_lab.migration.rules.cuda import half_functions, intrinsics
from forge_lab.migration.rules.cuda.names import RUNTIME

_NEXT_COMMENT = re.compile(rf"\s*(?:{COMMENT})", re.S)
_GAP = re.compile(r"[ \t\r]*\n(?=[ \t\r]*[#\n])")
_HELPER = re.compile(r"\b(?:(?:forge_|FORGE_CUDA_|CUDART_|HIP_)\w+|FORGE_PREFERRED)")
_FP8 = re.compile(r"forge_(?:\w*fp8\w*|saturation_t|E4M3|E5M2|NOSAT|SATFINITE)")
_MACROS = (
    r"(?:#ifndef (?P<macro>__HIP_PLATFORM_AMD__|HIPBLAS_V2|USE_\w+)\b.*\n#define (?P=macro) 1\n#endif\n)*"
)
_OPENING = "// What CUDA has and HIP lacks, added by forge-lab migrate.\n"
_CLOSING = "// End of the additions.\n"
# What may come before the runtime's header.
_NOT_CODE = r"#\s*pragma\s+once|\ufeff|\A\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b"


@cache
def _sections() -> dict[str, tuple[list[str], str]]:
    """Parse helpers/*.h into {helper: (the cooperative-groups names that need it, its C++)}."""
    sections = {}
    for file in sorted(files(__package__).joinpath("helpers").iterdir(), key=str):
        for section in file.read_text(encoding="utf-8").split("\n//@ ")[1:]:
            title, _, body = section.partition("\n")
            name, _, words = title.partition(":")
            sections[name] = words.split(), body.strip()
    return sections


def definition(name: str) -> str | None:
    """Return the C++ of the helper `name`, or None if there is no such helper."""
    if name in _sections():
        return _sections()[name][1]
    return intrinsics.definition(name) or half_functions.definition(name)


def use_helpers(code: Code, defined: frozenset[str]) -> None:
    """Replace each `__x` with `forge_x` where that helper exists. `defined` holds the project's own names."""
    for use in code.find(r"(?<![\w.])(?:__(\w+)|((?:u|ll|ull)m(?:in|ax))(?=\s*\())"):
        helper = f"forge_{use[1] or use[2]}"
        if definition(helper) and not (use[2] and use[0] in defined):
            if not code.declares(use.start()):
                code.replace(use.span(), helper)
            elif use[0] not in code.macro_names:
                # The program defines __x itself, for an older CUDA. Rename that definition, to avoid a clash.
                code.replace(use.span(), f"own_{use[1]}")
    for use in code.find(r"(?<![\w.])(?:h2?tanh|make_bfloat162)(?=\s*\()"):
        if use[0] not in defined:
            code.replace(use.span(), f"forge_{use[0]}")
    code.commit()


def named_helpers(code: Code, groups: bool) -> set[str]:
    """Return the helpers that `code` uses. With `groups`, include those for cooperative groups."""
    words = code.words()
    names = {word for word in words if _HELPER.fullmatch(word) and definition(word)}
    names |= {"forge_fp8" for word in words if _FP8.fullmatch(word)}
    names -= code.macro_names
    if groups:
        if "cooperative_groups/" not in code.text and not code.has(r"::reduce\b"):
            words.discard("reduce")  # a common name for a program's own kernel
        names |= {name for name, (calls, _) in _sections().items() if words.intersection(calls)}
    return names


def bfloat16_helpers(code: Code, defined: frozenset[str]) -> set[str]:
    """Return the helpers for bfloat16 that `code` needs: the type, and overloads that older HIP lacks."""
    words = code.words() - defined
    overloads = set(filter(None, map(half_functions.overload, words)))
    named = any(re.match(r"__\w*bfloat16", word) for word in words)
    return overloads | {"forge_bfloat16"} if named else overloads


def define_macro(text: str, macro: str, reason: str) -> str:
    """Define `macro` at the top of `text`, so that no build file has to pass it. `reason` becomes a comment."""
    if re.search(rf"#\s*define\s+{macro}\b", text):
        return text
    top = _after_header_comment(text)
    return f"{text[:top]}#ifndef {macro}  // {reason}\n#define {macro} 1\n#endif\n{text[top:]}"


def add_prelude(
    text: str, helpers: Iterable[str] = (), lines: Iterable[str] = (), shared: bool = False
) -> str:
    """Insert HIP's runtime header, `lines`, and `helpers` with their dependencies before the code in `text`.

    Set `shared` if a host compiler may also read the file. Device code is then put under `#ifdef __HIPCC__`.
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
    start, included = _insertion_point(code)
    runtime = "" if included else f"#include <{RUNTIME}>\n"
    if runtime and shared:
        runtime = f"#ifdef __HIPCC__\n{runtime}#endif\n"
    if start and text[start - 1] not in "\n\ufeff":
        runtime = "\n" + runtime
    return text[:start] + runtime + (_OPENING + added + _CLOSING if blocks else added) + text[start:]


def _guard(name: str) -> str:
    return f"FORGE_HAS_{name.upper().removeprefix('FORGE_')}"


def _insertion_point(code: Code) -> tuple[int, bool]:
    """Return where to insert the helpers, and whether HIP's runtime header is included before that point."""
    position = top = _after_header_comment(code.text)
    for span, name in code.includes():
        before = code.mask[position : code.mask.rfind("#", 0, span[0])]
        if re.sub(_NOT_CODE, "", before).strip():
            break
        position = span[1] + 1
        end = code.mask.find("\n", position) + 1 or len(code.mask)
        if name == RUNTIME and code.text.count("/*", position, end) == code.text.count("*/", position, end):
            return end, True
        if code.text[span[1]] == '"' or "/" in name:
            break  # any but a standard header may need the runtime
    return top, False


def _after_header_comment(text: str) -> int:
    """Return the position after the file's opening comments and any macros from `define_macro`.

    A comment directly above a function belongs to that function, so the position is before it.
    """
    top = position = int(text.startswith("\ufeff"))
    while comment := _NEXT_COMMENT.match(text, position):
        position = comment.end()
        if gap := _GAP.match(text, position):
            top = gap.end()
    macros = re.compile(_MACROS).match(text, top)
    return macros.end() if macros else top
