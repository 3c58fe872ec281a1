import pytest

from forge_lab.data.windows import next_token_data
from forge_lab.settings import TrainSettings
from forge_lab.training import CrossEntropy, fit

from support import small_model


@pytest.fixture
def data(shards):
    return next_token_data(shards, 32, seed=0)


@pytest.fixture
def train(data, tmp_path):
    """Fits a new small model in a folder under tmp_path, and logs every step. None leaves a setting out."""

    def run(name="run", *, objective=None, data=data, fit_with=None, **changes):
        chosen = {"batch_size": 2, "grad_accum": 2, "max_lr": 0.01, "warmup_steps": 3, "log_every": 1}
        chosen |= {"num_workers": 0, "val_examples": 6, "device": "cpu", "run_dir": tmp_path / name}
        settings = TrainSettings(
            **{key: value for key, value in (chosen | changes).items() if value is not None}
        )
        return fit(objective or CrossEntropy(small_model()), data, settings, **fit_with or {})

    return run
