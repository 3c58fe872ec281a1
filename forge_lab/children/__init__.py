"""Run another program under a deadline. It dies with this process, and so does all that it starts."""

import math
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from forge_lab.interpreter import python_command
from forge_lab.keys import hide_keys, without_keys

_GUARDIAN = Path(__file__).resolve().with_name("guardian.py")
_KEPT = 4 * 2**20  # bytes from each end of the output
_GRACE_S = 5  # to wait for a killed child. One that hangs in a GPU's driver never ends
_thread = threading.local()  # in a thread of `pool`, `cancelled` is that pool's event


class Child:
    """A running program. Leaving its `with` block kills it.

    Args:
        command: The program and its arguments.
        seconds: Its time limit, which holds even while this process is stopped.
        folder: Its working directory.
        environment: Its variables, by default ours. It never gets those that hold a key.
        stdin: All that it can read, a few lines at most.
        log: Where its stdout and stderr go. By default they are kept as `output`.

    Attributes:
        status: Its exit status, negative for a signal. None while it runs, and if it ran out of time.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        seconds: float,
        folder: str | Path | None = None,
        environment: Mapping[str, str] | None = None,
        *,
        stdin: bytes = b"",
        log: IO[Any] | int = subprocess.PIPE,
    ) -> None:
        self.status: int | None = None
        self._head, self._tail, self._ended = bytearray(), bytearray(), False
        self._deadline = time.monotonic() + seconds + _GRACE_S
        self._status_fd, writer = os.pipe()
        try:
            self._guardian = subprocess.Popen(
                [sys.executable, "-IS", _GUARDIAN, *map(str, (os.getpid(), seconds, writer)), *command],
                bufsize=0,
                cwd=folder,
                env=without_keys(os.environ if environment is None else environment),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[writer],
                start_new_session=True,  # it must outlive a signal to our process group
            )
        except BaseException:
            os.close(self._status_fd)
            raise
        finally:
            os.close(writer)
        assert self._guardian.stdin
        with suppress(BrokenPipeError), self._guardian.stdin as pipe:
            pipe.write(stdin)

    @property
    def output(self) -> str:
        """Return what it has printed, without keys. Of a very long output, only both ends are kept."""
        return hide_keys((self._head + self._tail).decode(errors="replace"))

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait up to `seconds`, and return whether it has ended."""
        until = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            selector.register(self._status_fd, selectors.EVENT_READ)
            if self._guardian.stdout:
                selector.register(self._guardian.stdout, selectors.EVENT_READ)
            while not self._ended and time.monotonic() < until:
                if hasattr(_thread, "cancelled") and _thread.cancelled.is_set():
                    raise CancelledError
                ready = selector.select(0.1)
                for key, _ in ready:
                    if not (chunk := os.read(key.fd, 2**16)):
                        selector.unregister(key.fd)
                    elif key.fd == self._status_fd:
                        self.status = int(chunk)
                    else:
                        (self._head if len(self._head) < _KEPT else self._tail).extend(chunk)
                        del self._tail[:-_KEPT]
                closed = not selector.get_map() or (not ready and self._guardian.poll() is not None)
                self._ended = closed or time.monotonic() > self._deadline
        return self._ended

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        with self._guardian:
            self._guardian.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._guardian.wait(_GRACE_S)
            self._guardian.kill()
        os.close(self._status_fd)


def run(*arguments: Any, **options: Any) -> tuple[int | None, str]:
    """Run a `Child` to its end, and return its status and its output."""
    with Child(*arguments, **options) as child:
        child.wait()
    return child.status, child.output


def python(function: str, *arguments: str) -> list[str]:
    """Return the command for a `Child` that calls `module:function`, with `arguments` as `sys.argv[1:]`."""
    return [*python_command(function, tied=False), *arguments]


@contextmanager
def pool(workers: int) -> Iterator[ThreadPoolExecutor]:
    """Yield threads for running children side by side. Leaving the block, as by Ctrl+C, kills their children."""
    cancelled = threading.Event()
    executor = ThreadPoolExecutor(workers, initializer=lambda: setattr(_thread, "cancelled", cancelled))
    try:
        yield executor
    finally:
        cancelled.set()
        executor.shutdown(cancel_futures=True)


def describe(status: int) -> str:
    """Return the cause of an exit status in words, such as "Killed" or "exit status 1"."""
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
