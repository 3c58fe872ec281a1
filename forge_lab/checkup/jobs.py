"""Running each job briefly, as the command that a user would type, in a process of its own."""

import json
import os
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forge_lab import children
from forge_lab.data.shards import Shards
from forge_lab.hardware.compiler import keep_compiler_cache
from forge_lab.models import Transformer, named_config
from forge_lab.recipes import preset_data, pretrain
from forge_lab.selfcheck.fallback import LOG_VARIABLE, VARIABLE

JOB_SECONDS = 180  # for one job, compiling included
OUTPUT_LINES = 40
STEPS = {"smoke": 3, "cpu": 10, "gpu": 20}


class Job(NamedTuple):
    """A command, and the job whose result it reads."""

    name: str
    command: str
    needs: str | None = "convert"


def plan(preset: str, gpus: int) -> tuple[Job, Job, list[list[Job]]]:
    """Return the conversion, the pretraining, and chains of further jobs that do not depend on each other."""
    sizes = pretrain.PRESETS[preset]
    text = _flags(preset_data.TEXT[preset][1], "vocab_size", "max_documents")
    brief = f"--max_steps {STEPS[preset]} --val_examples 8 {_flags(sizes, 'compile')}"
    windows = f"--data_dir text {brief} {_flags(sizes, 'context', 'batch_size', 'grad_accum')}"
    # Not the modern recipe: after so few steps, its attention would hardly affect what the later jobs check.
    new = f"{windows} --config {sizes['config']} --recipe classic --optimizer muon"
    prompt = "--prompt 'def ' --gen_length 32"
    chains = [
        [
            Job("generate", f"generate dense {prompt}"),
            Job("eval", "eval dense --data_dir text --limit 4"),
        ],
        [
            Job("qat", f"qat --run_dir ternary --init dense --distill 0.5 --lambda_steps 0 {windows}"),
            Job("generate, ternary", f"generate ternary {prompt}", "qat"),
        ],
        [
            Job("tune", f"tune --run_dir adapter --model dense --grad_accum 2 {brief}"),
            Job("chat", "chat adapter --gen_length 16", "tune"),
        ],
        [
            Job("diffusion", f"pretrain --run_dir blocks --objective diffusion --block_size 16 {new}"),
            Job("generate, diffusion", f"generate blocks {prompt}", "diffusion"),
        ],
    ]
    if gpus > 1:
        chains.append([Job("two GPUs", f"pretrain --run_dir two --nproc 2 {new}")])
    convert = Job("convert", f"convert stdlib --out text --val_fraction 0.1 {text}", needs=None)
    return convert, Job("pretrain", f"pretrain --run_dir dense {new}"), chains


class Runner:
    """Runs jobs in `folder` until `deadline`, a time of `time.monotonic`. `on_job` gets each one's row."""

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

    def _run_chain(self, jobs: Sequence[Job]) -> None:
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
                row = {"name": job.name, "command": shlex.join(["forge-lab", *shlex.split(job.command)])}
                seconds = round(time.monotonic() - began, 1)
                self._on_job(
                    row | {"outcome": outcome, "seconds": seconds, "checks": checks, "output": output}
                )

    def _execute(self, job: Job, log: Path) -> tuple[str, str]:
        """Run a job's command, and return its outcome and the end of its output."""
        began = time.monotonic()
        status, output = children.run(
            children.python("forge_lab.cli:main", *shlex.split(job.command)),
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
        config = named_config(pretrain.PRESETS[preset]["config"], vocab_size=shards.vocab_size)
        Transformer(config).save_pretrained(folder)
        assert shards.tokenizer
        shards.tokenizer.save_pretrained(folder)


def _flags(values: dict[str, Any], *names: str) -> str:
    return " ".join(f"--{name} {str(values[name]).lower()}" for name in names if name in values)
