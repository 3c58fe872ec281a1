"""Writing a run directory: the record, the log and the heartbeat that `Run` reads."""

import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from forge_lab.keys import keys_in, storable
from forge_lab.runs import (
    FORMAT,
    FORMAT_VERSION,
    HEARTBEAT_S,
    LAUNCH_VARIABLE,
    STARTED_VARIABLE,
    Run,
    describe_error,
    refuse_if_launched,
    this_process,
)
from forge_lab.storage import write_json
from forge_lab.trackers import mirror, tracker_names

_BLOCK = 1 << 16


class RunWriter:
    """Writes a run's record, log and status for the trainer, which must hold the directory's lock."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.status: dict[str, Any] = {}
        self._settings: Mapping[str, Any] = {}
        self._keys: list[str] = []
        self._mirror: Callable[[Mapping[str, Any]], None] | None = None

    def begin(self, record: Mapping[str, Any], step: int) -> None:
        """Write run.json, and cut the log's rows after `step`, because those steps will be trained again."""
        self._settings, self._keys = storable(record["settings"]), keys_in(record["settings"])
        record = {**record, "settings": self._settings}
        # Raise for a missing tracker before anything is written.
        tracker_names(self._settings.get("report_to"))
        if not self._launch_id():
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
        if self._mirror:
            self._mirror(row)

    @contextmanager
    def alive(self, **status: Any) -> Iterator[None]:
        """Publish `self.status` with a heartbeat from a thread, so that a long step does not look dead."""
        folder = str(self.run.path.resolve())
        self.status = {"state": "running", "started": time.time(), "process": this_process(), **status}
        self.status["run_dir"] = folder
        if launch := self._launch_id():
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
            with mirror(self.run.path, self._settings, status.get("step", 0), self.run.rows) as self._mirror:
                yield
        except BaseException as error:
            self.status.update(state="failed", **describe_error(error, *self._keys))
            raise
        finally:
            self._mirror = None
            done.set()
            thread.join()
            self._publish()

    def _publish(self) -> None:
        """Write status.json with a fresh heartbeat."""
        with suppress(OSError):  # a full disk is reported by the log or the checkpoint, where it matters
            write_json(self.run.status_path, {**self.status, "heartbeat": time.time()})

    def _launch_id(self) -> str | None:
        """Return the id in launch.json if that launch started this process, and otherwise None."""
        ours, launch = os.environ.get(LAUNCH_VARIABLE), self.run.launch()
        return ours if launch and launch.get("id") == ours else None

    def _offset_after_step(self, step: int) -> int:
        """Return the byte offset after the last row up to `step`. Search from the end, as a log may be long."""
        start, reach = self.run.log_path.stat().st_size, _BLOCK
        while start:
            start, reach = max(start - reach, 0), reach * 2
            if end := max((end for row, end in self.run.read_log(start) if row["step"] <= step), default=0):
                return end
        return 0


def _encode_row(row: Mapping[str, Any]) -> bytes:
    """Encode a row as a line of JSON. NaN and infinity, which JSON lacks, become null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
    return json.dumps(finite).encode() + b"\n"


class NullWriter(RunWriter):
    """A `RunWriter` that writes nothing, for every rank except 0."""

    def begin(self, record: Mapping[str, Any], step: int) -> None: ...

    def log(self, row: Mapping[str, Any]) -> None: ...

    @contextmanager
    def alive(self, **status: Any) -> Iterator[None]:
        yield
