"""Batches, stop strings, streaming and the cache between turns, for every kind of model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from forge_lab import ForgeError
from forge_lab.decoding import PrefixCache, denoise, generate, generate_batch, stream
from forge_lab.decoding.continuations import Continuation, Endings
from forge_lab.models.causal import CausalModel
from forge_lab.settings import GenerateSettings

from support import small_model

PROMPTS = [[5, 6, 7], [9], list(range(100, 127)), [300, 301, 302, 303, 304, 305, 306], [9]]
SETTINGS = GenerateSettings(gen_length=8)


def lively(**changes):
    model = small_model(num_key_value_heads=2, tie_word_embeddings=False, **changes)
    for weight in model.parameters():
        weight.data *= 15 if weight.ndim > 1 else 1
    return model.eval()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    ours, folder = lively(), tmp_path_factory.mktemp("model")
    ours.save_pretrained(folder)
    theirs = CausalModel(AutoModelForCausalLM.from_pretrained(folder))
    theirs.context = ours.config.max_position_embeddings
    return {
        "ours": ours,
        "window": lively(sliding_window=4),
        "transformers": theirs,
        "diffusion": lively(mask_token_id=2, max_position_embeddings=40),
    }


@pytest.mark.parametrize("draw", [{}, {"temperature": 1}, {"temperature": 2, "top_p": 0.8}], ids=str)
@pytest.mark.parametrize("kind", ["ours", "window", "transformers", "diffusion"])
def test_a_batch_gives_what_each_prompt_gives_alone(models, kind, draw):
    model, chosen, seeds, ends = models[kind], SETTINGS.replace(**draw), [0, 0, 0, 7, 8], range(40)
    done = []
    together = generate_batch(
        model, PROMPTS, chosen, end_ids=ends, seeds=seeds, batch_size=4, progress=done.append
    )
    assert done == ([4, 1] if kind == "diffusion" else [1] * 5)
    for prompt, seed, result in zip(PROMPTS, seeds, together, strict=True):
        [alone] = generate_batch(model, [prompt], chosen.replace(seed=seed), end_ids=ends)
        assert (result.tokens, result.finish_reason) == (alone.tokens, alone.finish_reason)
    assert (together[1].tokens != together[4].tokens) == bool(draw)


@pytest.mark.parametrize("temperature", [0, 1])
def test_our_batch_is_that_of_transformers(models, temperature):
    chosen = SETTINGS.replace(temperature=temperature)
    ours, theirs = (generate_batch(models[kind], PROMPTS, chosen) for kind in ("ours", "transformers"))
    assert ours == theirs and [len(result.tokens) for result in ours] == [8, 8, 5, 8, 8]
    assert [result.finish_reason for result in ours[1:3]] == ["gen_length", "context"]


def test_a_batch_makes_the_passes_of_one_prompt():
    model, passes = lively(), []
    model.lm_head.register_forward_hook(lambda *call: passes.append(len(call[-1])))
    generate_batch(model, [[5] * n for n in range(1, 17)], SETTINGS)
    assert passes == [16] * 8


@pytest.mark.parametrize("kind", ["ours", "transformers", "diffusion"])
def test_a_stop_string_across_two_tokens_ends_only_its_own_row(models, shards, kind):
    model, tokenizer = models[kind], shards.tokenizer
    full = generate_batch(model, PROMPTS[:2], SETTINGS, tokenizer=tokenizer)
    assert full[0].text == tokenizer.decode(full[0].tokens)
    cut = len(tokenizer.decode(full[0].tokens[:4]))
    stop = full[0].text[cut - 1 : cut + 1]
    stopped, other = generate_batch(model, PROMPTS[:2], SETTINGS, tokenizer=tokenizer, stop=["never", stop])
    assert (stopped.text, stopped.finish_reason) == (full[0].text.partition(stop)[0], "stop")
    assert stopped.tokens == full[0].tokens[:5] and other.text == full[1].text.partition(stop)[0]
    pieces = []
    streamed = stream(model, PROMPTS[0], SETTINGS, pieces.append, tokenizer=tokenizer, stop=stop)
    assert "".join(pieces) == streamed.text == stopped.text and len(pieces) > 1


@settings(max_examples=200)
@given(
    text=st.text("ab é😀\n", min_size=1, max_size=12),
    stop=st.lists(st.text("ab😀\n", min_size=1, max_size=3), max_size=2),
    at_once=st.integers(1, 8),
)
def test_pieces_add_up_however_the_tokens_are_read(shards, text, stop, at_once):
    tokenizer, results = shards.tokenizer, []
    prompt, tokens = tokenizer.encode_piece("a😀😀b"), tokenizer.encode_piece(text)
    for size in (1, at_once):
        pieces = []
        row = Continuation(prompt, len(tokens), 99, Endings((), stop, tokenizer), pieces.append)
        for start in range(0, len(tokens), size):
            row.extend(tokens[start : start + size])
        results.append(result := row.result())
        assert "".join(pieces) == result.text and not any(each in result.text for each in stop)
    assert results[0] == result and (result.finish_reason == "stop") == any(each in text for each in stop)
    assert text.startswith(tuple(result.text + each for each in stop)) or text == result.text


def test_a_diffusion_text_starts_at_the_first_mask_and_has_no_end_token(models, shards):
    model, prompt, tokenizer = models["diffusion"], [70, 2, 71], shards.tokenizer
    first, *rest = denoise(model, [prompt], SETTINGS)[0].tokens
    [ended] = generate_batch(model, [prompt], SETTINGS, tokenizer=tokenizer, end_ids=rest[2:3])
    before = rest[: rest.index(rest[2])]
    assert (ended.text, ended.finish_reason) == (tokenizer.decode([first, 71, *before]), "end")
    [filled] = generate_batch(model, [prompt], SETTINGS.replace(gen_length=0), tokenizer=tokenizer)
    assert filled.text == tokenizer.decode(filled.filled(prompt)[1:])


@pytest.mark.parametrize("kind", ["ours", "window", "transformers"])
def test_a_later_turn_computes_only_what_is_new(models, shards, kind):
    model, cache, chosen, fed = models[kind], PrefixCache(), SETTINGS.replace(gen_length=4), []
    embedding = next(module for module in model.modules() if isinstance(module, torch.nn.Embedding))

    def turn(prompt, new):
        fed.clear()
        with embedding.register_forward_hook(lambda _, ids, __: fed.append(ids[0].shape[1])):
            tokens = stream(model, prompt, chosen, len, tokenizer=shards.tokenizer, cache=cache).tokens
        assert (fed[0], cache.reused) == (new, len(prompt) - new)
        assert tokens == generate(model, prompt, chosen).tokens
        return prompt + tokens

    second = turn([*turn([5, 6, 7], 3), 8, 9], 3)
    turn(second[:9], 1)  # the same question again
    turn([*second[:4], 399, 398], 2)  # an edited one
    stream(lively(seed=1), [5, 6, 7], chosen, len, tokenizer=shards.tokenizer, cache=cache)
    assert cache.reused == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": ["x"]}, "need a tokenizer"),
        ({"stop": [""]}, "empty"),
        ({"seeds": [1, 2]}, "2 seeds for 1 prompts"),
        ({"batch_size": 0}, "batch_size"),
        ({"settings": SETTINGS.replace(threshold=0.5)}, "threshold is for diffusion"),
    ],
)
def test_bad_options_are_refused(models, options, message):
    arguments = {"settings": SETTINGS} | options
    with pytest.raises(ForgeError, match=message):
        generate_batch(models["ours"], [[5]], **arguments)


@pytest.mark.parametrize("kind", ["ours", "transformers"])
def test_nothing_to_do_and_nothing_to_sample_from(models, kind):
    model = models[kind]
    assert generate_batch(model, [], SETTINGS) == []
    assert generate(model, [5], SETTINGS.replace(gen_length=0)).tokens == []
    head = model.head if kind == "transformers" else model.lm_head
    with (
        head.register_forward_hook(lambda *call: call[-1] * torch.nan),
        pytest.raises(ForgeError, match="not finite"),
    ):
        generate(model, [5], SETTINGS.replace(temperature=1))
