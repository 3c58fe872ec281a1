"""A value that is given is used or refused, and never dropped."""

import pytest

from forge_lab import ForgeError
from forge_lab.cli import main
from forge_lab.cli.parser import parse
from forge_lab.launch import batch


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("pretrain --mix /a=1 --mix=/b=2,/c=3", "mix", {"/a": 1, "/b": 2, "/c": 3}),
        ("pretrain --report_to wandb --report-to tensorboard", "report_to", "wandb,tensorboard"),
        ("pretrain --seed 3 --seed 3", "seed", 3),
        ("eval m --tasks a --tasks b", "tasks", "a,b"),
        ("eval m --code a --code b", "code", "a,b"),
        ("tune --lora_targets q_proj --lora_targets v_proj", "lora_targets", "q_proj,v_proj"),
        ("migrate a --out b --defines A --defines B=1", "defines", ("A", "B=1")),
    ],
)
def test_a_list_keeps_every_value(line, name, value):
    assert getattr(parse(line.split()).settings, name) == value


@pytest.mark.parametrize(
    "line",
    [
        "pretrain --data_dir a --data-dir=b",
        "pretrain --detach --detach false",
        "pretrain --fim_extra_tokens prefix=a --fim_extra_tokens prefix=b",
        "convert a --out b --out c",
        "generate m --prompt a --prompt b",
        "migrate a --out b --model x --endpoint_model y",
        "migrate a --out b --run_programs false --run",
    ],
)
def test_two_values_of_one_setting_are_refused(line):
    with pytest.raises(ForgeError, match="twice"):
        parse(line.split())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-p mix a=1 -p mix b=2", {"mix": "a=1,b=2"}),
        ("-f one -p max_steps 5", {"max_steps": "5"}),
        ("-p max_steps 1 -p max-steps 2", None),
        ("-f one -f two", None),
        ("-f both", None),
        ("-f nested", None),
    ],
)
def test_the_parameters_of_a_batch_run_follow_the_same_rule(tmp_path, monkeypatch, capsys, flags, expected):
    files = {
        "one": "max_steps: 1",
        "two": "max_steps: 2",
        "both": "seed: 1\nseed: 2",
        "nested": "mix: {a: 1, a: 2}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    passed = []
    monkeypatch.setattr(batch, "run_notebooks", lambda _names, parameters: passed.append(parameters) or [])
    main(["run", "04", *flags.split()])
    assert passed == [expected] if expected else "twice" in capsys.readouterr().err
