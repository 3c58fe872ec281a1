"""What is never trained on: a source's own held-out splits, answers marked as bad, and secrets."""

import base64
import gzip
import json
import shutil
import subprocess

import datasets
import numpy as np
import pytest
import torch

from forge_lab import ForgeError
from forge_lab.data.old_rules import ALL_RULES
from forge_lab.data.shards import Shards
from forge_lab.data.text import corpus as corpus_module
from forge_lab.data.text import files
from forge_lab.data.text.corpus import Corpus
from forge_lab.data.text.records import Turn, texts_in
from forge_lab.recipes.convert import convert
from forge_lab.recipes.inspect import describe, inspect
from forge_lab.settings import ConvertSettings, ReadSettings

from support import rows_of, texts_of, write_jsonl

NEW, OLD = ALL_RULES[:2]
SMALL = ConvertSettings(vocab_size=300)
TEXTS = {"train": ["apple", "pear", "plum"], "validation": ["walnut", "hazel"], "test": ["zzzzzzzz zzzzzzzz"]}


def write(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            gzip.compress(content.encode()) if name.endswith(".gz") else content.encode()
        )
    return folder


def by_name(folder, names):
    """Writes files whose one document is their own name."""
    return write(folder, {name: json.dumps({"text": name}) if ".jsonl" in name else name for name in names})


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl.gz"),
        ("data/train-00000-of-00001.jsonl", "data/valid-00000-of-00001.jsonl", "data/test_sft-0.jsonl"),
        ("alpaca.jsonl", "ValSet.jsonl", "eval.jsonl holdout.jsonl testset.jsonl test_1k.jsonl"),
        ("myTrainSet.jsonl", "myValSet.jsonl", ""),
        ("train.jsonl web_dev.jsonl", "dev_matched.jsonl", "tests.jsonl evals.jsonl"),
        ("a.jsonl", "c4-validation.00000-of-00002.jsonl", "test_sft-00000-of-00002.jsonl"),
        ("README.md train/a.md", "", "test/b.md"),
        ("LICENSE README.md prep.py train/a.py train/x/test/b.py", "val/c.py", "test/d.py"),
        ("train.md", "validation.md", "test.md"),
        ("corpus.txt prep.py", "valid.txt", "test.txt"),
        ("alpaca_train.jsonl", "", "gsm8k_test.jsonl"),
        ("dev_gpt_train.jsonl", "", "dev_gpt_test.jsonl"),
        ("a.jsonl", "validation/0.jsonl", "test/deep/0.jsonl"),
        ("train/test_cases.jsonl", "", "test/train_cases.jsonl"),
        ("input.txt", "dev.txt", "test/a.txt"),
        ("corpus.txt", "corpus.dev.txt", "corpus_test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("ptb.train", "ptb.dev", "ptb.test"),
        ("train/a.py train/test_a.py", "valid/b.py", "test/c.py"),
        ("a.py b.py data/train.txt test.py train.py", "data/dev.txt", "data/test.txt"),
        # None of these is a split.
        ("a.py dev/run.sh test/data.txt test_a.py tests/test.py", "", ""),
        ("evaluation.md testing.md training.md", "", ""),
        ("the_train_robbery.txt the_turing_test.txt", "", ""),
        ("contest.jsonl interval.jsonl latest.jsonl", "", ""),
        ("a.jsonl unit_test_generation.jsonl web_dev.jsonl", "", ""),
        ("book.txt requirements-dev.txt requirements-test.txt", "", ""),
        ("a.py requirements-dev.txt requirements.txt requirements/dev.txt", "", ""),
        ("docs/eval.md docs/train.md eval/a.py src/a_long_module.py src/another.py train/a.py", "", ""),
        ("README.md dev/setup.md validation.md", "", ""),
        ("test-0.jsonl test-1.jsonl", "", ""),
    ],
)
def test_a_folders_splits_are_found_by_name(tmp_path, train, val, test):
    folder = by_name(tmp_path / "dev", f"{train} {val} {test}".split())
    for sources in ([folder], sorted(folder.iterdir())):
        corpus = Corpus(sources)
        assert (sorted(corpus), list(corpus.validation())) == (train.split(), val.split())
        assert corpus.notes["documents of the test split left out"] == len(test.split())


def test_the_report_names_the_held_out_files(tmp_path):
    folder = by_name(tmp_path / "set", ["train/0.jsonl", "val/0.jsonl", "test/0.jsonl"])
    report = describe(inspect(folder))
    assert "files taken for validation (set/val/0.jsonl): 1" in report
    assert "files of the test split left out (set/test/0.jsonl): 1" in report


def test_a_lock_file_and_a_library_do_not_make_a_repository_a_data_set(tmp_path):
    by_name(tmp_path, ["a.js", "b.js", "c.js", "d.js", "config/dev.json", "test/a.js", "test/fixture.txt"])
    for name in ("a.so", "a_tests.so", "logo.png"):
        (tmp_path / name).write_bytes(bytes(999))
    assert len(list(Corpus([write(tmp_path, {"package-lock.json": json.dumps({"a": "b" * 999})})]))) == 8


@pytest.mark.parametrize("name", ["a.jsonl", "part-00000"])
def test_a_split_column_counts_wherever_it_first_appears(tmp_path, name):
    rows = [{"text": "a"}] * 300 + [{"text": "b", "split": "test"}, {"text": "c", "Split": "dev"}]
    corpus = Corpus([write_jsonl(tmp_path / name, rows)])
    assert (list(corpus), list(corpus.validation())) == (["a"] * 300, ["c"])
    assert list(Corpus([write_jsonl(tmp_path / name, rows[300:])])) == []
    assert list(Corpus([write_jsonl(tmp_path / name, rows[300:301])])) == ["b"]


@pytest.mark.parametrize("shift", range(-10, 3))
def test_a_split_column_is_found_across_the_blocks_of_the_search(tmp_path, shift):
    long = "a" * (2**16 - len('{"text": ""}\n{') + shift)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": long}, {" SPLIT": "dev", "text": "b"}])
    assert list(Corpus([path]).validation()) == ["b"]


def test_json_without_a_split_column_is_parsed_once_in_a_pass(tmp_path, monkeypatch):
    parsed, parse = [], files.read_json_lines
    monkeypatch.setattr(files, "read_json_lines", lambda *given: parsed.append(1) or parse(*given))
    assert list(Corpus([write_jsonl(tmp_path / "a.jsonl", [{"text": 'a "split"'}])])) == ['a "split"']
    assert len(parsed) == 1


def test_a_split_named_alone_is_read_and_held_out_splits_alone_are_refused(tmp_path):
    by_name(tmp_path, ["test.jsonl", "val/a.jsonl"])
    assert list(Corpus([tmp_path / "test.jsonl"])) == ["test.jsonl"]
    assert list(Corpus([tmp_path / "val"])) == ["val/a.jsonl"]
    with pytest.raises(ForgeError, match="only validation and test splits"):
        Corpus([tmp_path])


@pytest.mark.parametrize("form", ["files", "save_to_disk", "streamed", "column", "with a file of all"])
def test_own_validation_is_ours_and_neither_shards_nor_tokenizer_see_the_test(tmp_path, form):
    (source := tmp_path / "source").mkdir()
    parts = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in TEXTS.items()}
    rows = [{"text": text, "split": name} for name, texts in reversed(TEXTS.items()) for text in texts]
    if form == "save_to_disk":
        datasets.DatasetDict(parts).save_to_disk(source)
    elif form == "column":
        write_jsonl(source / "a.jsonl", rows)
    else:
        for name, part in parts.items():
            part.to_parquet(source / f"{name}-00000-of-00001.parquet")
    if form == "with a file of all":
        write_jsonl(source / "all.jsonl", [{"text": row["text"]} for row in rows[:3]])
    made = convert(
        [f"hf:{source}" if form == "streamed" else source], tmp_path / "out", SMALL.replace(val_fraction=0.5)
    )
    assert (texts_of(made, "train"), texts_of(made, "val")) == (TEXTS["train"], TEXTS["validation"])
    assert made.notes["documents of the test split left out"] == 1
    assert not any("zz" in token or "waln" in token for token in made.tokenizer.backend.get_vocab())


def test_a_test_split_without_answers_does_not_stop_the_conversion(tmp_path):
    write(tmp_path, {"train.csv": "prompt,completion\nq,a\n", "test.csv": "id,prompt\n1,q\n2,r\n"})
    assert len(list(Corpus([tmp_path]))) == 1


def test_tokenised_records_keep_their_splits(tmp_path):
    for number, name in enumerate(TEXTS):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": [number], "label": 0}])
    made = convert([tmp_path], tmp_path / "out", ConvertSettings(val_fraction=0))
    assert (rows_of(made, "train"), rows_of(made, "val")) == ([([0], [0])], [([1], [1])])


@pytest.mark.parametrize("pattern", ["{}.bin", "{}/part.bin"])
def test_other_tools_test_shards_are_left_out_except_for_an_older_run(tmp_path, pattern):
    paths = [tmp_path / "source" / pattern.format(name) for name in TEXTS]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.array([number], "<u2").tofile(path)
    for shards in (
        Shards(tmp_path / "source"),
        convert(paths, tmp_path / "out", ConvertSettings(val_fraction=0)),
    ):
        assert (rows_of(shards, "train"), rows_of(shards, "val")) == ([([0], [0])], [([1], [1])])
        assert shards.notes == {"shards of the test split left out": 1}
    assert OLD.shards(tmp_path / "source").count_documents("val") == 2


def test_the_one_document_moved_to_validation_has_no_copy_in_an_earlier_shard(tmp_path):
    ids = [[1], [2], [3], [1], [2], [4]]
    source = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": row} for row in ids])
    for seed in range(4):
        made = convert(
            [source], tmp_path / str(seed), ConvertSettings(val_fraction=1e-9, shard_tokens=3, seed=seed)
        )
        assert rows_of(made, "val") == [([4], [4])]


def test_stage_2_validates_on_the_own_split_and_trains_on_no_copy_of_it(tmp_path):
    for name, numbers in {"train": [1, 2, 3, 4], "val": [4, 5]}.items():
        rows = [torch.tensor([number, 9]) for number in numbers]
        torch.save({"input_ids": rows, "labels": rows}, tmp_path / f"{name}.pt")
    chosen = {"context": 8, "vocab_size": 10, "step_size": 1, "seed": 0}
    new, old = (rules.labelled_data(rules.shards(tmp_path), **chosen) for rules in (NEW, OLD))
    assert sorted(new.train[index].input_ids[0] for index in range(len(new.train))) == [1, 2, 3]
    assert sorted(example.input_ids[0] for example in new.val) == [4, 5]
    assert (len(old.train), len(old.val)) == (3, 1) and old.fingerprint != new.fingerprint


def test_shards_that_an_earlier_release_filled_with_bad_answers_are_refused(tmp_path, monkeypatch):
    rows = [{"prompt": "q", "completion": str(label), "label": label} for label in (True, False)]
    clean, marked = write_jsonl(tmp_path / "a.jsonl", rows[:1]), write_jsonl(tmp_path / "b.jsonl", rows)
    with monkeypatch.context() as patch:
        patch.setattr(corpus_module, "_RULES_VERSION", 1)
        patch.setattr(corpus_module, "marks_on", lambda *_: set())
        for source in (clean, marked):
            convert([source], tmp_path / source.stem, SMALL)
    assert convert([clean], tmp_path / "a", SMALL).count_documents() == 1
    with pytest.raises(ForgeError, match="an earlier release read them differently"):
        convert([marked], tmp_path / "b", SMALL)


ASKED = {"role": "user", "content": "q"}
GOOD, BAD = ({"role": "assistant", "content": content} for content in ("good", "bad"))
PAIR = {"prompt": "q", "completion": "good"}


def trained(corpus):
    return [turn.content for turns in corpus for turn in turns if turn.trained]


@pytest.mark.parametrize(
    "record",
    [
        *(
            {"prompt": "q", "completion": "bad", "Label": mark}
            for mark in (False, 0, 0.0, -1, "False", "0", "no")
        ),
        {"prompt": [ASKED], "completion": [BAD], "label": False},
        {"messages": [ASKED, BAD], "label": False},
        {"instruction": "q", "output": "bad", "kto_tag": False},
        {"prompt": "q", "completion": "bad", "labels": [True, False]},
        {"prompt": "q", "response": "bad", "rejected": True},
        {"prompt": "q", "response": "bad", "chosen": False, "rejected": True},
        {"prompt": "q", "response": "bad", "chosen": "0", "rejected": "1"},
        {"text": "q bad", "prompt": "q", "completion": "bad", "label": False},
        *(
            {"messages": [ASKED, BAD | mark]}
            for mark in ({"weight": "0"}, {"train": False}, {"loss": False}, {"masked": True}, {"label": 0})
        ),
    ],
)
def test_an_answer_marked_as_bad_is_left_out_and_counted(tmp_path, record):
    corpus = Corpus(
        [write_jsonl(tmp_path / "a.jsonl", [record, PAIR | {"label": True}, PAIR | {"label": None}])]
    )
    assert trained(corpus) == ["good"] * 2 and any("marked as bad" in note for note in corpus.notes)


def test_bad_answers_in_every_reader(tmp_path):
    rows = datasets.Dataset.from_list(
        [PAIR | {"label": True}, {"prompt": "q", "completion": "bad", "label": False}]
    )
    rows.to_csv(tmp_path / "a.csv")
    rows.to_parquet(tmp_path / "hub" / "train.parquet")
    for source in (tmp_path / "a.csv", tmp_path / "hub", f"hf:{tmp_path / 'hub'}"):
        assert trained(Corpus([source])) == ["good"]
        assert list(Corpus([source], ReadSettings(text_key="completion"))) == ["good"]
    shutil.rmtree(tmp_path / "hub")
    assert list(Corpus([write(tmp_path, {"a.py": "pass\n" * 99})])) == ["pass\n" * 99]


def test_a_bad_turn_stays_as_context(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [ASKED, BAD | {"train": False}, ASKED, GOOD]}])
    assert [len(turns) for turns in Corpus([path])] == [4] and trained(Corpus([path])) == ["good"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"chosen": json.dumps([ASKED, GOOD]), "rejected": json.dumps([ASKED, BAD])},
        {"messages": [ASKED, GOOD], "chosen": "no", "rejected": "1"},
        {"prompt": "q", "response": "bad", "chosen": "good", "rejected": "bad"},
        {"instruction": "q", "output": "other", "text": "q bad", "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "response": "good", "chosen": None, "rejected": None},
        {"messages": [ASKED, BAD], "chosen": "good", "rejected": "bad"},
        {"messages": [ASKED, BAD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"messages": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "q", "chosen": GOOD, "rejected": BAD},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
)
def test_a_preference_pair_gives_its_chosen_answer(tmp_path, record):
    expected = [Turn("user", "q"), Turn("assistant", "good", True)]
    assert list(Corpus([write_jsonl(tmp_path / "a.jsonl", [record])])) == [expected]


def test_an_earlier_releases_run_keeps_the_response_beside_a_pair(tmp_path):
    record = {"prompt": "q", "response": "bad", "chosen": "good", "rejected": "bad"}
    assert trained(OLD.corpus([write_jsonl(tmp_path / "a.jsonl", [record])])) == ["bad"]


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        *((name, True, False) for name in ("kto_tag", "is_correct", "is_good", "accepted", "preferred")),
        *((name, False, True) for name in ("rejected", "is_bad", "is_rejected")),
        ("isCorrect", 1, 0),
        ("is_bad", "no", "yes"),
    ],
)
def test_a_verdict_counts_in_every_layout(tmp_path, field, good, bad):
    for layout in (
        lambda answer: {"text": answer},
        lambda answer: {"prompt": "q", "response": answer},
        lambda answer: {"messages": [ASKED, GOOD | {"content": answer}]},
    ):
        rows = [layout("good") | {field: good}, layout("bad") | {field: bad}] * 4
        corpus = Corpus([write_jsonl(tmp_path / "a.jsonl", rows)])
        assert [texts_in(document)[-1] for document in corpus] == ["good"] * 4


@pytest.mark.parametrize(
    ("labels", "answers", "kept"),
    [
        ([0, 1] * 3, "negative positive " * 3, None),
        (["no", "yes"] * 3, "No. Yes. " * 3, None),
        ([0] * 3, "negative " * 3, None),
        ([0, 0, 1, 2, 3, 4], "a b c d e f", None),
        ([-1, 0, 1], "a b c", None),
        ([0, 1] * 3, "a b c d e f", "b d f"),
        (["no", "yes"] * 4, "A B B A " * 2, "B A B A"),
        ([0, 1] * 5, "rude a rude b rude c rude d rude e", "a b c d e"),
        ([False, True] * 3, "bad good " * 3, "good good good"),
    ],
)
def test_a_label_is_a_mark_only_if_binary_and_not_spelled_out_by_the_answer(tmp_path, labels, answers, kept):
    pairs = list(zip(labels, answers.split(), strict=True))
    rows = [{"instruction": "q", "output": answer, "label": label} for label, answer in pairs]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    turns = [{"messages": [ASKED, GOOD | {"content": answer, "label": label}]} for label, answer in pairs]
    chats = [{"messages": [ASKED, GOOD | {"content": answer}], "label": label} for label, answer in pairs]
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", records) for n, records in enumerate((rows, turns, chats))]
    for path in (tmp_path / "a.csv", *paths):
        assert trained(Corpus([path])) == (kept or answers).split()


@pytest.mark.parametrize("classes", [2, 5])
def test_judging_a_streams_labels_loses_no_row(tmp_path, classes):
    rows = [{"prompt": "q", "completion": str(n), "label": (n + 1) % classes} for n in range(60)]
    for shard in range(3):
        part = datasets.Dataset.from_list(rows[20 * shard :][:20])
        part.to_parquet(tmp_path / f"train-{shard}.parquet", batch_size=4)
    kept = [row["completion"] for row in rows if row["label"] or classes > 2]
    assert trained(Corpus([f"hf:{tmp_path}"])) == kept


def test_the_bad_grade_of_three_is_left_out(tmp_path):
    grades = {"a": "good", "b": "fair", "c": "bad"}
    rows = [{"prompt": "q", "completion": answer, "label": grade} for answer, grade in grades.items()]
    assert trained(Corpus([write_jsonl(tmp_path / "a.jsonl", rows)])) == ["a", "b"]


def test_a_class_label_beside_plain_text_is_no_mark(tmp_path):
    assert list(Corpus([write(tmp_path, {"a.csv": "text,label\ndull,0\nfun,1\n"})])) == ["dull", "fun"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_code_folder_gives_the_files_that_git_would_add(tmp_path):
    names = (
        "a.py b.py c.py d.py x.gen keep.gen top.py build/keep.gen src/top.py src/x.gen src/y.gen src/local.py"
    )
    by_name(
        tmp_path, [*names.split(), "src/build", "src/in/local.py", "local.py", "docs/a/b.txt", "docs/c.md"]
    )
    rules = "# note\r\n*.gen\r\n!keep.gen\r\n/top.py\r\nbuild/\r\ndocs/**/*.txt\r\n!\r\n*.jsonl\r\n"
    write(
        tmp_path,
        {".gitignore": rules, "src/.gitignore": "!x.gen\nlocal.py\n", "dump.jsonl": '{"text": "a"}\n' * 999},
    )
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore", "--exclude=.*"]
    theirs = subprocess.check_output(listing, cwd=tmp_path, text=True).split()
    corpus = Corpus([tmp_path])
    assert sorted(corpus) == sorted(theirs) and 19 - len(theirs) - 1 in corpus.notes.values()
    assert sorted(Corpus([tmp_path / "src"])) == [name for name in sorted(theirs) if name.startswith("src/")]
    assert list(Corpus([tmp_path / "build"])) == ["build/keep.gen"]


@pytest.mark.parametrize("beside", ["", "README.md", "my_test.jsonl"])
def test_a_folder_whose_data_git_ignores_is_refused_until_the_data_is_named(tmp_path, beside):
    by_name(tmp_path, ["my_train.jsonl", *beside.split()])
    with pytest.raises(ForgeError, match=r"Git ignores \(my_train.jsonl\).* name them as sources"):
        Corpus([write(tmp_path, {".gitignore": "*train*\n"})])
    assert list(Corpus([tmp_path / "my_train.jsonl"])) == ["my_train.jsonl"]
    assert "my_train.jsonl" in list(OLD.corpus([tmp_path]))


def test_ignored_records_are_not_read_beside_a_script_nor_is_their_test_split(tmp_path):
    by_name(tmp_path, ["test.jsonl"])
    write(
        tmp_path, {".gitignore": "train.jsonl\n", "train.jsonl": '{"text": "a"}\n' * 99, "prepare.py": "pass"}
    )
    assert list(Corpus([tmp_path])) == ["pass"]


def pem(kind, body="QQQQ" * 16):
    return f"-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n"


SECRETS = {
    "deploy": pem("OPENSSH PRIVATE KEY", "QQQQ"),
    "server.pem": pem("CERTIFICATE", "MIIB") + pem("RSA PRIVATE KEY", "Proc-Type: 4,ENCRYPTED\n\nQQQQ"),
    "signing.asc": pem("PGP PRIVATE KEY BLOCK", "\nQQQQ"),
    "login.ppk": "PuTTY-User-Key-File-3: ssh-ed25519\nEncryption: none\nPrivate-Lines: 1\nQQQQ\n",
    "account.json": json.dumps({"type": "service_account", "private_key": pem("PRIVATE KEY", "QQQQ")}),
    "settings.py": "KEY = (\n"
    + "".join(f"    {line!r}\n" for line in pem("EC PRIVATE KEY").splitlines(True))
    + ")",
    "deploy.yaml": "key: " + pem("PRIVATE KEY").replace("\n", " "),
    "kube.yaml": "data: " + base64.b64encode(pem("RSA PRIVATE KEY").encode()).decode(),
    "prod.env": "PASSWORD=QQQQ\n",
}


def test_keys_and_credentials_reach_neither_shards_nor_tokenizer(tmp_path):
    code = {
        "env.py": "import os\n",
        "parse.py": 'if line == "-----BEGIN RSA PRIVATE KEY-----":\n    pass\n',
        "wrap.py": 'key = "-----BEGIN PRIVATE KEY-----\\n" + body\n',
        "public.pem": pem("PUBLIC KEY", "MIIB"),
    }
    folder = write(tmp_path / "repo", code | SECRETS)
    made = convert([folder], tmp_path / "out", ConvertSettings(vocab_size=1000))
    assert sorted(texts_of(made)) == sorted(code.values())
    assert made.notes["documents with a private key left out"] == len(SECRETS) - 1
    assert made.notes["files of credentials left out (prod.env)"] == 1
    assert not any("QQ" in token for token in made.tokenizer.backend.get_vocab())
    assert list(Corpus([folder / name for name in ("env.py", "deploy", "prod.env")])) == ["import os\n"]
    records = write_jsonl(tmp_path / "a.jsonl", [PAIR, PAIR | {"prompt": SECRETS["deploy"]}])
    assert len(list(Corpus([records]))) == 1
