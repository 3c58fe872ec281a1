import bz2
import gzip
import json
import lzma
import sys
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from xopen import xopen

from forge_lab import ForgeError
from forge_lab.data.text import files, parsers
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.records import Turn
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
        LINES.encode("utf-16-be"),
        LINES.encode("utf-32"),
        gzip.compress(LINES.encode("utf-16"), mtime=0),
        bz2.compress(LINES.encode()),
        lzma.compress(LINES.encode("utf-8-sig")),
        pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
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
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "damaged compressed"),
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
        gzip.compress("\n".join(map(json.dumps, RECORDS)).replace('"42"', "42").encode(), mtime=0),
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
        ("a.csv", "title,body\na,b\n", "no header with text"),
        ("a.csv", "id,type,body\n1,prose,hello\n2,code,print\n3,prose,more\n", "no header with text"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON .the array is not closed"),
        ("a.json", '[{"text": "a", "deep": ' + "[" * 70 + "]" * 70 + "}]", "more than 64 levels"),
        ("a.jsonl", "[" * 100_000, "more than 64 levels"),
        ("a.jsonl", '{"text": "a", "TEXT": "b"}', "field text twice"),
        ("a.jsonl", '{"instruction": "a"}', "no field output"),
        ("a.jsonl", '{"messages": [{"role": "oracle", "content": "a"}]}', "unknown speaker 'oracle'"),
        ("a.jsonl", '{"input_ids": [1, 2], "labels": [1]}', "2 input_ids, but 1 in labels"),
        ("a.jsonl", '{"role": "user", "content": "a"}', "a single turn"),
        ("a.jsonl", '[{"role": "user", "content": [{"type": "image"}]}]', "part of type image"),
        ("a.jsonl", '[{"role": "assistant", "tool_calls": [{}]}]', "without a function's name"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "other than integers"),
        ("a.jsonl", '{"input_ids": [4294967296]}', "the id 4294967296"),
        ("a.jsonl", '{"text": "a"}\n{"instruction": "a", "output": "b"}', "one kind at a time"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_ambiguous_is_refused_with_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(ForgeError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("length", [1001, 300_000])
@pytest.mark.parametrize("content", ['{"text": "a"}\n{"text": "%s"}', '[{"text": "%s"}]', '{"text": "%s"}'])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, content, length):
    monkeypatch.setattr(parsers, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(ForgeError, match="1,000 characters"):
        read(tmp_path / "a.json", content % ("x" * length))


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


def test_a_huge_record_is_cut_like_a_file_and_a_huge_conversation_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_DOCUMENT_CHARS", 100)
    monkeypatch.setattr(files, "PIECE", 50)
    text = "a line\r\n" * 30
    pieces, _ = read(tmp_path / "a.jsonl", json.dumps({"text": text}))
    assert "".join(pieces) == text and max(map(len, pieces)) <= 50
    kept, corpus = read(tmp_path / "a.json", json.dumps([*RECORDS, {"prompt": "q", "completion": text}]))
    assert kept == PAIRS and corpus.notes == {"conversations of more than 100 characters left out": 1}


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_in_a_folder_are_read_whole_or_refused(tmp_path, ending):
    path = tmp_path / f"a.csv.{ending}"
    for part in (TABLE, "b~c~42\n"):  # two streams, as parallel compressors write
        with xopen(path, "at", threads=0) as file:
            file.write(part.replace("~", ","))
    assert list(Corpus([tmp_path])) == [*PAIRS, PAIRS[1]]
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(ForgeError, match=f"a.csv.{ending} is a damaged compressed file"):
        list(Corpus([tmp_path]))


def test_a_folder_from_save_to_disk_gives_its_rows_and_not_its_metadata_or_caches(tmp_path):
    import datasets

    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(
        tmp_path, num_shards={"train": 2}
    )
    datasets.load_from_disk(tmp_path).map(lambda row: {"output": "changed"})
    assert list(tmp_path.glob("train/cache-*.arrow")) and list(Corpus([tmp_path])) == PAIRS
    stale = tmp_path / "train" / "data-00000-of-00003.arrow"
    stale.write_bytes((tmp_path / "train" / "data-00000-of-00002.arrow").read_bytes())
    assert list(Corpus([tmp_path])) == PAIRS
    (tmp_path / "train" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ForgeError, match=r"data-00001-of-00002\.arrow is missing"):
        Corpus([tmp_path])


def test_an_arrow_file_gives_each_tool_only_its_own_keys(tmp_path):
    tools = [{"name": "f", "parameters": {"a": 1}}, {"name": "g", "parameters": {"b": 2}}]
    table = pyarrow.Table.from_pylist([{"prompt": "q", "completion": "a", "tools": tools}])
    with pyarrow.ipc.new_file(str(tmp_path / "part"), table.schema) as writer:
        writer.write(table)
    assert list(Corpus([tmp_path])) == [[Turn("options", "", fields={"tools": tools}), *EXCHANGE]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.json", json.dumps(RECORDS)),
        ("data.csv", TABLE.replace("~", ",")),
        ("part-00000", TABLE.replace("~", ",")),
        ("data.jsonl.part1", "\n".join(map(json.dumps, RECORDS))),
        ("wiki_00", "\n".join(map(json.dumps, RECORDS))),
    ],
    ids=lambda value: value[:10],
)
@pytest.mark.parametrize(
    "stray", ["_SUCCESS", "SHA256SUMS", "desktop.ini", "README_zh.md", "meta.json", "meta.yaml", "logo.png"]
)
def test_a_stray_file_is_counted_and_changes_nothing(tmp_path, name, content, stray):
    (tmp_path / name).write_text(content)
    (tmp_path / stray).write_bytes(b"\x89PNG\0" if stray == "logo.png" else b'{"rows": 2}')
    corpus = Corpus([tmp_path])
    assert list(corpus) == PAIRS and list(corpus.notes.values()) == [1]


def test_a_data_sets_loading_script_is_left_out_by_name(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(RECORDS))
    (tmp_path / "load.py").write_text("import datasets\n")
    corpus = Corpus([tmp_path])
    assert list(corpus) == PAIRS and corpus.notes == {"files beside the data left out (load.py)": 1}


@pytest.mark.parametrize("name", ["data.zip", "data.xlsx", "shard.00000.mds", "old.txt", None])
def test_a_folder_whose_data_cannot_be_read_is_refused_by_name(tmp_path, name):
    (tmp_path / "README.md").write_text("# A card")
    if name:
        (tmp_path / "index.json").write_text('{"version": 2}')
        (tmp_path / "meta.yaml").write_text("rows: 2")
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("a.jsonl", LINES)
    with pytest.raises(ForgeError, match=name or "only README.md"):
        list(Corpus([tmp_path]))


ASKED, ANSWERED = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
EXCHANGE = [Turn("user", "q"), Turn("assistant", "a", True)]
NAN = float("nan")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "completion": "a"},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"Question": "q", "Answer": "a"},
        {"input": "q", "output": "a"},
        {"prompt": "q", "input": "", "output": "a"},
        {"problem": "q", "solution": "a"},
        {"instruction": "q", "output": None, "response": "a"},
        {"conversation": [ASKED, ANSWERED]},
        [ASKED, ANSWERED],
        {"messages": [ASKED | {"content": [{"type": "text", "text": "q"}]}, ANSWERED]},
        {"messages": [ASKED, ANSWERED | {"tool_calls": NAN}], "system": NAN, "tools": None},
        {"instruction": "q", "input": NAN, "output": "a", "system": NAN, "history": NAN},
    ],
)
def test_instruction_layouts(tmp_path, record):
    for content in (json.dumps([record] * 2, indent=1), f"{json.dumps(record)}\n" * 2):
        assert read(tmp_path / "data", content)[0] == [EXCHANGE] * 2


def test_a_system_prompt_in_parts_and_a_context_beside_a_null_input(tmp_path):
    system = [{"type": "text", "text": "s"}]
    record = {"system": system, "instruction": "q", "input": None, "context": "c", "response": "a"}
    [turns], _ = read(tmp_path / "a.json", json.dumps(record))
    assert [turn.content for turn in turns] == list("sqca")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps([{"prompt": "q", "completion": answer} for answer in ("a", NAN, None)])),
        ("a.csv", "prompt,completion\nq,a\nq,nan\nq,NULL\n"),
        ("a.csv", '"prompt","completion"\n"q","a"\n"q",NA\n"q",\n'),
    ],
)
def test_a_missing_answer_is_counted_and_never_trained(tmp_path, name, content):
    documents, corpus = read(tmp_path / name, content)
    assert documents == [EXCHANGE] and corpus.notes["conversations without an answer left out"] == 2


def test_a_missing_answer_in_the_history_is_not_trained(tmp_path):
    record = {"instruction": "q", "output": "a", "history": [["p", NAN]]}
    [turns], _ = read(tmp_path / "a.json", json.dumps(record))
    assert [turn.content for turn in turns if turn.trained] == ["a"]


def folder_of(folder, contents):
    for name, content in contents.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def test_a_repository_that_publishes_a_data_set_gives_its_records(tmp_path):
    code = {f"script_{number}.py": "import json\n" for number in range(6)}
    extras = {"README.md": "# A card", "prompt.txt": "Write tasks.", "requirements.txt": "numpy"}
    folder_of(tmp_path, code | extras | {"data.json": json.dumps(RECORDS * 20)})
    assert list(Corpus([tmp_path])) == PAIRS * 20
    folder_of(tmp_path, {"data.json": json.dumps(RECORDS)})  # now it is code with a small fixture
    assert len(list(Corpus([tmp_path]))) == 10


def test_metadata_with_a_field_that_records_have_is_not_a_record(tmp_path):
    folder_of(tmp_path, {"metadata.json": '{"language": "German", "code": "de"}', "README.md": "# A card"})
    with pytest.raises(ForgeError, match="holds no data"):
        Corpus([tmp_path])
    assert list(Corpus([folder_of(tmp_path, {"a.jsonl": LINES})])) == ["größe\n1", "a\u2028b"]


@pytest.mark.parametrize("name", ["train.jsonl", "train.txt", "train.zip"])
def test_a_clone_without_git_lfs_is_not_converted_from_its_readme_and_script(tmp_path, name):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 99\n"
    folder_of(tmp_path, {"README.md": "# A card", "load.py": "import datasets\n" * 20, name: pointer})
    with pytest.raises(ForgeError, match=f"{name} is a Git LFS pointer"):
        list(Corpus([tmp_path]))


def test_a_folder_whose_text_is_mostly_in_another_encoding_is_refused(tmp_path):
    folder_of(tmp_path, {"book.txt": "größe\n".encode("cp1252") * 99, "notes.txt": "From a library."})
    with pytest.raises(ForgeError, match=r"book\.txt, line 1 is not utf-8"):
        list(Corpus([tmp_path]))
    assert len(list(Corpus([tmp_path], ReadSettings(encoding="cp1252")))) == 2


def test_plain_files_are_read_without_xopen(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xopen", None)
    assert read(tmp_path / "a.json", json.dumps(RECORDS))[0] == PAIRS
