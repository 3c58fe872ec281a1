"""`forge-lab doctor --full`: the machine, every job and then the benchmarks, in ten minutes, with one report."""

import json
import os
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from forge_lab import children, hardware, presets
from forge_lab.benchmarks.suite import case_text, closing_text, run_benchmarks
from forge_lab.data import Shards
from forge_lab.errors import first_line
from forge_lab.hardware.device import keep_compiler_cache
from forge_lab.hardware.report import installed_versions
from forge_lab.keys import hide_keys
from forge_lab.models import Transformer, named_config
from forge_lab.selfcheck.fallback import LOG_VARIABLE, NOT_CHECKED, VARIABLE
from forge_lab.settings import BenchmarkSettings, NotebookSettings
from forge_lab.storage import atomic_write

# Seconds from the start by which each part ends. The rest of the ten minutes is for starting and stopping.
MACHINE_BY, JOBS_BY, BENCHMARK_BY = 90, 450, 570
JOB_SECONDS = 180  # for one job, compiling included
# Jobs run side by side where there is room, since most of their time is compiling.
GB_FOR_A_JOB, CORES_FOR_A_JOB = 40, 4
STEPS = {"smoke": 3, "cpu": 10, "gpu": 20}
OUTPUT_LINES = 40
# These benchmarks go first, since time may run out.
FIRST_CASES = ("pretrain", "decode", "lora", "ternary_product", "diffusion", "qat")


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
            cause = f"{type(error).__name__}: {hide_keys(first_line(error))}"
            report["errors"].append(f"{part.__name__} failed: {cause}.")
    report["seconds"] = round(time.monotonic() - began)
    add(_summary(report))
    return report, path


def has_failures(report: dict[str, Any]) -> bool:
    """Return whether a job did not pass, or a benchmark failed. A fallback is no failure."""
    return bool(report["errors"] or _failed(report))


class Command(NamedTuple):
    """A job as a user would type it, and the name of the one whose result it reads."""

    name: str
    line: str
    needs: str | None = "convert"


def plan(preset: str, gpus: int) -> tuple[Command, Command, list[list[Command]]]:
    """Return the conversion, the pretraining, and chains of further jobs that do not depend on each other."""
    sizes = presets.PRETRAIN[preset]
    text = _flags(presets.TEXT[preset][1], "vocab_size", "max_documents")
    brief = f"--max_steps {STEPS[preset]} --val_examples 8 {_flags(sizes, 'compile')}"
    windows = f"--data_dir text {brief} {_flags(sizes, 'context', 'batch_size', 'grad_accum')}"
    # Not the modern recipe: after so few steps, its attention would hardly affect what the later jobs check.
    new = f"{windows} --config {sizes['config']} --recipe classic --optimizer muon"
    prompt = "--prompt 'def ' --gen_length 32"
    chains = [
        [
            Command("generate", f"generate dense {prompt}"),
            Command("eval", "eval dense --data_dir text --limit 4"),
        ],
        [
            Command("qat", f"qat --run_dir ternary --init dense --distill 0.5 --lambda_steps 0 {windows}"),
            Command("generate, ternary", f"generate ternary {prompt}", "qat"),
        ],
        [
            Command("tune", f"tune --run_dir adapter --model dense --grad_accum 2 {brief}"),
            Command("chat", "chat adapter --gen_length 16", "tune"),
        ],
        [
            Command("diffusion", f"pretrain --run_dir blocks --objective diffusion --block_size 16 {new}"),
            Command("generate, diffusion", f"generate blocks {prompt}", "diffusion"),
        ],
    ]
    if gpus > 1:
        chains.append([Command("two GPUs", f"pretrain --run_dir two --nproc 2 {new}")])
    convert = Command("convert", f"convert stdlib --out text --val_fraction 0.1 {text}", needs=None)
    return convert, Command("pretrain", f"pretrain --run_dir dense {new}"), chains


class Runner:
    """Runs each job in a process of its own, in `folder`, until `time.monotonic` reaches `deadline`."""

    def __init__(self, folder: Path, deadline: float, on_job: Callable[[dict[str, Any]], None]) -> None:
        self._folder, self._deadline, self._on_job = folder, deadline, on_job
        self._passed: set[str | None] = {None}
        self._lock = threading.Lock()
        keep_compiler_cache()  # the benchmark and the user's own jobs can use what is compiled here
        # A cache of their own makes the jobs repeat every check, and keeps the kernel timings of a shared card out
        # of the user's.
        self._environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), VARIABLE: "once"}
        self._environment |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}

    def run_all(self, preset: str, gpus: int, at_once: int) -> None:
        """Run the jobs of `plan`, `at_once` chains at a time."""
        convert, first, chains = plan(preset, gpus)
        self._run_chain([convert, first])
        if convert.name in self._passed and first.name not in self._passed:
            self._save_untrained_model(preset)
        with children.pool(at_once) as pool:
            list(pool.map(self._run_chain, chains))

    def _run_chain(self, jobs: Sequence[Command]) -> None:
        for job in jobs:
            began, output, checks = time.monotonic(), "", []
            if job.needs not in self._passed:
                outcome = f"not run: it needs {job.needs}"
            elif began >= self._deadline:
                outcome = "not run: out of time"
            else:
                log = self._folder / f"{job.name}.jsonl"
                log.touch()
                outcome, output = self._execute(job, log)
                checks = [json.loads(line) for line in log.read_text().splitlines()]
            with self._lock:
                if outcome == "passed":
                    self._passed.add(job.name)
                row: dict[str, Any] = {"name": job.name, "command": f"forge-lab {job.line}"}
                row |= {"outcome": outcome, "seconds": round(time.monotonic() - began, 1)}
                self._on_job(row | {"checks": checks, "output": output})

    def _execute(self, job: Command, log: Path) -> tuple[str, str]:
        """Run a job's command, and return its outcome and the end of its output."""
        began = time.monotonic()
        status, output = children.run(
            children.python("forge_lab.cli:main", *shlex.split(job.line)),
            min(JOB_SECONDS, self._deadline - began),
            self._folder,
            self._environment | {LOG_VARIABLE: str(log)},
            stdin=b"Port this to ROCm: cudaFree(p);\n",  # for `chat`
        )
        output = "\n".join(output.splitlines()[-OUTPUT_LINES:])
        if status is None:
            return f"FAILED: stopped after {time.monotonic() - began:.0f} s", output
        return f"FAILED: exit status {status}" if status else "passed", output

    def _save_untrained_model(self, preset: str) -> None:
        """Put random weights in the place of a pretraining that failed, so that the later jobs still run."""
        shards, folder = Shards(self._folder / "text"), self._folder / "dense"
        with suppress(FileNotFoundError):
            folder.rename(folder.with_name("failed"))
        config = named_config(presets.PRETRAIN[preset]["config"], vocab_size=shards.vocab_size)
        Transformer(config).save_pretrained(folder)
        assert shards.tokenizer
        shards.tokenizer.save_pretrained(folder)


def _flags(values: dict[str, Any], *names: str) -> str:
    return " ".join(f"--{name} {str(values[name]).lower()}" for name in names if name in values)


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
