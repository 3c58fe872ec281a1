"""Running the checks in a child process, so that a library that crashes, hangs or prints does no harm."""

import json
import math
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from forge_lab import children

OUT_OF_TIME = "not run: out of time"
_TIMEOUT_S = 300
_CHILD = "forge_lab.hardware.checks:serve"


class Probe(NamedTuple):
    """The outcome of one check or measurement."""

    works: bool
    detail: str
    rates: tuple[tuple[int, float], ...] = ()  # of a measurement: (size, rate), by growing size


def run_probes(
    names: Sequence[str],
    device: torch.device,
    *,
    quick: bool = False,
    seed: int = 0,
    seconds: float = math.inf,
) -> dict[str, Probe]:
    """Run the named checks in a child process. After a crash, a new child runs those that are left.

    Args:
        names: Keys of the table in `checks.run_checks`.
        device: Where they run.
        quick: Measure small sizes only.
        seed: For their random inputs.
        seconds: The time for all of them together. One child gets five minutes at most.
    """
    results: dict[str, Probe] = {}
    deadline = time.monotonic() + seconds
    environ = {**os.environ, "TRITON_INTERPRET": "1"} if device.type == "cpu" else None
    while left := [name for name in names if name not in results]:
        if time.monotonic() >= deadline:
            return results | dict.fromkeys(left, Probe(False, OUT_OF_TIME))
        with tempfile.TemporaryDirectory(prefix="forge_lab_") as folder:
            out = Path(folder, "results.jsonl")
            out.touch()
            job = {"names": left, "device": str(device), "quick": quick, "seed": seed, "out": str(out)}
            timeout = min(max(deadline - time.monotonic(), 0), _TIMEOUT_S)
            failure = _run_child(json.dumps(job), environ, timeout)
            rows = [json.loads(line) for line in out.read_text().splitlines()]
        for name, (works, detail, rates) in zip(left, rows, strict=False):
            results[name] = Probe(works, detail, tuple((size, rate) for size, rate in rates))
        if len(rows) < len(left) and (failure or not rows):
            results[left[len(rows)]] = Probe(False, failure or "ended without an answer")
    return results


def _run_child(job: str, environ: dict[str, str] | None, timeout: float) -> str | None:
    """Run a child process, and return why it failed, or None if it did not."""
    status, output = children.run(children.python(_CHILD, job), timeout, environment=environ)
    if status is None:
        return f"gave no answer in {timeout:.3g} s"
    crash = [f"crashed ({children.describe(status)})", *output.strip().splitlines()[-1:]]
    return ": ".join(crash) if status else None
