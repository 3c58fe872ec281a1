import hashlib
import json
import shutil

import datasets
import pytest

from forge_lab import ForgeError
from forge_lab.data.shards import Shards
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.recipes.convert import convert, preset_shards
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import ConvertSettings

from support import contents, edit_json, texts_of, write_jsonl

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
    assert len(shards.pairs["train"]) > 2
    assert all(document.tolist().index(0) == len(document) - 1 for document in shards.documents())

    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["documents"]) == (1, 200)
    assert manifest["tokens"] == sum(path.stat().st_size for path in shards.path.glob("*.bin")) / 2
    for entry in manifest["shards"]:
        for kind, checksum in entry["sha256"].items():
            assert (
                hashlib.sha256((shards.path / f"{entry['name']}.{kind}").read_bytes()).hexdigest() == checksum
            )


@pytest.mark.parametrize(("count", "fraction"), [(2, 0.01), (2, 0.99), (5, 0.01), (50, 0.5)])
def test_both_splits_get_documents_and_share_none(tmp_path, count, fraction):
    source = write_jsonl(tmp_path / "twice.jsonl", [{"text": text} for text in TEXTS[:count] * 2])
    shards = convert([source], tmp_path / "out", ConvertSettings(val_fraction=fraction))
    train, val = set(texts_of(shards, "train")), set(texts_of(shards, "val"))
    assert train and val and not train & val
    assert shards.count_documents() == 2 * count


def test_the_same_conversion_again_does_nothing_and_another_is_refused(source, tmp_path):
    out = tmp_path / "out"
    first = convert([source], out)
    before = contents(out)
    assert convert([source], out).fingerprint == first.fingerprint
    assert convert([source], tmp_path / "twin").fingerprint == first.fingerprint
    with pytest.raises(ForgeError, match="vocab_size: was 32000, now 500"):
        convert([source], out, ConvertSettings(vocab_size=500))
    write_jsonl(source, [{"text": "edited"}])
    with pytest.raises(ForgeError, match="files have changed"):
        convert([source], out)
    assert contents(out) == before


def test_shards_inside_their_source_folder_are_not_read_as_text(source, tmp_path):
    convert([tmp_path], tmp_path / "out")
    assert convert([tmp_path], tmp_path / "out2").count_documents() == len(TEXTS)


def test_a_folder_with_other_files_is_left_alone(source, tmp_path):
    before = contents(tmp_path)
    for out, message in ((tmp_path, "already holds text.jsonl"), (source, "is a file")):
        with pytest.raises(ForgeError, match=message):
            convert([source], out)
    assert contents(tmp_path) == before


def test_a_failed_conversion_leaves_nothing(source, shards, tmp_path):
    source.write_text(source.read_text() * 40 + "not JSON\n")  # long enough for shards to be written first
    with pytest.raises(ForgeError, match="line 8001"):
        convert([source], tmp_path / "out", ConvertSettings(tokenizer=shards.path, shard_tokens=500_000))
    assert not (tmp_path / "out").exists()


def test_a_source_without_text_is_refused(tmp_path):
    (tmp_path / "picture.png").write_bytes(b"\0")
    with pytest.raises(ForgeError, match=r"There is no text in .* Left out: 1 files"):
        convert([tmp_path], tmp_path / "out")


def test_the_gpu_preset_streams_its_corpus(tmp_path, monkeypatch):
    """The Hub's data set is replaced by a local one with the same split and text column."""
    (tmp_path / "standin").mkdir()
    write_jsonl(tmp_path / "standin" / "train.jsonl", [{"path": "a.py", "content": text} for text in TEXTS])
    load, asked = datasets.load_dataset, []

    def stand_in(name, *arguments, **options):
        asked.append((name, options["streaming"]))
        return load(str(tmp_path / "standin"), *arguments, **options)

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    assert sorted(texts_of(preset_shards(Workspace(tmp_path, "gpu")))) == sorted(TEXTS)
    assert set(asked) == {("codeparrot/codeparrot-clean", True)}


def test_a_preset_never_cuts_the_users_corpus_short(source, tmp_path):
    assert preset_shards(Workspace(tmp_path, "smoke"), source=str(source)).count_documents() == len(TEXTS)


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
        ({"format": "x"}, "is not a"),
    ],
)
def test_a_manifest_that_we_cannot_read_is_refused(copy, changes, message):
    edit_json(copy / "manifest.json", **changes)
    with pytest.raises(ForgeError, match=message):
        Shards(copy)
