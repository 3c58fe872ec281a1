"""`train`, `run_jobs`, `sweep` and `train_variants`: what the reader sees is what trains."""

import copy
import time
from types import SimpleNamespace

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

from forge_lab import ForgeError, Lab, notebook
from forge_lab.data.examples import SyntheticExamples, TrainingData
from forge_lab.notebook import Fit, run_jobs, sweep, train, train_variants
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import ALIVE, Run, name_runs_in
from forge_lab.settings import LaunchSettings, TrainSettings
from forge_lab.training import CrossEntropy, fit
from forge_lab.widgets import still

from support import losses, small_model, wait_until

DATA = TrainingData(SyntheticExamples(400, 8, [0, 0]), SyntheticExamples(400, 8, [1, 0]), 400, None, "test")


@pytest.fixture
def named(tmp_path, monkeypatch):
    """The settings of a notebook's run with some name."""
    monkeypatch.setattr(still, "png", lambda *_: b"")  # most of a short run's time
    name_runs_in(tmp_path)
    small = {"max_steps": 3, "batch_size": 2, "grad_accum": 1, "val_examples": 2, "log_every": 1}
    small |= {"num_workers": 0, "device": "cpu", "resume": True}
    return lambda name, **changes: TrainSettings(run_dir=tmp_path / name, **small | changes)


def edited_model():
    class Halved(torch.nn.Module):  # no fresh process can import this, as with a notebook's class
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, hidden):
            return 0.5 * self.inner(hidden)

    model = small_model()
    model.model.layers[0].mlp = Halved(model.model.layers[0].mlp)
    return model


def test_an_edited_model_trains_alike_in_the_kernel_and_detached(named, capsys):
    detached, endless = LaunchSettings(detach=True), named("detached", max_steps=None, schedule_steps=1000)
    model, run = edited_model(), Run(endless.run_dir)
    try:
        with pytest.raises(Exception) as pause:
            train(CrossEntropy(model), DATA, endless, detached, before_step=lambda _: time.sleep(0.1) or {})
        assert (pause.typename, str(pause.value)) == ("SystemExit", "")  # what papermill takes for success
        wait_until(lambda: len(losses(run.path)) >= 3)
    finally:
        run.request_stop()
    wait_until(lambda: run.launch()["state"] not in ALIVE)

    result = train(CrossEntropy(model), DATA, endless, detached)  # shows the result, and does not resume
    assert result.state == "stopped" and "once more" in capsys.readouterr().out
    here = edited_model()
    train(CrossEntropy(here), DATA, named("here", max_steps=result.step, schedule_steps=1000))
    train(CrossEntropy(small_model()), DATA, named("baseline", schedule_steps=1000))
    assert losses(run.path) == pytest.approx(losses(named("here").run_dir), abs=1e-5)
    assert abs(losses(run.path)[1] - losses(named("baseline").run_dir)[1]) > 1e-5
    torch.testing.assert_close(model.state_dict(), here.state_dict())


def test_a_new_run_never_starts_from_trained_weights_unasked(named, capsys):
    model = small_model()
    train(model, DATA, named("first"))
    for again in (model, copy.deepcopy(model)):
        with pytest.raises(ForgeError, match=r"trained in the run first.*builds the model again"):
            train(again, DATA, named("second"))
    assert not named("second").run_dir.exists()
    assert train(model, DATA, named("first", max_steps=4)).step == 4
    assert "first has a checkpoint at step 3" in capsys.readouterr().out
    with pytest.raises(ForgeError, match=r"max_lr.*\n.*a new run_name"):
        train(model, DATA, named("first", max_lr=0.1))


def test_a_stop_ends_a_series_and_running_it_again_completes_it(named):
    def stop_once(step):
        if step == 2:
            Run(named("a").run_dir).request_stop()
        return {}

    def second(settings):
        return fit(small_model(), DATA, settings)

    jobs = [(Fit(small_model(), DATA, before_step=stop_once), named("a")), (second, named("b"))]
    with pytest.raises(ForgeError, match="a stopped at step 2"):
        run_jobs(jobs)
    assert not named("b").run_dir.exists()
    assert [(result.state, result.step) for result in run_jobs(jobs)] == [("finished", 3)] * 2


def test_an_interrupted_cell_has_its_result_and_ends_run_all(named, monkeypatch):
    shell, settings = InteractiveShell(), named("a")
    monkeypatch.setattr(notebook, "get_ipython", lambda: shell)
    stop = lambda step: (step == 2 and Run(settings.run_dir).request_stop()) or {}  # noqa: E731
    shell.user_ns["go"] = lambda: train(small_model(), DATA, settings, before_step=stop)
    assert not shell.run_cell("result = go()").success and shell.user_ns["result"].step == 2
    assert shell.run_cell("result = go()").success and shell.user_ns["result"].state == "finished"


@pytest.fixture
def history(monkeypatch):
    """IPython's list of executed cells, which ends with the running one."""
    cells = [""]
    monkeypatch.setattr(notebook, "get_ipython", lambda: SimpleNamespace(user_ns={"In": cells}))
    return cells


def test_a_variant_trains_anew_exactly_when_its_code_or_settings_change(named, history, tmp_path):
    def run_after(*cells, steps=2, **changes):
        history.extend(cells)
        jobs = {"mine": Fit(small_model(), DATA)}
        [result] = train_variants(jobs, named("a", **changes), Workspace(tmp_path, "smoke"), steps=steps)
        assert (result.state, result.step) == ("finished", steps)
        return result.run.path

    helper, cell = "def helper(x): return gain * x", "class Mine: forward = helper"
    first = run_after("gain = 1", helper, cell)
    assert run_after("unrelated = 2", "not python!", cell + "  # a comment", num_workers=1) == first
    changed = [
        run_after(cell, steps=3),
        run_after(cell, max_lr=0.01),
        run_after(cell + "; bias = 1"),
        run_after("gain = 2", cell),
        run_after("gain = 1", helper + " + 1", cell),
    ]
    assert len({first, *changed}) == 6
    assert run_after(helper, cell) == first


def test_a_sweep_has_the_preset_s_seeds_and_goes_on_after_a_divergence(named, history, tmp_path):
    def plain(settings):
        return fit(small_model(settings.seed), DATA, settings)

    def infinite(settings):
        (model := small_model()).lm_head.weight.register_hook(lambda gradient: gradient * float("nan"))
        return fit(model, DATA, settings)

    def run(cell, **variants):
        history.append(cell)
        return sweep(named("a", seed=5), {"variant": variants}, Workspace(tmp_path, "gpu"), steps=10)

    table = run("first = 1", infinite=infinite, plain=plain)
    assert table.states.tolist() == [{"diverged": 3}, {"finished": 3}]
    assert [Run(path).settings()["seed"] for path in table.runs[1]] == [5, 6, 7]
    assert (
        run("first = 1", infinite=lambda _: 1 / 0, plain=lambda _: 1 / 0).runs.tolist() == table.runs.tolist()
    )
    with pytest.raises(ZeroDivisionError):  # an edited cell trains anew
        run("second = 1", plain=lambda _: 1 / 0)


def test_a_sweep_of_settings_is_checked_first_and_has_its_own_folder_and_schedules(tmp_path):
    small = {"depth": 1, "context": 8, "batch_size": 2, "grad_accum": 1, "synthetic": True, "val_examples": 2}
    lab = Lab(preset="smoke", work_dir=tmp_path, **small)
    settings = lab.pretrain().settings
    with pytest.raises(ForgeError, match="Nothing was started"):
        lab.sweep(settings, {"mlp_size": [64, 10**12]}, 2)
    assert not (tmp_path / "sweeps").exists()
    first, again = (lab.sweep(settings, {"max_lr": [0.05], "seed": [0]}, 2) for _ in range(2))
    assert first.equals(again) and Run(first.runs[0][0]).settings()["norm_lr"] == 0.25
    table = lab.sweep(settings, {"max_steps": [2, 6], "seed": [0]}, 2)
    assert list(table.columns[:2]) == ["max_steps", "runs"] and table.validation.tolist() == [1, 1]
    assert [Run(paths[0]).settings()["schedule_steps"] for paths in table.runs] == [2, 6]


def test_a_detached_sweep_pauses_the_notebook_until_it_has_ended(named, history, tmp_path):
    def run():
        vary = {"variant": {"plain": lambda settings: fit(small_model(), DATA, settings)}}
        return sweep(named("a"), vary, Workspace(tmp_path, "smoke"), LaunchSettings(detach=True), 2)

    history.append("cell = 1")
    with pytest.raises(notebook._EndRunAll):
        run()
    runs = [Run(path) for path in tmp_path.glob("sweeps/smoke/*/variant=*")]
    wait_until(lambda: all(each.status()["state"] not in ALIVE for each in runs))
    assert run().val_loss_count.tolist() == [2]


def test_an_unchanged_variant_repeats_an_extended_baseline(named, history, tmp_path):
    train(small_model(), DATA, named("a", max_steps=3, schedule_steps=4, warmup_steps=1))
    extended = named("a", max_steps=None, extra_steps=2, warmup_steps=1)
    baseline = train(small_model(), DATA, extended)
    [same] = train_variants({"same": Fit(small_model(), DATA)}, extended, Workspace(tmp_path, "smoke"))
    assert same.step == baseline.step == 5
    assert losses(same.run.path) == pytest.approx(losses(baseline.run.path), abs=1e-5)
