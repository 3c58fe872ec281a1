"""The process between ours and a child: `guardian.py PARENT_PID SECONDS STATUS_FD COMMAND...`.

It kills the command and all that it started when the time is up, when the parent is gone, and on SIGTERM. It is a
process because a parent that gets SIGKILL runs no more code. It imports little, so that it starts quickly.
"""
# ruff: noqa: PTH123, PTH208

import os
import signal
import sys
import time

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TICK_S = 0.1


def guard(parent: int, seconds: float, command: list[str]) -> int | None:
    """Run `command`, and return its exit status, or None if it had to be killed."""
    deadline, killed = time.monotonic() + seconds, False
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans become our children, even those that leave the process group
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])  # until there is a child to kill
    child = os.fork() or _become(command)

    def check(number: int, _frame: object) -> None:
        nonlocal killed
        if number == signal.SIGTERM or os.getppid() != parent or time.monotonic() >= deadline:
            killed = True
            _kill(child, -child)

    signal.signal(signal.SIGTERM, check)
    signal.signal(signal.SIGALRM, check)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
    while (ended := os.wait())[0] != child:
        pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.setitimer(signal.ITIMER_REAL, 0)
    _kill(-child)
    _kill_orphans()
    return None if killed else os.waitstatus_to_exitcode(ended[1])


def _become(command: list[str]) -> int:
    """Replace this process with `command`, in a process group of its own."""
    try:
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _kill_orphans() -> None:
    """Kill and reap our children until none is left. Each hands us its own as it dies."""
    while True:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _kill(*(int(name) for name in os.listdir("/proc") if name.isdecimal() and _is_child(name)))
                time.sleep(0.005)
        except ChildProcessError:
            return


def _is_child(pid: str) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[1:2] == [b"%d" % os.getpid()]
    except OSError:
        return False


def _kill(*pids: int) -> None:
    """Kill processes. A negative number names a process group."""
    for pid in pids:
        try:
            os.kill(pid, signal.SIGKILL)
        except OSError:  # it has ended already
            continue


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    os.set_inheritable(status_fd := int(sys.argv[3]), False)
    if (status := guard(int(sys.argv[1]), float(sys.argv[2]), sys.argv[4:])) is not None:
        os.write(status_fd, b"%d" % status)
    os._exit(0)
