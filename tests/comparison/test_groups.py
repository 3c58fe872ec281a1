"""`forge-lab runs --group`: which runs are joined, their statistics, and the saved tables."""

import csv
import json
import subprocess

import pytest
from markdown_it import MarkdownIt
from scipy import stats

import forge_lab as fl
from forge_lab.scores import Score, record_scores

from support import small_model

AWKWARD = ["=1+1", "a|b_c", r"$\input{x}$ & 50% #1", "<b>[x](y)</b> *z* `q`", "[1ex] ~^", "a--b\nc"]


@pytest.fixture
def groups(cli, write):
    return lambda *flags: json.loads(cli("runs", write.folder, "--group", "--json", *flags))


def test_the_interval_is_welch_s_and_decides_the_verdict(seeds, groups):
    losses = {1: [3.0, 3.1, 3.25], 2: [3.1, 3.15, 3.3, 3.2], 3: [4.0, 4.02], 4: [5.0]}
    for rate, values in losses.items():
        seeds(f"lr{rate}_", values, max_lr=rate)
    best, near, far, single = groups()
    assert [each["differs"] for each in (best, near, far, single)] == [{"max_lr": rate} for rate in losses]
    assert (best["val_loss_mean"], best["val_loss_std"]) == pytest.approx((3.116667, 0.125831), abs=1e-6)
    for group, rate in ((near, 2), (far, 3)):
        expected = stats.ttest_ind(losses[rate], losses[1], equal_var=False).confidence_interval()
        assert group["interval"] == pytest.approx(list(expected)) and len(group["runs"]) == len(losses[rate])
    assert [each["verdict"] for each in (best, near, far)] == [
        "best",
        "within the noise",
        "worse, beyond the noise",
    ]
    assert single["val_loss_std"] is single["interval"] is None and "noise unknown" in single["verdict"]


def test_only_finished_runs_count(write, seeds, groups, cli):
    seeds("a", [3.0, 3.2])
    write("stopped", 6.0, seed=2, state="stopped")
    write("blown_up", 7.5, last=326.0, seed=3)
    (write("damaged", 1.0, seed=4) / "run.json").write_text("{")
    [group] = (each for each in groups() if each["val_loss_count"])
    assert group["val_loss_mean"] == pytest.approx(3.1)
    assert group["states"] == {"finished": 2, "stopped": 1, "diverged": 1}
    table = cli("runs", write.folder, "--group")
    assert "2 finished, 1 diverged, 1 stopped" in table and "not valid JSON" in table


def test_neither_overfitting_nor_a_small_relapse_is_divergence(write):
    def outcomes():
        return [(run["state"], run["best_val_loss"]) for run in fl.list_runs(write.folder)]

    log = write("a", 1.0, last=9.0) / "train_log.jsonl"
    write("b", 1.0, last=3.0)
    assert outcomes() == [("diverged", None), ("finished", 1)]
    log.write_text(log.read_text().replace('"loss": 9.0', '"loss": 0.1'))
    assert outcomes() == [("finished", 1)] * 2


def test_the_loss_before_training_is_no_result_and_survivors_are_no_clean_win(write, seeds, groups, cli):
    seeds("worse", [7.2, 7.3], max_lr=1)
    write("survivor", 3, max_lr=2), write("lost", 8, last=326, max_lr=2, seed=1)
    worse, mixed = groups()
    assert "+0.0000" not in cli("runs", write.folder, "--group")  # the best is not compared with itself
    assert (
        worse["val_loss_mean"] == pytest.approx(7.25)
        and mixed["verdict"] == "best, leaving out 1 that diverged"
    )


def test_a_repeated_seed_is_no_new_sample(write, groups):
    write("a", 3.0), write("b", 3.0)
    assert [(each["val_loss_count"], each["differs"]["run"][-1]) for each in groups()] == [(1, "a"), (1, "b")]


def test_other_validation_examples_are_never_ranked_together(write, seeds, groups, cli):
    for name, loss, validation in (("a", 3, "v"), ("b", 1, "w"), ("c", 2, "v"), ("d", 4, "w")):
        seeds(name, [loss, loss + 0.1], schedule=name, validation=validation)
    rows = groups("--sort", "val_loss")
    assert [(each["differs"]["schedule"], each["validation"]) for each in rows] == list(
        zip("cabd", (1, 1, 2, 2), strict=True)
    )
    assert [each["difference"] for each in rows] == pytest.approx([0, 1, 0, 3])
    assert "ranked on its own" in cli("runs", write.folder, "--group")
    assert "".join(run["name"][0] for run in fl.list_runs(write.folder, sort="val_loss")) == "ccaabbdd"


def test_real_runs_are_told_apart_by_their_examples_and_their_code(tmp_path, shards):
    small = {
        "data_dir": shards.path,
        "max_steps": 2,
        "batch_size": 2,
        "grad_accum": 1,
        "val_examples": 4,
        "depth": 1,
    }

    def halved(model):
        model.model.norm.register_forward_hook(lambda _, inputs, output: output / 2)
        return model

    for name, flags in {
        "a": {},
        "b": {"seed": 1},
        "c": {"seed": 2, "build": halved},
        "d": {"context": 8},
    }.items():
        fl.pretrain(run_dir=tmp_path / name, **{"context": 16} | small | flags)
    table = fl.list_runs(tmp_path, group=True)
    found = {"".join(path[-1] for path in row.runs): row.validation for row in table.itertuples()}
    assert found.keys() == {"ab", "c", "d"} and found["ab"] == found["c"] != found["d"]


def test_settings_that_follow_from_a_chosen_one_are_not_listed(tmp_path, shards):
    small = {
        "data_dir": shards.path,
        "context": 16,
        "batch_size": 2,
        "grad_accum": 1,
        "val_examples": 2,
        "depth": 1,
    }
    fl.pretrain(run_dir=tmp_path / "a", max_steps=2, **small)
    fl.pretrain(run_dir=tmp_path / "b", max_steps=2, max_lr=0.1, weight_decay=0, **small)
    fl.pretrain(run_dir=tmp_path / "b", extra_steps=38)  # a resumed run inherits every setting
    assert [set(run["differs"]) for run in fl.list_runs(tmp_path)] == [
        {"max_lr", "weight_decay", "max_steps"}
    ] * 2


def test_a_default_that_no_choice_explains_is_listed(write):
    write("a", 3, min_lr=1, chosen=["seed"]), write("b", 3, min_lr=2, seed=1, chosen=["seed"])
    assert [run["differs"] for run in fl.list_runs(write.folder)] == [
        {"seed": 0, "min_lr": 1},
        {"seed": 1, "min_lr": 2},
    ]


def test_scores_have_a_mean_and_can_order_the_table(write, seeds, groups, cli):
    for rate, accuracies in ((1, [0.5, 0.52]), (2, [0.8, 0.82])):
        for folder, accuracy in zip(
            seeds(f"lr{rate}_", [rate, rate + 0.1], max_lr=rate), accuracies, strict=True
        ):
            small_model().save_pretrained(checkpoint := folder / "checkpoints" / "step_00000004")
            record_scores(folder, checkpoint, [Score("piqa", "acc", accuracy, 0.01, 0.5, 100)], {}, [])
    high, low = groups("--sort", "piqa")
    assert (high["differs"], high["verdict"], low["difference"]) == (
        {"max_lr": 2},
        "best",
        pytest.approx(-0.3),
    )
    assert (high["piqa/acc_mean"], high["piqa/acc_std"]) == pytest.approx((0.81, 0.02 / 2**0.5))
    assert [each["verdict"] for each in groups("--sort", "max_lr")] == ["best", "worse, beyond the noise"]
    assert "0.8100 ± 0.0141" in cli("runs", write.folder, "--group")
    assert "Did you mean max_lr" in cli("runs", write.folder, "--sort", "maxlr", status=1)


@pytest.fixture
def saved(write, seeds, tmp_path, cli):
    for number, name in enumerate(AWKWARD):
        seeds(f"r{number}_", [3 + number / 7, 3.5], schedule=name)

    def save(name, *flags):
        cli("runs", write.folder, *flags, "--out", tmp_path / name)
        return (tmp_path / name).read_text()

    return save


def test_csv_has_whole_numbers_and_no_formula(saved, write):
    rows = list(csv.DictReader(saved("t.csv", "--group", "--sort").splitlines(keepends=True)))
    assert [row["schedule"] for row in rows] == ["'=1+1", *AWKWARD[1:]]
    frame = fl.list_runs(write.folder, group=True, sort="val_loss")
    assert [float(row["val_loss_mean"]) for row in rows] == frame.val_loss_mean.tolist()
    assert [float(rows[1][f"interval_{end}"]) for end in ("low", "high")] == frame.interval[1]
    assert (rows[0]["runs"], rows[0]["states"]) == ("2", "2 finished") and frame.schedule.tolist() == AWKWARD
    assert len(list(csv.DictReader(saved("runs.csv").splitlines(keepends=True)))) == 12


def test_markdown_shows_names_as_they_are(saved):
    tokens = MarkdownIt().enable("table").parse(saved("t.md", "--group", "--sort"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert [cell[0].content for cell in cells[5::5]] == [name.replace("\n", " ") for name in AWKWARD]


def test_latex_shows_names_as_they_are(saved, tmp_path, program):
    saved("t.tex", "--group", "--sort")
    page = r"\documentclass{article}\usepackage[T1]{fontenc}\begin{document}\tiny\input{t}\end{document}"
    (tmp_path / "page.tex").write_text(page)
    subprocess.run([program("pdflatex"), "-halt-on-error", "page.tex"], cwd=tmp_path, check=True)
    text = subprocess.check_output([program("pdftotext"), "-layout", tmp_path / "page.pdf", "-"], text=True)
    for name in AWKWARD:
        assert "".join(name.split()) in "".join(text.split())


def test_an_unknown_format_is_refused_and_an_empty_folder_has_no_rows(tmp_path, cli):
    assert ".csv, .md, .tex" in cli("runs", tmp_path, "--out", tmp_path / "t.xlsx", status=1)
    assert fl.list_runs(tmp_path, group=True, sort="val_loss", out=tmp_path / "t.csv").empty
