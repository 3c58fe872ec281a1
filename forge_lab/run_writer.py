"""Writing a run directory: the record, the heartbeat, the log, and its copies in TensorBoard and Weights & Biases."""

import importlib.util
import json
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError, first_line
from forge_lab.keys import keys_in, storable
from forge_lab.runs import (
    FORMAT,
    FORMAT_VERSION,
    HEARTBEAT_S,
    STARTED_VARIABLE,
    Run,
    describe_error,
    refuse_if_launched,
    this_process,
)
from forge_lab.storage import write_json

Tracker = Callable[[Mapping[str, Any]], None]  # takes a row of the log
_BLOCK = 1 << 16


class RunWriter:
    """Writes a run's record, log and status for the trainer, which must hold the directory's lock."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.status: dict[str, Any] = {}
        self._settings: Mapping[str, Any] = {}
        self._keys: list[str] = []
        self._trackers: list[Tracker] = []

    def begin(self, record: Mapping[str, Any], step: int) -> None:
        """Write run.json, and cut the log's rows after `step`, because those steps will be trained again."""
        self._settings, self._keys = storable(record["settings"]), keys_in(record["settings"])
        record = {**record, "settings": self._settings}
        check_trackers(self._settings.get("report_to"))
        if not self.run.own_launch_id():
            refuse_if_launched(self.run)
            self.run.launch_path.unlink(missing_ok=True)
            self.run.stop_path.unlink(missing_ok=True)  # `launch` has already removed older stop requests
        write_json(self.run.record_path, {"format": FORMAT, "format_version": FORMAT_VERSION, **record})
        self.run.log_path.touch()
        os.truncate(self.run.log_path, self._offset_after_step(step) if step else 0)

    def log(self, row: Mapping[str, Any]) -> None:
        """Append a row to the log, and send it to the trackers of `report_to`."""
        with self.run.log_path.open("ab") as file:
            file.write(_encode_row(row))
        for send in self._trackers:
            send(row)

    @contextmanager
    def alive(self, **status: Any) -> Iterator[None]:
        """Publish `self.status` with a heartbeat from a thread, so that a long step does not look dead."""
        folder = str(self.run.path.resolve())
        self.status = {"state": "running", "started": time.time(), "process": this_process(), **status}
        self.status["run_dir"] = folder
        if launch := self.run.own_launch_id():
            self.status["launch"] = launch
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_S):
                self._publish()

        self._publish()
        if listing := os.environ.get(STARTED_VARIABLE):
            with suppress(OSError), Path(listing).open("a") as file:  # a detached run outlives that file
                print(json.dumps(folder), file=file)
        thread = threading.Thread(target=beat, name="forge_lab heartbeat", daemon=True)
        thread.start()
        try:
            with self._tracking(status.get("step", 0)):
                yield
        except BaseException as error:
            self.status.update(state="failed", **describe_error(error, *self._keys))
            raise
        finally:
            done.set()
            thread.join()
            self._publish()

    def _publish(self) -> None:
        """Write status.json with a fresh heartbeat."""
        with suppress(OSError):  # a full disk is reported by the log or the checkpoint, where it matters
            write_json(self.run.status_path, {**self.status, "heartbeat": time.time()})

    @contextmanager
    def _tracking(self, step: int) -> Iterator[None]:
        """Open the trackers, for training that starts from `step`. One that is new to the run gets the earlier rows."""
        with ExitStack() as stack:
            stack.callback(self._trackers.clear)
            for name in _tracker_names(self._settings.get("report_to")):
                is_new = not (self.run.path / name).exists()
                tracker = (
                    _wandb(self.run, self._settings) if name == "wandb" else _tensorboard(self.run, step)
                )
                self._trackers.append(send := stack.enter_context(tracker))
                for row in self.run.rows() if is_new else ():
                    send(row)
            yield

    def _offset_after_step(self, step: int) -> int:
        """Return the byte offset after the last row up to `step`. Search from the end, as a log may be long."""
        start, reach = self.run.log_path.stat().st_size, _BLOCK
        while start:
            start, reach = max(start - reach, 0), reach * 2
            if end := max((end for row, end in self.run.read_log(start) if row["step"] <= step), default=0):
                return end
        return 0


class NullWriter(RunWriter):
    """A `RunWriter` that writes nothing, for every rank except 0."""

    def begin(self, record: Mapping[str, Any], step: int) -> None: ...

    def log(self, row: Mapping[str, Any]) -> None: ...

    @contextmanager
    def alive(self, **status: Any) -> Iterator[None]:
        yield


def check_trackers(report_to: str | None) -> None:
    """Raise `ForgeError` if a tracker that `report_to` names is not installed."""
    for name in _tracker_names(report_to):
        if importlib.util.find_spec(name) is None:
            raise ForgeError(f"report_to needs {name}, which is not installed. Run `pip install {name}`.")


def _tracker_names(report_to: str | None) -> list[str]:
    return sorted(report_to.split(",")) if report_to else []


def _encode_row(row: Mapping[str, Any]) -> bytes:
    """Encode a row as a line of JSON. NaN and infinity, which JSON lacks, become null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(finite).encode() + b"\n"


def _metrics(row: Mapping[str, Any]) -> dict[str, float]:
    """Return the numeric fields of a log row, without `step`."""
    return {name: value for name, value in row.items() if name != "step" and isinstance(value, (int, float))}


@contextmanager
def _tensorboard(run: Run, step: int) -> Iterator[Tracker]:
    """Open a TensorBoard writer in the run directory, and yield a function that logs to it."""
    from torch.utils.tensorboard import SummaryWriter

    # purge_step hides what an earlier start logged after the checkpoint that this one resumes from.
    with SummaryWriter(str(run.path / "tensorboard"), purge_step=step and step + 1, flush_secs=5) as writer:

        def send(row: Mapping[str, Any]) -> None:
            for name, value in _metrics(row).items():
                writer.add_scalar(name, value, row["step"])

        yield send


@contextmanager
def _wandb(run: Run, settings: Mapping[str, Any]) -> Iterator[Tracker]:
    """Start or resume the run's W&B run, and yield a function that logs to it.

    W&B's environment variables, such as WANDB_MODE, configure it.
    """
    import wandb

    id_path = run.path / "wandb" / "run_id"
    run_id = id_path.read_text().strip() if id_path.exists() else uuid.uuid4().hex[:12]
    try:
        session = wandb.init(dir=run.path, id=run_id, name=run.name, config=dict(settings), resume="allow")
    except wandb.Error as error:
        if not id_path.exists():  # else the next start would assume that W&B has the earlier rows
            shutil.rmtree(id_path.parent, ignore_errors=True)
        raise ForgeError(
            f"W&B did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    with session:
        id_path.parent.mkdir(exist_ok=True)
        id_path.write_text(run_id)
        # W&B drops rows whose step goes backwards, as ours can after a resume. So log our step as a metric.
        session.define_metric("*", step_metric="step")
        yield lambda row: session.log({"step": row["step"], **_metrics(row)})
