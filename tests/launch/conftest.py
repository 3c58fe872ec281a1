import importlib
import os
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from forge_lab.runs import Run, has_exited


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    return importlib.import_module("jobs")


@pytest.fixture(autouse=True)
def leave_no_trainer(tmp_path):
    """Stop the test's detached runs afterwards, as they would outlive a test that fails."""
    yield
    for path in tmp_path.rglob("launch.json"):
        launch = Run(path.parent).launch()
        if launch["process"] != launch["starter"] and not has_exited(launch["process"]):
            with suppress(psutil.NoSuchProcess):
                supervisor = psutil.Process(launch["process"]["pid"])
                for process in (*supervisor.children(), supervisor):
                    process.kill()
