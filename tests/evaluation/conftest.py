import pytest

from forge_lab.recipes.pretrain import pretrain
from forge_lab.settings import PretrainSettings


@pytest.fixture(scope="session")
def pretrained(shards, tmp_path_factory):
    """A small run that has seen fill-in-the-middle."""
    shape = {"config": "tiny", "hidden_size": 32, "num_layers": 2, "num_heads": 2, "mlp_size": 64}
    steps = {"max_steps": 12, "warmup_steps": 2, "max_lr": 1e-2, "grad_accum": 1, "num_workers": 0}
    folder = tmp_path_factory.mktemp("runs") / "small"
    settings = PretrainSettings(
        run_dir=folder, data_dir=shards.path, context=64, fim_rate=0.5, device="cpu", **shape, **steps
    )
    return pretrain(settings).run
