import json
import linecache
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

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
def card(request, card_for_a_gpu_test, monkeypatch):
    """The card of a test marked `gpu`. A real one also counts its `waits` by line, and its graphs' replays."""
    if "pretend" in request.fixturenames:
        yield request.getfixturevalue("pretend")
        return
    real, replay = SimpleNamespace(waits=Counter(), counts=Counter()), torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: real.counts.update(["replays"]) or replay(graph)
    )

    def count(message, category, path, number, *_):
        if "called a synchronizing" in str(message):
            real.waits[f"{'/'.join(Path(path).parts[-2:])}:{number} {linecache.getline(path, number)}"] += 1

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = count
        torch.cuda.set_sync_debug_mode("warn")
        yield real
        torch.cuda.set_sync_debug_mode("default")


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
