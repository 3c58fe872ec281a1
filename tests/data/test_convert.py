import hashlib
import json
import os
import shutil

import datasets
import psutil
import pytest

from forge_lab import ForgeError
from forge_lab.data.conversion import encoding
from forge_lab.data.shards import Shards
from forge_lab.data.text.corpus import DATASET_PREFIX
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.recipes.convert import convert
from forge_lab.recipes.inspect import describe, summary
from forge_lab.recipes.preset_data import preset_instructions, preset_shards
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ConvertSettings

from support import contents, edit_json, rows_of, start, texts_of, wait_until, write_jsonl

TEXTS = [f"document {number} says {'größe ' * number}<|endoftext|>" for number in range(200)]


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in TEXTS])


@pytest.fixture
def copy(shards, tmp_path):
    return shutil.copytree(shards.path, tmp_path / "copy")


def test_every_document_arrives_once_and_the_manifest_is_true(source, tmp_path):
    shards = convert([source], tmp_path / "out", ConvertSettings(val_fraction=0.2, shard_tokens=5000))
    assert sorted(texts_of(shards)) == sorted(TEXTS)
    assert 25 < shards.count_documents("val") < 55
    assert len(shards.paths["train"]) > 2
    assert all(ids.index(0) == len(ids) - 1 for ids, _ in rows_of(shards))

    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["documents"]) == (1, 200)
    assert manifest["tokens"] == sum(path.stat().st_size for path in shards.path.glob("*.bin")) / 2
    for entry in manifest["shards"]:
        for name, checksum in entry["files"].items():
            assert hashlib.sha256((shards.path / name).read_bytes()).hexdigest() == checksum


@pytest.mark.parametrize(("count", "fraction"), [(2, 0.01), (2, 0.99), (5, 0.01), (50, 0.5)])
def test_both_splits_get_documents_and_share_none(tmp_path, count, fraction):
    source = write_jsonl(tmp_path / "twice.jsonl", [{"text": text} for text in TEXTS[:count] * 2])
    shards = convert([source], tmp_path / "out", ConvertSettings(val_fraction=fraction))
    train, val = set(texts_of(shards, "train")), set(texts_of(shards, "val"))
    assert train and val and not train & val
    assert shards.count_documents() == 2 * count


@pytest.mark.parametrize("source", ["stdlib", "stdlib_functions"])
def test_workers_write_what_one_process_does(shards, tmp_path, monkeypatch, source):
    settings = ConvertSettings(tokenizer=shards.path, max_documents=10)
    alone = convert([source], tmp_path / "alone", settings)
    monkeypatch.setattr(encoding, "BATCH", 1)
    assert convert([source], tmp_path / "workers", settings).fingerprint == alone.fingerprint


def test_the_same_conversion_again_does_nothing_and_another_is_refused(source, tmp_path):
    out = tmp_path / "out"
    first = convert([source], out)
    before = contents(out)
    assert convert([source], out).fingerprint == first.fingerprint
    assert convert([source], tmp_path / "twin").fingerprint == first.fingerprint
    with pytest.raises(ForgeError, match="vocab_size: was None, now 500"):
        convert([source], out, ConvertSettings(vocab_size=500))
    write_jsonl(source, [{"text": "edited"}])
    with pytest.raises(ForgeError, match="files have changed"):
        convert([source], out)
    assert contents(out) == before


@pytest.mark.parametrize("kind", ["text", "conversations", "shards"])
@pytest.mark.parametrize("released", [False, True])
def test_a_copy_without_modification_times_is_the_same_conversion(kind, released, tmp_path, monkeypatch):
    cloud, laptop = tmp_path / "cloud", tmp_path / "laptop"
    cloud.mkdir()
    records = [
        {"prompt": "q", "completion": t} if kind == "conversations" else {"text": t} for t in TEXTS[:40]
    ]
    name, settings = "a.jsonl", ConvertSettings(vocab_size=300, val_fraction=0.3)
    write_jsonl(cloud / name, records)
    if kind == "shards":
        name = convert([cloud / name], cloud / "first", settings).path.name
    made = convert([cloud / name], cloud / "out", settings)
    if released:
        del made.manifest["origin"]["source_bytes"]
        edit_json(made.path / "manifest.json", origin=made.manifest["origin"])
    shutil.copytree(cloud, laptop, copy_function=shutil.copyfile)
    assert convert([laptop / name], laptop / "out", settings).fingerprint == made.fingerprint
    if kind != "shards":
        text = (cloud / name).read_text()
        for edited in (text.replace("ment 39", "ment 93"), text[: text.index("\n")], text + text):
            (cloud / name).write_text(edited)
            os.utime(cloud / name, (1, 1))
            with pytest.raises(ForgeError, match="files have changed"):
                convert([cloud / name], cloud / "out", settings)
    monkeypatch.delattr("forge_lab.recipes.convert._holds_rows")  # a copy is compared only once
    convert([laptop / name], laptop / "out", settings)


def test_shards_of_the_standard_library_open_under_another_python(tmp_path, monkeypatch):
    settings = ConvertSettings(vocab_size=300, max_documents=2)
    made = convert(["stdlib"], tmp_path, settings)
    monkeypatch.setattr("forge_lab.data.text.stdlib.stdlib_files", list)
    assert convert(["stdlib"], tmp_path, settings).fingerprint == made.fingerprint


def test_shards_inside_their_source_folder_are_not_read_as_text(source, tmp_path):
    convert([tmp_path], tmp_path / "out")
    assert convert([tmp_path], tmp_path / "out2").count_documents() == len(TEXTS)


def test_a_folder_with_other_files_is_left_alone(source, tmp_path):
    before = contents(tmp_path)
    for out, message in ((tmp_path, "already holds text.jsonl"), (source, "is a file")):
        with pytest.raises(ForgeError, match=message):
            convert([source], out)
    assert contents(tmp_path) == before


def test_a_conversion_that_fails_at_once_leaves_nothing(source, tmp_path):
    source.write_text(source.read_text() + "not JSON\n")
    with pytest.raises(ForgeError, match="line 201"):
        convert([source], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_late_failure_never_looks_whole_and_a_mended_source_starts_over(
    source, shards, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoding, "BATCH", 2000)
    settings, out = ConvertSettings(tokenizer=shards.path, shard_tokens=9000), tmp_path / "out"
    source.write_text(source.read_text() + "not JSON\n")
    with pytest.raises(ForgeError, match="line 201"):
        convert([source], out, settings)
    assert len(list(out.glob("*.idx"))) > 3
    with pytest.raises(ForgeError, match="has not finished"):
        Shards(out)
    with pytest.raises(ForgeError, match="another conversion"):
        convert(["stdlib"], out, settings)
    write_jsonl(source, [{"text": "mended"}])
    assert texts_of(convert([source], out, settings)) == ["mended"]
    assert len(list(out.glob("*.idx"))) == 1


@pytest.mark.parametrize("to", ["shards", "ndlist"])
def test_a_killed_conversion_continues_to_the_same_files(tmp_path, cli, to):
    source = write_jsonl(
        tmp_path / "text.jsonl", [{"text": f"{number} {TEXTS[199]}"} for number in range(900)]
    )
    arguments, out = ["convert", source, "--shard_tokens", 1000, "--to", to, "--out"], tmp_path / "out"
    with start(*arguments, out) as process:
        wait_until(lambda: list(out.glob("train_*5.*")) and psutil.Process(process.pid).children(), process)
        process.kill()
        process.communicate(timeout=60)  # returns once the workers, which share its output, have ended too
    assert "has not finished" in cli("inspect", out, status=1)
    first = min(out.glob("train_*"))
    written = first.stat().st_mtime_ns
    cli(*arguments, out)
    cli(*arguments, tmp_path / "whole")
    assert first.stat().st_mtime_ns == written
    found, expected = (
        {path.name: data for path, data in contents(f).items()} for f in (out, tmp_path / "whole")
    )
    assert found == expected


def test_a_separator_becomes_its_token_only_on_request(shards, tmp_path):
    source = write_jsonl(tmp_path / "repos.jsonl", [{"text": "<|file_sep|>a<|file_sep|><|file_sep|>b"}])
    for separator, count in ((None, 0), ("<|file_sep|>", 3)):
        made = convert(
            [source], tmp_path / str(count), ConvertSettings(tokenizer=shards.path, split_sample=separator)
        )
        assert texts_of(made) == ["<|file_sep|>a<|file_sep|><|file_sep|>b"]
        assert rows_of(made)[0][0].count(6) == count


def test_bytes_that_a_tokenizer_drops_are_counted(hub, tmp_path):
    source = write_jsonl(tmp_path / "text.jsonl", [{"text": "a\x04b\x04"}])
    made = convert([source], tmp_path / "out", ConvertSettings(tokenizer=hub("HuggingFaceTB/SmolLM2-135M")))
    assert (texts_of(made), list(made.manifest["origin"]["notes"].values())) == (["ab"], [2])


def test_a_source_without_text_is_refused(tmp_path):
    (tmp_path / "picture.png").write_bytes(b"\0")
    with pytest.raises(ForgeError, match=r"picture\.png holds NUL bytes"):
        convert([tmp_path], tmp_path / "out")


def test_the_gpu_preset_streams_its_data(tmp_path, monkeypatch):
    """The Hub's data sets are replaced by local ones with the same splits and columns."""
    turns = [{"from": "human", "value": "Q", "weight": 0.0}, {"from": "gpt", "value": "A", "weight": 1.0}]
    stand_ins = {
        "codeparrot/codeparrot-clean": [{"path": "a.py", "content": text} for text in TEXTS],
        "Open-Orca/SlimOrca": [{"conversations": [{"from": "system", "value": "S", "weight": None}, *turns]}],
    }
    for name, records in stand_ins.items():
        (tmp_path / name).mkdir(parents=True)
        write_jsonl(tmp_path / name / "train.jsonl", records)
    load = datasets.load_dataset

    def stand_in(name, *arguments, **options):
        assert options["streaming"]
        return load(str(tmp_path / name), *arguments, **options)

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    assert sorted(texts_of(preset_shards(Workspace(tmp_path, "gpu")))) == sorted(TEXTS)
    assert texts_of(preset_instructions(Workspace(tmp_path, "gpu"))) == [
        "### System:\nS\n\n### Instruction:\nQ\n\n### Output:\nA"
    ]


def test_a_streamed_data_set_may_hold_a_document_of_megabytes(tmp_path):
    texts = [*TEXTS[:3], "a long file\n" * 250_000, *TEXTS[3:6]]
    write_jsonl(tmp_path / "train.jsonl", [{"text": text} for text in texts])
    shards = convert([f"{DATASET_PREFIX}{tmp_path}"], tmp_path / "out", ConvertSettings(vocab_size=300))
    assert sorted(texts_of(shards)) == sorted(texts)


def test_a_preset_never_cuts_the_users_corpus_short(source, tmp_path):
    assert preset_shards(Workspace(tmp_path, "smoke"), source=str(source)).count_documents() == len(TEXTS)


def test_a_notebooks_source_that_is_not_text_gets_a_folder_of_its_own(tmp_path):
    workspace, source = (
        Workspace(tmp_path, "smoke"),
        write_jsonl(tmp_path / "qa.jsonl", [{"instruction": "q", "output": "a"}]),
    )
    made = preset_shards(workspace, source=str(source))
    assert made.labelled and not workspace.shards_dir.exists()
    assert preset_instructions(workspace, made) is made
    assert preset_instructions(workspace, made, str(made.path / "train_00000.idx")).labelled


def test_another_tokenizer_is_noticed(copy):
    Tokenizer.train(TEXTS, 400).save_pretrained(copy)
    with pytest.raises(ForgeError, match="is not the tokenizer that these shards were made with"):
        Shards(copy)


@pytest.mark.parametrize(
    ("token", "message"), [(400, "the id 400, outside the vocabulary"), (1, "does not have the checksum")]
)
def test_a_changed_token_is_noticed(copy, token, message):
    with (copy / "train_00000.bin").open("r+b") as file:
        file.write(token.to_bytes(2, "little"))
    with pytest.raises(ForgeError, match=message):
        Shards(copy).verify()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "Upgrade forge_lab"),
        ({"shards": [{}]}, "is damaged"),
        ({"format_version": "1"}, "is not a"),
    ],
)
def test_a_manifest_that_we_cannot_read_is_refused(copy, changes, message):
    edit_json(copy / "manifest.json", **changes)
    with pytest.raises(ForgeError, match=message):
        Shards(copy)


def test_a_notebooks_shards_follow_its_source_and_settings_and_none_are_replaced(tmp_path):
    workspace, own = (
        Workspace(tmp_path / "work", "smoke"),
        write_jsonl(tmp_path / "a.jsonl", [{"text": "mine"}]),
    )
    first = preset_shards(workspace, None, str(own), ConvertSettings())
    before = contents(first.path)
    assert preset_shards(workspace).path == first.path  # as a later notebook asks
    write_jsonl(own, [{"text": "edited"}])
    edited = preset_shards(workspace)
    assert texts_of(edited) == ["edited"] and f"source      {own}" in describe(summary(edited))
    assert preset_shards(workspace, None, str(own), ConvertSettings()).path == edited.path

    small = preset_shards(workspace, None, None, ConvertSettings(vocab_size=300, max_documents=2))
    usual = preset_shards(workspace, None, None, ConvertSettings(seed=0))
    assert (small.vocab_size, usual.vocab_size, usual.sources) == (300, 1024, ["stdlib"])
    assert preset_shards(workspace).path == usual.path == workspace.shards_dir
    assert contents(first.path) == before


def test_own_text_in_the_presets_folder_or_a_data_dir_does_not_pass_as_current(tmp_path):
    workspace, own = (
        Workspace(tmp_path / "work", "smoke"),
        write_jsonl(tmp_path / "a.jsonl", [{"text": "mine"}]),
    )
    old = convert([own], workspace.shards_dir)  # where earlier releases put it
    assert preset_shards(workspace, None, None, ConvertSettings()).sources == ["stdlib"]
    assert texts_of(preset_shards(workspace, old.path)) == ["mine"]
    write_jsonl(own, [{"text": "edited"}])
    with pytest.raises(ForgeError, match="files have changed"):
        preset_shards(workspace, old.path)


def test_shards_do_not_outlive_their_tokenizer(source, tmp_path):
    settings = ConvertSettings(tokenizer=tmp_path / "tokenizer")
    (tmp_path / "tokenizer").mkdir()
    Tokenizer.train(TEXTS, 300).save_pretrained(tmp_path / "tokenizer")
    assert (
        convert([source], tmp_path / "out", settings).path
        == convert([source], tmp_path / "out", settings).path
    )
    Tokenizer.train(TEXTS, 280).save_pretrained(tmp_path / "tokenizer")
    with pytest.raises(ForgeError, match="tokenizer's files have changed"):
        convert([source], tmp_path / "out", settings)
