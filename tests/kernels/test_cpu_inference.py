"""The CPU's inference kernels against PyTorch, the tape that replays them, and weights that are held in bf16."""

import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from tiny_families import roughened

import forge_lab as fl
from forge_lab import kernels
from forge_lab.decoding import denoise, generate
from forge_lab.decoding.checks import last_logits
from forge_lab.errors import warn_once
from forge_lab.kernels import attention, cpu, norm, rope, swiglu
from forge_lab.kernels.narrow import NarrowWeight
from forge_lab.kernels.ternary import pack_codes, packed_products
from forge_lab.models import Transformer, transformer
from forge_lab.models.ternary import pack, ternarize
from forge_lab.settings import GenerateSettings

from support import output_and_slow_imports, small_model

SETTINGS = GenerateSettings(gen_length=10)
IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(cpu, "SHARED_WORK", 1)
    torch.set_num_threads(request.param)
    yield
    assert torch.get_num_threads() == request.param
    torch.set_num_threads(before)


def recorded(kernel, function, *inputs):
    """Return `function(*inputs)`, which must launch this kernel."""
    with cpu.fusing(), cpu.Tape() as tape:
        result = function(*inputs)
    assert kernel in [getattr(getattr(call, "func", None), "__name__", None) for call in tape.calls]
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 16, 1), (2, 48, 7), (7, 64, 263), (70, 4096, 9)], ids=str)
def test_values_of_a_product_which_no_other_row_changes(threads, dtype, shape):
    rows, width, outputs = shape
    x, weight = torch.randn(rows, width), torch.randn(outputs, width).to(dtype)
    found = cpu.linear(x, weight)
    torch.testing.assert_close(found, (x.double() @ weight.double().T).float(), atol=1e-4, rtol=1e-5)
    assert torch.equal(found, torch.cat([cpu.linear(row, weight) for row in x.split(1)]))


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 256, 64), (5, 129, 132), (40, 2080, 12)], ids=str)
def test_values_of_a_packed_product_are_pytorchs_to_the_bit(threads, shape):
    rows, width, outputs = shape
    x, layer = (
        torch.randn(rows + 3, width),
        (pack_codes(torch.randint(-1, 2, (outputs, width))), torch.rand(1)),
    )
    x[-1], x[-2, 0], x[-3, -1] = 0, torch.nan, -torch.inf
    with kernels.using():
        [expected] = packed_products(x, [layer])
    found = cpu.packed_linear(x, *layer)
    assert (
        torch.equal(found[:-3], expected[:-3]) and not found[-1].any() and not found[-3:-1].isfinite().any()
    )


def test_values_of_the_widest_packed_product_do_not_overflow():
    x, packed = torch.ones(1, cpu.WIDEST_PACKED), pack_codes(torch.ones(4, cpu.WIDEST_PACKED))
    assert cpu.packed_linear(x, packed, torch.ones(1)).tolist() == [[cpu.WIDEST_PACKED] * 4]


def test_values_of_the_elementwise_kernels():
    x, other, weight = torch.randn(2, 3, 37) * 30, torch.randn(2, 3, 37), torch.randn(37)
    x[0, 0, :3] = torch.tensor([-200, 200, torch.nan])
    found = recorded("rms_norm", norm.add_rms_norm, x, other, weight, 1e-5)
    torch.testing.assert_close(found, norm.reference(x, other, weight, 1e-5), equal_nan=True)
    found = recorded("swiglu", swiglu.swiglu, x, other)
    torch.testing.assert_close(found, swiglu.reference(x, other), equal_nan=True)
    inputs = torch.randn(2, 3, 4, 18).transpose(1, 2), *torch.randn(2, 1, 1, 3, 9)
    torch.testing.assert_close(recorded("rope", rope.rope, *inputs), rope.reference(*inputs))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 1, 1, 16), (2, 6, 5, 43, 48), (3, 2, 1, 7, 64)], ids=str)
def test_values_of_attention(threads, masked, shape):
    batch, heads, tokens, keys, width = shape
    q = 4 * torch.randn(batch, tokens, heads, width).transpose(1, 2)
    k, v = torch.randn(2, batch, max(heads // 3, 1), keys + 5, width)[:, :, :, :keys]
    mask = (torch.rand(batch, 1, tokens, keys) < 0.5).index_fill(3, torch.tensor(keys // 2), True)
    inputs = q, k, v, mask if masked else None
    found = recorded("attention", attention.cached_attention, *inputs)
    torch.testing.assert_close(found, attention.reference(*inputs), atol=2e-5, rtol=1e-5)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are x86's instructions")
def test_the_same_values_with_avx2_alone(tmp_path):
    features = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_values", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=os.environ | features, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_position_outside_the_cache_is_refused():
    with cpu.fusing(), pytest.raises(IndexError):
        cpu.write_at(torch.ones(1, 1, 1, 16), torch.tensor([[4]]), torch.zeros(1, 1, 4, 16))


def test_a_tape_replays_views_edits_and_new_tensors():
    weight, bias = torch.randn(5, 16), torch.randn(5)

    def function(x):
        y = F.linear(x.T.contiguous(), weight, bias)
        y[0] = 1
        y *= 2
        F.relu(y[1], inplace=True)
        return torch.zeros(3, 5).add_(y) + y.max(1).values[:, None]

    first, second = torch.randn(2, 16, 3)
    output, replay = cpu.record(function, [first])
    torch.testing.assert_close(output, function(first))
    torch.testing.assert_close(replay(second), function(second))


@pytest.mark.parametrize("read", [lambda x: x if x.sum() > 0 else -x, lambda x: x * x.tolist()[0]])
def test_code_that_reads_a_value_is_not_replayed(read):
    assert cpu.record(read, [torch.ones(2)])[1] is None


def lively(**changes):
    shape = {"hidden_size": 64, "num_key_value_heads": 2, "tie_word_embeddings": False}
    return roughened(small_model(**shape | changes)).eval()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qkv_bias": True, "qk_norm": True, "head_size": 32},
        {"sliding_window": 4, "hidden_act": "relu2"},
        {"hidden_size": 40},  # too odd for the kernels
        {"mask_token_id": 2},
        {"mask_token_id": 2, "block_size": 4},
    ],
    ids=str,
)
def test_replayed_passes_give_the_logits_of_forward(monkeypatch, changes):
    replays, record = [], cpu.record
    monkeypatch.setattr(cpu, "record", lambda *given: replays.append(found := record(*given)) or found)
    model, rows = lively(**changes), [list(range(5, 25)), list(range(30, 42))]
    chosen = SETTINGS.replace(cache="dual") if changes == {"mask_token_id": 2} else SETTINGS
    with torch.inference_mode():
        expected = torch.cat([model(torch.tensor([row]))[:, -4:] for row in rows])
        torch.testing.assert_close(last_logits(model, rows, 4, chosen), expected, atol=1e-4, rtol=1e-4)
    assert replays and all(replay for _, replay in replays)
    if model.is_diffusion:
        taped, eager = (denoise(model, rows, chosen.replace(graph=on)) for on in (True, False))
        assert [row.tokens for row in taped] == [row.tokens for row in eager]


def test_an_edit_to_the_transformers_code_is_followed_at_once(monkeypatch):
    model = lively()
    before = generate(model, [5, 6], SETTINGS)
    monkeypatch.setattr(transformer, "swiglu", lambda gate, up: gate.tanh() * up)
    assert (
        before != generate(model, [5, 6], SETTINGS) == generate(model, [5, 6], SETTINGS.replace(cache="none"))
    )


def test_without_numba_pytorch_gives_the_same_tokens(monkeypatch, caplog, published):
    models = [pack(ternarize(lively())), fl.load(published, device="cpu").model]
    expected = [generate(model, [5, 6], SETTINGS) for model in models]
    monkeypatch.setitem(sys.modules, "forge_lab.kernels.cpu_numba", None)
    monkeypatch.delattr(kernels, "cpu_numba")
    warn_once.cache_clear()
    cpu.compiled.cache_clear()
    try:
        assert [generate(model, [5, 6], SETTINGS) for model in models] == expected
    finally:
        cpu.compiled.cache_clear()
    assert caplog.text.count("The CPU kernels do not work here") == 1


@pytest.fixture
def published(tmp_path):
    lively(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "published")
    return tmp_path / "published"


def test_bf16_weights_stay_narrow_through_decoding_and_scoring(published):
    from forge_lab.evaluation import Scorer, continuation_row

    llm, wide = fl.load(published, device="cpu"), Transformer.from_pretrained(published)
    assert llm.complete([5, 6], gen_length=10).tokens == generate(wide, [5, 6], SETTINGS).tokens
    rows = [continuation_row([5, 6, 7, 8], [n, 9]) for n in range(4)]
    found, expected = ([score for score, _ in Scorer(m, None).likelihoods(rows)] for m in (llm.model, wide))
    assert found == pytest.approx(expected, abs=1e-4) and repr(llm)
    matrices = [weight for weight in llm.model.parameters() if weight.ndim == 2]
    assert {(type(weight), weight.dtype) for weight in matrices} == {(NarrowWeight, torch.float32)}


def train(model, _):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    model(IDS, IDS).backward()
    optimizer.step()


def nudge(model, _):
    with torch.no_grad():
        for weight in model.parameters():
            weight += 1e-5  # bf16 would round this away


def save(model, folder):
    model.save_pretrained(folder)
    return Transformer.from_pretrained(folder)


@pytest.mark.parametrize(
    "use",
    [
        train,
        nudge,
        save,
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, _: model.double(),
        lambda model, _: ternarize(model),
        lambda model, _: model.add_tokens([400]),
        lambda model, _: setattr(model.lm_head.weight, "data", torch.ones(400, 64)),
        lambda model, _: model.load_state_dict(lively(tie_word_embeddings=True).state_dict()) and None,
        lambda model, _: torch.compile(model, backend="eager")(IDS).sum().backward(),
        lambda model, _: torch.autocast("cpu")(generate)(model, [5], SETTINGS) and train(model, _),
    ],
)
def test_any_other_use_finds_an_ordinary_fp32_model(published, tmp_path, use):
    results = []
    for model in (fl.load(published, device="cpu").model, Transformer.from_pretrained(published)):
        generate(model, [5], SETTINGS)
        model = use(model, tmp_path / "out") or model
        results.append((model.state_dict(), [weight.grad for weight in model.parameters()]))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_narrow_weight_is_refused_as_another_tensors_data(published):
    weight, other = fl.load(published, device="cpu").model.lm_head.weight, torch.nn.Parameter(torch.zeros(1))
    with pytest.raises(RuntimeError, match="held in bf16"):
        other.data = weight
    other.data = weight.data
    assert torch.equal(other, Transformer.from_pretrained(published).lm_head.weight)


def per_sample_gradients(model):
    def total(weights):
        return torch.func.functional_call(model, weights, (IDS,)).sum()

    return torch.func.grad(total)(dict(model.named_parameters()))


@pytest.mark.parametrize(
    "read",
    [
        per_sample_gradients,
        lambda model: torch.no_grad()(torch.vmap(model))(IDS[None]),
        lambda model: torch.vmap(torch.sum)(model.lm_head.weight),
        lambda model: torch.tensor(model.lm_head.weight),
        lambda model: torch.as_tensor(model.lm_head.weight, dtype=torch.float64),
        lambda model: torch.nn.Parameter(model.lm_head.weight),
        lambda model: torch.nn.Embedding.from_pretrained(model.lm_head.weight)(IDS),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:There is a performance drop")
def test_calls_that_go_round_torch_function_get_the_values(published, read):
    found = read(fl.load(published, device="cpu").model)
    torch.testing.assert_close(found, read(Transformer.from_pretrained(published)), atol=1e-4, rtol=1e-4)


def test_a_global_hook_and_a_swapped_function_see_every_token():
    model, seen = lively(), []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        generate(model, [5] * 9, SETTINGS)
    model.model.layers[0].mlp.act_fn = lambda x: seen.append("called") or F.silu(x)
    generate(model, [5] * 9, SETTINGS)
    assert seen.count(model.model) == seen.count("called") == 10


def test_a_short_job_from_the_shell_loads_no_compiler(tmp_path):
    lively().save_pretrained(tmp_path)
    lines = output_and_slow_imports("generate", tmp_path, "--prompt_ids", "5,6", "--device", "cpu")
    assert lines[1:] == ["set()"]
