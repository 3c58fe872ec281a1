"""`import forge_lab as fl`: each command as a function."""

import inspect
import json
import runpy
import subprocess
import sys
from pathlib import Path

import jedi
import pytest

import forge_lab as fl
from forge_lab.cli.parser import _parser
from forge_lab.runs import Run

from support import losses, wait_until

ROOT = Path(__file__).parent.parent
COMMANDS = _parser()._subparsers._group_actions[0].choices
SHELL_ONLY = {"help", "json", "p", "f", "I", "D"}  # how to print, and short forms of other arguments
SMALL = {"depth": 1, "context": 16, "max_steps": 2, "grad_accum": 1, "val_examples": 4, "device": "cpu"}


def test_three_lines_go_from_text_to_a_sample_and_torch_loads_only_for_training(tmp_path):
    (tmp_path / "my_texts").mkdir()
    for module in (inspect, runpy, subprocess):
        (tmp_path / "my_texts" / f"{module.__name__}.txt").write_text(inspect.getsource(module))
    script = f"""
import sys
import forge_lab as fl

fl.convert("my_texts", out="shards", vocab_size=300)
assert fl.list_runs(".") == [] and fl.pretrain and "torch" not in sys.modules
fl.pretrain(run_dir="run", data_dir="shards", **{SMALL})
print(repr(fl.load("run").complete("def ", gen_length=5).text))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == repr(fl.generate(tmp_path / "run", "def ", gen_length=5).text) != "''"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_a_function_with_its_flags_as_keywords(command):
    function = getattr(fl, "list_runs" if command == "runs" else command)
    flags = {action.dest for action in COMMANDS[command]._actions} - SHELL_ONLY
    assert flags <= inspect.signature(function).parameters.keys() and function.__doc__


def test_a_function_gives_what_its_command_gives(cli, shards, tmp_path):
    result = fl.pretrain(run_dir=tmp_path / "function", data_dir=shards.path, log_every=1, **SMALL)
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    cli("pretrain", "--run_dir", tmp_path / "command", "--data_dir", shards.path, "--log_every=1", *flags)
    assert losses(result.run.path) == losses(tmp_path / "command")
    run = result.run.path
    printed = json.loads(cli("eval", run, "--limit", 1, "--json"))["scores"]
    assert [score.value for score in fl.eval(run, limit=1).scores] == [score["value"] for score in printed]
    assert fl.list_runs(tmp_path) == json.loads(cli("runs", tmp_path, "--json"))
    assert fl.inspect(shards.path, rows=1) == json.loads(cli("inspect", shards.path, "--rows", 1, "--json"))
    expected = json.loads(cli("generate", run, "--prompt_ids", "1,2", "--gen_length", 3, "--json"))["tokens"]
    exported = fl.export(run, out=tmp_path / "hf").path
    assert fl.generate(exported, prompt_ids=[1, 2], gen_length=3).tokens == expected


def test_a_detached_function_returns_at_once_and_says_where_the_run_is(tmp_path, capsys):
    run = Run(tmp_path / "run")
    try:
        assert (
            fl.pretrain(run_dir=run.path, synthetic=True, detach=True, **SMALL | {"max_steps": None}) is None
        )
        assert str(run.stop_path) in capsys.readouterr().out
    finally:
        run.request_stop()
    wait_until(lambda: run.status()["state"] == "stopped")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.pretrain(run_dir="unused", max_step=3), "Did you mean max_steps"),
        (lambda: fl.convert(out="unused"), "nothing to convert"),
        (lambda: fl.generate("unused"), "Give prompt or prompt_ids"),
        (lambda: fl.doctor(preset="cpu"), "preset sizes the jobs"),
        (lambda: fl.run(), "Name the notebooks"),
    ],
)
def test_a_mistake_is_a_forge_error(call, message):
    with pytest.raises(fl.ForgeError, match=message):
        call()


def test_an_editor_and_jupyter_complete_the_keywords():
    in_a_file = jedi.Script(
        "import forge_lab as fl\nfl.pretrain(max_st", project=jedi.Project(ROOT)
    ).complete()
    assert [each.name for each in in_a_file] == ["max_steps="]
    in_a_kernel = jedi.Interpreter("fl.pretrain(max_st", [{"fl": fl}]).complete()
    assert [each.name for each in in_a_kernel] == ["max_steps="]


def test_the_stub_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "write_stub.py"))
    assert script["STUB"].read_text(encoding="utf-8") == script["stub"](), "run python scripts/write_stub.py"
