import json
import pickle
import shutil

import pytest
import torch

from forge_lab import ForgeError
from forge_lab.data.diffusion import padded_row_data
from forge_lab.data.examples import IGNORE
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.models import Transformer
from forge_lab.recipes import pretrain
from forge_lab.recipes.convert import convert
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.settings import ConvertSettings, PretrainSettings

from support import losses, small_model, write_jsonl

QUICK = ["--objective", "diffusion", "--batch_size", 4, "--grad_accum", 1, "--context", 32, "--log_every", 1]
QUICK += ["--max_lr", 1e-3, "--warmup_steps", 2, "--num_workers", 0, "--device", "cpu", "--val_examples", 16]
ANSWERS = {"cat": "it purrs", "dog": "it barks at the moon"}


def saved(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def instructions(tmp_path):
    rows = [{"instruction": question, "output": answer} for question, answer in ANSWERS.items()] * 20
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    return convert([source], tmp_path / "rows", ConvertSettings(vocab_size=400, val_fraction=0))


def test_text_is_learnt_and_a_resumed_run_logs_the_same_losses(cli, shards, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    cli("pretrain", "--run_dir", whole, "--data_dir", shards.path, "--max_steps", 12, *QUICK)
    start = ["--max_steps", 5, "--schedule_steps", 12]
    cli("pretrain", "--run_dir", parts, "--data_dir", shards.path, *start, *QUICK)
    cli("pretrain", "--run_dir", parts, "--extra_steps", 7, "--device", "cpu", "--num_workers", 1)
    assert losses(parts) == losses(whole)
    first, last = (row["val_loss"] for row in Run(whole).rows("val_loss"))
    assert last < first - 0.3
    result = json.loads(cli("generate", whole, "--prompt", "def ", "--gen_length", 8, "--steps", 2, "--json"))
    assert result["forward_passes"] == 2
    changed = cli("pretrain", "--run_dir", parts, "--resume", "--objective", "autoregressive", status=1)
    assert "objective: was diffusion" in changed


def test_instructions_are_learnt_with_the_length_of_their_answers(cli, instructions, tmp_path):
    model = small_model(vocab_size=instructions.vocab_size, max_position_embeddings=64, eos_token_id=0)
    init, run = saved(model, tmp_path / "init"), tmp_path / "run"
    chosen = ["--init", init, "--context", 64, "--max_steps", 250, "--batch_size", 8, "--max_lr", 3e-3]
    cli("pretrain", "--run_dir", run, "--data_dir", instructions.path, *QUICK, *chosen)
    for question, answer in ANSWERS.items():
        result = json.loads(cli("generate", run, "--chat", "--prompt", question, "--gen_length", 6, "--json"))
        assert (result["text"], result["finish_reason"]) == (answer, "end")


def test_a_labelled_row_stands_alone_and_its_padding_is_a_target(instructions):
    data = pretrain.load_data(PretrainSettings(objective="diffusion", data_dir=instructions.path))
    assert (len(data.train), len(data.val)) == (38, 2)
    examples = pickle.loads(pickle.dumps(data.train))
    seen = set()
    for ids, targets, _ in (examples[index] for index in range(38)):
        assert len(ids) == instructions.lengths().max()
        seen.add(
            (data.tokenizer.decode(ids[targets == IGNORE]), data.tokenizer.decode(targets[targets != IGNORE]))
        )
    assert seen == {
        ("### Instruction:\ncat\n\n### Output:\n", "it purrs" + "<|endoftext|>" * 4),
        ("### Instruction:\ndog\n\n### Output:\n", "it barks at the moon<|endoftext|>"),
    }


@pytest.mark.parametrize("tied", [False, True])
def test_init_keeps_its_weights_and_gains_a_mask_where_it_has_none(cli, tmp_path, tied):
    original = small_model(seed=5, tie_word_embeddings=tied)
    init, run = saved(original, tmp_path / "init"), tmp_path / "run"
    settings = PretrainSettings(objective="diffusion", init=init, synthetic=True)
    model = pretrain.build_model(settings, pretrain.load_data(settings))
    assert (model.config.mask_token_id, model.config.vocab_size) == (400, 401)
    one_token = torch.tensor([[7], [300]])  # alone, it has no future to attend to
    torch.testing.assert_close(model(one_token)[..., :400], original(one_token))

    whole = tmp_path / "whole"
    cli("pretrain", "--run_dir", whole, "--init", init, "--synthetic", "--max_steps", 4, *QUICK)
    cli("pretrain", "--run_dir", run, "--init", init, "--synthetic", "--max_steps", 2, *QUICK)
    shutil.rmtree(init)
    cli("pretrain", "--run_dir", run, "--extra_steps", 2, "--device", "cpu")
    assert Transformer.from_pretrained(Run(run).latest_checkpoint()).config == model.config
    assert losses(run) == losses(whole)


def test_a_llada_keeps_its_own_mask_token(shards, tmp_path):
    init = saved(small_model(mask_token_id=399), tmp_path, shards.tokenizer)
    settings = PretrainSettings(objective="diffusion", init=init, data_dir=shards.path)
    data = pretrain.load_data(settings)
    ids, _, weights = data.train[0]
    assert set(ids[weights > 0]) == {399} == {pretrain.build_model(settings, data).config.mask_token_id}


def test_a_notebooks_preset_gives_way_to_init_and_diffusion(shards, tmp_path):
    init = saved(small_model(max_position_embeddings=64), tmp_path / "init")
    given = PretrainSettings(objective="diffusion", init=init, data_dir=shards.path)
    settings = pretrain.resolve(given, Workspace(tmp_path, "cpu"))
    assert (settings.config, settings.context, settings.fim_rate) == (None, 64, 0)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, ["--config", "tiny"], "init brings its own shape"),
        ({}, ["--qk_norm"], "Leave out qk_norm"),
        ({"vocab_size": 300}, [], "only 300"),
        ({"mask_token_id": 2}, ["--objective", "autoregressive"], "Set objective to diffusion"),
        ({}, ["--init", "missing"], "missing is not a folder"),
    ],
)
def test_an_init_that_does_not_fit_is_refused(cli, shards, tmp_path, changes, flags, message):
    init, run = saved(small_model(**changes), tmp_path / "init"), tmp_path / "run"
    arguments = ["--run_dir", run, "--data_dir", shards.path, "--init", init, "--max_steps", 1]
    assert message in cli("pretrain", *arguments, *QUICK, *flags, status=1)
    assert not run.exists()


def test_an_init_with_another_tokenizer_is_refused(cli, shards, tmp_path):
    init = saved(small_model(), tmp_path / "init", Tokenizer.train([], 263))
    arguments = ["--run_dir", tmp_path / "run", "--data_dir", shards.path, "--init", init, "--max_steps", 1]
    assert "another vocabulary" in cli("pretrain", *arguments, *QUICK, status=1)


def test_rows_whose_answer_lies_past_the_context_are_left_out_and_counted(tmp_path, caplog):
    rows = [
        {"input_ids": [5] * 9, "labels": [-100] * prompt + [5] * (9 - prompt)} for prompt in (2, 8, 2, 8, 2)
    ]
    shards = convert([write_jsonl(tmp_path / "rows.jsonl", rows)], tmp_path / "out")
    assert len(padded_row_data(shards, 6, seed=0).train) == 2
    assert "2 of 5 documents are left out" in caplog.text
    with pytest.raises(ForgeError, match="set a longer context"):
        padded_row_data(shards, 2, seed=0)


def test_notebook_04_trains_and_samples_with_this_objective(cli, shards, tmp_path):
    given = {
        "preset": "smoke",
        "work_dir": tmp_path,
        "data_dir": shards.path,
        "objective": "diffusion",
        "max_steps": 2,
    }
    printed = cli("run", "04", *(word for pair in given.items() for word in ("-p", *pair)))
    assert "Finished at step 2" in printed and "sample 3" in printed
