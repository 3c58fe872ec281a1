"""A prompt's result depends on neither its batch nor anything random but the seed, and NaN is never decoded."""

import pytest
import torch
import transformers
from tiny_families import roughened

from forge_lab import ForgeError
from forge_lab.decoding import generate_batch
from forge_lab.decoding.checks import choose_path
from forge_lab.evaluation import Scorer, continuation_row
from forge_lab.models.causal import CausalModel
from forge_lab.settings import EvalSettings, GenerateSettings

from support import small_model

PROMPTS = [list(range(3 + length, 3 + 2 * length)) for length in (2, 7, 7, 13)]
# Phi-3 changes every position's encoding once the longest row passes 14 tokens, which here it does while decoding.
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}
KINDS = {
    "gpt2": {},
    "rwkv": {},
    "trocr": {"d_model": 32, "decoder_ffn_dim": 32, "init_std": 0.3},  # its positions count the padding
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 14},
}


class MixesRows(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0) / 2


def build(kind):
    if kind in KINDS:
        shape = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
        shape |= {
            "num_attention_heads": 4,
            "max_position_embeddings": 64,
            "pad_token_id": 0,
            "eos_token_id": 1,
        }
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **shape | KINDS[kind])
        return CausalModel(roughened(transformers.AutoModelForCausalLM.from_config(config))).eval()
    model = roughened(small_model(mask_token_id=2 if "diffusion" in kind else None)).eval()
    if "mixing" in kind:
        model.model.layers[0].mlp = MixesRows()
    return model


@pytest.mark.parametrize("kind", [*KINDS, "mixing", "mixing diffusion"])
def test_a_prompt_in_a_batch_gets_what_it_gets_alone(kind):
    model, settings = build(kind), GenerateSettings(gen_length=5)
    alone = [generate_batch(model, [prompt], settings)[0].tokens for prompt in PROMPTS]
    assert [result.tokens for result in generate_batch(model, PROMPTS, settings)] == alone
    assert choose_path(model, PROMPTS, settings, 16) == ("mixing" in kind, 16 if kind == "gpt2" else 1)
    rows = [continuation_row(prompt, [5, 6, 7]) for prompt in PROMPTS]
    together, single = (
        [
            found.log_prob
            for found in Scorer(model, None, EvalSettings(batch_size=n, draws=2)).likelihoods(rows)
        ]
        for n in (16, 1)
    )
    assert together == pytest.approx(single, abs=1e-4)


@pytest.mark.parametrize("kind", ["dense", "hooked", "diffusion", "gpt2"])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_logit_that_is_not_finite_is_reported(kind, temperature, value):
    model = build(kind)
    if kind == "hooked":
        model.register_forward_hook(lambda *_: None)
    with torch.no_grad():
        (model.head if kind in KINDS else model.lm_head).weight[90] = value
    with pytest.raises(ForgeError, match="not finite"):
        generate_batch(model, PROMPTS, GenerateSettings(gen_length=3, temperature=temperature))


def test_a_sample_depends_on_the_seed_and_not_on_the_other_prompts(shards):
    def samples(prompts, seed=0):
        settings = EvalSettings(gen_length=4, temperature=1, seed=seed)
        return [
            result.tokens for result in Scorer(build("dense"), shards.tokenizer, settings).complete(prompts)
        ]

    first, again = samples([PROMPTS[1]] * 2)
    assert samples(PROMPTS)[1] == first != again and samples([PROMPTS[1]], seed=1) != [first]
