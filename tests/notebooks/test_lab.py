from types import SimpleNamespace

import pytest

import forge_lab as fl
from forge_lab.runs import RUNS_VARIABLE
from forge_lab.settings import PretrainSettings, SampleSettings

from support import losses, write_jsonl

QUICK = {"preset": "smoke", "device": "cpu", "num_workers": 0, "max_steps": 3, "val_examples": 2}


@pytest.fixture
def lab_after(monkeypatch):
    """Runs cells as a kernel would, and then opens the lab."""
    namespace = {"In": []}
    monkeypatch.setattr("forge_lab.lab.get_ipython", lambda: SimpleNamespace(user_ns=namespace))

    def run(*cells):
        for cell in cells:
            namespace["In"].append(cell)
            exec(cell, namespace)
        return fl.Lab.from_parameters()

    return run


@pytest.mark.parametrize("heading", ["# Parameters. Edit them.", "# Mine"])
def test_only_the_parameters_cell_as_it_last_ran_counts(lab_after, heading):
    def given_after(*cells):
        return lab_after(*cells).settings(PretrainSettings).given()

    cell = f"{heading}\npreset = work_dir = 'auto'\nresume = True\nseed = max_steps = 'auto'"
    assert given_after(cell + "\noptimizer = 'adamw'") == {"resume": True, "optimizer": "adamw"}
    assert given_after(cell) == {"resume": True}
    assert given_after("max_lr = 0.5") == {"resume": True}
    assert given_after(cell, "preset, work_dir = 'cpu', 'w'") == {"resume": True}
    injected = "# Parameters\npreset = 'smoke'\nwork_dir = 'w'\nkeep_last = 3\n"
    assert given_after(cell, injected) == {"resume": True, "keep_last": 3}
    assert given_after(cell) == {"resume": True}


def test_papermills_cell_follows_the_parameters_cell(lab_after):
    lab = lab_after("depth = 1", "max_steps = 2", "# Parameters\nseed = 3\n")
    assert lab.settings(PretrainSettings).given() == {"max_steps": 2, "seed": 3}


def test_without_a_parameters_cell_or_a_notebook_it_says_so(lab_after, monkeypatch):
    with pytest.raises(fl.ForgeError, match="No parameters cell has run"):
        lab_after("max_steps = 2")
    monkeypatch.setattr("forge_lab.lab.get_ipython", lambda: None)
    with pytest.raises(fl.ForgeError, match="not a notebook"):
        fl.Lab.from_parameters()


def test_a_misspelt_line_in_the_parameters_cell_is_refused(lab_after):
    with pytest.raises(fl.ForgeError, match=r"no setting max_step\. Did you mean max_steps"):
        lab_after("# Parameters\nseed = 1", "# Parameters\nmax_step = 5").pretrain()
    lab_after("# Parameters\nmax_steps = 5\nmy_own = 3", "max_step = 1").settings(PretrainSettings)


def test_auto_leaves_a_setting_to_the_preset():
    settings = fl.Lab(max_steps=None, max_lr="auto", unrelated=1).settings(PretrainSettings)
    filled = settings.with_defaults({"max_steps": 30, "max_lr": 0.01})
    assert (filled.max_steps, filled.max_lr) == (None, 0.01)


@pytest.mark.parametrize("text", ["auto", "none", "false", "1e4"])
def test_a_prompt_stays_text(text):
    assert fl.Lab(prompt=text).settings(SampleSettings).prompt == text


@pytest.mark.parametrize("command", ["pretrain", "qat", "tune"])
def test_a_job_trains_as_its_command_does(command, shards, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(RUNS_VARIABLE, "")  # so that the lab's value does not outlast the test
    given = {"data_dir": shards.path, "depth": 1, "context": 32}
    if command != "pretrain":
        base = fl.pretrain(
            run_dir=tmp_path / "base", max_steps=1, grad_accum=1, num_workers=0, **given
        ).run.path
        pairs = write_jsonl(
            tmp_path / "pairs.jsonl", [{"instruction": f"{n}", "output": "1"} for n in range(9)]
        )
        given = {
            "qat": {"init": base, "data_dir": shards.path, "distill": 0.5, "lambda_steps": 2},
            "tune": {"model": base, "dataset": pairs},
        }[command]
    lab = fl.Lab(work_dir=tmp_path, **QUICK, **given)
    job = getattr(lab, command)()
    assert "max_steps | 3 |" in capsys.readouterr().out and job.data() is job.data()
    result = lab.train(job.model(), job.data(), job.settings)
    same = getattr(fl, command)(**job.settings.replace(run_dir=tmp_path / "command").given())
    assert losses(result.run.path) == losses(same.run.path) and result.step == 3
    assert getattr(fl, command)(run_dir=result.run.path, extra_steps=1).step == 4
