import io
import json

import pytest

from forge_lab.hardware import examine
from forge_lab.hardware.checks import Probe
from forge_lessons.machine import diagnosis_list, report_table, speed_chart


@pytest.fixture
def mi300x(machine, probes):
    card = ("AMD Instinct MI300X VF", "gfx942", 206, 304)
    return machine.amd().amd().torch("rocm", card, card)


def test_text_and_json(mi300x):
    report = examine()
    text, data = report.to_text(), json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert "2 × AMD Instinct MI300X VF, gfx942, 206 GB, 304 compute units" in text
    assert "654 TFLOP/s (bf16), 50% of the peak of 1,307" in text
    assert "3,975 GB/s (copy), 75% of the peak of 5,300" in text
    assert text.endswith("Nothing is wrong.")
    assert (data["backend"], data["device"], data["preset"]) == ("rocm", "cuda:0", "gpu")
    assert data["versions"]["hip"] == "7.2.0"
    assert [gpu["peak_bf16_tflops"] for gpu in data["gpus"] + data["amd_gpus"]] == [1307.4] * 4


def test_an_unknown_card_has_a_null_peak(machine, probes):
    machine.amd(units=80, pci_id=0x74A2)
    assert examine().to_json()["amd_gpus"][0]["peak_bf16_tflops"] is None


def test_a_missing_gpu_is_reported_not_raised(machine, probes):
    report = examine(device="cuda")
    assert report.to_json()["device"] is None
    assert "device=cuda needs a GPU" in report.to_text()
    assert "device=cuda needs a GPU" in diagnosis_list(report).data


def test_a_failed_check_comes_with_a_fix(mi300x, probes):
    probes["nf4"] = Probe(False, "no library for ROCm 6.2")
    (found,) = examine().diagnoses
    assert found.severity == "warning"
    assert "no library for ROCm 6.2" in found.problem
    assert "ROCm 6.4" in found.fix


def test_the_chart_shows_measurements_under_the_peaks(mi300x):
    matmul, bandwidth = speed_chart(examine()).axes
    assert [bar.get_height() for bar in matmul.patches] == [200.0, 653.7, 600.0]
    assert [axes.lines[0].get_ydata()[0] for axes in (matmul, bandwidth)] == [1307.4, 5300]
    assert all(axes.get_xlabel() and axes.get_ylabel() for axes in (matmul, bandwidth))


def test_a_failed_measurement_still_draws(mi300x, probes):
    probes["matmul"] = Probe(False, "crashed (Aborted)")
    report = examine()
    assert "not measured: crashed (Aborted)" in report.to_text()
    assert speed_chart(report).axes[0].texts[0].get_text() == "not measured"


def test_text_from_the_machine_is_escaped(machine, probes, monkeypatch):
    machine.amd(110000, 96, 0x744C).torch("rocm", (r"<i>card</i> $\x$", "gfx1100", 25, 48))
    probes["triton"] = Probe(False, "`<i>error</i>`")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "<i>1</i>")
    report = examine()
    html = report_table(report, *report.sections()).data + diagnosis_list(report).data
    assert "<i>" not in html
    assert html.count("&lt;i&gt;") == 4
    speed_chart(report).savefig(picture := io.BytesIO(), format="png")
    assert picture.getvalue().startswith(b"\x89PNG")
