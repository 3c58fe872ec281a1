import json

import pytest

from forge_lab.decoding import graphs
from forge_lab.selfcheck.fallback import LOG_VARIABLE


@pytest.fixture(autouse=True)
def no_decoding_of_an_earlier_test(monkeypatch):
    monkeypatch.setattr(graphs.Replayed, "failed", False)
    monkeypatch.setattr(graphs, "_compiles", {})
    graphs._compiler.cache_clear()
    yield
    graphs._compiler.cache_clear()


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """Lists the checks against fp32 that have run in this test, and not those that were remembered."""
    log = tmp_path / "checks.jsonl"
    log.touch()
    monkeypatch.setenv(LOG_VARIABLE, str(log))
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def warned(caplog):
    """Lists the package's warnings."""
    return lambda: [
        record.message
        for record in caplog.records
        if record.levelname == "WARNING" and record.name.startswith("forge_lab")
    ]
