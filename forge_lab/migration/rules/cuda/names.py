"""Rename CUDA's API and headers, in code only. names.txt has the names, and this file the exceptions."""

import re
from functools import cache
from importlib.resources import files

from forge_lab.migration.rules.code import Code
from forge_lab.migration.rules.context import Context

RUNTIME = "hip/hip_runtime.h"

# Deliberate differences from hipify-perl.
DIFFERENCES = {
    # HIP declares these with other capitals.
    "cudaDevAttrMaxBlocksPerMultiprocessor": "hipDeviceAttributeMaxBlocksPerMultiProcessor",
    "CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR": "hipDeviceAttributeMaxBlocksPerMultiProcessor",
    "CU_DEVICE_ATTRIBUTE_MULTI_GPU_BOARD_GROUP_ID": "hipDeviceAttributeMultiGpuBoardGroupID",
    # On AMD GPUs, the function and the attribute of the same name only return an error.
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cudaDevAttrMaxSharedMemoryPerBlockOptin": "hipDeviceAttributeMaxSharedMemoryPerBlock",
    # HIP 5's hipHostAlloc takes only a void**.
    "cudaHostAlloc": "hipHostMalloc",
    # hip_bfloat16 is another type, without CUDA's functions.
    "nv_bfloat16": "__hip_bfloat16",
}
# Names that hipify-perl does not port.
_ADDITIONS = {
    "CUBLAS_GEMM_DEFAULT_TENSOR_OP": "HIPBLAS_GEMM_DEFAULT",
    "cudaMemLocationTypeHost": "hipMemLocationTypeHost",  # the helper forge_locations defines it before HIP 7.1
    **{f"nvtx{name}": f"roctx{name}" for name in ("Mark", "MarkA", "RangePush", "RangePushA", "RangePop")},
    **{f"nvtx{name}": f"roctx{name}" for name in ("RangeStart", "RangeStartA")},
    "nvtxRangeEnd": "roctxRangeStop",
    "nvtxRangeId_t": "roctx_range_id_t",
    "cudaSharedmemCarveoutDefault": "(-1)",
    "cudaSharedmemCarveoutMaxL1": "0",
    "cudaSharedmemCarveoutMaxShared": "100",
    "nv_bfloat162": "__hip_bfloat162",
    "nv_half": "__half",
    "__nv_half": "__half",
    "nv_half2": "__half2",
    "__nv_half2": "__half2",
    "__builtin_align__": "__align__",
    "__assume": "__builtin_assume",
    "__NVCC__": "__HIPCC__",
    "__trap": "__builtin_trap",
    "__brkpt": "__builtin_debugtrap",
    "__grid_constant__": "",
    "CUDART_CB": "",
    "CUDARTAPI": "",
    # Include guards, which programs test to learn whether the runtime is there.
    "__CUDA_RUNTIME_H__": "HIP_INCLUDE_HIP_HIP_RUNTIME_API_H",
    "__CUDA_RUNTIME_API_H__": "HIP_INCLUDE_HIP_HIP_RUNTIME_API_H",
    "__DRIVER_TYPES_H__": "HIP_INCLUDE_HIP_HIP_RUNTIME_API_H",
}
# The helper forge_fp8 defines these with CUDA's encoding. hipify-perl maps them to gfx942's, which differs.
FP8 = re.compile(r"__(?:nv|NV)_(fp8(?:x[24])?_\w+|cvt_\w*fp8\w*|saturation_t|E4M3|E5M2|NOSAT|SATFINITE)")
# A program's own 32-lane versions of these are renamed, because the helpers need HIP's 64-lane ones.
_ONLY_IN_HIP = frozenset(["__lane_id", "__lanemask_lt", "__lanemask_gt", "__lanemask_eq", "__smid"])
_HEADERS = {
    # nvcc includes these by itself, and HIP has them all in one.
    r"cuda|cuda_runtime|cuda_device_runtime_api|device_launch_parameters|device_(?:\w+_)?functions"
    r"|device_types|builtin_types|host_defines|driver_functions|driver_types|vector_types|vector_functions"
    r"|math_functions|common_functions|sm_\d+_\w+|(?:texture|surface)_\w*(?:functions|types)|crt/\w+"
    r"|cuda_(?:texture|surface)_types|channel_descriptor": RUNTIME,
    "cuda_runtime_api|cuda_profiler_api|cudaProfiler": "hip/hip_runtime_api.h",
    "library_types": "hip/library_types.h",
    "cuComplex": "hip/hip_complex.h",
    "cuda_fp16": "hip/hip_fp16.h",
    "cuda_gl_interop": "hip/hip_gl_interop.h",
    "nvrtc": "hip/hiprtc.h",
    "cublas|cublas_v2|cublas_api": "hipblas/hipblas.h",
    "cublasLt": "hipblaslt/hipblaslt.h",
    "curand": "hiprand/hiprand.h",
    "curand_mtgp32_host": "hiprand/hiprand_mtgp32_host.h",
    "curand_mtgp32dc_p_11213": "rocrand/rocrand_mtgp32_11213.h",
    r"curand_\w+": "hiprand/hiprand_kernel.h",
    "cufft": "hipfft/hipfft.h",
    "cufftXt": "hipfft/hipfftXt.h",
    "cusparse|cusparse_v2": "hipsparse/hipsparse.h",
    "cusparseLt": "hipsparselt/hipsparselt.h",
    "cusolver(?:Dn|Sp|Rf|_common)": "hipsolver/hipsolver.h",
    "(?:nvtx3/)?nvToolsExt": "roctracer/roctx.h",
    "nccl": "rccl/rccl.h",
}
_NO_HEADER = {
    r"mma\.h": "rocWMMA spreads a fragment over the 64 lanes of a wavefront, and its shapes depend on the GPU",
    r"cudnn\w*\.h": "MIOpen does the work of cuDNN, through another interface",
    r"nvml\.h": "AMD SMI does the work of NVML, through another interface",
    r"cuda/.*|cuda_(?:pipeline|awbarrier)\w*\.h": "HIP comes with no libcu++, pipelines or asynchronous barriers",
    r"cut(?:e|lass)/.*": "Composable Kernel does the work of CUTLASS, through another interface",
    r"npp\w*\.h|nvjpeg\.h|cupti\w*\.h|optix\w*\.h|cufile\.h|NvInfer\.h": "it is a library for NVIDIA's GPUs",
}
_LANE_GROUPS = frozenset(
    ["tiled_partition", "thread_block_tile", "coalesced_threads", "coalesced_group", "this_thread"]
)
_NEWER_GROUPS = frozenset(["group_dim", "dim_threads", "num_threads", "block_rank", "memcpy_async"])


def default_hip_name(name: str) -> str:
    """Replace CUDA's prefix in `name` with HIP's, which is how HIP names most of the API."""
    swapped = re.sub("cuda|cu|nv|CUDA|CU|NV", lambda old: "hip" if old[0].islower() else "HIP", name, count=1)
    return swapped.removesuffix("_v2")


@cache
def libraries() -> dict[str, dict[str, str]]:
    """Parse names.txt into {library: {CUDA name: HIP name}}."""
    _, *parts = re.split(r"(?m)^\[(\w+)\]$", (files(__package__) / "names.txt").read_text(encoding="utf-8"))
    return {
        library: {old: new or default_hip_name(old) for old, new in re.findall(r"(\w+)(?:=(\w+))?", entries)}
        for library, entries in zip(parts[::2], parts[1::2], strict=True)
    }


@cache
def table() -> dict[str, str]:
    """Return the replacement for every name that is ported."""
    listed = {old: new for names in libraries().values() for old, new in names.items()}
    return listed | _ADDITIONS | DIFFERENCES


def rename(code: Code, context: Context) -> None:
    """Replace CUDA's names in `code` with HIP's, except for macros that the file defines itself."""
    for word in code.find(r"\b[A-Za-z_]\w*"):
        name = word[0]
        if name in _ONLY_IN_HIP and name in context.defined:
            code.replace(word.span(), f"own_{name[2:]}")
        elif name in code.macro_names:
            continue
        elif name in table():
            code.replace(word.span(), table()[name])
        elif fp8 := FP8.fullmatch(name):
            code.replace(word.span(), f"forge_{fp8[1]}")
    calls = list(code.calls("__hadd"))  # the integer overload, which HIP 5 gets wrong
    ints = {name[1] for name in code.find(r"\bint\s+([^\s=,;()]+)\s*[=,;)]")} if calls else set()
    has_halves = calls and any(re.search("(?i)half|bfloat", word) for word in context.words)
    for call in calls:
        first = code[call.arguments[0]] if call.arguments else ""
        in_helper = (function := code.function_at(call.start)) and function.name == "forge_int_hadd"
        if not in_helper and (re.match(r"\(?int\b", first) or first in ints or not has_halves):
            code.replace(call.name_span, "forge_int_hadd")
    code.sub(r"\bcub(?=\s*::)|(?<=namespace )cub\b", "hipcub")
    code.sub(r"\bcuda(?=\s*##)", "hip")
    code.sub(r"\bthrust::(?:system::)?(cuda)\b", "hip")
    code.sub(r"\batomic[A-Z]\w+(_block)\b", "")  # device scope is at least as strong as block scope
    code.commit()


def port_includes(code: Code, context: Context) -> set[str]:
    """Rewrite the includes, and return the names of the helpers that replace a header."""
    helpers = set()
    for span, name in code.includes():
        if name in context.local:
            code.replace(span, context.local[name])
        elif helper := _helper(name, context):
            helpers.add(helper)
            code.insert(code.mask.rfind("#", 0, span[0]), "// Defined above for HIP: ")
        elif reason := next((why for old, why in _NO_HEADER.items() if re.fullmatch(old, name)), None):
            code.flag(span[0], f"{name} has no counterpart to rename it to: {reason}. Port its uses.")
        elif (new := _header(name)) != name:
            code.replace(span, new)
    code.commit()
    return helpers


def needs_groups_helper(context: Context) -> bool:
    """Return whether the project uses cooperative groups that some HIP releases lack or define differently."""
    return bool(context.words & (_LANE_GROUPS | _NEWER_GROUPS))


def _helper(header: str, context: Context) -> str | None:
    if needs_groups_helper(context) and re.fullmatch(r"cooperative_groups(?:/\w+)?\.h", header):
        return "groups"
    return {"cuda_bf16.h": "bfloat16", "cuda_fp8.h": "fp8", "math_constants.h": "math_constants"}.get(header)


def _header(name: str) -> str:
    for old, new in _HEADERS.items():
        if re.fullmatch(rf"(?:{old})\.h", name):
            return new
    if name.startswith("cub/"):
        return "hipcub/hipcub.hpp"
    if name.startswith("cooperative_groups"):
        return "hip/hip_cooperative_groups.h"
    return re.sub(r"\.cu$", ".hip", name).replace("thrust/system/cuda", "thrust/system/hip")
