import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from transformers.integrations.bitnet import pack_weights

from forge_lab.kernels import ternary
from forge_lab.kernels.ternary import pack_codes, reference_matmul, ternary_matmul, unpack_codes

needs_triton = pytest.mark.skipif(not find_spec("triton") and not os.environ.get("CI"), reason="needs Triton")
SHAPES = [(1, 4, 1), (1, 256, 256), (16, 132, 129), (17, 36, 576), (70, 260, 63)]  # rows, out, in
# Wavefront and bytes of shared memory.
TARGETS = {
    **{"gfx942": (64, 65_536), "gfx90a": (64, 65_536), "gfx950": (64, 163_840)},
    **{"gfx1100": (32, 65_536), "90": (32, 232_448)},
}
INTERPRET = """
import sys, torch
from forge_lab.kernels.ternary import kernel_works
from forge_lab.kernels.ternary_triton import matmul
assert kernel_works(torch.device("cpu"))
torch.save([matmul(x, packed) for x, packed in torch.load(sys.argv[1])], sys.argv[1])
"""
COMPILE = """
import itertools, json, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from forge_lab.kernels.ternary_triton import FEW_ROWS, LAUNCH, MANY_ROWS, matmul_kernel
types = dict(x="*i8", weight="*u8", out="*i32", height="i32", width="i32", depth="i32")
# As a launch would: aligned pointers and widths, and a single row as a constant.
aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1, 2, 4, 5)}
for (arch, (lanes, _)), fixed in itertools.product(
    json.loads(sys.argv[1]).items(), [FEW_ROWS | {"height": 1}, FEW_ROWS, MANY_ROWS]
):
    target = GPUTarget("cuda", int(arch), lanes) if arch.isdigit() else GPUTarget("hip", arch, lanes)
    source = ASTSource(matmul_kernel, types | dict.fromkeys(fixed, "constexpr"), fixed, aligned)
    kernel = triton.compile(source, target=target, options=LAUNCH)
    code = kernel.asm["ptx" if arch.isdigit() else "amdgcn"]
    print(json.dumps([arch, kernel.metadata.shared, kernel.metadata.num_warps, code]))
"""


def cases():
    generator = torch.Generator().manual_seed(0)
    for rows, out, depth in SHAPES:
        x = torch.randint(-128, 128, (rows, depth), generator=generator, dtype=torch.int8)
        yield x, torch.randint(-1, 2, (out, depth), generator=generator)
    yield (
        torch.full((600, 2), -128, dtype=torch.int8).T,
        -torch.ones(8, 600).long(),
    )  # strided, and past int16


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_layout_is_transformers_and_the_product_is_exact(device):
    assert device == "cpu" or ternary.kernel_works(torch.device(device))
    for x, codes in cases():
        packed = pack_codes(codes)
        assert torch.equal(packed, pack_weights(codes.clone()))
        assert torch.equal(unpack_codes(packed).long(), codes)
        with torch.autocast(device, torch.bfloat16):
            product = ternary_matmul(x.to(device), packed.to(device))
        assert product.dtype == torch.int32 and torch.equal(product.cpu().long(), x.long() @ codes.T)


def test_the_reference_is_exact_past_the_integers_of_fp32():
    x = torch.full((1, 140_001), 127, dtype=torch.int8)
    assert reference_matmul(x, pack_codes(torch.ones(4, 140_001))).tolist() == [[127 * 140_001] * 4]


@needs_triton
def test_the_kernel_is_exact_under_the_interpreter(tmp_path):
    torch.save([(x, pack_codes(codes)) for x, codes in cases()], tmp_path / "cases.pt")
    python(INTERPRET, tmp_path / "cases.pt", TRITON_INTERPRET="1")
    for (x, codes), product in zip(cases(), torch.load(tmp_path / "cases.pt"), strict=True):
        assert torch.equal(product.long(), x.long() @ codes.T)


@needs_triton
def test_the_kernel_compiles_within_each_cards_limits_and_uses_its_matrix_unit():
    compiled = [json.loads(line) for line in python(COMPILE, json.dumps(TARGETS)).splitlines()]
    assert len(compiled) == 3 * len(TARGETS)
    for arch, shared, warps, code in compiled:
        lanes, most_shared = TARGETS[arch]
        assert shared <= most_shared and warps * lanes <= 1024, arch
        assert {"90": "mma", "gfx1100": "v_wmma_i32"}.get(arch, "v_mfma_i32") in code, arch
        assert arch == "90" or ".vgpr_spill_count: 0" in code, arch


@needs_triton
@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (lambda x, packed: reference_matmul(x, packed) + 1, "its result is wrong"),
        (divmod, "unsupported operand"),
    ],
)
def test_a_kernel_that_fails_its_first_use_is_reported_once(monkeypatch, caplog, request, broken, reason):
    monkeypatch.setattr("forge_lab.kernels.ternary_triton.matmul", broken)
    request.addfinalizer(ternary.kernel_works.cache_clear)
    assert not any(ternary.kernel_works(torch.device("cpu")) for _ in range(2))
    assert len(caplog.messages) == 1 and reason in caplog.text and "through PyTorch" in caplog.text
