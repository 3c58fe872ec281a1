import json
import os
import subprocess
import sys

import pytest
import torch

from forge_lab import ForgeError, kernels
from forge_lab.kernels import attention, cross_entropy, records, swiglu, switch, ternary, timing
from forge_lab.kernels.examples import example

GATE, UP = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
RIGHT = swiglu.reference(GATE, UP)


@pytest.fixture
def install(monkeypatch):
    """Puts a function in place of every Triton launcher, as if the CPU were a GPU. Returns the list of its calls."""
    monkeypatch.setattr(switch, "INTERPRETED", True)
    monkeypatch.setattr(switch, "_passed", {})

    def install(launcher):
        calls = []
        monkeypatch.setattr(switch, "_load", lambda _: lambda *inputs: calls.append(1) or launcher(*inputs))
        return calls

    yield install
    switch.failures.clear()


def off_by(factor):
    return lambda gate, up: [factor * swiglu.reference(gate, up)]


def test_the_variable_chooses_and_auto_is_the_default():
    code = (
        "import importlib, os; from forge_lab.kernels import switch\n"
        "for value in ('none', 'all', 'rope, swiglu', 'swiglue'):\n"
        "    print(*switch.chosen); os.environ['FORGE_LAB_KERNELS'] = value; importlib.reload(switch)"
    )
    environment = {name: value for name, value in os.environ.items() if name != switch.VARIABLE}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["auto", "", " ".join(kernels.NAMES), "swiglu rope"]
    assert "FORGE_LAB_KERNELS names 'swiglue', which is no kernel. Did you mean swiglu?" in result.stderr


def test_using_nests_and_restores():
    with kernels.using("all"):
        with pytest.raises(ForgeError, match="Did you mean rope"), kernels.using("rop"):
            pass
        with pytest.raises(KeyError), kernels.using():
            assert switch.chosen == ()
            raise KeyError
        assert switch.chosen == kernels.NAMES
        assert not switch.enabled("rope", GATE)  # not on a GPU


def test_a_kernel_runs_only_if_it_is_on_and_can_read_its_inputs(install):
    calls = install(off_by(1))
    with kernels.using("rope"):
        swiglu.swiglu(GATE, UP)
    with kernels.using("swiglu"):
        for gate in (GATE.double(), GATE[:0], GATE.to("meta")):
            swiglu.swiglu(gate, gate)
        assert not calls
        swiglu.swiglu(GATE, UP)
    assert len(calls) == 2  # the check, and the call itself


def test_auto_leaves_elementwise_work_to_the_compiler_and_to_training(install):
    def enabled(x):
        return x + x.new_tensor([switch.enabled(name, x) for name in kernels.NAMES])

    def names(function):
        return {name for name, on in zip(kernels.NAMES, function(torch.zeros(1)), strict=True) if on}

    others = set(kernels.NAMES) - set(switch.ELEMENTWISE)
    with kernels.using("auto"):
        assert names(enabled) == others
        with torch.no_grad():
            assert names(enabled) == set(kernels.NAMES)
            assert names(torch.compile(enabled, backend="eager", fullgraph=True)) == others
    with kernels.using("auto", "rope"):
        assert names(enabled) == others | {"rope"}


@pytest.fixture
def race(install, monkeypatch, tmp_path):
    """Runs attention as a new process would, on a card where each variant takes a given time."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(timing, "is_timed", lambda _: True)
    q = torch.randn(1, 1, 2, 4, generator=torch.Generator().manual_seed(0))

    def race(times, *, card="card", names=("auto",), wrong=()):
        """Returns the tiling that is used, None for PyTorch, and the number of variants that were timed."""
        ran, timed = [], []

        def launcher(q, k, v, mask, programs):
            ran.append(programs)
            return [attention.reference(q, k, v).transpose(1, 2) + (programs in wrong)]

        def microseconds(run, copies):
            ran.clear()
            timed.append(run(*copies[0]))
            return times[ran[0] if ran else None]

        install(launcher)
        switch._passed.clear()
        monkeypatch.setattr(records, "_card", lambda _: card)
        monkeypatch.setattr(timing, "microseconds", microseconds)
        with kernels.using(*names):
            for _ in range(2):
                ran.clear()
                torch.testing.assert_close(attention.cached_attention(q, q, q), attention.reference(q, q, q))
        return ran[0] if ran else None, len(timed)

    return race


TIMES = {512: 3.0, 128: 1.0, 2048: 2.0, None: 4.0}


def test_the_fastest_variant_is_timed_once_for_each_card(race):
    assert race(TIMES) == (128, 4)
    assert race({}) == (128, 0)
    assert race(TIMES | {None: 0.5}, card="another") == (None, 4)
    assert race({}, card="another", names=["cached_attention"]) == (128, 0)


def test_a_wrong_tiling_is_never_used_however_fast(race):
    assert race(TIMES, wrong=[128]) == (2048, 3)
    assert race({}, wrong=[128, 2048]) == (512, 0)  # stored times do not replace the check
    assert not switch.failures


@pytest.mark.parametrize("damage", [b"", b"[]", b"\xff{", b'{"128": "fast"}'])
def test_damaged_times_are_measured_again(race, tmp_path, damage):
    race(TIMES)
    [path] = tmp_path.rglob("*.json")
    path.write_bytes(damage)
    assert race(TIMES) == (128, 4)
    assert race({}) == (128, 0)


def test_timing_works_without_a_cache_folder_and_may_fail(race, tmp_path):
    class Failing(dict):
        def __missing__(self, _):
            raise RuntimeError("no graphs")

    (tmp_path / "forge_lab").touch()
    assert race(TIMES) == race(TIMES) == (128, 4)
    assert race(Failing()) == (512, 1)


@pytest.mark.gpu(real=True)
def test_a_real_card_is_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(switch, "_passed", {})
    case = example("ternary_gemv", "cuda", torch.bfloat16)
    with kernels.using("auto"), torch.inference_mode():
        case.kernel(*case.inputs)
    [path] = tmp_path.rglob("*.json")
    times = json.loads(path.read_text())
    assert set(times) == {*map(str, ternary.GEMV_TILINGS), "PyTorch"} and min(times.values()) > 0
    assert not switch.failures


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (off_by(1.01), "its result is wrong"),
        (off_by(torch.nan), "its result is wrong"),
        (divmod, "unsupported"),
    ],
)
def test_a_kernel_that_fails_its_first_use_is_reported_once(install, caplog, broken, reason):
    calls = install(broken)
    assert all(torch.equal(swiglu.kernel(GATE, UP), RIGHT) for _ in range(2))
    assert len(calls) == len(caplog.messages) == 1
    assert reason in caplog.text and reason in switch.failures["swiglu"] and "through PyTorch" in caplog.text


def test_integers_must_be_exact(install, caplog):
    install(lambda x, packed, _: [ternary.reference_matmul(x, packed).index_fill(1, torch.tensor(0), 0)])
    case = example("ternary_matmul", "cpu", torch.float32, rows=70, outputs=192, width=320)
    assert all(torch.equal(case.kernel(*case.inputs), case.reference(*case.inputs)) for _ in range(2))
    assert "ternary_matmul" in switch.failures and len(caplog.messages) == 1


def test_each_kind_of_call_is_checked_once_and_only_on_telling_inputs(install):
    install(off_by(2))
    for gate in (0 * GATE, GATE * torch.inf):
        swiglu.kernel(gate, UP)
    assert not switch.failures and not switch._passed
    install(off_by(1))
    swiglu.kernel(GATE, UP)
    install(off_by(2))
    assert torch.equal(swiglu.kernel(GATE, UP), 2 * RIGHT)
    swiglu.kernel(GATE.half(), UP.half())
    assert "swiglu" in switch.failures


@pytest.mark.parametrize("scale", [1, 2])
def test_the_loss_kernel_is_checked_on_a_few_random_rows(install, scale):
    """A kernel that scales its logits is right for a head of zeros, which the modern recipe starts with."""
    heights = []
    install(
        lambda logits, *rest: heights.append(len(logits)) or cross_entropy._row_losses(scale * logits, *rest)
    )
    inputs = (torch.ones(100, 4), torch.zeros(50, 4), torch.arange(100) % 50)
    torch.testing.assert_close(cross_entropy.kernel(*inputs), cross_entropy.reference(*inputs))
    assert (heights, "cross_entropy" in switch.failures) == (
        ([16, 100], False) if scale == 1 else ([16], True)
    )


def test_the_loss_kernels_gradient_is_checked_even_after_a_validation(install, monkeypatch):
    def wrong_gradient(*inputs):
        losses, *gradient = cross_entropy._row_losses(*inputs)
        return [losses, *(-each for each in gradient)]

    install(wrong_gradient)
    head, targets = torch.linspace(-1, 1, 250).view(50, 5), torch.arange(3)
    cross_entropy.kernel(GATE, head, targets)
    assert not switch.failures
    head.requires_grad_()
    losses = (loss(GATE, head, targets) for loss in (cross_entropy.kernel, cross_entropy.reference))
    torch.testing.assert_close(*(torch.autograd.grad(loss, head) for loss in losses))
    assert "cross_entropy" in switch.failures
    fused = []  # PyTorch needs smaller chunks than the kernel
    monkeypatch.setattr(cross_entropy, "_chunk_logits", lambda _, **asked: fused.append(asked["fused"]) or 1)
    cross_entropy.head_cross_entropy(GATE, head, targets)
    assert fused == [False]


def test_nothing_is_checked_during_a_capture_or_a_trace(install, monkeypatch):
    calls, traced = install(off_by(2)), []
    with monkeypatch.context() as patch:
        patch.setattr(switch, "_capturing", lambda _: True)
        assert torch.equal(swiglu.kernel(GATE, UP), RIGHT) and not calls
    compiled = torch.compile(
        swiglu.swiglu, fullgraph=True, backend=lambda graph, _: traced.append(len(calls)) or graph
    )
    for name in ("none", "swiglu"):
        with kernels.using(name):
            assert torch.equal(compiled(GATE, UP), RIGHT)
    assert traced == [0, 0] and len(calls) == 1 and "swiglu" in switch.failures


def test_bad_inputs_and_a_full_gpu_are_not_the_kernels_fault(install):
    def full(*_):
        raise torch.OutOfMemoryError

    for launcher, up in ((full, UP), (off_by(1), UP[:, :2])):
        install(launcher)
        with pytest.raises(RuntimeError):
            swiglu.kernel(GATE, up)
    assert not switch.failures
