import math
import sys
import time
import types
from functools import partial

import pytest
import torch

from forge_lab.benchmarks import decoding, training
from forge_lab.benchmarks.harness import (
    Bench,
    Contender,
    NotMeasuredError,
    Timing,
    compare,
    peak_bytes,
    ratios,
)
from forge_lab.benchmarks.models import liger_patches
from forge_lab.benchmarks.suite import winners
from forge_lab.benchmarks.training import crossing
from forge_lab.models import transformer
from forge_lab.recipes.workspace import Workspace


@pytest.fixture
def bench(tmp_path):
    return Bench(Workspace(tmp_path, "smoke"), torch.device("cpu"))


def test_contenders_take_turns_and_the_first_calls_are_not_timed(bench, monkeypatch):
    order, clock = [], [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def contender(name, seconds):
        def run():
            clock[0] += seconds if name in order else 100
            order.append(name)
            return [1.0]

        return lambda: Contender(run, units=4)

    first, second = compare(bench, "work", {"a": contender("a", 1), "b": contender("b", 2)}).ways
    assert (first.seconds, second.seconds) == (0.25, 0.5)
    assert "".join(order).endswith("ab" + "ba" + "ab")


@pytest.mark.parametrize(
    ("outcome", "reason", "failed"),
    [
        ([1.01], "differ from the first contender's by 0.01", True),
        ([math.nan], "differ", True),
        ([torch.ones(2)], "differ", True),
        (KeyError("lost"), "KeyError", True),
        (torch.OutOfMemoryError(), "out of memory", False),
        (ModuleNotFoundError(name="peer.part"), "peer is not installed", False),
        (NotMeasuredError("no GPU"), "no GPU", False),
    ],
)
def test_a_contender_that_is_wrong_or_cannot_run_gets_no_time_and_loses_no_other(
    bench, outcome, reason, failed
):
    def run():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def good():
        return Contender(lambda: [1.0])

    before, bad, after = compare(
        bench, "work", {"before": good, "bad": lambda: Contender(run), "after": good}
    ).ways
    assert bad.seconds is None and reason in bad.reason and bad.failed == failed
    assert before.seconds > 0 and after.seconds > 0 and after.difference == 0


def test_peak_memory_is_what_a_contender_holds_and_the_most_that_a_run_adds(bench):
    held = torch.zeros(1000)

    def run():
        for _ in range(3):
            torch.empty(50_000)
        return [0.0]

    memory = partial(peak_bytes, bench.device, run, [held, held[:10]])
    [found] = compare(bench, "work", {"ours": lambda: Contender(run, peak_bytes=memory)}).ways
    assert found.peak_bytes == 4 * 51_000


def test_ours_is_compared_with_the_fastest_peer():
    ours, absent = Timing("ours", 1.0, peak_bytes=3), Timing("absent", reason="it is not installed")
    peers = [Timing("slow", 4.0, peak_bytes=1), absent, Timing("fast", 2.0, peak_bytes=4)]
    assert [
        (figure.label, figure.value) for figure in ratios([ours, Timing("ours, dense", 0.5), *peers])
    ] == [
        ("speed against fast", 2),
        ("memory against fast", 0.75),
        ("ours, dense: speed against fast", 4),
    ]
    assert ratios([ours, absent]) == ratios(peers) == []


def test_a_kernel_wins_only_clearly_and_against_every_peer_that_fits():
    def row(name, speed, reason=None):
        return {"name": name, "ways": [{"reason": reason}, {"reason": None}], "figures": [{"value": speed}]}

    rows = [row("swiglu", 1.1), row("cross_entropy", 2, "out of memory"), row("rope", 1.01), row("lora", 2)]
    rows += [
        row("ternary_gemv", 2, "quick leaves out torch.compile"),
        row("add_rms_norm", 2) | {"figures": []},
    ]
    assert winners(rows) == ["swiglu", "cross_entropy"]


def test_the_race_ends_between_two_validations():
    curve = [(0, 8.0), (10, 6.0), (20, 5.0), (30, 4.0)]
    assert crossing(iter(curve), 5.5) == 15
    assert crossing(iter(curve), 3) == math.inf


def test_ligers_patches_reach_no_other_contender(monkeypatch):
    from transformers.models.llama import modeling_llama as llama

    def apply():
        llama.LlamaMLP, llama.LlamaForCausalLM.forward = "fused", "chunked"

    before = (llama.LlamaMLP, llama.LlamaForCausalLM.forward)
    liger = types.SimpleNamespace(apply_liger_kernel_to_llama=apply)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    patched = liger_patches()
    assert (llama.LlamaMLP, llama.LlamaForCausalLM.forward) == before
    with patched():
        assert (llama.LlamaMLP, llama.LlamaForCausalLM.forward) == ("fused", "chunked")
    assert (llama.LlamaMLP, llama.LlamaForCausalLM.forward) == before


@pytest.mark.parametrize(
    "case", [decoding.decode, decoding.decode_batch, decoding.diffusion, decoding.block_pass]
)
def test_decoding_that_writes_wrong_tokens_fails(bench, monkeypatch, case):
    def spoiled(function):
        def call(model, prompts, settings):
            results = function(model, prompts, settings)
            results[-1].tokens[:] = [token // 2 for token in results[-1].tokens]
            return results

        return call

    monkeypatch.setattr(Bench, "floor", lambda *_, **__: 1.0)
    for name in ("generate_batch", "denoise"):
        monkeypatch.setattr(decoding, name, spoiled(getattr(decoding, name)))
    result = case(bench)
    ours = [way for way in result.ways if way.name.startswith("ours")]
    assert all(way.failed and "its tokens differ" in way.reason for way in ours) and not result.figures


def test_a_step_without_rope_disagrees_even_at_the_tolerance_of_bf16(bench, monkeypatch):
    monkeypatch.setattr(Bench, "tolerance", 0.05)
    monkeypatch.setattr(Bench, "floor", lambda *_, **__: 1.0)
    assert not any(contender.failed for contender in training.accumulation(bench).ways)
    monkeypatch.setattr(transformer, "rope", lambda x, *_: x)
    assert "its results differ" in training.accumulation(bench).ways[1].reason
