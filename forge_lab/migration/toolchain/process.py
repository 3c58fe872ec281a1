"""Run a compiler, a build or a ported program, and shorten its output for a report."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from forge_lab import children


def run(
    command: Sequence[str | Path], folder: Path, seconds: float, environment: Mapping[str, str] | None = None
) -> tuple[int | None, str]:
    """Run `command` in `folder`, and return its exit status and its combined stdout and stderr.

    The status is None if it timed out after `seconds`.
    """
    # Without HIP_PLATFORM, hipcc calls nvcc if it finds one.
    variables = {**os.environ, "HIP_PLATFORM": "amd", "PWD": str(folder), **(environment or {})}
    return children.run(command, seconds, folder, variables)


def excerpt(output: str, lines: int = 30) -> str:
    """Shorten `output` to its first and last lines, for a report."""
    rows = [row[:300] for row in output.rstrip().split("\n")]
    if len(rows) > lines:
        rows[lines // 3 : lines // 3 - lines] = [f"... {len(rows) - lines} more lines ..."]
    return "\n".join(rows)
