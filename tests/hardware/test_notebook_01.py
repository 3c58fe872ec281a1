import base64
import json
from importlib.util import find_spec
from pathlib import Path

import nbformat
import papermill
import pytest
import torch

NOTEBOOK = Path(__file__).parents[2] / "notebooks/01_gpu_detection.ipynb"


def execute(folder, **parameters):
    parameters = {"preset": "smoke", "work_dir": str(folder), **parameters}
    papermill.execute_notebook(NOTEBOOK, folder / "out.ipynb", parameters, progress_bar=False, cwd=folder)


def outputs(folder):
    return {cell.id: cell.get("outputs") for cell in nbformat.read(folder / "out.ipynb", 4).cells}


def test_it_measures_and_leaves_a_chart(tmp_path):
    execute(tmp_path, device="cpu")
    report, shown = json.loads((tmp_path / "hardware/report.json").read_text()), outputs(tmp_path)
    assert (report["backend"], report["preset"]) == ("cpu", "cpu")
    assert report["matmul_tflops"] > 0
    assert report["bandwidth_gbs"] > 0
    assert {name: check["works"] for name, check in report["checks"].items()} == {
        "flash_attention": True,
        "math_attention": True,
        "triton": find_spec("triton") is not None,
        "nf4": find_spec("bitsandbytes") is not None,
    }
    assert torch.__version__ in shown["machine"][-1].data["text/html"]
    picture = base64.b64decode(shown["chart"][-1].data["image/png"])
    assert picture.startswith(b"\x89PNG")
    assert picture == (tmp_path / "hardware/speed.png").read_bytes()
    assert "tokens/s" in "".join(output.text for output in shown["preset"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a working GPU")
def test_it_shows_the_diagnoses_and_then_stops_on_an_unusable_gpu(machine, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="device=cpu"):
        execute(tmp_path, kfd_nodes=str(machine.amd().nodes))
    shown = outputs(tmp_path)
    assert "1 × gfx942" in shown["machine"][-1].data["text/html"]
    assert "Fix:" in shown["diagnoses"][-1].data["text/html"]
    assert not shown["chart"]
