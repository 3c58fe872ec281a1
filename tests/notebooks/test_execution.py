import base64
import io
import json
import math
import re
import signal
import subprocess
import sys

import matplotlib.image
import nbformat
import pytest
from nbformat.sign import NotebookNotary

import forge_lab as fl
from forge_lab.data.shards import Shards
from forge_lab.launch.notebooks import find_notebooks, shipped_notebooks
from forge_lab.runs import Run, checkpoint_step
from forge_lab.widgets.tokens import GREEN

from support import losses, outputs, start, wait_until


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Every notebook at smoke, with one parameter that only some of them have."""
    work = tmp_path_factory.mktemp("work")
    process = start("run", "all", "-p", "preset", "smoke", "-p", "work_dir", work, "-p", "run_name", "007")
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    return work, printed


def pictures(path):
    encoded = [
        output["data"]["image/png"] for output in outputs(path) if "image/png" in output.get("data", {})
    ]
    return [matplotlib.image.imread(io.BytesIO(base64.b64decode(picture))) for picture in encoded]


def printed_in(path):
    return "".join("".join(output.get("text", "")) for output in outputs(path))


@pytest.mark.parametrize("name", [path.name for path in shipped_notebooks()])
def test_each_leaves_a_picture_and_no_warning(series, name):
    work, printed = series
    path = work / "executed" / name
    assert str(path) in printed
    assert any(
        (picture[..., 2] - picture[..., 0] > 0.3).sum() > 200 for picture in pictures(path)
    )  # blue data
    assert not [output for output in outputs(path) if output.get("name") == "stderr"]


def test_a_batch_run_reports_progress_and_its_copies_are_trusted(series):
    work, printed = series
    assert (
        re.search(r"^007: step 30 of 30, loss \d", printed, re.MULTILINE) and "Passed unknown" not in printed
    )
    assert NotebookNotary().check_signature(
        nbformat.read(work / "executed" / "07_diffusion_decoding.ipynb", 4)
    )


def test_02_makes_the_shards_that_04_learns_from(series):
    work, _ = series
    shards, run = Shards(work / "shards" / "smoke"), Run(work / "runs" / "smoke" / "007")
    assert f"{shards.count_tokens():,} tokens" in printed_in(work / "executed" / "02_shard_conversion.ipynb")
    assert run.record()["data"]["fingerprint"] == shards.fingerprint
    validations = [row["val_loss"] for row in run.rows("val_loss")]
    assert validations[-1] < validations[0] - 0.7
    sample = printed_in(work / "executed" / "04_sllm_pretraining.ipynb").split("─── sample 3 ───\n")[1]
    assert sample.startswith("def __init__") and len(sample) > 60


def shown_in(path):
    return "".join("".join(output.get("data", {}).get("text/html", "")) for output in outputs(path))


def test_02_labels_instructions_and_its_round_trips_hold(series):
    work, _ = series
    [labelled] = map(Shards, (work / "shards").glob("smoke_instructions_*"))
    assert labelled.labelled and labelled.count_documents() == 200
    shown = shown_in(work / "executed" / "02_shard_conversion.ipynb")
    assert shown.count("200 of 200") == 3
    assert f'background:{GREEN}">def ' in shown


def test_03_colours_the_parts_and_04_fills_a_hole(series):
    work, _ = series
    shown = shown_in(work / "executed" / "03_fim_data.ipynb")
    assert all(shown.count(f'title="{role}"') >= 2 for role in ("prefix", "middle", "suffix"))
    assert Run(work / "runs" / "smoke" / "007").record()["settings"]["fim_rate"] == 0.5
    shown = shown_in(work / "executed" / "04_sllm_pretraining.ipynb")
    found = [float(loss) for loss in re.findall(r"suffix[^<]*</td><td[^>]*>([\d.]+)", shown)]
    assert 'title="middle"' in shown
    assert len(set(found)) == 3 and max(found) < math.log(1024) - 0.5


def test_04_again_trains_nothing(series, cli):
    work, _ = series
    log = (work / "runs" / "smoke" / "007" / "train_log.jsonl").read_bytes()
    printed = cli("run", "4", "-p", "preset", "smoke", "-p", "work_dir", work, "-p", "run_name", "007")
    assert "Finished at step 30" in printed
    assert (work / "runs" / "smoke" / "007" / "train_log.jsonl").read_bytes() == log
    assert len(list((work / "sweeps" / "smoke").glob("007_*/build=bilinear,*"))) == 2
    assert not list((work / "runs").rglob("*bilinear*"))  # trials would crowd the list of runs


def test_plain_papermill_runs_04_alone_and_values_mean_what_they_say(tmp_path):
    given = {"preset": "smoke", "work_dir": tmp_path, "max_steps": "1e1", "grad_checkpoint": "false"}
    given["try_your_own"] = "false"
    flags = [str(word) for pair in given.items() for word in ("-p", *pair)]
    command = [sys.executable, "-m", "papermill", *find_notebooks(["04"]), tmp_path / "out.ipynb"]
    subprocess.run([*command, *flags, "-y", "max_lr: 3e-4"], check=True)
    run = Run(tmp_path / "runs" / "smoke" / "sllm")
    saved = run.record()["settings"]
    assert (saved["max_steps"], saved["grad_checkpoint"], saved["max_lr"]) == (10, False, 3e-4)
    assert checkpoint_step(run.latest_checkpoint()) == 10
    assert pictures(tmp_path / "out.ipynb")
    assert list(run.path.parent.iterdir()) == [run.path] and not (tmp_path / "sweeps").exists()


def test_a_mistake_inside_a_notebook_is_one_message(cli, tmp_path):
    message = cli(
        "run", "02", "04", "-p", "work_dir", tmp_path, "-p", "source", tmp_path / "missing", status=1
    )
    assert "is not a file or a folder" in message and "Traceback" not in message
    assert [path.name for path in (tmp_path / "executed").iterdir()] == ["02_shard_conversion.ipynb"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_no_later_cell_starts(shards, tmp_path, number):
    given = {"preset": "smoke", "work_dir": tmp_path, "data_dir": shards.path, "max_steps": "none"}
    (tmp_path / "given.json").write_text(json.dumps(given, default=str))
    run = Run(tmp_path / "runs" / "smoke" / "sllm")
    with start("run", "04", "-f", tmp_path / "given.json") as process:
        try:
            wait_until(lambda: losses(run.path), process)
        finally:
            process.send_signal(number)
        printed = process.communicate(timeout=120)[0]
    assert process.returncode == 128 + number and "Traceback" not in printed, printed
    assert checkpoint_step(run.latest_checkpoint()) == max(losses(run.path))
    assert pictures(tmp_path / "executed" / "04_sllm_pretraining.ipynb")
    assert "sample 1" not in printed


def test_05_goes_on_from_04_to_a_table_and_exports(series):
    work, _ = series
    runs = work / "runs" / "smoke"
    assert Run(runs / "007_ternary" / "qat").record()["settings"]["init"].startswith(str(runs / "007") + "/")
    shown = shown_in(work / "executed" / "05_ternary_qat.ipynb")
    cell = "</td><td[^>]*>"
    table = {
        name: (float(a), float(b))
        for name, a, b in re.findall(rf">([\w ]+){cell}([\d.]+){cell}([\d.]+) MB", shown)
    }
    assert list(table) == ["dense", "rounded without training", "QAT", "dense twin"]
    assert table["QAT"][0] < table["rounded without training"][0] > table["dense"][0]
    assert table["QAT"][1] < table["dense"][1] / 4
    [exports] = (runs / "007_ternary" / "qat" / "stage2" / "exports").glob("step_00000004_*")
    assert sorted(path.name for path in exports.iterdir()) == ["TQ1_0.gguf", "TQ2_0.gguf", "hf"]


@pytest.mark.parametrize(
    "label", ["lines", "bilinear", "row_scales", "random_b", "equal_weights", "also_questions"]
)
def test_a_variant_differs_from_its_baseline_in_code_alone_and_gets_a_verdict(series, label):
    variants = sorted((series[0] / "sweeps" / "smoke").glob(f"*/*={label},seed=*"))
    for variant in variants:
        baseline = variant.with_name(variant.name.replace(label, "baseline"))
        first, second = (Run(path).record() for path in (baseline, variant))
        differing = {name for name, value in first["settings"].items() if second["settings"][name] != value}
        assert differing == {"run_dir"} and first["data"] == second["data"]
        assert losses(baseline).keys() == losses(variant).keys() and losses(baseline) != losses(variant)
    assert len(variants) == 2 and losses(variants[0]) != losses(variants[1])
    table = fl.list_runs(variants[0].parent, group=True, sort="val_loss")
    assert table.val_loss_count.tolist() == [2, 2] and table.verdict[1].endswith("the noise")
    assert any(
        label in (shown := shown_in(path)) and table.verdict[1] in shown
        for path in series[0].glob("executed/*.ipynb")
    )


def test_04_ends_with_a_sweep_whose_other_rates_follow_max_lr(series):
    runs = [Run(path).settings() for path in (series[0] / "sweeps" / "smoke").glob("007_*/max_lr=*")]
    assert len(runs) == 6 and len({each["max_lr"] for each in runs}) == 3
    ratios = [each["embedding_lr"] / each["max_lr"] for each in runs]
    assert ratios == pytest.approx([ratios[0]] * 6, rel=0.01)


def test_10_learns_from_its_rewards_and_sweeps_another(series):
    work, printed = series
    [run] = map(Run, (work / "runs" / "smoke").glob("007_rewarded_*"))
    assert run.settings()["reward"] == "correct,short" and all(row["grad_norm"] for row in run.rows("loss"))
    assert re.search(r"^007: step 4 of 4, reward -?\d", printed, re.MULTILINE)
    executed = work / "executed" / "10_preferences_and_rewards.ipynb"
    losses_shown = [float(loss) for loss in re.findall(r"The loss is (\S+) here", printed_in(executed))]
    assert len(losses_shown) == 2 and losses_shown[1] != pytest.approx(math.log(2), abs=1e-3)
    assert shown_in(executed).count("best and worst answer") == 2 and "mean reward went" in shown_in(executed)
    trials = [Run(path) for path in (work / "sweeps" / "smoke").glob("007_rewarded_*/reward=*")]
    assert (
        sorted(each.settings()["reward"] for each in trials) == ["correct,mine"] * 2 + ["correct,short"] * 2
    )
    assert {each.settings()["val_examples"] for each in trials} == {run.settings()["val_examples"]}


def test_10_trains_anew_where_a_reward_was_edited_and_nowhere_else(tmp_path):
    def after_editing(old, new):
        (path := tmp_path / "10_edited.ipynb").write_text(source.replace(old, new))
        assert old in source
        process = start("run", path, "-p", "preset", "smoke", "-p", "work_dir", work)
        printed = process.communicate()[0]
        assert process.returncode == 0, printed
        return [len(list(work.glob(f"{kind}/smoke/rewarded_*"))) for kind in ("runs", "sweeps")]

    work, source = tmp_path / "work", find_notebooks(["10"])[0].read_text()
    assert after_editing("", "") == [1, 1]
    assert after_editing("[a-z]", "[a-z ]") == [1, 2]
    assert after_editing("/ 200", "/ 100") == [2, 3]
