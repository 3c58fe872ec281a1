"""Holding back Ctrl+C and SIGTERM until training can stop safely."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[signal.Signals]]:
    """Collect Ctrl+C and SIGTERM in a list, so that a step can finish and be saved. A second Ctrl+C acts at once.

    A hang-up counts as SIGTERM, unless `nohup` has it ignored.
    """
    received: list[signal.Signals] = []

    def collect(number: int, _frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    # Only the main thread may set handlers. Stop a run in another thread with `Run.request_stop`.
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, collect) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
