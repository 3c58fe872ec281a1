"""What `pretrain --init` can add to a model."""

import pytest
import tokenizers
import torch
import transformers

from forge_lab import ForgeError
from forge_lab.data.fim import Sentinels
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.models import ModelConfig, Transformer
from forge_lab.recipes import pretrain
from forge_lab.recipes.convert import convert
from forge_lab.settings import ConvertSettings, PretrainSettings

from support import losses, small_model


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Shards whose tokenizer has 257 ids and no sentinels."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([""], vocab_size=257, special_tokens=["<|endoftext|>"], show_progress=False)
    root = tmp_path_factory.mktemp("plain")
    Tokenizer(backend.to_str(), {"eos_token": "<|endoftext|>"}).save_pretrained(root)
    return convert(
        ["stdlib"], root / "shards", ConvertSettings(tokenizer=root, max_documents=4, val_fraction=0.3)
    )


def saved(folder, tokenizer, vocab_size=257, **changes):
    model = small_model(vocab_size=vocab_size, **changes)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("rows", "tied"), [(257, True), (257, False), (264, True)])
def test_sentinels_are_added_and_the_old_tokens_keep_their_logits(plain, tmp_path, rows, tied):
    original = saved(tmp_path, plain.tokenizer, vocab_size=rows, tie_word_embeddings=tied)
    settings = PretrainSettings(init=tmp_path, data_dir=plain.path, fim_rate=1)
    data = pretrain.load_data(settings)
    model = pretrain.build_model(settings, data)
    assert Sentinels.find(data.tokenizer)[:3] == (257, 258, 259)
    assert {257, 258, 259} <= set(data.train[0].input_ids)
    assert model.config.vocab_size == data.vocab_size == max(rows, 260)
    ids = torch.arange(30)[None]
    torch.testing.assert_close(model(ids)[..., :257], original(ids)[..., :257])
    assert torch.pdist(model.model.embed_tokens.weight[257:260]).min() > 0


def test_a_run_that_added_sentinels_resumes_loads_and_goes_on_with_the_same_shards(
    pretrained, cli, plain, tmp_path
):
    saved(tmp_path / "init", plain.tokenizer)
    flags = ["--init", tmp_path / "init", "--data_dir", plain.path, "--fim_rate", 0.5, "--schedule_steps", 4]
    whole = pretrained("whole", *flags, "--max_steps", 4)
    pretrained("parts", *flags, "--max_steps", 2)
    assert losses(pretrained("parts", "--extra_steps", 2).path) == losses(whole.path)
    cli("generate", whole.path, "--prompt", "def f(", "--suffix", "):", "--gen_length", 2)

    folder = pretrained(
        "next", "--init", whole.path, "--data_dir", plain.path, "--max_steps", 1
    ).latest_checkpoint()
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("<|fim_middle|>") == [258]
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.shape[0] == 260


def test_a_misspelt_sentinel_is_not_added_beside_the_real_ones(shards, tmp_path):
    saved(tmp_path, shards.tokenizer, vocab_size=400)
    settings = PretrainSettings(
        init=tmp_path, data_dir=shards.path, fim_rate=1, fim_extra_tokens="prefix=<pre>"
    )
    with pytest.raises(ForgeError, match="lacks the sentinels for prefix"):
        pretrain.load_data(settings)


def test_the_context_grows_and_never_shrinks(pretrained, plain, tmp_path):
    saved(tmp_path / "init", plain.tokenizer)
    flags = ["--init", tmp_path / "init", "--data_dir", plain.path, "--max_steps", 1]
    pretrained("long", *flags, "--context", 96, "--rope_theta", 50_000)
    longer = Transformer.from_pretrained(
        pretrained("long", "--extra_steps", 1, "--context", 96).latest_checkpoint()
    )
    assert (longer.config.max_position_embeddings, longer.config.rope_theta) == (96, 50_000)
    short = pretrained("short", *flags, "--context", 8)
    assert ModelConfig.from_pretrained(short.latest_checkpoint()).max_position_embeddings == 32
