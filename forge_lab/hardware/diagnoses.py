"""Diagnosing a machine's GPU set-up, with a fix for each problem. docs/rocm.md has a row for each code."""

import re
from collections.abc import Iterator
from importlib import metadata
from os import environ
from typing import Literal, NamedTuple

from forge_lab.hardware.gpus import TorchView, query_torch, torch_build
from forge_lab.hardware.system import System

BUILD_NAMES = {"rocm": "ROCm", "cuda": "CUDA", "cpu": "CPU"}
_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
_ROCR, _HIP, _CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_DOCKER = "start the container with `--device /dev/kfd --device /dev/dri --group-add video`"


class Diagnosis(NamedTuple):
    """One finding. An error means that a GPU is present and cannot be used."""

    code: str
    severity: Literal["error", "warning"]
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.problem}\n  Fix: {self.fix}"


def installed_tritons() -> list[str]:
    """List every installed distribution that provides `import triton`, as "name version"."""
    return sorted({f"{name} {d.version}" for name in _TRITONS for d in metadata.distributions(name=name)})


def diagnose(system: System) -> tuple[TorchView, list[Diagnosis]]:
    """Ask torch which of the GPUs in `system` it can use. Return its answer, and every problem, errors first."""
    hidden = list(_hidden_gpus(system))
    override = list(_hsa_override(system, bool(hidden)))
    # A wrong HSA_OVERRIDE_GFX_VERSION can crash the process at the first kernel, so do not touch the GPU then.
    crashes = any(d.severity == "error" for d in override)
    view = TorchView(torch_build()) if crashes else query_torch(system)
    found = [*_two_tritons(), *_old_rocm(view), *_visibility(system, view)]
    if hidden and not view.works:
        found.append(hidden[0])
    else:
        found += [*_wrong_build(system, view), *_device_access(system, view), *_integrated(system, view)]
    unusable = not view.works and (system.amd or system.nvidia or view.cards)
    if not unusable:  # a GPU works, or the machine has none, so these findings block nothing
        found = [d if d.code == "integrated_first" else d._replace(severity="warning") for d in found]
    found += override
    if unusable and not hidden and not any(d.severity == "error" for d in found):
        found.append(_unexplained(view))
    return view, sorted(found, key=lambda d: d.severity)


def _wrong_build(system: System, view: TorchView) -> Iterator[Diagnosis]:
    """Report a torch that was built for another vendor's GPU, or for the CPU."""
    if system.build not in ("cpu", view.build):
        index = " --index-url https://download.pytorch.org/whl/rocm7.2" if system.amd else ""
        yield Diagnosis(
            "wrong_torch",
            "error",
            f"This machine has an {'AMD' if system.amd else 'NVIDIA'} GPU, but torch is a "
            f"{BUILD_NAMES[view.build]} build. The GPU needs the {BUILD_NAMES[system.build]} build.",
            f"Run `FORGE_LAB_TORCH={system.build} ./run.sh setup`. In an environment of your own, run "
            f"`pip uninstall torch triton`, then `pip install torch{index}`.",
        )


def _device_access(system: System, view: TorchView) -> Iterator[Diagnosis]:
    """Report an AMD card that this process cannot open: no driver, no device file, or no permission."""
    if not system.amd or (view.build == "rocm" and view.gpus):
        return
    if system.amd_without_driver:
        yield Diagnosis(
            "no_driver",
            "error",
            "An AMD Instinct card is on the PCI bus, but the amdgpu driver is not bound to it.",
            "On the host, run `sudo modprobe amdgpu`. If that fails, install AMD's amdgpu-dkms package; "
            "`sudo dmesg | grep amdgpu` gives the reason.",
        )
    elif system.missing_files:
        yield Diagnosis(
            "no_kfd_access",
            "error",
            f"ROCm needs {' and '.join(system.missing_files)}, which this process does not have.",
            f"In Docker, {_DOCKER}. Otherwise run `sudo modprobe amdgpu`.",
        )
    elif system.denied_files:
        yield Diagnosis(
            "no_kfd_access",
            "error",
            f"This user may not read and write {' and '.join(system.denied_files)}.",
            "Run `sudo usermod -aG render,video $USER` and log in again. In Docker, pass `--group-add` "
            "with the group number that `stat -c %g /dev/kfd` prints on the host.",
        )
    elif not system.amd_gpus:
        yield Diagnosis(
            "no_kfd_access",
            "error",
            f"The machine has {system.withheld} AMD GPU(s), and this container or job was given none.",
            f"In Docker, {_DOCKER}. Under Slurm, ask for one with `--gpus 1`.",
        )


def _integrated(system: System, view: TorchView) -> Iterator[Diagnosis]:
    """Report integrated graphics that torch lists before a card, or that is the machine's only GPU."""
    if (cards := view.cards) and view.current not in cards:
        yield Diagnosis(
            "integrated_first",
            "error",
            f"torch's first GPU is the processor's integrated graphics, not the {view.gpus[cards[0]].name}.",
            f"Run `export {_HIP}={cards[0]}` and start again.",
        )
    elif system.amd_gpus and not (system.amd or system.nvidia or view.works):
        yield Diagnosis(
            "integrated_only",
            "warning",
            f"The only GPU is integrated Radeon graphics ({system.amd_gpus[0].gfx}), which this torch "
            "cannot use. The work runs on the CPU.",
            "None is needed; device=cpu silences this. If ROCm supports the chip, "
            "`FORGE_LAB_TORCH=rocm ./run.sh setup` installs its torch.",
        )


def _old_rocm(view: TorchView) -> Iterator[Diagnosis]:
    """Report a ROCm whose memory-efficient attention is wrong when given a mask (pytorch issue 147460)."""
    if view.works and view.rocm_version and view.rocm_version < (6, 3):
        yield Diagnosis(
            "old_rocm",
            "warning",
            f"This torch was built for ROCm {'.'.join(map(str, view.rocm_version))}, where memory-efficient "
            "attention with a mask can give wrong results. It is turned off, so masked attention needs more memory.",
            "Install torch 2.7 or later, built for ROCm 6.3 or later.",
        )


def _two_tritons() -> Iterator[Diagnosis]:
    if len(tritons := installed_tritons()) > 1:
        names = " ".join(dict.fromkeys(triton.split()[0] for triton in tritons))
        yield Diagnosis(
            "two_tritons",
            "warning",
            f"More than one Triton is installed ({', '.join(tritons)}). They share one import name and "
            "break each other, and with them torch.compile.",
            f"Run `pip uninstall {names}`, then install torch again from where it came, which brings the "
            "right one. If run.sh made the environment, delete it and run run.sh again.",
        )


def _visibility_variables(amd: bool) -> list[str]:
    """Return the visibility variables that are in effect, in the order in which they apply."""
    names = (_ROCR, _HIP if _HIP in environ else _CUDA) if amd else (_CUDA,)
    return [name for name in names if name in environ]


def _entries(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",") if entry.strip()]


def _hides_all(value: str) -> bool:
    return _entries(value) in ([], ["-1"], ["NoDevFiles"])  # the last is Slurm's word for a job without GPUs


def _hidden_gpus(system: System) -> Iterator[Diagnosis]:
    """Report each visibility variable that hides every GPU."""
    for name in _visibility_variables(system.amd):
        if (system.amd or system.nvidia) and _hides_all(environ[name]):
            yield Diagnosis(
                "gpu_hidden",
                "warning",
                f"{name}={environ[name]!r} hides every GPU, so the work runs on the CPU.",
                f"Run `unset {name}` to use the GPU; device=cpu silences this.",
            )


def _visibility(system: System, view: TorchView) -> Iterator[Diagnosis]:
    """Report visibility variables that disagree, or that ask for a GPU that is not there."""
    if system.build == "cuda" and view.build != "rocm":
        return
    if _HIP in environ and _CUDA in environ and _entries(environ[_HIP]) != _entries(environ[_CUDA]):
        yield Diagnosis(
            "visibility_conflict",
            "warning",
            f"{_HIP}={environ[_HIP]!r} and {_CUDA}={environ[_CUDA]!r} disagree. ROCm follows the first.",
            f"Run `unset {_CUDA}` and choose GPUs with {_HIP} alone.",
        )
    count, source = len(system.amd_gpus), "this machine offers"
    for name in _visibility_variables(amd=True):
        if _hides_all(environ[name]):
            return
        entries = _entries(environ[name])
        if count and (len(entries) > count or any(e.isdecimal() and int(e) >= count for e in entries)):
            yield Diagnosis(
                "visibility_conflict",
                "error",
                f"{name}={environ[name]!r} asks for a GPU beyond the {count} that {source}.",
                f"Run `unset {name}`, or number the GPUs in it from 0 to {count - 1}.",
            )
            return
        count, source = len(entries), f"{name}={environ[name]!r} leaves"


def _hsa_override(system: System, hidden: bool) -> Iterator[Diagnosis]:
    """Report HSA_OVERRIDE_GFX_VERSION. Naming another architecture is an error on a visible Instinct card."""
    if not (value := environ.get("HSA_OVERRIDE_GFX_VERSION")):
        return
    parts = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", value.strip())
    claimed = parts and "gfx{}{:x}{:x}".format(*map(int, parts.groups()))
    instinct = [g.gfx for g in system.amd_gpus if g.gfx and (g.gfx.startswith(("gfx94", "gfx95")) or g.peak)]
    fix = "Run `unset HSA_OVERRIDE_GFX_VERSION`, and take it out of your shell profile or container."
    if instinct and claimed not in instinct and not hidden:
        problem = f"runs another architecture's code on this {instinct[0]} and crashes it."
        yield Diagnosis("hsa_override", "error", f"HSA_OVERRIDE_GFX_VERSION={value} {problem}", fix)
    else:
        problem = "sets the architecture that ROCm assumes. Only an unsupported Radeon needs it."
        yield Diagnosis("hsa_override", "warning", f"HSA_OVERRIDE_GFX_VERSION={value} {problem}", fix)


def _unexplained(view: TorchView) -> Diagnosis:
    """Describe a GPU that does not work for a reason that no other diagnosis covers."""
    if view.build == "rocm":
        fix = (
            "Check that `rocminfo` lists the card, and that this torch's ROCm release supports both the card "
            "and the driver. AMD's rocm/pytorch container has a matching set."
        )
    else:
        fix = (
            f"Check that `nvidia-smi` lists the card and {_CUDA} names it, and that this torch's CUDA release "
            "supports both the card and the driver. In Docker, pass `--gpus all`."
        )
    problem = f"A GPU is present, but torch cannot compute on it: {view.failure or 'it lists none'}."
    return Diagnosis("gpu_unusable", "error", problem, fix)
