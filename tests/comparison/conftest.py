import pytest

from forge_lab.run_writer import RunWriter
from forge_lab.runs import Run


@pytest.fixture
def write(tmp_path):
    """Writes a run whose validation loss falls from 7 to `loss` at step 2, and is `last` at step 4.

    With grpo, that is minus its reward.
    """

    def run(name, loss, *, last=None, state="finished", validation="v", flops=0, chosen=None, **settings):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        record = {"job": "pretrain", "settings": {"max_steps": 4, "seed": 0} | settings, "planned": []}
        record |= {"data": {"fingerprint": "d"}, "validation": validation, "flops_per_token": flops}
        writer = RunWriter(Run(folder))
        writer.begin(record | ({} if chosen is None else {"chosen": chosen}), 0)
        with writer.alive(step=0):
            for step, value in ((0, 7), (2, loss), (4, last or loss)):
                totals = {
                    "step": step,
                    "tokens": 100 * step,
                    "elapsed_s": step * (1 + settings.get("seed", 0)),
                }
                if settings.get("method") == "grpo":
                    totals |= {"val_reward": -value}
                if step:
                    writer.log({"loss": value} | totals)
                writer.log({"val_loss": value} | totals)
            writer.status.update(state=state, step=4)
        return folder

    run.folder = tmp_path / "runs"
    return run


@pytest.fixture
def seeds(write):
    """Writes a run for each of `losses`, with the seeds 0, 1 and so on."""
    return lambda name, losses, **more: [
        write(f"{name}{n}", loss, seed=n, **more) for n, loss in enumerate(losses)
    ]
