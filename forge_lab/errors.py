"""Exceptions for mistakes that the user can fix, and helpers that build their messages."""

import difflib
import functools
import logging
from collections.abc import Iterable, Mapping

HIDDEN = "***"  # stands for an API key in what is shown or saved


class ForgeError(Exception):
    """An error whose message gives the cause and the remedy. It is shown without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython prints in place of the traceback."""
        return [f"ForgeError: {self}"]


class TerminatedError(ForgeError):
    """The process was asked to terminate. Raised after its work is saved, so that no later code runs."""


class NewerFormatError(ForgeError):
    """A later release wrote the file. It is not damaged, so it must not be deleted or overwritten."""


class RewardError(ForgeError):
    """A user's reward function failed. The run is saved first, and may resume with an edited one."""


class PeerError(ForgeError):
    """Another rank of the same job failed, and this rank cannot continue without it."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of the `known` names, or lists them all if none is close."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def differences(before: Mapping[str, object], now: Mapping[str, object]) -> str:
    """Return an indented "was ..., now ..." line for each value that changed, or "" if none did.

    A key was not stored, so it is not compared.
    """
    return "".join(
        f"\n  {name}: was {before[name]}, now {value}"
        for name, value in now.items()
        if name in before and before[name] != value and HIDDEN not in str(before[name])
    )


@functools.cache
def warn_once(message: str) -> None:
    """Log a warning, unless this process has logged the same one."""
    logging.getLogger("forge_lab").warning("%s", message)
