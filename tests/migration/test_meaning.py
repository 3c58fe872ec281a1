"""Ported kernels, run on an emulated 64-lane wavefront, against what CUDA defines for two warps of 32."""

import functools
import operator
import random
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from forge_lab.migration import rewrite, toolchain
from forge_lab.migration.rules.cuda.prelude import add_prelude
from forge_lab.migration.running import emulation
from forge_lab.migration.tree import File

WORD = 2**32 - 1
draw = random.Random(0)
V = [draw.randrange(9) for _ in range(64)]
A, B = (
    [*edges, *(draw.getrandbits(32) for _ in range(60))]
    for edges in ([0, WORD, 0x80808080, 0x80008000], [0, WORD, 0x7F7F7F7F, 1])
)


def ballot(w, test):
    return sum(bool(test(value)) << lane for lane, value in enumerate(w))


def peers(w, lane):
    return [other for other in range(32) if w[other] % 2 == w[lane] % 2]


# An expression, and its value in lane `n` of a warp whose lanes hold `w`.
LANES = {
    "warpSize": lambda w, n: 32,
    "__shfl_sync(~0u, v, 3)": lambda w, n: w[3],
    "__shfl_sync(~0u, v, lane + 5)": lambda w, n: w[(n + 5) % 32],
    "__shfl_sync(~0u, v, lane - 1)": lambda w, n: w[(n - 1) % 32],
    "__shfl_sync(~0u, v, 11, 8)": lambda w, n: w[n // 8 * 8 + 3],
    "__shfl_up_sync(~0u, v, 2)": lambda w, n: w[n - 2 if n >= 2 else n],
    "__shfl_down_sync(~0u, v, 16)": lambda w, n: w[n + 16 if n < 16 else n],
    "__shfl_down_sync(~0u, v, 1, warpSize / 2)": lambda w, n: w[n + (n % 16 < 15)],
    "__shfl_xor_sync(~0u, __shfl_down(v, 1), 1)": lambda w, n: w[min((n ^ 1) + 1, 31)],
    "__shfl_down_sync(~0u, Pair{v, lane}, 3, 16).second": lambda w, n: n + 3 * (n % 16 < 13),
    "__shfl_up_sync(~0u, Pair{v, lane}, 3).first": lambda w, n: w[n - 3 * (n >= 3)],
    "__shfl_xor_sync(~0u, Pair{v, lane}, 8, 8).second": lambda w, n: n & ~8,
    "__ballot_sync(~0u, v > 4)": lambda w, n: ballot(w, lambda v: v > 4),
    "__ballot(v & 1)": lambda w, n: ballot(w, lambda v: v & 1),
    "__any_sync(~0u, threadIdx.x == 40) == (threadIdx.x >= 32)": lambda w, n: 1,
    "__all_sync(~0u, threadIdx.x != 40) == (threadIdx.x < 32)": lambda w, n: 1,
    "__activemask()": lambda w, n: WORD,
    "__match_any_sync(~0u, v)": lambda w, n: ballot(w, lambda v: v == w[n]),
    "__match_all_sync(~0u, threadIdx.x / 32, &same)": lambda w, n: WORD,
    "__reduce_add_sync(~0u, v)": lambda w, n: sum(w),
    "__reduce_min_sync(0xfu << (lane & 28), v - 4)": lambda w, n: min(w[n & 28 :][:4]) - 4,
    "__reduce_xor_sync(~0u, v)": lambda w, n: functools.reduce(operator.xor, w),
    "PTX mov.u32 %0, %%laneid;": lambda w, n: n,
    "PTX mov.u32 %0, %%lanemask_lt;": lambda w, n: 2**n - 1,
    "PTX mov.u32 %0, %%lanemask_le;": lambda w, n: 2 ** (n + 1) - 1,
    "PTX mov.u32 %0, %%lanemask_gt;": lambda w, n: -(2 ** (n + 1)),
    "PTX mov.u32 %0, %%lanemask_ge;": lambda w, n: -(2**n),
    "cg::reduce(warp, v, cg::plus<int>())": lambda w, n: sum(w),
    "cg::reduce(eight, v, cg::greater<int>())": lambda w, n: max(w[n & 24 :][:8]),
    "cg::inclusive_scan(warp, v)": lambda w, n: sum(w[: n + 1]),
    "cg::exclusive_scan(eight, v)": lambda w, n: sum(w[n & 24 : n]),
    "eight.ballot(v > 4)": lambda w, n: ballot(w[n & 24 :][:8], lambda v: v > 4),
    "eight.shfl(v, 10) + 10 * eight.meta_group_rank()": lambda w, n: w[(n & 24) + 2] + 10 * (n // 8),
    "warp.meta_group_size()": lambda w, n: 2,
    "cg::coalesced_threads().size()": lambda w, n: 32,
    "cg::tiled_partition(block, 4).thread_rank()": lambda w, n: n % 4,
    "alike.thread_rank()": lambda w, n: peers(w, n).index(n),
    "alike.shfl(lane, alike.size() - 1)": lambda w, n: peers(w, n)[-1],
    "cg::reduce(alike, v, cg::plus<int>())": lambda w, n: sum(w[peer] for peer in peers(w, n)),
    "cg::inclusive_scan(alike, v)": lambda w, n: sum(w[peer] for peer in peers(w, n) if peer <= n),
}


def parts(word, kind):
    return np.array([word], np.uint32).view(kind).astype(np.int64)


def packed(kind, function, saturate=False):
    def value(a, b):
        result = function(parts(a, kind), parts(b, kind))
        result = result.clip(np.iinfo(kind).min, np.iinfo(kind).max) if saturate else result
        return int(result.astype(kind).view(np.uint32)[0])

    return value


def rounded(function, mode):
    """The bits of the exact result for two floats, rounded down, up or to zero."""

    def value(a, b):
        exact = function(*(Fraction(float(np.float32(x))) for x in (parts(a, np.int32)[0], b % 999 + 1)))
        near = np.float32(float(exact))
        around = [np.nextafter(near, np.float32(-np.inf)), near, np.nextafter(near, np.float32(np.inf))]
        down, up = max(x for x in around if float(x) <= exact), min(x for x in around if float(x) >= exact)
        return int((down if mode == "d" or (mode == "z" and exact > 0) else up).view(np.uint32))

    return value


def permuted(a, b):
    octets = [*parts(a, np.uint8), *parts(b, np.uint8)]
    return octets[5] | octets[0] << 8 | (octets[3] >> 7) * 255 << 16 | octets[7] << 24


def real(word):
    """What the kernel's `real` gives: floats of both signs, from fp8's subnormals to beyond its range."""
    return torch.tensor((word % 2001 - 1000) * 2.0 ** (word % 19 - 16))


def narrow(dtype, limit=float("inf")):
    """The bits of `real(a)` as torch rounds it."""
    bits = torch.uint8 if dtype.itemsize == 1 else torch.uint16
    return lambda a, b: real(a).clamp(-limit, limit).to(dtype).view(bits).item()


def half(word):
    return real(word).half()


def bfloat(word):
    return real(word).bfloat16()


def half_below(value):
    near = np.float16(value)
    return int((near if float(near) <= value else np.nextafter(near, np.float16(-np.inf))).view(np.uint16))


# An expression, and its value for the words `a` and `b`.
WORDS = {
    "__dp4a(int(a), int(b), 7)": lambda a, b: parts(a, np.int8) @ parts(b, np.int8) + 7,
    "__dp4a(a, b, 7u)": lambda a, b: parts(a, np.uint8) @ parts(b, np.uint8) + 7,
    "__dp2a_hi(int(a), int(b), 1)": lambda a, b: parts(a, np.int16) @ parts(b, np.int8)[2:] + 1,
    "__hadd(int(a), int(b))": lambda a, b: (parts(a, np.int32) + parts(b, np.int32))[0] >> 1,
    "__urhadd(a, b)": lambda a, b: (a + b + 1) >> 1,
    "(16 - __popc(a)) / 3": lambda a, b: int((16 - a.bit_count()) / 3),
    "__vadd4(a, b)": packed(np.uint8, np.add),
    "__vaddus2(a, b)": packed(np.uint16, np.add, saturate=True),
    "__vsubss4(a, b)": packed(np.int8, np.subtract, saturate=True),
    "__vabsss4(a)": packed(np.int8, lambda a, b: abs(a), saturate=True),
    "__vabs2(a)": packed(np.int16, lambda a, b: abs(a)),
    "__vmaxs2(a, b)": packed(np.int16, np.maximum),
    "__vminu4(a, b)": packed(np.uint8, np.minimum),
    "__vcmpgts4(a, b)": packed(np.int8, lambda a, b: -1 * (a > b)),
    "__vsetleu2(a, b)": packed(np.uint16, lambda a, b: 1 * (a <= b)),
    "__vsadu4(a, b)": lambda a, b: abs(parts(a, np.uint8) - parts(b, np.uint8)).sum(),
    "min(a, 5ll) + max(int(b), 1u)": lambda a, b: min(a, 5) + max(b, 1),
    "__nv_fp8_e4m3(real(a)).__x": narrow(torch.float8_e4m3fn, 448),
    "__nv_fp8_e5m2(real(a)).__x": narrow(torch.float8_e5m2),
    "__nv_fp8x2_e4m3(make_float2(0, real(a))).__x >> 8": narrow(torch.float8_e4m3fn, 448),
    "bits(float(__nv_fp8_e4m3(real(a))))": lambda a, b: (
        real(a).clamp(-448, 448).to(torch.float8_e4m3fn).float().view(torch.int32)
    ),
    "__bfloat16_as_ushort(__float2bfloat16_rn(real(a)))": narrow(torch.bfloat16),
    "__bfloat16_as_ushort(__float2bfloat16_rz(real(a)))": lambda a, b: (
        real(a).view(torch.int32).item() >> 16 & 65535
    ),
    "__half_as_ushort(__int2half_rd(int(a % 60000) - 30000))": lambda a, b: half_below(a % 60000 - 30000),
    "__half2int_rn(__float2half(real(a)))": lambda a, b: half(a).round(),
    "__bfloat162uint_ru(__float2bfloat16(real(a)))": lambda a, b: bfloat(a).ceil().clamp(min=0),
    "__bfloat16_as_ushort(__high2bfloat16(__hmul2(__floats2bfloat162_rn(1, real(a)),"
    " __float2bfloat162_rn(real(b)))))": (lambda a, b: (bfloat(a) * bfloat(b)).view(torch.uint16).item()),
    "__bfloat16_as_ushort(hsqrt(__habs(__float2bfloat16(real(a)))))": lambda a, b: (
        bfloat(a).abs().sqrt().view(torch.int16)
    ),
    "__hgt2_mask(__floats2half2_rn(real(a), 1), __floats2half2_rn(real(b), 0))": lambda a, b: (
        0xFFFF0000 | 0xFFFF * bool(half(a) > half(b))
    ),
    "__hltu(__float2half(NAN), __float2half(1)) + __hlt(__float2bfloat16(NAN), __float2bfloat16(0))": lambda a, b: (
        1
    ),
    "PTX bfe.u32 %0, %1, 5, 9;": lambda a, b: a >> 5 & 511,
    "PTX bfe.s32 %0, %1, 8, 8;": lambda a, b: parts(a, np.int8)[1],
    "PTX bfe.s32 %0, %1, 24, 20;": lambda a, b: parts(a, np.int8)[3],
    "PTX bfi.b32 %0, %1, %2, 28, 8;": lambda a, b: b & 0xFFFFFFF | a << 28,
    "PTX lop3.b32 %0, %1, %2, 0xff00, 0xea;": lambda a, b: a & b | 0xFF00,
    "PTX prmt.b32 %0, %1, %2, 0x7b05;": permuted,
    "PTX xor.b32 %0, %1, %2; shr.u32 %0, %0, 3;": lambda a, b: (a ^ b) >> 3,
    **{
        f"bits(__f{name}_r{mode}(int(a), b % 999 + 1))": rounded(function, mode)
        for name, function in {"add": operator.add, "mul": operator.mul, "div": operator.truediv}.items()
        for mode in "duz"
    },
}


def statement(index, case):
    value = f"r = {case};"
    if case.startswith("PTX "):
        value = f'asm("{case[4:]}" : "=r"(r) : "r"(a), "r"(b));'
    return f'  {value} printf("{index} %u %u\\n", thread, r);\n'


def table(name, values):
    return f"__device__ const unsigned {name}[] = {{{', '.join(f'{value}u' for value in values)}}};\n"


KERNEL = f"""#include <cuda_runtime.h>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
struct Pair {{ int first, second; }};
__device__ unsigned bits(float x) {{ return __builtin_bit_cast(unsigned, x); }}
__device__ float real(unsigned word) {{ return ldexpf(int(word % 2001) - 1000, int(word % 19) - 16); }}
{table("V", V)}{table("A", A)}{table("B", B)}
__global__ void kernel() {{
  int v = V[threadIdx.x], lane = threadIdx.x % warpSize, same;
  unsigned thread = threadIdx.x, a = A[threadIdx.x], b = B[threadIdx.x], r;
  cg::thread_block block = cg::this_thread_block();
  cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
  auto eight = cg::tiled_partition<8>(warp);
  auto alike = cg::labeled_partition(warp, v % 2);
{"".join(statement(index, case) for index, case in enumerate([*LANES, *WORDS]))}}}
int main() {{ kernel<<<1, 64>>>(); }}
"""
PORTED = add_prelude(rewrite(KERNEL, "kernel.cu"), ["forge_any_shfl"])


@pytest.fixture(scope="module")
def results(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wavefront")
    (folder / "port").mkdir()
    unit = File(folder / "kernel.cu", "kernel.cu", "kernel.hip")
    errors = emulation.compile_unit(unit, {"kernel.hip": PORTED}, folder / "port", folder / "kernel.o")
    assert toolchain.run([program("g++"), "kernel.o", emulation.scheduler(folder)], folder)[0] == 0, errors
    status, printed = toolchain.run([folder / "a.out"], folder)
    assert status == 0
    values = np.array(sorted(tuple(map(int, line.split())) for line in printed.splitlines()))[:, 2]
    return dict(zip([*LANES, *WORDS], values.reshape(-1, 64).tolist(), strict=True))


@pytest.mark.parametrize("case", LANES)
def test_each_half_of_a_wavefront_acts_as_a_warp(results, case):
    warps = V[:32], V[32:]
    assert results[case] == [LANES[case](warp, lane) & WORD for warp in warps for lane in range(32)]


@pytest.mark.parametrize("case", WORDS)
def test_an_intrinsic_computes_what_cuda_defines(results, case):
    assert results[case] == [int(WORDS[case](a, b)) & WORD for a, b in zip(A, B, strict=True)]


def test_hipcc_compiles_the_same_kernel(each_hipcc):
    verdict = each_hipcc.check(PORTED)
    assert verdict.compiled, verdict.output


def test_the_emulated_shuffles_are_hips_own(program, tmp_path):
    """HIP 5's source for them is compiled on the emulation's exchange, and must pick the same lanes."""
    theirs = Path(program("hipcc")).parents[1] / "include/hip/amd_detail/amd_warp_functions.h"
    if not theirs.exists() or "__AMDGCN_WAVEFRONT_SIZE;" not in theirs.read_text():
        pytest.skip("needs the headers of HIP 5")
    same = " && ".join(
        f"hip::{f}(t, by, w) == ::{f}(t, by, w)" for f in ("__shfl", "__shfl_up", "__shfl_down", "__shfl_xor")
    )
    text = f"""#define __AMDGCN_WAVEFRONT_SIZE 64
#define __builtin_amdgcn_ds_bpermute(address, value) emulation::from_lane(value, (address) >> 2)
namespace hip {{
#include "{theirs}"
}}
__global__ void k(int* agreed, int by, int w) {{ int t = threadIdx.x; *agreed += {same.replace("&&", "&")}; }}
int main() {{
  int agreed = 0;
  for (int w = 2; w <= 64; w *= 2) for (int by = 0; by < 40; ++by) k<<<1, 64>>>(&agreed, by, w);
  return agreed != 6 * 40 * 64;
}}
"""
    (tmp_path / "port").mkdir()
    errors = emulation.compile_unit(
        File(theirs, "k.cu", "k.hip"), {"k.hip": text}, tmp_path / "port", tmp_path / "k.o"
    )
    assert toolchain.run(["g++", "k.o", emulation.scheduler(tmp_path)], tmp_path)[0] == 0, errors
    assert toolchain.run([tmp_path / "a.out"], tmp_path)[0] == 0
