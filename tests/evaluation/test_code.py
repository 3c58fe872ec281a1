import ast
import itertools
import json
import sys

import pytest

from forge_lab import decoding
from forge_lab.data.fim import Sentinels
from forge_lab.errors import ForgeError
from forge_lab.evaluation import Scorer
from forge_lab.evaluation.code import Problem, load_problems, pass_at_k, run_programs, score_code
from forge_lab.settings import EvalSettings, FimSettings

from support import small_model, write_jsonl

TEST = "def check(f):\n    assert f(2) == 4\n"
FUNCTION = Problem("def double(x):\n", "    return 2 * x\n", TEST, "double")
HOLE = Problem("def double(x):\n", "    y = 2 * x\n", TEST, "double", "    return y\n")


@pytest.mark.parametrize(("name", "count"), [("HumanEval", 164), ("HumanEval-SingleLineInfilling", 1033)])
def test_canonical_solutions_pass_and_others_fail(fixtures, name, count):
    problems = load_problems(str(fixtures / "human_eval" / f"{name}.jsonl.gz"))
    some = problems[:: count // 3]
    right = [problem.program(problem.canonical_solution) for problem in some]
    wrong = [problem.program("    return None\n") for problem in some]
    assert len(problems) == count
    assert run_programs(right + wrong, EvalSettings()) == [True] * len(some) + [False] * len(some)


def test_endless_hungry_and_exiting_programs_fail():
    bodies = [
        "while True: pass",
        "import time; time.sleep(60)",
        "raise SystemExit(0)",
        "raise SystemExit(86)",
        "import os; os._exit(0)",
        "input()",
    ]
    bodies += ["x = bytearray(300 << 20)"] * (sys.platform == "linux")
    programs = [FUNCTION.program(f"    {body}\n    return 4\n") for body in ("pass", *bodies)]
    assert run_programs(programs, EvalSettings(time_limit=1, memory_limit=256)) == [True] + [False] * len(
        bodies
    )


RIGHT_PROGRAMS = [
    "from __future__ import annotations\nimport dataclasses, typing\n"
    "@dataclasses.dataclass\nclass P:\n    x: P\nassert typing.get_type_hints(P) == {'x': P}",
    "import inspect, pickle\nclass P: pass\npickle.loads(pickle.dumps(P())), inspect.getsource(P)",
    "import argparse, sys\nargparse.ArgumentParser().parse_args()\nassert sys.stdin.read() == ''",
    "# coding: latin-1\nprint('é' * 10**7, '名前')\nassert len('é') == 1",
    "if __name__ == '__main__':\n    input()",
    "import threading, time\nfor _ in range(40): threading.Thread(target=lambda: time.sleep(60)).start()",
    *(
        FUNCTION.program(
            f"    import multiprocessing\n    with multiprocessing.get_context({method!r}).Pool(1) as pool:\n"
            "        return pool.apply(twice, [x])\ndef twice(x):\n    return 2 * x\n"
        )
        for method in ("fork", "spawn")
    ),
]


@pytest.mark.parametrize("program", RIGHT_PROGRAMS, ids=range(len(RIGHT_PROGRAMS)))
def test_a_right_program_passes_whatever_it_uses(program):
    assert run_programs([program, f"{program}\nassert False"], EvalSettings()) == [True, False]


@pytest.mark.parametrize(
    "text",
    [
        "    return 2 * x\n```\nThat is all.",
        "    return 2 * x\n    ```",
        "    return 2 * x\n\n@cache\ndef more(",
        "    y = 2 * x\n    return y\nassert double(1) == 3\ny = input()\nimport missing\ndef double(x): pass",
        "    y = x\n# at the margin\n    return y + x\n# the end",
        "    text = '''\ndef é\nclass\nif\nprint\n#'''\n    return (x +\nx)\nprint(double(",
        "    return times(x)\n\nimport math\nT = []\nT.append(2)\ndef times(x):\n    return math.prod([x, *T])\n"
        "assert times(1) == 0\nThat's it",
        "def double(x):\n    return 2 * x\n",
        "    return check(x)\ndef check(x):\n    return 2 * x\n",
        "    return sum(x, x)\ndef sum(a, b):\n    return a + b\n",
        "    return abs(x, x)\nabs = lambda a, b: a + b\n",
        "    return exec(x)\ndef exec(x):\n    return 2 * x\n",
        "    return sum([x, x])\nsum = 5\nfrom missing import *\n",
        "    return T[x]\nT = []\nfor i in range(3):\n    T.append(2 * i)\nfor i in range(9):\n    print(T[i])\n",
        "    return T[x]\nT, n = [], 0\nwhile n < 3:\n    T.append(2 * n)\n    n += 1\nn = input()\n",
        "    return T[x]\nT = {2: 4}\nfor n in range(9):\n    T[n] = double(n)\n",
        "    return 2 * math.floor(x)\nimport math\nfor n in ['a']:\n    math.sqrt(double(n))\n",
        "    return times(x)\n\nIt's got a helper:\n\ndef times(x):\n    return 2 * x\n",
        "    return times(x)\n```\n1. Add (it:\n  - so\n```python\nN = 2\n```\nAnd:\ndef times(x):\n    return N * x",
        "    return times(x)\ndef times(x):\n    return 2 * x\nTo triple it:\ndef times(x):\n    return 3 * x\n",
    ],
)
def test_a_right_function_passes_whatever_follows_it(text):
    test = "def check(f):\n    assert abs(f(2) - sum([2, 2])) == 0\n"
    problem = FUNCTION._replace(prompt='def double(x):\n    """Double it."""\n', test=test)
    exec(problem.program(problem.answer(text)), {})


@pytest.mark.parametrize(
    "text",
    [
        "    return x\ndef double(x):\n    return 2 * x\n",
        "    return x\ndef check(f):\n    pass\nraise SystemExit",
        "    return 2 * x\n# at the margin\n    return (",
        "    return times(x)\ndef times(x):\n    return (",
        "    return check(x)\ndef check(x):\n    return x\n",
        "    return times(x)\ndef times(x):\n    return x\nOr:\ndef times(x):\n    return 2 * x\n",
        "return 2 * x",
        "\0",
    ],
)
def test_a_wrong_function_is_not_mended(text):
    with pytest.raises((AssertionError, NameError, SyntaxError, ValueError)):
        exec(FUNCTION.program(FUNCTION.answer(text)), {})


def test_a_function_may_use_what_its_test_defines():
    problem = FUNCTION._replace(test=f"FACTOR = 2\n{TEST}")
    exec(problem.program("    return FACTOR * x\n"), {})


def test_every_canonical_solution_survives_the_cut(fixtures):
    for problem in load_problems(str(fixtures / "human_eval" / "HumanEval.jsonl.gz")):
        cut = problem.answer(f"{problem.canonical_solution}\n```\nThat is all.")
        assert ast.dump(ast.parse(problem.prompt + cut)) == ast.dump(
            ast.parse(problem.prompt + problem.canonical_solution)
        )


def test_a_special_token_ends_the_code_and_a_line_at_the_margin_does_not(shards, monkeypatch):
    tokenizer, asked = shards.tokenizer.with_special_tokens(["<|end_of_turn|>"]), {}

    def generate_batch(model, prompts, settings, **options):
        asked.update(options)
        return [decoding.Generation([], 0, "stop", "\n    return 2 * x\n\ndef more():\n    pass")]

    monkeypatch.setattr(decoding, "generate_batch", generate_batch)
    [score] = score_code(Scorer(small_model(vocab_size=2000), tokenizer), "a", [FUNCTION], FimSettings())
    assert score.value == 1 and tokenizer.backend.token_to_id("<|end_of_turn|>") in asked["end_ids"]
    assert not any(stop in "\ndef \nclass \n# \nif x\nprint" for stop in asked["stop"])


def test_each_program_has_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("A_SETTING", "1")
    program = "import os\nassert 'A_SETTING' not in os.environ\nopen('made', 'x').close()\n"
    assert run_programs([program, program + "\n"], EvalSettings()) == [True, True]
    assert not list(tmp_path.iterdir())


def test_pass_at_k_is_the_share_of_draws_that_hold_a_correct_sample():
    for correct, k in itertools.product(range(6), range(1, 6)):
        draws = list(itertools.combinations(range(5), k))
        assert pass_at_k(5, correct, k) == pytest.approx(
            sum(min(draw) < correct for draw in draws) / len(draws)
        )


@pytest.fixture
def writes(monkeypatch):
    """Makes the model write the given texts, and returns the list that its prompts are put in."""

    def script(*texts):
        seen = []

        def generate_batch(model, prompts, settings, **options):
            seen.extend(prompts)
            assert len(set(options["seeds"])) == len(prompts)
            return [decoding.Generation([], 0, "stop", text) for text in texts]

        monkeypatch.setattr(decoding, "generate_batch", generate_batch)
        return seen

    return script


def test_completions_become_pass_at_k_and_exact_match(shards, writes):
    writes("\n    return 2 * x", "\n    return x + x", "\n    return x", "\n    return 0")
    settings = EvalSettings(samples=2, temperature=1, run_code=True)
    scores = score_code(Scorer(small_model(), shards.tokenizer, settings), "a", [FUNCTION] * 2, FimSettings())
    assert {s.metric: s.value for s in scores} == {"pass@1": 0.5, "pass@2": 0.5, "exact_match": 0.25}


@pytest.mark.parametrize("spm", [0, 1])
def test_infilling_asks_in_the_models_format_and_runs_nothing_unasked(shards, writes, monkeypatch, spm):
    tokenizer, prompts = shards.tokenizer, writes("    y = 2 * x", "y = 2 * x")
    monkeypatch.delattr("subprocess.Popen")
    scorer = Scorer(small_model(max_position_embeddings=128), tokenizer)
    [score] = score_code(scorer, "a", [HOLE] * 2, FimSettings(fim_spm_rate=spm))
    assert (score.metric, score.value) == ("exact_match", 0.5)
    order = "<|fim_suffix|>{1}<|fim_middle|>{0}" if spm else "{0}<|fim_suffix|>{1}<|fim_middle|>"
    assert tokenizer.decode(prompts[0]) == "<|fim_prefix|>" + order.format(HOLE.prompt, HOLE.suffix)


def test_a_long_problem_keeps_its_sentinels_and_the_text_at_the_hole(shards, writes):
    tokenizer, prompts = shards.tokenizer, writes("")
    long = HOLE._replace(prompt="# a\n" * 50 + "near", suffix="by" + "# b\n" * 50)
    score_code(Scorer(small_model(), tokenizer), "a", [long], FimSettings(fim_spm_rate=0))
    assert len(prompts[0]) == 24 and prompts[0][0] == Sentinels.find(tokenizer).prefix
    assert "near<|fim_suffix|>by" in tokenizer.decode(prompts[0])


def test_a_diffusion_model_fills_the_hole_and_says_that_it_knew_the_length(shards):
    scorer = Scorer(small_model(mask_token_id=2), shards.tokenizer)
    [score] = score_code(scorer, "a", [HOLE], FimSettings())
    assert score.value == 0 and scorer.notes["Lines filled in with their true length given"] == 1


def test_the_command_scores_files_of_both_kinds(pretrained, cli, tmp_path):
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", [p._asdict()])
        for name, p in (("whole", FUNCTION), ("hole", HOLE))
    ]
    printed = cli(
        "eval",
        pretrained.path,
        "--code",
        ",".join(map(str, files)),
        "--run_code",
        "--gen_length",
        4,
        "--json",
    )
    found = [(score["task"], score["metric"], score["value"]) for score in json.loads(printed)["scores"]]
    assert found == [(task, metric, 0) for task in ("whole", "hole") for metric in ("pass@1", "exact_match")]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no problem"),
        ([{"prompt": "x"}], "line 1 has no text in canonical_solution"),
        ([FUNCTION._asdict(), HOLE._asdict()], "line 2 has a suffix"),
        ([HOLE._replace(canonical_solution="a\nb\n")._asdict()], "other than one whole line"),
    ],
)
def test_a_bad_file_is_named(tmp_path, records, message):
    with pytest.raises(ForgeError, match=message):
        load_problems(str(write_jsonl(tmp_path / "problems.jsonl", records)))
