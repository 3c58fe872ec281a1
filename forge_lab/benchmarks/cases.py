"""The benchmark cases by name, and the child process that runs them."""

import json
import logging
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch

from forge_lab.benchmarks import inference, jobs, race, training
from forge_lab.benchmarks.bench import Bench
from forge_lab.benchmarks.kernels import kernel
from forge_lab.benchmarks.results import Result
from forge_lab.benchmarks.timing import explain
from forge_lab.kernels import NAMES, switch, using
from forge_lab.recipes.workspace import Workspace
from forge_lab.training.memory import release_memory

CASES: dict[str, Callable[[Bench], Result]] = {
    **{name: partial(kernel, name) for name in NAMES},
    "pretrain": training.pretrain,
    "muon_step": training.muon_step,
    "accumulation": training.accumulation,
    "small_card": training.small_card,
    "time_to_loss": race.time_to_loss,
    "qat": training.qat,
    "ternary_product": inference.ternary_product,
    "decode": inference.decode,
    "decode_batch": inference.decode_batch,
    "lora": training.lora,
    "diffusion": inference.diffusion,
    "block_pass": inference.block_pass,
    "block_training": training.block_training,
    "cpu_trainer": jobs.cpu_trainer,
    "dashboard": jobs.dashboard,
}


def winners(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Name the kernels that beat every reference, at full size on a GPU."""
    met = [row["name"] for row in rows if [figure["verdict"] for figure in row["figures"]] == ["met"]]
    return [name for name in NAMES if name in met]


def unmeasured(name: str, reason: str, failed: bool) -> dict[str, Any]:
    """Return the report's row for a case that gave no result."""
    return _row(name, Result("", [], []), reason, failed)


def run_case(name: str, bench: Bench, kernels: Sequence[str] = ()) -> dict[str, Any]:
    """Run one case, and return its row of the report. An error is recorded in the row, not raised.

    Args:
        name: A key of `CASES`.
        bench: The device and the size.
        kernels: Names for `kernels.using`. By default the current choice stays.
    """
    began = time.monotonic()
    torch.manual_seed(bench.workspace.seed)
    logger, warnings = logging.getLogger("forge_lab"), BufferingHandler(1000)
    logger.addHandler(warnings)  # a fall-back, from a graph or from compiling, changes what a time means
    try:
        with using(*kernels) if kernels else nullcontext():
            row = _row(name, CASES[name](bench), None, False)
    except Exception as error:
        row = unmeasured(name, *explain(error))
    logger.removeHandler(warnings)
    row["warnings"] = sorted({record.getMessage() for record in warnings.buffer})
    row["kernels"] = [
        used for used in kernels or switch.chosen if name not in NAMES and used not in switch.failures
    ]
    return row | {"elapsed_s": round(time.monotonic() - began, 1)}


def serve() -> None:
    """Run the cases that the JSON job in `sys.argv` names, and append a line to its file for each.

    It ends after a failure, which can spoil a GPU's context.
    """
    asked = json.loads(sys.argv[1])
    workspace = Workspace(Path(asked["work_dir"]), asked["preset"], asked["seed"])
    bench = Bench(workspace, torch.device(asked["device"]), asked["quick"])
    ceilings = dict(zip(("flops", "bytes"), bench.ceilings, strict=True))
    for name in asked["names"]:
        row = run_case(name, bench)
        with Path(asked["out"]).open("a") as file:
            file.write(json.dumps({"row": row, "ceilings": ceilings}) + "\n")
        if row["failed"]:
            return
        torch.compiler.reset()
        release_memory()


def _row(name: str, result: Result, reason: str | None, failed: bool) -> dict[str, Any]:
    failed = failed or any(variant.failed for variant in result.ways)
    return {
        "name": name,
        **asdict(result),
        "reason": reason,
        "failed": failed,
        "warnings": [],
        "kernels": [],
        "elapsed_s": None,
    }
