"""One rank of a launched job. `main` runs the job in the launch.json of the run that it is given."""

import faulthandler
import json
import logging
import os
import pickle
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError, PeerError, TerminatedError, first_line
from forge_lab.keys import Hiding, keys_in
from forge_lab.runs import Run, describe_error
from forge_lab.settings import Settings
from forge_lab.storage import atomic_write, read_json, write_json

ERROR_VARIABLE = "TORCHELASTIC_ERROR_FILE"  # torchrun names a file for each rank's error
SECRET_VARIABLE = "FORGE_LAB_SECRET_SETTINGS"  # JSON: the settings that launch.json may not hold
ERROR, WARNING = "Error: ", "Warning: "  # prefixes of error and warning lines in output.log


@contextmanager
def as_rank(device: str) -> Iterator[None]:
    """Under torchrun, join the process group on `device`. Only rank 0 prints; any rank's error is recorded."""
    from forge_lab.hardware import processes

    logger = logging.getLogger("forge_lab")
    level = logger.level
    with _record_error(), processes.process_group(device):
        if processes.rank() == 0:
            yield
            return
        logger.setLevel(logging.ERROR)
        try:
            with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
                yield
        finally:
            logger.setLevel(level)


@contextmanager
def _record_error() -> Iterator[None]:
    """Write an exception to this rank's error file for the supervisor, and raise it again."""
    try:
        yield
    except Exception as error:
        path = os.environ.get(ERROR_VARIABLE)
        if path and not Path(path).exists():
            recorded: dict[str, Any] = dict(describe_error(error, *keys_in(_secret_settings())))
            recorded["follows"] = isinstance(error, PeerError)  # caused by another rank's failure
            recorded["terminated"] = isinstance(error, TerminatedError)
            recorded |= {"message": recorded["error"], "timestamp": int(time.time())}  # what torchrun reads
            with suppress(OSError):
                write_json(Path(path), recorded)
        raise


def _secret_settings() -> dict[str, Any]:
    return json.loads(os.environ.get(SECRET_VARIABLE, "{}"))


def describe_job(function: Callable[..., object], settings: Settings) -> dict[str, Any]:
    """Describe a call as JSON. Unset settings stay unset, and no value passes through a command line.

    `function` is None in the result if a fresh process cannot import it. `save_job` then has to send it.
    """
    if (settings_class := _import_name(type(settings))) is None:
        raise ForgeError(
            f"A fresh process cannot import {type(settings).__name__}. Define it at the top level of a module."
        )
    return {
        "function": _import_name(function),
        "settings_class": settings_class,
        "settings": json.loads(json.dumps(settings.given(), default=lambda path: str(path.resolve()))),
    }


def save_job(function: Callable[..., object], run: Run) -> None:
    """Pickle a job with what it refers to: a notebook's models, data, classes and functions.

    It may hold a key, so only this user can read it, and it is deleted as soon as the ranks have.
    """
    import cloudpickle
    import torch

    try:
        with atomic_write(run.job_path) as file:
            os.fchmod(file.fileno(), 0o600)
            torch.save(function, file, pickle_module=cloudpickle, pickle_protocol=pickle.DEFAULT_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise ForgeError(
            f"The job cannot be copied to a fresh process ({first_line(error)}). Leave out nproc and detach, "
            "or create that object inside a job function."
        ) from None


def load_job(run: Run) -> tuple[Callable[[Any], object], Any]:
    """Return the function and the settings of the job that was launched in `run`."""
    job = read_json(run.launch_path)["job"]
    module, name = job["settings_class"].split(":")
    if module.startswith("forge_lab.settings."):  # its module may have moved while the run was queued
        module = "forge_lab.settings"
    settings = pkgutil.resolve_name(f"{module}:{name}")(**job["settings"] | _secret_settings())
    if job["function"]:
        return pkgutil.resolve_name(job["function"]), settings

    import torch

    # Memory-mapped, so that the ranks share one copy of a large model's weights.
    return torch.load(run.job_path, map_location="cpu", weights_only=False, mmap=True), settings


def _import_name(thing: Any) -> str | None:
    """Return the `module:name` by which a fresh process can import `thing`, or None if it cannot."""
    name = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        if not name.startswith("__main__:") and pkgutil.resolve_name(name) is thing:
            return name
    return None


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return (WARNING if record.levelno >= logging.WARNING else "") + super().format(record)


def main() -> int:
    """Run the job. An error is recorded, not printed: the supervisor reports that of the first rank to fail."""
    from forge_lab.hardware import processes

    faulthandler.enable()
    keys = keys_in(_secret_settings())
    sys.stdout, sys.stderr = Hiding(sys.stdout, *keys), Hiding(sys.stderr, *keys)
    logger, handler = logging.getLogger("forge_lab"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with _record_error():
            function, settings = load_job(run := Run(sys.argv[1]))
            with as_rank(settings.device):
                processes.Group(processes.rank(), processes.world_size()).wait()
                run.job_path.unlink(missing_ok=True)
                function(settings)
    except Exception:
        if not Path(os.environ[ERROR_VARIABLE]).exists():
            raise
        return 1
    return 0
