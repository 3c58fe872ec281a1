"""Runs that learn from a reward are listed, ranked and plotted by it, and never beside a loss."""

import pytest

import forge_lab as fl
from forge_lab.comparison.tables import Listing


@pytest.fixture
def folder(write, seeds):
    seeds("low", [-0.25, -0.26], method="grpo", max_lr=1, validation="prompts")
    seeds("high", [-0.75, -0.76], method="grpo", max_lr=2, validation="prompts")
    return write.folder


def columns(folder, **options):
    header, rows = Listing.of(folder, **options).table()
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("sort", ["val_loss", "val_reward"])
def test_the_highest_reward_is_the_best(folder, sort):
    runs = columns(folder, sort=sort)
    assert runs["best val reward"] == ["0.760", "0.750", "0.260", "0.250"] and "best val loss" not in runs
    assert columns(folder, group=True, sort=sort) == {
        "max_lr": ["2", "1"],
        "runs": ["2", "2"],
        "best val reward": ["0.7550 ± 0.0071", "0.2550 ± 0.0071"],
        "from the best [95%]": ["-", "-0.5000 [-0.5304, -0.4696]"],
        "verdict": ["best", "worse, beyond the noise"],
    }
    assert {entry["best_val_loss"] for entry in fl.list_runs(folder)} == {None}


def test_a_loss_and_a_reward_have_a_column_and_a_best_each(folder, seeds):
    seeds("text", [3, 3.01], method="sft", max_lr=1)
    seeds("worse", [4, 4.01], method="sft", max_lr=2)
    table = columns(folder, group=True, sort="val_loss")
    assert table["best val loss"] == ["-", "-", "3.0050 ± 0.0071", "4.0050 ± 0.0071"]
    assert table["best val reward"] == ["0.7550 ± 0.0071", "0.2550 ± 0.0071", "-", "-"]
    assert table["verdict"] == ["best", "worse, beyond the noise"] * 2
    for y, ends in (("val_loss", [3.005, 4.005]), ("val_reward", [0.255, 0.755])):
        assert [line.get_ydata()[-1] for line in fl.plot(folder, y=y).axes[0].lines] == pytest.approx(ends)


def test_a_figure_shows_the_reward_by_default(folder):
    [axes] = fl.plot(folder, x="max_lr").axes
    assert axes.get_ylabel() == "final held-out reward"
    assert list(axes.lines[0].get_ydata()) == pytest.approx([0.255, 0.755])
    with pytest.raises(fl.ForgeError, match="fits a loss, not a reward"):
        fl.plot(folder, x="compute")
