"""Run by torchrun on two ranks of a CPU, which is checked as a GPU would be. Only rank 1 has a fault."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule

sys.path.append(str(Path(__file__).parents[1]))

from forge_lab import ForgeError
from forge_lab.data.shards import Shards
from forge_lab.data.windows import next_token_data
from forge_lab.decoding import generate
from forge_lab.hardware.processes import process_group
from forge_lab.recipes import modern
from forge_lab.recipes.generate import load_model
from forge_lab.selfcheck import fallback, stages
from forge_lab.settings import GenerateSettings, TrainSettings
from forge_lab.training import CrossEntropy
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.loop import Engine, make_batch
from forge_lab.training.validation import summed_loss

from support import SHARDS_ON_CPU, small_model

data, root = next_token_data(Shards(sys.argv[1]), 16, seed=0), Path(sys.argv[2])
attend = F.scaled_dot_product_attention
os.environ["FORGE_LAB_CHECK"] = "always"
assert os.environ["HSA_NO_SCRATCH_RECLAIM"] == "1"


def wrong_attention(*args, **kwargs):
    wrong = group.rank == 1 and torch.backends.cuda.flash_sdp_enabled()
    return attend(*args, **kwargs) * (3 if wrong else 1)


def failing_compiler(*_, **__):
    def fail(*_, **__):
        raise RuntimeError("no C compiler")

    return fail


def train(parallel, compiled=False):
    model = modern.initialise(small_model(tie_word_embeddings=False))
    settings = TrainSettings(batch_size=2, grad_accum=2, parallel=parallel)
    accelerator = Accelerator(torch.device("cpu"), torch.bfloat16, compiled)
    engine = Engine(CrossEntropy(model), settings, accelerator, group)
    batch = make_batch(data.train, range(2 * group.rank, 2 * group.rank + 2))
    return [
        summed_loss(engine, batch, 4),
        *(x for step in range(3) for x in engine.update(batch, 0.01, step)[:2]),
    ]


def decode():
    return generate(load_model(root / "model", "cpu")[0], [5, 6, 7], GenerateSettings(gen_length=8)).tokens


def compare(job, off, *fault):
    """A checked job, with the fault, gives the results of an unchecked one without it."""
    fallback.DEVICE_TYPES, fallback._outcomes = set(), {}
    expected = job(False)
    fallback.DEVICE_TYPES = {"cpu"}
    with stages.turned_off(frozenset()), pytest.MonkeyPatch.context() as patch:
        if fault:
            patch.setattr(*fault)
        assert job(off == {"compiling"}) == pytest.approx(expected, rel=0.01 if fault else 0, abs=0)
    assert fallback._outcomes and set().union(*fallback._outcomes.values()) == off


with process_group("cpu") as group:
    if group.rank == 0:
        small_model().save_pretrained(root / "model")
    group.wait()
    for parallel in ("ddp", "fsdp") if SHARDS_ON_CPU else ("ddp",):
        compare(lambda _, parallel=parallel: train(parallel), set())
        compare(
            lambda _, parallel=parallel: train(parallel),
            {"flash attention"},
            F,
            "scaled_dot_product_attention",
            wrong_attention,
        )
        recovers = parallel == "ddp" or hasattr(FSDPModule, "reset_iter_state")
        with nullcontext() if recovers else pytest.raises(ForgeError, match="FSDP cannot try again"):
            compare(partial(train, parallel), {"compiling"}, torch, "compile", failing_compiler)
    compare(lambda _: decode(), {"flash attention"}, F, "scaled_dot_product_attention", wrong_attention)
