"""Detecting the machine's GPUs, diagnosing their set-up, and measuring their speed."""

from forge_lab.hardware.checks import triton_works
from forge_lab.hardware.device import peak_bf16_tflops, pick_device, pick_preset, supports_bf16
from forge_lab.hardware.report import Report, examine

__all__ = [
    "Report",
    "examine",
    "peak_bf16_tflops",
    "pick_device",
    "pick_preset",
    "supports_bf16",
    "triton_works",
]
