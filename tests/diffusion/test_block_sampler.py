"""Decoding block-diffusion and shifted models. The judge of a cache is recomputing everything."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge_lab import ForgeError
from forge_lab.decoding import PrefixCache, denoise, generate_batch, passes, stream
from forge_lab.settings import GenerateSettings
from forge_lab.widgets.denoising import player

from support import small_model

MASK = 2


def lively(**changes):
    """Weights large enough that each token matters to the others, in fp64 so that no near tie flips."""
    shape = {"mask_token_id": MASK, "block_size": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
    model = small_model(**shape | changes)
    for weight in model.parameters():
        weight.data *= 25 if weight.ndim > 1 else 1
    return model.double()


MODEL = lively()
MODELS = [MODEL, lively(shifted_logits=True), lively(block_size=3, max_position_embeddings=16)]


def one(prompt, model=MODEL, end_ids=(), **settings):
    return denoise(model, [prompt], GenerateSettings(**settings), end_ids=end_ids)[0]


def history(result):
    return result.tokens, result.decided_at, result.forward_passes, result.finish_reason


@given(
    model=st.sampled_from(MODELS),
    prompts=st.lists(st.lists(st.sampled_from([MASK, 3, 50, 399]), max_size=12), min_size=1, max_size=3),
    settings=st.fixed_dictionaries(
        {"gen_length": st.integers(1, 14), "temperature": st.sampled_from([0, 1])},
        optional={"block_length": st.integers(1, 3), "cfg_scale": st.just(1.5)},
    ),
    rule=st.sampled_from(
        [
            *[{}, {"threshold": 0.3}, {"remasking": "random"}, {"threshold": 0.3, "open_blocks": 2}],
            *[
                {"factor": 2.5, "open_blocks": 3, "open_at": 0},
                {"threshold": 0.15, "open_blocks": 4, "open_at": 0},
            ],
        ]
    ),
    end_ids=st.sampled_from([(), range(100, 160)]),
)
def test_a_cached_batch_gives_what_recomputing_each_prompt_alone_gives(
    model, prompts, settings, rule, end_ids
):
    prompts = [[7, *prompt] for prompt in prompts]
    together = denoise(model, prompts, GenerateSettings(**settings, **rule), end_ids=end_ids)
    for prompt, result in zip(prompts, together, strict=True):
        alone = one(prompt, model, end_ids, cache="none", **settings, **rule)
        assert history(result) == history(alone)
        assert result.confidences == pytest.approx(alone.confidences, abs=1e-4)
        assert MASK not in result.filled(prompt)


def windows_of(model, prompt, **settings):
    windows = []
    hook = model.model.register_forward_pre_hook(
        lambda _, __, named: windows.append(named["positions"][0].tolist()), with_kwargs=True
    )
    result = one(prompt, model, **settings)
    hook.remove()
    return result, [(window[0], window[-1] + 1) for window in windows]


@pytest.mark.parametrize("model", MODELS[:2])
def test_the_prompt_and_a_finished_block_are_stored_by_a_pass_that_decodes(model):
    result, windows = windows_of(model, [5] * 10, gen_length=6)
    assert windows == [(0, 12), (8, 12), (8, 16), (12, 16), (12, 16), (12, 16)]
    assert sorted(result.decided_at) == [1, 2, 3, 4, 5, 6]


def test_a_long_prompt_runs_in_pieces(monkeypatch):
    prompts, settings = [[*range(3, 22)], [5, 6]], GenerateSettings(gen_length=5)
    expected = [history(result) for result in denoise(MODEL, prompts, settings)]
    monkeypatch.setattr(passes, "PREFILL_PIECE", 9)
    assert [history(result) for result in denoise(MODEL, prompts, settings)] == expected
    assert windows_of(MODEL, prompts[0], gen_length=1)[1] == [(0, 8), (8, 16), (16, 20)]


def test_open_blocks_commit_confident_tokens_ahead():
    single = one([5], gen_length=27, threshold=0.3)
    several, windows = windows_of(MODEL, [5], gen_length=27, threshold=0.3, open_blocks=3, open_at=0)
    assert several.forward_passes == len(windows) < single.forward_passes
    assert (
        one([5], gen_length=23, threshold=0, open_blocks=3, open_at=0).decided_at
        == [1] * 11 + [2] * 4 + [3] * 8
    )
    assert max(end - start for start, end in windows) == 16
    passes_of = [several.decided_at[max(start, 0) : start + 4] for start in range(-1, 27, 4)]
    assert any(min(later) < max(earlier) for earlier, later in itertools.pairwise(passes_of))
    assert history(one([5], gen_length=27, threshold=0.3, open_blocks=3, open_at=1)) == history(single)


def test_a_shifted_blocks_first_token_waits_for_the_block_before():
    passes_of = [0, *one([5], MODELS[1], gen_length=31, threshold=0.2, open_blocks=3, open_at=0).decided_at]
    assert all(passes_of[start] > max(passes_of[:start]) for start in range(4, 32, 4))
    assert any(min(passes_of[start : start + 4]) < passes_of[start] for start in range(4, 32, 4))


def test_the_length_changes_no_token_and_need_not_fit():
    longest = one([5, 6], gen_length=10**9)
    assert (len(longest.tokens), longest.finish_reason) == (30, "context")
    for length in (1, 5, 6):
        result = one([5, 6], gen_length=length)
        assert (result.tokens, result.finish_reason) == (longest.tokens[:length], "gen_length")


@pytest.mark.parametrize("size", [4, 0])
def test_text_is_streamed_as_it_settles_and_a_stop_string_ends_the_work(shards, size):
    tokenizer, calls = shards.tokenizer, []
    model = lively(vocab_size=tokenizer.vocab_size)
    model.model.register_forward_pre_hook(lambda *_: calls.append(1))
    settings, pieces = GenerateSettings(gen_length=24, block_length=4, block_size=size), []
    whole = stream(
        model, [5, MASK, 9], settings, lambda text: pieces.append((len(calls), text)), tokenizer=tokenizer
    )
    assert (
        "".join(text for _, text in pieces) == whole.text == tokenizer.decode(whole.filled([5, MASK, 9])[1:])
    )
    assert len(pieces) >= 5 and pieces[0][0] <= 4
    assert f"of {whole.forward_passes} passes" in player(whole, [5, MASK, 9], tokenizer).data
    calls.clear()
    stop = pieces[3][1]
    [cut] = generate_batch(model, [[5, MASK, 9]], settings, tokenizer=tokenizer, stop=[stop])
    assert cut.finish_reason == "stop" and whole.text.startswith(cut.text + stop)
    assert len(calls) <= pieces[3][0] and model.config.block_size == 4


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_an_approximate_cache_reads_a_shifted_models_logits_from_the_right_place(cache):
    """One layer's keys depend on their own token alone, so nothing in its cache goes stale."""
    model, prompt = (
        lively(block_size=None, shifted_logits=True, num_hidden_layers=1),
        [7, MASK, 9, MASK, MASK, 5],
    )
    cached, plain = (one(prompt, model, gen_length=7, block_length=3, cache=kind) for kind in (cache, "none"))
    assert history(cached) == history(plain)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([5], {"cache": "dual"}, "own is exact"),
        ([5], {"block_length": 8}, "exceeds this model's blocks of 4"),
        ([5], {"open_blocks": 2}, "Give threshold or factor"),
        ([5], {"open_blocks": 2, "factor": 1, "block_size": 0, "cache": "prefix"}, "one block at a time"),
        ([5], {"gen_length": 11, "steps": 2}, "at least 3 steps, not 2. Raise steps.$"),
        ([MASK, 5], {}, "cannot fill the first"),
    ],
)
def test_bad_input_is_refused(prompt, settings, message):
    with pytest.raises(ForgeError, match=message):
        one(prompt, MODELS[1], **settings)
    assert MODELS[1].config.block_size == 4


@pytest.mark.parametrize("model", MODELS[:2])
@pytest.mark.parametrize(
    ("changes", "reuses"),
    [
        ({}, True),
        ({"threshold": 0.3, "open_blocks": 2}, True),
        ({"cfg_scale": 1.5}, False),
        ({"cache": "none"}, False),
        ({"block_size": 2}, False),
    ],
)
def test_a_later_turn_reuses_finished_blocks_and_gives_the_same_tokens(model, changes, reuses, shards):
    def turn(prompt, cache, /, **more):
        settings = GenerateSettings(gen_length=9, **more)
        return stream(model, prompt, settings, len, tokenizer=shards.tokenizer, cache=cache)

    first = list(range(10, 20))
    talk = first + turn(first, None).tokens + [30, 31]
    # The same text continued, cut at and inside a block, edited in its second block, and with a hole there.
    edited, holed = ([*talk[:6], token, *talk[7:]] for token in (99, MASK))
    for prompt, shared in [(talk, 16), (talk[:8], 4), (talk[:9], 8), (edited, 4), (holed, 4)]:
        turn(first, cache := PrefixCache())
        found, expected = turn(prompt, cache, **changes), turn(prompt, None, **changes)
        assert history(found) == history(expected)
        assert found.confidences == pytest.approx(expected.confidences, abs=1e-4)
        assert cache.reused == (shared if reuses else 0)
