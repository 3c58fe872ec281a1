import json
from itertools import permutations, product
from types import SimpleNamespace

import pytest

from forge_lab import ForgeError
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import GenerateSettings
from forge_lab.training import CrossEntropy, fit
from forge_lessons import diffusion
from forge_lessons.puzzles import WORD_LENGTH, WORDS, Words, draw_problem, puzzle_data
from forge_lessons.settings import SortingSettings

TASK = Words()
FIVE = ("Atomic", "Ginger", "Lambda", "Nozzle", "Switch")


def test_any_one_letter_settles_its_word():
    assert [len(set(letters)) for letters in zip(*WORDS.values(), strict=True)] == [15] * WORD_LENGTH


def test_the_checker_accepts_every_order_and_nothing_else():
    tried = map("".join, product([*FIVE, "Upward", "Atomer"], repeat=5))
    accepted = {answer for answer in tried if TASK.is_right("SALNG=", answer)}
    assert accepted == set(map("".join, permutations(FIVE))) and len(accepted) == TASK.right_answers
    whole = "".join(FIVE)
    assert not any(TASK.is_right("SALNG=", answer) for answer in ("", whole[:-1], whole + "A", "é" * 30))


def test_no_order_of_a_test_problem_is_trained_on_and_the_prompt_hides_the_answers_order():
    train, test = (
        [draw_problem(TASK, i, split) for i in range(n)] for split, n in (("train", 3000), ("test", 300))
    )
    assert all(TASK.is_right(*problem) for problem in train + test)
    assert not {frozenset(prompt) for prompt, _ in train} & {frozenset(prompt) for prompt, _ in test}
    orders = {tuple(map(prompt.index, answer[::WORD_LENGTH])) for prompt, answer in train}
    assert len(orders) == 120


@pytest.mark.parametrize(
    ("given", "prompt", "task"),
    [
        ({}, "Why?", "words"),
        ({}, "AGLNS=", "words"),
        ({}, "31415926=", "sorting"),
        ({"digits": 12}, "Why?", "sorting"),
        ({"task": "sorting"}, "Why?", "sorting"),
        ({"run_name": "new"}, "Why?", "words"),
    ],
)
def test_digits_choose_sorting(tmp_path, given, prompt, task):
    assert diffusion.choose_task(SortingSettings(**given), Workspace(tmp_path, "smoke"), prompt).task == task


def test_digits_are_refused_for_words(tmp_path):
    with pytest.raises(ForgeError, match="digits is a setting of the sorting task"):
        diffusion.choose_task(SortingSettings(task="words", digits=8), Workspace(tmp_path, "smoke"))


def test_a_named_run_that_recorded_no_task_goes_on_sorting(tmp_path):
    workspace, given = (
        Workspace(tmp_path, "smoke"),
        SortingSettings(run_name="mine", resume=True, device="cpu"),
    )

    def train(settings):
        settings = diffusion.resolve(settings, workspace, "diffusion")
        data = diffusion.load_data(settings, "diffusion")
        return fit(CrossEntropy(diffusion.build_model(settings, data, "diffusion")), data, settings)

    path = train(given.replace(max_steps=1)).run.path / "run.json"
    record = json.loads(path.read_text())
    del record["settings"]["task"]
    path.write_text(json.dumps(record))
    chosen = diffusion.choose_task(given.replace(max_steps=2), workspace)
    assert chosen.task == "sorting" and train(chosen).step == 2


def test_a_readers_initials_are_checked_and_so_is_the_answer(monkeypatch):
    tokenizer = puzzle_data(TASK, 0).tokenizer
    monkeypatch.setattr(
        diffusion, "denoise", lambda *_: [SimpleNamespace(tokens=tokenizer.encode("".join(FIVE)))]
    )

    def verdict(prompt):
        return diffusion.solve(TASK, None, tokenizer, prompt, GenerateSettings()).verdict

    assert verdict(" s a l n g").endswith("That is right.")
    assert verdict("AGLNU=").endswith("has Atomic, Ginger, Lambda, Nozzle, Upward, each once.")
    for prompt in ("", "AGLN=", "AGLNN=", "AGLNZ=", "AGLNSU=", "31415="):
        with pytest.raises(ForgeError, match="5 different initials"):
            verdict(prompt)
