import json
from pathlib import Path

import pytest

from support import overriding, torchrun


@pytest.fixture(scope="session")
def on_two(tmp_path_factory):
    """Runs named commands in turn on two processes, and returns what the first printed for each."""

    def run(commands):
        listed = tmp_path_factory.mktemp("commands") / "commands.json"
        listed.write_text(json.dumps({name: overriding(words) for name, words in commands.items()}))
        job = torchrun(Path(__file__).with_name("commands.py"), listed)
        output = job.communicate(timeout=900)[0]
        assert job.returncode == 0, output
        return json.loads(listed.with_suffix(".0").read_text())

    return run
