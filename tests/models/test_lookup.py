"""Guessing from the prompt, and computing a shared start once. Both must leave every token as it is."""

import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_families import roughened

from forge_lab.decoding import PrefixCache, generate, generate_batch, graphs, prefixes, stream
from forge_lab.decoding.lookup import WIDTHS, Lookup
from forge_lab.evaluation import Scorer, continuation_row
from forge_lab.models.causal import CausalModel
from forge_lab.models.ternary import pack, ternarize
from forge_lab.models.transformer import Backbone
from forge_lab.settings import GenerateSettings

from support import small_model

SETTINGS = GenerateSettings(gen_length=70)
PLAIN = {"cache": "none"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPTS = [[5, 6, 7, 8] * 5, [9] * 12, [11, 12, 13] * 7]


def looping(**changes):
    """A model that repeats itself for a while and then does not, so that guesses are right and wrong."""
    shape = {"vocab_size": 16, "hidden_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 100}
    return roughened(small_model(**shape | changes, tie_word_embeddings=False), 0.07).eval()


def of_transformers(kind, **changes):
    shape = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 100}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape | changes, pad_token_id=0, eos_token_id=1)
    return CausalModel(roughened(transformers.AutoModelForCausalLM.from_config(config), 0.1)).eval()


def tokens_given(monkeypatch):
    """Return a list that gets the number of tokens in each later pass. A hook would count as a user's code."""
    counts, forward = [], Backbone.forward

    @functools.wraps(forward)
    def counted(self, ids, **options):
        counts.append(ids.numel())
        return forward(self, ids, **options)

    monkeypatch.setattr(Backbone, "forward", counted)
    return counts


def test_the_longest_match_is_followed_and_a_loop_goes_on():
    assert Lookup([1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3]).guess(3) == (3, [4, 9, 2])
    assert Lookup([7, 1, 2, 1, 2]).guess(5) == (2, [1, 2, 1, 2, 1])
    assert Lookup([1, 2, 3, 2]).guess(5) == Lookup([1]).guess(5) == (0, [])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("draw", [{}, {"temperature": 0.15, "top_p": 0.9}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", ["dense", "window", "packed"])
def test_guesses_save_passes_and_change_no_token(device, graph, draw, kind, monkeypatch):
    if draw:  # whether samples hold a long match is up to the device's generator
        monkeypatch.setitem(WIDTHS, "cuda", {2: 16})
    model = looping(sliding_window=6 if kind == "window" else None)
    model = (pack(ternarize(model)) if kind == "packed" else model).to(device)
    chosen = SETTINGS.replace(**draw, graph=graph)
    expected = generate_batch(model, PROMPTS, chosen.replace(lookup=False), batch_size=1)
    assert [result.forward_passes for result in expected] == [70] * 3
    alone = generate_batch(model, PROMPTS, chosen, batch_size=1)
    assert alone == generate_batch(model, PROMPTS, chosen) == expected
    assert min(result.forward_passes for result in alone) < 70


@pytest.mark.parametrize("device", DEVICES)
def test_rows_that_end_at_different_passes_share_guesses(device):
    model, prompts = looping(max_position_embeddings=96).to(device), [[9] * 70, [9] * 12, [9] * 40]
    found = generate_batch(model, prompts, SETTINGS)
    assert found == generate_batch(model, prompts, SETTINGS.replace(**PLAIN))
    assert [len(result.tokens) for result in found] == [26, 70, 56] and found[1].forward_passes < 70


@pytest.mark.gpu
def test_a_guess_is_replayed_as_a_graph(monkeypatch):
    widths, capture = [], graphs.capture
    monkeypatch.setenv("FORGE_LAB_CHECK", "never")
    monkeypatch.setattr(graphs.Replayed, "failed", False)
    monkeypatch.setattr(
        graphs, "capture", lambda f, inputs: widths.append(inputs[0].shape[1]) or capture(f, inputs)
    )
    model, chosen = looping(max_position_embeddings=256).to("cuda"), SETTINGS.replace(gen_length=200)
    assert generate(model, PROMPTS[1], chosen) == generate(model, PROMPTS[1], chosen.replace(**PLAIN))
    assert 16 in widths and not graphs.Replayed.failed


@pytest.mark.parametrize(
    ("kind", "changes", "guesses"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 6}, False),
        ("rwkv", {}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}, False),
    ],
)
def test_a_model_of_transformers_guesses_if_its_cache_can_be_cut(kind, changes, guesses):
    model = of_transformers(kind, **changes)
    found = generate_batch(model, PROMPTS, SETTINGS.replace(gen_length=90), batch_size=1)
    assert found == generate_batch(
        model, PROMPTS, SETTINGS.replace(gen_length=90, lookup=False), batch_size=1
    )
    assert any(result.forward_passes < len(result.tokens) for result in found) == guesses


@pytest.mark.parametrize("build", [looping, lambda: of_transformers("llama")], ids=["ours", "transformers"])
def test_a_conversation_keeps_no_wrong_guess_and_stops_inside_a_right_one(build, shards):
    model, cache, prompt, saved = build(), PrefixCache(), PROMPTS[1], 0
    for length in (17, 9, 23):
        chosen, pieces = SETTINGS.replace(gen_length=length), []
        found = stream(model, prompt, chosen, pieces.append, tokenizer=shards.tokenizer, cache=cache)
        assert found.tokens == generate(model, prompt, chosen.replace(**PLAIN)).tokens
        assert "".join(pieces) == found.text and cache.tokens == [*prompt, *found.tokens[:-1]]
        stop = {"tokenizer": shards.tokenizer, "stop": found.text[-4:-1]}
        assert generate_batch(model, [prompt], chosen, **stop) == generate_batch(
            model, [prompt], chosen.replace(**PLAIN), **stop
        )
        prompt, saved = [*prompt, *found.tokens, 3], saved + length - found.forward_passes
    assert saved > 0


def test_a_hook_sees_one_token_a_pass():
    model, widths = looping(), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    generate(model, PROMPTS[1], SETTINGS)
    assert widths == [12] + [1] * 69


@pytest.mark.parametrize("device", DEVICES)
def test_the_samples_of_a_prompt_read_it_once(device, monkeypatch):
    monkeypatch.setenv("FORGE_LAB_CHECK", "never")
    model, chosen = looping().to(device), GenerateSettings(gen_length=6, temperature=1)
    prompts, seeds = [PROMPTS[0], PROMPTS[2]] * 4, range(8)
    expected = generate_batch(model, prompts, chosen.replace(**PLAIN), seeds=seeds)
    counts = tokens_given(monkeypatch)
    assert generate_batch(model, prompts, chosen, seeds=seeds) == expected
    assert counts[0] == 20 + 21 + 6  # each further sample computes the prompt's last token again


def test_shots_and_questions_are_read_once(monkeypatch):
    monkeypatch.setitem(prefixes.PASS_TOKENS, "cpu", 50)
    model, shots = looping(), list(range(16)) * 2
    rows = [continuation_row([*shots, *[n] * 10], [c, 1, 2]) for n in range(5) for c in range(4)]
    counts = tokens_given(monkeypatch)
    Scorer(model, None).likelihoods(rows)
    assert len(counts) > 2 and sum(counts) == len(shots) + 5 * 9 + 20 * 3


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.lists(st.integers(0, 2), max_size=6), st.integers(1, 5)), max_size=12
    ),
    st.integers(1, 40),
    st.sampled_from([None, 8]),
)
def test_rows_that_share_their_start_score_as_they_do_alone(shapes, most, window):
    model, rows, expected = looping(sliding_window=window), [], []
    for shared, own, scored in shapes:
        ids = [*(np.arange(shared + 1) % 13).tolist(), *own]
        start = max(len(ids) - scored, 1)
        rows.append(continuation_row(ids[:start], ids[start:]))
        with torch.no_grad():
            log_probs = model(torch.tensor([ids]))[0].log_softmax(-1)
        expected.append(sum(log_probs[n - 1, ids[n]].item() for n in range(start, len(ids))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(prefixes.PASS_TOKENS, "cpu", most)
        found = [score for score, _ in Scorer(model, None).likelihoods(rows)]
    assert found == pytest.approx(expected, abs=1e-4)
