"""Measure what it costs to attach the dashboard to a long log, and to resume the run that wrote it.

`python benchmarks/speed.py dashboard` measures the cost of following a run.
"""

import json
import math
import random
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from forge_lab.run_writer import RunWriter
from forge_lab.runs import Run
from forge_lab.widgets.history import History

RECORD = {"job": "pretrain", "settings": {"max_lr": 1e-3}, "data": {}}
noise = random.Random(0)


def rows(step: int) -> list[dict[str, float]]:
    """Return a step's log rows as the trainer writes them, with a validation every 25 steps."""
    loss = 3 + 5 / math.sqrt(step) + noise.gauss(0, 0.05)
    row = {"step": step, "loss": loss, "lr": min(step / 20, 1) * 1e-3, "grad_norm": noise.uniform(0.5, 1)}
    row |= {
        "tok_per_sec": round(noise.gauss(3000, 50), 1),
        "elapsed_s": step,
        "ram_gb": 1.2,
        "dropped_steps": 0,
    }
    return [row] if step % 25 else [row, {"step": step, "val_loss": loss, "val_bpb": 1.5, "elapsed_s": step}]


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1e3 * statistics.median(times)


def long_log(folder: Path, count: int) -> str:
    writer = RunWriter(run := Run(folder))
    writer.begin(RECORD, 0)
    with run.log_path.open("w") as log:
        log.writelines(json.dumps(row) + "\n" for step in range(1, count + 1) for row in rows(step))
    attach = milliseconds(lambda: History(run).refresh(), 5)
    tracemalloc.start()
    History(run).refresh()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    resume = milliseconds(lambda: writer.begin(RECORD, count), 5)
    return f"{count:>9,} {attach:>9.1f} {resume:>9.1f} {peak / 1e6:>8.1f}"


def main() -> None:
    print("     rows attach ms resume ms  peak MB")
    for count in (1000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            print(long_log(Path(folder), count), flush=True)


if __name__ == "__main__":
    main()
