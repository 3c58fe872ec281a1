"""Create, update or repair the environment that run.sh uses. Needs only the standard library.

Usage: make_env.py FOLDER [EXTRA]...
"""

import contextlib
import fcntl
import hashlib
import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

from forge_lab.errors import ForgeError  # noqa: E402

TORCH = "torch==2.13.0"  # the version that is tested; an existing torch is kept
INDEX = "https://download.pytorch.org/whl/"
ROCM = "rocm7.2"
TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
# Whichever of these is installed is pinned, so that pip fails rather than replace it.
KEPT = ("torch", "torchvision", "torchaudio", *TRITONS)
# These need the environment's own bin/ and share/, so they are installed even if an existing torch's Python has them.
OWN = (
    *("jupyterlab", "jupyterlab_widgets", "jupyter_core", "jupyter_server", "ipykernel", "papermill"),
    *("pytest", "ruff", "mypy", "import-linter"),
)
HARNESS = "eval"  # the extra that every environment gets, unless it cannot be installed
STATE = "forge_lab.json"  # what earlier set-ups recorded in the environment
FAILED = "the installation failed; pip's reason is above. Running this again continues it."

# A script for `inspect` to run in another interpreter. It does not import torch, which would take seconds.
_INSPECT = """
import json, os, site, sys, sysconfig
from importlib import metadata, util
found = {name: d for name in sys.argv[1:] for d in list(metadata.distributions(name=name))[:1]}
sites = site.getsitepackages() + [site.getusersitepackages()]
sites += [str(d.locate_file("")) for d in found.values()]
print(json.dumps({
    "python": sys.executable,
    "supported": sys.version_info >= (3, 10),
    "versions": {name: d.version for name, d in found.items()},
    "sites": [path for path in sys.path if path in sites and os.path.isdir(path)],
    "borrowed": [n for n, d in found.items() if not str(d.locate_file("")).startswith(sys.prefix + "/")],
    "triton": util.find_spec("triton") is not None,
    "purelib": sysconfig.get_path("purelib"),
}))
"""


def say(text: str) -> None:
    print(f"run.sh: {text}", file=sys.stderr, flush=True)


def inspect(python: str | Path) -> dict[str, Any] | None:
    """Return what an interpreter has installed and where, or None unless it is a working Python 3.10 or later."""
    command = [python, "-c", _INSPECT, *KEPT, *OWN, "pip"]
    try:
        printed = subprocess.run(command, capture_output=True, text=True, cwd="/").stdout
        facts: dict[str, Any] = json.loads(printed.splitlines()[-1])
    except (OSError, ValueError, IndexError):
        return None
    return facts if facts["supported"] else None


def find_torch(venv: Path) -> dict[str, Any] | None:
    """Inspect the first Python on PATH that has torch (the system's, a venv's or conda's). None if there is none."""
    candidates = [sys.executable]
    if not os.environ.get("FORGE_LAB_PYTHON"):
        # AMD's containers keep torch in /opt/venv, which an ssh login can leave off PATH.
        for folder in [*os.get_exec_path(), "/opt/venv/bin"]:
            candidates += [str(Path(folder, name).absolute()) for name in ("python3", "python")]
    for python in dict.fromkeys(candidates):
        ours = Path(python).parents[1].resolve() == venv.resolve()
        if not ours and (facts := inspect(python)) and "torch" in facts["versions"]:
            return facts
    return None


def suitable_build() -> str:
    """Return rocm, cuda or cpu for this machine. system.py is run by path, as importing its package loads torch."""
    return str(runpy.run_path(str(CHECKOUT / "forge_lab/hardware/system.py"))["read_system"]().build)


def older_cuda() -> str | None:
    """Return the CUDA 12 build that this card or driver needs, or None if the default CUDA 13 wheel works."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        version, capability = subprocess.check_output(query, text=True).splitlines()[0].split(",")
        driver, card = int(version.partition(".")[0]), float(capability)
    except (OSError, ValueError, IndexError, subprocess.CalledProcessError):
        return None
    if card < 7.5:
        return "cu126"
    return None if driver >= 580 else "cu129" if card >= 10 else "cu126"  # 12.6 has no code for Blackwell


def run(python: str | Path, *arguments: str | Path) -> bool:
    """Run a Python with its output on stderr, and return whether it succeeded."""
    return subprocess.run([python, *arguments], stdout=sys.stderr).returncode == 0


def pip(venv: Path, *arguments: str | Path) -> bool:
    return run(venv / "bin/python", "-m", "pip", "install", "--disable-pip-version-check", *arguments)


def install_torch(venv: Path, build: str) -> None:
    """Install a build of torch. Only the CPU build has a fallback: a GPU never silently gets another build."""
    say(f"installing torch ({build})")
    pip(venv, "--quiet", "pip>=24")  # older ones reject some wheels on PyTorch's index for their spelling
    variant = ROCM if build == "rocm" else older_cuda() if build == "cuda" else None
    if "://" in build:
        done = pip(venv, "torch", "--index-url", build)
    elif variant:  # its suffix stops pip from choosing another build from its other sources
        done = pip(venv, f"{TORCH}+{variant}", "--index-url", INDEX + variant)
    elif build == "cuda" or platform.system() != "Linux":
        done = pip(venv, TORCH)
    else:
        done = pip(venv, f"{TORCH}+cpu", "--index-url", INDEX + "cpu", "--retries", "0", "--timeout", "15")
        if not done:
            say("PyTorch's index did not serve; trying pip's usual sources, whose torch may be much larger")
            done = pip(venv, TORCH)
    if not done:
        raise ForgeError(
            f"torch ({build}) could not be installed; pip's reason is above. Run this again when the network "
            "is back, give another wheel index in FORGE_LAB_TORCH, or use a Python that already has torch."
        )
    # pip's own configuration can offer another build under the same version.
    wanted = "hip" if "rocm" in build.rstrip("/").rpartition("/")[2] else "cuda" if build == "cuda" else None
    check = f"import torch; raise SystemExit(not torch.version.{wanted})"
    if wanted and subprocess.run([venv / "bin/python", "-c", check], cwd="/").returncode:
        raise ForgeError(
            f"pip installed a torch that is not the build asked for ({build}). Look for another source of "
            "torch in `pip config list`, and remove it."
        )


def create(venv: Path, request: str) -> None:
    """Empty the folder and create an environment in it, which shares an existing torch or installs its own."""
    donor = None if request else find_torch(venv)
    python = donor["python"] if donor else str(getattr(sys, "_base_executable", sys.executable))
    say(f"making the environment in {venv}")
    for path in venv.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != STATE:
            path.unlink()
    # Debian's Python can lack ensurepip. One that has torch has pip, which is then shared like torch.
    options = ["--without-pip"] if donor and "pip" in donor["versions"] else []
    if not run(python, "-m", "venv", *options, venv) or not (facts := inspect(venv / "bin/python")):
        raise ForgeError(f"{python} could not make a venv. On Debian or Ubuntu: apt install python3-venv")
    if donor:
        say(f"keeping torch {donor['versions']['torch']} of {python}")
        # --system-site-packages would miss a torch that itself lives in a venv. These folders come after
        # the environment's own, and pip never uninstalls from them.
        lines = [f"import site; site.addsitedir({path!a})\n" for path in donor["sites"]]
        Path(facts["purelib"], "forge_lab_existing_torch.pth").write_text("".join(lines))
    else:
        install_torch(venv, request or suitable_build())


def install_project(venv: Path, versions: dict[str, str], extras: list[str]) -> None:
    """Install forge_lab with `extras` in editable mode, with torch and Triton pinned to `versions`."""
    pins = venv / "constraints.txt"
    pins.write_text("".join(f"{name}==={versions[name]}\n" for name in KEPT if name in versions))
    say("installing forge_lab and what it needs")

    def install(names: list[str]) -> bool:
        project = f"{CHECKOUT}[{','.join(names)}]" if names else str(CHECKOUT)
        return pip(venv, "--constraint", pins, "--editable", project)

    if not (done := install(extras)):
        say("trying without lm-evaluation-harness, which only the task scores need")
        done = install([name for name in extras if name != HARNESS])
    if not done:
        raise ForgeError(
            f"{FAILED} If torch {versions['torch']} is in conflict, it is never replaced: "
            "FORGE_LAB_TORCH=rocm (or cuda, cpu) gives the environment a torch of its own."
        )
    facts = inspect(venv / "bin/python")
    assert facts, "pip has just run in this environment"
    copies = [f"{name}=={facts['versions'][name]}" for name in OWN if name in facts["borrowed"]]
    if copies and not pip(venv, "--no-deps", "--ignore-installed", *copies):
        raise ForgeError(FAILED)
    # A CPU torch comes without Triton. The tests use Triton's interpreter, and skip if it is missing.
    if "dev" in extras and not facts["triton"] and platform.system() == "Linux":
        # torch 2.6's compiler imports a class that Triton 3.3 removed, even to compile for a CPU.
        triton = "triton<3.3" if versions["torch"].startswith("2.6.") else "triton"
        pip(venv, "--constraint", pins, triton)


def write_state(venv: Path, state: dict[str, Any]) -> None:
    (venv / STATE).write_text(json.dumps(state))


def provide_torch(venv: Path, request: str) -> dict[str, Any]:
    """Make sure that the environment exists and has the requested build of torch. Return its recorded state."""
    state: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError):
        state = dict(json.loads((venv / STATE).read_text()))
    facts = inspect(venv / "bin/python")
    version = facts["versions"].get("torch") if facts else None
    has_torch = version is not None
    # A changed version shows that something has since replaced the requested build.
    asked_before = request == state.get("torch") and version == state.get("version", version)
    suits = has_torch and (not request or asked_before)
    if state.get("adopted") or (not (venv / STATE).exists() and any(venv.iterdir())):
        # The user's own environment is installed into, but never emptied.
        if facts is None or (has_torch and not suits):
            found = "its torch is never replaced" if facts else "it has no working Python 3.10 or later"
            raise ForgeError(
                f"{venv} was not made by run.sh, and {found}. "
                "Delete it, or name another folder in FORGE_LAB_VENV."
            )
        if "pip" not in facts["versions"]:
            run(venv / "bin/python", "-m", "ensurepip")
        if has_torch:
            return {**state, "adopted": True}
        install_torch(venv, request or suitable_build())
        return {"adopted": True, "torch": request}
    if suits and state.get("folder") == str(venv.resolve()):  # a venv that was moved does not work
        return state
    request = request or state.get("torch", "")
    write_state(venv, {"torch": request})
    create(venv, request)
    return {"torch": request, "folder": str(venv.resolve())}


def main(folder: str, *wanted: str) -> None:
    """Set up the environment in `folder` with the `wanted` extras. Each stage is recorded once it is done."""
    request = os.environ.get("FORGE_LAB_TORCH", "")
    if request not in ("", "rocm", "cuda", "cpu") and "://" not in request:
        raise ForgeError(
            f"FORGE_LAB_TORCH cannot be {request!r}. Use rocm, cuda, cpu or a wheel index's URL."
        )
    venv = Path(folder)
    venv.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(os.open(venv, os.O_RDONLY), fcntl.LOCK_EX)  # a second run.sh waits until this one exits
    state = provide_torch(venv, request)
    source = hashlib.sha256(bytes(CHECKOUT) + (CHECKOUT / "pyproject.toml").read_bytes()).hexdigest()
    extras = sorted({HARNESS, *wanted, *state.get("extras", [])})
    if (state.get("source"), state.get("extras")) == (source, extras) and (venv / "bin/forge-lab").exists():
        return
    facts = inspect(venv / "bin/python")
    if facts is None or "torch" not in facts["versions"]:
        raise ForgeError(
            f"{venv} cannot see torch. Set FORGE_LAB_TORCH to rocm, cuda or cpu to give it its own."
        )
    state = {"version": facts["versions"]["torch"], **state}
    write_state(venv, {**state, "source": None})
    install_project(venv, facts["versions"], extras)
    write_state(venv, {**state, "source": source, "extras": extras})


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ForgeError as error:
        sys.exit(f"run.sh: {error}")
    except OSError as error:
        sys.exit(f"run.sh: {error}. Name a folder that you can write to in FORGE_LAB_VENV.")
    except KeyboardInterrupt:
        sys.exit("run.sh: interrupted. Running this again continues the set-up.")
