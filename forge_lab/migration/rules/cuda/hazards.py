"""Flag code that compiles but may be wrong on AMD GPUs, and explain features that cannot be ported."""

import re

from forge_lab.migration.report import NARROW_BALLOT
from forge_lab.migration.rules.code import Call, Code
from forge_lab.migration.rules.context import Context
from forge_lab.migration.rules.cuda.warps import MEMBER, only_printed

# Patterns, and the reason reported for each.
_FLAG_FIRST_USE = {
    r"\bwmma\s*::": "WMMA is not ported. rocWMMA spreads a fragment over 64 lanes, so the warp indices and "
    "launch sizes change with it, and the shapes depend on the GPU.",
    r"\bhipblas(?:Gemm\w*Ex|Lt\w+)\b": "hipBLAS has fewer combinations of data type and compute type than cuBLAS, "
    "and refuses the others when it is called. Check that it has this one.",
    r"\bhipblasSetMathMode\b|\b\w+_FAST_TF32\b": "TF32 and tensor-core modes differ on AMD GPUs. Check the precision.",
    r"\bhiprand(?:_init|CreateGenerator)\b": "hipRAND gives other numbers than cuRAND for the same seed.",
    r"\bhipProfilerSt(?:art|op)\b": "HIP's profiler calls return hipErrorNotSupported. Use rocprof and ROCTx.",
    r"\bhip(?:rtcCreateProgram|ModuleLoad\w*)\b": "Code that is loaded or compiled at run time is not ported. "
    "Port it too, and build a code object in place of PTX or a cubin.",
    r"\bhipFuncAttributeMaxDynamicSharedMemorySize\b": "A block has at most 64 KiB of shared memory on most AMD "
    "GPUs, whatever it asks for. Check the size.",
    r"\b__nanosleep\b|\bforge_nanosleep\b": "The sleep is approximate, and holds up all 64 lanes of the wavefront.",
    r"\bhipDeviceAttributeComputeCapabilityM\w+": "AMD GPUs report their gfx number as the compute capability.",
    r"\b__hip_fp8_\w+|\bHIP_R_8F_\w+": "gfx942 has the FNUZ kinds of fp8, whose bits differ from CUDA's. Check "
    "stored values.",
    r"\bhipCtx(?:[GS]et(?:CacheConfig|SharedMemConfig)|GetFlags|GetApiVersion)\b": "On AMD GPUs this call only "
    "returns hipErrorNotSupported.",
    r"\bhip(?:Runtime|Driver)GetVersion\b": "This gives HIP's version, which counts differently from CUDA's.",
    r"\b__CUDA(?:_ARCH_LIST|CC_VER|_ARCH_FEAT_\w+)?__": "HIP does not define this macro, so a test of it is false.",
    r"\b__cluster_dims__|\bthis_cluster\b": "AMD GPUs have no clusters of blocks.",
    r"\bhipAccessPolicyWindow\b|\baccessPolicyWindow\b": "AMD GPUs have no persisting L2 window.",
    r"\bnvml[A-Z]\w+": "NVML is not ported. AMD SMI does its work, through another interface.",
    r"\bC10_WARP_SIZE\b|\bat::cuda::warp_size\b": "PyTorch for ROCm gives 64 here, but ported kernels work in "
    "groups of 32.",
    r"\b__(?:u?ll2(?:float|double)|d(?:fma|div|rcp|sqrt)|fmaf?)_r[duz]\b": "HIP may lack this rounding mode, or "
    "round to nearest in its place.",
}
_FLAG_EVERY_USE = {
    r"\bhipcub::(?:Warp[A-Z]\w*|Shuffle\w+|LaneId|LaneMask\w+)|\bWarp(?:Reduce|Scan)\s*<[^,<>]*>|\bCUB_PTX_WARP\w+"
    r"|\bBLOCK_\w+_WARP_TRANSPOSE\w*": "hipCUB's warps have 64 lanes unless they are given 32 as a template argument.",
    r'\bhipMemcpy(?:To|From)Symbol\w*\s*\(\s*"': "HIP takes a symbol itself, not its name in quotes.",
}
_TEXTURES = r"\b(?:tex(?:[123]D|Cubemap)\w*|surf[123]D\w+)\s*[(<]|\bhipCreate(?:Texture|Surface)Object\b"
# A loop whose one statement tries a lock or reads a flag.
_POLLS = (
    r"\b(?:do\b|(?:while|for(?=\s*\(\s*;))\s*\([^(){}]*\))(?:\s*\{)?\s*(?!\s)[^;{}]{0,500}"
    r"(?:\batomicExch\b|\batomicCAS\s*\([^,;]*,\s*\d|\batomic(?:Add|Or)\s*\([^,;]*,\s*0\s*\)|\(\s*volatile\b)"
    r"[^;{}]*(?:;|\{\s*break\s*;\s*\})\s*(?:\}|while\b)"
)
_INT32 = r"(?<!long )\b(?:unsigned|int|uint|u?int32_t)"


def check(code: Code, context: Context) -> None:
    """Flag the hazards in `code`, whose names have already been ported to HIP."""
    for pattern, reason in _FLAG_FIRST_USE.items():
        if use := code.first(pattern):
            code.flag(use.start(), reason)
    for pattern, reason in _FLAG_EVERY_USE.items():
        for use in code.find(pattern):
            code.flag(use.start(), reason)
    if re.match(r"gfx9[45]", context.arch):
        for use in code.find(_TEXTURES):
            code.flag(use.start(), f"{context.arch} has no texture units. Read from a plain buffer.")
    for use in code.find(r"<<<"):
        if code.on_device(use.start()):
            code.flag(use.start(), "A kernel cannot launch a kernel in HIP. Launch it from the host.")
    loops = [loop.start for loop in code.calls("while") if _is_spin_loop(code, loop)]
    for start in filter(code.on_device, [*loops, *(loop.start() for loop in code.find(_POLLS))]):
        reason = "The lanes of a wavefront do not advance independently."
        code.flag(start, f"{reason} If one waits here for another of the same 64, it waits for ever.")
    clocks = [call for call in code.calls("clock|clock64") if code.on_device(call.start)]
    if clocks:
        reason = "The device's clock ticks at another rate on AMD GPUs. Check what counts on it."
        code.flag(clocks[0].start, reason)
    majors = code.find(rf"{MEMBER}major\b") if "cudaDeviceProp" in context.words else ()
    if test := next((use for use in majors if not only_printed(code, use.span())), None):
        code.flag(test.start(), "AMD GPUs report their gfx number as the compute capability: gfx90a is 9.0.")


def _is_spin_loop(code: Code, loop: Call) -> bool:
    """Return whether the `while` loop only waits for memory to change."""
    condition, after = code.mask[loop.start : loop.end], code.mask[loop.end : loop.end + 200]
    # These calls make it a lock, and not a compare-and-swap retry loop.
    if re.search(r"\batomicExch|\batomicCAS\s*\([^,]*,\s*\d", condition):
        return True
    idle = re.match(r"\s*(?:;|\{\s*\}|\{?\s*(?:forge_nanosleep|__threadfence))", after)
    closes_do = after.lstrip().startswith(";") and code.follows(loop.start, "}")
    works = re.search(r"\+\+|--|(?<![=!<>])=(?!=)|\bclock|\batomicCAS", condition)
    return bool(idle and not works and (not closes_do or re.search(r"volatile|atomic", condition)))


def check_wavefronts(code: Code) -> None:
    """Flag code that was already HIP, and so keeps its 64 lanes, but seems to assume 32."""
    for use in code.find(rf"(?:{_INT32}\s+\w+\s*=|\b__(?:popc|ffs|clz|brev)\s*\()\s*__ballot(?:_sync)?\s*\("):
        if not code.at(code.closing(use.end() - 1) + 1, r"\s*>>", 19):
            code.flag(use.start(), NARROW_BALLOT)
    if lanes := code.first(r"[%/]\s*32\b|&\s*(?:31|0x1[fF])\b|>>\s*5\b|=\s*16\s*;|WARP\w*[\s=]+32\b"):
        assumed = f"but line {code.line(lanes.start())} seems to count on 32"
        for call in code.calls(r"__shfl(?:_up|_down|_xor)?|__any|__all"):
            if len(call.arguments) < 3:
                code.flag(call.start, f"{call.name} spans all 64 lanes of a wavefront, {assumed}.")
        if size := code.first(r"\bwarpSize\b"):
            code.flag(size.start(), f"warpSize is 64 on Instinct GPUs, {assumed}.")
