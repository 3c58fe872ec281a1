"""Translate nvcc's command-line options to hipcc's, for every kind of build file."""

import re

from forge_lab.migration.rules.context import Context

LIBRARIES = {
    "cudart": "amdhip64",
    "cudart_static": "amdhip64",
    "cuda": "amdhip64",
    "cublas": "hipblas",
    "cublas_static": "hipblas",
    "cublasLt": "hipblaslt",
    "curand": "hiprand",
    "cufft": "hipfft",
    "cusparse": "hipsparse",
    "cusolver": "hipsolver",
    "nccl": "rccl",
    "nvrtc": "hiprtc",
    "nvToolsExt": "roctx64",
}
CUDA_HOME = r"/usr/local/cuda(?:-[\d.]+)?(/lib(?=64))?(?:64)?(?![\w-])"
ROCM_HOME = r"/opt/rocm\1"
# The options whose value may be the next word.
WITH_VALUE = (
    r"--?gencode|--generate-code|-arch|--gpu-architecture|-code|--gpu-code|-Xcompiler|--compiler-options|-Xptxas"
    r"|--ptxas-options|--?maxrregcount|-ccbin|--compiler-bindir|-Xcudafe|-Xnvlink|-Xfatbin|--?cudart|--threads"
    r"|--?diag[-_]suppress|--default-stream|--?std"
)
_VALUE = r"""(?:\\?"[^"\n]*"|'[^'\n]*'|(?:\$\([^)\n]*\)|=\\?"[^"\n]*"|[^\s"';)\\>])+)"""
_ARCHITECTURE = (
    rf"(?<![\w-])(?:(?:--?gencode|--generate-code)[=\s;]+{_VALUE}"
    rf"""|(?:--?arch|--gpu-architecture|-code|--gpu-code)[= ;]+(?=["']?(?:sm_|compute_|native|all|\$)){_VALUE})"""
)
_FLUSH = "-fgpu-flush-denormals-to-zero"
_REPLACED = {
    # -ffast-math would also assume that there is no NaN, reorder sums, and do both in host code. nvcc does not.
    r"--?use[_-]fast[_-]math|--?ftz[= ]true": _FLUSH,
    r"--?rdc[= ]true|--relocatable-device-code[= ]true": "-fgpu-rdc",
    r"-dc|--device-c": "-fgpu-rdc -c",
    r"--?lineinfo|--generate-line-info": "-gline-tables-only",
    r"(?:(?:-Xptxas|--ptxas-options)[= ])?--?fmad[= ]false": "-ffp-contract=off",
    r"--?default-stream[= ]per-thread": "-fgpu-default-stream=per-thread",
    r"-x[= ]cu": "-x hip",
    r"--?(?:ptx|cubin|fatbin)": "--genco",
    r"--?std (c\+\+\w+)": r"-std=\1",
    r"--define-macro[= ](\S+)": r"-D\1",
    r"--include-path[= ](\S+)": r"-I\1",
    r"--linker-options": "-Xlinker",
    r"-Xlinker[= ]([^\s,\"']+,[^\s\"']+)": r"-Wl,\1",
}
# Options that are Clang's default, or only affect tuning, debugging or messages on NVIDIA GPUs.
_DROPPED = (
    r"--?expt-relaxed-constexpr|--?(?:expt-)?extended-lambda|--?Wno-deprecated-gpu-targets|--?rdc[= ]false"
    r"|--?(?:ftz|fmad|prec-div|prec-sqrt)[= ](?:true|false)|--?default-stream[= ](?:legacy|null)"
    r"|--?res(?:ource)?-usage|--?src-in-ptx|--source-in-ptx|--device-debug|-dlto|-lcudadevrt|-lculibos"
    r"|--?forward-unknown-to-host-\w+|--?allow-unsupported-compiler|--?extra-device-vectorization"
    r"|--?Werror[= ](?:all-warnings|cross-execution-space-call)|--display_error_number"
    r"""|-G(?! *["']?(?:Ninja|Unix|Visual|Xcode|MinGW|\$))"""
    r"|(?:-Xptxas|--?ptxas-options|--?maxrregcount|-ccbin|--compiler-bindir|-Xcudafe|-Xnvlink|-Xfatbin|--?cudart"
    rf"|--?diag[-_]suppress)[= ;]+(?!\S*dlcm){_VALUE}"
)
# Other programs have these too, so they are dropped only from text that mentions nvcc.
_DROPPED_FROM_NVCC = r"--threads[= ]\d+|--?keep|--?restrict|--machine[= ]64"


def port_flags(text: str, context: Context) -> str:
    """Replace nvcc's options in `text` with hipcc's."""
    target = f"--offload-arch={context.arch}"
    text = re.sub(_ARCHITECTURE, target, text)
    text = re.sub(rf"{target}(?: +{target})+", target, text)
    for old, new in _REPLACED.items():
        text = re.sub(rf"(?<![\w-])(?:{old})(?![\w-])", new, text)
    about_nvcc = re.search(r"(?i)nvcc|nvflags|cuda_?flags", context.continued + text)
    text = split_lists(text) if about_nvcc else text
    dropped = f"{_DROPPED}|{_DROPPED_FROM_NVCC}" if about_nvcc else _DROPPED
    text = re.sub(rf" ?(?<![\w-])(?:{dropped})(?![\w-])", "", text)
    text = re.sub(rf"(?<![\w-])(?:-Xcompiler|--compiler-options)[= ;]+({_VALUE})", _unwrap_host_flags, text)
    if needs_cxx17(context):
        text = re.sub(r"(?<=-std=)(c|gnu)\+\+(?:98|03|0x|11|14)\b", r"\1++17", text)
    return re.sub(rf"(?<![\w-])-l({'|'.join(LIBRARIES)})\b", lambda name: f"-l{LIBRARIES[name[1]]}", text)


def split_lists(text: str) -> str:
    """Split `-DA=1,B` and `-Ix,y` into separate options. nvcc reads them as two, and Clang as one."""
    listed = r"(?<!\S)(-[DI]) ?([\w=./+-]+(?:,[A-Za-z_./][\w=./+-]*)+)(?!\S)"
    return re.sub(listed, lambda option: " ".join(option[1] + part for part in option[2].split(",")), text)


def needs_cxx17(context: Context) -> bool:
    """Return whether the project uses Thrust or CUB, whose ROCm versions need C++17."""
    return bool(context.words & {"thrust", "cub"})


def links_device_code(context: Context) -> bool:
    """Return whether the build compiles device code separately. hipcc then needs -fgpu-rdc to link it."""
    separate = (
        r"(?:rdc|relocatable-device-code)[= ]true|--device-c\b|SEPARABLE_COMPILATION\s+(?i:ON|TRUE|YES|1)\b"
    )
    # Other programs have -dc too. Each line is scanned once for what must precede it, and once for what must follow.
    after_nvcc = r"^(?=(.*?(?i:nvcc|flags)))\1.*\s-dc\b"
    before_source = r"^(?=(.*?(?<!\S)-dc\s))\2.*(?:\.cu|\$<)"
    return re.search(rf"(?m){separate}|{after_nvcc}|{before_source}", context.scripts) is not None


def _unwrap_host_flags(option: re.Match[str]) -> str:
    """Unwrap `-Xcompiler`. Clang applies options to the device too, so fast-math ones get `-Xarch_host`."""
    flags = re.sub(r"(-Wl,\S*)|,(?=-)", lambda comma: comma[1] or " ", option[1].strip("\\\"'"))
    unsafe = r"-Ofast|-f(?:fast-math|unsafe-math-optimizations|finite-math-only|associative-math)"
    return re.sub(rf"(?<!\S)({unsafe})\b", r"-Xarch_host \1", flags)
