import functools
import math
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, get_wsd_schedule
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

from forge_lab import hardware
from forge_lab.data.examples import IGNORE, SyntheticExamples
from forge_lab.kernels import cross_entropy
from forge_lab.models import Transformer, named_config
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.models.ternary import ternarize, warm_up
from forge_lab.recipes.tune import AnswerLoss
from forge_lab.settings import TrainSettings, TuneSettings
from forge_lab.training import CrossEntropy, Distillation, memory
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.loop import Batch, Engine, make_batch
from forge_lab.training.optimizers import learning_rate

from support import small_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
COMPILED = Accelerator(torch.device("cpu"), torch.float32, True)


def engine_for(device="cpu", dtype=torch.float32, compiled=False, batch_size=2, **changes):
    settings = TrainSettings(batch_size=batch_size, **changes)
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


def test_a_failure_to_compile_the_backward_pass_changes_nothing_either(data, monkeypatch, caplog):
    """That graph is compiled later, inside `backward`, where torch 2.6 lets any kind of error through."""
    from torch._inductor import compile_fx

    def compile_graph(graph, *_, is_backward=False, **__):
        if is_backward:
            raise LookupError("no lowering")
        return make_boxed_func(graph.forward)

    torch.compiler.reset()
    backend = functools.partial(compile_fx.compile_fx, inner_compile=compile_graph)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    with torch._inductor.config.patch(fx_graph_cache=False):
        assert run_steps(engine_for(compiled=True), data) == run_steps(engine_for(), data)
    assert caplog.text.count("no lowering), so training goes on uncompiled") == 1


@pytest.mark.parametrize(
    ("bf16", "expected"), [(True, "cuda, bf16, compiled"), (False, "cuda, fp16, compiled")]
)
def test_a_gpu_gets_what_it_can_do_and_a_warning_for_the_rest(monkeypatch, caplog, bf16, expected):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(hardware, "supports_bf16", lambda _: bf16)
    assert str(Accelerator.choose(TrainSettings())) == expected
    assert len(caplog.records) == 1 - bf16


@pytest.fixture
def graphs(monkeypatch):
    """Collects each graph that `torch.compile` traces, and runs it as it is."""
    traced = []
    torch.compiler.reset()
    backend = lambda graph, _: traced.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    return traced


def layer_graphs(graphs):
    return [graph for graph in graphs if "attention" in graph.code]


def test_one_compile_serves_every_layer_and_leaves_the_model_as_it_was(data, graphs):
    engine = engine_for(compiled=True)
    found = [update.loss for update in run_steps(engine, data, 3)]
    assert found == pytest.approx([update.loss for update in run_steps(engine_for(), data, 3)], rel=1e-6)
    [layer] = layer_graphs(graphs)
    assert len(graphs) == 2  # the other is the loss's
    assert ".cos(" not in layer.code  # RoPE's tables are inputs
    assert not any("forward" in vars(module) for module in engine.objective.modules())


def test_a_ternary_student_and_its_teacher_are_compiled_once_each(data, graphs):
    def losses(compiled):
        objective = Distillation(ternarize(small_model()), small_model(seed=1), 0.5)
        engine = Engine(objective, TrainSettings(), Accelerator(torch.device("cpu"), torch.float32, compiled))
        before_step = warm_up(objective, 10)
        return [before_step(step) and run_steps(engine, data, 1)[0].loss for step in (1, 2, 3)]

    assert losses(True) == pytest.approx(losses(False), rel=1e-5)
    assert len(layer_graphs(graphs)) == 2


def lora_engine(device="cpu", dtype=torch.float32, compiled=False, **changes):
    torch.manual_seed(0)
    shape = LlamaConfig(
        vocab_size=400, hidden_size=32, intermediate_size=64, num_hidden_layers=3, num_attention_heads=2
    )
    settings, device = TuneSettings(batch_size=2, **{"lora_dropout": 0} | changes), torch.device(device)
    model = LoraModel(ModelFiles("random", Path()), settings, device, dtype, LlamaForCausalLM(shape))
    return Engine(AnswerLoss(model), settings, Accelerator(device, dtype, compiled))


def run_uneven_steps(engine):
    losses = []
    for longest in (32, 9, 16, 40):
        rows = [SyntheticExamples(400, longest - row, [0])[row] for row in range(4)]
        losses.append(engine.update(make_batch(rows, range(4)), 0.01).loss)
    return losses


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_compiles_once_for_all_layers_and_lengths_or_not_at_all(graphs, caplog, checkpointing):
    caplog.set_level("INFO", "forge_lab")
    found = run_uneven_steps(lora_engine(compiled=True, grad_checkpoint=checkpointing))
    assert found == pytest.approx(run_uneven_steps(lora_engine()), rel=1e-5)
    assert len(graphs) + caplog.text.count("LlamaDecoderLayer runs uncompiled") == 1
    assert graphs or torch.__version__ < "2.11"
    codes = [getattr(module, "code", "") for graph in graphs for module in graph.modules()]
    assert sum("scaled_dot_product_attention(" in code for code in codes) == len(graphs)


def test_turning_dropout_off_for_a_check_compiles_nothing_again(graphs):
    model = small_model()
    for layer in model.model.layers:
        layer.mlp = torch.nn.Sequential(layer.mlp, torch.nn.Dropout(0.5))
    engine, ids = Engine(CrossEntropy(model), TrainSettings(), COMPILED), torch.arange(16)[None]

    def logits(dropout):
        with engine.fast_path.active(False, dropout=dropout):
            return model.train()(ids)

    assert not torch.allclose(logits(True), logits(True))
    torch.testing.assert_close(logits(False), model.eval()(ids))
    assert len(graphs) == 1 and type(model.model.layers[0].mlp[1]) is torch.nn.Dropout


def test_dropout_in_a_compiled_checkpoint_depends_on_the_step_alone(monkeypatch):
    """Only a GPU has the private generators, so the partitioner is told that the CPU has them too."""
    from torch._functorch import partitioners

    torch.compiler.reset()
    monkeypatch.setattr(partitioners, "supports_graphsafe_rng", lambda _: True, raising=False)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    batch = make_batch(SyntheticExamples(400, 16, [0]), range(2))

    def updates(steps):
        engine = lora_engine(compiled=True, grad_checkpoint=True, lora_dropout=0.5)
        found = [engine.update(batch, 0.0, step).grad_norm for step in steps]
        assert engine.fast_path.compiled
        return found

    whole = updates([0, 1, 2])
    assert len(set(whole)) == 3 and updates([2]) == whole[2:]


def test_cudnn_attention_is_left_out_once_lengths_vary():
    engine, allowed = engine_for(batch_size=1), []
    engine.objective.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    for length in (8, 8, 9, 8):
        engine.update(make_batch(SyntheticExamples(400, length, [0]), [0]), 0.01)
    assert allowed == [True, True, False, False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("full_logits", [False, True])
def test_distilling_a_block_diffusion_model_gives_both_models_the_clean_row(full_logits):
    student, teacher = (small_model(mask_token_id=399, block_size=4) for _ in range(2))
    if full_logits:
        teacher.register_forward_hook(lambda *_: None)
    clean = torch.arange(16)[None]
    ids, targets = clean.where(clean % 2 == 0, 399), clean.where(clean % 2 == 1, IGNORE)
    loss = Distillation(student, teacher, 1.0).train()(ids, targets)
    torch.testing.assert_close(loss, CrossEntropy(student)(ids, targets))
    loss.backward()
    assert student.lm_head.weight.grad.abs().max() < 1e-5  # the teacher is the same model


@pytest.mark.gpu
def test_compiled_lora_on_a_gpu_follows_the_cpu():
    engine = lora_engine("cuda", torch.bfloat16, compiled=True)
    assert run_uneven_steps(engine) == pytest.approx(run_uneven_steps(lora_engine()), abs=0.02)
    assert engine.fast_path.compiled


@pytest.mark.parametrize("device", DEVICES)
def test_distillation_in_chunks_equals_that_from_full_logits(data, device, monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(cross_entropy, "MIN_CHUNK_ROWS", 24)

    def updates(device, dtype, *full_logits):
        student, teacher = small_model(), small_model(seed=1, hidden_size=16)
        teacher.lm_head.weight.data *= 50
        for name in full_logits:
            {"student": student, "teacher": teacher}[name].register_forward_hook(lambda *_: None)
        accelerator = Accelerator(torch.device(device), dtype, device == "cuda")
        engine = Engine(Distillation(student, teacher, 0.7), TrainSettings(), accelerator)
        with Calls() if device == "cpu" else nullcontext() as calls:
            found = [value for update in run_steps(engine, data, 3) for value in update[:2]]
        return found, calls and max(len(args[0]) for name, args, _ in calls.seen if name.endswith("softmax"))

    expected, rows = updates("cpu", torch.float32, "student", "teacher")
    assert rows == 128
    assert updates("cpu", torch.float32, "teacher") == (pytest.approx(expected, rel=1e-4), 24)
    for dtype, error in ((torch.float32, 1e-4), (torch.float16, 0.01)):
        found, rows = updates(device, dtype)
        assert found == pytest.approx(expected, rel=error) and rows in (24, None)


def rows_in_passes(engine):
    rows = []
    engine.objective.register_forward_pre_hook(
        lambda _, __, named: rows.append(len(named["input_ids"])), with_kwargs=True
    )
    return rows


def test_merged_micro_batches_make_the_same_step_and_part_again_if_memory_runs_out(
    data, graphs, monkeypatch, caplog
):
    monkeypatch.setattr(memory, "merged_batch_size", lambda *_: 4)
    expected = [value for update in run_steps(engine_for(), data, 2) for value in update[:2]]
    roomy, tight = engine_for(compiled=True), engine_for(compiled=True)
    passes = rows_in_passes(roomy), rows_in_passes(tight)

    def run_out(_):
        if passes[1][-1] > 2:
            raise torch.OutOfMemoryError("HIP out of memory")

    tight.objective.model.model.layers[0].mlp.up_proj.weight.register_hook(run_out)  # amid the backward pass
    for engine in (roomy, tight):
        found = [value for update in run_steps(engine, data, 2) for value in update[:2]]
        assert found == pytest.approx(expected, rel=1e-5)
    assert passes == ([4, 4], [4, 2, 2, 2, 2])
    assert caplog.text.count("do not fit in one pass") == 1


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("layer", [Centred, lambda: torch.nn.BatchNorm1d(32)])
def test_a_layer_that_mixes_rows_keeps_its_micro_batches(data, graphs, monkeypatch, layer):
    def losses(compiled):
        model = small_model()
        model.model.layers[0].mlp = torch.nn.Sequential(model.model.layers[0].mlp, layer())
        accelerator = Accelerator(torch.device("cpu"), torch.float32, compiled)
        engine = Engine(CrossEntropy(model), TrainSettings(batch_size=2), accelerator)
        return [update.loss for update in run_steps(engine, data, 2)]

    monkeypatch.setattr(memory, "merged_batch_size", lambda *_: 4)
    assert losses(compiled=True) == pytest.approx(losses(compiled=False), rel=1e-5)


@pytest.mark.gpu
def test_a_gpu_runs_small_micro_batches_as_one(data, monkeypatch):
    monkeypatch.setenv("FORGE_LAB_CHECK", "never")  # which makes passes of its own
    engine = engine_for("cuda", torch.bfloat16, True, batch_size=1, grad_accum=4)
    passes = rows_in_passes(engine)
    found = [update.loss for update in run_steps(engine, data, 2)]
    assert passes == [4, 4] and engine.fast_path.compiled
    assert found == pytest.approx([update.loss for update in run_steps(engine_for(), data, 2)], abs=0.02)


@pytest.mark.parametrize(
    ("gb", "world", "chosen", "merged"),
    [(4, 1, 1, 4), (16, 1, 8, 4), (24, 1, 16, 8), (192, 1, 32, 32), (192, 8, 8, 32)],
)
def test_the_batch_is_sized_for_the_card(monkeypatch, gb, world, chosen, merged):
    monkeypatch.setattr(memory, "_capacity", lambda _: gb * 10**9)
    monkeypatch.setattr(memory, "world_size", lambda: world)
    with torch.device("meta"):
        objective = CrossEntropy(Transformer(named_config("100M")))
    asked = (objective, TrainSettings(batch_size=4, grad_accum=16), 1024, torch.device("cuda"))
    assert (memory.largest_batch_size(*asked), memory.merged_batch_size(*asked)) == (chosen, merged)


@pytest.mark.parametrize("chosen", [None, "default", "mine"])
def test_compiled_code_is_kept_in_the_users_cache(monkeypatch, tmp_path, chosen):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    values = {
        None: "",
        "default": f"{tempfile.gettempdir()}/torchinductor_me",
        "mine": str(tmp_path / "mine"),
    }
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", values[chosen])
    engine_for(compiled=True)
    expected = tmp_path / ("mine" if chosen == "mine" else "forge_lab/inductor")
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(expected)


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
