"""By default `eval` scores what the trainer held out, and a stored score goes when its weights or data do."""

import random
import shutil

import pytest

from forge_lab import ForgeError
from forge_lab.recipes.convert import convert
from forge_lab.recipes.evaluate import evaluate
from forge_lab.recipes.export import export
from forge_lab.recipes.pretrain import pretrain
from forge_lab.recipes.qat import qat
from forge_lab.recipes.tune import tune
from forge_lab.scores import SCORES_FILE, Score, latest_scores, record_scores
from forge_lab.settings import (
    ConvertSettings,
    EvalSettings,
    ExportSettings,
    PretrainSettings,
    QatSettings,
    TuneSettings,
)

from support import edit_json, write_jsonl

STEPS = {"max_steps": 2, "batch_size": 2, "grad_accum": 1, "num_workers": 0, "device": "cpu"}
SHAPE = {"hidden_size": 32, "num_layers": 1, "num_heads": 2, "mlp_size": 32, "context": 128}


def words(count, seed):
    generator = random.Random(seed)
    return " ".join("".join(generator.choices("abcdefg", k=4)) for _ in range(count))


def shards_of(folder, records, **settings):
    settings = settings if "tokenizer" in settings else {"vocab_size": 300} | settings
    return convert(
        [write_jsonl(folder.with_suffix(".jsonl"), records)], folder, ConvertSettings(**settings)
    ).path


def scored(model, **settings):
    """Each text's name and loss, and the notes."""
    found = evaluate(model, EvalSettings(device="cpu", **settings))
    return {s.task: s.value for s in found.scores if s.metric == "loss"}, " ".join(found.notes)


BOOK = [{"text": words(400, 0)}]
TALKS = [{"instruction": words(2, -n), "output": words(10, n)} for n in range(1, 41)]


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    """Shards of one document, and a run on them. Its held-out tokens are one window."""
    folder = tmp_path_factory.mktemp("book")
    shards = shards_of(folder / "book", BOOK)
    return shards, pretrain(PretrainSettings(run_dir=folder / "run", data_dir=shards, **STEPS, **SHAPE))


def test_one_file_gives_the_trainers_validation_loss_however_it_is_named(book, tmp_path):
    shards, result = book
    copy = shutil.copytree(result.checkpoint, tmp_path / "copy")
    exported = export(result.run.path, tmp_path / "export", ExportSettings()).path
    again = shards_of(tmp_path / "again", BOOK, vocab_size=280)
    for model, data_dir in (
        (result.run.path, None),
        (result.run.path, shards),
        (copy, shards),
        (exported, None),
        (exported, again),
        (result.checkpoint, again),
    ):
        losses, notes = scored(model, data_dir=data_dir)
        assert losses == {"book/held_out": pytest.approx(result.val_loss, rel=1e-5)}
        assert f"tokens of {shards}" in notes and ("repeats" in notes) == (data_dir == again)
    assert list(scored(result.run.path, data_dir=shards, split="all")[0]) == ["book"]


def test_a_run_that_began_from_an_export_is_not_scored_on_that_models_training_text(book, tmp_path):
    work = tmp_path / "work"
    first = shutil.copytree(book[1].run.path, work / "first")
    export(first, work / "export", ExportSettings())
    export(work / "export", work / "second_export", ExportSettings())
    other = shards_of(work / "other", [{"text": words(400, 1)}], tokenizer=book[0])
    pretrain(PretrainSettings(run_dir=work / "run", init=work / "second_export", data_dir=other, **STEPS))
    work = work.rename(tmp_path / "moved")
    again = shards_of(tmp_path / "again", BOOK, vocab_size=280)
    new = shards_of(tmp_path / "new", [{"text": words(400, 2)}], tokenizer=book[0])

    def names(*folders):
        return [name for folder in folders for name in scored(work / "run", data_dir=folder)[0]]

    assert names(book[0], again, new) == ["book/held_out", "book/held_out", "new"]
    # Without the first run, any shards of the model's tokenizer may be its training text.
    shutil.rmtree(work / "first")
    assert names(book[0], new) == ["book/held_out", "new/held_out"]
    pretrain(PretrainSettings(run_dir=work / "first", data_dir=new, **STEPS, **SHAPE))
    assert names(book[0]) == ["book/held_out"]
    shutil.rmtree(work / "second_export")
    assert names(book[0]) == ["book/held_out"]


def test_a_split_needs_no_data_dir(book):
    shards, result = book
    for split in ("train", "all"):
        assert scored(result.run.path, split=split) == scored(result.run.path, data_dir=shards, split=split)


def test_new_text_is_scored_whole(book, tmp_path):
    other = shards_of(tmp_path / "other", [{"text": words(50, 1)}], tokenizer=book[0])
    assert scored(book[1].run.path, data_dir=other)[1] == f"other is all 1 documents of {other}."


def test_a_mix_is_scored_part_by_part_and_its_text_is_known_under_another_split(book, tmp_path):
    texts = [{"text": words(20, n)} for n in range(40)]
    notes = shards_of(tmp_path / "notes", texts, tokenizer=book[0], val_fraction=0.1)
    mix, run = {str(book[0]): 1, str(notes): 2}, tmp_path / "run"
    pretrain(PretrainSettings(run_dir=run, mix=mix, **STEPS, **SHAPE))
    losses = scored(run)[0]
    assert list(losses) == ["book/held_out", "notes/val"]
    assert scored(run, data_dir=book[0])[0] == {"book/held_out": losses["book/held_out"]}
    assert scored(run, data_dir=shards_of(tmp_path / "again", texts, val_fraction=0.6))[0] == losses
    shutil.rmtree(notes)
    shards_of(notes, texts[1:], tokenizer=book[0])
    with pytest.raises(ForgeError, match="has changed since"):
        scored(run)


@pytest.mark.parametrize("job", ["lora", "full", "qat"])
def test_conversations_are_those_that_the_job_held_out(book, tmp_path, job):
    base, run = book[1].run.path, tmp_path / "run"
    talks = shards_of(tmp_path / "talks", TALKS, tokenizer=book[0], val_fraction=0)
    if job == "qat":
        qat(QatSettings(run_dir=run, init=base, data_dir=book[0], **STEPS))
        result = qat(QatSettings(run_dir=run, stage=2, data_dir=talks, **STEPS))
    else:
        source = talks.with_suffix(".jsonl")
        result = tune(TuneSettings(run_dir=run, model=base, dataset=source, full=job == "full", **STEPS))
    losses, notes = scored(run)
    assert list(losses.values()) == [pytest.approx(result.val_loss, rel=1e-4)] and "the 2 examples" in notes
    assert scored(run, data_dir=talks)[0] == losses
    assert "the 38 " in scored(run, split="train")[1] and "the 40 " in scored(run, split="all")[1]
    assert list(scored(run, data_dir=book[0])[0]) == ["book/held_out"]  # its base trained on the rest
    with pytest.raises(ForgeError, match="no record of what it trained on"):
        scored(shutil.copytree(result.checkpoint, tmp_path / "export"), data_dir=talks)


def test_a_run_that_held_nothing_out_is_refused(book, tmp_path):
    source = write_jsonl(tmp_path / "talks.jsonl", TALKS[:3])
    tune(TuneSettings(run_dir=tmp_path / "run", model=book[1].run.path, dataset=source, full=True, **STEPS))
    with pytest.raises(ForgeError, match="held nothing out"):
        scored(tmp_path / "run")
    assert "the 3 examples" in scored(tmp_path / "run", split="all")[1]


@pytest.mark.parametrize("change", ["retrained", "edited", "pruned", "data"])
def test_a_stored_score_goes_with_its_weights_or_data(book, tmp_path, cli, change):
    run = shutil.copytree(book[1].run.path, tmp_path / "run", ignore=shutil.ignore_patterns(SCORES_FILE))
    other = shards_of(tmp_path / "other", [{"text": words(9, 1)}], tokenizer=book[0])
    scored(run, data_dir=other, context=8)
    assert "(context=8)" in cli("runs", tmp_path)
    if change == "edited":
        edit_json(run / "checkpoints" / book[1].checkpoint.name / "config.json", rms_norm_eps=1)
    elif change == "data":
        shutil.rmtree(other)
        shards_of(other, [{"text": words(9, 2)}], tokenizer=book[0])
    elif change == "pruned":
        shutil.rmtree(run / "checkpoints" / book[1].checkpoint.name)
    else:
        pretrain(PretrainSettings(run_dir=tmp_path / "new", data_dir=book[0], seed=1, **STEPS, **SHAPE))
        shutil.copytree(tmp_path / "new" / "checkpoints", run / "checkpoints", dirs_exist_ok=True)
    assert "bits_per_byte" not in cli("runs", tmp_path)


def test_the_latest_scores_survive_damaged_lines(tmp_path):
    old, other, new = (
        Score(task, "acc", value, 0.1, 0.25, 9) for task, value in (("a", 0.1), ("b", 0.2), ("a", 0.3))
    )
    early, late = (tmp_path / "checkpoints" / f"step_{step:08d}" for step in (10, 20))
    early.mkdir(parents=True)
    late.mkdir()
    record_scores(tmp_path, late, [old, other], {}, [])
    with (tmp_path / SCORES_FILE).open("ab") as file:
        file.write(b'[1]\n\xff\n{"step": 20, "sco')
    record_scores(tmp_path, late, [new], {}, [])
    record_scores(tmp_path, early, [old], {}, [])
    assert latest_scores(tmp_path) == (20, [new, other])
