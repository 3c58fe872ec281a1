import functools
import math

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, get_wsd_schedule
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from forge_lab import hardware
from forge_lab.data.examples import IGNORE
from forge_lab.settings import TrainSettings
from forge_lab.training import CrossEntropy
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import Batch, make_batch
from forge_lab.training.engine import Engine
from forge_lab.training.schedule import learning_rate

from support import small_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def engine_for(device="cpu", dtype=torch.float32, compiled=False, **changes):
    settings = TrainSettings(**{"batch_size": 2} | changes)
    return Engine(CrossEntropy(small_model()), settings, Accelerator(torch.device(device), dtype, compiled))


def run_steps(engine, data, steps=6):
    return [
        engine.update(make_batch(data.train, range(4 * step, 4 * step + 4)), 0.01) for step in range(steps)
    ]


@pytest.mark.parametrize(("clip", "checkpointing"), [(0.5, False), (0, True)])
def test_accumulated_steps_equal_a_plain_loop_over_transformers(data, tmp_path, clip, checkpointing):
    engine = engine_for(grad_clip=clip, grad_checkpoint=checkpointing)
    engine.objective.model.save_pretrained(tmp_path)
    peer = AutoModelForCausalLM.from_pretrained(tmp_path)
    named = dict(peer.named_parameters())
    groups = [
        {"params": [weight for name, weight in named.items() if "proj" in name], "weight_decay": 0.1},
        {"params": [weight for name, weight in named.items() if "proj" not in name], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    for step in range(5):
        tensors = make_batch(data.train, range(6 * step, 6 * step + 6)).tensors
        targets = tensors["targets"]
        targets[:2, 3:] = IGNORE  # one micro-batch has far fewer targets than the others
        update = engine.update(Batch(tensors, int((targets != IGNORE).sum())), 0.01)

        loss = peer(tensors["input_ids"], labels=targets, shift_labels=targets).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), clip or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        assert (update.loss, update.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(dict(engine.objective.model.named_parameters()), named, atol=1e-4, rtol=0)


def test_grad_checkpoint_runs_each_block_twice(data):
    for enabled, expected in ((False, 2), (True, 4)):
        engine, calls = engine_for(grad_checkpoint=enabled), []
        engine.objective.model.model.layers[0].register_forward_pre_hook(
            lambda *_, calls=calls: calls.append(1)
        )
        run_steps(engine, data, 1)
        assert len(calls) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "compiled"), [(torch.bfloat16, True), (torch.float16, False)])
def test_half_precision_follows_fp32(data, device, dtype, compiled):
    expected = [update.loss for update in run_steps(engine_for(), data)]
    found = [update.loss for update in run_steps(engine_for(device, dtype, compiled), data)]
    assert found != expected
    assert found == pytest.approx(expected, abs=0.02)


class Calls(TorchFunctionMode):
    """Records every torch function and tensor method that is called."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append((function.__name__, args, kwargs or {}))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", DEVICES)
def test_training_can_use_flash_attention(data, device):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), Calls() as calls:
        assert run_steps(engine_for(device, torch.bfloat16), data, 1)[0].applied
    # A GPU's flash attention takes no mask, though the CPU's does.
    asked = {(args[3], options["is_causal"]) for name, args, options in calls.seen if "attention" in name}
    assert asked == {(None, True)}


def test_a_failure_to_compile_is_reported_once_and_changes_nothing(data, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=broken))
    assert run_steps(engine_for(compiled=True), data) == run_steps(engine_for(), data)
    assert caplog.text.count("goes on uncompiled") == 1


@pytest.mark.parametrize(
    ("bf16", "triton", "expected"),
    [
        (True, True, "cuda, bf16, compiled"),
        (False, True, "cuda, fp16, compiled"),
        (True, False, "cuda, bf16"),
    ],
)
def test_a_gpu_gets_what_it_can_do_and_a_warning_for_the_rest(monkeypatch, caplog, bf16, triton, expected):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(hardware, "supports_bf16", lambda _: bf16)
    monkeypatch.setattr(hardware, "triton_works", lambda _: triton)
    assert str(Accelerator.choose(TrainSettings())) == expected
    assert len(caplog.records) == 2 - bf16 - triton


def test_the_objective_compiles_to_one_graph(data):
    objective, tensors = CrossEntropy(small_model()), make_batch(data.train, range(2)).tensors
    assert torch.compile(objective, fullgraph=True, backend="eager")(**tensors) == objective(**tensors)


def test_more_micro_batches_read_no_more_values_back(data):
    def reads(batch_size):
        engine = engine_for(batch_size=batch_size)
        run_steps(engine, data, 1)
        batch = make_batch(data.train, range(8))
        with Calls() as calls:
            engine.update(batch, 0.01)
        waiting = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__")
        return sum(name in waiting for name, *_ in calls.seen)

    assert reads(1) == reads(8) == 1


def test_fp16_lowers_a_scale_that_overflows(data):
    engine = engine_for(dtype=torch.float16)
    engine.scaler.load_state_dict(engine.scaler.state_dict() | {"scale": 2.0**24})
    updates = run_steps(engine, data, 12)
    assert updates[0].rescaling and not updates[0].applied
    assert updates[-1].applied


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_the_schedules_are_those_of_transformers(schedule):
    settings = TrainSettings(max_steps=220, warmup_steps=20, schedule=schedule)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.max_lr)
    if schedule == "cosine":
        peer = get_cosine_with_min_lr_schedule_with_warmup(optimizer, 20, 220, min_lr=settings.min_lr)
    else:
        peer = get_wsd_schedule(optimizer, 20, 40, 220, decay_type="linear", min_lr_ratio=0.1)
    steps = range(20, 221)
    expected = [settings.max_lr * peer.lr_lambdas[0](step) for step in steps]
    assert [learning_rate(step, settings) for step in steps] == pytest.approx(expected)
    assert [learning_rate(step, settings) for step in (1, 10, 9999)] == pytest.approx([1.5e-5, 1.5e-4, 3e-5])


def test_weights_scale_each_targets_loss(data):
    objective, example = CrossEntropy(small_model()), data.train[0]
    weights = np.where(np.arange(32) < 5, 3, 0).astype(np.float32)
    weighted = make_batch([example._replace(weights=weights)], [0])
    first_five = make_batch([example._replace(targets=np.where(weights, example.targets, IGNORE))], [0])
    assert weighted.target_count == 32
    torch.testing.assert_close(objective(**weighted.tensors), 3 * objective(**first_five.tensors))
