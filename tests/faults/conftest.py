import pytest

from support import small_model


@pytest.fixture
def pretrain(shards, tmp_path):
    """The words of a command that trains a small model, and may always be run again."""
    small_model().save_pretrained(tmp_path / "init")
    flags = (
        "--resume --device cpu --batch_size 2 --grad_accum 2 --log_every 1 --val_examples 4 --num_workers 0"
    )
    return ["pretrain", "--init", tmp_path / "init", "--data_dir", shards.path, *flags.split()]
