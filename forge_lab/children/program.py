"""The inside of a child that runs a generated `program.py`: its limits, its module and its verdict."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

PASSED = 86  # an exit status. A program that exits early with 0 has not passed its test


def main() -> None:
    """Run the current folder's `program.py` within the CPU seconds and the bytes of memory in `sys.argv`.

    It is a module in `sys.modules`, where dataclasses, pickle and inspect look for it. As in OpenAI's human-eval it is
    not `__main__`, so examples under `if __name__ == "__main__"` do not run.
    """
    seconds, memory = map(int, sys.argv[1:])
    for kind, most in (("CPU", seconds), ("AS", memory), ("FSIZE", 2**26), ("CORE", 0)):
        with suppress(ValueError, OSError):  # the limit is lower already, or macOS does not support it
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (most, most))
    path = Path("program.py").resolve()
    program = sys.modules["program"] = ModuleType("program")
    program.__file__, sys.argv[:] = str(path), [str(path)]
    sys.path.append(str(path.parent))
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115 (buffered, so that printing costs little time)
    try:
        exec(compile(path.read_text("utf-8-sig"), path, "exec"), vars(program))
        os._exit(PASSED)
    finally:  # without waiting for its threads
        os._exit(1)
