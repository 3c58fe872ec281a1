"""The order and the time limits of the checkup's parts, and the report that they fill."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from forge_lab import hardware
from forge_lab.benchmarks import run_benchmarks
from forge_lab.benchmarks.text import case_text, closing_text
from forge_lab.checkup.jobs import Runner
from forge_lab.errors import first_line
from forge_lab.hardware.report import installed_versions
from forge_lab.keys import hide_keys
from forge_lab.selfcheck.fallback import NOT_CHECKED
from forge_lab.settings import BenchmarkSettings, NotebookSettings
from forge_lab.storage import atomic_write

# Seconds from the start by which each part ends. The rest of the ten minutes is for starting and stopping.
MACHINE_BY, JOBS_BY, BENCHMARK_BY = 90, 450, 570
FIRST_CASES = (
    "pretrain",
    "decode",
    "lora",
    "ternary_product",
    "diffusion",
    "qat",
)  # time may end before the rest
GB_FOR_A_JOB, CORES_FOR_A_JOB = (
    40,
    4,
)  # jobs run side by side where there is room, since most of it is compiling


def run_checkup(
    where: NotebookSettings, *, as_json: bool = False, show: Callable[[str], object] = print
) -> tuple[dict[str, Any], Path]:
    """Examine the machine, run each job and then the benchmark. Return the report, and the file that holds it.

    The file is written again after each part, so a crash of the machine leaves what was known by then.

    Args:
        where: The preset, and the work folder.
        as_json: Write JSON, and not text.
        show: Gets the text of each part as soon as it is ready.
    """
    began, folder = time.monotonic(), where.work_dir.resolve() / "doctor"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / time.strftime(f"report_%Y%m%d_%H%M%S.{'json' if as_json else 'txt'}")
    report: dict[str, Any] = {"versions": installed_versions(), "machine": None, "jobs": []}
    report["preset"] = "cpu" if where.preset == "auto" else where.preset  # until the machine is known
    report |= {"benchmarks": None, "errors": [], "seconds": None}
    sections: list[str] = []

    def add(text: str) -> None:
        show(f"{text}\n")
        sections.append(text)
        content = json.dumps(report, indent=2) if as_json else "\n\n".join(sections)
        with atomic_write(path) as file:
            file.write(f"{_without_home(content)}\n".encode(errors="replace"))

    def on_job(row: dict[str, Any]) -> None:
        report["jobs"].append(row)
        add(_job_text(row))

    def examine() -> None:
        machine = hardware.examine(quick=where.preset == "smoke", seconds=MACHINE_BY)
        report["machine"] = machine.to_json()
        report["preset"] = machine.preset if where.preset == "auto" else where.preset
        add(machine.to_text())
        machine.require_device()

    def run_jobs() -> None:
        gpus = report["machine"]["gpus"] if report["machine"] else []
        memory_gb = min((gpu["memory_gb"] for gpu in gpus), default=0)
        at_once = max(int(min(memory_gb // GB_FOR_A_JOB, torch.get_num_threads() // CORES_FOR_A_JOB)), 1)
        with TemporaryDirectory(dir=folder, prefix="jobs_", ignore_cleanup_errors=True) as scratch:
            Runner(Path(scratch), began + JOBS_BY, on_job).run_all(report["preset"], len(gpus), at_once)

    def benchmark() -> None:
        report["benchmarks"] = run_benchmarks(
            where.replace(preset=report["preset"]),
            BenchmarkSettings(quick=report["preset"] != "gpu"),
            lambda case: add(f"Benchmark {case_text(case)}"),
            deadline=began + BENCHMARK_BY,
            first=FIRST_CASES,
        )
        add(closing_text(report["benchmarks"]))

    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    add(f"forge-lab doctor --full\n{versions}")
    for part in (examine, run_jobs, benchmark):
        try:
            part()
        except Exception as error:  # the next part may still work
            report["errors"].append(
                f"{part.__name__} failed: {type(error).__name__}: {hide_keys(first_line(error))}."
            )
    report["seconds"] = round(time.monotonic() - began)
    add(_summary(report))
    return report, path


def has_failures(report: dict[str, Any]) -> bool:
    """Return whether a job did not pass, or a benchmark failed. A fallback or a missed target is no failure."""
    return bool(report["errors"] or _failed(report))


def _failed(report: dict[str, Any]) -> list[str]:
    jobs = [job["name"] for job in report["jobs"] if job["outcome"] != "passed"]
    return jobs + [f"benchmark {case['name']}" for case in _cases(report) if case["failed"]]


def _job_text(job: dict[str, Any]) -> str:
    lines = [f"$ {job['command']}", *job["output"].splitlines(), *map(_check_text, job["checks"])]
    return _section(f"Job {job['name']}: {job['outcome']} ({job['seconds']} s)", lines)


def _check_text(check: dict[str, Any]) -> str:
    verdict = "NOTHING AGREES, " if check["off"] is None else ""
    verdict += "".join(f"TURNED OFF {stage}, " for stage in check["off"] or ())
    return f"=> check of {check['work']} against fp32, {check['seconds']} s: {verdict}{check['detail']}"


def _summary(report: dict[str, Any]) -> str:
    checks = [check for job in report["jobs"] for check in job["checks"]]
    skipped = sum(check["detail"].startswith(NOT_CHECKED) for check in checks)
    off = dict.fromkeys(stage for check in checks for stage in check["off"] or ())
    passed = sum(job["outcome"] == "passed" for job in report["jobs"])
    lines = [
        f"{passed} of {len(report['jobs'])} jobs passed at the {report['preset']} preset.",
        f"Their checks against fp32: {len(checks) - skipped} made, {skipped} not possible.",
        f"Turned off: {', '.join(off) or 'nothing'}.",
        *(f"Benchmark {case['name']}: {warning}" for case in _cases(report) for warning in case["warnings"]),
        f"Failed or not run: {'; '.join(_failed(report)) or 'nothing'}.",
        *report["errors"],
    ]
    return _section(f"Summary, after {report['seconds']} s", lines)


def _cases(report: dict[str, Any]) -> list[dict[str, Any]]:
    return report["benchmarks"]["cases"] if report["benchmarks"] else []


def _section(heading: str, lines: list[str]) -> str:
    return "\n  ".join([heading, *lines])


def _without_home(text: str) -> str:
    """Shorten the home folder to ~, since the report is meant to be shared."""
    home = f"{Path.home()}/"
    return text.replace(home, "~/") if len(home) > 2 else text
