"""The GPUs as torch sees them. Under ROCm they are "cuda" devices too."""

import os
import warnings
from typing import Literal, NamedTuple

import torch

from forge_lab.errors import first_line
from forge_lab.hardware.system import INTEGRATED, Peak, System, amd_peak, nvidia_peak

Build = Literal["rocm", "cuda", "cpu"]


class Gpu(NamedTuple):
    """One device that torch lists."""

    name: str
    architecture: str
    memory_gb: float
    compute_units: int
    bf16: bool  # in hardware; torch also emulates it, slowly
    peak: Peak | None


class TorchView(NamedTuple):
    """This torch's build, the GPUs that it lists, and whether the current one works."""

    build: Build
    gpus: tuple[Gpu, ...] = ()
    current: int = 0
    failure: str | None = None
    rocm_version: tuple[int, ...] = ()  # such as (7, 0), on a ROCm build

    @property
    def works(self) -> bool:
        return bool(self.gpus) and self.failure is None

    @property
    def cards(self) -> list[int]:
        """The indices of the GPUs that are not integrated graphics."""
        return [index for index, gpu in enumerate(self.gpus) if gpu.architecture not in INTEGRATED]


def torch_build() -> Build:
    return "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"


def describe_gpu(index: int | None, system: System) -> Gpu:
    """Describe the GPU with this index, or the current one. `system` helps to identify an unnamed AMD card."""
    card = torch.cuda.get_device_properties(index)
    units, memory = card.multi_processor_count, card.total_memory / 1e9
    if torch_build() != "rocm":  # checked first, because gfx942 also reports the capability (9, 4)
        architecture = f"sm_{card.major}{card.minor}"
        return Gpu(card.name, architecture, memory, units, card.major >= 8, nvidia_peak(units, card.name))
    gfx = card.gcnArchName.partition(":")[0]
    # The name can be empty or "AMD Radeon Graphics". Then use the driver's PCI ids, if they all give the same card.
    alike = {gpu.peak for gpu in system.amd_gpus if gpu.gfx in (gfx, None) and gpu.compute_units == units}
    peak = amd_peak(units, name=card.name) or (alike.pop() if len(alike) == 1 else None)
    bf16 = not gfx.startswith(("gfx8", "gfx900", "gfx902", "gfx906", "gfx909", "gfx90c", "gfx10"))
    return Gpu(card.name or (peak.card if peak else "AMD GPU"), gfx, memory, units, bf16, peak)


def query_torch(system: System) -> TorchView:
    """List the GPUs and run one tiny kernel: torch also lists cards that it has no code for."""
    view = TorchView(torch_build())
    if view.build == "cpu":
        return view
    if torch.version.hip:
        view = view._replace(rocm_version=tuple(map(int, torch.version.hip.split(".")[:2])))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the same problems are raised below, and reported
            torch.cuda.init()
            gpus = tuple(describe_gpu(index, system) for index in range(torch.cuda.device_count()))
            if (own := int(os.environ.get("LOCAL_RANK", len(gpus)))) < len(gpus):
                # Select this rank's GPU before the first kernel, or every rank would hold memory on GPU 0.
                torch.cuda.set_device(own)
            view = view._replace(gpus=gpus, current=torch.cuda.current_device())
            architecture = gpus[view.current].architecture
            if architecture in INTEGRATED and architecture not in torch.cuda.get_arch_list():
                return view._replace(failure=f"this torch has no code for {architecture}")
            _add_on_gpu()
    except Exception as error:
        return view._replace(failure=first_line(error))
    return view


def _add_on_gpu() -> None:
    if (torch.ones(2, device="cuda") + 1).tolist() != [2, 2]:
        raise RuntimeError("1 + 1 did not give 2")
