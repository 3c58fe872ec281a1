"""Each job on a GPU: how often it waits, and how it fits a card."""

import itertools
from collections import Counter

import pytest
import torch

from forge_lab import ForgeError
from forge_lab.decoding import generate_batch, graphs
from forge_lab.models import Transformer, custom_code, named_config
from forge_lab.recipes import pretrain, qat, tune
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import GenerateSettings, PretrainSettings, QatSettings, TrainSettings, TuneSettings
from forge_lab.training import CrossEntropy, memory
from forge_lab.training.loop import Engine

from pretend_gpu import MI300X, RTX_4090
from support import small_model, write_jsonl

BRIEF = "--max_steps 5 --batch_size 2 --grad_accum 2 --val_examples 2 --log_every 1 --num_workers 0"
NEW = "--data_dir {shards} --depth 1 --context 48"
TUNED = "tune --model {base} --dataset {chats} --val_fraction 0.25"
JOBS = {
    "pretrain": f"pretrain {NEW} --fim_rate 0.5",
    "modern": f"pretrain {NEW} --recipe modern --grad_checkpoint",
    "diffusion": f"pretrain {NEW} --objective diffusion",
    "blocks": f"pretrain {NEW} --objective diffusion --block_size 4",
    "qat": "qat --data_dir {shards} --init {base} --context 48 --distill 0.5 --lambda_steps 3",
    "lora": TUNED,
    "qlora": f"{TUNED} --use_4bit --grad_checkpoint",
    "full": f"{TUNED} --full",
}


@pytest.fixture(scope="module")
def inputs(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    shape = {"hidden_size": 64, "max_position_embeddings": 128, "eos_token_id": shards.tokenizer.eos_id}
    small_model(**shape).save_pretrained(folder / "base")
    shards.tokenizer.save_pretrained(folder / "base")
    chats = [{"instruction": f"Count to {n}.", "output": " ".join(map(str, range(n)))} for n in range(18, 26)]
    return {
        "shards": shards.path,
        "base": folder / "base",
        "chats": write_jsonl(folder / "chats.jsonl", chats),
    }


@pytest.mark.gpu
@pytest.mark.parametrize("name", JOBS)
def test_a_job_waits_once_a_step_and_its_model_decodes_and_is_scored(
    card, inputs, cli, tmp_path, monkeypatch, checks, name
):
    if name == "qlora":
        pytest.importorskip("bitsandbytes")
    so_far, update = [], Engine.update
    monkeypatch.setattr(Engine, "update", lambda *call: so_far.append(Counter(card.waits)) or update(*call))
    cli(*(word.format(**inputs) for word in f"{JOBS[name]} {BRIEF}".split()), "--run_dir", tmp_path / "run")
    for before, after in itertools.pairwise(so_far[1:]):  # the first step has the check
        [line] = (after - before).elements()
        assert line.startswith("training/loop.py") and "tolist" in line

    assert cli("generate", tmp_path / "run", "--prompt", "def ", "--gen_length", 12).startswith("def ")
    assert "perplexity" in cli(
        "eval", tmp_path / "run", "--data_dir", inputs["shards"], "--limit", 1, "--draws", 1
    )
    assert {check["work"] for check in checks()} == {"a validation", "a training step", "decoding", "scoring"}
    assert all(check["off"] == [] and check["detail"].endswith("%") for check in checks())
    assert len(so_far) == 5 and not card.counts["unequal strides"]
    assert card.counts["replays"] or "lora" in name  # an adapter decodes through transformers


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ({}, {"temperature": 1, "top_p": 0.9}),
        ({"mask_token_id": 399}, {}),
        ({"mask_token_id": 399}, {"cache": "dual"}),
        ({"mask_token_id": 399, "block_size": 8}, {}),
    ],
)
def test_a_replayed_step_never_waits(pretend, monkeypatch, shape, settings):
    model, inside, call = small_model(**shape).to("cuda"), [], graphs.Replayed.__call__

    def counted(replayed, *inputs):
        before, replaying = pretend.waits.total(), replayed._replay is not None
        result = call(replayed, *inputs)
        inside.extend([pretend.waits.total() - before] * replaying)
        return result

    monkeypatch.setattr(graphs.Replayed, "__call__", counted)
    generate_batch(model, [[5, 6], [7]], GenerateSettings(gen_length=24, **settings))
    assert len(inside) > 10 and not any(inside)


def test_more_tokens_add_no_wait(pretend):
    model, waits = small_model().to("cuda"), []
    for count in (8, 8, 28):
        pretend.waits.clear()
        generate_batch(model, [[5, 6], [7]], GenerateSettings(gen_length=count, temperature=1))
        waits.append(pretend.waits.total())
    assert waits[1] == waits[2]


@pytest.mark.parametrize(
    ("pretend", "pretraining", "distilling", "tuning"),
    [(MI300X, 32, 32, (8, False)), (RTX_4090, 16, 16, (2, True))],
    indirect=["pretend"],
)
def test_the_gpu_preset_is_sized_for_the_card(pretend, shards, tmp_path, pretraining, distilling, tuning):
    chosen = pretrain.resolve(PretrainSettings(data_dir=shards.path), Workspace(tmp_path, "gpu"))
    assert (chosen.config, chosen.batch_size, chosen.examples_per_step) == ("100M", pretraining, 64)
    given = QatSettings(run_dir=tmp_path / "qat", data_dir=shards.path)
    assert qat.resolve(given, batch_size=8, grad_accum=8).batch_size == distilling
    fitted = tune._defaults_for_gpu(TuneSettings(), torch.device("cuda"))
    assert (fitted["batch_size"], fitted["grad_checkpoint"]) == tuning and not fitted["use_4bit"]


@pytest.mark.parametrize(("pretend", "fits"), [(MI300X, True), (RTX_4090, False)], indirect=["pretend"])
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(pretend, fits):
    with torch.device("meta"):
        asked = (CrossEntropy(Transformer(named_config("3B"))), TrainSettings(), 1024, torch.device("cuda"))
    if fits:
        assert memory.check_fits(*asked).state > 40e9
    else:
        with pytest.raises(ForgeError, match=r"This GPU has 25\.8 GB"):
            memory.check_fits(*asked)


@pytest.mark.parametrize("pretend", [RTX_4090], indirect=True)
def test_a_merged_pass_that_runs_out_of_memory_in_the_check_is_split(
    pretend, inputs, cli, tmp_path, monkeypatch, warned, checks
):
    cross_entropy = CrossEntropy.cross_entropy

    def two_rows_at_most(objective, input_ids, targets, weights=None):
        if len(input_ids) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return cross_entropy(objective, input_ids, targets, weights)

    monkeypatch.setattr(CrossEntropy, "cross_entropy", two_rows_at_most)
    libraries = custom_code._LIBRARIES | {__name__.partition(".")[0]}  # since a user's code is never merged
    monkeypatch.setattr(custom_code, "_LIBRARIES", libraries)
    printed = cli(*f"pretrain {NEW} {BRIEF}".format(**inputs).split(), "--run_dir", tmp_path / "run")
    assert printed.startswith("Finished at step 5") and {check["off"] == [] for check in checks()} == {True}
    assert warned() == ["4 rows do not fit in one pass, so passes have batch_size rows."]
