"""No value, however odd, ends in a traceback."""

import json
from pathlib import Path

import pytest
import torch

from forge_lab.cli import main

from support import small_model

ODD_PATHS = ["x" * 300, "a\0b", "\ud83d", "loop", "loop/inside", "file/inside"]
WITH_A_PATH = [
    *(
        "init {}",
        "runs {}",
        "run {}",
        "run 01 -f {}",
        "run 01 -p work_dir {}",
        "inspect {}",
        "migrate {} --out o",
        "migrate file --out {}",
    ),
    *(
        "convert {} --out o",
        "convert file --out {}",
        "convert file --out o --tokenizer {}",
        "export {} --out o",
    ),
    *("export model --out {}", "generate {} --prompt a", "chat {}", "eval model --data_dir {}"),
    *("pretrain --run_dir {} --synthetic", "pretrain --run_dir o --mix {}=1", "tune --run_dir o --model {}"),
    *("pretrain --run_dir o --synthetic --init {}", "pretrain --run_dir o --synthetic --config {}"),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("loop").symlink_to("loop")
    Path("file").write_text("some text")
    small_model().save_pretrained("model")


@pytest.mark.parametrize("line", WITH_A_PATH)
def test_a_path_that_cannot_exist_gets_a_message(cli, line):
    for path in ODD_PATHS:
        assert "forge-lab: " in ascii(cli(*line.format(path).split(), status=1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"inspect file --max_documents {'9' * 30}", "too large"),
        ("inspect file --max_documents 1e9999999", "too large"),
        ("pretrain --mix " + '{"a":' * 5000, "nested too deeply"),
    ],
    ids=range(3),
)
def test_an_absurd_value_gets_a_message(cli, line, message):
    assert message in cli(*line.split(), status=1)


@pytest.mark.parametrize("depth", [100, 600])
def test_a_deeply_nested_parameter_file_gets_a_message(cli, depth):
    Path("deep.yaml").write_text("seed: " + "[" * depth + "]" * depth)
    assert "deep.yaml" in cli("run", "01", "-f", "deep.yaml", status=1)


@pytest.mark.parametrize("cells", [None, 5, [5], [{"metadata": None}], [{"metadata": {}, "source": 5}]])
def test_json_of_another_shape_is_not_a_notebook(cli, cells):
    Path("n.ipynb").write_text(
        json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells})
    )
    assert "is not a notebook" in cli("run", "n.ipynb", status=1)


@pytest.mark.parametrize(
    ("call", "message"), [("caf\udce9".encode, "not UTF-8"), (lambda: torch.empty(2**60), "too large")]
)
def test_a_value_that_a_library_cannot_take_gets_a_message(cli, monkeypatch, call, message):
    monkeypatch.setattr("forge_lab.comparison.tables.list_runs", lambda _folder: call())
    assert message in cli("runs", status=1)


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("forge_lab.comparison.tables.list_runs", lambda _folder: [][0])
    with pytest.raises(IndexError):
        main(["runs"])
