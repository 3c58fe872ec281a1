"""One rank of a job: how the job reaches it, how it joins the other ranks, and how it reports an error."""

import faulthandler
import io
import logging
import mmap
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import IO, Any

from forge_lab.errors import ForgeError, PeerError, TerminatedError, first_line
from forge_lab.keys import Hiding, keys_in
from forge_lab.runs import describe_error
from forge_lab.settings import TrainSettings
from forge_lab.storage import write_json

ERROR_VARIABLE = "TORCHELASTIC_ERROR_FILE"  # torchrun names a file for each rank's error
ERROR, WARNING = "Error: ", "Warning: "  # prefixes of error and warning lines in output.log


@contextmanager
def as_rank(device: str, *keys: str) -> Iterator[None]:
    """Under torchrun, join the process group on `device`.

    Only rank 0 prints. Any rank's error is recorded, with `keys` hidden.
    """
    from forge_lab.hardware import processes

    logger = logging.getLogger("forge_lab")
    level = logger.level
    with _record_error(*keys), processes.process_group(device):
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
def _record_error(*keys: str) -> Iterator[None]:
    """Write an exception to this rank's error file for the supervisor, and raise it again."""
    try:
        yield
    except Exception as error:
        path = os.environ.get(ERROR_VARIABLE)
        if path and not Path(path).exists():
            recorded: dict[str, Any] = dict(describe_error(error, *keys))
            recorded["follows"] = isinstance(error, PeerError)  # caused by another rank's failure
            recorded["terminated"] = isinstance(error, TerminatedError)
            recorded |= {"message": recorded["error"], "timestamp": int(time.time())}  # what torchrun reads
            with suppress(OSError):
                write_json(Path(path), recorded)
        raise


@contextmanager
def job_file(job: Callable[[Any], object], settings: TrainSettings) -> Iterator[IO[bytes]]:
    """Yield a file that holds the job and its settings, for the ranks to inherit as their standard input.

    What can be imported is pickled by name, and the rest by value: a notebook's models, data, classes and functions.
    The file may hold a key, so it has no name. It vanishes with the last process that has it open.
    """
    import cloudpickle
    import torch

    with tempfile.TemporaryFile() as file:
        try:
            torch.save(
                (job, settings), file, pickle_module=cloudpickle, pickle_protocol=pickle.DEFAULT_PROTOCOL
            )
            file.flush()
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, OSError) as error:
            raise ForgeError(
                f"The job cannot be copied to a fresh process ({first_line(error)}). Leave out nproc and detach, "
                "or create that object inside a job function."
            ) from None
        yield file


def close_job_file() -> None:
    """Replace this process's standard input, which is the `job_file`, with an empty one."""
    with Path(os.devnull).open("rb") as empty:
        os.dup2(empty.fileno(), 0)


def _read_job() -> tuple[Callable[[Any], object], TrainSettings]:
    """Read the `job_file`. The ranks share one position in it, so none may read from the descriptor itself."""
    import torch

    if sys.platform == "linux":  # memory-mapped, so that the ranks share one copy of a large model's weights
        return torch.load("/proc/self/fd/0", map_location="cpu", weights_only=False, mmap=True)
    with mmap.mmap(0, 0, access=mmap.ACCESS_READ) as content:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return (WARNING if record.levelno >= logging.WARNING else "") + super().format(record)


def main() -> int:
    """Run the job. An error is recorded, not printed: the supervisor reports that of the first rank to fail."""
    faulthandler.enable()
    sys.stdout, sys.stderr = output, errors = Hiding(sys.stdout), Hiding(sys.stderr)
    logger, handler = logging.getLogger("forge_lab"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with _record_error():
            job, settings = _read_job()
        close_job_file()
        output.keys = errors.keys = keys = keys_in(settings.given())
        with as_rank(settings.device, *keys):
            job(settings)
    except Exception:
        if not Path(os.environ[ERROR_VARIABLE]).exists():
            raise
        return 1
    return 0
