import pytest
import torch
from transformers.integrations.bitnet import pack_weights

from forge_lab import kernels
from forge_lab.kernels import switch, ternary
from forge_lab.kernels.ternary import pack_codes, reference_matmul, ternary_matmul, unpack_codes

SHAPES = [(1, 4, 1), (1, 256, 256), (16, 132, 129), (17, 36, 576), (70, 260, 63)]  # rows, out, in


def cases():
    generator = torch.Generator().manual_seed(0)
    for rows, out, depth in SHAPES:
        x = torch.randint(-128, 128, (rows, depth), generator=generator, dtype=torch.int8)
        yield x, torch.randint(-1, 2, (out, depth), generator=generator)
    yield (
        torch.full((600, 2), -128, dtype=torch.int8).T,
        -torch.ones(8, 600).long(),
    )  # strided, and past int16


@pytest.mark.parametrize(
    ("device", "integers"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", False, marks=pytest.mark.gpu(real=True))],
)
def test_the_layout_is_transformers_and_the_product_is_exact(monkeypatch, device, integers):
    monkeypatch.setattr(ternary, "_INT8_CPU", integers)
    for x, codes in cases():
        packed = pack_codes(codes)
        assert torch.equal(packed, pack_weights(codes.clone()))
        assert torch.equal(unpack_codes(packed).long(), codes)
        with torch.autocast(device, torch.bfloat16), kernels.using("ternary_matmul"):
            product = ternary_matmul(x.to(device), packed.to(device))
        assert product.dtype == torch.int32 and torch.equal(product.cpu().long(), x.long() @ codes.T)
    assert "ternary_matmul" not in switch.failures


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(real=True))])
def test_without_triton_a_gpu_multiplies_in_int8(device, monkeypatch):
    def int_mm(a, b, real=torch._int_mm):
        assert len(a) > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0  # what a GPU demands
        return real(a, b)

    monkeypatch.setattr(torch, "_int_mm", int_mm)
    for x, codes in cases():
        inputs = x.to(device), pack_codes(codes).to(device)
        assert torch.equal(ternary._int8_or_float_matmul(*inputs)[0].cpu().long(), x.long() @ codes.T)
        with monkeypatch.context() as patch:
            patch.setattr(ternary, "unpack_codes", None)  # only the first use, which is checked, unpacks
            ternary._int8_or_float_matmul(*inputs)
    assert "int8_matmul" not in switch.failures


def test_the_reference_is_exact_past_the_integers_of_fp32():
    x = torch.full((1, 140_001), 127, dtype=torch.int8)
    assert reference_matmul(x, pack_codes(torch.ones(4, 140_001))).tolist() == [[127 * 140_001] * 4]
