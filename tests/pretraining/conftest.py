import pytest

from forge_lab.runs import Run

QUICK = (
    "--batch_size 4 --grad_accum 1 --context 32 --log_every 1 --num_workers 0 --device cpu --val_examples 8"
)


@pytest.fixture
def pretrained(cli, tmp_path):
    """Runs `forge-lab pretrain` with short rows, and returns the run."""

    def run(name, *flags):
        cli("pretrain", "--run_dir", tmp_path / name, *QUICK.split(), *flags)
        return Run(tmp_path / name)

    return run
