"""Tests of `__CUDA_ARCH__` and of CUDA's version. HIP defines neither, so they would silently turn false."""

import re

from forge_lab.migration.code import Branch, Code
from forge_lab.migration.cuda import ptx

# Volta: it has the *_sync intrinsics, and none of the later instructions that AMD's GPUs lack.
_CAPABILITY = 700
_VERSIONS = {
    "CUDA_VERSION": "FORGE_CUDA_VERSION",
    "CUDART_VERSION": "FORGE_CUDA_VERSION",
    "__CUDACC_VER_MAJOR__": "FORGE_CUDA_MAJOR",
    "__CUDACC_VER_MINOR__": "FORGE_CUDA_MINOR",
}


def port_guards(code: Code) -> None:
    groups = [
        arms for arms in code.conditionals() if any(code.has("__CUDA_ARCH__", a.condition) for a in arms)
    ]
    kept = [arms[0].condition for arms in groups if _has_portable_arm(code, arms)]
    capability = max([_CAPABILITY, *(_required(code, arms) for arms in groups)])
    conditions = [arm.condition for arms in groups for arm in arms]
    for use in code.find(r"(\bdefined\s*\(?\s*|#\s*ifn?def\s+)?\b(__CUDA_ARCH__)\b"):
        position = use.start(2)
        if any(start <= position < end for start, end in kept):
            code.flag(position, "The PTX under this test is left out on AMD GPUs. Check the other arm.")
        elif use[1]:
            code.replace(use.span(2), "__HIP_DEVICE_COMPILE__")
        elif not code.declares(position):
            tested = any(start <= position < end for start, end in conditions)
            code.replace(
                use.span(2), f"(__HIP_DEVICE_COMPILE__ * {capability})" if tested else str(capability)
            )
            code.flag(
                position, f"HIP has no __CUDA_ARCH__. The code for {capability} is used: check that it suits."
            )
    for use in code.find(rf"\b(?:{'|'.join(_VERSIONS)})\b"):
        if not code.has(rf"#\s*define\s+{use[0]}\b"):
            code.replace(use.span(), _VERSIONS[use[0]])
            code.flag(
                use.start(), f"HIP has no {use[0]}. The code for CUDA 11.8 is used: check that it suits."
            )
    code.commit()


def _has_portable_arm(code: Code, arms: list[Branch]) -> bool:
    """PTX that no rule knows, where the program has an `#else` that does without."""
    if len(arms) != 2 or arms[1].keyword != "else" or arms[0].keyword == "ifndef":
        return False
    if code.has(r"[!<]", arms[0].condition) or code.has(r"\b(?:error|assert|__builtin_trap)\b", arms[1].body):
        return False
    first, second = ([t is None for _, _, t in ptx.statements(code, arm.body)] for arm in arms)
    return any(first) and not any(second) and code.has(r"\w", arms[1].body)


def _required(code: Code, arms: list[Branch]) -> int:
    """The capability that a test without an alternative asks for. With less, a kernel would lose its body."""
    last = arms[-1]
    if (
        last.keyword == "else"
        and code.has(r"\w", last.body)
        and not code.has(r"error|assert|trap", last.body)
    ):
        return 0
    test = re.search(r"__CUDA_ARCH__\s*\)?\s*(>=|>|==)\s*(\d+)", code[arms[0].condition])
    return int(test[2]) + 10 * (test[1] == ">") if test else 0
