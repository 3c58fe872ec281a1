import os
from pathlib import Path

import pytest

from forge_lab import ForgeError
from forge_lab.hardware import examine
from forge_lab.hardware.system import amd_peak, nvidia_peak, read_system


@pytest.mark.parametrize(
    ("name", "count", "gfx", "units", "peak"),
    [("mi210", 8, "gfx90a", 104, 181.0), ("mi300x_cpx", 63, "gfx942", 38, 163.4)],
)
def test_recorded_topologies(fixtures, machine, probes, name, count, gfx, units, peak):
    found = examine(fixtures / "kfd" / name).to_json()
    gpu = {"gfx": gfx, "compute_units": units, "wavefront": 64, "peak_bf16_tflops": peak}
    assert found["amd_gpus"] == [gpu] * count
    assert found["diagnoses"][0]["code"] == "wrong_torch"


@pytest.mark.parametrize(
    ("target", "gfx"), [(90010, "gfx90a"), (90500, "gfx950"), (110000, "gfx1100"), (0, None)]
)
def test_architecture_names(machine, target, gfx):
    assert read_system(machine.amd(target).nodes).amd_gpus[0].gfx == gfx


def test_nodes_are_in_numeric_order(machine):
    for units in range(1, 13):
        machine.amd(units=units)
    assert [gpu.compute_units for gpu in read_system(machine.nodes).amd_gpus] == list(range(1, 13))


def test_a_node_that_the_kernel_refuses_is_counted_and_skipped(machine, monkeypatch):
    machine.amd().amd()
    read_text = Path.read_text

    def refuse_one(path, **options):
        if path.parent.name == "1":
            raise PermissionError("Operation not permitted")
        return read_text(path, **options)

    monkeypatch.setattr(Path, "read_text", refuse_one)
    system = read_system(root=machine.root)
    assert (len(system.amd_gpus), system.withheld) == (1, 1)


def test_a_wrong_folder_is_refused(machine, tmp_path):
    with pytest.raises(ForgeError, match="is not a folder"):
        examine(tmp_path / "absent")
    with pytest.raises(ForgeError, match="holds no numbered node folders"):
        examine(machine.amd().nodes.parent)


@pytest.mark.parametrize(
    "text", ["simd_count 416\n", "simd_count 4\nsimd_per_cu 0\n", "<html>", "simd_count x"]
)
def test_a_damaged_node_is_refused(machine, text):
    with pytest.raises(ForgeError, match=r"1/properties has no valid `simd_"):
        examine(machine.node(text).nodes)


def test_device_files_that_the_user_may_not_open(machine, monkeypatch):
    machine.amd()
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "kfd")
    assert read_system(root=machine.root).denied_files == ("/dev/kfd",)


@pytest.mark.parametrize(
    ("make", "build"),
    [
        (lambda m: m, "cpu"),
        (lambda m: m.amd(), "rocm"),
        (lambda m: m.amd().nvidia(), "rocm"),
        (lambda m: m.withheld(), "rocm"),
        (lambda m: m.pci("0x1002", "0x120000", "0x74a1"), "rocm"),
        (lambda m: m.nvidia(), "cuda"),
        (lambda m: m.write("dev/nvidia0"), "cuda"),
        (lambda m: m.write("usr/lib/wsl/lib/nvidia-smi"), "cuda"),
        (lambda m: m.amd(110003, 12, 0x15BF).nvidia(), "cuda"),
        (lambda m: m.withheld().nvidia(), "cuda"),
        (lambda m: m.amd(110003, 12, 0x15BF), "cpu"),
        (lambda m: m.withheld().pci("0x1002", "0x030000", "0x15bf"), "cpu"),
        (lambda m: m.pci("0x10de", "0x040300", "0x22ba"), "cpu"),
    ],
)
def test_the_build_that_suits(machine, make, build):
    make(machine)
    assert read_system(root=machine.root).build == build


@pytest.mark.parametrize(
    ("pci_id", "units", "flops_per_clock", "ghz"),
    [
        (0x740F, 104, 1024, 1.7),
        (0x740C, 104, 1024, 1.7),
        (0x740C, 110, 1024, 1.7),
        (0x74A0, 228, 2048, 2.1),
        (0x74A1, 38, 2048, 2.1),
        (0x74B5, 304, 2048, 2.1),
        (0x74A5, 152, 2048, 2.1),
        (0x75A0, 256, 4096, 2.2),
        (0x75B3, 32, 4096, 2.4),
    ],
)
def test_amd_peaks_follow_from_units_and_clock(pci_id, units, flops_per_clock, ghz):
    expected = units * flops_per_clock * ghz / 1000
    assert amd_peak(units, pci_id=pci_id).bf16_tflops == pytest.approx(expected, rel=0.01)


def test_unknown_cards_get_no_peak():
    assert amd_peak(80, pci_id=0x74A2, name="AMD Instinct MI308X") is None
    assert amd_peak(300, pci_id=0x74A1) is None
    assert amd_peak(38, pci_id=0x74A1).bandwidth_gbs is None
    for name in ("NVIDIA L40", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA H200 NVL", "NVIDIA A10G", ""):
        assert nvidia_peak(76, name) is None


def test_a_mig_instance_gets_its_share():
    assert nvidia_peak(42, "NVIDIA A100-SXM4-40GB MIG 3g.20gb").bf16_tflops == pytest.approx(121.3)
