"""The check of the whole path, against faults that it was not told about."""

import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_families import roughened
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from forge_lab import ForgeError
from forge_lab.benchmarks.harness import peak_bytes
from forge_lab.data.diffusion import MaskedExamples, diffusion_data
from forge_lab.data.examples import SyntheticExamples
from forge_lab.data.windows import next_token_data
from forge_lab.decoding import generate_batch
from forge_lab.evaluation import Scorer
from forge_lab.evaluation.scorer import continuation_row
from forge_lab.kernels import attention, swiglu, switch
from forge_lab.models.causal import CausalModel
from forge_lab.models.files import ModelFiles
from forge_lab.models.lora import LoraModel
from forge_lab.models.ternary import pack, ternarize
from forge_lab.models.transformer import SwiGLU
from forge_lab.recipes import modern
from forge_lab.recipes.generate import load_model
from forge_lab.recipes.tune import AnswerLoss
from forge_lab.selfcheck import fallback, reference, stages
from forge_lab.settings import GenerateSettings, TrainSettings, TuneSettings
from forge_lab.training import CrossEntropy, fit, validation_loss
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.loop import Batch, Engine, make_batch
from forge_lab.training.objectives import as_objective

import pretend_gpu
from pretend_gpu import arithmetic
from support import losses, small_model, torchrun

SHAPE = {"vocab_size": 400, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2}
REAL = torch.cuda.is_available()
FUSED = "flash attention and memory-efficient attention"
ROUNDING = 1e-3  # of a loss in bf16, from one attention back end to another
PROMPTS = [list(range(3, 60)), list(range(100, 140))]


def ours(**changes):
    return small_model(max_position_embeddings=128, tie_word_embeddings=False, **changes)


def llama():
    torch.manual_seed(0)
    return roughened(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)), 0.1)


def lora():
    """With the default dropout, and B at zero."""
    base = llama().to(torch.bfloat16).requires_grad_(False)
    return AnswerLoss(LoraModel(ModelFiles("random", Path()), TuneSettings(), None, None, base))


TRAINED = {
    "new": lambda: modern.initialise(ours()),  # its head and output projections are zero
    "ternary": lambda: ternarize(ours()),
    "blocks": lambda: ours(mask_token_id=399, block_size=4),
    "lora": lora,
}
DECODED = {
    "dense": lambda: roughened(ours(num_key_value_heads=2), 0.1),
    "packed": lambda: pack(ternarize(roughened(ours(), 0.1))),
    "diffusion": lambda: roughened(ours(mask_token_id=399), 0.1),
    "blocks": lambda: roughened(ours(mask_token_id=399, block_size=4), 0.1),
    "transformers": lambda: CausalModel(llama()),
}


@pytest.fixture
def train(shards, tmp_path, monkeypatch):
    """Returns a new run's training and validation losses."""
    monkeypatch.setattr(LoraModel, "save_pretrained", lambda *_: None)  # its base has no files

    def run(model, **changes):
        data = next_token_data(shards, 64, seed=0)
        if getattr(getattr(model, "config", None), "mask_token_id", None):
            data = diffusion_data(data, 399, 0, block_size=model.config.block_size)
        chosen = {"max_steps": 3, "batch_size": 2, "grad_accum": 2, "max_lr": 0.01, "warmup_steps": 1}
        chosen |= {"log_every": 1, "val_examples": 2, "num_workers": 0} | changes
        run_dir = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        result = fit(model, data, TrainSettings(run_dir=run_dir, **chosen))
        return [*losses(run_dir).values(), *(row["val_loss"] for row in result.run.rows("val_loss"))]

    return run


def tokens(model, **changes):
    return [row.tokens for row in generate_batch(model, PROMPTS, GenerateSettings(gen_length=8, **changes))]


def as_in_a_new_process():
    fallback._outcomes.clear()
    for _, enable in stages.BACK_ENDS.values():
        enable(True)


def offs_of_steps(checks):
    return [check["off"] for check in checks() if check["work"] == "a training step"]


def values_from_other_rows(q, k, v, mask):
    return q, k, torch.cat([v[:, :, :32], v[:, :, 32:].flip(3)], dim=2), mask


def first_rows_mask_for_all(q, k, v, mask):
    return q, k, v, mask if mask is None else mask[:1]


def wrong_gradient_of_the_keys(q, k, v, mask):
    return q, 1.3 * k - 0.3 * k.detach(), v, mask


@pytest.mark.gpu
@pytest.mark.parametrize("kind", TRAINED)
def test_a_sound_card_is_checked_once_and_trains_as_if_unchecked(train, checks, warned, monkeypatch, kind):
    found = train(TRAINED[kind]())
    made = checks()
    assert [check["work"] for check in made[:2]] == ["a validation", "a training step"]
    assert not any(check["off"] for check in made)
    as_in_a_new_process()
    remembered = train(TRAINED[kind]())
    monkeypatch.setenv("FORGE_LAB_CHECK", "never")
    tolerance = 0.01 if REAL else 0  # a real card's sums vary
    assert found == pytest.approx(train(TRAINED[kind]()), rel=tolerance, abs=0)
    assert found == pytest.approx(remembered, rel=tolerance, abs=0)
    assert (REAL or checks() == made) and not warned()


@pytest.mark.parametrize("kind", TRAINED)
@pytest.mark.parametrize("fault", [values_from_other_rows, wrong_gradient_of_the_keys])
def test_training_leaves_wrong_attention_behind(pretend, train, warned, monkeypatch, kind, fault):
    with monkeypatch.context() as unchecked:
        unchecked.setenv("FORGE_LAB_CHECK", "never")
        expected = train(TRAINED[kind]())
    pretend.attention_faults.append(fault)
    assert train(TRAINED[kind]()) == pytest.approx(expected, rel=ROUNDING)
    [line] = warned()
    assert line.startswith(
        "Turned off memory-efficient attention:" if kind == "blocks" else "Turned off flash"
    )


def test_smollm2_gets_its_loss_under_aotritons_fault_without_the_fix(pretend, hub, monkeypatch, warned):
    model, tokenizer = load_model(hub("HuggingFaceTB/SmolLM2-135M", ["*.json", "*.txt", "*.safetensors"]))
    ids = tokenizer.encode_prompt(Path(os.__file__).read_text()[3000:5000])[:128]

    def loss():
        return -Scorer(model, tokenizer).likelihoods([continuation_row(ids[:1], ids[1:])])[0].log_prob / 127

    monkeypatch.setenv("FORGE_LAB_CHECK", "never")
    right = loss()
    monkeypatch.setattr(attention, "equal_strides", lambda k, v: (k, v))
    assert loss() > right + 1
    monkeypatch.delenv("FORGE_LAB_CHECK")
    assert loss() == pytest.approx(right, abs=0.02) and len(warned()) == 1


def test_training_survives_aotritons_fault_without_the_fix(pretend, train, warned, monkeypatch):
    expected = train(TRAINED["new"]())
    monkeypatch.setenv("FORGE_LAB_CHECK", "always")
    as_in_a_new_process()
    monkeypatch.setattr(attention, "equal_strides", lambda k, v: (k, v))
    assert (
        train(TRAINED["new"]()) == pytest.approx(expected, rel=ROUNDING) and pretend.counts["unequal strides"]
    )
    assert [line.partition(":")[0] for line in warned()] == [f"Turned off {FUSED}"]


@pytest.mark.parametrize("kind", DECODED)
@pytest.mark.parametrize("fault", [None, values_from_other_rows, first_rows_mask_for_all])
def test_decoding_leaves_wrong_attention_behind(pretend, warned, checks, monkeypatch, kind, fault):
    model = DECODED[kind]().to("cuda", torch.bfloat16)
    with monkeypatch.context() as unchecked:
        unchecked.setenv("FORGE_LAB_CHECK", "never")
        expected = tokens(model)
    pretend.attention_faults += [fault] if fault else []
    assert tokens(model) == tokens(model) == expected
    assert len(checks()) == 1 and len(warned()) == bool(fault)
    assert fault is not first_rows_mask_for_all or checks()[0]["off"] == ["memory-efficient attention"]


def faulty_compile(function, **_):
    """A compiler whose code is wrong in the backward pass of a layer, or in a layer that decodes."""

    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        return (
            1.3 * result - 0.3 * result.detach()
            if result.requires_grad
            else result + 0.04 * result.roll(1, -1)
        )

    return call


@pytest.mark.parametrize("kind", ["new", "lora"])
def test_wrong_compiled_code_is_turned_off_alone_and_that_is_remembered(
    pretend, train, warned, checks, monkeypatch, kind
):
    expected = train(TRAINED[kind](), compile=False)
    monkeypatch.setattr(torch, "compile", faulty_compile)
    for _ in range(2):
        as_in_a_new_process()
        assert train(TRAINED[kind]()) == pytest.approx(expected, rel=1e-3)
    assert [line.partition(":")[0] for line in warned()] == ["Turned off compiling"] * 2
    assert not pretend.counts["math attention"]  # which would need far more memory than the job
    assert offs_of_steps(checks) == [[], ["compiling"]]


def test_a_compiler_that_fails_is_tried_again_in_the_next_process(
    pretend, train, warned, checks, monkeypatch
):
    def broken(*_, **__):
        raise RuntimeError("no C compiler")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", lambda *_, **__: broken)
        train(ours())
    as_in_a_new_process()
    train(ours())
    [line] = warned()
    assert line.startswith("Turned off compiling") and "no C compiler" in line
    assert offs_of_steps(checks) == [["compiling"], []]


def test_small_errors_of_compiled_decoding_add_up_and_are_noticed(pretend, warned, monkeypatch):
    model = roughened(ours(num_hidden_layers=6), 0.02).to("cuda")
    monkeypatch.setattr(torch, "compile", faulty_compile)
    assert tokens(model, compile=True) == tokens(model) == tokens(model, graph=False)
    assert [line.partition(":")[0] for line in warned()] == ["Turned off compiling"]


def test_a_graph_that_is_right_only_once_is_turned_off(pretend, warned, monkeypatch):
    replay = pretend_gpu.Graph.replay

    def once(graph):
        replay(graph)
        graph.calls = []

    monkeypatch.setattr(pretend_gpu.Graph, "replay", once)
    model = DECODED["dense"]().to("cuda")
    assert tokens(model) == tokens(model, graph=False)
    assert [line.partition(":")[0] for line in warned()] == ["Turned off graphs"]


def test_a_kernel_that_its_own_check_missed_is_turned_off(pretend, warned, monkeypatch):
    model = DECODED["dense"]().to("cuda")
    expected = tokens(model)
    monkeypatch.setattr(switch, "chosen", ("swiglu",))
    monkeypatch.setattr(swiglu, "kernel", lambda gate, up: swiglu.reference(up, gate))
    assert tokens(model) == expected
    assert [line.partition(":")[0] for line in warned()] == ["Turned off the Triton kernels"]


@pytest.mark.parametrize("broken", ["matmul", "every attention back end"])
def test_a_job_stops_before_its_first_step_if_nothing_agrees(pretend, train, tmp_path, monkeypatch, broken):
    if broken == "matmul":
        product = arithmetic.product
        monkeypatch.setattr(
            arithmetic, "product", lambda *call: y.roll(1, -1) if (y := product(*call)).itemsize == 2 else y
        )
    else:
        attend = F.scaled_dot_product_attention
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: attend(*a, **k).flip(-1))
    for job in (lambda: train(ours()), lambda: tokens(ours().to("cuda", torch.bfloat16))):
        with pytest.raises(ForgeError, match=r"does not agree with plain fp32.*doctor --full"):
            job()
    assert not list(tmp_path.rglob("checkpoints/*")) and not list(tmp_path.rglob("checks/*"))
    assert torch.backends.cuda.flash_sdp_enabled()


class Odd(nn.Module):
    """A researcher's model that takes one length, mixes its rows, and counts its passes."""

    def __init__(self, noise=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(400, 16), nn.Linear(16, 400)
        self.places, self.norm = nn.Parameter(torch.zeros(160, 16)), nn.BatchNorm1d(16)
        self.passes, self.noise, self.seen, self.total = 0, noise, [], torch.zeros(())

    def forward(self, ids):
        self.passes += self.training
        self.total += self.training
        self.seen += [1] * self.training
        x = self.norm((self.table(ids) + self.places).mT).mT
        return self.head(F.dropout(x, self.noise) if self.training and self.noise else x)


@pytest.mark.parametrize("noise", [0, 0.5])
def test_an_odd_model_raises_no_alarm_and_keeps_its_state(pretend, shards, tmp_path, checks, warned, noise):
    model, data = Odd(noise), next_token_data(shards, 160, seed=0)
    chosen = {"max_steps": 2, "batch_size": 4, "grad_accum": 1, "val_examples": 2, "num_workers": 0}
    fit(model, data, TrainSettings(run_dir=tmp_path / "run", **chosen))
    assert all(check["detail"].endswith("%") for check in checks()) and len(checks()) == 2 and not warned()
    assert model.passes == model.norm.num_batches_tracked == model.total == len(model.seen) == 2


class Layered(nn.Module):
    """Each layer reads the outputs of all earlier ones from a list that it extends, so it cannot be recomputed."""

    class Layer(nn.Linear):
        def forward(self, outputs):
            outputs.append(super().forward(outputs[-1] * sum(outputs)).tanh())

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(400, 16), nn.Linear(16, 400)
        self.layers = nn.ModuleList(self.Layer(16, 16) for _ in range(3))

    def forward(self, ids):
        outputs = [self.table(ids)]
        for layer in self.layers:
            layer(outputs)
        return self.head(outputs[-1])


def test_layers_with_side_effects_raise_no_alarm(pretend, train, warned, checks):
    train(Layered())
    assert offs_of_steps(checks) == [[]] and not warned()


@pytest.mark.parametrize("seed", range(6))
def test_experts_that_rounding_flips_raise_no_alarm(pretend, train, warned, seed):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(**SHAPE, num_key_value_heads=2, experts_implementation="eager")
    model = roughened(transformers.MixtralForCausalLM(config), 0.1)
    train(model, max_steps=1)
    tokens(CausalModel(model.to(torch.bfloat16)))
    assert not warned()


def test_a_gradient_that_overflows_fp16_is_scaled_down(pretend, warned, checks, monkeypatch):
    model = ours()
    model.model.norm.weight.data[0], model.lm_head.weight.data[:, 0] = 1.2e4, 0
    engine = Engine(CrossEntropy(model), TrainSettings(), Accelerator(pretend_gpu.GPU, torch.float16, False))
    engine.scaler = SimpleNamespace(is_enabled=lambda: True)  # torch's own turns itself off without a card
    batch = Batch(dict.fromkeys(("input_ids", "targets"), torch.full((2, 64), 5)), 128)
    check = partial(engine.checks.before_step, engine, list(batch.split(2, pretend_gpu.GPU)), False)
    with monkeypatch.context() as patch, pytest.raises(ForgeError, match="gradient of lm_head: not finite"):
        patch.setattr("forge_lab.training.checks.FP16_SCALES", (1.0,))
        check()
    check()
    assert offs_of_steps(checks) == [None, []] and not warned()


def test_a_table_that_a_layer_builds_on_first_use_is_not_left_in_fp32(pretend, warned):
    class WithTable(SwiGLU):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
            return super().forward(x) @ self.table

    model = ours().to("cuda", torch.bfloat16)
    expected = tokens(model)
    model.model.layers[0].mlp.__class__ = WithTable
    assert tokens(model, compile=True) == expected and not warned()


def test_weights_that_hide_attention_vouch_for_no_others(pretend, warned, checks):
    pretend.attention_faults.append(values_from_other_rows)
    early, later = ours().to("cuda"), ours().to("cuda")
    for layer in early.model.layers:
        layer.self_attn.o_proj.weight.data *= 1e-3
    for _ in range(2):
        as_in_a_new_process()
        tokens(early)
    assert len(checks()) == 1 and not warned()
    tokens(later)
    assert [line.partition(":")[0] for line in warned()] == ["Turned off memory-efficient attention"]


def test_a_model_that_cannot_be_checked_runs_and_one_line_says_so(pretend, warned):
    model = ours().to("cuda")
    model.model.norm.register_forward_hook(lambda _, __, y: y + 0 * torch.rand_like(y))
    assert tokens(model, graph=False) == tokens(model, graph=False)
    assert warned() == ["On this GPU, decoding could not be checked against fp32 (it draws random numbers)."]


def test_a_diverged_model_proves_nothing_about_the_next(pretend, shards, checks):
    model, data = ours(), next_token_data(shards, 64, seed=0)
    model.lm_head.weight.data.fill_(torch.nan)
    validation_loss(model, data, TrainSettings(val_examples=2))
    assert not checks()
    validation_loss(ours(), data, TrainSettings(val_examples=2))
    assert len(checks()) == 1


def test_an_outcome_holds_for_one_card_version_and_shape(pretend, checks, monkeypatch, tmp_path):
    def runs_a_check(model=None):
        before = len(checks())
        as_in_a_new_process()
        tokens(roughened(model or ours(), 0.1).to("cuda"))
        return len(checks()) > before

    assert runs_a_check() and not runs_a_check(ours(seed=1))
    assert runs_a_check(ours(num_key_value_heads=2))
    for path in tmp_path.glob("cache/forge_lab/checks/*.json"):
        path.write_text('{"off": 3}')
    assert runs_a_check()
    monkeypatch.setattr(torch.cuda.get_device_properties(), "name", "AMD Instinct MI325X")
    assert runs_a_check()
    monkeypatch.setattr(fallback, "_versions", lambda: "another torch")
    assert runs_a_check() and not runs_a_check()


def test_the_reference_is_fp32_and_never_copies_a_large_weight(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr(reference, "WIDENED_AT_ONCE", 1000)
    objective, ids = lora().eval(), torch.arange(8)[None]
    trained = [weight for weight in objective.parameters() if weight.requires_grad]
    with Largest() as largest, reference.plain_fp32(ids.device):
        found = torch.autograd.grad(objective(ids, ids), trained)
    assert largest.size == 8 * 400  # the logits. The head and the embedding have 32 * 400 weights
    torch.testing.assert_close(
        found, torch.autograd.grad(objective.float()(ids, ids), trained), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("kind", ["new", "lora", "diffusion"])
def test_the_check_takes_less_memory_than_the_leanest_job(fresh_checks, checks, monkeypatch, kind):
    """On the CPU, whose profiler counts every allocation."""
    monkeypatch.setattr(fallback, "DEVICE_TYPES", {"cpu"})
    cpu, rows, examples = torch.device("cpu"), 1, SyntheticExamples(400, 1024, [0])
    if kind == "diffusion":  # whose reference needs a whole row
        rows, examples = 4, MaskedExamples(examples, 399, 0)
    batch, model = make_batch(examples, range(rows)), (DECODED | TRAINED)[kind]()
    settings = TrainSettings(batch_size=rows, grad_accum=1, grad_checkpoint=True)
    engine = Engine(as_objective(model), settings, Accelerator(cpu, torch.bfloat16, False))
    peak = partial(peak_bytes, cpu)
    checking = peak(lambda: engine.checks.before_step(engine, list(batch.split(rows, cpu)), False))
    assert checking < peak(lambda: [engine.update(batch, 0.01) for _ in range(2)]) and len(checks()) == 1


def test_the_check_runs_the_jobs_own_compiled_code(train, fresh_checks, checks, monkeypatch):
    """On the CPU, where the compiler really traces."""
    traced, compile = [], torch.compile
    backend = lambda graph, _: traced.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(
        torch, "compile", lambda function, **named: compile(function, backend=backend, **named)
    )
    counts = []
    for checked in ({"cuda"}, {"cpu"}):
        monkeypatch.setattr(fallback, "DEVICE_TYPES", checked)
        torch.compiler.reset()
        traced.clear()
        for kind in ("new", "lora"):
            train(TRAINED[kind]().float(), compile=True, device="cpu")
        counts.append(len(traced))
    assert counts[0] == counts[1] > 0 and offs_of_steps(checks) == [[], []]


def test_ranks_check_together(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job = torchrun(Path(__file__).with_name("two_ranks.py"), shards.path, tmp_path)
    output = job.communicate(timeout=900)[0]
    assert job.returncode == 0, output
