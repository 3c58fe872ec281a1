"""Running the cases in a child process, so that one that crashes, hangs or fills the memory loses no other."""

import json
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from forge_lab import children, hardware
from forge_lab.benchmarks.cases import CASES, unmeasured, winners
from forge_lab.errors import ForgeError, suggestion
from forge_lab.hardware.gpus import describe_gpu
from forge_lab.hardware.report import cpu_summary, installed_versions
from forge_lab.hardware.system import read_system
from forge_lab.kernels import NAMES
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import BenchmarkSettings, NotebookSettings
from forge_lab.storage import lock_folder, write_json

FORMAT = "forge_lab.benchmarks"
FORMAT_VERSION = 1
CASE_TIMEOUT_S = 1200  # for one case
_CHILD = "forge_lab.benchmarks.cases:serve"


def run_benchmarks(
    where: NotebookSettings,
    settings: BenchmarkSettings,
    on_case: Callable[[dict[str, Any]], object] = lambda row: None,
    *,
    deadline: float = math.inf,
    first: Sequence[str] = (),
) -> dict[str, Any]:
    """Run the cases, and return the report that docs/performance.md describes. It is saved after each case.

    Args:
        where: The preset, the device, the seed and the work folder.
        settings: Which cases to run, and whether quickly.
        on_case: Gets each case's row as soon as it is ready.
        deadline: A time of `time.monotonic`. The cases that have not ended by then are not measured.
        first: Cases to run before the others, in this order.
    """
    names = _case_names(settings.cases)
    names = [*(name for name in first if name in names), *(name for name in names if name not in first)]
    device, workspace = hardware.pick_device(where.device), Workspace.open(where)
    if workspace.preset == "gpu" and device.type != "cuda":
        raise ForgeError("The gpu preset has 7B models, and there is no GPU here. Set preset to cpu.")
    folder = workspace.path.resolve() / "benchmarks" / time.strftime(f"{workspace.preset}_%Y%m%d_%H%M%S")
    gpu = describe_gpu(device.index, read_system()) if device.type == "cuda" else None
    rows: list[dict[str, Any]] = []
    report = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "folder": str(folder),
        "preset": workspace.preset,
        "quick": settings.quick,
        "seed": workspace.seed,
        "cpu": cpu_summary(),
        "card": gpu and f"{gpu.name}, {gpu.architecture}, {gpu.memory_gb:.0f} GB",
        "dtype": "bf16" if gpu and gpu.bf16 else "fp32",
        "peak": gpu.peak._asdict() if gpu and gpu.peak else None,
        "versions": installed_versions("liger-kernel"),
        "ceilings": None,
        "cases": rows,
        "winning_kernels": [],
    }
    job = {"work_dir": str(workspace.path), "preset": workspace.preset, "seed": workspace.seed}
    job |= {"device": str(device), "quick": settings.quick}
    with lock_folder(folder), (folder / "log.txt").open("a") as log:
        while left := names[len(rows) :]:
            for answer in _run_in_child({**job, "names": left}, log, deadline):
                rows.append(answer["row"])
                report |= {
                    "ceilings": answer.get("ceilings", report["ceilings"]),
                    "winning_kernels": winners(rows),
                }
                write_json(folder / "report.json", report)
                on_case(rows[-1])
    return report


def _case_names(asked: tuple[str, ...]) -> list[str]:
    known = (*CASES, "kernels")
    for name in asked:
        if name not in known:
            raise ForgeError(f"There is no benchmark {name}. {suggestion(name, known)}")
    return [name for name in CASES if not asked or name in asked or ("kernels" in asked and name in NAMES)]


def _run_in_child(job: dict[str, Any], log: TextIO, deadline: float) -> Iterator[dict[str, Any]]:
    """Start a child process, and yield its results as they come. If it dies, yield a failure for its case."""
    if time.monotonic() >= deadline:
        yield from ({"row": unmeasured(name, "out of time", False)} for name in job["names"])
        return
    with TemporaryDirectory() as scratch, Path(scratch, "answers.jsonl").open("w+") as file:
        command = children.python(_CHILD, json.dumps({**job, "out": file.name}))
        environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
        left, line, last_answer, ended = list(job["names"]), "", time.monotonic(), False
        with children.Child(command, deadline - time.monotonic(), None, environment, log=log) as child:
            while left and time.monotonic() < min(last_answer + CASE_TIMEOUT_S, deadline):
                line += file.readline()
                if line.endswith("\n"):
                    yield (answer := json.loads(line))
                    if answer["row"]["failed"]:
                        return
                    left, line, last_answer = left[1:], "", time.monotonic()
                elif ended:
                    break
                else:
                    ended = child.wait(0.2)  # once it has, the file is read once more
            if left and time.monotonic() < deadline:
                yield {"row": unmeasured(left[0], _exit_reason(child.status), True)}


def _exit_reason(status: int | None) -> str:
    if status is None:
        return f"it gave no answer in {CASE_TIMEOUT_S} s"
    cause = children.describe(status)
    return f"its process ended ({cause})" + (", as when memory runs out" if status == -signal.SIGKILL else "")
