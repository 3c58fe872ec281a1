import gzip

import pytest

from forge_lab import ForgeError
from forge_lab.data.corpus import Corpus

from support import write_jsonl

LINES = '{"text": "größe\\n1"}\n{"text": "a\u2028b"}\n'


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\n\n  \n").encode(),
        LINES.replace('"text"', '"Text"').encode(),
        LINES.replace('"text"', '"content"').encode(),
        LINES.rstrip().encode(),
        gzip.compress(LINES.encode("utf-16")),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content)
    assert list(Corpus([tmp_path / "a.jsonl"])) == ["größe\n1", "a\u2028b"]


def test_a_folder_is_read_in_order_and_what_is_left_out_is_counted(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "circle").symlink_to(tmp_path)
    write_jsonl(tmp_path / "sub" / "c.jsonl", [{"text": "third"}, {"text": None}])
    files = {"b.py": b"second\r\n", "a.txt": b"first", ".hidden": b"x", "e.txt": b"\n", "p.png": b"\x89PNG\0"}
    for name, content in {**files, "old.txt": "größe".encode("latin-1")}.items():
        (tmp_path / name).write_bytes(content)
    corpus = Corpus([tmp_path])
    for _ in range(2):
        assert list(corpus) == ["first", "second\n", "third"]
        assert sorted(corpus.skipped.values()) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        (b'{"body": "a"}', "line 1 has no field text or content or code; it has body"),
        (b'{"text": 5}', "line 1 has int where text should be"),
        (b'{"text": "\\ud83d"}', "line 1 holds half of a character"),
        (b'{"text": "gr\xf6\xdfe"}', "is not utf-8"),
        (gzip.compress(LINES.encode())[:-9], "damaged gzip"),
    ],
)
def test_a_bad_record_is_located(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(ForgeError, match=message):
        list(Corpus([tmp_path / "a.jsonl"]))


def test_a_data_set_is_streamed(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"body": "one"}, {"body": "two"}])
    write_jsonl(tmp_path / "test.jsonl", [{"body": "three"}])
    assert list(Corpus([f"hf:{tmp_path}"], text_key="body")) == ["one", "two"]
    assert list(Corpus([f"hf:{tmp_path}"], text_key="body", dataset_split="test")) == ["three"]
    with pytest.raises(ForgeError, match="streaming it as a data set failed"):
        list(Corpus([f"hf:{tmp_path}"], dataset_split="nowhere"))


@pytest.mark.parametrize("source", ["missing", "./some/folder", "/no/folder", "data/train.jsonl", ""])
def test_a_missing_path_is_not_taken_for_a_data_set(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ForgeError, match="is not a file or a folder"):
        Corpus([source])


def test_the_embedded_corpus_is_megabytes_of_the_standard_library():
    texts = list(Corpus(["stdlib"]))
    assert sum(map(len, texts)) > 5_000_000
    assert any("class JSONDecoder" in text for text in texts)
    assert not any("forge_lab" in text for text in texts)
