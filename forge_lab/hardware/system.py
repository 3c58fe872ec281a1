"""The GPUs that Linux knows of, whether or not torch can use them.

run.sh reads this file before anything is installed, so it needs only the standard library.
"""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from forge_lab.errors import ForgeError

# The small GPUs inside Ryzen processors. Strix Halo (gfx1151) and MI300A are large enough to count as cards.
INTEGRATED = frozenset(
    f"gfx{target}" for target in (902, 909, "90c", 1033, 1035, 1036, 1037, 1103, 1150, 1152, 1153)
)

_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
_AMD, _NVIDIA = "0x1002", "0x10de"


class AmdGpu(NamedTuple):
    """A GPU, or one partition of it, as the kernel's compute driver (KFD) describes it."""

    gfx: str | None  # old kernels do not say
    compute_units: int
    wavefront: int
    pci_id: int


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
    radeons = [device for vendor, kind, device in pci if vendor == _AMD and kind.startswith(("0x03", "0x12"))]
    if kfd_nodes is None and radeons and all(device.startswith("0x1") for device in radeons):
        withheld = 0  # ids below 0x2000 are integrated graphics, which is not worth reporting
    # Instinct cards are "processing accelerators"; the MI100 and MI200 series, "other display controllers".
    instinct = any(
        vendor == _AMD and (kind == "0x1200" or (kind == "0x0380" and device.startswith(("0x738", "0x740"))))
        for vendor, kind, device in pci
    )
    needed = {
        "/dev/kfd": list(root.glob("dev/kfd")),
        "/dev/dri/renderD*": list(root.glob("dev/dri/renderD*")),
    }
    return System(
        amd_gpus=tuple(gpus),
        withheld=withheld,
        amd_without_driver=instinct and not gpus and not withheld,
        missing_files=tuple(name for name, files in needed.items() if not files),
        denied_files=tuple(
            name
            for name, files in needed.items()
            if files and not any(os.access(file, os.R_OK | os.W_OK) for file in files)
        ),
        nvidia=any(vendor == _NVIDIA and kind.startswith("0x03") for vendor, kind, _ in pci)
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
