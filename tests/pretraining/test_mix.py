import shutil
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge_lab import ForgeError
from forge_lab.data.mix import MixedExamples
from forge_lab.recipes import pretrain
from forge_lab.recipes.convert import convert
from forge_lab.settings import ConvertSettings, PretrainSettings

from support import losses, write_jsonl

SMALL = ["--depth", 1, "--max_lr", 3e-3, "--warmup_steps", 1]


@pytest.fixture
def numbers(shards, tmp_path):
    source = write_jsonl(tmp_path / "numbers.jsonl", [{"text": f"{n} {n * n} " * 20} for n in range(20)])
    return convert([source], tmp_path / "numbers", ConvertSettings(tokenizer=shards.path, val_fraction=0.3))


class Labels:
    def __init__(self, name):
        self.name = name

    def __getitem__(self, index):
        return self.name, index


@given(weights=st.lists(st.integers(1, 50), min_size=1, max_size=5), count=st.integers(1, 200))
def test_each_source_gives_its_share_in_order_and_skips_nothing(weights, count):
    mixed = MixedExamples([Labels(n) for n in range(len(weights))], list(map(Fraction, weights)))
    drawn = [mixed[index] for index in range(count)]
    for number, weight in enumerate(weights):
        own = [index for name, index in drawn if name == number]
        assert own == list(range(len(own)))
        assert abs(len(own) - count * weight / sum(weights)) <= len(weights) / 2


def test_a_mix_logs_each_folders_own_loss_and_resumes_exactly(pretrained, cli, shards, numbers, tmp_path):
    mix = ["--mix", f"{shards.path}=0.7,{numbers.path}=0.3", "--fim_rate", 0.5, "--schedule_steps", 6, *SMALL]
    whole = pretrained("whole", *mix, "--max_steps", 6)
    pretrained("parts", *mix, "--max_steps", 2)
    pretrained("parts", "--extra_steps", 2, "--num_workers", 1)
    moved = shutil.copytree(numbers.path, tmp_path / "moved")
    parts = pretrained("parts", "--extra_steps", 2, "--mix", f"{moved}=3,{shards.path}=7")
    assert losses(parts.path) == losses(whole.path)
    other_weights = ["--extra_steps", 1, "--mix", f"{moved}=1,{shards.path}=1"]
    assert "other data" in cli("pretrain", "--run_dir", parts.path, *other_weights, status=1)

    last = whole.rows("val_loss")[-1]
    for folder in (shards.path, numbers.path):
        alone = pretrained(f"on_{folder.name}", "--init", whole.path, "--data_dir", folder, "--max_steps", 1)
        assert last[f"val_loss_{folder.name}"] == pytest.approx(alone.rows("val_loss")[0]["val_loss"])


def test_text_and_instructions_mix_under_either_objective(shards, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"instruction": "a", "output": str(n)} for n in range(20)])
    chat = convert([rows], tmp_path / shards.path.name, ConvertSettings(tokenizer=shards.path))
    settings = PretrainSettings(mix={shards.path: 1, chat.path: 1}, context=64)
    data = pretrain.load_data(settings.replace(fim_rate=1))
    prefix = shards.tokenizer.backend.token_to_id("<|fim_prefix|>")
    assert sum(prefix in data.train[index].input_ids for index in range(10)) == 5
    assert len(data.val_sources) == 2  # although the folders have one name

    data = pretrain.load_data(settings.replace(objective="diffusion"))
    examples = [
        part[index] for part in (data.train, data.val, *data.val_sources.values()) for index in (0, 1)
    ]
    assert {(len(example.input_ids), len(example.weights)) for example in examples} == {(64, 64)}


def test_folders_with_different_tokenizers_are_refused(shards, tmp_path):
    other = convert(["stdlib"], tmp_path / "other", ConvertSettings(vocab_size=400, max_documents=2))
    with pytest.raises(ForgeError, match="different tokenizers"):
        pretrain.load_data(PretrainSettings(mix={shards.path: 1, other.path: 1}))
    with pytest.raises(ForgeError, match="data_dir or mix, not both"):
        pretrain.load_data(PretrainSettings(mix={shards.path: 1}, data_dir=other.path))


@pytest.mark.parametrize(
    "text", ["/a,b=7e-1,/lr=3/c=.3", " /a,b = 0.7 , /lr=3/c=0.3,", '{"/a,b": 0.7, "/lr=3/c": 0.3}']
)
def test_a_mix_is_read_however_it_is_spelt(text):
    assert PretrainSettings(mix=text).mix == {"/a,b": 0.7, "/lr=3/c": 0.3}


@pytest.mark.parametrize(
    "text", ["", "a", "a=1,b", "a=0", "a=-1,b=2", "a=1,./a=2", "a=70%,b=30%", "a=1e999", "{"]
)
def test_a_mix_that_makes_no_sense_is_refused(text):
    with pytest.raises(ForgeError, match="mix cannot be"):
        PretrainSettings(mix=text)
