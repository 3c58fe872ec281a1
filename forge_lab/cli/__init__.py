"""The `forge-lab` command."""

import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from forge_lab.cli.parser import parse
from forge_lab.errors import ForgeError, PeerError, TerminatedError, first_line
from forge_lab.keys import Hiding

_TOO_LARGE = re.compile(r"can't allocate memory|out of memory|size calculation overflowed|array is too big")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake ends in a message, not a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a terminal may know ASCII only
    _size_progress_bars()
    errors: Any = Hiding(sys.stderr)
    logger, handler = logging.getLogger("forge_lab"), logging.StreamHandler(errors)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        return arguments.command(arguments) or 0
    except ForgeError as error:
        # Under torchrun every rank raises these two, so print them on only one rank of each machine.
        if not isinstance(error, (PeerError, TerminatedError)) or os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"forge-lab: {error}", file=errors)
        return 128 + signal.SIGTERM if isinstance(error, TerminatedError) else 1
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"forge-lab: {error}. Check the path, its permissions and the free space.", file=errors)
        return 1
    except Exception as error:
        if not (remedy := _remedy(error)):
            raise
        print(f"forge-lab: {first_line(error)}. {remedy}", file=errors)
        return 1
    except KeyboardInterrupt:
        print("forge-lab: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        logger.removeHandler(handler)


def _remedy(error: Exception) -> str | None:
    """Return advice for an error that any library may raise for a user's value. None for the others, which are bugs."""
    if isinstance(error, MemoryError) or _TOO_LARGE.search(str(error)):
        return (
            "A size is too large for this machine. Check the numbers in the settings, and the files' sizes."
        )
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        return f"{error.object[:200]!a} is not UTF-8 text. Rename or convert it."
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):  # before Python 3.13
        return "Remove that link."
    return None


def _size_progress_bars() -> None:
    """Give tqdm a size on a terminal that reports none, as some containers' do. It would hide every bar there.

    tqdm reads these variables when it is imported, so this must come first.
    """
    with suppress(OSError):  # not a terminal
        if 0 in os.get_terminal_size(2):
            os.environ.setdefault("TQDM_NCOLS", "79")
            os.environ.setdefault("TQDM_NROWS", "24")
