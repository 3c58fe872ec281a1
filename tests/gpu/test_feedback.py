"""DPO and GRPO on a GPU, where they run in bf16 and compiled."""

import math

import pytest

import forge_lab as fl

from support import losses, small_model, write_jsonl

ROWS = [
    {"prompt": f"Count to {n}:", "chosen": " ".join(map(str, range(n))), "rejected": " no" * n}
    for n in range(2, 18)
]


def even(completion_ids):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


@pytest.fixture
def given(shards, tmp_path):
    shape = {"hidden_size": 64, "max_position_embeddings": 128, "eos_token_id": shards.tokenizer.eos_id}
    small_model(**shape).save_pretrained(tmp_path / "base")
    shards.tokenizer.save_pretrained(tmp_path / "base")
    dataset = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return {"model": tmp_path / "base", "dataset": dataset, "val_fraction": 0.25, "max_lr": 2e-3}


@pytest.mark.gpu
@pytest.mark.parametrize("full", [False, True])
def test_dpo_begins_at_ln_2_and_learns(card, given, tmp_path, checks, full):
    run = fl.tune(run_dir=tmp_path / "run", max_steps=6, full=full, **given).run
    assert run.rows("loss")[0]["loss"] == pytest.approx(math.log(2), abs=0.01)
    assert run.validations()[-1]["val_accuracy"] == 1
    assert checks() and all(check["off"] == [] for check in checks())


@pytest.mark.gpu
@pytest.mark.parametrize("full", [False, True])
def test_grpo_resumes_to_the_same_samples(card, given, tmp_path, checks, full):
    given |= {"reward": even, "gen_length": 12, "full": full, "min_lr": 2e-3, "warmup_steps": 0}
    whole = fl.tune(run_dir=tmp_path / "whole", max_steps=3, **given).run
    fl.tune(run_dir=tmp_path / "parts", max_steps=2, **given)
    parts = fl.tune(run_dir=tmp_path / "parts", max_steps=3, resume=True, **given).run
    assert losses(parts.path) == pytest.approx(losses(whole.path), abs=1e-6)
    assert parts.answers_path.read_text() == whole.answers_path.read_text()
    assert checks() and all(check["off"] == [] for check in checks())
