import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TemperatureLogitsWarper, TopPLogitsWarper

from forge_lab import ForgeError
from forge_lab.decoding import generate
from forge_lab.decoding.sampling import draw
from forge_lab.settings import GenerateSettings

from support import small_model


def test_a_published_llama_writes_what_it_writes_in_transformers(hub, cli):
    folder = hub("HuggingFaceTB/SmolLM2-135M", ["*.json", "*.txt", "model.safetensors"])
    prompt, tokenizer = "def fibonacci(n):", AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :].tolist()

    ours = json.loads(
        cli("generate", folder, "--prompt", prompt, "--gen_length", 16, "--device", "cpu", "--json")
    )
    assert (ours["tokens"], ours["text"], ours["forward_passes"]) == (
        expected,
        tokenizer.decode(expected),
        16,
    )


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (1.5, 0.7), (1.0, 0.01)])
def test_tokens_are_drawn_as_transformers_would_draw_them(temperature, top_p):
    logits = torch.tensor([[0.3, 2.0, -1.0, 1.2, 0.0, 0.9]])
    expected = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits)).softmax(-1)[
        0
    ]
    drawn = draw(logits.expand(40_000, -1), temperature, top_p, torch.Generator().manual_seed(0))
    shares = drawn.flatten().bincount(minlength=6) / 40_000
    torch.testing.assert_close(shares, expected, atol=0.01, rtol=0)
    assert torch.equal(shares == 0, expected == 0)


def test_the_seed_decides_the_sample():
    settings = [GenerateSettings(temperature=1, gen_length=8, seed=seed) for seed in (1, 1, 2)]
    first, same, other = (generate(small_model(), [1, 2], chosen).tokens for chosen in settings)
    assert first == same != other


def test_it_stops_at_the_end_token_and_at_the_context():
    settings = GenerateSettings(temperature=1, gen_length=100)
    full = generate(small_model(), [1, 2], settings)
    assert (len(full.tokens), full.finish_reason) == (30, "context")
    ended = generate(small_model(), [1, 2], settings, end_ids=[full.tokens[4]])
    assert (ended.tokens, ended.forward_passes, ended.finish_reason) == (full.tokens[:5], 5, "end")


@pytest.mark.parametrize(
    ("prompt", "message"), [([], "empty"), ([1] * 32, "room for 31"), ([400], "id 400"), ([-1], "id -1")]
)
def test_a_bad_prompt_is_refused(prompt, message):
    with pytest.raises(ForgeError, match=message):
        generate(small_model(), prompt, GenerateSettings())
