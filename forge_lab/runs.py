"""The run directory: the only channel between a trainer and whatever watches it. Needs no torch."""

import json
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError
from forge_lab.storage import read_json, read_versioned, replacing, write_json

FORMAT = "forge_lab.run"
FORMAT_VERSION = 1
HEARTBEAT_S = 2.0
DEAD_AFTER_S = 60.0


class Run:
    """A run directory, which need not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record_path = self.path / "run.json"
        self.status_path = self.path / "status.json"
        self.log_path = self.path / "train_log.jsonl"
        self.checkpoints_dir = self.path / "checkpoints"
        self.stop_path = self.path / "stop_requested"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def name(self) -> str:
        record = self.record()
        return (record and record["settings"].get("run_name")) or self.path.resolve().name

    def record(self) -> dict[str, Any] | None:
        """What the run was started with: its `settings`, and what identifies its `data`."""
        if not self.record_path.is_file():
            return None
        return read_versioned(self.record_path, FORMAT, FORMAT_VERSION, ("job", "settings", "data"))

    def status(self) -> dict[str, Any]:
        """`state` is new, running, finished, stopped, failed, or dead when the heartbeat has ceased."""
        if not self.status_path.is_file():
            return {"state": "new"}
        status = read_json(self.status_path, "Delete it.")
        if status["state"] == "running" and time.time() - status["heartbeat"] > DEAD_AFTER_S:
            status["state"] = "dead"
        return status

    def rows(self, having: str = "step") -> list[dict[str, Any]]:
        """The rows of the log that have a field: `loss` for training, `val_loss` for validation."""
        return [row for row, _ in self.read_log() if having in row]

    def read_log(self, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        """Each row from a byte offset on, with the offset after it. A torn line is passed over."""
        with suppress(FileNotFoundError), self.log_path.open("rb") as file:
            file.seek(offset)
            for line in file:
                offset += len(line)
                try:
                    row = json.loads(line)
                except ValueError:
                    continue
                if line.endswith(b"\n") and isinstance(row, dict) and "step" in row:
                    yield row, offset

    def checkpoints(self) -> list[Path]:
        """The complete checkpoints, oldest first."""
        found = (path for path in self.checkpoints_dir.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
        return sorted(found, key=checkpoint_step)

    def latest_checkpoint(self) -> Path:
        if not (checkpoints := self.checkpoints()):
            raise ForgeError(f"{self.path} has no checkpoint yet. Train until save_every, or stop the run.")
        return checkpoints[-1]

    def request_stop(self) -> None:
        """Ask the trainer, in whichever process, to save and stop after its current step."""
        self.stop_path.touch()


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


class RunWriter:
    """The trainer's side of a run directory. Its caller holds the directory's lock."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.status: dict[str, Any] = {}

    def begin(self, record: Mapping[str, Any], step: int) -> None:
        """Store the record, and forget the rows after `step`: they are about to be trained again."""
        write_json(self.run.record_path, {"format": FORMAT, "format_version": FORMAT_VERSION, **record})
        self.run.stop_path.unlink(missing_ok=True)
        with replacing(self.run.log_path) as file:
            file.writelines(_line(row) for row, _ in self.run.read_log() if step and row["step"] <= step)

    def log(self, row: Mapping[str, Any]) -> None:
        with self.run.log_path.open("ab") as file:
            file.write(_line(row))

    @contextmanager
    def alive(self, **status: Any) -> Iterator[None]:
        """Publish `self.status` with a heartbeat from a thread, so that a long step does not look dead."""
        self.status = {"state": "running", "started": time.time(), **status}
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_S):
                self._publish()

        self._publish()
        thread = threading.Thread(target=beat, name="forge_lab heartbeat", daemon=True)
        thread.start()
        try:
            yield
        except BaseException as error:
            self.status.update(state="failed", error=f"{type(error).__name__}: {error}")
            raise
        finally:
            done.set()
            thread.join()
            self._publish()

    def _publish(self) -> None:
        with suppress(OSError):  # a full disk is reported by the log or the checkpoint, where it matters
            write_json(self.run.status_path, {**self.status, "heartbeat": time.time()})


def _line(row: Mapping[str, Any]) -> bytes:
    """JSON has no NaN or infinity, so such a value becomes null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(finite).encode() + b"\n"
