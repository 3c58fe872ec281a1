from importlib.util import find_spec

import pytest
import torch

from forge_lab.hardware import checks, examine, speed, triton_works

CPU = torch.device("cpu")


def test_a_crashing_or_noisy_library_harms_nothing(tmp_path, monkeypatch, capfd):
    (tmp_path / "triton.py").write_text("import os\nprint('noise', flush=True)\nos.kill(os.getpid(), 9)")
    (tmp_path / "bitsandbytes.py").write_text("print('noise')\nraise RuntimeError('no library\\nfor this')")
    monkeypatch.syspath_prepend(tmp_path)
    results = checks.run_probes(["matmul", "triton", "nf4", "bandwidth"], CPU, quick=True)
    assert [result.works for result in results.values()] == [True, False, False, True]
    assert results["triton"].detail.startswith("crashed (Killed")
    assert results["nf4"].detail == "no library"
    assert capfd.readouterr() == ("", "")


def test_a_hanging_library_is_given_up(monkeypatch):
    monkeypatch.setattr(checks, "_CHILD", "signal:pause")
    monkeypatch.setattr(checks, "_TIMEOUT_S", 0.1)
    assert checks.run_probes(["triton"], CPU)["triton"] == checks.Probe(False, "gave no answer in 0.1 s")


def test_the_checks_share_one_time_limit(monkeypatch):
    monkeypatch.setattr(checks, "_CHILD", "signal:pause")
    results = checks.run_probes(["triton", "nf4"], CPU, seconds=0.1)
    assert not results["triton"].works and results["nf4"] == checks.Probe(False, checks.OUT_OF_TIME)


def test_wrong_attention_is_noticed(monkeypatch):
    flash, attend = checks.SDPBackend.FLASH_ATTENTION, checks.F.scaled_dot_product_attention
    assert checks._attention(flash, CPU, torch.bfloat16) == checks.Probe(True, "forward and backward in bf16")

    def wrong(q, k, v, is_causal):
        return attend(q, k, v, is_causal=is_causal and not torch.backends.cuda.flash_sdp_enabled())

    monkeypatch.setattr(checks.F, "scaled_dot_product_attention", wrong)
    assert "its result is wrong" in checks._attention(flash, CPU, torch.float32).detail


@pytest.mark.parametrize("fault", [lambda x: x.roll(32), lambda x: x * torch.nan])
def test_wrong_4_bit_values_are_noticed(monkeypatch, fault):
    functional = pytest.importorskip("bitsandbytes.functional")
    real = functional.dequantize_4bit
    assert checks._nf4(CPU, torch.bfloat16).works
    monkeypatch.setattr(functional, "dequantize_4bit", lambda *a, **k: fault(real(*a, **k)))
    assert "wrong" in checks._nf4(CPU, torch.float32).detail


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("target", [("hip", "gfx942", 64), ("hip", "gfx1100", 32), ("cuda", 90, 32)])
def test_the_triton_kernel_compiles_for_real_cards(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile
    from triton.runtime import JITFunction

    from forge_lab.hardware.triton_sum import _sum_row

    if not isinstance(_sum_row, JITFunction):
        pytest.skip("Triton's interpreter is on")
    signature = {"source": "*fp32", "target": "*fp32", "width": "i32", "BLOCK": "constexpr"}
    kernel = compile(ASTSource(_sum_row, signature, {"BLOCK": 128}), target=GPUTarget(*target))
    assert kernel.asm["hsaco" if target[0] == "hip" else "cubin"].startswith(b"\x7fELF")


def test_rates_count_operations_and_bytes(monkeypatch):
    monkeypatch.setattr(speed, "_best_seconds", lambda *arguments: 1e-3)
    assert dict(speed.matmul_rates(CPU, torch.float32, quick=True))[512] == pytest.approx(0.268435456)
    assert dict(speed.copy_rates(CPU, quick=True))[32] == pytest.approx(67.108864)


def test_sizes_that_do_not_fit_are_left_out(monkeypatch):
    monkeypatch.setattr(speed, "_spare_bytes", lambda device: 20 * 2**20)
    assert [size for size, _ in speed.copy_rates(CPU, quick=True)] == [2, 8]


def test_triton_compiles_nothing_for_a_cpu():
    assert triton_works(CPU) is False


@pytest.mark.gpu(real=True)
def test_a_real_gpu():
    report = examine()
    assert report.require_device().type == "cuda"
    assert report.checks["math_attention"].works
    assert triton_works(report.device) == report.checks["triton"].works
    if report.peak:
        assert 0 < report.matmul_tflops < 1.25 * report.peak.bf16_tflops
