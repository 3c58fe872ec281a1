import pytest

import forge_lab as fl
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import Run
from forge_lab.training import CrossEntropy, fit
from forge_lessons import diffusion
from forge_lessons.puzzles import Sorting
from forge_lessons.settings import DenoiseSettings, SortingSettings

from support import outputs


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The three models, trained on problems short enough to learn in seconds."""
    workspace = Workspace(tmp_path_factory.mktemp("work"), "smoke")
    for objective, steps in (("diffusion", 1200), ("block", 150), ("autoregressive", 600)):
        settings = diffusion.resolve(SortingSettings(max_steps=steps, device="cpu"), workspace, objective)
        data = diffusion.load_data(settings, objective)
        fit(CrossEntropy(diffusion.build_model(settings, data, objective)), data, settings)
    return workspace


def test_the_trained_model_sorts_unseen_digits_in_few_passes(work):
    loaded = [
        fl.load(work.run_dir(f"sorting_{objective}"), device="cpu") for objective in diffusion.OBJECTIVES
    ]
    given = Sorting(8), [llm.model for llm in loaded], loaded[0].tokenizer, 50
    scores = {score.name: score for score in diffusion.score(*given)}
    assert all(
        scores[name].accuracy >= 0.9 for name in ("one token a step", "threshold 0.9", "autoregressive")
    )
    assert scores["one token a step"].passes == scores["autoregressive"].passes == 8
    assert scores["threshold 0.9"].passes <= 2
    cached, recomputed = (scores[f"block model, threshold 0.9{end}"] for end in ("", ", no cache"))
    assert (cached.accuracy, cached.passes) == (recomputed.accuracy, recomputed.passes)
    name, right, different = diffusion.variety(*given).rows[-1]  # a sorting problem has one right answer
    assert (name, different) == ("autoregressive", 1) and right >= 40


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
    settings = diffusion.resolve_decoding(
        DenoiseSettings(device="cpu", **{"cache": "dual"} | given), Workspace(tmp_path, preset)
    )
    assert (settings.pretrained, settings.chat, settings.threshold) == expected
