"""Choosing the device, asking what it supports, and choosing where code compiled for it is cached."""

import logging
import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from forge_lab.errors import ForgeError
from forge_lab.hardware.diagnoses import Diagnosis, diagnose
from forge_lab.hardware.gpus import TorchView, describe_gpu
from forge_lab.hardware.system import System, read_system
from forge_lab.paths import cache_folder

logger = logging.getLogger(__name__)
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# A card sold with 16 GB reports a little less, more so with ECC on.
_GPU_PRESET_GB = 15.5


def pick_device(requested: str = "auto") -> torch.device:
    """Choose the device to compute on. Under torchrun it is this rank's GPU.

    A GPU that is present but unusable raises `ForgeError`, and smaller problems are warnings. If the GPU was hidden
    on purpose, or is integrated graphics, this warns and returns the CPU.

    Args:
        requested: `auto`, `cpu`, or `cuda` (which includes ROCm).
    """
    check_device_name(requested)
    if requested == "cpu":
        return torch.device("cpu")
    view, diagnoses = diagnose(read_system())
    device = choose_device(requested, view, diagnoses)
    if device.type == "cuda" and "LOCAL_RANK" in os.environ:
        wanted = max(int(os.environ.get("LOCAL_WORLD_SIZE", 0)), int(os.environ["LOCAL_RANK"]) + 1)
        if wanted > len(view.gpus):
            raise ForgeError(
                f"{wanted} processes need a GPU each, and torch sees {len(view.gpus)}. Lower nproc."
            )
    for diagnosis in diagnoses:
        warnings.warn(str(diagnosis), stacklevel=2)
    return device


def pick_preset(device: torch.device) -> Literal["cpu", "gpu"]:
    """Return `gpu` if `device` is a card with bf16 and 16 GB or more, and otherwise `cpu`."""
    if device.type != "cuda":
        return "cpu"
    gpu = describe_gpu(device.index, System())
    return "gpu" if gpu.bf16 and gpu.memory_gb >= _GPU_PRESET_GB else "cpu"


def supports_bf16(device: torch.device) -> bool:
    """Return whether `device` is a GPU that computes in bf16 natively."""
    return device.type == "cuda" and describe_gpu(device.index, System()).bf16


def inference_dtype(device: torch.device) -> torch.dtype:
    """Return the precision in which a model is loaded to decode."""
    return torch.bfloat16 if supports_bf16(device) else torch.float32


def peak_bf16_tflops(device: torch.device) -> float | None:
    """Return the data sheet's dense bf16 TFLOP/s of `device`, or a partition's share. None if unknown, or a CPU."""
    peak = describe_gpu(device.index, read_system()).peak if device.type == "cuda" else None
    return peak.bf16_tflops if peak else None


def check_device_name(requested: str) -> None:
    """Raise a ForgeError unless `requested` is auto, cpu or cuda."""
    if requested not in ("auto", "cpu", "cuda"):
        raise ForgeError(
            f"device cannot be {requested!r}. Choose auto, cpu or cuda; an AMD GPU is also cuda."
        )


def choose_device(requested: str, view: TorchView, diagnoses: Sequence[Diagnosis]) -> torch.device:
    """Return the requested device, given the results of `diagnose`, or raise a ForgeError that says why not."""
    if requested == "cpu":
        return torch.device("cpu")
    findings = [str(diagnosis) for diagnosis in diagnoses]
    if any(diagnosis.severity == "error" for diagnosis in diagnoses):
        lines = ["A GPU is present but cannot be used.", *findings]
    elif view.works:
        if any(diagnosis.code == "old_rocm" for diagnosis in diagnoses):
            torch.backends.cuda.enable_mem_efficient_sdp(False)
        return torch.device("cuda", view.current)
    elif requested == "cuda":
        reason = "this is a CPU build of torch" if view.build == "cpu" else view.failure
        lines = [f"device=cuda needs a GPU, and torch has none: {reason}.", *findings]
    else:
        return torch.device("cpu")
    remedy = "To run on the CPU instead, set device=cpu (`--device cpu`, or `-p device cpu` for notebooks)."
    raise ForgeError("\n".join([*lines, remedy]))


def keep_compiler_cache() -> None:
    """Keep compiled code in the user's cache folder, unless TORCHINDUCTOR_CACHE_DIR names another place.

    PyTorch's default is a temporary folder, which a restart empties.
    """
    chosen = Path(os.environ.get(_CACHE_VARIABLE, ""))
    # Importing the compiler writes its default into the variable, so that value counts as unset.
    is_default = chosen.parent == Path(tempfile.gettempdir()) and chosen.name.startswith("torchinductor_")
    if os.environ.get(_CACHE_VARIABLE) and not is_default:
        return
    folder = cache_folder() / "inductor"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.info("Compiled code is kept in a temporary folder (%s).", error)
    else:
        os.environ[_CACHE_VARIABLE] = str(folder)
