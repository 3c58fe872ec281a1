"""A child keeps its time limit, dies with its parent, and gets neither keys nor the current folder's modules."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from forge_lab import children

# It ignores SIGTERM, and starts a process that on Linux leaves its session. Both write their pids.
FAMILY = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not (child := os.fork()) and sys.platform == "linux":
    os.setsid()
open(f"{os.getpid()}.pid", "w").close()
while not (child and sys.argv[1] == "leaves" and os.path.exists(f"{child}.pid")):
    time.sleep(0.01)
"""
PARENT = """
import signal, sys
from forge_lab import children
signal.signal(signal.SIGINT, signal.default_int_handler)
with children.pool(1) as pool:
    pool.submit(children.run, [sys.executable, "-c", sys.argv[1], "stays"], float(sys.argv[2])).result()
"""


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.02)
    return False


@pytest.fixture
def living(tmp_path):
    """Returns a function that lists the processes of FAMILY that are alive."""

    def find():
        found = []
        for path in tmp_path.glob("*.pid"):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(path.stem))
                found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        return found

    yield find
    for process in find():
        process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGSTOP])
def test_a_child_and_its_own_die_with_the_parent_or_in_time(tmp_path, living, number):
    command = [sys.executable, "-c", PARENT, FAMILY, "2" if number == signal.SIGSTOP else "inf"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL, start_new_session=True) as parent:
        try:
            assert eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
            os.killpg(parent.pid, number)
            assert eventually(lambda: not living())
        finally:
            parent.kill()


def test_what_a_child_leaves_behind_is_killed(tmp_path, living):
    assert children.run([sys.executable, "-c", FAMILY, "leaves"], math.inf, tmp_path) == (0, "")
    assert not living()


def test_status_input_and_output():
    assert children.run(["sh", "-c", "cat; echo b >&2; exit 3"], 60, stdin=b"a") == (3, "ab\n")
    assert children.run(["sh", "-c", "kill -TERM $$"], 60) == (-signal.SIGTERM, "")
    assert children.run(["sh", "-c", "yes | head -1"], 60) == (0, "y\n")
    assert children.run(["./missing"], 60) == (127, "./missing: No such file or directory\n")
    status, output = children.run(["yes"], 0.3)
    assert status is None and len(output) < 9 * 2**20


def test_a_child_gets_no_key_and_shows_none(monkeypatch):
    variables = {"OPENAI_API_KEY": "made-up-key", "HF_TOKEN": "made-up-token", "SORT_KEY": "2"}
    for name, value in (variables | {"MIRROR": "http://me:made-up@mirror"}).items():
        monkeypatch.setenv(name, value)
    script = 'echo "$OPENAI_API_KEY$HF_TOKEN$SORT_KEY" $MIRROR made-up-key'
    assert children.run(["sh", "-c", script], 60) == (0, "2 http://***@mirror ***\n")


def test_a_python_child_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    for name in ("json", "signal", "ctypes", "own"):
        (tmp_path / f"{name}.py").write_text("print('imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    status, output = children.run(children.python("own:main"), 60)
    assert status == 1 and "No module named 'own'" in output and "imported" not in output
