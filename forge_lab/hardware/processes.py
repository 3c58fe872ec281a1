"""The ranks that torchrun starts for one job: joining them, collectives on the host, and reporting a failure."""

import atexit
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from forge_lab.errors import ForgeError, PeerError, TerminatedError
from forge_lab.hardware.device import pick_device

T = TypeVar("T")
TIMEOUT = timedelta(hours=1)  # the other ranks wait this long while rank 0 saves a large model
_FAILURE = "forge_lab/first_failure"
_CONNECTION_ERROR = re.compile(r"gloo|nccl|Connection (closed|reset)", re.IGNORECASE)
_store: dist.Store | None = None


def rank() -> int:
    """Return this process's rank, from 0."""
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def world_size() -> int:
    """Return the number of ranks, which is 1 outside torchrun."""
    # Some clusters set WORLD_SIZE for every process on a machine. Only a launcher sets LOCAL_RANK.
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


class Group(NamedTuple):
    """The ranks that share a job, by default this process alone. Every rank must make the same calls."""

    rank: int = 0
    size: int = 1

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def sum(self, *numbers: float) -> list[float]:
        """Sum each number over the ranks. It runs on the host, so it does not wait for a GPU."""
        if self.size == 1:
            return list(numbers)
        dist.all_reduce(total := torch.tensor(numbers, dtype=torch.float64))
        return total.tolist()

    def wait(self) -> None:
        """Wait until every rank has called this."""
        self.sum(0)


@contextmanager
def process_group(device: str = "auto") -> Iterator[Group]:
    """Initialise torch.distributed, once for this process. Outside torchrun, yield a group of one.

    The first rank to fail inside the block raises its own error. The others raise a `PeerError` that quotes it.
    """
    if world_size() == 1:
        yield Group()
        return
    if not dist.is_initialized():
        _init_process_group(pick_device(device))
    try:
        with report_peer_failure():
            yield Group(rank(), world_size())
    except (PeerError, TerminatedError):
        raise
    except Exception as error:
        atexit.unregister(_destroy_process_group)  # it would wait for collectives that never finish
        kind = "" if isinstance(error, ForgeError) else f"{type(error).__name__}: "
        if failure := _first_failure(f"{kind}{error}"):
            raise PeerError(failure) from None
        raise


@contextmanager
def report_peer_failure() -> Iterator[None]:
    """Turn a broken connection into a `PeerError` that quotes the error of the rank that failed."""
    try:
        yield
    except RuntimeError as error:
        if world_size() == 1 or not _CONNECTION_ERROR.search(str(error)):
            raise
        atexit.unregister(_destroy_process_group)
        if failure := _first_failure():
            raise PeerError(failure) from None
        if "Connection" not in str(error):
            raise
        raise PeerError(
            "Another process of this job ended without an error message. It may have been killed for lack of "
            "memory, or its machine is gone. Earlier checkpoints are intact."
        ) from None


def _init_process_group(device: torch.device) -> None:
    """Initialise the process group, and keep its store, through which ranks publish their errors."""
    global _store
    shared, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
    _store = dist.PrefixStore(f"attempt_{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"  # ROCm's RCCL is also called nccl
    dist.init_process_group(backend, store=_store, rank=rank(), world_size=world_size(), timeout=TIMEOUT)
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    """Destroy the process group at exit, and let gloo's threads free the last collective's tensors.

    They need the GIL for that. If they do not get it before the interpreter stops, the rank hangs or aborts.
    """
    if (group := dist.group.WORLD) is None:
        return
    gloo = group._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del group  # before gloo: torch 2.6's group would join the threads while it holds the GIL
    del gloo  # joins them without the GIL
    time.sleep(0.1)  # they are not joined while a model, such as FSDP's, still refers to the group


def _first_failure(ours: str = "") -> str | None:
    """Return the error of a rank that failed earlier. If there is none, publish `ours` for the others."""
    prefix = f"Process {rank()} failed: "
    with suppress(RuntimeError):  # the store is lost with rank 0's machine
        if _store and (ours or _store.check([_FAILURE])):
            first = _store.compare_set(_FAILURE, "", prefix + ours).decode(errors="replace")
            return None if first.startswith(prefix) else first
    return None
