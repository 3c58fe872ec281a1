import json
import re

import pytest
import torch
from tiny_families import roughened
from transformers import AutoModelForCausalLM, AutoTokenizer, TemperatureLogitsWarper, TopPLogitsWarper

from forge_lab import ForgeError
from forge_lab.decoding import generate, generate_batch
from forge_lab.decoding.sampling import draw
from forge_lab.models import Transformer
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


@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_every_token_of_a_vocabulary_that_is_no_square_gets_its_share(top_p):
    logits, count = torch.randn(1, 203, generator=torch.Generator().manual_seed(1)), 50_000
    expected = count * TopPLogitsWarper(top_p)(None, logits).softmax(-1)[0]
    drawn = draw(logits.expand(count, -1), 1, top_p, torch.Generator().manual_seed(3)).flatten().bincount()
    assert len(drawn) <= 203
    drawn, kept = torch.nn.functional.pad(drawn, (0, 203 - len(drawn))), expected > 0
    chi_square, freedom = ((drawn - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert not drawn[~kept].any() and chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(("temperature", "top_p"), [(1e-300, 0.999), (1.0, 1e-9), (1e300, 1e-9)])
def test_extreme_settings_draw_an_allowed_token(temperature, top_p):
    logits = torch.tensor([[3.0, -torch.inf, 1.0, 2.0, -torch.inf]]).expand(200, -1)
    assert draw(logits, temperature, top_p, torch.Generator().manual_seed(0)).unique().tolist() == [0]


def test_top_p_keeps_no_more_of_equal_tokens_than_it_needs():
    assert draw(torch.zeros(500, 8), 1, 0.3, torch.Generator().manual_seed(0)).unique().tolist() == [0, 1, 2]


class Negated(Transformer):
    def forward(self, input_ids):
        return -super().forward(input_ids)


class NegatedWithCache(Transformer):
    def forward(self, input_ids, **options):
        return -super().forward(input_ids, **options)


@pytest.mark.parametrize("kind", [Negated, NegatedWithCache])
@pytest.mark.parametrize("changes", [{}, {"mask_token_id": 2}, {"mask_token_id": 2, "block_size": 4}])
def test_a_subclass_decodes_through_its_own_forward(kind, changes):
    twin = roughened(small_model(tie_word_embeddings=False, **changes))
    model = kind(twin.config)
    model.load_state_dict(twin.state_dict())
    twin.lm_head.weight.data.neg_()
    found, expected = (
        generate_batch(each, [[5, 6, 7], [8]], GenerateSettings(gen_length=9)) for each in (model, twin)
    )
    assert [result.tokens for result in found] == [result.tokens for result in expected]


def test_streaming_and_stop_strings_from_the_command_line(cli, shards, tmp_path):
    roughened(small_model(vocab_size=shards.vocab_size)).save_pretrained(tmp_path)
    shards.tokenizer.save_pretrained(tmp_path)
    command = ["generate", tmp_path, "--prompt", "def ", "--temperature", 1, "--device", "cpu", "--json"]
    text = json.loads(cli(*command))["text"]
    assert cli(*command[:-1]) == f"def {text}\n"
    stop = re.findall("[a-z]{2}", text)[2]
    cut = json.loads(cli(*command, "--stop", stop, "--stop", "never there"))
    assert (cut["text"], cut["finish_reason"]) == (text[: text.index(stop)], "stop")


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
