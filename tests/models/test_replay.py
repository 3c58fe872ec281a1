"""Decoding from graphs, on the real GPU or the pretend one."""

import gc
import itertools
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from forge_lab import ForgeError, kernels
from forge_lab.decoding import (
    PrefixCache,
    denoise,
    generate,
    generate_batch,
    graphs,
    release_graphs,
    stream,
)
from forge_lab.decoding.passes import Steps
from forge_lab.errors import warn_once
from forge_lab.kernels import timing
from forge_lab.models import Transformer
from forge_lab.models.ternary import pack, ternarize
from forge_lab.models.transformer import Attention, SwiGLU
from forge_lab.settings import GenerateSettings

import pretend_gpu
from support import small_model

pytestmark = pytest.mark.gpu
REAL = torch.cuda.is_available()
SETTINGS = GenerateSettings(gen_length=12, temperature=1)


@pytest.fixture
def device():
    return "cuda"


@pytest.fixture
def captures(monkeypatch):
    """The job's own captures. Those of the check against fp32 are tested in tests/gpu."""
    made, capture = [], graphs.capture
    monkeypatch.setenv("FORGE_LAB_CHECK", "never")
    monkeypatch.setattr(graphs.Replayed, "failed", False)
    monkeypatch.setattr(graphs, "_compiles", {})
    graphs._passes.clear()
    warn_once.cache_clear()
    monkeypatch.setattr(graphs, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    yield made
    assert not graphs.Replayed.failed


def lively(device, num_hidden_layers=1, **changes):
    model = small_model(
        num_key_value_heads=2, tie_word_embeddings=False, num_hidden_layers=num_hidden_layers, **changes
    )
    for weight in model.parameters():
        weight.data *= 15 if weight.ndim > 1 else 1
        if weight.ndim == 1:
            weight.data += torch.linspace(-0.5, 0.5, len(weight))
    return model.to(device)


def same(model, prompt, **options):
    replayed, eager = (generate(model, prompt, SETTINGS.replace(graph=on), **options) for on in (True, False))
    assert replayed == eager
    return replayed


@pytest.mark.parametrize("packed", [False, True])
def test_one_graph_writes_every_text_as_ordinary_passes_do(device, captures, packed):
    model = pack(ternarize(lively(device), sub_norms=True)) if packed else lively(device)
    tokens = same(model, [5, 6, 7, 8, 9]).tokens
    assert same(model, [9]).finish_reason == "gen_length"
    assert same(model, [3] * 25).finish_reason == "context"
    for end in (0, 7, 8, 11):
        assert same(model, [5, 6, 7, 8, 9], end_ids=[tokens[end]]).finish_reason == "end"
    assert len(captures) == 1


FAMILIES = {
    "llama": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True, "head_size": 16},
    "mistral": {"sliding_window": 4},
    "bitnet": {"hidden_act": "relu2"},
    "llada": {"mask_token_id": 2, "qkv_bias": True},
}
PROMPTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13]]


def of_family(device, family):
    model = lively(device, num_hidden_layers=3, **FAMILIES[family])
    return pack(ternarize(model, sub_norms=True)) if family == "bitnet" else model


def tokens_of(model, prompts=PROMPTS, **changes):
    cache = {"cache": "dual", "block_length": 6} if model.config.bidirectional else {}
    return [result.tokens for result in generate_batch(model, prompts, SETTINGS.replace(**cache | changes))]


@pytest.fixture
def traced(request, monkeypatch):
    """The graphs that the compiler is given. The pretend GPU only traces them."""
    seen = []

    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("inductor" if REAL else "eager")(graph, inputs)

    def reset():
        graphs._compiler.cache_clear()
        torch.compiler.reset()

    compiler = partial(torch.compile, backend=backend)
    monkeypatch.setattr(
        torch,
        "compile",
        compiler if REAL else pretend_gpu.tracing(request.getfixturevalue("pretend"), backend),
    )
    reset()
    yield seen
    reset()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replayed_batch_with_joined_projections_gives_each_prompts_tokens(device, captures, family):
    model = of_family(device, family)
    alone = [tokens_of(model, [prompt], graph=False)[0] for prompt in PROMPTS]
    assert tokens_of(model) == alone and captures
    attention, mlp = model.model.layers[2].self_attn, model.model.layers[2].mlp
    for parts in ((attention.q_proj, attention.k_proj, attention.v_proj), (mlp.gate_proj, mlp.up_proj)):
        assert len({part.weight.untyped_storage().data_ptr() for part in parts}) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_one_compiled_layer_serves_all_layers_and_cache_lengths(
    device, captures, traced, family, monkeypatch
):
    monkeypatch.setattr("forge_lab.decoding.passes.CACHE_UNIT", 1)
    model = of_family(device, family)
    expected = tokens_of(model)
    assert not traced  # a short call does not compile
    found = tokens_of(model, compile=True)
    assert found == expected or (REAL and family == "bitnet")  # compiled, int8 levels may round otherwise
    tokens_of(model, [prompt + [3] * 4 for prompt in PROMPTS])
    assert len(traced) == 1 and list(graphs._compiles.values()) == [True]


@pytest.mark.parametrize("fault", [lambda x: 2 * x, divmod])
def test_a_compiled_layer_that_is_wrong_or_fails_is_not_used(device, captures, monkeypatch, caplog, fault):
    monkeypatch.setattr(graphs, "_compiler", lambda: lambda layer, *inputs: fault(layer(*inputs)))
    model = lively(device)
    assert tokens_of(model, compile=True) == tokens_of(model, compile=True) == tokens_of(model, graph=False)
    assert caplog.text.count("without compiled layers") == 1 and captures


def test_many_short_calls_add_up_to_compiling(device, captures, traced, monkeypatch):
    monkeypatch.setattr(graphs, "COMPILE_AFTER", 100)
    model = lively(device)
    same(model, [5])
    assert not traced
    for _ in range(20):
        same(model, [5])
    assert len(traced) == 1


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_compile_false_holds_for_every_kind_of_diffusion_pass(device, captures, traced, monkeypatch, cache):
    monkeypatch.setattr(graphs, "COMPILE_AFTER", 1)
    settings = GenerateSettings(gen_length=16, block_length=2, cache=cache, compile=False)
    denoise(lively(device, mask_token_id=2), [[5, 6]], settings)
    assert not traced


def test_joining_copies_nothing_and_leaves_a_model_that_trains_and_saves(device, captures, tmp_path):
    model = lively(device, qkv_bias=True)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    same(model, [5])
    addresses = [weight.data_ptr() for weight in model.parameters()]
    release_graphs()
    same(model, [5])
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    assert not any(hasattr(module, "joined_weights") for module in model.modules())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(Transformer.from_pretrained(tmp_path, device=device).state_dict(), before)
    model(torch.tensor([[5, 6]], device=device)).square().sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    same(model, [5])


def test_a_kept_graph_holds_no_weights(device, captures, monkeypatch):
    if not REAL:  # a pretend graph holds tensors, where a real one holds addresses
        monkeypatch.setattr(graphs, "capture", lambda *_: None)
    same(model := lively(device), [5])
    storage = StorageWeakRef(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    model.double()
    assert model in graphs._kept and storage.expired()


def test_weights_stay_put_while_a_model_trains_or_shares_them(device, captures):
    training, sharing = lively(device), lively(device)
    training(torch.tensor([[5, 6]], device=device)).sum().backward()
    attention, mlp = sharing.model.layers[0].self_attn, sharing.model.layers[0].mlp
    attention.v_proj.weight, mlp.up_proj.weight = attention.k_proj.weight, mlp.gate_proj.weight
    for model in (training, sharing):
        addresses = [weight.data_ptr() for weight in model.parameters()]
        same(model, [5])
        assert addresses == [weight.data_ptr() for weight in model.parameters()]


class Own(SwiGLU):
    """A researcher's layer, which passes its output through `extra`."""

    def forward(self, x):
        return self.extra(self, super().forward(x))


def count_calls(layer, y):
    layer.calls += 1
    return y


@pytest.mark.parametrize("extra", [lambda _, y: y if y.sum() > 0 else -y, count_calls])
@pytest.mark.parametrize("changes", [{}, {"mask_token_id": 2}], ids=["causal", "diffusion"])
def test_a_researchers_layer_is_not_replayed_and_one_line_says_so(device, captures, caplog, changes, extra):
    model = lively(device, **changes)
    layer = model.model.layers[0].mlp
    layer.__class__, layer.extra, layer.calls = Own, extra, 0
    assert tokens_of(model) == tokens_of(model) == tokens_of(model, graph=False)
    [line] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert not captures and "Own" in line and "set compile to true" in line


def test_a_researchers_layer_is_compiled_and_replayed_on_request(device, captures, traced):
    model = lively(device)
    model.model.layers[0].mlp.__class__, model.model.layers[0].mlp.extra = Own, lambda _, y: y.tanh()
    assert tokens_of(model, compile=True) == tokens_of(model, graph=False)
    assert len(traced) == 1 and "tanh" in traced[0].code and captures


def test_attention_that_ignores_the_mask_is_neither_batched_nor_replayed(device, captures, caplog):
    class Unmasked(Attention):
        def forward(self, x, layout, cache):
            return super().forward(x, layout._replace(mask=None), cache)

    model = lively(device)
    expected = tokens_of(model, graph=False)
    model.model.layers[0].self_attn.__class__ = Unmasked
    assert tokens_of(model, compile=True) == expected and not captures
    assert caplog.text.count("With Unmasked, a batch or a cache") == 1


def test_a_conversation_keeps_its_cache_and_its_graph(device, captures, shards):
    model, cache, prompt = lively(device), PrefixCache(), [5]
    for reused in (0, 7, 15):
        chosen = SETTINGS.replace(gen_length=7)
        tokens = stream(model, prompt, chosen, len, tokenizer=shards.tokenizer, cache=cache).tokens
        assert (
            cache.reused == reused and tokens == generate(model, prompt, chosen.replace(graph=False)).tokens
        )
        prompt = [*prompt, *tokens, 9]
    assert len(captures) == 1


@pytest.mark.parametrize("cache", ["none", "prefix", "dual"])
def test_diffusion_finds_its_end_late_but_reports_it_exactly(device, captures, cache):
    model, settings = (
        lively(device, mask_token_id=2),
        SETTINGS.replace(gen_length=24, block_length=5, cache=cache),
    )
    replayed, eager = (
        [
            (row.tokens, row.decided_at, row.forward_passes, row.finish_reason)
            for row in denoise(model, PROMPTS, settings.replace(graph=on), end_ids=range(60))
        ]
        for on in (True, False)
    )
    assert replayed == eager and "end" in [row[-1] for row in eager]


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("rule", "shapes"), [({}, 2), ({"threshold": 0.2, "open_blocks": 3, "open_at": 0}, 1)]
)
def test_a_block_models_graphs_serve_prompts_of_any_length(device, captures, shifted, rule, shapes):
    model = lively(device, mask_token_id=2, block_size=3, shifted_logits=shifted, num_hidden_layers=2)
    settings = SETTINGS.replace(gen_length=99, **rule)
    for prompts, end_ids in (([[5] * 3, [6] * 6, [7] * 3], ()), ([[4], [5] * 11, [6, 2, 7]], range(60))):
        replayed, eager = (
            [(row.tokens, row.decided_at) for row in denoise(model, prompts, chosen, end_ids=end_ids)]
            for chosen in (settings, settings.replace(graph=False, cache="none"))
        )
        assert replayed == eager and shapes <= len(captures) <= 2


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__")
        return function(*args, **kwargs or {})


def test_the_diffusion_sampler_chooses_on_the_device(device, captures):
    model, settings = lively(device, mask_token_id=2), SETTINGS.replace(gen_length=24, top_p=0.9)
    denoise(model, [[5]], settings)
    with Reads() as seen:
        denoise(model, [[5]], settings)
    assert seen.count == 24 // 8 + 2  # the canvas every eighth pass, and the two lists of the history


@pytest.mark.parametrize(("end_ids", "reads"), [((), 1), ([400], 2)])
def test_tokens_stay_on_the_device(device, captures, end_ids, reads):
    same(model := lively(device), [5])
    with Reads() as seen:
        generate(model, [5], SETTINGS, end_ids=end_ids)
    assert seen.count == reads


def test_a_step_never_reads_a_value_from_the_device(monkeypatch):
    monkeypatch.setattr(graphs, "replays", lambda *_: True)
    steps, ids = Steps(lively("meta"), 1, 16, SETTINGS), torch.zeros(1, 3, dtype=torch.int64, device="meta")
    assert steps.begin([[0] * 3]).shape == steps.step(ids[:, :1]).shape == (1, 1, 400)


@pytest.mark.parametrize(
    ("change", "count"),
    [
        (lambda model: model.model.layers[0].mlp.up_proj.weight.data.neg_(), 1),
        (lambda model: setattr(model.lm_head.weight, "data", -model.lm_head.weight.data), 2),
        (lambda model: setattr(model.model.norm, "eps", 9.0), 2),
        (lambda model: model.double(), 2),
        (ternarize, 2),
        (lambda _: release_graphs(), 2),
    ],
)
def test_a_kept_graph_follows_the_model(device, captures, change, count):
    same(model := lively(device), [5])
    change(model)
    same(model, [5])
    assert len(captures) == count


def test_a_nan_in_one_text_does_not_reach_the_next(device, captures):
    same(model := lively(device), [5])
    model.model.embed_tokens.weight.data[399] = torch.nan
    with pytest.raises(ForgeError, match="not finite"):
        generate(model, [399] * 20, GenerateSettings(gen_length=2))
    same(model, [5])


def test_a_hook_sees_every_pass(device, captures, caplog):
    same(model := lively(device), [5])
    calls = []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    generate(model, [5], SETTINGS)
    assert (len(calls), len(captures)) == (12, 1)
    assert "would skip the hook or wrapper on model.layers.0.mlp.up_proj" in caplog.text


def test_nothing_is_kept_that_is_large_or_stale_or_outlives_its_model(device, captures, monkeypatch):
    model = lively(device)
    with torch.autocast(device, torch.bfloat16):
        generate(model, [5], SETTINGS)
    assert model not in graphs._kept
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "KEPT_SHARE", 1e-9)
        generate(model, [5], SETTINGS)
    assert model not in graphs._kept
    generate(model, [5], SETTINGS)
    with kernels.using("swiglu"):
        generate(model, [5], SETTINGS)
    assert len(captures) == 4
    cache = weakref.ref(graphs._kept[model][1][0])
    del model
    gc.collect()
    assert cache() is None


@pytest.mark.parametrize(("cache", "shapes"), [("none", 1), ("dual", 2)])
def test_diffusion_captures_once_for_batches_of_the_same_shape(device, captures, cache, shapes):
    model, settings = (
        lively(device, mask_token_id=2),
        GenerateSettings(gen_length=10, block_length=2, cache=cache),
    )
    for prompts, count in (([[5, 6], [7]], 1), ([[8, 9], [3]], 1), ([[7], [5, 6]], 1), ([[7], [5] * 3], 2)):
        replayed, eager = (denoise(model, prompts, settings.replace(graph=on)) for on in (True, False))
        assert [result.tokens for result in replayed] == [result.tokens for result in eager]
        assert len(captures) == count * shapes


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_a_capture_begins_outside_inference_mode_and_records_in_the_callers(monkeypatch, mode):
    def modes():
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    @contextmanager
    def graph(*_, **__):
        assert not torch.zeros(1).is_inference()
        yield

    monkeypatch.setattr(torch.cuda, "graph", graph)
    with mode():
        outside = modes()
        with graphs.recording(None, None):
            assert modes() == outside
        assert modes() == outside


@pytest.mark.parametrize(("value", "failed"), [(torch.nan, False), (1.0, True)])
def test_an_empty_graph_ends_all_capturing_and_a_diverged_model_does_not(monkeypatch, value, failed):
    for name in ("CUDAGraph", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: Mock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: nullcontext())
    monkeypatch.setattr(graphs.Replayed, "failed", False)
    monkeypatch.setattr(timing, "_graph_on", {})
    replayed, x = graphs.Replayed(), torch.tensor([value])
    for _ in range(graphs.EAGER_CALLS + 2):
        torch.testing.assert_close(replayed(torch.neg, x), -x, equal_nan=True)
    assert graphs.Replayed.failed == failed


@pytest.mark.parametrize("collecting", [True, False])
def test_no_garbage_is_collected_during_a_capture(device, collecting):
    """A finalizer that unloads a module during one is an error on HIP."""
    capturing = []

    def litter(x):
        for _ in range(5000):
            cycle = []
            cycle.append(cycle)
        return -x

    gc.callbacks.append(lambda *_: capturing.append(torch.cuda.is_current_stream_capturing()))
    (gc.enable if collecting else gc.disable)()
    try:
        graphs.capture(litter, (torch.ones(1, device=device),))
        assert gc.isenabled() == collecting
    finally:
        gc.callbacks.pop()
        gc.enable()
    assert bool(capturing) == collecting and not any(capturing)


def test_no_two_live_graphs_share_a_stream(monkeypatch):
    """PyTorch hands out 32 streams in turn, and destroying a graph frees its stream's cuBLAS workspace."""
    pool = itertools.cycle([Mock(device="cuda:0") for _ in range(32)])
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: next(pool))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), {}))
    monkeypatch.setattr(timing, "_graph_on", {})
    live = [timing.new_graph("cuda:0")]
    brief = {timing.new_graph("cuda:0")[1] for _ in range(40)}
    assert len(brief) == 1 and live[0][1] not in brief  # one, because each stream costs a workspace
    for _ in range(31):
        torch.cuda.Stream("cuda:0")  # as another library would
        live.append(timing.new_graph("cuda:0"))
    assert len({stream for _, stream in live}) == 32
    with pytest.raises(RuntimeError, match="every stream"):
        timing.new_graph("cuda:0")
