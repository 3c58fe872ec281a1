import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from forge_lab import ForgeError
from forge_lab.data.text import decoding, files, json_records
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.documents import Turn
from forge_lab.settings import ReadSettings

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
        LINES.encode("utf-16-le"),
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
        assert sorted(corpus.notes.values()) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        (b'{"body": "a"}', "line 1 has no field text, .* it has body"),
        (b'{"text": 5}', "line 1 has int where text should be"),
        (b'{"text": "\\ud83d"}', "line 1 holds half of a character"),
        (b'{"text": "gr\xf6\xdfe"}', "line 1 is not utf-8"),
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
    assert list(Corpus([f"hf:{tmp_path}"], ReadSettings(text_key="body"))) == ["one", "two"]
    assert list(Corpus([f"hf:{tmp_path}"], ReadSettings(text_key="body", dataset_split="test"))) == ["three"]
    with pytest.raises(ForgeError, match="streaming it as a data set failed"):
        list(Corpus([f"hf:{tmp_path}"], ReadSettings(dataset_split="nowhere")))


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


RECORDS = [
    {"instruction": "Add; then, stop", "input": "", "output": 'größe "x"\n  2'},
    {"instruction": "b", "input": "c", "output": "42"},
]
PAIRS = [
    [Turn("user", "Add; then, stop"), Turn("assistant", 'größe "x"\n  2', True)],
    [Turn("user", "b"), Turn("input", "c"), Turn("assistant", "42", True)],
]
TABLE = 'instruction~input~output\n"Add; then, stop"~~"größe ""x""\n  2"\nb~c~42\n'


def read(path, content, **settings):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    corpus = Corpus([path], ReadSettings(**settings))
    return list(corpus), corpus


@pytest.mark.parametrize("name", ["data.json", "data.jsonl", "data.csv", "data.txt", "data"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2).encode("utf-16"),
        json.dumps({"version": 2, "data": RECORDS}, indent=1),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        gzip.compress("\n".join(map(json.dumps, RECORDS)).replace('"42"', "42").encode()),
    ],
)
def test_json_is_recognised_whatever_the_file_is_called(tmp_path, name, content):
    assert read(tmp_path / name, content)[0] == PAIRS


@pytest.mark.parametrize("name", ["data.csv", "data.txt"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda table: table.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda table: f"Text\nExported in May, by us\n\n{table}\n\n".replace("output", "Output").encode(
            "utf-16"
        ),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, name, delimiter, save):
    content = save(TABLE.replace("~", delimiter))
    documents, corpus = read(tmp_path / name, content)
    assert documents == PAIRS
    assert list(corpus.notes.values()) == ([2] if content.startswith(b"\xff") else [])


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS * 300), tmp_path / "part")
    assert list(Corpus([tmp_path / "part"])) == PAIRS * 300
    with pytest.raises(ForgeError, match="damaged Parquet"):
        read(tmp_path / "cut", (tmp_path / "part").read_bytes()[:-20])


def test_an_array_longer_than_the_buffer_keeps_its_items_and_line_numbers(tmp_path):
    texts = [f"{number} " + "ö\\" * (number % 90) for number in range(3000)]
    content = json.dumps([{"text": text, "n": 1e5, "ok": True} for text in texts], indent=1)
    assert read(tmp_path / "a.json", content)[0] == texts
    with pytest.raises(ForgeError, match=f"line {2500 * 5 + 3} is not valid JSON"):
        read(tmp_path / "a.json", content.replace('"2500 ', "2500 "))


@pytest.mark.parametrize(
    "text", ["text, and more of it\nor less, it seems\n", '{ "name": 1 }\n', "[1] A note\n", "code\nred\n"]
)
def test_prose_that_resembles_records_stays_one_text(tmp_path, text):
    assert read(tmp_path / "a.txt", text)[0] == [text]


def test_among_code_json_and_csv_files_are_text(tmp_path):
    contents = {
        "a.py": "pass\n",
        "en.json": '{"text": "OK"}',
        "log.jsonl": '{"step": 1}',
        "z.csv": "code,y\n1,2\n",
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    assert list(Corpus([tmp_path])) == list(contents.values())


def test_a_data_sets_folder_is_read_without_its_card_and_with_its_history(tmp_path):
    (tmp_path / "README.md").write_text("# A card")
    write_jsonl(
        tmp_path / "train.jsonl",
        [{"system": "s", "instruction": "c", "output": "d", "history": [["a", "b"]]}],
    )
    corpus = Corpus([tmp_path])
    assert [[turn.content for turn in turns] for turns in corpus] == [list("sabcd")]
    assert list(corpus.notes.values()) == [1]


def test_another_encoding_is_refused_by_line_until_it_is_named(tmp_path):
    content = TABLE.replace("~", ";").encode("cp1252")
    with pytest.raises(ForgeError, match=r"a.csv, line 2 is not utf-8"):
        read(tmp_path / "a.csv", content)
    assert read(tmp_path / "a.csv", content, encoding="cp1252")[0] == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\nfine\nan, unquoted comma\n", "line 3 has 2 values where the header has 1"),
        ("a.csv", 'id,text\n1,"two\nlines"\nTotal\n', "line 4 has 1 values"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2 starts a row that is not valid CSV"),
        ("a.csv", "text,Text\na,b\n", "line 1 names the column text twice"),
        ("a.csv", "question,answer\na,b\n", "no header with text"),
        ("a.csv", "id,type,body\n1,prose,hello\n2,code,print\n3,prose,more\n", "no header with text"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON .the array is not closed"),
        ("a.json", '[{"text": "a", "deep": ' + "[" * 70 + "]" * 70 + "}]", "more than 64 levels"),
        ("a.jsonl", "[" * 100_000, "more than 64 levels"),
        ("a.jsonl", '{"text": "a", "TEXT": "b"}', "field text twice"),
        ("a.jsonl", '{"instruction": "a"}', "no field output"),
        ("a.jsonl", '{"messages": [{"role": "oracle", "content": "a"}]}', "unknown speaker 'oracle'"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "2 input_ids, but 1 in labels"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "other than integers"),
        ("a.jsonl", '{"input_ids": [4294967296]}', "the id 4294967296"),
        ("a.jsonl", '{"text": "a"}\n{"instruction": "a", "output": "b"}', "one kind at a time"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_is_refused_with_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(ForgeError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("content", ['{"text": "a"}\n{"text": "%s"}', '[{"text": "%s"}]'])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, content):
    for module in (decoding, json_records):
        monkeypatch.setattr(module, "LONGEST_RECORD", 1000)
    with pytest.raises(ForgeError, match="1,000 characters"):
        read(tmp_path / "a.json", content % ("x" * 300_000))


def test_a_huge_text_is_cut_at_line_ends_and_loses_nothing(tmp_path):
    text = "a line of some length\n" * 200_000 + "x" * 300_000
    pieces, corpus = read(tmp_path / "book.txt", text)
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= files.PIECE and all(piece.endswith("\n") for piece in pieces[:-2])
    assert list(corpus.notes.values()) == [1]


def test_the_embedded_instructions_are_docstrings_and_their_functions():
    pairs = list(Corpus(["stdlib_functions"], ReadSettings(max_documents=200)))
    assert len(pairs) == 200
    for task, answer in pairs:
        name, docstring = task.content.split("`")[1], task.content.partition("\n")[2]
        assert f"def {name}(" in answer.content.partition("\n")[0]
        assert answer.trained and f'"""{docstring}' not in answer.content
