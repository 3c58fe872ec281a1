from types import SimpleNamespace

import pytest
import torch

from forge_lab.hardware import device, diagnoses, gpus, report
from forge_lab.hardware.system import read_system

VARIABLES = (
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
)


class Machine:
    """A made-up /sys and /dev in a folder, and a torch that lists made-up cards."""

    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch = root, monkeypatch
        self.nodes = root / "sys/class/kfd/kfd/topology/nodes"
        self.kernels_run = 0
        for name in VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for module in (device, report):
            monkeypatch.setattr(module, "read_system", lambda nodes=None: read_system(nodes, root))
        monkeypatch.setattr(diagnoses, "installed_tritons", list)
        self.torch("cpu")

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def node(self, text):
        if not self.nodes.exists():
            self.write(self.nodes / "0/properties", "cpu_cores_count 8\nsimd_count 0\n")
        folder = self.nodes / str(len(list(self.nodes.iterdir())))
        folder.mkdir()
        if text is not None:
            self.write(folder / "properties", text)
        return self

    def amd(self, target=90402, units=304, pci_id=0x74B5, files=True):
        if files:
            self.write("dev/kfd")
            self.write("dev/dri/renderD128")
        version = f"gfx_target_version {target}\n" if target else ""
        return self.node(
            f"simd_count {4 * units}\nsimd_per_cu 4\nwave_front_size 64\ndevice_id {pci_id}\n{version}"
        )

    def withheld(self):
        return self.node(None)

    def pci(self, vendor, kind, pci_id):
        for name, value in {"vendor": vendor, "class": kind, "device": pci_id}.items():
            self.write(f"sys/bus/pci/devices/{pci_id}/{name}", f"{value}\n")
        return self

    def nvidia(self):
        return self.pci("0x10de", "0x030200", "0x2330")

    def torch(self, build, *cards, kernel_error=None):
        """Each card is (name, architecture, GB, compute units)."""

        def init():
            if not cards:
                raise RuntimeError("No GPUs are available")

        def properties(index):
            name, architecture, gb, units = cards[index or 0]
            major, minor = divmod(int(architecture[3:]), 10) if build == "cuda" else (9, 4)
            return SimpleNamespace(
                name=name,
                gcnArchName=f"{architecture}:sramecc+:xnack-",
                total_memory=int(gb * 1e9),
                multi_processor_count=units,
                major=major,
                minor=minor,
            )

        def kernel():
            self.kernels_run += 1
            if kernel_error:
                raise RuntimeError(kernel_error)

        patch = self.monkeypatch.setattr
        patch(torch.version, "hip", "7.2.0" if build == "rocm" else None)
        patch(torch.version, "cuda", "13.0" if build == "cuda" else None)
        patch(torch.cuda, "init", init)
        patch(torch.cuda, "device_count", lambda: len(cards))
        chosen = [0]
        patch(torch.cuda, "set_device", chosen.append)
        patch(torch.cuda, "current_device", lambda: chosen[-1])
        patch(torch.cuda, "get_device_properties", properties)
        patch(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx942", "gfx1100", "gfx1150"])
        patch(gpus, "_add_on_gpu", kernel)
        return self


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path / "root", monkeypatch)


@pytest.fixture
def probes(monkeypatch):
    """Made-up outcomes in place of the child process. Whatever is not in here works."""
    outcomes = {
        "matmul": report.Probe(True, "bf16", ((1024, 200.0), (4096, 653.7), (8192, 600.0))),
        "bandwidth": report.Probe(True, "copy", ((128, 6000.0), (2048, 3975.0))),
    }

    def run(names, device, **options):
        return {name: outcomes.get(name, report.Probe(True, "fine")) for name in names}

    monkeypatch.setattr(report, "run_probes", run)
    return outcomes
