import random

import pytest

from forge_lab.data.windows import next_token_data
from forge_lab.recipes.convert import convert
from forge_lab.recipes.infill import fim_settings_of, infill, middle_loss
from forge_lab.settings import ConvertSettings, FimSettings, GenerateSettings, TrainSettings
from forge_lab.training import CrossEntropy, fit

from support import small_model, write_jsonl

FIM = FimSettings(fim_rate=0.8, fim_spm_rate=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model of texts such as <aaaa>, in which only the suffix tells the letter when the prefix is short."""
    folder, rng = tmp_path_factory.mktemp("infill"), random.Random(0)
    source = write_jsonl(folder / "a.jsonl", [{"text": f"<{rng.choice('abcd') * 4}>"} for _ in range(4000)])
    shards = convert([source], folder / "shards", ConvertSettings(vocab_size=263, val_fraction=0))
    data, model = next_token_data(shards, 32, 0, FIM), small_model(vocab_size=263, hidden_size=64)
    chosen = {"batch_size": 16, "grad_accum": 1, "max_lr": 0.005, "warmup_steps": 20, "num_workers": 0}
    fit(
        CrossEntropy(model),
        data,
        TrainSettings(run_dir=folder / "run", max_steps=500, device="cpu", **chosen),
    )
    return model, data


@pytest.mark.parametrize("letter", "abcd")
def test_the_model_fills_a_hole_from_its_suffix_and_stops(trained, letter):
    model, data = trained
    result = infill(model, data.tokenizer, "<", f"{letter}>", GenerateSettings(gen_length=12), FIM)
    assert (set(result.text), result.finish_reason) == ({letter}, "end")


def test_the_true_suffix_lowers_the_loss_on_middles(trained):
    model, data = trained
    found = middle_loss(model, data.tokenizer, data.val, FIM)
    assert found.with_suffix < found.without_suffix < found.with_wrong_suffix


def test_a_model_without_a_run_is_asked_in_prefix_suffix_middle_order(tmp_path):
    assert fim_settings_of(tmp_path).fim_spm_rate == 0
