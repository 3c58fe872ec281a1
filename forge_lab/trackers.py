"""Mirroring a run's log to TensorBoard or Weights & Biases. Both libraries are optional."""

import importlib.util
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError, first_line

Report = Callable[[int, dict[str, float]], None]  # takes a step and its metrics


def tracker_names(report_to: str | None) -> list[str]:
    """Split the `report_to` setting at its commas. Raises `ForgeError` for a library that is not installed."""
    names = list(dict.fromkeys(report_to.split(","))) if report_to else []
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise ForgeError(f"report_to needs {name}, which is not installed. Run `pip install {name}`.")
    return names


@contextmanager
def mirror(
    run_dir: Path, settings: Mapping[str, Any], step: int, logged: Callable[[], Iterable[Mapping[str, Any]]]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that sends a row of the log to each tracker in `settings["report_to"]`.

    Args:
        run_dir: Each tracker keeps its files here, in a folder with its name.
        settings: The run's settings.
        step: The step that training starts from.
        logged: Returns the rows that are already in the log. A tracker that is new to the run gets them first.
    """
    with ExitStack() as stack:
        reports: list[Report] = []
        for name in tracker_names(settings.get("report_to")):
            is_new = not (run_dir / name).exists()
            start = _tensorboard if name == "tensorboard" else _wandb
            reports.append(stack.enter_context(start(run_dir, settings, step)))
            for row in logged() if is_new else ():
                reports[-1](row["step"], _metrics(row))

        def send(row: Mapping[str, Any]) -> None:
            for report in reports:
                report(row["step"], _metrics(row))

        yield send


def _metrics(row: Mapping[str, Any]) -> dict[str, float]:
    """Return the numeric fields of a log row, without `step`."""
    return {name: value for name, value in row.items() if name != "step" and isinstance(value, (int, float))}


@contextmanager
def _tensorboard(run_dir: Path, _settings: Mapping[str, Any], step: int) -> Iterator[Report]:
    """Open a TensorBoard writer in the run directory, and yield a function that logs to it."""
    from torch.utils.tensorboard import SummaryWriter

    # purge_step hides what an earlier start logged after the checkpoint that this one resumes from.
    with SummaryWriter(str(run_dir / "tensorboard"), purge_step=step and step + 1, flush_secs=5) as writer:

        def report(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        yield report


@contextmanager
def _wandb(run_dir: Path, settings: Mapping[str, Any], _step: int) -> Iterator[Report]:
    """Start or resume the run's W&B run, and yield a function that logs to it.

    W&B's environment variables, such as WANDB_MODE, configure it.
    """
    import wandb

    id_path = run_dir / "wandb" / "run_id"
    run_id = id_path.read_text().strip() if id_path.exists() else uuid.uuid4().hex[:12]
    name = settings.get("run_name") or run_dir.resolve().name
    try:
        run = wandb.init(dir=run_dir, id=run_id, name=name, config=dict(settings), resume="allow")
    except wandb.Error as error:
        if not id_path.exists():  # else the next start would assume that W&B has the earlier rows
            shutil.rmtree(id_path.parent, ignore_errors=True)
        raise ForgeError(
            f"W&B did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with run:
        id_path.parent.mkdir(exist_ok=True)
        id_path.write_text(run_id)
        # W&B drops rows whose step goes backwards, as ours can after a resume. So log our step as a metric.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})
