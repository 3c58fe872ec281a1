"""The GPUs that Linux lists, whether or not torch can use them, and the peak rates in their data sheets.

run.sh runs this file before anything is installed, so it needs only the standard library.
"""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from forge_lab.errors import ForgeError

# The small GPUs inside Ryzen processors. Strix Halo (gfx1151) and MI300A are large enough to count as cards.
INTEGRATED = frozenset(
    f"gfx{target}" for target in (902, 909, "90c", 1033, 1035, 1036, 1037, 1103, 1150, 1152, 1153)
)

_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
_AMD_VENDOR, _NVIDIA_VENDOR = "0x1002", "0x10de"

# Dense bf16 TFLOP/s and GB/s. A card that is not listed gets no figure, even if it shares an architecture with one.
# The MI250's are from ROCm's documentation. The rest are second-hand, from tables that quote the data sheets: chiefly
# PyTorch's device_info.py, stas00/ml-engineering, karpathy/nanochat and astroC86/gpu-datasheet.
_INSTINCT: dict[str, tuple[float, float, int, tuple[int, ...]]] = {  # with compute units and PCI ids
    "MI210": (181.0, 1600, 104, (0x740F,)),
    # The MI250 and MI250X each appear as two devices. The figures are for one device.
    "MI250": (181.0, 1600, 104, (0x740C,)),
    "MI250X": (191.5, 1600, 110, (0x7408, 0x740C)),
    "MI300A": (980.6, 5300, 228, (0x74A0,)),
    "MI300X": (1307.4, 5300, 304, (0x74A1, 0x74A9, 0x74B5, 0x74BD)),
    "MI325X": (1307.4, 6000, 304, (0x74A5, 0x74B9)),
    "MI350X": (2309.6, 8000, 256, (0x75A0, 0x75B0)),
    "MI355X": (2500.0, 8000, 256, (0x75A3, 0x75B3)),
}
# Keyed by the full name, since "L4" is part of "L40S" and a laptop's RTX 4090 is another chip.
_NVIDIA: dict[str, tuple[float, float, int | None]] = {  # with multiprocessors, if MIG can partition it
    "A10": (125.0, 600, None),
    "A40": (149.7, 696, None),
    "A100-PCIE-40GB": (312.0, 1555, 108),
    "A100-SXM4-40GB": (312.0, 1555, 108),
    "A100 80GB PCIe": (312.0, 1940, 108),
    "A100-SXM4-80GB": (312.0, 2039, 108),
    "L4": (121.0, 300, None),
    "L40S": (362.0, 864, None),
    "H100 PCIe": (756.0, 2000, 114),
    "H100 80GB HBM3": (989.0, 3350, 132),
    "H200": (989.0, 4800, 132),
    "B200": (2250.0, 8000, None),
    "GeForce RTX 3090": (71.0, 936, None),
    "GeForce RTX 4090": (165.2, 1008, None),
    "GeForce RTX 5090": (209.5, 1792, None),
}


class Peak(NamedTuple):
    """A device's theoretical peak rates."""

    card: str
    bf16_tflops: float  # dense, accumulating in fp32
    bandwidth_gbs: float | None  # None for a partition, which has no fixed share of it


class AmdGpu(NamedTuple):
    """A GPU, or one partition of it, as the kernel's compute driver (KFD) describes it."""

    gfx: str | None  # old kernels do not say
    compute_units: int
    wavefront: int
    pci_id: int

    @property
    def peak(self) -> Peak | None:
        return amd_peak(self.compute_units, pci_id=self.pci_id)


class System(NamedTuple):
    """The GPUs and device files that /sys and /dev show."""

    amd_gpus: tuple[AmdGpu, ...] = ()
    withheld: int = 0  # AMD GPUs that a container or a batch job was not given
    amd_without_driver: bool = False
    missing_files: tuple[str, ...] = ()  # device files that ROCm needs and that do not exist
    denied_files: tuple[str, ...] = ()
    nvidia: bool = False

    @property
    def amd(self) -> bool:
        """Whether there is an AMD card, as opposed to nothing or integrated graphics."""
        if self.amd_gpus:
            return any(gpu.gfx not in INTEGRATED for gpu in self.amd_gpus)
        return (self.withheld > 0 and not self.nvidia) or self.amd_without_driver

    @property
    def build(self) -> Literal["rocm", "cuda", "cpu"]:
        """The build of torch that suits this machine."""
        return "rocm" if self.amd else "cuda" if self.nvidia else "cpu"


def read_system(kfd_nodes: Path | None = None, root: Path = Path("/")) -> System:
    """Read the GPUs from /sys and /dev under `root`. `kfd_nodes` is a copy of a KFD topology to use instead."""
    if kfd_nodes is None:
        nodes = _nodes(root / _KFD_NODES)
    elif not (nodes := _nodes(kfd_nodes)):
        found = "holds no numbered node folders" if os.path.isdir(kfd_nodes) else "is not a folder"  # noqa: PTH112
        raise ForgeError(
            f"kfd_nodes: {kfd_nodes} {found}. Give a copy of /{_KFD_NODES}, which holds 0/properties, "
            "1/properties and so on, or leave kfd_nodes out to read this machine's."
        )
    gpus, withheld = [], 0
    for node in nodes:
        try:
            text = (node / "properties").read_text(encoding="utf-8-sig", errors="replace")
        except OSError:  # the kernel answers EPERM for a GPU outside the process's device cgroup
            text = ""
        if not text.strip():  # a copy of such a node is empty too
            withheld += 1
        elif gpu := _parse_node(text, node):
            gpus.append(gpu)

    pci = _pci_devices(root)
    amd = [(kind, device) for vendor, kind, device in pci if vendor == _AMD_VENDOR]
    radeons = [device for kind, device in amd if kind.startswith(("0x03", "0x12"))]
    if kfd_nodes is None and radeons and all(device.startswith("0x1") for device in radeons):
        withheld = 0  # ids below 0x2000 are integrated graphics, which is not worth reporting
    # Instinct cards are "processing accelerators"; the MI100 and MI200 series, "other display controllers".
    instinct = any(
        kind == "0x1200" or (kind == "0x0380" and device[:5] in ("0x738", "0x740")) for kind, device in amd
    )
    access = {  # for each device file that ROCm needs: whether each match may be opened
        name: [os.access(file, os.R_OK | os.W_OK) for file in root.glob(name[1:])]
        for name in ("/dev/kfd", "/dev/dri/renderD*")
    }
    return System(
        amd_gpus=tuple(gpus),
        withheld=withheld,
        amd_without_driver=instinct and not gpus and not withheld,
        missing_files=tuple(name for name, allowed in access.items() if not allowed),
        denied_files=tuple(name for name, allowed in access.items() if allowed and not any(allowed)),
        nvidia=any(vendor == _NVIDIA_VENDOR and kind.startswith("0x03") for vendor, kind, _ in pci)
        or any(root.glob("dev/nvidia[0-9]*"))
        or any(root.glob("usr/lib/wsl/lib/nvidia-smi")),
    )


def _nodes(folder: Path) -> list[Path]:
    try:
        return sorted((node for node in folder.iterdir() if node.name.isdecimal()), key=lambda n: int(n.name))
    except OSError:
        return []


def _parse_node(text: str, node: Path) -> AmdGpu | None:
    """Return the GPU that a node's `key value` lines describe, or None for a CPU's node."""
    rows = (line.split() for line in text.splitlines())
    values = {row[0]: row[1] for row in rows if len(row) == 2}

    def number(key: str, least: int) -> int:
        value = values.get(key, "")
        if not value.isdecimal() or int(value) < least:
            raise ForgeError(
                f"{node / 'properties'} has no valid `{key}` line, so it is not a complete KFD node. "
                f"Copy it again from /{_KFD_NODES}, or leave kfd_nodes out."
            )
        return int(value)

    if number("simd_count", 0) == 0:
        return None
    target = number("gfx_target_version", 0) if "gfx_target_version" in values else 0
    return AmdGpu(
        gfx=f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else None,
        compute_units=number("simd_count", 1) // number("simd_per_cu", 1),
        wavefront=number("wave_front_size", 1),
        pci_id=number("device_id", 0),
    )


def _pci_devices(root: Path) -> list[tuple[str, str, str]]:
    """List the vendor, class and device id of everything on the PCI bus."""
    devices = []
    for folder in root.glob("sys/bus/pci/devices/*"):
        try:
            vendor, kind, device = ((folder / f).read_text().strip() for f in ("vendor", "class", "device"))
        except OSError:
            continue
        devices.append((vendor, kind[:6], device))
    return devices


def amd_peak(compute_units: int, *, pci_id: int | None = None, name: str = "") -> Peak | None:
    """Return the peak of an Instinct card, found by PCI id or name, or of a partition with `compute_units`."""
    words = re.findall(r"\w+", name.upper())
    for card, (tflops, bandwidth, total, pci_ids) in _INSTINCT.items():
        if (pci_id in pci_ids or card in words) and compute_units > 0 and total % compute_units == 0:
            if (parts := total // compute_units) == 1:
                return Peak(card, tflops, bandwidth)
            return Peak(f"1/{parts} of an {card}", round(tflops / parts, 1), None)
    return None


def nvidia_peak(multiprocessors: int, name: str) -> Peak | None:
    """Return the peak of an NVIDIA card or of a MIG instance, by the name that CUDA gives it."""
    card, mig, _ = name.removeprefix("NVIDIA ").partition(" MIG ")
    if card not in _NVIDIA:
        return None
    tflops, bandwidth, total = _NVIDIA[card]
    if not mig:
        return Peak(card, tflops, bandwidth)
    return Peak(f"part of an {card}", round(tflops * multiprocessors / total, 1), None) if total else None
