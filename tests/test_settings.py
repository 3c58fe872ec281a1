from pathlib import Path

import pytest

from forge_lab import ForgeError
from forge_lab.settings import PretrainSettings


def test_the_defaults_are_the_published_ones():
    published = {
        "max_steps": None,
        "extra_steps": None,
        "num_workers": 2,
        "batch_size": 4,
        "grad_accum": 8,
        "max_lr": 3e-4,
        "min_lr": 3e-5,
        "warmup_steps": None,
        "weight_decay": 0.1,
        "grad_clip": 1.0,
        "grad_checkpoint": False,
        "dtype": "bf16",
        "synthetic": False,
        "resume": False,
        "log_every": 10,
        "save_every": 500,
        "val_every": 250,
        "val_examples": 80,
    }
    assert published.items() <= PretrainSettings().model_dump().items()


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("resume", "false", False),
        ("resume", "True", True),
        ("max_lr", "3e-4", 3e-4),
        ("max_steps", "1e4", 10_000),
        ("max_steps", 1e4, 10_000),
        ("max_steps", "10_000", 10_000),
        ("max_steps", "none", None),
        ("max_steps", "null", None),
        ("seed", "9007199254740993", 9007199254740993),
        ("run_name", 12, "12"),
        ("run_name", "007", "007"),
        ("run_dir", 2026, Path("2026")),
        ("run_dir", "~/run", Path.home() / "run"),
    ],
)
def test_a_value_means_what_the_user_meant(name, given, meant):
    value = getattr(PretrainSettings(**{name: given}), name)
    assert value == meant
    assert type(value) is type(meant)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_step": 5}, "Did you mean max_steps"),
        ({"max_steps": "2.5"}, "max_steps cannot be '2.5'"),
        ({"max_steps": "nan"}, "max_steps cannot be"),
        ({"max_steps": True}, "should be a number"),
        ({"max_lr": "inf"}, "finite"),
        ({"batch_size": 0}, "batch_size cannot be '0'"),
        ({"resume": "maybe"}, "resume cannot be 'maybe'"),
        ({"config": "100m"}, "neither a named size nor a config.json. Did you mean 100M"),
        ({"run_dir": ""}, "cannot be empty"),
        ({"max_steps": 5, "extra_steps": 5}, "not both"),
    ],
)
def test_a_bad_value_is_named(values, message):
    with pytest.raises(ForgeError, match=message):
        PretrainSettings(**values)
