"""What the processes that we start may import, and that they end with us."""

import json
import subprocess
import sys

import nbformat
import psutil
import pytest

from forge_lab.runs import Run, has_exited, this_process

from support import COMMAND, start, wait_until

PLANTED = ("psutil", "json", "difflib", "torch", "pydantic", "ipykernel_launcher", "zmq", "optional_speedup")


@pytest.fixture
def downloaded(tmp_path):
    """A folder with modules that leave a mark when they run."""
    for name in PLANTED:
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'MARK')!r}, 'a').write(__name__)")
    return tmp_path


def write_notebook(path, *sources):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)
    return path


def wait_for_exit(*pids):
    wait_until(lambda: all(has_exited(this_process() | {"pid": pid}) for pid in pids))


def test_the_command_its_supervisor_and_its_ranks_import_nothing_from_the_folder(downloaded):
    flags = (
        "--synthetic --config tiny --context 8 --batch_size 1 --grad_accum 2 --val_examples 1 --max_steps 1"
    )
    command = [*COMMAND, "pretrain", "--run_dir", ".", "--nproc", "2", "--device", "cpu", *flags.split()]
    done = subprocess.run(command, cwd=downloaded, capture_output=True, text=True)
    assert done.returncode == 0 and not (downloaded / "MARK").exists(), done.stderr


def test_a_child_has_the_modules_that_the_user_imported_or_names_and_no_others(downloaded):
    (downloaded / "helper.py").write_text("import deeper")
    (downloaded / "deeper.py").write_text("print('deeper')")
    (downloaded / "mine.py").write_text(
        "def main():\n"
        "    import helper, pkgutil, psutil\n"
        "    try: pkgutil.resolve_name('optional_speedup')\n"  # as a library looks for one
        "    except ImportError: print(psutil.__name__, 'only')\n"
    )
    program = (
        "import sys; here = sys.path.pop(0); import subprocess; from forge_lab.interpreter import python_command;"
        "sys.path.insert(0, here); import mine; subprocess.run(python_command('mine:main'))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=downloaded, capture_output=True, text=True)
    assert done.stdout == "deeper\npsutil only\n" and not (downloaded / "MARK").exists(), done.stderr


def test_a_kernel_imports_what_its_cells_name_and_dies_with_a_killed_batch_run(downloaded):
    (downloaded / "mine.py").write_text("NAME = 'pids'")
    cell = (
        "import json, os, subprocess, pydantic, mine\n"
        "sleeper = subprocess.Popen(['sleep', '600'])\n"
        "with open(mine.NAME, 'w') as file: json.dump([os.getpid(), sleeper.pid], file)\n"
        "sleeper.wait()"
    )
    pids = downloaded / "pids"
    with start("run", write_notebook(downloaded / "own.ipynb", cell), cwd=downloaded) as process:
        wait_until(lambda: pids.exists() and pids.read_text(), process)
    wait_for_exit(*json.loads(pids.read_text()))
    assert not (downloaded / "MARK").exists()


@pytest.mark.parametrize(("job", "killed"), [("hangs", "starter"), ("never_begins", "process")])
def test_a_rank_dies_with_its_starter_or_its_supervisor(tmp_path, jobs, job, killed):
    code = (
        "import jobs, sys; from forge_lab.launch.trainers import launch; from forge_lab import settings as s;"
        f"launch(jobs.{job}, s.TrainSettings(run_dir=sys.argv[1]), s.LaunchSettings())"
    )
    run = Run(tmp_path)
    with start("-c", code, tmp_path, command=[sys.executable]) as process:
        wait_until(lambda: "fetching" in run.last_output(), process)
        [rank] = psutil.Process(supervisor := run.launch()["process"]["pid"]).children()
        psutil.Process(run.launch()[killed]["pid"]).kill()
        wait_for_exit(rank.pid, supervisor)
