"""What the rules for one file are given, the facts about its project, and what they return."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from forge_lab.migration.report import Finding
from forge_lab.migration.rules.code import Code

BARRIER = (
    r"\b(?:__syncthreads\w*\s*\(|(?:block|cta|this_thread_block\(\))\.sync\b|sync\(\s*(?:block|cta)\s*\))"
)
_PTX_BARRIER = r"\bbar(?:rier)?(?:\.cta)?\.(?:sync|red|arrive)"
_CUDA_LIKE = r"\b(?:cu[a-zA-Z]|CU[A-Z_]|__[a-z]|u?l{0,2}m(?:in|ax)\b|h2?[a-z]{3,5}\d*\b|make_b)\w*"
_VARIABLE = rf"({_CUDA_LIKE})\s*(?:=(?!=)|\[)|\b(?:void|char|int|float|double)\s*[*&]+\s*({_CUDA_LIKE})"
_ROCM_TEST = r"(?i)rocm|(?<![a-z])hip|amd(?!64)|__gfx|__CUDACC__|__NVCC__"
_WARP_SIZE_64 = (
    r"(?i)(?:warp|wave|lane|simd|subgroup|\bwf|\bws)\w*(?:\s*\(\s*\)\s*\{\s*return)?[\s=({]+(?:64|63|0x3f)u?\b"
    r"|#\s*define\s+\w+[\s(]+(?:64|warpSize)u?[\s)]*$|[={]\s*(?:64|warpSize)u?\s*[;,}]|return\s+64u?\s*;"
    r"|__AMDGCN_WAVEFRONT_SIZE|0xf{16}|#\s*define\s+\w*(?:log|shift|bits)\w*[\s(]+6\b"
)
# Inside an #if branch that the rules skip, these span all 64 lanes.
_WHOLE_WAVEFRONT = r"\bwarpSize\b|\b__(?:ballot|any|all|lane_id)\s*\(|\b__shfl(?:_up|_down|_xor)?\s*\("


class Ported(NamedTuple):
    """The rules' result for one file."""

    text: str
    aligned: str  # `text` without the added lines, so that its line numbers are the input's
    findings: list[Finding]  # at the input's line numbers


@dataclass(frozen=True)
class Context:
    """Project-wide facts, so that all files are ported consistently, plus two about the current file."""

    arch: str = "gfx90a"
    words: frozenset[str] = frozenset()  # every identifier in the project's C++
    defined: frozenset[str] = frozenset()  # CUDA-like names that the project declares itself
    with_barrier: frozenset[str] = frozenset()  # device functions and macros that reach a barrier
    rocm_branch_uses_64_lanes: bool = False  # an #if branch for ROCm assumes a warp size of 64
    scripts: str = ""  # the text of the build files and scripts
    # The new name of each NAME.cu for which NAME.hip already existed.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # For the current file: the new spelling of each #include that names a project file.
    local: Mapping[str, str] = field(default_factory=dict)
    # For the current line of a script: the earlier lines that it continues with a backslash.
    continued: str = ""

    @classmethod
    def of(cls, sources: Iterable[str], arch: str, scripts: Iterable[str] = ()) -> Context:
        """Collect the context from the texts of the C++ `sources` and of the build files and `scripts`."""
        words: set[str] = set()
        defined: set[str] = set()
        with_barrier: set[str] = set()
        callers: list[tuple[str, set[str]]] = []
        wide = False
        for code in map(Code, sources):
            words |= code.words()
            defined |= {name[0] for name in code.find(_CUDA_LIKE) if code.declares(name.start())}
            defined |= {name[1] or name[2] for name in code.find(_VARIABLE)}
            bodies = [(f.name, f.body) for f in code.functions if f.device and not f.kernel]
            for name, body in [*bodies, *code.macros]:
                if name.isidentifier():
                    callers.append((name, set(re.findall(r"\w+", code.mask[slice(*body)]))))
                    if code.has(BARRIER, body) or re.search(_PTX_BARRIER, code[body]):
                        with_barrier.add(name)
            wide = wide or _rocm_branch_uses_64_lanes(code)
        reaching = frozenset(spread(with_barrier, callers))
        return cls(arch, frozenset(words), frozenset(defined), reaching, wide, "\n".join(scripts))

    @property
    def uses_bfloat16(self) -> bool:
        return any(re.match(r"(?:__|nv_)\w*bfloat16", word) for word in self.words)

    def with_new_names(self, text: str) -> str:
        """Rename each .cu file, glob and suffix rule that `text` mentions to its .hip name."""
        mention = r"(?<![\w.+-])[\w.+-]*\.cu(?![\w(]|\.\w)"
        text = re.sub(r"^\.cu(?=\.\w+ *:)", ".hip", text)  # a suffix rule of make
        return re.sub(mention, lambda name: self.renamed.get(name[0], f"{name[0][:-3]}.hip"), text)


def spread(names: Iterable[str], definitions: Iterable[tuple[str, Iterable[str]]]) -> set[str]:
    """Return `names`, and all that depend on them. Each of `definitions` is a name and the words that it uses."""
    users = defaultdict(list)
    for name, words in definitions:
        for word in words:
            users[word].append(name)
    reached = list(names)
    for name in reached:
        reached += users.pop(name, [])
    return set(reached)


def _rocm_branch_uses_64_lanes(code: Code) -> bool:
    for branches in code.conditionals():
        conditions = " ".join(code.full_mask[slice(*branch.condition)] for branch in branches)
        include_guard = len(branches) == 1 and branches[0].keyword == "ifndef"
        for branch in branches if not include_guard and re.search(_ROCM_TEST, conditions) else ():
            body = code.full_mask[slice(*branch.body)]
            if re.search(_WARP_SIZE_64, body, re.M):
                return True
            for use in re.finditer(_WHOLE_WAVEFRONT, body):
                start = branch.body[0] + use.start()
                call = code.full_mask[start : start + 200]
                has_width = "shfl" in use[0] and re.match(r"[^;\n]*,[^;\n]*,", call)
                if code.mask[start] == " " and not has_width:
                    return True
    return False
