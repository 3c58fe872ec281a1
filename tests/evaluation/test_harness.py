import json
import os
import shutil
from types import SimpleNamespace

import pytest

from forge_lab import ForgeError
from forge_lab.evaluation import Scorer
from forge_lab.settings import EvalSettings

from support import edit_json, small_model, write_jsonl

lm_eval = pytest.importorskip("lm_eval")
RECORDS = [
    {"question": "import", "choices": ["os", "while True", "sys, re"], "gold": 0, "text": "import os\n" * 40},
    {"question": "def __init__(", "choices": ["self", "x"], "gold": 0, "text": "def f(größe): return 1"},
    {"question": "x = 1\n" * 40 + "return ", "choices": ["a", "b"], "gold": 1, "text": "class A:\n    pass"},
    {"question": "", "choices": ["import os", ")))", "a", "b"], "gold": 0, "text": "a <|endoftext|> b"},
]
ANSWER = {"doc_to_text": "Q: {{question}}", "doc_to_target": "{{choices[gold]}}"}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    },
    "predict": {"output_type": "loglikelihood", **ANSWER},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        **ANSWER,
        "generation_kwargs": {"until": ["\n\n", "("], "max_gen_toks": 8},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    files = {
        "data_files": {"test": str(write_jsonl(folder / "data.jsonl", RECORDS))},
        "cache_dir": str(folder / "cache"),
    }
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    broken = {
        "lost": TASKS["choose"] | {"dataset_kwargs": {"data_files": {"test": str(folder / "gone.jsonl")}}},
        "risky": TASKS["write"] | {"unsafe_code": True},
        "score_prompt_robustness_math_local": TASKS["write"],
    }
    for name, task in (TASKS | broken).items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    return folder


def run_harness(model, folder, tasks, **options):
    manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """The harness lists every installed package after each evaluation, and resamples 100,000 times."""
    import lm_eval.evaluator

    monkeypatch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 1.0)


@pytest.mark.parametrize("chat", [False, True])
def test_every_answer_equals_that_of_the_harnesss_hf_model(pretrained, folder, tmp_path, chat):
    from lm_eval.models.huggingface import HFLM

    from forge_lab.data.conversations.chat import heading_template
    from forge_lab.evaluation.harness import HarnessModel
    from forge_lab.recipes.loading import load_model

    checkpoint = shutil.copytree(pretrained.latest_checkpoint(), tmp_path / "model")
    edit_json(checkpoint / "tokenizer_config.json", chat_template=heading_template(load_model(checkpoint)[1]))
    models = HarnessModel(Scorer(*load_model(checkpoint, "cpu"))), HFLM(str(checkpoint), device="cpu")
    ours, theirs = (
        run_harness(model, folder, [*TASKS], apply_chat_template=chat)["samples"] for model in models
    )
    for name in TASKS:
        for one, other in zip(ours[name], theirs[name], strict=True):
            assert one["arguments"] == other["arguments"]
            for found, wanted in zip(one["filtered_resps"], other["filtered_resps"], strict=True):
                assert found == (wanted if name == "write" else pytest.approx(wanted, rel=1e-4))
    assert any(sample["filtered_resps"][0] for sample in ours["write"])


def test_json_has_the_harnesss_results_and_scores_with_error_and_chance(pretrained, folder, cli):
    printed = json.loads(
        cli(
            "eval",
            pretrained.path,
            "--tasks",
            "choose,read",
            "--include_path",
            folder,
            "--limit",
            3,
            "--json",
        )
    )
    scores = {(score["task"], score["metric"]): score for score in printed["scores"]}
    accuracy, result = scores["choose", "acc"], printed["results"]["choose"]
    assert (accuracy["value"], accuracy["stderr"]) == (result["acc,none"], result["acc_stderr,none"])
    assert (accuracy["chance"], accuracy["count"]) == (pytest.approx((1 / 3 + 1 / 2 + 1 / 2) / 3), 3)
    assert 0 < scores["read", "bits_per_byte"]["stderr"] < scores["read", "bits_per_byte"]["value"]
    assert printed["notes"] == ["Prompts cut to fit the context: 2."]


def test_a_diffusion_model_runs_every_kind_of_task_and_is_marked(shards, folder):
    from forge_lab.evaluation.harness import Tasks

    settings = EvalSettings(tasks=",".join(TASKS), include_path=folder, draws=2, limit=3)
    scores, _ = Tasks(settings).score(Scorer(small_model(mask_token_id=2), shards.tokenizer, settings))
    shown = {(score.task, score.metric): str(score) for score in scores}
    assert shown["read", "bits_per_byte"].startswith("≤") and shown["choose", "acc"].endswith("*")
    assert shown["write", "exact_match"] == "0.000 ± 0.000"


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("lost", "Cannot load the task lost"),
        ("risky", "Set run_code"),
        ("score_prompt_robustness_math_local", "Set run_code"),
    ],
)
def test_a_task_that_cannot_run_gets_one_message(pretrained, folder, cli, task, message):
    printed = cli("eval", pretrained.path, "--tasks", task, "--include_path", folder, status=1)
    assert message in printed and "Traceback" not in printed


@pytest.mark.parametrize(
    ("task", "user", "expected"),
    [
        ({"max_gen_toks": 5}, {}, 5),
        ({"max_new_tokens": 7}, {}, 7),
        ({}, {}, 256),
        ({"max_gen_toks": 5}, {"gen_length": 3}, 3),
    ],
)
def test_the_length_is_the_users_or_else_the_tasks(shards, monkeypatch, task, user, expected):
    from forge_lab.evaluation.harness import HarnessModel

    lengths = []

    def generate_batch(model, prompts, settings, **_):
        lengths.append(settings.gen_length)
        return [SimpleNamespace(tokens=[], text="")]

    monkeypatch.setattr("forge_lab.decoding.generate_batch", generate_batch)
    model = HarnessModel(Scorer(small_model(), shards.tokenizer, EvalSettings(**user)))
    model.generate_until([SimpleNamespace(args=("def", {"until": ["\n"]} | task))])
    assert lengths == [expected]


def test_the_seed_decides_the_examples_and_what_a_task_draws(shards, folder, tmp_path, monkeypatch):
    """Like GPQA's, this task shuffles each document's choices in `datasets.map`, which caches."""
    from forge_lab.evaluation.harness import Tasks

    (tmp_path / "drawn.py").write_text(
        "import random\n"
        "def shuffle(docs): return docs.map(lambda doc: {'choices': [str(random.random()), 'b']})\n"
    )
    (tmp_path / "shuffled.yaml").write_text(
        f"include: {folder / 'choose.yaml'}\ntask: shuffled\nprocess_docs: !function drawn.shuffle\n"
    )
    outputs, simple_evaluate = [], lm_eval.simple_evaluate
    monkeypatch.setattr(
        lm_eval, "simple_evaluate", lambda *a, **k: outputs.append(simple_evaluate(*a, **k)) or outputs[-1]
    )

    def asked(seed, **task):
        settings = EvalSettings(seed=seed, **task)
        Tasks(settings).score(Scorer(small_model(), shards.tokenizer, settings))
        [samples] = outputs[-1]["samples"].values()
        assert all(s["arguments"][0][1] == " " + s["doc"]["choices"][0] for s in samples)
        return [sample["arguments"] for sample in samples]

    for task in (
        {"tasks": "shuffled", "include_path": tmp_path},
        {"tasks": "choose", "include_path": folder, "num_fewshot": 2},
    ):
        assert asked(0, **task) == asked(0, **task) != asked(2**62, **task)


def test_run_code_is_the_consent_that_the_harnesss_code_tasks_ask_for(folder, tmp_path, monkeypatch):
    """Like HumanEval's, this task's module checks HF_ALLOW_CODE_EVAL as it is imported."""
    from forge_lab.evaluation.harness import Tasks

    (tmp_path / "checked.py").write_text(
        "import os\n"
        "if os.environ.get('HF_ALLOW_CODE_EVAL') != '1':\n"
        "    raise ValueError('Set HF_ALLOW_CODE_EVAL')\n"
        "def text(doc): return doc['question']\n"
    )
    (tmp_path / "coded.yaml").write_text(
        f"include: {folder / 'write.yaml'}\ntask: coded\ndoc_to_text: !function checked.text\n"
    )
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "HF_ALLOW_CODE_EVAL"})
    settings = EvalSettings(tasks="coded", include_path=tmp_path)
    with pytest.raises(ForgeError, match="Set run_code"):
        Tasks(settings)
    assert "HF_ALLOW_CODE_EVAL" not in os.environ
    Tasks(settings.replace(run_code=True))
