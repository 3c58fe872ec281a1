"""Port scripts, Makefiles, Dockerfiles and requirements files line by line."""

import re
from collections.abc import Callable
from dataclasses import replace

from forge_lab.migration.report import Finding
from forge_lab.migration.rules.builds.nvcc import CUDA_HOME, ROCM_HOME, port_flags
from forge_lab.migration.rules.context import Context

LineRule = Callable[[str, Context], tuple[str, list[str]]]  # returns the ported line, and reasons for review

ROCM_INDEX = "download.pytorch.org/whl/rocm6.4"
DEVICES = "--device=/dev/kfd --device=/dev/dri --group-add video"
# Matches what may precede a program's name in a command.
COMMAND_START = (
    r"(?:^[\s@+-]*|[;&|]\s*|\b(?:RUN|then|do|else|time|exec|sudo|ccache)\s+|\brun:\s+)"
    r"""(?:\w+=(?:"[^"]*"|[^\s";&|])*\s+)*"""
)
_NEEDS_REVIEW = {
    r"\bnvidia-smi\b": "amd-smi takes other options than nvidia-smi, and prints another format. Port this call.",
    r"\b(?:nvprof|nsys|ncu|cuda-gdb|cuda-memcheck|compute-sanitizer|cuobjdump)\b(?![-.])": "This tool is for "
    "NVIDIA's GPUs. ROCm has rocprofv3, rocgdb and roc-obj, with other options.",
    r"(?<![\w-])(?:-Xptxas|--ptxas-options|--?maxrregcount|-ccbin|-Xcudafe|--cudart|-Xcompiler)(?![\w-])": "hipcc "
    "does not take this option of nvcc. Remove it, or find Clang's.",
    r"(?<![\w-])(?:--?dlink|--device-link)(?![\w-])": "hipcc links device code only with the whole program. Drop "
    "this step, and link the program with hipcc -fgpu-rdc.",
    r"\bsm_(?:\d+a?\b|$)|-DCMAKE_CUDA_\w+": "This is a setting for CUDA that no rule reached. hipcc takes "
    "--offload-arch, and CMake CMAKE_HIP_ARCHITECTURES, with names such as gfx90a.",
    r"\b__global__\s+void\b": "CUDA source inside a script is not ported. Move it to a .cu file, and port that.",
    r"(?i)\bmodule +(?:load|add)\b.*\bcuda": "Load this cluster's module for ROCm in place of CUDA's.",
    r"-l(?:cudnn|nvidia-ml|npp\w*|cupti)\b": "ROCm has no library with this interface.",
    r"\b(?:cuda-toolkit|nvidia-cuda-toolkit|libcudnn\d*|libnccl\d*|cudatoolkit|pytorch-cuda|nvidia-container-\w+"
    r"|nvidia-driver|nvidia-docker)\b": "This package is for NVIDIA's GPUs. Install ROCm's in its place.",
    r"\bnvidia\.com/gpu\b|^\s*gpus: *[\"']?all"
    r"|\bdriver: *[\"']?nvidia|runtime[=:] *[\"']?nvidia": "This asks for an NVIDIA GPU. Ask for "
    "amd.com/gpu, or pass the devices /dev/kfd and /dev/dri.",
    r"\b(?:cupy-cuda\w+|pycuda|tensorrt|onnxruntime-gpu|faiss-gpu|pynvml|nvidia-ml-py3?|cuda-python)\b"
    r"|\b(?:jax|tensorflow)\[(?:and-)?cuda|\bflash[-_]attn\b|\bxformers\b": "This package is built for CUDA. "
    "Install its build for ROCm, if it has one.",
}
# Text that is only printed, and so is not ported.
_PRINTED_TEXT = re.compile(
    r"""(\b(?:echo|printf)\s+(?:-\w+\s+)*(?:"[^"`\n]*"|'[^'\n]*'|[^"'`;|&>\n]*)|\$\((?:info|warning|error) .*)"""
)
# Options that other programs have too, such as `gzip -dc`, and URLs of .cu files.
_AMBIGUOUS = re.compile(
    r"(?<![\w-])(?:(-dc|-G|--threads|-arch(?= +[\"']?\$))|--gpus)(?![\w-])|(\b\w+://\S+\.cu\b)"
)
_PROGRAM = re.compile(
    r"""[\s@"']*(?:-\s+)?(?:(?:RUN|CMD|run:)\s+)?(?:[A-Z_]+=\w*\s+)*[a-z./][\w./+-]*\s+(?![\s:+?]*=)"""
)
_REACH = 500  # characters
_COMPILES = r"(?i)nvcc|hipcc|flags|\.cu\b"
_RUNS_CONTAINER = r"(?i)docker|podman|nerdctl|^\s*(?:export|alias)\b"


def port_lines(text: str, rule: LineRule, context: Context) -> tuple[str, list[Finding]]:
    """Apply `rule` to each line of `text`, leaving comments alone. Return the result and the findings."""
    lines, findings, continued = [], [], ""
    for number, line in enumerate(text.split("\n"), 1):
        code, comment = split_comment(line)
        ported, reasons = rule(code, replace(context, continued=continued))
        continued = _ends(continued + code.rstrip()[:-1]) if code.rstrip().endswith("\\") else ""
        lines.append(ported + comment)
        findings += [Finding(number, reason) for reason in reasons]
    return "\n".join(lines), findings


def port_requirement(line: str, context: Context) -> tuple[str, list[str]]:
    """Port a line of a pip requirements file. Return it and the reasons to review it."""
    if re.match(r"\s*nvidia[-_](?:cu|nccl|nv)\w*", line, re.I):
        if line.rstrip().endswith("\\"):
            reason = "This is a part of CUDA, which PyTorch for ROCm does not need. Lock the file again."
            return line, [reason]
        return f"# Not needed on ROCm: {line}", []
    ported, reasons = port_command(line, context)
    if not reasons and re.match(r"\s*nvidia[-_]", line, re.I):
        reasons.append("This package is for NVIDIA's GPUs. Find what does its work on ROCm.")
    if re.match(r"\s*triton\b(?!-)", line):
        reasons.append("PyTorch for ROCm brings its own Triton, which this one would replace.")
    return ported, reasons


def split_comment(line: str) -> tuple[str, str]:
    """Split `line` into its code and its trailing `#` comment."""
    code = re.match(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|(?<=\S)#|[^#])*""", line)
    end = code.end() if code else 0
    return line[:end], line[end:]


def port_command(line: str, context: Context) -> tuple[str, list[str]]:
    """Port a line of shell that has no comment. Return it and the reasons to review it."""
    parts = _PRINTED_TEXT.split(line)
    reasons: list[str] = []
    for index, part in enumerate(parts):
        if index % 2 == 0 or re.search(r"\$\((?!info|warning|error)\w+ ", part):
            parts[index], done = "", 0
            for ambiguous in _AMBIGUOUS.finditer(part):
                if ambiguous[2]:
                    reasons.append("The CUDA that is fetched here is not ported. Fetch it, and port it.")
                before = context.continued + _ends(part, ambiguous.start())
                if ambiguous[2] or _belongs_to_another_program(before, ambiguous):
                    parts[index] += _port(part[done : ambiguous.start()], context, reasons) + ambiguous[0]
                    done = ambiguous.end()
            parts[index] += _port(part[done:], context, reasons)
    return "".join(parts), reasons


def _ends(text: str, end: int | None = None) -> str:
    """Return `text` up to `end`, without its middle if it is long. The program's name is near one of its ends."""
    end = len(text) if end is None else end
    return text[:end] if end <= 2 * _REACH else text[:_REACH] + text[end - _REACH : end]


def _belongs_to_another_program(before: str, option: re.Match[str]) -> bool:
    command = re.split(r"[|;&`]|\$\((?:shell\s+)?(?=[a-z]+\s[^)]*$)", before)[-1]
    ours = _COMPILES if option[1] else _RUNS_CONTAINER
    return bool(_PROGRAM.match(command)) and not re.search(ours, command)


def _port(text: str, context: Context, reasons: list[str]) -> str:
    text = context.with_new_names(port_flags(text, context))
    # hipcc is taken from PATH, since only some installations have it under /opt/rocm.
    folder = r"""(?:"?\$[({]?\w+\b[)}]?"?|[\w.-])*(?:/(?:\$[({]?\w+\b[)}]?|[\w.-])+)*/"""
    text = re.sub(
        rf"""({COMMAND_START}|^\s*(?:export\s+)?\w+\s*[:?]?=\s*)("?){folder}nvcc\2(?=\s|$)""", r"\1nvcc", text
    )
    text = re.sub(r"(?<![\w$-])(?<!\$[({])nvcc(?![\w.-])(?!\s*[:?+]?=)", "hipcc", text)
    text = re.sub(CUDA_HOME, ROCM_HOME, text)
    text = re.sub(r"(\$[({]?CUDA\w*[)}]?/lib)64\b", r"\1", text)
    text = re.sub(
        r"""\bTORCH_CUDA_ARCH_LIST(\s*[:?]?=\s*|:\s+|\s+(?=["\d]))(["']?)(?:(?<=["'])[^"'\n]*|[^\s"']*)""",
        rf"PYTORCH_ROCM_ARCH\1\g<2>{context.arch}",
        text,
    ).replace("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
    text = re.sub(r"(\b(?:which|type|hash|command +-v) +)nvidia-smi\b", r"\1amd-smi", text)
    text = re.sub(r"\bnvidia-smi(?=\s*(?:$|[;&)`]|\d?>))", "amd-smi monitor", text)
    text = re.sub(r"\bnvidia-smi (?:-L|--list-gpus)(?=\s*(?:$|[;&]))", "amd-smi list", text)
    text = re.sub(r"""--gpus[= ]["']?all\b["']?|--runtime[= ]nvidia\b""", DEVICES, text)
    text = text.replace(f"{DEVICES} {DEVICES}", DEVICES)
    before, gpus, _ = text.rpartition("--gpus")
    if gpus and re.search(r"\b(?:docker|podman)\b", context.continued + before):
        reasons.append(f"Pass {DEVICES} in place of --gpus, and choose GPUs with HIP_VISIBLE_DEVICES.")
    image = r"(?:docker\.io/|nvcr\.io/)?(?:nvidia/(?:cuda|pytorch):[^\s\"']+|pytorch/pytorch:[^\s\"']*cuda[^\s\"']*)"
    text, images = re.subn(image, "rocm/pytorch:latest", text)
    if images:
        reasons.append("rocm/pytorch:latest has its own Ubuntu, Python and PyTorch. Pin a tag that suits.")
    text, wheels = re.subn(r"download\.pytorch\.org/whl/(nightly/)?cu\d+", ROCM_INDEX, text)
    text, pins = re.subn(r"(\btorch\w*==[\d.]+)\+cu\d+", r"\1", text)
    if wheels or pins:
        reasons.append(
            "Check that the ROCm index has these versions of PyTorch, and suits the installed ROCm."
        )
    reasons += [reason for pattern, reason in _NEEDS_REVIEW.items() if re.search(pattern, text)]
    return text
