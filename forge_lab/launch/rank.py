"""One process of a job. `python -m forge_lab.launch.rank RUN_DIR` does the job that was launched there."""

import faulthandler
import json
import logging
import os
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from forge_lab.errors import ForgeError, PeerError, TerminatedError
from forge_lab.runs import Run, describe_error
from forge_lab.settings import Settings
from forge_lab.storage import read_json, write_json

ERROR_VARIABLE = "TORCHELASTIC_ERROR_FILE"  # torchrun names a file for each rank's last words
ERROR, WARNING = "Error: ", "Warning: "  # how such lines of the output begin


@contextmanager
def as_rank(device: str) -> Iterator[None]:
    """Under torchrun, join the other ranks. Only the first prints and logs; an error of any is noted for torchrun."""
    from forge_lab.hardware import processes

    logger = logging.getLogger("forge_lab")
    level = logger.level
    with _noting_errors(), processes.joined(device):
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
def _noting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        path = os.environ.get(ERROR_VARIABLE)
        if path and not Path(path).exists():
            kinds = {"follows": PeerError, "terminated": TerminatedError}
            noted = {**describe_error(error), **{key: isinstance(error, kind) for key, kind in kinds.items()}}
            with suppress(OSError):  # `message` and `timestamp` are what torchrun reads
                write_json(Path(path), {**noted, "message": noted["error"], "timestamp": int(time.time())})
        raise


def describe_job(function: Callable[..., object], settings: Settings) -> dict[str, Any]:
    """A call as JSON. What was not set stays unset, and no value passes through a command line."""
    return {
        "function": _import_name(function),
        "settings_class": _import_name(type(settings)),
        "settings": json.loads(json.dumps(settings.given(), default=lambda path: str(path.resolve()))),
    }


def _import_name(thing: Any) -> str:
    name = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        if not name.startswith("__main__:") and pkgutil.resolve_name(name) is thing:
            return name
    raise ForgeError(f"A fresh process cannot import {thing!r}. Define it at the top level of a module.")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return (WARNING if record.levelno >= logging.WARNING else "") + super().format(record)


def main(run_dir: str) -> int:
    """The supervisor reports the error, for only it knows which rank failed first."""
    faulthandler.enable()
    logger, handler = logging.getLogger("forge_lab"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with _noting_errors():
            job = read_json(Run(run_dir).launch_path)["job"]
            settings = pkgutil.resolve_name(job["settings_class"])(**job["settings"])
            with as_rank(settings.device):
                pkgutil.resolve_name(job["function"])(settings)
    except Exception:
        if not Path(os.environ[ERROR_VARIABLE]).exists():
            raise
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
