"""Choosing the device, and asking what it supports."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Literal

import torch

from forge_lab.errors import ForgeError
from forge_lab.hardware.diagnoses import Diagnosis, diagnose, installed_tritons
from forge_lab.hardware.gpus import TorchView, describe_gpu, query_torch, torch_build
from forge_lab.hardware.probes import run_probes
from forge_lab.hardware.system import System, read_system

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
    view, diagnoses = survey(read_system())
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


@functools.cache
def triton_works(device: torch.device) -> bool:
    """Return whether Triton compiles a correct kernel for the GPU `device`. The first call takes seconds."""
    return device.type == "cuda" and run_probes(["triton"], device)["triton"].works


def check_device_name(requested: str) -> None:
    """Raise a ForgeError unless `requested` is auto, cpu or cuda."""
    if requested not in ("auto", "cpu", "cuda"):
        raise ForgeError(
            f"device cannot be {requested!r}. Choose auto, cpu or cuda; an AMD GPU is also cuda."
        )


def survey(system: System) -> tuple[TorchView, list[Diagnosis]]:
    """Ask torch which GPUs it sees, and diagnose the set-up."""
    view = TorchView(torch_build())
    # A wrong HSA_OVERRIDE_GFX_VERSION can crash the process at the first kernel, so do not touch the GPU then.
    if not any(
        d.code == "hsa_override" and d.severity == "error" for d in diagnose(system, view, os.environ)
    ):
        view = query_torch(system)
    return view, diagnose(system, view, os.environ, installed_tritons())


def choose_device(requested: str, view: TorchView, diagnoses: Sequence[Diagnosis]) -> torch.device:
    """Return the requested device, given the results of `survey`, or raise a ForgeError that says why not."""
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
