import os
import shutil
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

# The models are too small to gain from threads, and threads that wait by spinning slow subprocesses down.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Under nohup or behind an &, these are ignored, and the commands that tests signal would inherit that.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """Keep the tests' results out of the user's work folder, and their signatures out of Jupyter's database."""
    os.environ["FORGE_LAB_WORK_DIR"] = str(tmp_path_factory.mktemp("work"))
    os.environ["JUPYTER_DATA_DIR"] = str(tmp_path_factory.mktemp("jupyter"))


@pytest.fixture(autouse=True)
def no_workspace_of_an_earlier_test(monkeypatch):
    """`Workspace.open` sets this variable, so that a run's name can stand for its folder."""
    monkeypatch.setenv("FORGE_LAB_RUNS_DIR", "")


@pytest.fixture
def fixtures():
    """The folder of files with known right answers, which is not part of the project."""
    folder = os.environ.get("FORGE_LAB_FIXTURES")
    if not folder:
        pytest.skip("FORGE_LAB_FIXTURES does not name the folder of outside fixtures")
    return Path(folder)


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Real text: the first files of the standard library. Tests that damage shards copy these first."""
    from forge_lab.recipes.convert import convert
    from forge_lab.settings import ConvertSettings

    chosen = ConvertSettings(vocab_size=400, max_documents=12, val_fraction=0.25, shard_tokens=30_000)
    return convert(["stdlib"], tmp_path_factory.mktemp("shards"), chosen)


@pytest.fixture(scope="session")
def hub():
    """Downloads a model, or skips where the Hub cannot be reached. CI may not skip."""
    from huggingface_hub import snapshot_download

    def download(name, patterns=("*.json", "*.txt")):
        try:
            return Path(snapshot_download(name, allow_patterns=list(patterns)))
        except Exception as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"cannot download {name}: {type(error).__name__}")

    return download


@pytest.fixture(scope="session")
def program():
    """Finds a system program, or skips for a user who lacks it. CI may not skip."""

    def find(name):
        if path := shutil.which(name):
            return path
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")

    return find


@pytest.fixture
def cli(capsys):
    """Runs `forge-lab` in this process. Returns what it printed: its errors, if it was to fail."""
    from forge_lab.cli import main

    from support import overriding

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main(overriding(arguments))
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def fresh_checks(monkeypatch, tmp_path):
    """No earlier check against fp32 is remembered, and what this test's checks turn off comes back."""
    from forge_lab.kernels import switch
    from forge_lab.selfcheck import fallback, stages

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    monkeypatch.setattr(fallback, "_outcomes", {})
    with stages.turned_off(frozenset()), patch.dict(switch.failures, clear=True):
        for _, enable in stages.BACK_ENDS.values():
            enable(True)
        yield


@pytest.fixture
def pretend(request, fresh_checks, monkeypatch):
    """A pretend MI300X, or the card that the test is parametrised with."""
    import pretend_gpu

    with pretend_gpu.installed(getattr(request, "param", pretend_gpu.MI300X)) as device:
        yield device
        monkeypatch.undo()  # later, it would put back the pretend GPU's own patches


@pytest.fixture(autouse=True)
def card_for_a_gpu_test(request):
    """A test marked `gpu` runs on the real card, or else on the pretend one."""
    if marker := request.node.get_closest_marker("gpu"):
        import torch

        if torch.cuda.is_available():
            request.getfixturevalue("fresh_checks")
        elif marker.kwargs.get("real"):
            pytest.skip("needs a real GPU")
        else:
            request.getfixturevalue("pretend")
