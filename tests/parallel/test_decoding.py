import json

import pytest

from forge_lab import ForgeError
from forge_lab.models.parallel import check_divides

from support import small_model, torchrun


def test_two_processes_write_the_published_samplers_tokens(fixtures, on_two):
    expected = json.loads((fixtures / "llada_tiny" / "expected_tokens.json").read_text())
    common = [
        "generate",
        fixtures / "llada_tiny",
        "--prompt_ids",
        expected["prompt"],
        "--device",
        "cpu",
        "--json",
    ]
    printed = on_two(
        {
            name: common + [word for key, value in case["settings"].items() for word in (f"--{key}", value)]
            for name, case in expected["cases"].items()
        }
    )
    found = {name: json.loads(text)["tokens"] for name, text in printed.items()}
    assert found == {name: case["tokens"] for name, case in expected["cases"].items()}


HALVES = """
import sys, torch
from forge_lab.recipes.generate import complete, load_model
from forge_lab.models import Transformer
from forge_lab.settings import GenerateSettings

for folder in sys.argv[1:]:
    part, whole = load_model(folder, "cpu")[0], Transformer.from_pretrained(folder)
    for name, weight in part.named_parameters():
        if weight.ndim == 2:
            cut = int(name.endswith(("o_proj.weight", "down_proj.weight")))
            own = whole.get_parameter(name).chunk(2, cut)[torch.distributed.get_rank()]
            assert torch.equal(weight.to_local(), own), name
    ids = torch.tensor([[0, 200, 201, 400]])
    torch.testing.assert_close(part(ids), whole(ids))
    settings = GenerateSettings(gen_length=8, temperature=1)
    assert complete(part, None, [5, 400], settings).tokens == complete(whole, None, [5, 400], settings).tokens
"""


def test_each_process_holds_half_of_every_matrix(tmp_path):
    """With an odd vocabulary, grouped heads, a bias and a tied head."""
    shape = {"vocab_size": 401, "num_key_value_heads": 2}
    small_model(**shape, mask_token_id=2, qkv_bias=True, tie_word_embeddings=False).save_pretrained(
        tmp_path / "llada"
    )
    small_model(**shape, mask_token_id=2, block_size=4, shifted_logits=True).save_pretrained(
        tmp_path / "blocks"
    )
    small_model(**shape).save_pretrained(tmp_path / "llama")
    (script := tmp_path / "halves.py").write_text(HALVES)
    job = torchrun(script, tmp_path / "llada", tmp_path / "blocks", tmp_path / "llama")
    output = job.communicate(timeout=300)[0]
    assert job.returncode == 0, output


@pytest.mark.parametrize(
    ("changes", "parts", "message"),
    [
        ({}, 3, "4 attention heads cannot be divided among 3 processes.*: 1, 2, 4"),
        ({"num_key_value_heads": 2}, 4, "2 key-value heads cannot be divided among 4 processes.*: 1, 2\\."),
        ({"intermediate_size": 66}, 4, "66 MLP features"),
        ({"ternary": "latent"}, 2, "ternary"),
    ],
)
def test_what_does_not_divide_is_refused(changes, parts, message):
    with pytest.raises(ForgeError, match=message):
        check_divides(small_model(**changes).config, parts)
