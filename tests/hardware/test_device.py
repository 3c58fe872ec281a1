import os
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from forge_lab import ForgeError
from forge_lab.hardware import diagnoses, examine, peak_bf16_tflops, pick_device, pick_preset, supports_bf16

pytestmark = pytest.mark.filterwarnings("error")

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
MI300X = ("AMD Instinct MI300X VF", "gfx942", 206, 304)
H100 = ("NVIDIA H100 80GB HBM3", "sm_90", 85, 132)
RADEON_780M = ("AMD Radeon Graphics", "gfx1103", 8, 6)
RX_7900 = ("Radeon RX 7900 XTX", "gfx1100", 25.7, 48)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda m: m, CPU),
        (lambda m: m.torch("cuda"), CPU),
        (lambda m: m.torch("rocm"), CPU),
        (lambda m: m.amd().torch("rocm", MI300X), GPU),
        (lambda m: m.withheld().amd().withheld().torch("rocm", MI300X), GPU),
        (lambda m: m.torch("rocm", RX_7900), GPU),  # WSL has no KFD
        (lambda m: m.amd(110500, 16, 0x150E).torch("rocm", ("Radeon 890M", "gfx1150", 16, 8)), GPU),
        (lambda m: m.nvidia().torch("cuda", H100), GPU),
        (lambda m: m.nvidia().amd(110003, 12, 0x15BF).torch("cuda", H100), GPU),
        (lambda m: m.nvidia().withheld().torch("cuda", H100), GPU),
    ],
)
def test_a_sound_machine_gets_its_device_without_a_word(machine, make, expected):
    make(machine)
    assert pick_device() == expected


@pytest.mark.parametrize(
    ("version", "safe"), [("6.2.41134-65d174c3e", False), ("6.3.42131", True), ("10.0.1", True)]
)
def test_efficient_attention_is_turned_off_where_it_is_known_to_be_wrong(machine, monkeypatch, version, safe):
    machine.amd().torch("rocm", MI300X)
    monkeypatch.setattr(torch.version, "hip", version)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # which restores the switches
        with nullcontext() if safe else pytest.warns(UserWarning, match="ROCm 6.2"):
            assert pick_device() == GPU
        assert torch.backends.cuda.mem_efficient_sdp_enabled() == safe


def test_each_of_torchruns_processes_takes_its_own_gpu(machine, monkeypatch):
    machine.amd().amd().torch("rocm", MI300X, MI300X)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert pick_device() == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(ForgeError, match="8 processes need a GPU each, and torch sees 2"):
        pick_device()


@pytest.mark.parametrize(
    ("make", "code", "fix"),
    [
        (lambda m: m.amd(), "wrong_torch", "FORGE_LAB_TORCH=rocm"),
        (lambda m: m.amd().torch("cuda"), "wrong_torch", "whl/rocm"),
        (lambda m: m.nvidia(), "wrong_torch", "FORGE_LAB_TORCH=cuda"),
        (lambda m: m.nvidia().torch("rocm"), "wrong_torch", "FORGE_LAB_TORCH=cuda"),
        (lambda m: m.amd(files=False).torch("rocm"), "no_kfd_access", "--device /dev/kfd"),
        (lambda m: m.withheld().torch("rocm"), "no_kfd_access", "--device /dev/kfd"),
        (lambda m: m.pci("0x1002", "0x038000", "0x740f").torch("rocm"), "no_driver", "modprobe amdgpu"),
        (lambda m: m.amd().torch("rocm"), "gpu_unusable", "rocminfo"),
        (lambda m: m.nvidia().torch("cuda"), "gpu_unusable", "nvidia-smi"),
        (
            lambda m: m.amd().torch("rocm", MI300X, kernel_error="invalid function"),
            "gpu_unusable",
            "invalid function",
        ),
        (lambda m: m.torch("cuda", H100, kernel_error="no kernel image"), "gpu_unusable", "no kernel image"),
        (
            lambda m: m.amd(110003, 12).amd(110000, 96).torch("rocm", RADEON_780M, RX_7900),
            "integrated_first",
            "HIP_VISIBLE_DEVICES=1",
        ),
    ],
)
def test_an_unusable_gpu_never_becomes_a_cpu_run(machine, probes, make, code, fix):
    make(machine)
    with pytest.raises(ForgeError, match="device=cpu") as error:
        pick_device()
    assert fix in str(error.value)
    report = examine()
    assert [(d.code, d.severity) for d in report.diagnoses] == [(code, "error")]
    assert report.refusal == str(error.value)
    assert pick_device("cpu") == examine(device="cpu").require_device() == CPU


def test_a_user_outside_the_render_group(machine, monkeypatch):
    machine.amd().torch("rocm")
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(ForgeError, match="usermod -aG render"):
        pick_device()


def test_requests_that_cannot_be_met(machine):
    with pytest.raises(ForgeError, match="CPU build of torch"):
        pick_device("cuda")
    with pytest.raises(ForgeError, match="AMD GPU is also cuda"):
        pick_device("rocm")


@pytest.mark.parametrize("torch_is", [("cpu",), ("rocm", RADEON_780M)])
def test_a_laptop_with_integrated_graphics_runs_on_the_cpu_and_says_so(machine, torch_is):
    machine.amd(110003, 12, 0x15BF).torch(*torch_is)
    with pytest.warns(UserWarning, match="integrated Radeon"):
        assert pick_device() == CPU
    assert machine.kernels_run == 0


@pytest.mark.parametrize("value", ["", "-1"])
@pytest.mark.parametrize("name", ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_a_gpu_hidden_on_purpose(machine, monkeypatch, name, value):
    machine.amd().torch("rocm")
    monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match=f"{name}.* hides every GPU"):
        assert pick_device() == CPU
    with pytest.raises(ForgeError, match=f"unset {name}"):
        pick_device("cuda")


def test_an_amd_variable_does_not_excuse_a_broken_nvidia_card(machine, monkeypatch):
    machine.nvidia().torch("cuda")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    with pytest.raises(ForgeError, match="nvidia-smi"):
        pick_device()


def test_hip_indexes_what_rocr_leaves(machine, monkeypatch):
    machine.amd().amd().amd().torch("rocm")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")
    with pytest.raises(ForgeError, match=r"beyond the 1 that ROCR_VISIBLE_DEVICES='2' leaves"):
        pick_device()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    machine.torch("rocm", MI300X)
    assert pick_device() == GPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.warns(UserWarning, match="disagree"):
        assert pick_device() == GPU


def test_a_stale_override_stops_before_any_kernel_runs(machine, monkeypatch):
    machine.amd().torch("rocm", MI300X)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    with pytest.raises(ForgeError, match="unset HSA_OVERRIDE_GFX_VERSION"):
        pick_device()
    assert machine.kernels_run == 0


@pytest.mark.parametrize(
    ("target", "pci_id", "value"), [(90010, 0x740F, "9.0.10"), (110002, 0x7480, "11.0.0")]
)
def test_a_harmless_override_only_warns(machine, monkeypatch, target, pci_id, value):
    machine.amd(target, 104, pci_id).torch("rocm", RX_7900)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", value)
    with pytest.warns(UserWarning, match="HSA_OVERRIDE_GFX_VERSION"):
        assert pick_device() == GPU


def test_two_tritons(tmp_path, monkeypatch):
    def install(name):
        folder = tmp_path / f"{name.replace('-', '_')}-3.6.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 3.6.0\n")
        os.utime(tmp_path, (len(name), len(name)))  # importlib lists a folder again only if its time changed
        with monkeypatch.context() as patch:
            patch.setattr("sys.path", [str(tmp_path), str(tmp_path)])
            return list(diagnoses._two_tritons())

    assert install("triton-rocm") == []
    (found,) = install("triton")
    assert found.code == "two_tritons"
    assert "pip uninstall triton triton-rocm" in found.fix


@pytest.mark.parametrize(
    ("build", "card", "bf16", "preset", "peak"),
    [
        ("rocm", MI300X, True, "gpu", 1307.4),
        ("rocm", ("", "gfx942", 206, 304), True, "gpu", 1307.4),
        ("rocm", ("AMD Instinct MI300X", "gfx942", 25, 38), True, "gpu", 163.4),
        ("rocm", ("AMD Instinct MI308X", "gfx942", 206, 80), True, "gpu", None),
        ("rocm", ("AMD Radeon RX 6800", "gfx1030", 17.1, 30), False, "cpu", None),
        ("cuda", H100, True, "gpu", 989),
        ("cuda", ("NVIDIA RTX A4000", "sm_86", 15.8, 48), True, "gpu", None),
        ("cuda", ("NVIDIA GeForce RTX 3060", "sm_86", 12.6, 28), True, "cpu", None),
        ("cuda", ("Tesla V100-SXM2-32GB", "sm_70", 34, 80), False, "cpu", None),
    ],
)
def test_what_a_card_can_do(machine, build, card, bf16, preset, peak):
    machine.amd().torch(build, card)
    assert (supports_bf16(GPU), pick_preset(GPU), peak_bf16_tflops(GPU)) == (bf16, preset, peak)


def test_what_a_cpu_can_do():
    assert (supports_bf16(CPU), pick_preset(CPU), peak_bf16_tflops(CPU)) == (False, "cpu", None)


def test_every_diagnosis_is_documented():
    source = "".join(path.read_text() for path in Path(diagnoses.__file__).parent.glob("*.py"))
    codes = set(re.findall(r'Diagnosis\(\s*"(\w+)"', source))
    guide = (Path(__file__).parents[2] / "docs/rocm.md").read_text()
    assert codes == set(re.findall(r"^\| `(\w+)` \|.*\|.*\|$", guide, re.MULTILINE))
