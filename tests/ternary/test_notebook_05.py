"""Notebook 05 as a user edits it and runs it again. Its cells run in this process, on a very small model."""

import ast

import nbformat
import pytest

from forge_lab.errors import ForgeError
from forge_lab.lab import Lab
from forge_lab.launch.notebooks import find_notebooks
from forge_lab.recipes import origins
from forge_lab.recipes.pretrain import pretrain
from forge_lab.run_writer import RunWriter
from forge_lab.runs import RUNS_VARIABLE, Run, checkpoint_step
from forge_lab.settings import PretrainSettings
from forge_lab.training.checkpoints import best_checkpoint

from support import contents, edit_json, write_jsonl

PARAMETERS, *CELLS = (
    c.source for c in nbformat.read(*find_notebooks(["05"]), 4).cells if c.cell_type == "code"
)
# A cell is named by a piece of its code.
PLAN, JOB, TRAIN, TABLE = "plan_comparison", "def ternary_run", "def dense_run", "trained_steps"
STAGE_2, EXPORT, VARIANTS = "plan_stage_2", "plan_export", "lab.sweep"


class Notebook:
    """One kernel, in a work folder in which notebook 04 has finished."""

    def __init__(self, work, **parameters):
        self.dense, self.folder = Run(work / "runs/smoke/sllm"), work / "runs/smoke/ternary"
        self.variables = {"__name__": "__main__"}
        self.parameters = {}
        exec(PARAMETERS, {}, self.parameters)
        self.parameters |= {"preset": "smoke", "work_dir": work, "gen_length": 1, **parameters}

    def run(self, *names, **edited):
        """Run the named cells, and return the value of the last."""
        self.parameters |= edited
        for name in names:
            *body, last = ast.parse(next(cell for cell in CELLS if name in cell)).body
            is_value = isinstance(last, ast.Expr)
            exec(ast.unparse(body if is_value else [*body, last]), self.variables)
            value = eval(ast.unparse(last), self.variables) if is_value else None
        return value

    def table(self, **edited):
        """Train, and return each model's perplexity and further steps."""
        self.run(PLAN, "dense = Transformer", "rounded = ternarize", JOB, TRAIN, TABLE, **edited)
        return {name: (perplexity, int(steps)) for name, perplexity, _, steps, _ in self.variables["rows"]}


@pytest.fixture
def notebook(cli, shards, tmp_path, monkeypatch):
    monkeypatch.setenv(RUNS_VARIABLE, "")  # so that the notebook's value does not outlast the test
    pairs = write_jsonl(
        tmp_path / "pairs.jsonl", [{"instruction": f"{n}", "output": f"{n}"} for n in range(30)]
    )
    cli("convert", pairs, "--out", tmp_path / "rows", "--tokenizer", shards.path)
    small = {"data_dir": shards.path, "num_workers": 0, "device": "cpu", "max_steps": 3, "val_examples": 4}
    notebook = Notebook(tmp_path, instructions_dir=tmp_path / "rows", instruction_steps=2, **small)
    monkeypatch.setattr(Lab, "from_parameters", lambda: Lab(**notebook.parameters))
    pretrain(PretrainSettings(run_dir=notebook.dense.path, depth=1, context=64, grad_accum=1, **small))
    return notebook


@pytest.fixture
def stop_at(monkeypatch):
    """Presses the stop button once, when the run in a folder of this name logs a step."""
    log, pending = RunWriter.log, []

    def logged(writer, row):
        if (now := (writer.run.path.name, row["step"])) in pending:
            pending.remove(now)
            writer.run.request_stop()
        log(writer, row)

    monkeypatch.setattr(RunWriter, "log", logged)
    return lambda *when: pending.append(when)


def test_unequal_runs_get_no_table_and_a_best_checkpoint_has_its_own_step(notebook, stop_at):
    notebook.table(val_every=1)
    stop_at("qat", 4)
    with pytest.raises(ForgeError, match="stopped at step"):
        notebook.run(PLAN, TRAIN, max_steps=7)
    with pytest.raises(ForgeError, match="qat is at step 5, dense_twin is at step 3"):
        notebook.run(TABLE)
    for cell in (STAGE_2, EXPORT):
        with pytest.raises(ForgeError, match="qat has not finished"):
            notebook.run(cell)

    early = Run(notebook.folder / "qat").checkpoints()[0]
    edit_json(early / "training_state.json", val_loss=0.1)
    assert notebook.table()["QAT"][1] == checkpoint_step(early) < 7
    assert "trained for 7 steps" in str(notebook.variables["notes"])
    assert "Not a fair" not in str(notebook.variables["notes"])


@pytest.mark.parametrize(("edited", "rate"), [({}, 8e-3), ({"max_lr": 1e-3, "distill": 0.5}, 1e-3)])
def test_the_twin_has_its_own_rate_and_no_teacher(notebook, edited, rate):
    notebook.run(PLAN, **edited)
    _, ternary, twin = notebook.variables["runs"]
    assert (ternary.max_lr, twin.max_lr) == (rate, 0.75 * rate) and twin.embedding_lr == ternary.embedding_lr
    assert ternary.teacher == ternary.init and not (twin.teacher or twin.distill)


def test_runs_that_were_planned_for_different_lengths_are_no_fair_comparison(notebook, stop_at):
    stop_at("qat", 1)
    with pytest.raises(ForgeError, match="stopped at step"):
        notebook.table(max_steps=1000)
    notebook.table(max_steps=3)
    assert notebook.variables["notes"][0].startswith("Not a fair comparison")


def test_stage_2_and_the_exports_are_made_again_from_new_weights(notebook, stop_at):
    notebook.table()
    second = Run(notebook.folder / "qat" / "stage2")
    stop_at("stage2", 0)
    notebook.run(STAGE_2)
    with pytest.raises(ForgeError, match="stage2 has not finished"):
        notebook.run(EXPORT)
    notebook.run(STAGE_2, EXPORT, STAGE_2, EXPORT)
    [earlier] = (second.path / "exports").iterdir()
    before = contents(earlier)

    notebook.table(max_steps=8)
    with pytest.raises(ForgeError, match="earlier weights"):
        notebook.run(EXPORT)
    notebook.run(STAGE_2, EXPORT)
    weights = "model.safetensors"
    began_from = (origins.kept(second, "init") / weights).read_bytes()
    assert began_from == (best_checkpoint(Run(second.path.parent)) / weights).read_bytes()
    assert (notebook.variables["folder"] / "hf" / weights).read_bytes() != (
        earlier / "hf" / weights
    ).read_bytes()
    assert contents(earlier) == before and Run(second.path.with_name("stage2_outdated")).checkpoints()


@pytest.mark.parametrize("init", ["auto", "sllm"])
def test_it_goes_on_after_04_has_pruned_the_dense_model(notebook, cli, stop_at, init):
    began_from = best_checkpoint(notebook.dense)
    stop_at("qat", 1)  # so that the twin begins only afterwards
    with pytest.raises(ForgeError, match="stopped at step"):
        notebook.table(init=init)
    loss = notebook.variables["before"]
    cli("pretrain", "--run_dir", notebook.dense.path, "--extra_steps", 5, "--keep_last", 1)
    assert not began_from.exists()
    notebook.table()
    assert notebook.variables["before"] == loss
    starts = [Run(notebook.folder / name).rows("val_loss")[0]["val_loss"] for name in ("qat", "dense_twin")]
    assert starts == [notebook.variables["after"], loss]
    notebook.run("def straight_through", VARIANTS)
    notebook.table(run_name="again")
    assert notebook.variables["before"] < loss


def test_a_stopped_04_is_taken_only_by_name(notebook, cli, stop_at):
    stop_at("sllm", 4)
    cli("pretrain", "--run_dir", notebook.dense.path, "--extra_steps", 9, "--log_every", 1, status=130)
    with pytest.raises(ForgeError, match="Finish it with notebook 04"):
        notebook.run(PLAN)
    notebook.run(PLAN, init=notebook.dense.path)
