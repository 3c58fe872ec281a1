"""Data-sheet peaks. A card that is not listed gets no figure rather than a wrong one.

docs/rocm.md says where the figures come from.
"""

import re
from typing import NamedTuple


class Peak(NamedTuple):
    """A device's theoretical peak rates."""

    card: str
    bf16_tflops: float  # dense, accumulating in fp32
    bandwidth_gbs: float | None  # None for a partition, which has no fixed share of it


class _Instinct(NamedTuple):
    name: str
    pci_ids: tuple[int, ...]
    compute_units: int
    bf16_tflops: float
    bandwidth_gbs: float


_INSTINCT = (
    _Instinct("MI210", (0x740F,), 104, 181.0, 1600),
    # The MI250 and MI250X each appear as two devices. The figures are for one device.
    _Instinct("MI250", (0x740C,), 104, 181.0, 1600),
    _Instinct("MI250X", (0x7408, 0x740C), 110, 191.5, 1600),
    _Instinct("MI300A", (0x74A0,), 228, 980.6, 5300),
    _Instinct("MI300X", (0x74A1, 0x74A9, 0x74B5, 0x74BD), 304, 1307.4, 5300),
    _Instinct("MI325X", (0x74A5, 0x74B9), 304, 1307.4, 6000),
    _Instinct("MI350X", (0x75A0, 0x75B0), 256, 2309.6, 8000),
    _Instinct("MI355X", (0x75A3, 0x75B3), 256, 2500.0, 8000),
)

# Keyed by the full name, since "L4" is part of "L40S" and a laptop's RTX 4090 is another chip. The values are
# TFLOP/s, GB/s, and the card's multiprocessors if MIG can partition it.
_NVIDIA: dict[str, tuple[float, float, int | None]] = {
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


def amd_peak(compute_units: int, *, pci_id: int | None = None, name: str = "") -> Peak | None:
    """Return the peak of an Instinct card, found by PCI id or name, or of a partition with `compute_units`."""
    words = re.findall(r"\w+", name.upper())
    for card in _INSTINCT:
        if (pci_id in card.pci_ids or card.name in words) and compute_units > 0:
            parts, rest = divmod(card.compute_units, compute_units)
            if rest == 0 and parts == 1:
                return Peak(card.name, card.bf16_tflops, card.bandwidth_gbs)
            if rest == 0:
                return Peak(f"1/{parts} of an {card.name}", round(card.bf16_tflops / parts, 1), None)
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
