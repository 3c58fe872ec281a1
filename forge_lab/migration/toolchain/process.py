"""Run another program with a time limit and a cap on the output that is kept."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_KEPT = 4 * 2**20  # bytes from each end of the output


def run(
    command: Sequence[str | Path], folder: Path, seconds: float, environment: Mapping[str, str] | None = None
) -> tuple[int | None, str]:
    """Run `command` in `folder`, and return its exit status and its combined stdout and stderr.

    The status is None if it timed out after `seconds`. Its process group is killed before returning.
    """
    deadline, head, tail = time.monotonic() + seconds, bytearray(), bytearray()
    with (
        subprocess.Popen(
            command,
            cwd=folder,
            # Without HIP_PLATFORM, hipcc calls nvcc if it finds one.
            env={**os.environ, "HIP_PLATFORM": "amd", "PWD": str(folder), **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        assert process.stdout
        selector.register(process.stdout, selectors.EVENT_READ)
        status = None
        try:
            while (left := deadline - time.monotonic()) > 0:
                if selector.select(min(left, 1)):
                    if not (chunk := os.read(process.stdout.fileno(), 2**16)):
                        break
                    (head if len(head) < _KEPT else tail).extend(chunk)
                    del tail[:-_KEPT]
                elif process.poll() is not None:  # it has exited, but one of its children keeps the pipe open
                    break
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(max(deadline - time.monotonic(), 0))
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    return status, (head + tail).decode(errors="replace")


def excerpt(output: str, lines: int = 30) -> str:
    """Shorten `output` to its first and last lines, for a report."""
    rows = [row[:300] for row in output.rstrip().split("\n")]
    if len(rows) > lines:
        rows[lines // 3 : lines // 3 - lines] = [f"... {len(rows) - lines} more lines ..."]
    return "\n".join(rows)
