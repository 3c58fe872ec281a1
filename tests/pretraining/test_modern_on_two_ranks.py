"""The modern recipe under DDP and FSDP2, against one process. torchrun also runs this file as the job."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forge_lab.cli import main
from forge_lab.runs import Run
from forge_lab.training import optimizers

# 45 rows do not split evenly between two ranks.
FLAGS = (
    "pretrain --recipe modern --depth 1 --num_layers 2 --mlp_size 45 --synthetic --context 16 --device cpu"
)
FLAGS += " --batch_size 2 --grad_accum 2 --log_every 1 --val_examples 4 --num_workers 0 --schedule_steps 6"


def in_fp32(device):
    """bf16 would magnify the last-bit differences between sums over one rank and over two."""
    return torch.float32


def test_two_ranks_train_and_resume_as_one_process_does(tmp_path, monkeypatch):
    from support import SHARDS_ON_CPU, losses, torchrun

    modes = ["ddp", "fsdp"] if SHARDS_ON_CPU else ["ddp"]
    job = torchrun(__file__, tmp_path, *modes)
    output = job.communicate(timeout=600)[0]
    assert job.returncode == 0, output
    monkeypatch.setattr(optimizers, "fast_dtype", in_fp32)
    assert main([*FLAGS.split(), "--run_dir", str(tmp_path / "one"), "--max_steps", "6"]) == 0
    expected = Run(tmp_path / "one")
    for found in (Run(tmp_path / mode) for mode in modes):
        assert losses(found.path) == pytest.approx(losses(expected.path), rel=1e-5)
        weights = load_file(found.latest_checkpoint() / "model.safetensors")
        # By norm, because AdamW magnifies the rounding of the few gradients that are nearly zero.
        for name, wanted in load_file(expected.latest_checkpoint() / "model.safetensors").items():
            assert (weights[name] - wanted).norm() < 1e-3 * wanted.norm(), name


if __name__ == "__main__":
    optimizers.fast_dtype = in_fp32
    for mode in sys.argv[2:]:
        for stop in ("3", "6"):
            where = ["--run_dir", str(Path(sys.argv[1]) / mode), "--parallel", mode]
            assert main([*FLAGS.split(), *where, "--resume", "--max_steps", stop]) == 0
