"""The report on a machine that `forge-lab doctor` and the first notebook show."""

import contextlib
import math
import platform
import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from forge_lab import __version__
from forge_lab.errors import ForgeError
from forge_lab.hardware.checks import OUT_OF_TIME, Probe, run_probes
from forge_lab.hardware.device import check_device_name, choose_device, pick_preset
from forge_lab.hardware.diagnoses import BUILD_NAMES, Diagnosis, diagnose, installed_tritons
from forge_lab.hardware.gpus import Gpu
from forge_lab.hardware.system import Peak, System, read_system

_LABELS = {
    "flash_attention": "Flash attention",
    "efficient_attention": "Efficient attention",
    "cudnn_attention": "cuDNN attention",
    "math_attention": "Math attention",
    "triton": "Triton",
    "nf4": "4-bit (NF4)",
}
_MATCHING = "Use a torch whose ROCm or CUDA release supports this GPU."
# The checks whose failure is worth a warning: what it costs, and its fix.
_FAILURES = {
    "matmul": ("A matmul fails, so training will", _MATCHING),
    "flash_attention": (
        "Flash attention fails, so long contexts take more time and memory",
        f"{_MATCHING} On a Radeon, try TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1.",
    ),
    "triton": (
        "Triton fails, so training runs without torch.compile, and decoding without our kernels",
        "Keep only the Triton that came with torch. It also needs a C compiler and Python's headers.",
    ),
    "nf4": ("4-bit weights fail", "Install bitsandbytes 0.50 or later. On AMD it needs ROCm 6.4 or later."),
}


@dataclass(frozen=True)
class Report:
    """A machine's GPUs and versions, the results of the checks, its speed, and the diagnoses."""

    backend: str  # rocm, cuda or cpu
    device: torch.device  # where the checks and measurements ran
    refusal: str | None  # why the requested device is unusable; the checks then ran on the CPU
    preset: str
    cpu: str
    gpus: tuple[Gpu, ...]
    system: System
    versions: dict[str, str]
    checks: dict[str, Probe]
    matmul: Probe
    bandwidth: Probe
    diagnoses: tuple[Diagnosis, ...]

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that was measured."""
        return self.gpus[self.device.index] if self.device.type == "cuda" else None

    @property
    def peak(self) -> Peak | None:
        """The data-sheet peaks of the measured GPU. None on a CPU or an unknown card."""
        return self.gpu.peak if self.gpu else None

    @property
    def matmul_tflops(self) -> float | None:
        """The best matmul rate over all measured sizes."""
        return max((rate for _, rate in self.matmul.rates), default=None)

    @property
    def bandwidth_gbs(self) -> float | None:
        """The rate of the largest copy, which caches help least."""
        return self.bandwidth.rates[-1][1] if self.bandwidth.rates else None

    def require_device(self) -> torch.device:
        """Return the requested device, or raise the `ForgeError` that `pick_device` would."""
        if self.refusal:
            raise ForgeError(self.refusal)
        return self.device

    def sections(self) -> dict[str, list[tuple[str, str]]]:
        """Return the findings as labelled rows, under the headings Machine, Versions, Checks and Speed."""
        bf16 = "yes" if self.gpu and self.gpu.bf16 else "no" if self.gpu else "no: the CPU trains in fp32"
        checks = [
            (_LABELS[name], f"{'yes' if probe.works else 'no'}: {probe.detail}")
            for name, probe in self.checks.items()
        ]
        tflops, gbs = (self.peak.bf16_tflops, self.peak.bandwidth_gbs) if self.peak else (None, None)
        return {
            "Machine": self._machine(),
            "Versions": list(self.versions.items()),
            "Checks": [("bf16", bf16), *checks],
            "Speed": [
                ("Matmul", _rate(self.matmul, self.matmul_tflops, "TFLOP/s", tflops)),
                ("Bandwidth", _rate(self.bandwidth, self.bandwidth_gbs, "GB/s", gbs)),
            ],
        }

    def to_text(self) -> str:
        """Format the report for a terminal. The diagnoses come last, so that they do not scroll away."""
        lines = []
        for heading, rows in self.sections().items():
            lines += [heading, *(f"  {label:<21}{value}" for label, value in rows), ""]
        lines.append("Diagnoses")
        lines += [textwrap.indent(f"{d.severity} ({d.code}): {d}", "  ") for d in self.diagnoses]
        if self.refusal and not any(d.severity == "error" for d in self.diagnoses):
            lines.append(f"  {self.refusal.splitlines()[0]}")
        elif not self.diagnoses:
            lines.append("  Nothing is wrong.")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Return plain values for `json.dumps`. docs/rocm.md lists the keys."""
        return {
            "backend": self.backend,
            "device": None if self.refusal else str(self.device),
            "preset": self.preset,
            "cpu": self.cpu,
            "gpus": [
                {
                    "name": gpu.name,
                    "architecture": gpu.architecture,
                    "memory_gb": round(gpu.memory_gb, 1),
                    "compute_units": gpu.compute_units,
                    "bf16": gpu.bf16,
                    "peak_bf16_tflops": gpu.peak.bf16_tflops if gpu.peak else None,
                    "peak_bandwidth_gbs": gpu.peak.bandwidth_gbs if gpu.peak else None,
                }
                for gpu in self.gpus
            ],
            "amd_gpus": [
                {
                    "gfx": gpu.gfx,
                    "compute_units": gpu.compute_units,
                    "wavefront": gpu.wavefront,
                    "peak_bf16_tflops": gpu.peak.bf16_tflops if gpu.peak else None,
                }
                for gpu in self.system.amd_gpus
            ],
            "versions": self.versions,
            "checks": {name: {"works": p.works, "detail": p.detail} for name, p in self.checks.items()},
            "matmul_tflops": self.matmul_tflops,
            "bandwidth_gbs": self.bandwidth_gbs,
            "diagnoses": [diagnosis._asdict() for diagnosis in self.diagnoses],
        }

    def _machine(self) -> list[tuple[str, str]]:
        """Return the rows of the Machine section."""
        backend = BUILD_NAMES[self.backend]
        if self.refusal:
            backend = "none: the GPU cannot be used, so the checks ran on the CPU"
        rows = [("Backend", backend), ("Preset that fits", self.preset), ("CPU", self.cpu)]
        in_torch = Counter(
            f"{gpu.name}, {gpu.architecture}, {gpu.memory_gb:.0f} GB, {gpu.compute_units} compute units"
            for gpu in self.gpus
        )
        rows += [
            ("GPUs in torch", row) for row in [f"{n} × {gpu}" for gpu, n in in_torch.items()] or ["none"]
        ]
        for gpu, count in Counter(self.system.amd_gpus).items():
            peak = gpu.peak
            known = f"{peak.card}, peak {peak.bf16_tflops:g} bf16 TFLOP/s" if peak else "peak unknown"
            shape = f"{gpu.compute_units} compute units, wavefront {gpu.wavefront}"
            rows.append(("GPUs in AMD's driver", f"{count} × {gpu.gfx or 'gfx unknown'}, {shape} ({known})"))
        if self.system.withheld:
            rows.append(("Withheld AMD GPUs", f"{self.system.withheld}, not given to this container or job"))
        return rows


def examine(
    kfd_nodes: Path | None = None,
    device: str = "auto",
    *,
    quick: bool = False,
    seed: int = 0,
    seconds: float = math.inf,
) -> Report:
    """Inspect the machine, run the checks, and measure its speed. Problems are reported, not raised.

    Args:
        kfd_nodes: A copy of a KFD topology, to read in place of this machine's.
        device: auto, cpu or cuda.
        quick: Measure small sizes only, which understates a GPU.
        seed: For the checks' random inputs.
        seconds: The time for all checks and measurements together.
    """
    check_device_name(device)
    system = read_system(kfd_nodes)
    view, diagnoses = diagnose(system)
    try:
        chosen, refusal = choose_device(device, view, diagnoses), None
    except ForgeError as error:
        chosen, refusal = torch.device("cpu"), str(error)
    backend = view.build if chosen.type == "cuda" else "cpu"
    absent = {"cpu": ("efficient_attention", "cudnn_attention"), "rocm": ("cudnn_attention",), "cuda": ()}
    names = [name for name in _LABELS if name not in absent[backend]]
    probes = run_probes(["matmul", "bandwidth", *names], chosen, quick=quick, seed=seed, seconds=seconds)
    for name in _FAILURES if chosen.type == "cuda" else ["matmul"]:  # a CPU needs only its matmul
        (cost, fix), probe = _FAILURES[name], probes[name]
        if not probe.works and probe.detail != OUT_OF_TIME:
            diagnoses.append(Diagnosis("check_failed", "warning", f"{cost}: {probe.detail}.", fix))
    return Report(
        backend=backend,
        device=chosen,
        refusal=refusal,
        preset=pick_preset(chosen),
        cpu=cpu_summary(),
        gpus=view.gpus,
        system=system,
        versions=installed_versions(),
        checks={name: probes[name] for name in names},
        matmul=probes["matmul"],
        bandwidth=probes["bandwidth"],
        diagnoses=tuple(diagnoses),
    )


def _rate(probe: Probe, rate: float | None, unit: str, peak: float | None) -> str:
    """Format a measured rate, with its share of the peak if that is known."""
    if rate is None:
        return f"not measured: {probe.detail}"
    text = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    share = f", {rate / peak:.0%} of the peak of {peak:,.0f}" if peak else ""
    return f"{text} {unit} ({probe.detail}){share}"


def cpu_summary() -> str:
    """Describe the processor, torch's threads and the main memory in one line."""
    name = platform.machine()
    with contextlib.suppress(OSError):
        listed = re.search(r"(?m)^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(errors="replace"))
        name = listed[1].strip() if listed else name
    return f"{name}, {torch.get_num_threads()} threads in torch, {psutil.virtual_memory().total / 1e9:.0f} GB"


def installed_versions(*more: str) -> dict[str, str]:
    """Return the versions of our main dependencies and of `more`, without importing them: one may be broken."""
    versions = {
        "forge_lab": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if torch.version.hip:
        versions["hip"] = torch.version.hip
    elif torch.version.cuda:
        versions["cuda"] = torch.version.cuda
    versions["triton"] = ", ".join(installed_tritons()).removeprefix("triton ") or "not installed"
    for name in ("transformers", "peft", "datasets", "bitsandbytes", *more):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions
