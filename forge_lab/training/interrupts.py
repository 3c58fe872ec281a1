"""Holding back Ctrl+C and SIGTERM until the step is over and saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[signal.Signals]]:
    """Collect the signals in a list, and restore their handlers afterwards. A second Ctrl+C acts at once.

    A hang-up counts as SIGTERM, unless `nohup` has it ignored.
    """
    received: list[signal.Signals] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    # Only the main thread may set handlers. In another, `Run.request_stop` is the way to stop.
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
