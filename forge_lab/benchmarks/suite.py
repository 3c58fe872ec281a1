"""Run the cases and report them. They run in a child process, so that a crash or a hang loses only one."""

import json
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import torch

from forge_lab import children, hardware
from forge_lab.benchmarks import decoding, feedback, jobs, kernels, published, training
from forge_lab.benchmarks.harness import OUT_OF_MEMORY, Bench, Result, explain
from forge_lab.errors import ForgeError, suggestion
from forge_lab.hardware.gpus import describe_gpu
from forge_lab.hardware.report import cpu_summary, installed_versions
from forge_lab.hardware.system import read_system
from forge_lab.kernels import NAMES, switch
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import BenchmarkSettings, NotebookSettings
from forge_lab.storage import lock_folder, write_json
from forge_lab.training.memory import release_memory

CASES: dict[str, Callable[[Bench], Result]] = {
    **{name: partial(kernels.kernel, name) for name in NAMES},
    "pretrain": training.pretrain,
    "muon_step": training.muon_step,
    "accumulation": training.accumulation,
    "small_card": training.small_card,
    "time_to_loss": training.time_to_loss,
    "qat": training.qat,
    "ternary_product": kernels.ternary_product,
    "decode": decoding.decode,
    "decode_batch": decoding.decode_batch,
    "decode_packed": decoding.decode_packed,
    "prose": published.prose,
    "copying": published.copying,
    "lora": training.lora,
    "diffusion": decoding.diffusion,
    "block_pass": decoding.block_pass,
    "block_training": training.block_training,
    "cpu_trainer": jobs.cpu_trainer,
    "dashboard": jobs.dashboard,
    "tune": jobs.tune,
    "dpo": feedback.dpo,
    "grpo": feedback.grpo,
    "eval": published.choices,
    "convert": jobs.convert,
    "convert_memory": jobs.convert_memory,
    "fim": jobs.fim,
}
# Slow, or of no interest on a rented GPU.
ON_REQUEST = ("decode_packed", "tune", "dpo", "grpo", "eval", "convert", "convert_memory", "fim")
USUAL = tuple(name for name in CASES if name not in ON_REQUEST)
GROUPS = {"kernels": NAMES, "all": tuple(CASES)}
CASE_TIMEOUT_S = 1200
WINS_BY = 1.03  # the speed-up at which a kernel is recommended. Less could be noise
_CHILD = "forge_lab.benchmarks.suite:serve"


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
    for name in settings.cases:
        if name not in (known := (*CASES, *GROUPS)):
            raise ForgeError(f"There is no benchmark {name}. {suggestion(name, known)}")
    asked = {case for name in settings.cases or USUAL for case in GROUPS.get(name, [name])}
    names = [name for name in dict.fromkeys((*first, *CASES)) if name in asked]
    device, workspace = hardware.pick_device(where.device), Workspace.open(where)
    if workspace.preset == "gpu" and device.type != "cuda":
        raise ForgeError("The gpu preset has 7B models, and there is no GPU here. Set preset to cpu.")
    folder = workspace.path.resolve() / "benchmarks" / time.strftime(f"{workspace.preset}_%Y%m%d_%H%M%S")
    gpu = describe_gpu(device.index, read_system()) if device.type == "cuda" else None
    run = {"preset": workspace.preset, "quick": settings.quick, "seed": workspace.seed}
    rows: list[dict[str, Any]] = []
    report = {
        "format": "forge_lab.benchmarks",
        "format_version": 2,
        "folder": str(folder),
        **run,
        "cpu": cpu_summary(),
        "card": gpu and f"{gpu.name}, {gpu.architecture}, {gpu.memory_gb:.0f} GB",
        "dtype": "bf16" if gpu and gpu.bf16 else "fp32",
        "peak": gpu.peak._asdict() if gpu and gpu.peak else None,
        "versions": installed_versions("liger-kernel", "trl"),
        "ceilings": None,
        "cases": rows,
        "winning_kernels": [],
    }
    job = {**run, "work_dir": str(workspace.path), "device": str(device)}
    with lock_folder(folder), (folder / "log.txt").open("a") as log:
        while left := names[len(rows) :]:
            for row in _run_in_child(job, left, log, deadline):
                report["ceilings"] = row.pop("ceilings", report["ceilings"])
                rows.append(row)
                if workspace.preset == "gpu":
                    report["winning_kernels"] = winners(rows)
                write_json(folder / "report.json", report)
                on_case(row)
    return report


def winners(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Name the kernels that clearly beat every reference that fits in memory."""
    return [
        row["name"]
        for row in rows
        if row["name"] in NAMES
        and all(way["reason"] in (None, OUT_OF_MEMORY) for way in row["ways"])
        and any(figure["value"] >= WINS_BY for figure in row["figures"][:1])
    ]


def _run_in_child(
    job: dict[str, Any], names: list[str], log: TextIO, deadline: float
) -> Iterator[dict[str, Any]]:
    """Start a child process, and yield its rows as they come. If it dies, yield a failure for its case."""
    if time.monotonic() >= deadline:
        yield from (_row(name, Result(""), "out of time") for name in names)
        return
    with TemporaryDirectory() as scratch, Path(scratch, "rows.jsonl").open("w+") as file:
        command = children.python(_CHILD, json.dumps({**job, "names": names, "out": file.name}))
        environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
        line, last_answer, ended = "", time.monotonic(), False
        with children.Child(command, deadline - time.monotonic(), None, environment, log=log) as child:
            while names and time.monotonic() < min(last_answer + CASE_TIMEOUT_S, deadline):
                line += file.readline()
                if line.endswith("\n"):
                    yield (row := json.loads(line))
                    if row["failed"]:
                        return
                    names, line, last_answer = names[1:], "", time.monotonic()
                elif ended:
                    break
                else:
                    ended = child.wait(0.2)  # once it has, the file is read once more
            if names and time.monotonic() < deadline:
                yield _row(names[0], Result(""), _exit_reason(child.status), failed=True)


def _exit_reason(status: int | None) -> str:
    if status is None:
        return f"it gave no answer in {CASE_TIMEOUT_S} s"
    cause = children.describe(status)
    return f"its process ended ({cause})" + (", as when memory runs out" if status == -signal.SIGKILL else "")


def serve() -> None:
    """In the child: run the cases of the JSON job in `sys.argv`, and append each one's row to its file.

    It ends after a failure, which can spoil a GPU's context.
    """
    job = json.loads(sys.argv[1])
    workspace = Workspace(Path(job["work_dir"]), job["preset"], job["seed"])
    bench = Bench(workspace, torch.device(job["device"]), job["quick"])
    ceilings = bench.ceilings
    for name in job["names"]:
        row = _run_case(name, bench)
        with Path(job["out"]).open("a") as file:
            print(json.dumps(row | {"ceilings": ceilings}), file=file)
        if row["failed"]:
            return
        torch.compiler.reset()
        release_memory()


def _run_case(name: str, bench: Bench) -> dict[str, Any]:
    """Run one case, and return its row of the report. An error is recorded in the row, not raised."""
    began = time.monotonic()
    torch.manual_seed(bench.workspace.seed)
    logger, warnings = logging.getLogger("forge_lab"), BufferingHandler(1000)
    logger.addHandler(warnings)  # a fallback, from a graph or from compiling, changes what a time means
    try:
        row = _row(name, CASES[name](bench))
    except Exception as error:
        row = _row(name, Result(""), *explain(error))
    logger.removeHandler(warnings)
    chosen = switch.chosen if bench.on_gpu and name not in NAMES else ()
    return row | {
        "warnings": sorted({record.getMessage() for record in warnings.buffer}),
        "kernels": [used for used in chosen if used not in switch.failures],
        "elapsed_s": round(time.monotonic() - began, 1),
    }


def _row(name: str, result: Result, reason: str | None = None, failed: bool = False) -> dict[str, Any]:
    outcome = {"reason": reason, "failed": failed or any(timing.failed for timing in result.ways)}
    return {"name": name, **asdict(result), **outcome, "warnings": [], "kernels": [], "elapsed_s": None}


def to_text(report: dict[str, Any]) -> str:
    """Format a whole report: every case, and then the machine."""
    return "\n\n".join([*map(case_text, report["cases"]), closing_text(report)])


def case_text(case: dict[str, Any]) -> str:
    """Format one case: its timings, warnings and figures."""
    if case["reason"]:
        return f"{case['name']}: {_absence(case)}"
    width = max((len(way["name"]) for way in case["ways"]), default=0)
    lines = [f"{way['name']:<{width}}  {_timing_text(way)}" for way in case["ways"]]
    if case["kernels"]:
        lines.append(f"with the kernels {', '.join(case['kernels'])}")
    lines += [f"warning: {warning}" for warning in case["warnings"]]
    lines += ["=> {label}: {value:.3g}{unit}".format(**figure) for figure in case["figures"]]
    return "\n  ".join([f"{case['name']}: {case['work']}", *lines])


def closing_text(report: dict[str, Any]) -> str:
    """Format the machine, the versions, and the kernels that won."""
    lines = [
        f"Card: {report['card'] or 'none'}. CPU: {report['cpu']}.",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in report["versions"].items()) + ".",
        f"Preset: {report['preset']}{', quick' if report['quick'] else ''}, in {report['dtype']}.",
    ]
    if ceilings := report["ceilings"]:
        rates = f"{ceilings['flops'] / 1e12:.3g} TFLOP/s and {ceilings['bytes'] / 1e9:,.0f} GB/s"
        sheet = f" The data sheet has {report['peak']['bf16_tflops']:g} TFLOP/s." if report["peak"] else ""
        lines.append(f"Floors are from the ceilings measured here: {rates}.{sheet}")
    if report["preset"] == "smoke":
        lines.append("The smoke size shows that the cases run. Its figures say nothing about speed.")
    elif report["preset"] != "gpu":
        lines.append("These sizes say nothing about a GPU.")
    lines.append(f"The JSON and the log are in {report['folder']}.")
    won = report["winning_kernels"]
    lines.append(
        "Add the kernels that won on this card to the default:" if won else "No kernel won in this run:"
    )
    return "\n".join([*lines, f"{switch.VARIABLE}={','.join(['auto', *won])}"])


def _timing_text(way: dict[str, Any]) -> str:
    if (seconds := way["seconds"]) is None:
        return _absence(way)
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    parts = [f"{seconds * scale:6.4g} {unit:<2}"]
    if len(samples := way["samples"]) > 1:
        parts[0] += f" ±{(max(samples) - min(samples)) / seconds / 2:.0%}"
    if way["floor_seconds"]:
        parts.append(f"{seconds / way['floor_seconds']:,.2f}× its floor")
    if way["peak_bytes"]:
        parts.append(f"peak {way['peak_bytes'] / 1e6:,.1f} MB")
    if way["difference"] is not None:
        parts.append(f"agrees to {way['difference']:.1g}")
    return ", ".join(parts)


def _absence(row: dict[str, Any]) -> str:
    return f"{'FAILED' if row['failed'] else 'not measured'}: {row['reason']}"
