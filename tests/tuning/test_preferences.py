"""Tuning on preference pairs. Tests that begin with `test_trap` are faults that other trainers have had."""

import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import forge_lab as fl
from forge_lab.data.examples import IGNORE
from forge_lab.data.feedback import Fork
from forge_lab.feedback import DPO, dpo
from forge_lab.recipes import tune
from forge_lab.runs import Run
from forge_lab.settings import TuneSettings
from forge_lab.training import fit
from forge_lab.training.loop import make_batch

from support import edit_json, losses, write_jsonl

PAIRS = [
    {"prompt": f"Port {n}:" + " x;" * (n % 3), "chosen": f" hipFree({n});", "rejected": f" cudaFree({n}); x;"}
    for n in range(30)
]
LN_2 = pytest.approx(math.log(2), abs=1e-5)


def said(role, text):
    return [{"role": role, "content": text}]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", PAIRS)


@pytest.fixture
def train(base, pairs, tmp_path):
    def run(name="run", **changes):
        usual = {"model": base, "dataset": pairs, "max_steps": 4, "val_fraction": 0.2, "device": "cpu"}
        return fl.tune(run_dir=tmp_path / name, **usual | changes)

    return run


@pytest.fixture
def encode(chat_base, tmp_path):
    """Returns each pair's prompt, chosen answer and rejected answer, as text with special tokens."""

    def run(rows, **changes):
        dataset = write_jsonl(tmp_path / "rows.jsonl", rows)
        given = {"model": chat_base, "dataset": dataset, "val_fraction": 0} | changes
        data = tune.load_data(tune.resolve(TuneSettings(run_dir=tmp_path / "run", **given)))
        found = []
        for row in data.train.examples:
            prompt = row.input_ids[: np.argmax(row.branches > 0) + 1]
            parts = (prompt, *(row.targets[row.branches == side] for side in (1, 2)))
            found.append([data.tokenizer.decode_piece(part.tolist()) for part in parts])
        return found

    return run


def test_the_default_run_learns_and_is_scored_and_exported(base, pairs, tmp_path, cli):
    run = Run(tmp_path / "run")
    cli("tune", "--run_dir", run.path, "--model", base, "--dataset", pairs, "--val_fraction", 0.2)
    first, *_, last = run.rows("loss")
    assert (first["loss"], first["margin"], last["accuracy"]) == (LN_2, 0, 1)
    assert last["margin"] == pytest.approx(last["chosen_reward"] - last["rejected_reward"], abs=1e-5)
    assert [row["val_accuracy"] for row in run.validations()] == [0, 1] and last["step"] == 48
    assert "the 6 examples of" in cli("eval", run.path)
    cli("export", run.path, "--to", "hf", "--out", tmp_path / "merged")
    assert sorted(path.name for path in run.path.glob("reference*")) == [dpo.SCORES_FILE]


def test_the_chosen_answers_alone_are_learnt_on_request_and_by_older_runs(train):
    run = train(method="sft", max_steps=2).run
    assert run.rows("loss")[0]["loss"] > 3 and "margin" not in run.rows("loss")[0]
    edit_json(run.record_path, settings={k: v for k, v in run.settings().items() if k != "method"})
    assert train(resume=True).step == 4 and run.settings()["method"] == "sft"


def test_trap_the_reference_is_the_tuned_adapter_and_not_its_base(tuned, train, tmp_path):
    result = train(model=tuned.run.path, max_steps=1, max_lr=1e-9)
    assert result.run.rows("loss")[0]["loss"] == LN_2
    before, after = (load_file(each.checkpoint / "adapter_model.safetensors") for each in (tuned, result))
    torch.testing.assert_close(after, before, atol=1e-6, rtol=0)
    # The pairs that only a longer run reaches are scored by that adapter too.
    longer = train(model=tuned.run.path, max_steps=6, max_lr=1e-9, resume=True)
    assert [row["loss"] for row in longer.run.rows("loss")] == [pytest.approx(math.log(2), abs=1e-3)] * 6


@pytest.mark.parametrize("full", [False, True])
def test_trap_scores_come_from_the_starting_model_after_a_resume_too(train, monkeypatch, full):
    fixed = {"full": full, "schedule_steps": 20, "val_every": 3, "max_lr": 1e-3}
    whole = train("whole", max_steps=15, **fixed).run
    short = train("parts", max_steps=3, **fixed).run
    assert len(load_file(short.path / dpo.SCORES_FILE)["scores"]) == 6 + 3 * 2
    train("parts", max_steps=12, resume=True, **fixed)
    assert not (short.path / dpo.WEIGHTS_FILE).exists()
    monkeypatch.delattr(dpo._Pairs, "_score")
    train("parts", max_steps=15, resume=True, **fixed)
    assert losses(short.path) == losses(whole.path)
    margins = [[row["val_margin"] for row in run.validations()] for run in (short, whole)]
    assert margins[0] == margins[1] and margins[0][0] == 0 < margins[0][-1]


def test_lost_scores_are_never_replaced_by_the_trained_model_s(train):
    (train().run.path / dpo.SCORES_FILE).unlink()
    with pytest.raises(fl.ForgeError, match=f"{dpo.SCORES_FILE}.*Restore it"):
        train(max_steps=6, resume=True)


def test_a_run_that_starts_afresh_ignores_stale_scores(train, make_base):
    run = train().run
    shutil.rmtree(run.checkpoints_dir)
    run.log_path.unlink()
    assert train(model=make_base(seed=1)).run.rows("loss")[0]["loss"] == LN_2


def test_trap_an_answer_has_one_end_token(encode):
    chat = {"prompt": said("user", "a"), "chosen": said("assistant", "b"), "rejected": said("assistant", "c")}
    assert encode([chat, {"prompt": "x", "chosen": " b</s>", "rejected": " c"}]) == [
        ["<s>user:\na</s>\nassistant:\n", "b</s>\n", "c</s>\n"],
        ["<s> x", " b</s>", " c</s>"],
    ]


@pytest.mark.parametrize("prompt", ["x", "<s>x"])
def test_trap_only_the_prompt_has_a_start_token(encode, prompt):
    [parts] = encode([{"prompt": prompt, "chosen": ";b", "rejected": ";c"}])
    assert [part.count("<s>") for part in parts] == [1, 0, 0]


def test_trap_texts_that_differ_at_once_have_an_empty_prompt(encode, caplog):
    assert encode([{"chosen": "hip ", "rejected": "cuda"}]) == [["<s>", " hip </s>", " cuda</s>"]]
    assert "1 pairs without a prompt" in caplog.text


def test_trap_cutting_leaves_a_short_answer_whole_and_reports_empty_rows(encode, caplog):
    rows = [
        {"prompt": "Port", "chosen": " x;", "rejected": " hipFree(p);" * 40},
        {"prompt": "Port x;" * 40, "chosen": " x;", "rejected": " p"},
        {"prompt": "Port", "chosen": " x;" * 40, "rejected": " x;" * 41},
        {"prompt": "Port", "chosen": " x;", "rejected": ""},
    ]
    [[prompt, chosen, rejected]] = encode(rows, context=8)
    assert (prompt, chosen) == ("<s> Port", " x;</s>") and rejected == " hipFree(p);" * 6
    for note in ("pairs cut", "rows whose prompt fills", "pairs whose answers do not", "pairs with an empty"):
        assert f"1 {note}" in caplog.text


def test_other_layouts_of_pairs_get_the_chat_template(encode):
    expected = [["<s>user:\na</s>\nassistant:\n", "b</s>\n", "c</s>\n"]]
    whole = {
        side: said("user", "a") + said("assistant", text)
        for side, text in (("chosen", "b"), ("rejected", "c"))
    }
    assert encode([{"question": "a", "chosen": "b", "rejected": "c"}]) == expected
    assert encode([{"prompt": "a", "messages": whole["chosen"], **whole}]) == expected
    assert encode([{"prompt": "a", "chosen": "b", "rejected": "c"}], chat=True) == expected
    assert (
        encode([{"prompt": "a", "chosen": said("assistant", "b"), "rejected": said("assistant", "c")}])
        == expected
    )


def test_held_out_rows_and_private_keys_are_not_trained_on(encode):
    key = "-----BEGIN RSA PRIVATE" + " KEY-----\n" + "MIIEow" * 20
    rows = [
        *PAIRS[:3],
        PAIRS[1] | {"split": "validation"},
        PAIRS[2] | {"split": "test"},
        PAIRS[3] | {"chosen": key},
    ]
    assert [prompt for prompt, *_ in encode(rows)] == ["<s> Port 0:"]


@pytest.mark.parametrize(
    ("kind", "changes", "shares"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),  # learnt positions, and dropout
        ("gemma2", {"num_key_value_heads": 2, "final_logit_softcapping": 2.0}, True),
        ("mistral", {"num_key_value_heads": 2, "sliding_window": 6}, False),
        ("mamba", {}, False),
        ("bloom", {}, False),
    ],
)
def test_each_answer_gets_its_own_log_probability(make_base, pairs, tmp_path, kind, changes, shares):
    given = {"model": make_base(kind, **changes), "dataset": pairs, "max_steps": 1, "max_lr": 1e-2}
    settings = tune.resolve(TuneSettings(run_dir=tmp_path / "run", device="cpu", **given))
    objective = DPO(tune.build_model(settings, data := tune.load_data(settings)), settings)
    assert fit(objective, data, settings).run.rows("loss")[0]["loss"] == LN_2
    assert objective.shares_prompts == shares

    rows = [([5, 6, 7, 8], [[9, 10, 11, 12, 13], [14, 15, 16, 17]]), ([1], [[20], [21, 22]])]
    inputs = make_batch([Fork.of(*row) for row in rows], range(2)).tensors
    found = objective.train().answer_log_probs(**inputs)
    network = objective.model.network.eval()
    for (prompt, answers), own in zip(rows, found, strict=True):
        for answer, log_prob in zip(answers, own, strict=True):
            labels = torch.tensor([[IGNORE] * len(prompt) + answer])
            mean = network(input_ids=torch.tensor([prompt + answer]), labels=labels).loss
            assert log_prob.item() == pytest.approx(-mean.item() * len(answer), abs=1e-4)


def test_held_out_pairs_share_no_prompt_with_training(base, tmp_path):
    rows = [pair | {"rejected": f" {n}"} for pair in PAIRS for n in range(4)]
    given = {"model": base, "dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "val_fraction": 0.2}
    data = tune.load_data(tune.resolve(TuneSettings(run_dir=tmp_path / "run", **given)))
    train, val = (
        [row.input_ids[row.branches < 2].tobytes() for row in x] for x in (data.train.examples, data.val)
    )
    assert (len(train), len(val)) == (4 * 24, 6) and set(train).isdisjoint(val)


def test_runs_with_another_beta_are_not_ranked_by_their_losses(train):
    digests = [
        train(str(n), max_steps=1, **changes).run.record()["validation"]
        for n, changes in enumerate([{}, {"seed": 1}, {"beta": 0.5}])
    ]
    assert digests[0] == digests[1] != digests[2]


def test_a_sweep_varies_the_loss(base, pairs, tmp_path):
    class Hinge(DPO):
        def pair_losses(self, margins):
            return (1 - margins).relu()

    vary = {"loss": {"sigmoid": None, "hinge": Hinge}}
    assert (
        len(fl.sweep("tune", run_dir=tmp_path, vary=vary, model=base, dataset=pairs, max_steps=1, beta=0.5))
        == 2
    )
    assert [losses(tmp_path / f"loss={name}")[1] for name in vary["loss"]] == [LN_2, pytest.approx(1)]


def test_mistakes_get_one_message(base, pairs, dataset, tmp_path, cli):
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [PAIRS[0], {"prompt": "a", "completion": "b"}])
    same = write_jsonl(tmp_path / "same.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "b"}])
    apart = {
        "chosen": said("user", "a") + said("assistant", "b"),
        "rejected": said("user", "c") + said("assistant", "b"),
    }
    for words, message in [
        ((mixed,), "line 2 lacks chosen or rejected"),
        ((same,), "leaves no row to train on: 1 pairs whose answers do not differ"),
        ((write_jsonl(tmp_path / "apart.jsonl", [apart]),), "line 1 should have one prompt"),
        (
            (write_jsonl(tmp_path / "texts.jsonl", [{"chosen": "a b", "rejected": "a c"}]), "--chat"),
            "one prompt",
        ),
        ((write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "a"}]),), "without answers. Set reward"),
        ((dataset, "--method", "dpo"), "line 1 lacks chosen or rejected"),
        ((dataset, "--beta", 0.5), "beta is for tuning on preference pairs"),
        ((pairs, "--teacher", base), "teacher is for tuning on instructions"),
        ((pairs, "--lora_dropout", 0.1), "lora_dropout is for"),
        ((pairs, "--temperature", 0.5), "temperature is for tuning on a reward"),
    ]:
        assert message in cli(
            "tune", "--run_dir", tmp_path / "run", "--model", base, "--dataset", *words, status=1
        )
    assert not (tmp_path / "run").exists()
