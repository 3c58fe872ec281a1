"""run.sh with the real venv and pip, on a stand-in project and tiny wheels, with no network."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
ECHO = """
import json, os, sys
def main():
    import torch
    seen = {"args": sys.argv[1:], "cwd": os.getcwd(), "work": os.environ["FORGE_LAB_WORK_DIR"]}
    print(json.dumps({**seen, "torch": torch.__file__, "build": torch.__version__, "prefix": sys.prefix}))
if __name__ == "__main__":
    main()
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import glob, shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    (name,) = glob.glob("*.whl")
    shutil.copy(name, wheel_directory)
    return name
"""


def wheel(folder, name, version, files, requires=(), script=None):
    info = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += ["Provides-Extra: dev", "Provides-Extra: eval"]
    files = {
        **files,
        f"{info}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {r}" for r in requires), ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{script or ''}\n",
        f"{info}/RECORD": "",
    }
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path


class Sandbox:
    def __init__(self, root):
        self.root, self.checkout, self.wheels = root, root / "a checkout", root / "wheels"
        self.venv = self.checkout / ".venv"
        for name in ("run.sh", "scripts/make_env.py", "forge_lab/__init__.py", "forge_lab/errors.py"):
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, self.checkout / name)
        (self.checkout / "backend.py").write_text(BACKEND)
        self.wheels.mkdir()
        self.torch("2.13.0+cpu")
        self.torch("99.0")
        for name in ("jupyterlab", "pytest", "lm_eval"):
            wheel(self.wheels, name, "1.0", {f"{name}.py": ECHO})
        wheel(self.wheels, "triton", "99.0", {"triton.py": ""})
        self.requires("torch")
        self.machine("cpu")
        self.other = root / "other"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.other], check=True)
        self.environ = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "FORGE_LAB_", "PYTHON"))},
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": self.wheels.as_uri(),
            "FORGE_LAB_PYTHON": str(self.other / "bin/python"),
        }

    def torch(self, version, hip=None):
        source = f"__version__ = {version!r}\nclass version: hip, cuda = {hip!r}, None\n"
        return wheel(self.wheels, "torch", version, {"torch.py": source})

    def requires(self, *names):
        requires = [*names, "jupyterlab", "pytest; extra == 'dev'", "lm_eval; extra == 'eval'"]
        wheel(self.checkout, "forge_lab", "1", {"echo.py": ECHO}, requires, "forge-lab = echo:main")
        (self.checkout / "pyproject.toml").write_text(f"{PYPROJECT}# {names}\n")

    def machine(self, build):
        (self.checkout / "forge_lab/hardware").mkdir(exist_ok=True)
        source = f"class read_system: build = {build!r}"
        (self.checkout / "forge_lab/hardware/system.py").write_text(source)

    def preinstall(self):
        """Makes the other environment like the one in AMD's containers."""
        (site,) = self.other.glob("lib/*/site-packages")
        triton = wheel(self.root, "triton_rocm", "3.4.0", {"triton.py": "rocm = True"})
        for path in (self.torch("2.9.0+git1", "7.0"), triton, *self.wheels.glob("jupyterlab-*")):
            shutil.unpack_archive(path, site, "zip")
        return site

    def run(self, *arguments, **environ):
        command = [os.path.relpath(self.checkout / "run.sh", self.root), *arguments]
        env = {**self.environ, **environ}
        return subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)

    def seen(self, *arguments, **environ):
        done = self.run(*arguments, **environ)
        assert done.returncode == 0, done.stderr
        return {**json.loads(done.stdout), "log": done.stderr}

    def refusal(self, *arguments, **environ):
        done = self.run(*arguments, **environ)
        assert done.returncode != 0
        assert "Traceback" not in done.stderr
        return done.stderr


@pytest.fixture
def box(tmp_path):
    return Sandbox(tmp_path.resolve())


def test_the_environment_is_made_once_and_reused(box):
    first = box.seen("-p", "data", "my texts")
    assert first["args"] == ["run", "all", "-p", "data", "my texts"]
    assert (first["cwd"], first["work"]) == (str(box.root), str(box.checkout / "work"))
    assert (first["prefix"], first["build"]) == (str(box.venv), "2.13.0+cpu")

    tests = box.seen("test", "-k", "x")
    assert (tests["args"], tests["cwd"]) == (["-k", "x"], str(box.checkout))
    assert list(box.venv.glob("lib/*/site-packages/triton.py")) or sys.platform != "linux"

    shutil.rmtree(box.wheels)
    again = box.seen(FORGE_LAB_WORK_DIR="results")
    assert (again["log"], again["work"]) == ("", str(box.root / "results"))
    assert box.seen("test", "a checkout/backend.py::test_x")["cwd"] == str(box.root)
    lab = box.seen("lab", "--port=9000")["args"]
    assert lab[-1] == "--port=9000" and any(word.endswith("/notebooks/start_here.ipynb") for word in lab)
    assert ("--allow-root" in lab) == (os.geteuid() == 0)
    assert not any(word in " ".join(lab) for word in ("token=", "password=", "--ip"))


def test_a_changed_project_is_refreshed_and_a_broken_environment_repaired(box):
    box.requires("torch", "late")
    assert "Running this again continues it" in box.refusal("setup")
    wheel(box.wheels, "late", "1", {"late.py": ""})
    assert "installing torch" not in box.seen()["log"]

    wheel(box.wheels, "later", "1", {"later.py": ""})
    box.requires("torch", "later")
    box.seen()
    assert list(box.venv.glob("lib/*/site-packages/later.py"))

    (box.venv / "bin/python").unlink()
    assert box.seen()["build"] == "2.13.0+cpu"


def test_the_harness_is_installed_if_it_can_be_also_into_an_older_environment(box):
    harness = (box.wheels / "lm_eval-1.0-py3-none-any.whl").rename(box.root / "lm_eval-1.0-py3-none-any.whl")
    assert "without lm-evaluation-harness" in box.seen()["log"]
    assert box.seen()["log"] == "" and not list(box.venv.glob("lib/*/site-packages/lm_eval.py"))

    shutil.move(harness, box.wheels)
    state = box.venv / "forge_lab.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"extras": []}))
    assert "without" not in box.seen()["log"]
    assert list(box.venv.glob("lib/*/site-packages/lm_eval.py"))


def test_a_torch_in_another_environment_is_kept(box):
    site = box.preinstall()
    before = {path: path.read_bytes() for path in site.glob("*.py")}
    on_path = {"FORGE_LAB_PYTHON": "", "PATH": f"{box.other / 'bin'}:{os.defpath}"}
    seen = box.seen("test", FORGE_LAB_VENV="elsewhere", **on_path)
    assert (seen["torch"], seen["prefix"]) == (str(site / "torch.py"), str(box.root / "elsewhere"))
    (own,) = box.root.glob("elsewhere/lib/*/site-packages")
    assert (own / "jupyterlab.py").exists()
    assert not (own / "triton.py").exists()

    box.requires("torch>=99")
    assert "never replaced" in box.refusal(FORGE_LAB_VENV="elsewhere", **on_path)
    assert not (own / "torch.py").exists()
    assert {path: path.read_bytes() for path in site.glob("*.py")} == before

    box.requires("torch")
    assert box.seen(FORGE_LAB_VENV="elsewhere", FORGE_LAB_TORCH="cpu")["torch"] == str(own / "torch.py")


def test_a_rocm_machine_gets_rocm_or_nothing(box):
    box.machine("rocm")
    assert "torch (rocm) could not be installed" in box.refusal()
    assert not list(box.venv.glob("lib/*/site-packages/torch*"))
    box.torch("2.13.0+rocm7.2", hip="7.2")
    assert box.seen(FORGE_LAB_TORCH="rocm")["build"] == "2.13.0+rocm7.2"
    assert box.seen(FORGE_LAB_TORCH="rocm")["log"] == ""

    # The doctor's fix works after a careless upgrade.
    upgrade = [box.venv / "bin/python", "-m", "pip", "install", "--upgrade", "torch"]
    subprocess.run(upgrade, env=box.environ, check=True)
    assert box.seen()["build"] == "99.0"
    assert box.seen(FORGE_LAB_TORCH="rocm")["build"] == "2.13.0+rocm7.2"


def test_a_build_other_than_the_one_asked_for_is_refused(box):
    assert "not the build asked for" in box.refusal(FORGE_LAB_TORCH="cuda")


def test_a_folder_of_the_users_is_never_emptied(box):
    site = box.preinstall()
    assert "not made by run.sh" in box.refusal(FORGE_LAB_VENV="wheels")
    assert "not made by run.sh" in box.refusal(FORGE_LAB_VENV="other", FORGE_LAB_TORCH="cpu")
    assert box.seen(FORGE_LAB_VENV="other")["torch"] == str(site / "torch.py")
    assert "not made by run.sh" in box.refusal(FORGE_LAB_VENV="other", FORGE_LAB_TORCH="cpu")
    assert (box.wheels / "torch-99.0-py3-none-any.whl").exists()


def test_mistakes_are_refused_before_anything_is_made(box):
    assert "no command 'tset'" in box.refusal("tset")
    assert "Use rocm, cuda, cpu" in box.refusal(FORGE_LAB_TORCH="amd")
    assert "no Python 3.10 or later" in box.refusal(FORGE_LAB_PYTHON="false")
    assert "./run.sh lab" in box.run("--help").stdout
    assert not box.venv.exists()


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return runpy.run_path(str(CHECKOUT / "scripts/make_env.py"))


def test_detection_needs_only_the_standard_library():
    code = "import make_env; print(make_env.suitable_build())"
    command = [sys.executable, "-S", "-B", "-c", code]
    assert subprocess.check_output(command, cwd=CHECKOUT / "scripts", text=True).strip() in (
        "rocm",
        "cuda",
        "cpu",
    )


@pytest.mark.parametrize(
    ("card", "build"),
    [
        ("580.65, 9.0", None),
        ("570.86, 9.0", "cu126"),
        ("580.65, 7.0", "cu126"),
        ("570.86, 12.0", "cu129"),
        ("", None),
    ],
)
def test_an_old_nvidia_card_or_driver_gets_cuda_12(script, tmp_path, monkeypatch, card, build):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{card}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert script["older_cuda"]() == build


def test_every_place_names_the_same_torch(script):
    for name in ("environment.yml", "docs/install.md", "docs/rocm.md", "forge_lab/hardware/diagnoses.py"):
        assert script["INDEX"] + script["ROCM"] in (CHECKOUT / name).read_text(), name
    assert f"{script['TORCH']}+{script['ROCM']}" in (CHECKOUT / "environment.yml").read_text()
