import json

import pytest
import tokenizers
import torch
from transformers import AutoTokenizer

from forge_lab import ForgeError
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.recipes.generate import complete, load_model, prompt_ids
from forge_lab.settings import GenerateSettings, SampleSettings

from support import small_model

BYTES = Tokenizer.train([], 263)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>\n\n"
)


@pytest.fixture
def instruct(tmp_path):
    """A folder with the special tokens and the turn format of LLaDA-8B-Instruct."""
    backend = tokenizers.Tokenizer.from_str(BYTES.backend.to_str())
    backend.add_special_tokens(["<|startoftext|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    config = {"eos_token": "<|endoftext|>", "bos_token": "<|startoftext|>", "chat_template": TEMPLATE}
    Tokenizer(backend.to_str(), config).save_pretrained(tmp_path)
    small_model(mask_token_id=2, eos_token_id=0, max_position_embeddings=64).save_pretrained(tmp_path)
    return tmp_path


def test_chat_uses_the_template_and_stops_at_the_end_of_the_turn(instruct):
    model, tokenizer = load_model(instruct, "cpu")
    ids = prompt_ids(model, tokenizer, " hi ", chat=True)
    assert ids[:2] == [263, 264] and ids.count(266) == 1
    assert "user<|end_header_id|>\n\nhi<|eot_id|><|start_header_id|>assistant" in tokenizer.decode(ids)

    model.lm_head.register_forward_hook(
        lambda _module, _inputs, logits: logits.index_fill(-1, torch.tensor(266), 99)
    )
    result = complete(model, tokenizer, "hi", GenerateSettings(chat=True, gen_length=8, threshold=0.9))
    assert (result.tokens, result.text, result.finish_reason) == ([266], "", "end")


def test_a_published_template_gives_the_ids_that_transformers_gives(hub):
    folder = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    turn = [{"role": "user", "content": "What is 6 × 7?"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(turn, add_generation_prompt=True)
    ids = prompt_ids(small_model(), Tokenizer.from_pretrained(folder), turn[0]["content"], chat=True)
    assert ids == expected["input_ids"]


def test_masks_in_a_text_are_filled(cli, instruct):
    arguments = ["generate", instruct, "--prompt", "ab<|mask|>cd<|mask|><|mask|>e", "--gen_length", 0]
    result = json.loads(cli(*arguments, "--json"))
    assert result["positions"] == [2, 5, 6]
    first, rest = BYTES.decode(result["tokens"][:1]), BYTES.decode(result["tokens"][1:])
    assert result["text"] == f"{first}cd{rest}e"


def test_an_autoregressive_model_reads_a_mask_as_text():
    assert prompt_ids(small_model(), BYTES, "<|mask|>") == BYTES.encode("<|mask|>") != [2]


def test_a_training_notebooks_samples_work_for_a_diffusion_model():
    assert len(complete(small_model(mask_token_id=2), BYTES, "a", SampleSettings(gen_length=5)).tokens) == 5


@pytest.mark.parametrize(
    ("mask_id", "prompt", "settings", "message"),
    [
        (None, "a", {"threshold": 0.9}, "threshold is for diffusion models"),
        (2, [5], {"chat": True}, "chat needs a text"),
        (2, "<|mask|>", {"chat": True}, "cannot hold"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(mask_id, prompt, settings, message):
    with pytest.raises(ForgeError, match=message):
        complete(small_model(mask_token_id=mask_id), BYTES, prompt, GenerateSettings(**settings))
