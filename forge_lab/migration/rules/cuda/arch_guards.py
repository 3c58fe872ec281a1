"""Port tests of `__CUDA_ARCH__` and of CUDA's version. HIP defines neither, so they would silently turn false."""

import re

from forge_lab.migration.rules.code import Branch, Code, within
from forge_lab.migration.rules.cuda import ptx

# Volta: it has the *_sync intrinsics, and none of the later instructions that AMD's GPUs lack.
_CAPABILITY = 700
_ASSUMED = "HIP has no {}. The code for {} is used: check that it suits."
_VERSIONS = {
    "CUDA_VERSION": "FORGE_CUDA_VERSION",
    "CUDART_VERSION": "FORGE_CUDA_VERSION",
    "__CUDACC_VER_MAJOR__": "FORGE_CUDA_MAJOR",
    "__CUDACC_VER_MINOR__": "FORGE_CUDA_MINOR",
}


def port_guards(code: Code) -> None:
    """Replace these macros with a fixed compute capability and CUDA 11.8, and flag each use of their value."""
    groups = [g for g in code.conditionals() if any(code.has("__CUDA_ARCH__", b.condition) for b in g)]
    kept = within(branches[0].condition for branches in groups if _has_portable_fallback(code, branches))
    capability = max([_CAPABILITY, *(_required_capability(code, branches) for branches in groups)])
    tested = within(branch.condition for branches in groups for branch in branches)
    for use in code.find(r"(\bdefined\s*\(?\s*|#\s*ifn?def\s+)?\b(__CUDA_ARCH__)\b"):
        position = use.start(2)
        if kept(position):
            code.flag(position, "The PTX under this test is left out on AMD GPUs. Check the other branch.")
        elif use[1]:
            code.replace(use.span(2), "__HIP_DEVICE_COMPILE__")
        elif not code.declares(position):
            value = f"(__HIP_DEVICE_COMPILE__ * {capability})" if tested(position) else str(capability)
            code.replace(use.span(2), value)
            code.flag(position, _ASSUMED.format(use[2], capability))
    for use in code.find(rf"\b(?:{'|'.join(_VERSIONS)})\b"):
        if use[0] not in code.macro_names:
            code.replace(use.span(), _VERSIONS[use[0]])
            code.flag(use.start(), _ASSUMED.format(use[0], "CUDA 11.8"))
    code.commit()


def _has_portable_fallback(code: Code, branches: list[Branch]) -> bool:
    """Return whether the `#if` has untranslatable PTX and an `#else` that works without it."""
    if len(branches) != 2 or branches[1].keyword != "else" or branches[0].keyword == "ifndef":
        return False
    refuses = code.has(r"\b(?:error|assert|__builtin_trap)\b", branches[1].body)
    if refuses or code.has(r"[!<]", branches[0].condition):
        return False
    first, second = ([t is None for _, _, t in ptx.statements(code, branch.body)] for branch in branches)
    return any(first) and not any(second) and code.has(r"\w", branches[1].body)


def _required_capability(code: Code, branches: list[Branch]) -> int:
    """Return the compute capability that an `#if` needs if it has no usable `#else`, and otherwise 0.

    With a lower capability, the kernel would compile to an empty body.
    """
    last = branches[-1]
    if last.keyword == "else" and code.has(r"\w", last.body) and not code.has("error|assert|trap", last.body):
        return 0
    test = re.search(r"__CUDA_ARCH__\s*\)?\s*(>=|>|==)\s*(\d+)", code[branches[0].condition])
    return int(test[2]) + 10 * (test[1] == ">") if test else 0
