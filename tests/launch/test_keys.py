"""No key is written to a run's folder, a batch run's output or an executed notebook."""

import json

import nbformat
import pytest

from forge_lab import ForgeError
from forge_lab.launch.trainers import launch
from forge_lab.recipes.pretrain import pretrain
from forge_lab.runs import Run
from forge_lab.settings import LaunchSettings

from support import contents

URL = "https://me:MADEUP-login@example.invalid/data?page=2&api_key=MADEUP-query"


@pytest.fixture(autouse=True)
def key_in_the_environment(monkeypatch):
    monkeypatch.setenv("SERVER_API_KEY", "MADEUP-variable")


def leaks(folder):
    return [path.name for path, content in contents(folder).items() if b"MADEUP" in content]


def test_a_launched_job_gets_its_keys_and_its_folder_does_not(tmp_path, jobs):
    small = {
        "synthetic": True,
        "config": "tiny",
        "context": 8,
        "grad_accum": 1,
        "val_steps": 1,
        "num_workers": 0,
    }
    settings = jobs.WithKeys(run_dir=tmp_path, max_steps=1, api_key="MADEUP-setting", server=URL, **small)
    captured = "MADEUP-variable"

    def job(settings):
        pickled = Run(tmp_path).job_path.exists()
        print(captured, settings.api_key, settings.server, len(settings.api_key), pickled)
        pretrain(settings)
        raise ValueError(f"{settings.api_key} was refused by {settings.server}")

    with pytest.raises(ForgeError, match=r"\*\*\* was refused"):
        launch(job, settings, LaunchSettings())
    hidden = "https://***@example.invalid/data?page=2&api_key=***"
    assert f"*** *** {hidden} 14 False" in Run(tmp_path).output_path.read_text()
    assert pretrain(settings.replace(resume=True, max_steps=2)).step == 2
    assert not leaks(tmp_path)


def test_an_executed_notebook_holds_no_key(cli, tmp_path):
    sources = [
        "hf_token = source = ''",
        "import os; print(len(hf_token), hf_token, source); dict(os.environ)",
    ]
    cells = [nbformat.v4.new_code_cell(source) for source in (*sources, "raise ValueError(hf_token)")]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), notebook := tmp_path / "own.ipynb")
    given = ["-p", "hf_token", "MADEUP-parameter", "-p", "source", URL, "-p", "work_dir", tmp_path]
    assert "ValueError: ***" in cli("run", notebook, *given, status=1)
    saved = json.dumps(nbformat.read(tmp_path / "executed" / "own.ipynb", 4))
    assert "16 *** https://***@example.invalid" in saved and "SERVER_API_KEY" in saved and not leaks(tmp_path)
