import json
import subprocess
import sys
from pathlib import Path

import pytest

from forge_lab.recipes import puzzles
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.settings import DenoiseSettings, SortingSettings
from forge_lab.training import CrossEntropy, fit

from support import outputs

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "diffusion.py"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Both models, trained on problems short enough to learn in seconds."""
    workspace = Workspace(tmp_path_factory.mktemp("work"), "smoke")
    for objective, steps in (("diffusion", 1200), ("autoregressive", 600)):
        settings = puzzles.resolve(SortingSettings(max_steps=steps, device="cpu"), workspace, objective)
        data = puzzles.load_data(settings, objective)
        fit(CrossEntropy(puzzles.build_model(settings, data, objective)), data, settings)
    return workspace


def test_the_trained_model_sorts_unseen_digits_in_few_passes(work):
    flags = ["--work_dir", work.path, "--preset", "smoke", "--problems", "50", "--device", "cpu", "--json"]
    flags += ["--task", "sorting"]
    report = json.loads(
        subprocess.run([sys.executable, BENCHMARK, *flags], check=True, stdout=subprocess.PIPE).stdout
    )
    scores = {score["name"]: score for score in report["scores"]}
    assert all(
        scores[name]["accuracy"] >= 0.9 for name in ("one token a step", "threshold 0.9", "autoregressive")
    )
    assert scores["one token a step"]["passes"] == scores["autoregressive"]["passes"] == 8
    assert scores["threshold 0.9"]["passes"] <= 2
    cached, recomputed = (scores[f"block model, threshold 0.9{end}"] for end in ("", ", no cache"))
    assert (cached["accuracy"], cached["passes"]) == (recomputed["accuracy"], recomputed["passes"])
    twin = report["variety"][-1]  # a sorting problem has one right answer
    assert (twin["name"], twin["different"]) == ("autoregressive", 1) and twin["right"] >= 40


def test_the_notebook_decodes_with_a_pretrained_model(work, cli):
    folder = work.run_dir("sorting_diffusion")
    given = {
        "preset": "smoke",
        "work_dir": work.path,
        "pretrained": folder,
        "prompt": "90210731=",
        "gen_length": 8,
    }
    printed = cli("run", "07", *(word for pair in given.items() for word in ("-p", *pair)))
    assert "90210731 sorts to 00112379, says the model. That is right." in printed
    assert "passes:\n00112379" in printed
    shown = [
        output.get("data", {}) for output in outputs(work.path / "executed" / "07_diffusion_decoding.ipynb")
    ]
    assert sum("forge-player" in "".join(data.get("text/html", "")) for data in shown) == 6
    assert Run(folder).rows()[-1]["step"] == 1200


@pytest.mark.parametrize(
    ("preset", "given", "expected"),
    [
        ("gpu", {}, ("GSAI-ML/LLaDA-8B-Instruct", True, 0.9)),
        ("gpu", {"pretrained": None, "factor": 1}, (None, False, None)),
        ("cpu", {}, (None, False, 0.9)),
    ],
)
def test_only_the_gpu_preset_takes_llada_with_its_template(tmp_path, preset, given, expected):
    settings = puzzles.resolve_decoding(
        DenoiseSettings(device="cpu", **{"cache": "dual"} | given), Workspace(tmp_path, preset)
    )
    assert (settings.pretrained, settings.chat, settings.threshold) == expected
