import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge_lab.data.conversations.chat import Layout
from forge_lab.data.examples import IGNORE, Example
from forge_lab.data.instructions import InstructionExamples
from forge_lab.errors import ForgeError
from forge_lab.migration import pairs
from forge_lab.recipes import tune

from support import write_jsonl

TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)


def load(settings):
    return tune.load_data(tune.resolve(settings))


def parts(example):
    """The prompt's ids, and those that carry loss."""
    trained = example.targets != IGNORE
    return example.input_ids[: trained.argmax() + 1].tolist(), example.targets[trained].tolist()


@pytest.mark.parametrize("tokenizer", [{}, {"pad_token": "</s>"}], ids=["no pad", "pad is eos"])
def test_loss_falls_on_the_answer_and_its_end_after_the_prompt_that_transformers_makes(
    make_base, settings, records, tmp_path, tokenizer
):
    from transformers import AutoTokenizer

    folder = make_base(tokenizer=tokenizer)
    theirs, data = AutoTokenizer.from_pretrained(folder), load(settings(tmp_path, model=folder))
    for record, example in zip(records, data.train.examples, strict=True):
        prompt, answer = parts(example)
        text = "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Output:\n".format(**record)
        assert prompt == theirs(text).input_ids and prompt[0] == theirs.bos_token_id
        assert theirs.decode(prompt[1:] + answer) == text + record["output"] + "</s>"
        assert Layout(data.tokenizer).prompt(record["instruction"], record["input"]) == (prompt, answer[-1])


def test_a_chat_template_is_used_unless_refused_and_its_date_stands_still(
    make_base, settings, records, tmp_path
):
    from transformers import AutoTokenizer

    folder, record = make_base(tokenizer={"chat_template": TEMPLATE}), records[0]
    data = load(settings(tmp_path, model=folder))
    prompt, answer = parts(data.train.examples[0])
    messages = [
        {"role": "user", "content": f"{record['instruction']}\n\n{record['input']}"},
        {"role": "assistant", "content": record["output"]},
    ]
    data.tokenizer.save_pretrained(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(messages)
    assert data.tokenizer.decode(prompt).replace(" ", "").startswith("<s>2025[INST]")
    assert prompt + answer == theirs["input_ids"]
    layout = Layout(data.tokenizer)
    assert layout.prompt(record["instruction"], record["input"])[0] == prompt
    assert layout.decode(answer[:-1]) == record["output"]
    plain = load(settings(tmp_path, model=folder, chat_template=False))
    assert "### Output:" in plain.tokenizer.decode(plain.train[0].input_ids.tolist())
    assert not Layout(plain.tokenizer).templated


def test_long_and_empty_examples_are_counted_and_none_is_cut(settings, records, tmp_path, caplog):
    odd = [records[0] | {"output": "x; " * 200}, records[0] | {"output": ""}]
    path = write_jsonl(tmp_path / "odd.jsonl", records + odd)
    data = load(settings(tmp_path, dataset=path, context=100))
    assert data.train.left_out == 1 and len(data.train.examples) == len(records)
    assert all(example.targets[-1] == data.tokenizer.eos_id for example in data.train.examples)
    assert "1 of 8 examples are longer than the context of 100" in caplog.text
    assert "1 conversations without an answer left out" in caplog.text
    with pytest.raises(ForgeError, match="All 8 examples are longer than the context of 5"):
        load(settings(tmp_path, dataset=path, context=5))


def test_validation_examples_are_not_trained_on(settings, tmp_path):
    path = write_jsonl(
        tmp_path / "many.jsonl", [{"instruction": "Say", "output": str(n)} for n in range(100)]
    )
    data = load(settings(tmp_path, dataset=path))
    train, val = ({e.targets.tobytes() for e in part} for part in (data.train.examples, data.val))
    assert (len(train), len(val), len(train | val)) == (95, 5, 100)


def answers_of(data):
    layout = Layout(data.tokenizer)
    return [sorted(layout.decode(parts(e)[1][:-1]) for e in part) for part in (data.train.examples, data.val)]


def test_duplicates_are_never_in_both_splits_and_too_few_examples_give_no_validation(settings, tmp_path):
    rows = [{"instruction": "Say", "output": str(n)} for n in range(20)]
    train, val = answers_of(load(settings(tmp_path, dataset=write_jsonl(tmp_path / "a.jsonl", rows * 3))))
    assert (len(train), len(val)) == (57, 1) and val[0] not in train
    run = tune.tune(settings(tmp_path / "run", max_steps=1)).run
    assert len(run.rows("loss")) == 1 and not run.rows("val_loss")


def test_a_folders_own_validation_is_used_and_its_test_and_bad_answers_are_not(settings, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("train", "dev", "test"):
        rows = [{"prompt": "Say", "completion": f"{name} {label}", "label": label} for label in (True, False)]
        write_jsonl(folder / f"{name}.jsonl", rows)
    assert answers_of(load(settings(tmp_path, dataset=folder))) == [["train True"], ["dev True"]]


def test_the_kits_pairs_are_the_default_and_test_families_stay_out(settings, tmp_path, monkeypatch):
    few = pairs.generate(per_family=1)
    monkeypatch.setattr(pairs, "generate", lambda: few)
    monkeypatch.setattr(pairs, "leftovers", lambda: [])
    data = load(settings(tmp_path, dataset=None))
    layout, split = Layout(data.tokenizer), pairs.split(few)
    for name, examples in (("train", data.train.examples), ("val", data.val)):
        answers = {layout.decode(parts(example)[1][:-1]) for example in examples}
        assert len(answers) > len(split[name]) / 2 and answers <= {pair.output for pair in split[name]}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 8), st.integers(0, 9))
def test_each_epoch_holds_each_example_once_longest_first_in_every_step(lengths, step_size, seed):
    rows = [Example(np.full(length, number), np.zeros(length)) for number, length in enumerate(lengths)]
    examples = InstructionExamples(rows, step_size, seed, by_length=True)
    read = [examples[index].input_ids for index in range(2 * len(examples))]
    for epoch in (read[: len(examples)], read[len(examples) :]):
        assert sorted(ids[0] for ids in epoch if len(ids)) == list(range(len(rows)))
    for start in range(0, len(read), step_size):
        step = [len(ids) for ids in read[start : start + step_size]]
        assert step == sorted(step, reverse=True) and step[0]
    afresh = InstructionExamples(rows, step_size, seed, by_length=True)
    assert all(afresh[index].input_ids is read[index] for index in reversed(range(len(read))))
