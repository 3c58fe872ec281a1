import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
import torch

from forge_lab.benchmarks import __main__ as command
from forge_lab.benchmarks import run_benchmarks, suite, to_text
from forge_lab.benchmarks.harness import SIZES
from forge_lab.benchmarks.suite import CASES
from forge_lab.errors import ForgeError
from forge_lab.kernels import NAMES
from forge_lab.models import Transformer
from forge_lab.settings import BenchmarkSettings, NotebookSettings
from forge_lab.widgets.benchmarks import figures_table, times_chart

COMMAND = [sys.executable, "-m", "forge_lab.benchmarks"]
UNTIMED = ("dashboard", "convert_memory")


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    """Every case. Each kernel is interpreted in its own case, and `torch.compile` hands back what it is given."""
    flags = ["--preset", "smoke", "--device", "cpu", "--work_dir", tmp_path_factory.mktemp("work"), "--json"]
    environ = {**os.environ, "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
    # Interpreted in every step, the default kernels would take many minutes.
    environ["FORGE_LAB_KERNELS"] = "none"
    done = subprocess.run([*COMMAND, "all", *flags], env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNTIMED])
def test_each_case_times_ours_and_peers_that_agree_with_it(smoke, name):
    if name in NAMES:
        pytest.importorskip("triton")
    if name == "eval":
        pytest.importorskip("lm_eval")
    [case] = [case for case in smoke[0]["cases"] if case["name"] == name]
    ways = [way for way in case["ways"] if "Liger" not in way["name"]]
    assert ways and all(way["seconds"] > 0 for way in ways), case
    assert name == "small_card" or any(way["difference"] is not None for way in ways)
    assert case["figures"] and all(figure["value"] > 0 for figure in case["figures"])


def test_a_small_size_names_no_kernel(smoke):
    report, text = smoke
    assert text.endswith("\nFORGE_LAB_KERNELS=auto\n") and "not measured: Liger-Kernel needs a GPU" in text
    assert to_text(report) + "\n" in text and str(torch.__version__) in text
    assert json.loads(Path(report["folder"], "report.json").read_text()) == report
    assert to_text(report | {"winning_kernels": ["swiglu", "rope"]}).endswith(
        "\nFORGE_LAB_KERNELS=auto,swiglu,rope"
    )


def test_the_chart_and_the_table_show_every_case(smoke):
    report = smoke[0]
    table = figures_table(report)
    measured = {case["name"] for case in report["cases"] if not case["reason"]}
    assert {row[0] for row in table.rows} == measured >= set(UNTIMED)
    assert all(name in " ".join(table.notes) for name in (*set(CASES) - measured, "Liger-Kernel needs a GPU"))
    panels = {axes.get_title("left").split(":")[0]: axes for axes in times_chart(report).axes}
    [qat] = [case for case in report["cases"] if case["name"] == "qat"]
    lengths = [bar.get_width() for bar in panels["qat"].patches]
    assert lengths[1] / lengths[0] == pytest.approx(qat["figures"][0]["value"])
    assert all(len(axes.get_yticks()) == len(axes.patches) > 1 for axes in panels.values())  # only what ran
    assert len(times_chart(report | {"cases": [qat | {"ways": qat["ways"][:1]}]}).axes) == 1
    assert not times_chart(report | {"cases": []}).axes


def test_a_crash_loses_no_other_case_and_jupyter_is_not_needed(tmp_path, monkeypatch):
    absent = "sys.modules.update(dict.fromkeys(['ipywidgets', 'IPython', 'matplotlib', 'transformers']))"
    crash = "from forge_lab.benchmarks import suite; suite.CASES['qat'] = lambda _: os.kill(os.getpid(), 9)"
    (tmp_path / "crashing.py").write_text(f"import os, sys; {absent}; {crash}; serve = suite.serve")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(suite, "_CHILD", "crashing:serve")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    where = NotebookSettings(preset="smoke", device="cpu", work_dir=tmp_path)
    report = run_benchmarks(where, BenchmarkSettings(cases="dashboard, decode qat, rope"))
    rope, qat, decode, dashboard = report["cases"]
    assert (rope["reason"], rope["failed"]) == ("a Triton kernel needs a GPU", False)
    assert qat["failed"] and "as when memory runs out" in qat["reason"]
    assert [way["reason"] for way in decode["ways"]] == [None, None, "transformers is not installed"]
    assert "is not installed" in dashboard["reason"] and not dashboard["failed"]


@pytest.mark.parametrize(
    ("preset", "cases", "message"),
    [("smoke", "decod", "Did you mean decode"), ("gpu", "", "there is no GPU")],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, preset, cases, message):
    with pytest.raises(ForgeError, match=message):
        run_benchmarks(
            NotebookSettings(preset=preset, device="cpu", work_dir=tmp_path), BenchmarkSettings(cases=cases)
        )
    assert not list(tmp_path.iterdir())


def test_a_study_takes_its_signature_as_flags(monkeypatch):
    def study(
        folders: list[Path],
        *,
        count: int = 1,
        only: Literal["a", "b"] | None = None,
        keep: Path | None = None,
    ):
        calls.append((folders, count, only, keep))

    calls = []
    monkeypatch.setitem(command.STUDIES, "study", study)
    assert command.main(["study", "x", "y", "--count", "3", "--only", "b", "--keep", "z"]) == 0
    assert calls == [([Path("x"), Path("y")], 3, "b", Path("z"))]
    with pytest.raises(SystemExit):
        command.main(["study", "x", "--only", "c"])


@pytest.mark.parametrize("name", command.STUDIES)
def test_each_study_has_help(name, capsys):
    with pytest.raises(SystemExit) as stopped:
        command.main([name, "--help"])
    assert stopped.value.code == 0 and "default:" in capsys.readouterr().out


def test_the_gpu_shapes_are_those_of_llama_7b_and_llada_8b():
    size = SIZES["gpu"]
    with torch.device("meta"):
        counts = [
            Transformer(config).count_parameters() for config in (size.trained, size.large, size.diffusion)
        ]
    assert counts == [109_529_856, 6_738_415_616, 8_015_581_184]


@pytest.mark.gpu(real=True)
def test_every_case_runs_on_a_gpu(tmp_path):
    where = NotebookSettings(preset="smoke", device="cuda", work_dir=tmp_path)
    report = run_benchmarks(where, BenchmarkSettings(quick=True))
    assert not any(case["failed"] for case in report["cases"]), to_text(report)
    assert all(case["ways"][-1]["seconds"] for case in report["cases"] if case["name"] in NAMES)
