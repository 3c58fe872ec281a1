import pytest
import torch

from forge_lab.data.windows import next_token_data
from forge_lab.settings import TrainSettings
from forge_lab.training import CrossEntropy, fit

from support import small_model


@pytest.fixture(autouse=True)
def eager():
    """transformers compiles its BitNet layers, which takes 40 s on a CPU."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="session")
def dense_run(shards, tmp_path_factory):
    """The narrowest model that llama.cpp's ternary formats hold, trained enough for a mistake to show."""
    wide = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 2, "rope_theta": 500.0}
    model = small_model(**wide, max_position_embeddings=64, eos_token_id=shards.tokenizer.eos_id)
    chosen = {"max_steps": 200, "batch_size": 4, "grad_accum": 1, "max_lr": 1e-3, "warmup_steps": 5}
    settings = TrainSettings(run_dir=tmp_path_factory.mktemp("dense"), num_workers=0, device="cpu", **chosen)
    return fit(CrossEntropy(model), next_token_data(shards, 64, seed=0), settings).run
