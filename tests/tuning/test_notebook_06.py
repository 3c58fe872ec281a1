import shutil

from forge_lab.recipes import pretrain
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.settings import PretrainSettings

from support import outputs, start


def test_run_again_it_shows_the_newer_adapter_and_tries_variants_on_the_newer_base(shards, dataset, tmp_path):
    workspace = Workspace(tmp_path, "smoke")
    shutil.copytree(shards.path, workspace.shards_dir)
    small = PretrainSettings(resume=True, keep_last=1, depth=1, context=16, num_workers=0, device="cpu")
    for steps in (1, 2):
        pretrain.pretrain(pretrain.resolve(small.replace(max_steps=steps), workspace))
        given = {"preset": "smoke", "work_dir": tmp_path, "dataset": dataset, "max_steps": steps}
        process = start("run", "06", *(word for name in given for word in ("-p", name, given[name])))
        printed = process.communicate()[0]
        assert process.returncode == 0, printed
    run = Run(workspace.run_dir("lora"))
    assert not run.rows("val_loss")  # too few examples to hold one out
    shown = str(outputs(tmp_path / "executed" / "06_lora_migration.ipynb"))
    assert f"with the adapter in {run.checkpoints_dir / 'step_00000002'}" in shown
    trials = [Run(path) for path in tmp_path.glob("sweeps/smoke/*/variant=baseline,seed=0")]
    assert sorted(trial.record()["settings"]["model"][-1] for trial in trials) == ["1", "2"]
