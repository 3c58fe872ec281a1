"""Tuning by a reward. Tests that begin with `test_trap` are faults that other trainers have had."""

import asyncio
import json
import math
import re
import shutil
import signal

import numpy as np
import pytest
import torch

import forge_lab as fl
from forge_lab.decoding import generate_batch
from forge_lab.feedback import GRPO, advantages, grpo
from forge_lab.feedback.sampler import sampler_of
from forge_lab.models import Transformer
from forge_lab.recipes import tune
from forge_lab.runs import Run
from forge_lab.settings import GenerateSettings, TuneSettings
from forge_lab.training import fit
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.loop import Engine

from support import edit_json, losses, start, wait_until, write_jsonl

ROWS = [{"prompt": f"Port {n}:" + " x;" * (n % 3), "n": n} for n in range(20)]
SOURCE = """
import pathlib
pathlib.Path(__file__).with_name("ran").touch()

def even(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


def even(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


class Recorder:
    """The reward `even`, which keeps the keywords of each call."""

    def __init__(self):
        self.calls = []

    def __call__(self, **keywords):
        self.calls.append(keywords)
        return even(**keywords)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", ROWS)


@pytest.fixture
def given(base, prompts, tmp_path):
    def make(name="run", **changes):
        usual = {"model": base, "dataset": prompts, "reward": even, "max_steps": 2, "gen_length": 6}
        return usual | {"run_dir": tmp_path / name, "val_fraction": 0, "device": "cpu"} | changes

    return make


@pytest.fixture
def reward_file(tmp_path):
    (tmp_path / "my reward.py").write_text(SOURCE)
    return tmp_path / "my reward.py"


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def parts(given):
    settings = tune.resolve(TuneSettings(**given))
    return tune.build_model(settings, data := tune.load_data(settings)), data, settings


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {}), ("llama", {"full": True}), ("gpt2", {}), ("mamba", {"max_lr": 0.01})]
)
def test_trap_samples_come_from_the_updated_weights_so_the_reward_rises(
    given, make_base, tmp_path, kind, changes
):
    dataset = write_jsonl(tmp_path / "many.jsonl", [{"prompt": f"Port {n}:"} for n in range(200)])
    usual = {"max_steps": 40, "max_lr": 5e-3, "val_fraction": 0.4, "gen_length": 1, "group_size": 64}
    changes = usual | {"dataset": dataset} | changes
    result = fl.tune(**given(model=make_base(kind, initializer_range=0.4), **changes))
    rewards, validations = [row["reward"] for row in result.run.rows("loss")], result.run.validations()
    assert rewards[0] < 0.6 and np.mean(rewards[-3:]) > 0.75
    assert validations[-1]["val_reward"] == -result.val_loss > validations[0]["val_reward"]
    assert f"held-out reward {-result.val_loss:.3f}" in str(result)


@pytest.mark.parametrize(
    ("kind", "changes", "targets"),
    [
        ("llama", {}, "all"),
        (
            "qwen2",
            {"num_key_value_heads": 2, "tie_word_embeddings": True, "eos_token_id": 7},
            "q_proj,v_proj",
        ),
        ("qwen3", {"num_key_value_heads": 2, "eos_token_id": 7}, "all"),
    ],
)
def test_the_sampler_is_our_transformer_and_computes_the_adapted_model(
    given, make_base, kind, changes, targets
):
    """With another end token in the config, the rows of the tokenizer's train too."""
    model, _, settings = parts(given(model=make_base(kind, **changes), lora_targets=targets))
    assert any("trainable_tokens" in name for name in model.adapter_weights()) == ("eos_token_id" in changes)
    with torch.no_grad():
        for weight in model.adapter_weights().values():
            weight.add_(0.05 * torch.randn_like(weight))
    sampler = sampler_of(Engine(GRPO(model, settings), settings, Accelerator.choose(settings)))
    ids = torch.tensor([[1, 2, 300, 7, 9]])
    assert type(sampler) is Transformer
    torch.testing.assert_close(sampler(ids), model(ids), atol=1e-4, rtol=0)
    drawn = GenerateSettings(gen_length=12, temperature=1)
    assert generate_batch(sampler, ids.tolist() * 2, drawn) == generate_batch(model, ids.tolist() * 2, drawn)


def test_trap_a_step_has_one_divisor_however_it_is_split(given, make_base, monkeypatch):
    base = make_base(eos_token_id=[*range(2, 30)])

    def first_step(name, **changes):
        row = fl.tune(**given(name, model=base, max_steps=1, gen_length=30, **changes)).run.rows("loss")[0]
        assert 0 < row["cut_off"] < 1
        return row["loss"], row["grad_norm"]

    whole = first_step("whole", batch_size=4, grad_accum=1)
    monkeypatch.setattr(grpo, "ROW_TOKENS", 0)
    assert first_step("split", batch_size=1, grad_accum=4) == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_trap_the_model_s_stored_sampling_settings_are_not_used(given, make_base, kind):
    plain, greedy = make_base(kind), make_base(kind)
    edit_json(
        greedy / "generation_config.json", do_sample=True, top_k=1, temperature=0.01, repetition_penalty=5.0
    )
    seen = [Recorder(), Recorder()]
    for number, model in enumerate((plain, greedy)):
        fl.tune(**given(str(number), model=model, reward=seen[number], max_steps=1))
    ids = [each.calls[0]["completion_ids"] for each in seen]
    assert ids[0] == ids[1] and len(set(map(tuple, ids[1]))) == 32


def test_trap_each_answer_has_its_own_seed_whatever_the_batch(given, tmp_path, monkeypatch):
    """tests/parallel shows that two processes get the samples of one."""

    def samples(name, **changes):
        one = write_jsonl(tmp_path / "one.jsonl", ROWS[:1] * 8)
        fl.tune(**given(name, dataset=one, reward=(seen := Recorder()), max_lr=1e-12, **changes))
        return [tuple(ids) for call in seen.calls for ids in call["completion_ids"]]

    first = samples("first")
    assert len({*first, *samples("other", seed=1)}) == 2 * 64
    monkeypatch.setitem(grpo.DECODED_ROWS, "cpu", 5)
    assert samples("again") == first


@pytest.mark.parametrize(("kind", "shape"), [("llama", {}), ("granite", {"logits_scaling": 0.9})])
def test_trap_samples_follow_the_distribution_that_is_scored(given, make_base, tmp_path, kind, shape):
    """The mean log-probability of the samples is minus the entropy only if both have the same temperature."""
    one = write_jsonl(tmp_path / "one.jsonl", ROWS[:1])
    changes = {"dataset": one, "temperature": 0.3, "gen_length": 1, "group_size": 1500, "max_steps": 1}
    changes |= {"model": make_base(kind, **shape), "max_lr": 1e-12}
    model, data, settings = parts(given(reward=(seen := Recorder()), **changes))
    fit(objective := GRPO(model, settings), data, settings)
    prompt = torch.tensor(data.train[0].input_ids)
    targets = torch.full((1500, len(prompt)), -100)
    targets[:, -1:] = torch.tensor(seen.calls[0]["completion_ids"])
    scored = objective.log_probs(prompt.expand_as(targets), targets, torch.zeros_like(targets))[:, -1]
    entropy = torch.distributions.Categorical(logits=model(prompt[None])[0, -1] / 0.3).entropy()
    assert scored.mean().item() == pytest.approx(-entropy.item(), abs=0.15) and entropy < 4.5


def test_trap_the_sampled_ids_are_trained_and_not_their_text(given):
    trained = []

    class Watched(GRPO):
        def forward(self, input_ids, targets, branches, scores):
            for row, own in zip(targets, branches, strict=True):
                trained.extend(row[own == branch].tolist() for branch in range(1, own.max() + 1))
            return super().forward(input_ids, targets, branches, scores)

    seen = Recorder()
    model, data, settings = parts(given(reward=[seen, lambda prompts: np.arange(len(prompts))], max_steps=1))
    fit(Watched(model, settings), data, settings)
    [call] = seen.calls
    assert sorted(trained) == sorted(call["completion_ids"])
    assert call["completion_ids"] != data.tokenizer.encode_pieces(call["completions"])


def test_trap_every_stop_id_ends_an_answer(given, make_base):
    stops = {2, *range(100, 170)}
    edit_json((base := make_base()) / "generation_config.json", eos_token_id=sorted(stops))
    run = fl.tune(**given(model=base, reward=(seen := Recorder()), max_steps=1)).run
    answers = seen.calls[0]["completion_ids"]
    ended = [ids[-1] in stops for ids in answers]
    assert 4 < sum(ended) < len(ended) and not any(stops.intersection(ids[:-1]) for ids in answers)
    assert run.rows("loss")[0]["cut_off"] == pytest.approx(1 - np.mean(ended))
    stored = json.loads(run.answers_path.read_text())["answers"]
    assert [(a["answer"], a["reward"], not a["cut_off"]) for a in stored] == [
        *zip(seen.calls[0]["completions"], even(answers), ended, strict=True)
    ]


def test_advantages_leave_out_skipped_answers_and_equal_groups():
    nan = math.nan
    found = advantages(np.array([[1, nan, 3], [0.1, 0.1, 0.1], [nan, 5, nan], [nan] * 3]))
    assert found == pytest.approx(np.array([[-1, 0, 1], *[[0] * 3] * 3]) / (2**0.5 + 1e-4), abs=0, rel=1e-9)


def test_a_killed_run_resumes_exactly_but_only_if_the_reward_is_named(given, reward_file, cli):
    fixed = {"reward": f"{reward_file}:even", "max_steps": 40, "save_every": 3, "val_fraction": 0.2}
    whole, run = fl.tune(**given("whole", **fixed)).run, Run(given()["run_dir"])
    with start("tune", *flags(given(**fixed))) as job:
        wait_until(run.checkpoints, job)
        job.send_signal(signal.SIGKILL)
        job.wait()
    assert len(losses(run.path)) < 40
    (marker := reward_file.with_name("ran")).unlink()
    assert "Give reward again" in cli("tune", "--run_dir", run.path, "--resume", status=1)
    assert "learnt from a reward" in cli("eval", run.path, status=1)
    cli("runs", run.path)
    cli("generate", run.path, "--prompt", "Port")
    cli("export", run.path, "--to", "hf", "--out", run.path.with_name("merged"))
    assert not marker.exists()

    reward_file.write_text(SOURCE.replace("% 2", "% 3"))
    assert "its code was edited" in cli("tune", *flags(given(**fixed)), "--resume", status=1)
    reward_file.write_text(SOURCE)
    twice = given(**fixed | {"reward": f"{fixed['reward']},{fixed['reward']}"})
    assert "Give that, or start a new run" in cli("tune", *flags(twice), "--resume", status=1)
    cli("tune", "--run_dir", run.path, "--resume", "--reward", fixed["reward"])
    assert losses(run.path) == losses(whole.path) and run.validations()[-1]["val_reward"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            lambda n: [1 / (each - 7) for each in n],
            r"raised ZeroDivisionError .* in .*test_rewards.py, line \d+",
        ),
        (
            lambda n: [str(each) if each == 7 else 0 for each in n],
            "returned '7', and must return a finite number",
        ),
        (lambda n: [math.inf if each == 7 else 0 for each in n], "returned inf"),
        (lambda n: [[1, 2] if each == 7 else 0 for each in n], r"returned \[1, 2\]"),
    ],
)
@pytest.mark.parametrize("save_every", [1, 50])
def test_a_faulty_reward_shows_its_prompt_saves_the_run_and_may_be_mended(given, fault, message, save_every):
    def reward(n, completion_ids):
        return fault(n) if 7 in n else even(completion_ids)

    fixed = {"max_steps": 5, "save_every": save_every}
    with pytest.raises(fl.ForgeError, match=f"(?s){message}.*Prompt: 'Port 7: x;'.*Step (\\d) is saved"):
        fl.tune(**given(reward=reward, **fixed))
    run = Run(given()["run_dir"])
    assert run.status()["state"] == "failed"
    assert run.latest_checkpoint().name.endswith(str(max(losses(run.path))))
    fl.tune(**given(resume=True, **fixed))
    assert losses(run.path) == losses(fl.tune(**given("whole", **fixed)).run.path)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda prompts: [0] * 3, "returned 3 rewards, and must return a list of 32"),
        (lambda prompts: 1.0, "returned 1.0, and must"),
        (lambda prompts: None, "returned None, and must"),
        (lambda solution: solution, "(?s)missing 1 required.*Other columns: n"),
    ],
)
def test_a_reward_of_the_wrong_shape_is_named(given, reward, message):
    with pytest.raises(fl.ForgeError, match=message):
        fl.tune(**given(reward=reward))


def test_rewards_may_be_async_and_log_and_edit_what_they_get(given, tmp_path):
    async def slow(completion_ids, tags, log_metric, log_extra):
        await asyncio.sleep(0)
        assert {str(each) for each in tags} == {"['a']", "None"}
        for each in filter(None, tags):
            each.append("edited")
        log_metric("seven", 7)
        log_metric("step", 0)
        log_metric("val_loss", 9)
        log_extra("first", [ids.pop(0) for ids in completion_ids])
        return torch.zeros(len(tags), dtype=torch.bool)

    async def in_a_notebook():
        rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "tags": ["a"]}, {"prompt": "b"}])
        return fl.tune(**given(dataset=rows, reward=[slow, even])).run

    run = asyncio.run(in_a_notebook())
    assert [(row["step"], row["seven"], row["reward_slow"]) for row in run.rows("loss")] == [
        (1, 7, 0),
        (2, 7, 0),
    ]
    assert not run.validations()
    assert json.loads(run.answers_path.read_text())["answers"][0]["extras"]["first"].isdigit()


def test_trl_s_own_rewards_work_unchanged(given, chat_base, tmp_path):
    from trl import rewards

    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": "1 + 1"}]}])
    functions = [rewards.think_format_reward, rewards.get_repetition_penalty_reward(1)]
    functions.append(rewards.get_soft_overlong_punishment(max_completion_len=60, soft_punish_cache=50))
    fixed = {"model": chat_base, "dataset": rows, "gen_length": 60}
    row = fl.tune(**given(reward=functions, **fixed)).run.rows("loss")[0]
    own = [value for name, value in row.items() if name.startswith("reward_") and name != "reward_std"]
    assert own[0] == 0 > max(own[1:]) and row["reward"] == pytest.approx(sum(own))
    assert fl.tune(**given("named", reward="trl.rewards:think_format_reward", **fixed)).step == 2


@pytest.mark.parametrize("value", [1, None])
def test_groups_with_equal_rewards_are_reported_once(given, caplog, value):
    result = fl.tune(**given(reward=lambda prompts: [value] * len(prompts), max_steps=12, val_fraction=0.2))
    assert caplog.text.count("100% of recent prompts had equal rewards") == 1
    assert {(row["reward"], row["grad_norm"]) for row in result.run.rows("loss")} == {(value, 0)}
    caplog.clear()
    fl.tune(**given("varied", max_steps=6))
    assert "equal rewards" not in caplog.text


def test_a_sweep_varies_the_reward_and_the_temperature(given, tmp_path):
    def odd(completion_ids):
        return [1 - each for each in even(completion_ids)]

    fixed = {name: value for name, value in given("sweep", val_fraction=0.2).items() if name != "reward"}
    fl.sweep("tune", vary={"reward": [even, odd], "temperature": [0.5]}, **fixed)
    first, second = (Run(path) for path in sorted((tmp_path / "sweep").glob("reward=*")))
    assert [run.settings()["reward"] for run in (first, second)] == ["even", "odd"]
    assert first.rows("loss")[0]["reward"] == pytest.approx(1 - second.rows("loss")[0]["reward"])
    assert first.record()["validation"] != second.record()["validation"]  # so they are not ranked together


@pytest.mark.parametrize("chat", [False, True])
def test_other_columns_reach_only_the_reward_and_texts_stay_texts(given, chat_base, tmp_path, chat):
    rows = [
        {"prompt": "a", "input": "HIDDEN", "context": {"tests": "HIDDEN"}, "system": ""},
        {"prompt": "b", "input": [1, 2], "history": "HIDDEN", "system": "Be brief."},
    ]
    changes = {"model": chat_base, "dataset": write_jsonl(tmp_path / "rows.jsonl", rows), "chat": chat}
    model, data, settings = parts(given(reward=(seen := Recorder()), max_steps=1, **changes))
    fit(GRPO(model, settings), data, settings)
    first, second = (data.tokenizer.decode_piece(each.input_ids.tolist()) for each in data.train.examples)
    assert "HIDDEN" not in first + second and "Be brief." in second and ("user:" in first) == chat
    [call] = seen.calls
    assert set(zip(call["prompts"], map(str, call["input"]), strict=True)) == {
        ("a", "HIDDEN"),
        ("b", "[1, 2]"),
    }
    assert {type(each) for each in call["completions"]} == {str}


def test_each_reward_imports_the_files_that_are_beside_it_now(given, tmp_path):
    def rewards(name, **values):
        for folder, value in values.items():
            (tmp_path / folder).mkdir(exist_ok=True)
            (tmp_path / folder / "grade.py").write_text(f"VALUE = {value}")
            (tmp_path / folder / "r.py").write_text("import grade\nr = lambda n: [grade.VALUE] * len(n)")
        named = [f"{tmp_path / folder / 'r.py'}:r" for folder in values]
        return fl.tune(**given(name, reward=named, max_steps=1)).run.rows("loss")[0]

    both = rewards("both", a=1, b=2)
    assert (both["reward_<lambda>_1"], both["reward_<lambda>_2"]) == (1, 2)
    assert [rewards(str(value), a=value)["reward"] for value in (30, 400)] == [30, 400]


def test_an_edited_pattern_is_an_edited_reward(given):
    def matching(pattern):
        return lambda completions: [bool(pattern.search(text)) for text in completions]

    fl.tune(**given(reward=matching(re.compile("a"))))
    with pytest.raises(fl.ForgeError, match="other code:\n  pattern in"):
        fl.tune(**given(reward=matching(re.compile("b")), max_steps=3, resume=True))


def test_a_few_prompts_get_enough_steps_and_many_one_epoch(given, tmp_path):
    for count, steps in ((3, 40), (400, 100)):
        dataset = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": str(n)} for n in range(count)])
        settings = tune.resolve(TuneSettings(**given(dataset=dataset, max_steps=None)))
        assert tune.schedule(settings, tune.load_data(settings)).max_steps == steps


def test_changed_answers_in_the_data_are_noticed(given, prompts, tmp_path):
    fl.tune(**given(dataset=shutil.copy(prompts, tmp_path / "rows.jsonl")))
    write_jsonl(tmp_path / "rows.jsonl", [row | {"n": 0} for row in ROWS])
    with pytest.raises(fl.ForgeError, match="other data"):
        fl.tune(**given(dataset=tmp_path / "rows.jsonl", max_steps=3, resume=True))


def test_mistakes_get_one_message(given, reward_file, tmp_path, cli):
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>"}]
    (tmp_path / "broken.py").write_text("\nimport nothing_like_it")
    for changes, message in [
        ({"temperature": 0}, "With temperature 0"),
        ({"group_size": 1}, "group_size cannot be"),
        ({"reward": reward_file}, "Name a file and its function"),
        ({"reward": f"{reward_file}:evn"}, "Did you mean even?"),
        ({"reward": f"{tmp_path / 'absent.py'}:f"}, "No such file"),
        ({"reward": f"{tmp_path / 'broken.py'}:f"}, "broken.py, line 2"),
        ({"dataset": "none"}, "needs a dataset"),
        ({"dataset": write_jsonl(tmp_path / "x.jsonl", [{"x": 1}])}, "line 1 has no prompt"),
        ({"dataset": write_jsonl(tmp_path / "begun.jsonl", [{"prompt": begun}])}, "ends with an assistant's"),
        ({"context": 2}, "20 rows whose prompt fills the context"),
        ({"method": "sft"}, "reward is for tuning on a reward"),
    ]:
        assert message in cli("tune", *flags(given(**{"reward": f"{reward_file}:even"} | changes)), status=1)
    assert not (tmp_path / "run").exists()
