"""`forge-lab plot`: what the three figures draw."""

import numpy as np
import pytest

import forge_lab as fl


def legend_of(figure):
    return [text.get_text() for text in (figure.axes[0].get_legend() or figure.legends[0]).get_texts()]


@pytest.mark.parametrize(
    ("x", "places"), [("step", [0, 2, 4]), ("tokens", [0, 200, 400]), ("time", [0, 4, 8])]
)
def test_a_curve_is_the_mean_with_a_band_of_one_deviation(write, seeds, x, places):
    seeds("a", [3, 4, 5], schedule="_$a$")
    write("b", 8, last=326, schedule="b")
    [axes] = (figure := fl.plot(write.folder, x=x)).axes
    assert axes.lines[0].get_xydata().T.tolist() == [places, [7, 4, 4]]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {3, 5, 7}
    assert legend_of(figure) == ["schedule=_$a$", "schedule=b (1 diverged)"] and axes.get_ylim()[1] < 8
    assert not any(text.get_parse_math() for text in axes.get_legend().get_texts())


def test_final_losses_have_a_line_for_each_other_setting(write, seeds):
    for rate in (1e-2, 1e-4, 1e-3):
        for depth in (1, 2):
            seeds(
                f"r{rate}_{depth}_", [depth, depth + 0.2], last=depth + 0.3 + rate, max_lr=rate, depth=depth
            )
    [axes] = (figure := fl.plot(write.folder, x="setting")).axes
    assert (axes.get_xlabel(), axes.get_xscale(), legend_of(figure)) == (
        "max_lr",
        "log",
        ["depth=1", "depth=2"],
    )
    expected = [[rate, 2.3 + rate] for rate in (1e-4, 1e-3, 1e-2)]
    assert axes.containers[1].lines[0].get_xydata().astype(float) == pytest.approx(np.array(expected))
    table = fl.list_runs(write.folder, group=True)
    [axes] = fl.plot(table[table.max_lr == 1e-3], x="setting").axes
    assert axes.get_xlabel() == "depth" and len(axes.containers) == 1


def test_the_power_law_goes_through_the_best_group_of_each_size(write, seeds):
    for depth in (1, 2, 4):
        loss = 20 * (400 * depth * 1e6) ** -0.1
        seeds(f"good{depth}_", [loss - 0.1, loss + 0.1], depth=depth, flops=depth * 1e6, max_lr=1)
        seeds(f"poor{depth}_", [5, 5], depth=depth, flops=depth * 1e6, max_lr=2)
    assert legend_of(fl.plot(write.folder, x="compute")) == ["20 × C^-0.1000"]
    write("other", 1, depth=8, flops=8e6, max_lr=1, validation="w")
    with pytest.raises(fl.ForgeError, match="different examples"):
        fl.plot(write.folder, x="compute")
    assert legend_of(fl.plot(write.folder))[-1].endswith("validation set=2")


def test_the_command_writes_pdf_or_png_and_names_mistakes(write, seeds, tmp_path, cli):
    seeds("a", [3, 4], schedule=r"$\frac$"), seeds("b", [3, 4], schedule="b")
    for name, start in (("f.pdf", b"%PDF"), ("new/f.PNG", b"\x89PNG")):
        cli("plot", write.folder, "--x", "schedule", "--out", tmp_path / name)
        content = (tmp_path / name).read_bytes()
        assert content.startswith(start) and b"/Type3" not in content
    for flags, message in {
        ("--x", "shedule"): "Did you mean schedule",
        ("--y", "val_los"): "Did you mean val_loss",
        ("--x", "compute"): "two or more sizes",
        ("--out", tmp_path / "g.doc"): "names no format",
    }.items():
        assert message in cli("plot", write.folder, "--out", tmp_path / "g.png", *flags, status=1)
    assert not list(tmp_path.glob("g.*"))
