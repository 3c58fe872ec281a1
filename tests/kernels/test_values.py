"""Each kernel against its reference: on a GPU, and on the CPU in the process that `test_interpreter` starts."""

import pytest
import torch
import torch.nn.functional as F

from forge_lab import kernels
from forge_lab.decoding import denoise, generate
from forge_lab.kernels import attention, cross_entropy, switch, ternary
from forge_lab.kernels.examples import example
from forge_lab.models.ternary import pack, ternarize
from forge_lab.settings import GenerateSettings
from forge_lab.training import CrossEntropy

from support import small_model

DEVICE = "cpu" if switch.INTERPRETED else "cuda"
pytestmark = [] if switch.INTERPRETED else [pytest.mark.gpu(real=True)]
# Of the largest value. The interpreter rounds bf16 towards zero.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
SIZES = {
    "cross_entropy": ("rows width vocabulary", [(1, 3, 2), (9, 17, 401), (3, 8, 8200)]),
    "add_rms_norm": ("rows width", [(1, 3), (7, 577), (2, 1025), (2, 8192)]),
    "swiglu": ("rows width", [(1, 1), (5, 1031)]),
    "rope": ("batch tokens heads head_dim", [(1, 1, 1, 2), (2, 3, 17, 80)]),
    "cached_attention": (
        "batch tokens keys heads kv_heads head_dim",
        [(1, 1, 1, 1, 1, 2), (2, 1, 67, 6, 2, 24), (1, 11, 70, 3, 1, 80), (1, 2, 33, 1, 1, 128)],
    ),
    "ternary_gemv": ("outputs width", [(4, 4), (36, 576), (20, 2052)]),
    "ternary_matmul": ("rows outputs width", [(1, 4, 1), (16, 132, 129), (70, 68, 63)]),
}
CASES = [
    pytest.param(name, dict(zip(keys.split(), size, strict=True)), id=f"{name}-{size}")
    for name, (keys, sizes) in SIZES.items()
    for size in sizes
]


@pytest.fixture(autouse=True)
def launched(monkeypatch, tmp_path):
    """The launchers that ran. A fallback gives right answers too, so no test here may end in one."""
    seen, load = [], switch._load
    monkeypatch.setattr(switch, "_load", lambda launcher: seen.append(launcher) or load(launcher))
    switch.failures.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with kernels.using():  # under "auto", PyTorch's code would run wherever it is faster
        yield seen
    assert seen and not switch.failures


def outcomes(function, inputs):
    """The results, and the gradients of a random mixture of them."""
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    trained = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in results]
    return results + list(torch.autograd.grad(results, trained, upstream) if trained else ())


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        allowed = tolerance * theirs.abs().max().item() if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=allowed)


def assert_agree(case, inputs, dtype=torch.float32):
    """The reference gets the same numbers in fp32."""
    exact = [
        x.detach().float().requires_grad_(x.requires_grad) if getattr(x, "dtype", 0) == dtype else x
        for x in inputs
    ]
    assert_near(outcomes(case.kernel, inputs), outcomes(case.reference, exact), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("name", "size"), CASES)
def test_values_and_gradients(name, size, dtype):
    if switch.INTERPRETED and (name, dtype) == ("cached_attention", torch.bfloat16):
        dtype = torch.float16  # the interpreter cannot multiply bf16 matrices
    case = example(name, DEVICE, dtype, **size)
    assert_agree(case, case.inputs, dtype)


@pytest.mark.parametrize("layout", ["sliced", "transposed"])
@pytest.mark.parametrize("name", kernels.NAMES)
def test_strided_inputs(name, layout):
    def strided(x):
        if not isinstance(x, torch.Tensor):
            return x
        moved = (
            torch.cat([x, x], -1)[..., x.shape[-1] :]
            if layout == "sliced"
            else torch.stack([x, x], -1)[..., 0]
        )
        return moved.detach().requires_grad_(x.requires_grad)

    keys, sizes = SIZES[name]
    case = example(name, DEVICE, torch.float32, **dict(zip(keys.split(), sizes[1], strict=True)))
    assert_agree(case, [strided(x) for x in case.inputs])


@pytest.mark.parametrize("name", kernels.NAMES)
def test_the_fallback_has_the_same_values_and_gradients(monkeypatch, name):
    keys, sizes = SIZES[name]
    case = example(name, DEVICE, torch.float32, **dict(zip(keys.split(), sizes[1], strict=True)))
    found = outcomes(case.kernel, case.inputs)
    with monkeypatch.context() as patch:
        patch.setitem(switch.failures, name, "as if")
        assert_near(outcomes(case.kernel, case.inputs), found, 2e-5)


def test_a_norm_alone_and_with_several_rows_for_each_program(monkeypatch):
    monkeypatch.setattr("forge_lab.kernels.norm_triton.PARTS", 3)
    case = example("add_rms_norm", DEVICE, torch.float32, rows=8, width=33)
    x, update, weight, _ = case.inputs
    assert_agree(case, (x, None, weight, 0.5))
    assert_agree(case, (x, update, weight, 0.5))


def test_each_row_of_a_batch_may_have_its_own_positions():
    case = example("rope", DEVICE, torch.float32, batch=3, tokens=2, heads=2, head_dim=6)
    angles = torch.arange(18.0, device=DEVICE).view(3, 1, 2, 3)
    assert_agree(case, (case.inputs[0], angles.cos(), angles.sin()))


@pytest.mark.parametrize("programs", [1, *attention.PROGRAMS])
@pytest.mark.parametrize("ends", [[[1], [50]], [[17, 18, 19]], [[0, 3, 40], [49, 1, 16]]])
def test_attention_sees_only_the_keys_of_its_mask(ends, programs):
    size = {"batch": 2, "tokens": 3, "keys": 50, "heads": 4, "kv_heads": 2, "head_dim": 8}
    case = example("cached_attention", DEVICE, torch.float32, **size)
    (q, k, v), ends = case.inputs, torch.tensor(ends, device=DEVICE)[:, None, :, None]
    before = torch.arange(50, device=DEVICE) < ends
    for mask in (before, before.flip(-1)):
        scores = (30 * q @ k.repeat_interleave(2, 1).mT / 8**0.5).masked_fill(~mask, -torch.inf)
        expected = scores.softmax(-1).nan_to_num() @ v.repeat_interleave(2, 1)
        tiled = switch._load("attention.attend")(30 * q, k, v, mask, programs)[0].transpose(1, 2)
        found = [tiled, case.kernel(30 * q, k, v, mask), case.reference(30 * q, k, v, mask)]
        assert_near(found, [expected] * 3, 2e-5)


def test_large_logits_in_chunks_and_a_target_outside_the_vocabulary(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(cross_entropy, "MIN_CHUNK_ROWS", 4)
    case = example("cross_entropy", DEVICE, torch.float32, rows=10, width=8, vocabulary=4100)
    hidden, head, targets, _ = case.inputs
    inputs = ((100 * hidden).detach().requires_grad_(), head, targets)
    assert_agree(case, inputs)
    assert case.kernel(*inputs[:2], targets.clamp(min=4100)).isnan()


@pytest.mark.parametrize("sign", [1, -1])
def test_one_row_is_exact_where_its_sums_are_largest_and_rounds_ties_to_even(sign):
    ones = torch.ones(4, 32_768, device=DEVICE)
    ties = (torch.arange(32_768, device=DEVICE) % 128 + 0.5).clamp(max=127)
    packed, scale = ternary.pack_codes(ones * ones.new_tensor([[1], [-1], [0], [1]])), ones.new_tensor([3])
    for x in (sign * ones[:1], sign * ties[None], 0 * ones[:1]):
        found, expected = ternary.gemv_kernel(x, packed, scale), ternary.reference_gemv(x, packed, scale)
        torch.testing.assert_close(found, expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize("tiling", ternary.GEMV_TILINGS, ids=str)
@pytest.mark.parametrize("heights", [(3, 2, 1), (1, 2), (3,)], ids=str)
def test_each_tiling_of_one_row_through_joined_layers(heights, tiling):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 4100, generator=generator)
    codes = [torch.randint(-1, 2, (4 * height, 4100), generator=generator) for height in heights]
    levels, per_token = ternary.quantise_activations(x)
    expected = torch.cat([levels @ part.float().T / per_token / (i + 2) for i, part in enumerate(codes)], 1)
    packed = torch.cat([ternary.pack_codes(part) for part in codes]).to(DEVICE)
    rounded = switch._load("ternary.round_rows")(x.to(DEVICE))
    scales = torch.tensor([[2.0], [3.0], [4.0]], device=DEVICE)
    [found] = switch._load("ternary.one_row")(
        *rounded, packed, *scales, heights[0], sum(heights[:2]), torch.float32, tiling
    )
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("tiling", ternary.MATMUL_TILINGS, ids=str)
def test_each_tiling_of_many_rows(tiling):
    case = example("ternary_matmul", DEVICE, torch.float32, rows=70, outputs=68, width=131)
    assert torch.equal(
        switch._load("ternary.many_rows")(*case.inputs, tiling)[0], case.reference(*case.inputs)
    )


@pytest.mark.parametrize("rows", [1, 3])
def test_joined_packed_layers_give_what_each_gives_alone(rows):
    cases = [example("ternary_gemv", DEVICE, torch.float32, outputs=n, width=64) for n in (16, 8, 4)]
    layers = [(case.inputs[1], case.inputs[2] + i) for i, case in enumerate(cases)]
    x = torch.randn(rows, 1, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    with kernels.using("all"):
        found = ternary.packed_products(x, layers, torch.cat([packed for packed, _ in layers]))
        assert (
            not ternary.packed_products(x.index_fill(2, x.new_zeros(1).long(), torch.nan), layers)[0]
            .isfinite()
            .any()
        )
    assert_near(found, ternary.packed_products(x, layers), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "compiled"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)], ids=str
)
def test_a_model_trains_the_same_with_kernels(launched, dtype, compiled):
    model = small_model(num_key_value_heads=2, num_hidden_layers=1).to(DEVICE)
    model.set_grad_checkpoint(True)
    ids, targets = torch.randint(400, (2, 2, 5), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    targets[0, :2] = -100
    objective = CrossEntropy(model)
    if compiled:

        @torch.compile(fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor")
        def objective(ids, targets):  # a compiled `forward` has no lazy logits, and so no chunked loss
            return cross_entropy.head_cross_entropy(
                model.model(ids).flatten(0, 1), model.lm_head.weight, targets.flatten()
            )

    results = []
    for names in ("none", "all"):
        assert not launched
        with kernels.using(names):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = objective(ids, targets)
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert_near(*results, 2 * TOLERANCES[dtype])
    assert {launcher.split(".")[0] for launcher in launched} == {"cross_entropy", "norm", "swiglu", "rope"}


@pytest.mark.parametrize(
    ("kind", "needed"),
    [("dense", set()), ("packed", {"ternary.one_row", "ternary.many_rows"}), ("diffusion", set())],
)
def test_a_model_decodes_the_same_with_kernels(launched, kind, needed):
    changes = {"mask_token_id": 2} if kind == "diffusion" else {}
    model = small_model(num_key_value_heads=2, num_hidden_layers=1, tie_word_embeddings=False, **changes)
    for weight in model.parameters():
        weight.data *= 10 if weight.ndim > 1 else 1
    model = (pack(ternarize(model)) if kind == "packed" else model).to(DEVICE)
    settings = GenerateSettings(gen_length=3, **({"cache": "dual"} if kind == "diffusion" else {}))

    def tokens(*names):
        with kernels.using(*names):
            if kind == "diffusion":
                return [result.tokens for result in denoise(model, [[5, 6], [7]], settings)]
            return generate(model, [5, 6], settings).tokens

    assert tokens("all") == tokens()
    assert {"attention.attend", *needed} <= set(launched)


@pytest.mark.gpu(real=True)
# As a mark, the skip comes before `launched`, whose teardown fails a test that launched nothing.
@pytest.mark.skipif(
    "torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 60e9", reason="needs 60 GB free"
)
def test_offsets_pass_two_to_the_31():
    case = example("swiglu", "cuda", torch.bfloat16, rows=1, width=4096)
    gate, up = (x.detach().expand(2**19 + 1, -1) for x in case.inputs)
    assert_near([case.kernel(gate, up)[-1]], [F.silu(gate[0].float()) * up[0]], 2e-2)
