"""`generate --dataset`."""

import json
import shutil
import signal

import pytest

import forge_lab as fl
from forge_lab.data.prompts import read_prompts
from forge_lab.data.text.corpus import Corpus
from forge_lab.errors import ForgeError
from forge_lab.recipes import answers

from support import contents, output_and_slow_imports, small_model, start, wait_until, write_jsonl

ROWS = [{"id": n, "prompt": "def é" + " x" * (n * 7 % 5)} for n in range(11)]
FLAGS = {"gen_length": 6, "temperature": 1, "batch_size": 2, "samples": 2, "device": "cpu"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
OLD = {"role": "assistant", "content": "old"}


@pytest.fixture(scope="module")
def make_model(shards, tmp_path_factory):
    def make(template=None, **changes):
        model = small_model(max_position_embeddings=64, **changes)
        for weight in model.parameters():
            weight.data *= 5  # so that an answer depends on all of its prompt
        model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
        shards.tokenizer.save_pretrained(folder)
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return folder

    return make


@pytest.fixture(scope="module")
def model(make_model):
    return make_model()


@pytest.fixture
def dataset(tmp_path):
    return write_jsonl(tmp_path / "prompts.jsonl", ROWS)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("changes", "chat"), [({}, False), ({"template": TEMPLATE}, True), ({"mask_token_id": 399}, False)]
)
def test_each_row_gets_the_answer_that_it_would_get_alone(make_model, dataset, cli, tmp_path, changes, chat):
    llm, out = fl.load(make_model(**changes), device="cpu"), tmp_path / "new" / "out.jsonl"
    flags = ["--gen_length", 6, "--batch_size", 2, "--stop", "e", "--device", "cpu"]
    assert "has 11 answers" in cli("generate", llm.folder, "--dataset", dataset, "--out", out, *flags)
    alone = [llm.complete(row["prompt"], gen_length=6, chat=chat, stop="e") for row in ROWS]
    assert len({each.text for each in alone}) > 1
    assert read(out) == [
        row | {"completion": each.text, "finish_reason": each.finish_reason}
        for row, each in zip(ROWS, alone, strict=True)
    ]


@pytest.mark.gpu
def test_a_gpu_answers_every_row(model, dataset, tmp_path):
    flags = {"dataset": dataset, "gen_length": 3, "samples": 2, "device": "cuda"}
    rows = read(fl.generate(model, out=tmp_path / "out.jsonl", **flags).path)
    assert [row["id"] for row in rows] == sorted([*range(11)] * 2)


def test_a_log_shows_progress_within_a_batch(model, dataset, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(answers, "LINE_EVERY_S", 0)
    with caplog.at_level("INFO", "forge_lab"):
        fl.generate(model, dataset=dataset, out=tmp_path / "out.jsonl", gen_length=2, device="cpu")
    assert {f"Decoded {n} of 11 answers." for n in range(1, 12)} <= set(caplog.messages)


def test_samples_and_equal_prompts_differ(model, tmp_path):
    dataset = write_jsonl(tmp_path / "equal.jsonl", [{"prompt": "def"}] * 3)
    rows = read(fl.generate(model, dataset=dataset, out=tmp_path / "a.jsonl", samples=3, gen_length=30).path)
    assert [row["sample"] for row in rows] == [0, 1, 2] * 3
    assert len({row["completion"] for row in rows}) == 9


@pytest.mark.parametrize(
    ("row", "prompt", "renamed"),
    [
        ({"Prompt": "Hi", "answer": 4, "system": "Be brief."}, "Hi", []),
        ({"prompt": [USER], "chosen": [OLD], "rejected": [OLD]}, [USER], ["chosen", "rejected"]),
        ({"prompt": [USER], "system": "Be brief."}, [SYSTEM, USER], ["prompt", "system"]),
        ({"messages": [USER, OLD], "correct": False}, [USER], ["messages", "correct"]),
        ({"instruction": "H", "input": "i", "output": "old"}, [USER | {"content": "H\n\ni"}], ["output"]),
        ({"question": "H", "context": "i", "code": "x"}, [USER | {"content": "H\n\ni"}], ["context", "code"]),
        ({"prompt": "Hi", "completion": "old", "instruction": "no"}, "Hi", ["completion", "instruction"]),
        ({"text": "Hi"}, "Hi", ["text"]),
    ],
)
def test_tune_reads_the_new_answer_and_no_column_is_lost(model, tmp_path, row, prompt, renamed):
    dataset = write_jsonl(tmp_path / "in.jsonl", [row])
    [line] = read(fl.generate(model, dataset=dataset, out=tmp_path / "out.jsonl", gen_length=4).path)
    text = line["completion"] if isinstance(prompt, str) else line["completion"][0]["content"]
    own = {f"original_{name}" if name in renamed else name.lower(): value for name, value in row.items()}
    completion = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
    assert line == own | {"prompt": prompt, "completion": completion, "finish_reason": "gen_length"}

    corpus = Corpus([write_jsonl(tmp_path / "both.jsonl", [line, line | {"finish_reason": "end"}])])
    [[*question, answer]], [asked] = corpus, read_prompts(dataset)
    assert answer.content == text and answer.trained
    assert asked._replace(turns=question).messages() == asked.messages()
    assert corpus.notes == {"answers that were cut off left out": 1}


@pytest.mark.parametrize("changes", [{}, {"mask_token_id": 399}])
def test_a_prompt_that_leaves_no_room_keeps_its_line(make_model, tmp_path, changes):
    texts = ["a", "é" * 31, "é" * 40]  # two tokens each
    dataset = write_jsonl(tmp_path / "in.jsonl", [{"prompt": text} for text in texts])
    result = fl.generate(make_model(**changes), dataset=dataset, out=tmp_path / "out.jsonl", gen_length=4)
    assert [row["finish_reason"] for row in read(result.path)] == ["gen_length", "context", "context"]
    assert read(result.path)[2]["completion"] == "" and "2 ran out of context" in str(result)


def test_a_file_that_was_cut_anywhere_continues_to_the_same_bytes(model, dataset, tmp_path, monkeypatch):
    batches, decode = [], answers.generate_batch
    monkeypatch.setattr(answers, "generate_batch", lambda *a, **k: batches.append(a[1]) or decode(*a, **k))
    result = fl.generate(model, dataset=dataset, out=(out := tmp_path / "out.jsonl"), **FLAGS)
    whole, windows = out.read_bytes(), batches[:]
    line_end = whole.index(b"\n", len(whole) // 2)
    cuts = [
        1,
        whole.rindex("é".encode()) + 1,
        line_end - 3,
        line_end,
        line_end + 1,
        len(whole) - 1,
        len(whole),
    ]
    for start_ in [*(whole[:cut] for cut in cuts), whole[: line_end + 9] + bytes(99)]:
        out.write_bytes(start_)
        batches.clear()
        assert fl.generate(model, dataset=dataset, out=out, **FLAGS) == result and out.read_bytes() == whole
        done = (start_ + b"\n").count(b'"}\n')
        assert batches == (windows[done // 8 :] if done < 22 else [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_continues_and_a_running_one_is_not_joined(model, tmp_path, cli, number):
    dataset, out = write_jsonl(tmp_path / "in.jsonl", ROWS * 20), tmp_path / "out.jsonl"
    words = ["generate", model, "--dataset", dataset, *(f"--{name}={value}" for name, value in FLAGS.items())]
    with start(*words, "--out", out) as process:
        wait_until(lambda: out.exists() and out.stat().st_size, process)
        process.send_signal(signal.SIGSTOP)
        assert "Another process is writing" in cli(*words, "--out", out, status=1)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.communicate()[0] and process.returncode
    for path in (out, tmp_path / "whole.jsonl"):
        cli(*words, "--out", path)
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_nothing_of_the_users_is_overwritten(model, make_model, dataset, tmp_path):
    out = fl.generate(model, dataset=dataset, out=tmp_path / "out.jsonl", **FLAGS).path
    lines = out.read_bytes().splitlines(keepends=True)
    for name, kept in {
        "filtered": lines[:3] + lines[4:],
        "longer": [*lines, b"x"],
        "noted": [lines[0], b"x"],
    }.items():
        (tmp_path / f"{name}.jsonl").write_bytes(b"".join(kept))
        shutil.copy(tmp_path / ".out.jsonl.recipe", tmp_path / f".{name}.jsonl.recipe")
    other = write_jsonl(tmp_path / "other.jsonl", [*ROWS, {"prompt": "more"}])
    broken = write_jsonl(tmp_path / "broken.jsonl", [*ROWS, {"id": 1}])
    blank = write_jsonl(tmp_path / "blank.jsonl", [*ROWS, {"prompt": ""}])
    before = contents(tmp_path)
    for changes, message in [
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"stop": "x"}, "stop: was"),
        ({"model": make_model(seed=1)}, "model: was"),
        ({"dataset": other}, "dataset: was"),
        ({"out": other}, "no record of writing it"),
        ({"out": dataset}, "would be read as a part"),
        ({"dataset": tmp_path}, "would be read as a part"),
        ({"out": tmp_path / "filtered.jsonl"}, "Line 4 "),
        ({"out": tmp_path / "longer.jsonl"}, "Line 23 "),
        ({"out": tmp_path / "noted.jsonl"}, "Line 2 "),
        ({"out": tmp_path / "a.csv"}, "ends in .jsonl"),
        ({"out": None}, "Give out"),
        ({"out": tmp_path / "new.jsonl", "dataset": broken}, "line 12 has no prompt"),
        ({"out": tmp_path / "new.jsonl", "dataset": blank}, "line 12 has an empty prompt"),
        ({"temperature": 0}, "would all be equal"),
        ({"prompt": "a"}, "only one of them"),
        ({"prompt": "a", "dataset": None}, "are for a dataset"),
        ({"suffix": "a"}, "are for one prompt"),
    ]:
        with pytest.raises(ForgeError, match=message):
            fl.generate(**FLAGS | {"model": model, "dataset": dataset, "out": out} | changes)
        assert contents(tmp_path) == before
    moved = {
        "model": shutil.copytree(model, tmp_path / "moved"),
        "dataset": dataset.rename(tmp_path / "b.jsonl"),
    }
    assert sum(fl.generate(**FLAGS | moved | {"batch_size": 5}, out=out).reasons.values()) == 22


def test_a_model_that_was_changed_in_memory_is_another_model(model, dataset, tmp_path):
    llm, flags = fl.load(model, device="cpu"), FLAGS | {"dataset": dataset, "out": tmp_path / "out.jsonl"}
    assert fl.generate(llm, **flags) == fl.generate(llm, **flags)
    llm.model.lm_head.weight.data += 0.01
    with pytest.raises(ForgeError, match="model: was"):
        fl.generate(llm, **flags)


def test_long_prompts_get_smaller_batches(monkeypatch):
    model = small_model(num_key_value_heads=2, max_position_embeddings=1000)
    monkeypatch.setattr(
        answers, "CPU_CACHE_BYTES", 5 * 1000 * 256
    )  # a token: keys and values, 2 layers, 16 floats
    assert [answers._batch_size(model, length) for length in (10, 500, 9999)] == [
        answers.LARGEST_BATCH["cpu"],
        10,
        5,
    ]


def test_a_small_job_imports_nothing_slow(model, dataset, tmp_path):
    options = ["--dataset", dataset, "--out", tmp_path / "out.jsonl", "--device=cpu"]
    assert output_and_slow_imports("generate", model, *options)[-1] == "set()"
