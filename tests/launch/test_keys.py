"""No key is written to a run's folder, a batch run's output or an executed notebook."""

import json
import os
import subprocess
import sys
import time

import nbformat
import pytest

from forge_lab import ForgeError
from forge_lab.keys import hide_keys, storable
from forge_lab.launch.trainers import launch
from forge_lab.recipes.pretrain import pretrain
from forge_lab.runs import Run, this_process
from forge_lab.settings import LaunchSettings
from forge_lab.storage import write_json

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
        "val_examples": 4,
        "num_workers": 0,
    }
    settings = jobs.WithKeys(run_dir=tmp_path, max_steps=1, api_key="MADEUP-setting", server=URL, **small)
    captured = "MADEUP-variable"

    def job(settings):
        print(captured, settings.api_key, settings.server, len(settings.api_key), leaks(tmp_path))
        pretrain(settings)
        raise ValueError(f"{settings.api_key} was refused by {settings.server}")

    with pytest.raises(ForgeError, match=r"\*\*\* was refused"):
        launch(job, settings, LaunchSettings())
    hidden = "https://***@example.invalid/data?page=2&api_key=***"
    assert f"*** *** {hidden} 14 []" in Run(tmp_path).output_path.read_text()
    assert pretrain(settings.replace(resume=True, max_steps=2)).step == 2
    assert not leaks(tmp_path)


def test_no_file_with_a_name_holds_the_keys_of_a_queued_job(tmp_path, jobs, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first, queued = Run(tmp_path), Run(tmp_path / "queued")
    write_json(first.status_path, {"state": "running", "process": this_process(), "heartbeat": time.time()})
    settings = jobs.WithKeys(run_dir=queued.path, api_key="MADEUP-setting")
    launch(lambda _: "MADEUP-captured", settings, LaunchSettings(detach=True), after=first.path)
    assert queued.status()["state"] == "waiting" and not leaks(tmp_path)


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


def test_a_batch_run_prints_only_the_cells_output_once_and_without_keys(tmp_path):
    cell = nbformat.v4.new_code_cell(
        "import os, time; os.system('echo out $SERVER_API_KEY; echo err $SERVER_API_KEY >&2'); time.sleep(1)"
    )
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), notebook := tmp_path / "own.ipynb")
    command = [sys.executable, "-m", "forge_lab", "run", notebook, "-p", "work_dir", tmp_path]
    # ipykernel does not capture a program's output if it finds pytest's variable.
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("== own\nout ***\n\n") and "MADEUP" not in done.stdout
    assert done.stderr.count("err ") == 1 and "MADEUP" not in done.stderr


def test_the_last_words_of_a_kernel_that_dies_are_shown_without_keys(cli, tmp_path):
    cell = nbformat.v4.new_code_cell("import os; os.system('echo bye $SERVER_API_KEY >&2'); os._exit(1)")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), notebook := tmp_path / "own.ipynb")
    printed = cli("run", notebook, "-p", "work_dir", tmp_path, status=1)
    assert "bye ***" in printed and "The kernel died" in printed


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run_name", "sk-learn-docs-baseline-lr3"),
        ("run_name", "sk-learn-lr3e4bs32-seed1234-3f9a2c1-20240101"),
        ("source", "ssh://git@example.invalid/team/data.git"),
        ("source", "https://example.invalid/rows?sort_key=created_at&pad_token=endoftext"),
        ("text_key", "content_v2_cleaned_2024"),
        ("text_key", "llama3InstructResponse"),
        ("my_pad_token", "endoftext"),
        ("token", "<|reserved_special_token_0|>"),
    ],
)
def test_text_that_is_no_key_stays(monkeypatch, name, text):
    monkeypatch.setenv(name.upper(), text)
    assert storable({name: text}) == {name: text} and hide_keys(f"{name} is {text}.") == f"{name} is {text}."


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("api_key", "plain-words"),
        ("github_token", "plain-words"),
        ("forge_lab_endpoint_key", "plain-words"),
        ("db_password", "plain-words"),
        ("client_secret", "plain-words"),
        ("server_key", "a8Kd93Lq"),
        ("server_key", "MADEUPXQZV42KKWTPNRS"),
        ("server_key", "madeup7xqzv42kkwtpnr"),
        ("server_key", "12345678-aaaa-bbbb-cccc-ddddddd00000"),
        ("sessionToken", "madeupmadeupmadeupmadeup"),
    ],
)
def test_a_key_is_hidden_as_a_setting_in_a_query_and_as_a_variable(monkeypatch, name, key):
    assert storable({name: key}) == {name: "***"}
    assert hide_keys(f"https://host/?a=1&{name}={key}&b=2") == f"https://host/?a=1&{name}=***&b=2"
    monkeypatch.setenv(name.upper(), key)
    assert hide_keys(f"It is {key}.") == "It is ***."


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("Bearer {}.", "sk-" + "0a1b" * 8),
        ("Bearer {}.", "sk-ant-api03-" + "Ma4dE7uP0k3Y-" * 7 + "AA"),
        ("Bearer {}.", "hf_" + "MadeUp" * 6),
        ("https://{}@host/", "Ma4dE7uP0k3Y"),
        ("ssh://{}@host/", "git:word"),
        ("https://host/?token={}", "plain-words"),
        ("https://host/?X-Amz-Signature={}", "plain-words"),
    ],
)
def test_a_key_is_known_by_its_form_or_its_place_in_a_url(text, key):
    assert hide_keys(text.format(key)) == text.format("***")
