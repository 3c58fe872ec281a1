"""The `forge-lab` command."""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from forge_lab.cli import commands
from forge_lab.cli.parser import parse
from forge_lab.errors import ForgeError, PeerError, TerminatedError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake ends in a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may know ASCII only
    _size_progress_bars()
    logger, handler = logging.getLogger("forge_lab"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        if arguments.command is commands.generate:  # under torchrun, the ranks share the model
            from forge_lab.launch.rank import as_rank

            with as_rank(arguments.settings.device):
                return arguments.command(arguments) or 0
        return arguments.command(arguments) or 0
    except ForgeError as error:
        # Under torchrun every rank raises these two, so print them on only one rank of each machine.
        if not isinstance(error, (PeerError, TerminatedError)) or os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"forge-lab: {error}", file=sys.stderr)
        return 128 + signal.SIGTERM if isinstance(error, TerminatedError) else 1
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"forge-lab: {error}. Check the path, its permissions and the free space.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("forge-lab: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        logger.removeHandler(handler)


def _size_progress_bars() -> None:
    """Give tqdm a size on a terminal that reports none, as some containers' do. It would hide every bar there.

    tqdm reads these variables when it is imported, so this must come first.
    """
    with suppress(OSError):  # not a terminal
        if 0 in os.get_terminal_size(2):
            os.environ.setdefault("TQDM_NCOLS", "79")
            os.environ.setdefault("TQDM_NROWS", "24")
