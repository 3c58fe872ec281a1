import os
from pathlib import Path

import pytest


@pytest.fixture
def fixtures():
    """The folder of files with known right answers, which is not part of the project."""
    folder = os.environ.get("FORGE_LAB_FIXTURES")
    if not folder:
        pytest.skip("FORGE_LAB_FIXTURES does not name the folder of outside fixtures")
    return Path(folder)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
