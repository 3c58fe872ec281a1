"""The run directory: the only channel between a trainer and whatever watches it. Needs no torch."""

import json
import os
import re
import socket
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from forge_lab.errors import ForgeError
from forge_lab.keys import hide_keys
from forge_lab.paths import relocate, user_path
from forge_lab.settings import NotebookSettings, TrainSettings
from forge_lab.storage import check_types, is_number, read_json, read_versioned
from forge_lab.upgrade import upgrade

FORMAT = "forge_lab.run"
FORMAT_VERSION = 1
RECORD_FILE, LAUNCH_FILE = "run.json", "launch.json"  # either makes a folder a run
HEARTBEAT_S = 2.0
DEAD_AFTER_S = 60.0
DIVERGED_NATS = 0.5  # a rise in the loss that makes the perplexity 65% worse
NOT_FINITE = "Training stopped at step"  # begins the error of a run whose loss is no longer finite
ALIVE = ("waiting", "starting", "running")
STAGE_2_DIR = "stage2"  # the subfolder of a ternary run in which stage 2 trains
RUNS_VARIABLE = "FORGE_LAB_RUNS_DIR"  # the folder in which the running notebook names its runs
STARTED_VARIABLE = "FORGE_LAB_STARTED_RUNS"  # a file to which each trainer appends its run directory
# Settings that hold a path. They are updated when a run is moved or copied.
PATH_SETTINGS = ("data_dir", "tokenizer", "init", "teacher", "model", "dataset", "config")
_OUTPUT_TAIL, _LOG_TAIL = 1 << 13, 1 << 16  # bytes
_LAST_ROWS = 50
_TEXT, _COUNT = str | None, int | None
_SETTING_TYPES: dict[str, Any] = dict.fromkeys(("run_dir", "run_name", "data_dir"), _TEXT)
_SETTING_TYPES |= dict.fromkeys(
    ("max_steps", "schedule_steps", "batch_size", "grad_accum", "context"), _COUNT
)
_RECORD_TYPES = {
    "job": str,
    "settings": _SETTING_TYPES,
    "data": {"val_examples": int},
    "model": {"class": str, "config": dict},
    "custom_optimizer": dict | None,
    "planned": list,
    "chosen": list,
    "lengthened_at": list,
    "validation": str,
    "flops_per_token": int | float,
}
_STATE_TYPES = {  # of status.json and launch.json
    **dict.fromkeys(("state", "run_dir", "after"), str),
    **dict.fromkeys(("error", "traceback"), _TEXT),
    **dict.fromkeys(("step", "output_from"), int),
    "heartbeat": int | float,
    "process": {"host": str, "pid": int},
    "queue": {"card": str},
    "job": {"settings_class": str, "settings": _SETTING_TYPES},
}


class Run:
    """A run directory, which need not exist yet.

    Args:
        path: The folder, which is the trainer's `run_dir`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.record_path = self.path / RECORD_FILE
        self.status_path = self.path / "status.json"
        self.log_path = self.path / "train_log.jsonl"
        self.checkpoints_dir = self.path / "checkpoints"
        self.stop_path = self.path / "stop_requested"
        self.launch_path = self.path / LAUNCH_FILE
        self.output_path = self.path / "output.log"
        self.answers_path = self.path / "answers.json"
        self.sweep_path = self.path / "sweep.json"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def name(self) -> str:
        """The run's `run_name`, or else its folder's name."""
        return self.settings().get("run_name") or self.path.resolve().name

    @property
    def chosen_by(self) -> str:
        """The setting to change for another folder: `run_name` for a notebook's run, otherwise `run_dir`."""
        named = os.environ.get(RUNS_VARIABLE)
        return "run_name" if named and Path(named) in self.path.resolve().parents else "run_dir"

    def exists(self) -> bool:
        """Return whether training has begun in this folder, or has been launched there."""
        return self.record_path.is_file() or self.launch_path.is_file()

    def record(self) -> dict[str, Any] | None:
        """Read run.json: the `settings` that the run started with, and what identifies its `data`. None if absent.

        If the folder was moved or copied, the settings name the shards and models that moved with it, and
        `moved` maps each stored path to its new one.
        """
        if not self.record_path.is_file():
            return None
        record = read_versioned(self.record_path, FORMAT, FORMAT_VERSION, ("job", "settings", "data"))
        check_types(self.record_path, record, _RECORD_TYPES, "Restore it from a copy.")
        record = upgrade("run", record)
        settings, moved = self.relocated(record["settings"])
        return record | {"settings": settings} | ({"moved": moved} if moved else {})

    def settings(self) -> dict[str, Any]:
        """Return the settings in the `record`, or none before training has begun."""
        return (self.record() or {}).get("settings", {})

    def sweep_entry(self) -> dict[str, Any] | None:
        """Read sweep.json: the `values` that a sweep gave this run, and what identifies its `code` and `start`."""
        if not self.sweep_path.is_file():
            return None
        entry = read_json(self.sweep_path)
        types = {"values": dict, "code": dict, "start": str}
        check_types(self.sweep_path, dict.fromkeys(types) | entry, types, "Restore it from a copy.")
        return entry

    def queued_settings(self, kind: type) -> dict[str, Any]:
        """Return the settings of a `kind` of job that was launched to wait for another run, and never began."""
        launch = self.launch() or {}
        job = launch.get("job", {})
        is_kind = job.get("settings_class", "").endswith(f":{kind.__name__}")
        if "after" not in launch or launch["state"] == "failed" or not is_kind:
            return {}
        return self.relocated(job.get("settings", {}))[0]

    def relocated(self, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Update the paths in stored settings for a moved run. Return them, and a map from old paths to new."""
        old, here = settings.get("run_dir"), str(self.path.resolve())
        if not old or old == here:
            return settings, {}
        stored = {name: settings[name] for name in PATH_SETTINGS if isinstance(settings.get(name), str)}
        found = {name: relocate(path, old, self.path) for name, path in stored.items()}
        moved = {stored[name]: path for name, path in found.items() if path != stored[name]}
        settings = settings | found | {"run_dir": here}
        if isinstance(mix := settings.get("mix"), dict):
            settings["mix"] = {relocate(path, old, self.path): weight for path, weight in mix.items()}
        return settings, moved

    def status(self) -> dict[str, Any]:
        """Return the trainer's latest status. This alone decides what state a run is in.

        `state` is new, running, finished, stopped or failed, or dead if its process or heartbeat has stopped. A
        launched trainer is `waiting` (for another run) or `starting` before it is `running`.
        """
        launch, status = self.launch(), _read_state(self.status_path) or {"state": "new"}
        if launch is None or launch["state"] == "ended":
            return status
        error = {key: launch.get(key) for key in ("error", "traceback") if launch["state"] == "failed"}
        if status.get("launch") == launch.get("id"):
            return status | error  # the rank that failed may not be the one that writes status.json

        # The launched trainer has not begun, so the status is an earlier trainer's.
        status = {key: value for key, value in status.items() if key not in ("error", "traceback")}
        if launch["state"] in ALIVE:
            return status | {"state": "waiting" if launch["state"] == "waiting" else "starting"}
        if status["state"] not in ("finished", "stopped"):
            return status | {"state": launch["state"]} | error
        # A refused start leaves the run as it was. Its starter has raised the error, unless the start was queued.
        return status | error if launch.keys() & {"after", "queue"} else status

    def outcome_state(self, status: Mapping[str, Any], validated: list[dict[str, Any]] | None = None) -> str:
        """Return the state in `status`, or `diverged` if the run has ended and its loss has blown up.

        That is so if it failed on a loss that is not finite, or if both its losses end well above its lowest
        validation loss, having lost most of what it had learnt. Overfitting raises only the validation loss.
        `validated` is the result of `validations`, if the caller has read it already.
        """
        if status["state"] in ALIVE:
            return status["state"]
        if NOT_FINITE in (status.get("error") or ""):
            return "diverged"
        validations = [row["val_loss"] for row in (self.validations() if validated is None else validated)]
        recent = [row["loss"] for row in self.last_rows() if is_number(row.get("loss"))][-5:]
        if not (validations and recent) or goal_of(self.settings()) != "loss":  # a reward has any scale
            return status["state"]
        rise = min(validations[-1], sum(recent) / len(recent)) - min(validations)
        learnt = validations[0] - min(validations)
        return "diverged" if rise > max(DIVERGED_NATS, learnt / 2) else status["state"]

    def validations(self) -> list[dict[str, Any]]:
        """Return the log's rows that have a finite validation loss, without parsing the others."""
        return [row for row, _ in self.read_log(containing=b'"val_loss"') if is_number(row.get("val_loss"))]

    def launch(self, launch_id: str | None = None) -> dict[str, Any] | None:
        """Read launch.json. None if the latest start was not through `launch`, or if it has another `launch_id`."""
        launch = _read_state(self.launch_path)
        return launch if launch and launch_id in (None, launch.get("id")) else None

    def launched_job(self) -> dict[str, Any]:
        """Return the `settings_class` and the given `settings` in launch.json, or nothing if there is no launch."""
        return (self.launch() or {}).get("job", {})

    def own_launch_id(self) -> str | None:
        """Return the id in launch.json if that launch's supervisor started this process, and otherwise None."""
        launch = self.launch()
        supervisor = launch and launch["state"] == "running" and _local_pid(launch.get("process"))
        is_ours = supervisor and any(parent.pid == supervisor for parent in psutil.Process().parents())
        return launch.get("id") if launch and is_ours else None

    def last_output(self, lines: int = 20) -> str:
        """Return the last `lines` lines that a launched trainer printed, or "" if the run was not launched."""
        with suppress(FileNotFoundError), self.output_path.open("rb") as file:
            if launch := self.launch():
                file.seek(max(launch.get("output_from", 0), file.seek(0, os.SEEK_END) - _OUTPUT_TAIL))
                return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
        return ""

    def rows(self, having: str = "step") -> list[dict[str, Any]]:
        """Return the log's rows that have the field `having`: `loss` for training, `val_loss` for validation."""
        return [row for row, _ in self.read_log() if having in row]

    def last_rows(self) -> list[dict[str, Any]]:
        """Return the log's last 50 rows, without reading the others."""
        with suppress(FileNotFoundError), self.log_path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _LOG_TAIL, 0))
            return [row for line in file.readlines()[-_LAST_ROWS:] if (row := parse_row(line))]
        return []

    def read_log(self, offset: int = 0, containing: bytes = b"") -> Iterator[tuple[dict[str, Any], int]]:
        """Yield each row of the log from the byte `offset` on, with the offset after it. Skip incomplete lines.

        Only the lines `containing` that text are parsed, which saves most of the time.
        """
        with suppress(FileNotFoundError), self.log_path.open("rb") as file:
            file.seek(offset)
            for line in file:
                offset += len(line)
                if containing in line and (row := parse_row(line)):
                    yield row, offset

    def checkpoints(self) -> list[Path]:
        """Return the folders of the complete checkpoints, oldest first."""
        found = (path for path in self.checkpoints_dir.glob("step_*") if re.fullmatch(r"step_\d+", path.name))
        return sorted(found, key=checkpoint_step)

    def latest_checkpoint(self) -> Path:
        """Return the newest checkpoint's folder. Raise `ForgeError` if there is none."""
        if not (checkpoints := self.checkpoints()):
            raise ForgeError(f"{self.path} has no checkpoint yet. Train until save_every, or stop the run.")
        return checkpoints[-1]

    def request_stop(self) -> None:
        """Ask the trainer to save and stop after its current step. This works from any process."""
        self.stop_path.touch()


def run_of(settings: TrainSettings) -> Run:
    """Return the run in `settings.run_dir`, which must be set."""
    if settings.run_dir is None:
        raise ForgeError("There is no run_dir. Name a folder for the run's log and checkpoints.")
    return Run(settings.run_dir)


def goal_of(settings: Mapping[str, Any]) -> str:
    """Return the figure of the log by which a run with these stored settings is judged: `loss` or `reward`.

    A run that learns from a reward logs both losses too, but no view shows them. Its `loss` stays near 0, and its
    `val_loss` is only minus `val_reward`.
    """
    return "reward" if settings.get("method") == "grpo" else "loss"


def runs_under(folder: Path) -> list[Run]:
    """Return the runs at any depth under `folder`, sorted by path."""
    found = []
    for parent, children, files in os.walk(folder.resolve()):
        if RECORD_FILE in files or LAUNCH_FILE in files:
            found.append(Run(parent))
            children[:] = [name for name in children if not name.startswith(("checkpoints", "wandb"))]
    return sorted(found, key=lambda run: run.path)


def name_runs_in(folder: Path) -> None:
    """Make `folder` the first place where `find_run` looks, in this process and in those that it starts."""
    os.environ[RUNS_VARIABLE] = str(user_path(folder).resolve())


def find_run(source: str | Path) -> Path | None:
    """Return the folder of the run that `source` names, or None if it is an existing path or no run's name.

    A name is a `run_name`, or the end of a run's path, such as `sllm` or `smoke/sllm`. It is looked for among the
    running notebook's runs, and then in all of the work folder. A name that fits several runs is refused.
    """
    if not str(source) or "\0" in str(source) or os.path.exists(os.path.expanduser(source)):  # noqa: PTH110, PTH111
        return None
    named = os.environ.get(RUNS_VARIABLE)
    for folder in (Path(named), Path(named).parent) if named else (NotebookSettings().work_dir,):
        if len(found := [run.path for run in runs_under(folder) if _is_named(run, str(source))]) > 1:
            raise ForgeError(f"{source} names several runs. Give one's folder: {', '.join(map(str, found))}")
        if found:
            return found[0]
    return None


def _is_named(run: Run, name: str) -> bool:
    with suppress(ForgeError, OSError):  # another run's damaged record must not stop the search
        return str(run.path).endswith(os.sep + name) or run.name == name
    return False


def checkpoint_step(checkpoint: Path) -> int:
    """Return the step at which a checkpoint was saved, from its folder's name."""
    return int(checkpoint.name.removeprefix("step_"))


def parse_row(line: bytes) -> dict[str, Any] | None:
    """Parse a line of the log. Returns None if it is incomplete or damaged."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = row.get("step") if line.endswith(b"\n") and isinstance(row, dict) else None
    return row if isinstance(step, int) and is_number(step) else None


def this_process() -> dict[str, Any]:
    """Return this process's id and host. The host includes the pid namespace, as containers may share a name."""
    host = socket.gethostname()
    with suppress(OSError):
        host += f" {Path('/proc/self/ns/pid').readlink()}"
    return {"host": host, "pid": os.getpid()}


def has_exited(process: Mapping[str, Any] | None) -> bool:
    """Return whether a process, as `this_process` describes it, has ended. False for one on another machine."""
    if not (pid := _local_pid(process)):
        return False
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:  # it has ended, or it is another user's
        return not psutil.pid_exists(pid)


def _local_pid(process: Mapping[str, Any] | None) -> int | None:
    """Return the id of a process, as `this_process` describes it, if it is one of this machine."""
    is_local = process and process.get("host") == this_process()["host"]
    return process["pid"] if process and is_local and 0 < process.get("pid", 0) < 2**31 else None


def describe_error(error: BaseException, *keys: str) -> dict[str, str]:
    """Return an exception's `error` line for a status file, and its `traceback` unless it is a `ForgeError`."""
    described = {"error": f"{type(error).__name__}: {error}"}
    if not isinstance(error, ForgeError):
        described["traceback"] = "".join(traceback.format_exception(error))
    return hide_keys(described, *keys)


def refuse_if_launched(run: Run) -> None:
    """Raise `ForgeError` if a launched trainer is waiting or starting in `run`. It does not hold the lock yet."""
    if run.launch() and (state := run.status()["state"]) in ("waiting", "starting"):
        raise ForgeError(
            f"Another trainer is {state} in {run.path}. Wait for it, stop it, or choose a new {run.chosen_by}."
        )


def _read_state(path: Path) -> dict[str, Any] | None:
    """Read status.json or launch.json. A live state becomes dead if no process is writing this file any more."""
    if not path.is_file():
        return None

    def read() -> dict[str, Any]:
        content = read_json(path, "Delete it.")
        check_types(path, {"state": None} | content, _STATE_TYPES, "Delete it.")
        return content

    content = read()
    if content["state"] not in ALIVE or _has_writer(content, path.parent):
        return content
    latest = read()  # the process may have written its final state just before it exited
    return content | {"state": "dead"} if latest == content else latest


def _has_writer(content: Mapping[str, Any], folder: Path) -> bool:
    """Return whether the process that wrote this content of a state file is still writing to `folder`."""
    heartbeat, home = content.get("heartbeat", 0), content.get("run_dir", folder)
    is_recent = time.time() - heartbeat <= DEAD_AFTER_S
    if not (pid := _local_pid(content.get("process"))):
        return is_recent
    is_copy = not (os.path.exists(home) and folder.samefile(home))  # noqa: PTH110 (Path.exists can raise)
    if is_copy or has_exited(content["process"]):
        return False
    # A missed heartbeat proves little: the machine may have slept, or a large save may hold up the disk. Wrongly
    # calling a launched run dead would stop it, or a run queued after it. So trust its process, unless that is
    # younger than the heartbeat and has only reused the pid.
    is_launched = "starter" in content or "launch" in content
    with suppress(psutil.Error):
        return is_recent or (is_launched and psutil.Process(pid).create_time() <= heartbeat)
    return False
