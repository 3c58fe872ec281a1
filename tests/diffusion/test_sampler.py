import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from forge_lab import ForgeError
from forge_lab.decoding import denoise, generate, graphs
from forge_lab.decoding.diffusion import commit_count, plan_blocks
from forge_lab.decoding.passes import Passes
from forge_lab.settings import GenerateSettings

from support import small_model

MASK = 2
CACHES = ["none", "prefix", "dual"]
CASES = [
    *("one_block", "blocks_uneven_quota", "guidance", "threshold"),
    *("prefix_cache", "prefix_cache_threshold", "dual_cache", "dual_cache_threshold"),
]


def lively_model(**changes):
    """Weights large enough that each token matters to the others, in fp64 so that no near tie flips."""
    model = small_model(mask_token_id=MASK, num_key_value_heads=2, tie_word_embeddings=False, **changes)
    for weight in model.parameters():
        weight.data *= 25 if weight.ndim > 1 else 1
    return model.double()


MODEL = lively_model()


def one(prompt, model=MODEL, end_ids=(), **settings):
    return denoise(model, [prompt], GenerateSettings(**settings), end_ids=end_ids)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_published_samplers_write_the_same_tokens(fixtures, cli, name):
    expected = json.loads((fixtures / "llada_tiny" / "expected_tokens.json").read_text())
    case = expected["cases"][name]
    flags = [word for key, value in case["settings"].items() for word in (f"--{key}", value)]
    prompt = ["--prompt_ids", expected["prompt"]]
    ours = json.loads(cli("generate", fixtures / "llada_tiny", *prompt, *flags, "--device", "cpu", "--json"))
    assert ours["tokens"] == case["tokens"]
    assert ours["forward_passes"] == case.get("forward_passes", case["settings"].get("steps"))


@given(
    prompts=st.lists(
        st.lists(st.sampled_from([MASK, 3, 50, 399]), min_size=1, max_size=9), min_size=2, max_size=3
    ),
    settings=st.fixed_dictionaries(
        {
            "gen_length": st.integers(1, 9),
            "block_length": st.integers(1, 7),
            "cache": st.sampled_from(CACHES),
            "temperature": st.sampled_from([0, 1]),
            "cfg_scale": st.sampled_from([0, 1.5]),
        }
    ),
    rule=st.sampled_from([{}, {"threshold": 0.3}, {"factor": 2.5}, {"remasking": "random"}]),
    end_ids=st.sampled_from([(), range(100, 160)]),
)
@example(
    [[MASK], [MASK, MASK]], {"gen_length": 1, "block_length": 1}, {}, range(100, 160)
)  # ends in the prompt
def test_a_batch_gives_what_each_prompt_gives_alone(prompts, settings, rule, end_ids):
    together = denoise(MODEL, prompts, GenerateSettings(**settings, **rule), end_ids=end_ids)
    for prompt, result in zip(prompts, together, strict=True):
        alone = one(prompt, end_ids=end_ids, **settings, **rule)
        assert (result.tokens, result.decided_at) == (alone.tokens, alone.decided_at)
        assert (result.forward_passes, result.finish_reason) == (alone.forward_passes, alone.finish_reason)
        assert result.confidences == pytest.approx(alone.confidences, abs=1e-4)
        filled = result.filled(prompt)
        assert MASK not in filled
        assert all(filled[i] == token for i, token in enumerate(prompt) if token != MASK)
        assert result.finish_reason == "end" or len(filled) == len(prompt) + settings["gen_length"]


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_is_exact_for_one_layer_and_masks_anywhere(cache):
    """One layer's keys depend on their own token alone, so nothing in its cache goes stale."""
    model, prompt = lively_model(num_hidden_layers=1), [MASK, 7, MASK, MASK, 9, 11, MASK, 5]
    ids = torch.tensor(prompt + [MASK] * 3)
    for block in ([0, 2, 3], [6, 8, 9], [10]):
        while block:
            confidences, tokens = model(ids[None])[0].softmax(-1).index_fill(1, torch.tensor(MASK), 0).max(-1)
            block.remove(best := max(block, key=lambda position: confidences[position]))
            ids[best] = tokens[best]
    assert one(prompt, model, gen_length=3, block_length=3, cache=cache).filled(prompt) == ids.tolist()


@pytest.mark.parametrize("reason", ["end", "stop"])
def test_a_text_that_ends_among_the_prompts_masks_leaves_none(reason):
    whole = one([7, MASK], gen_length=0)
    assert replace(whole, finish_reason=reason).filled([7, MASK, MASK]) == [7, *whole.tokens]


def test_infilling_reads_what_follows_the_hole():
    first, second = (one([5, MASK, MASK, MASK, last], gen_length=0) for last in (6, 7))
    assert first.positions == [1, 2, 3] and first.tokens != second.tokens


def test_it_stops_once_nothing_is_open_before_the_end_token():
    full = one([5, 6], gen_length=24, block_length=8)
    cut = next(i for i in range(8, 16) if full.tokens[i] not in full.tokens[:i]) + 1
    ended = one([5, 6], end_ids=[full.tokens[cut - 1]], gen_length=24, block_length=8)
    assert (ended.tokens, ended.finish_reason) == (full.tokens[:cut], "end")
    assert ended.forward_passes == max(full.decided_at[:cut]) <= 16


def test_an_end_token_in_a_hole_ends_nothing():
    result = one([5, MASK, MASK, 6], end_ids=range(400), gen_length=4)
    assert (result.positions, result.finish_reason) == ([1, 2, 4], "end")


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_prefers_the_mask_and_padding_still_ends_with_tokens(temperature):
    model = lively_model(embedding_size=448)
    preference = torch.zeros(448).index_fill(0, torch.tensor([MASK, 400, 447]), 1e4)
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits + preference)
    result = one([5], model, gen_length=9, threshold=0.9, temperature=temperature)
    assert result.forward_passes == 9
    assert all(token != MASK and token < 400 for token in result.tokens)


@pytest.mark.parametrize(("cache", "widths"), [("none", {15}), ("prefix", {15, 10, 6, 2}), ("dual", {15, 4})])
def test_the_work_of_each_pass(cache, widths):
    model, passes, heads = lively_model(), [], []
    model.model.register_forward_pre_hook(
        lambda _, ids, named: passes.append(
            (ids[0].shape[1], named["cache"] and named["cache"].keys.data_ptr())
        ),
        with_kwargs=True,
    )
    model.lm_head.register_forward_pre_hook(lambda _, inputs: heads.append(inputs[0].shape[-2]))
    result = one([5] * 5, model, gen_length=10, block_length=4, cache=cache)
    assert heads == [4, 3, 2, 1, 4, 3, 2, 1, 2, 1] and result.forward_passes == len(passes) == 10
    assert {width for width, _ in passes} == widths
    assert len({address for _, address in passes}) == 1


@given(st.integers(1, 200), st.integers(1, 50), st.integers(0, 250))
def test_steps_are_all_used_and_never_exceeded(count, block_length, spare):
    steps = -(-count // block_length) + spare
    blocks = plan_blocks(range(count), GenerateSettings(block_length=block_length, steps=steps))
    assert [position for block in blocks for position in block.positions] == list(range(count))
    assert sum(block.steps for block in blocks) == min(steps, count)
    assert all(1 <= block.steps <= len(block.positions) for block in blocks)


def test_the_remainder_of_a_quota_comes_first():
    assert Counter(one([5], gen_length=8, steps=3).decided_at) == {1: 3, 2: 3, 3: 2}


@pytest.mark.parametrize(
    ("rule", "count"),
    [
        *[({"threshold": 0.9}, 2), ({"threshold": 1}, 1), ({"threshold": 0}, 4)],
        *[({"factor": 0.01}, 1), ({"factor": 0.31}, 2), ({"factor": 1}, 2), ({"factor": 1.01}, 3)],
    ],
)
def test_how_many_a_rule_commits(rule, count):
    assert commit_count([0.75, 0.99, 0.1, 0.9], 4, GenerateSettings(**rule)) == count


def test_temperature_tempers_the_draw_and_not_the_confidence():
    model = lively_model(vocab_size=6)
    logits = model(torch.tensor([[5, MASK]]))[0, 1].detach()
    results = [one([5], model, gen_length=1, temperature=3, seed=seed) for seed in range(1000)]
    shares = torch.tensor([result.tokens[0] for result in results]).bincount(minlength=6) / 1000
    expected = (logits / 3).index_fill(0, torch.tensor(MASK), -torch.inf).softmax(-1)
    torch.testing.assert_close(shares, expected.float(), atol=0.05, rtol=0)
    assert all(
        r.confidences[0] == pytest.approx(float(logits.softmax(-1)[r.tokens[0]]), 1e-4) for r in results
    )


def model_of(joint):
    """Return a model whose predictions are the exact conditionals of `joint`, [2, 2, 2], over ids 0 and 1."""
    model = lively_model(vocab_size=4, num_hidden_layers=1)
    model.lm_head.weight.data = torch.eye(4, 32).double()
    outcomes = torch.cartesian_prod(*[torch.arange(2)] * 3)

    def predict(_module, inputs, states):
        ids = inputs[0][:, None]
        if ids.shape[-1] != 3:  # the sampler first tries the model on ids of its own
            return states
        fitting = ((ids == outcomes) | (ids == MASK)).all(-1) * joint.flatten()
        marginals = torch.einsum("ro,opt->rpt", fitting, F.one_hot(outcomes, 32).float())
        return marginals.log().clamp(min=-100).to(states)

    model.model.register_forward_hook(predict)
    return model


@pytest.mark.parametrize("rule", [{}, {"threshold": 0.99}])
def test_samples_follow_the_models_distribution(rule):
    joint = torch.tensor([[[0.3, 0.05], [0.1, 0.15]], [[0.0, 0.2], [0.15, 0.05]]])
    settings = GenerateSettings(gen_length=0, temperature=1, **rule)
    results = denoise(model_of(joint), [[MASK] * 3] * 2000, settings, seeds=range(2000))
    shares = (torch.tensor([result.tokens for result in results]) @ torch.tensor([4, 2, 1])).bincount() / 2000
    torch.testing.assert_close(shares, joint.flatten(), atol=0.03, rtol=0)


@pytest.mark.parametrize("rule", [{}, {"steps": 2}, {"threshold": 0.5}, {"factor": 2.5}])
def test_the_draw_does_not_decide_which_positions_are_committed(rule):
    def first_pass(**sampling):
        result = one([5, 6], gen_length=8, temperature=1, **rule, **sampling)
        return {i: token for i, token in enumerate(result.tokens) if result.decided_at[i] == 1}

    # A tiny top_p draws the likeliest tokens, with the same random numbers.
    pairs = [(first_pass(seed=seed), first_pass(seed=seed, top_p=1e-9)) for seed in range(10)]
    assert all(drawn.keys() == likeliest.keys() for drawn, likeliest in pairs)
    assert any(drawn != likeliest for drawn, likeliest in pairs)


@pytest.mark.parametrize(
    ("settings", "first"),
    [({}, {1}), ({"temperature": 1}, {1, 2}), ({"temperature": 1, "threshold": 0.945}, {1})],
)
def test_sampling_varies_the_order_only_among_similar_confidences(settings, first):
    marginals = torch.tensor([[0.5, 0.5], [0.95, 0.05], [0.94, 0.06]])
    model = model_of(torch.einsum("i,j,k->ijk", *marginals))
    results = denoise(model, [[MASK] * 3] * 40, GenerateSettings(gen_length=0, **settings), seeds=range(40))
    assert {result.decided_at.index(1) for result in results} == first


def test_the_seed_decides_a_random_order():
    first, same, other = (one([5], gen_length=9, remasking="random", seed=s).decided_at for s in (1, 1, 2))
    assert first == same != other


def test_only_the_default_length_is_cut_to_the_context():
    result = one([5] * 20)
    assert (len(result.tokens), result.finish_reason) == (12, "context")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([5] * 40, {}, "room for 31"),
        ([5] * 20, {"gen_length": 13}, "gen_length to 12 or less"),
        ([400], {}, "id 400"),
        ([5], {"gen_length": 0}, "nothing to fill"),
        ([5], {"gen_length": 9, "block_length": 4, "steps": 2}, "at least 3 steps"),
        ([5], {"threshold": 0.9, "factor": 1}, "Give one"),
        ([5], {"threshold": 0.9, "remasking": "random"}, "Give one"),
        ([5], {"cfg_scale": 3e38, "temperature": 1}, "not finite"),
    ],
)
def test_bad_input_is_refused(prompt, settings, message):
    with pytest.raises(ForgeError, match=message):
        one(prompt, **settings)


def test_each_sampler_refuses_the_other_kind_of_model():
    with pytest.raises(ForgeError, match="Use denoise"):
        generate(MODEL, [5], GenerateSettings())
    with pytest.raises(ForgeError, match="Use generate"):
        one([5], small_model())


def test_a_pass_never_reads_a_value_from_the_device():
    """A graph cannot, and nor can the meta device."""
    passes = Passes(lively_model().to("meta"), [4, 3], GenerateSettings(cache="dual"))
    rows = passes.canvas([[5, 6, MASK, MASK], [5, 6, MASK]])
    assert passes.whole(rows).shape == (2, 4, 32)
    assert passes.window(rows, [[2, 3], [2]], 2).shape == (2, 2, 32)


def test_each_lasting_shape_is_captured_once(monkeypatch):
    captured = []
    monkeypatch.setattr(graphs.Replayed, "failed", False)
    monkeypatch.setattr(
        graphs, "capture", lambda _, inputs: captured.append(len(inputs[0])) or torch.ones_like
    )
    replayed = graphs.Replayed()
    results = [int(replayed(torch.zeros_like, torch.empty(size))[0]) for size in [1] * 7 + [2] * 2 + [3] * 5]
    assert captured == [1, 3]
    assert results == [0, 0, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1]


def test_a_failed_capture_falls_back_and_says_so_once(monkeypatch, caplog):
    def unavailable():
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs.Replayed, "failed", False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", unavailable)
    for replayed in (graphs.Replayed(), graphs.Replayed()):
        assert [int(replayed(torch.neg, torch.tensor(i))) for i in range(8)] == [-i for i in range(8)]
    assert caplog.text.count("Graphs do not work here") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("prompts", [[[5, 6, 7]], [[5, 6, 7], [MASK, 8]]])
def test_graphs_change_no_token(monkeypatch, cache, prompts):
    captures, capture = [], graphs.capture
    monkeypatch.setattr(graphs.Replayed, "failed", False)
    monkeypatch.setattr(graphs, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    model = lively_model().to("cuda", torch.float32)
    settings = GenerateSettings(gen_length=24, block_length=12, cache=cache, cfg_scale=1)
    replayed, eager = (denoise(model, prompts, settings.replace(graph=graph)) for graph in (True, False))
    assert captures and not graphs.Replayed.failed
    assert [result.tokens for result in replayed] == [result.tokens for result in eager]
