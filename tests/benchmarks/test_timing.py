import math
import sys
import types

import pytest
import torch

from forge_lab.benchmarks import timing, training
from forge_lab.benchmarks.bench import Bench, NotMeasuredError
from forge_lab.benchmarks.cases import winners
from forge_lab.benchmarks.models import liger_patches
from forge_lab.benchmarks.race import crossing
from forge_lab.benchmarks.results import Timing, judge, speed_up
from forge_lab.benchmarks.timing import Variant, compare
from forge_lab.models import transformer
from forge_lab.recipes.workspace import Workspace


@pytest.fixture
def bench(tmp_path):
    return Bench(Workspace(tmp_path, "smoke"), torch.device("cpu"))


def test_variants_take_turns_and_the_first_calls_are_not_timed(bench, monkeypatch):
    order, clock = [], [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def variant(name, seconds):
        def run():
            clock[0] += seconds if name in order else 100
            order.append(name)
            return [1.0]

        return lambda: Variant(run, units=4)

    first, second = compare(bench, {"a": variant("a", 1), "b": variant("b", 2)})
    assert (first.seconds, second.seconds) == (0.25, 0.5)
    assert "".join(order).endswith("ab" + "ba" + "ab")


@pytest.mark.parametrize(
    ("outcome", "reason", "failed"),
    [
        ([1.01], "differ from the first variant's by 0.01", True),
        ([math.nan], "differ", True),
        ([torch.ones(2)], "differ", True),
        (KeyError("lost"), "KeyError", True),
        (torch.OutOfMemoryError(), "out of memory", False),
        (ModuleNotFoundError(name="peer.part"), "peer is not installed", False),
        (NotMeasuredError("no GPU"), "no GPU", False),
    ],
)
def test_a_variant_that_is_wrong_or_cannot_run_gets_no_time_and_loses_no_other(
    bench, outcome, reason, failed
):
    def run():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def good():
        return Variant(lambda: [1.0])

    before, bad, after = compare(bench, {"before": good, "bad": lambda: Variant(run), "after": good})
    assert bad.seconds is None and reason in bad.reason and bad.failed == failed
    assert before.seconds > 0 and after.seconds > 0 and after.difference == 0


def test_peak_memory_is_what_a_variant_holds_and_the_most_that_a_run_adds(bench):
    held = torch.zeros(1000)

    def run():
        for _ in range(3):
            torch.empty(50_000)
        return [0.0]

    [found] = compare(bench, {"variant": lambda: Variant(run, holds=lambda: [held, held[:10]])})
    assert found.peak_bytes == 4 * 51_000


def test_a_target_is_met_only_at_its_size_and_against_every_peer():
    ours, slow, fast = Timing("ours", 1.0), Timing("slow", 4.0), Timing("fast", 2.0)
    absent = Timing("absent", reason="it is not installed")
    figure = speed_up(ours, [slow, fast], 1.5, applies=True)
    assert (figure.value, figure.verdict, figure.label) == (2, "met", "speed against fast")
    assert speed_up(ours, [slow, fast], 3, applies=True).verdict == "missed"
    assert speed_up(ours, [slow, absent], 5, applies=True).verdict == "missed"
    assert speed_up(ours, [slow], 1.5, applies=False).verdict == "not judged"
    assert speed_up(ours, [slow, absent], 1.5, applies=True).verdict == "not judged"
    assert speed_up(ours, [absent], 1.5, applies=True).verdict == "not measured"
    assert judge("memory", 0.8, 0.7, applies=True, better="lower").verdict == "missed"


def test_only_a_kernel_that_met_its_target_wins():
    verdicts = {"swiglu": ["met"], "rope": ["not judged"], "add_rms_norm": [], "lora": ["met"]}
    rows = [{"name": name, "figures": [{"verdict": v} for v in found]} for name, found in verdicts.items()]
    assert winners(rows) == ["swiglu"]


def test_the_race_ends_between_two_validations():
    curve = [(0, 8.0), (10, 6.0), (20, 5.0), (30, 4.0)]
    assert crossing(iter(curve), 5.5) == 15
    assert crossing(iter(curve), 3) == math.inf


def test_ligers_patches_reach_no_other_variant(monkeypatch):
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


def test_a_step_without_rope_disagrees_even_at_the_tolerance_of_bf16(bench, monkeypatch):
    monkeypatch.setattr(Bench, "tolerance", 0.05)
    monkeypatch.setattr(Bench, "floor", lambda *_, **__: 1.0)
    assert not any(variant.failed for variant in training.accumulation(bench).ways)
    monkeypatch.setattr(transformer, "rope", lambda x, *_: x)
    assert "its results differ" in training.accumulation(bench).ways[1].reason
