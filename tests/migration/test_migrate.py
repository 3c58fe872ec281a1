"""Whole migrations: trees, the real compilers, the report, and the views."""

import json
import re
import subprocess

import pytest

from forge_lab.hardware import system
from forge_lab.migration import migrate, migrate_text, rewrite, toolchain
from forge_lab.migration import tree as trees
from forge_lab.migration.toolchain import Compiler, NoCompilerError
from forge_lab.settings import MigrateSettings
from forge_lab.widgets.diff import diff_view, paste_box

KERNEL = "__global__ void k(int* out) { *out = warpSize; }\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def states(report):
    return {file.output: file.state for file in report.files}


def test_the_hard_inputs_compile(cli, fixtures, hipcc, tmp_path):
    report = json.loads(cli("migrate", fixtures / "migration", "--out", tmp_path / "out", "--json"))
    assert [file["state"] for file in report["files"]] == ["unchanged", *["compiles"] * 4]
    portable = "already_portable.py"
    assert (tmp_path / "out" / portable).read_bytes() == (fixtures / "migration" / portable).read_bytes()


def test_a_tree_keeps_its_shape(no_hipcc, tmp_path):
    files = {
        "main.cu": '#include "sub/k.cu"\n',
        "sub/k.cu": b"// caf\xe9\n" + KERNEL.encode(),
        "sub/k.hip": "// taken\n",
        "wide.cu": KERNEL.encode("utf-16"),
        "data.h": b"\0cudaFree",
        "build.sh": "nvcc main.cu sub/k.cu\n",
        ".git/config": "",
    }
    source = write(tmp_path / "src", files)
    (source / "build.sh").chmod(0o755)
    (source / "loop").symlink_to(source)
    (source / "lost").symlink_to(tmp_path / "gone")
    out = source / "out"
    report = migrate(source, out)
    assert states(report) == dict.fromkeys(["data.h", "loop", "lost"], "unchanged") | dict.fromkeys(
        ["main.hip", "sub/k_cu.hip", "sub/k.hip", "wide.hip", "build.sh"], "not checked"
    )
    assert "There is no hipcc" in str(report)
    assert (out / "main.hip").read_text() == '#include "sub/k_cu.hip"\n'
    assert (out / "build.sh").read_text() == "hipcc --offload-arch=gfx942 -std=c++17 main.hip sub/k_cu.hip\n"
    assert (out / "build.sh").stat().st_mode & 0o777 == 0o755
    assert b"// caf\xe9\n" in (out / "sub/k_cu.hip").read_bytes()
    assert "*out = 32" in (out / "wide.hip").read_text()
    assert (out / "data.h").read_bytes() == files["data.h"]
    assert (out / "loop").resolve() == out
    assert (source / "main.cu").read_text() == files["main.cu"]


def test_nothing_is_written_through_a_linked_folder(no_hipcc, tmp_path):
    write(tmp_path, {"src/a.cu": '#include "common/k.cuh"\n', "shared/k.cuh": KERNEL})
    (tmp_path / "src/common").symlink_to(tmp_path / "shared")
    migrate(tmp_path / "src", tmp_path / "out")
    assert (tmp_path / "shared/k.cuh").read_text() == KERNEL
    assert (tmp_path / "out/a.hip").read_text() == '#include "_outside/shared/k.cuh"\n'
    assert "*out = 32" in (tmp_path / "out/_outside/shared/k.cuh").read_text()


def test_a_program_takes_its_own_arm_for_rocm(hipcc):
    text = "#ifdef USE_ROCM\n#include <hip/hip_runtime.h>\n#else\n#include <cuda_runtime.h>\n#endif\n"
    [file] = migrate_text(text + KERNEL).files
    assert file.compiled and text in file.after


def test_mistakes_get_one_message(cli, tmp_path):
    source = write(tmp_path / "src", {"a.cu": KERNEL})
    assert "not an empty folder" in cli("migrate", source / "a.cu", "--out", source, status=1)
    assert "not a file or a folder" in cli("migrate", tmp_path / "no", "--out", tmp_path / "out", status=1)
    assert "such as gfx90a" in cli("migrate", source, "--out", tmp_path / "out", "--arch", "sm_80", status=1)
    assert "forge-lab tune" in cli("migrate", source, "--out", tmp_path / "out", "--adapter", "no", status=1)
    assert not (tmp_path / "out").exists()


def test_an_architecture_that_the_compiler_lacks_is_not_a_failure(program):
    program("hipcc")
    with pytest.raises(NoCompilerError, match="cannot compile for gfx999"):
        Compiler.find("gfx999")
    assert states(migrate_text(KERNEL, arch="gfx999")) == {"input.hip": "not checked"}


def test_a_file_brings_its_headers_whatever_its_name(hipcc, tmp_path):
    name = "a b;$(c) 'd'"
    files = {
        f"app/{name}.cu": '#include "../common/vote.h"\n__global__ void k(int* a) { *a = vote() + __all(1); }\n',
        "common/vote.h": "#pragma once\n__device__ int vote() { return __ballot_sync(~0u, clock()); }\n",
    }
    report = migrate(write(tmp_path, files) / f"app/{name}.cu", tmp_path / "out")
    assert states(report) == dict.fromkeys([f"{name}.hip", "_outside/common/vote.h"], "needs review")
    [clock] = report.files[1].diagnostics
    assert clock.source_line == 2 and "clock()" in report.files[1].after.split("\n")[clock.line - 1]


def test_what_nvcc_tolerates_is_mended(each_hipcc):
    [file] = migrate_text(
        """#include <cuda_bf16.h>
#include <math_constants.h>
__device__ float atomicMax(float* a, float v) { return __int_as_float(atomicMax((int*)a, __float_as_int(v))); }
__device__ void operator/=(float2& a, float b) { a.x /= b; }
__global__ void k(nv_bfloat16* b, half2* h, float2* v, double4* d, long long* w, unsigned short* s, size_t n) {
  register int sizes[] = {n};
  auto i = threadIdx.x;
  float4 sum = {0};
  int2 sums[4] = {0};
  #pragma unroll
  uint3 place = blockIdx;
  printf("%u", blockIdx.x);
  v[i *= 2] /= 2.0f, atomicMax(&v->x, min(CUDART_PI_F, 1.0));
  atomicAdd(b, __hmax(b[1], b[2] * b[3])), h[0] = __shfl_xor_sync(~0u, h[0], 1);
  d[0] = __ldg(d + 1), __stcs(d, __ldcg(d)), atomicMin(w, 1ll), atomicCAS(s, s[1], s[2]), __nanosleep(__isShared(d));
}
main(int count, char**) { int zeros[count] = {0}; }
float f(cudaError_t e, cudaDeviceProp p) {
  switch (e) {
    case cudaErrorInvalidPc: return p.deviceOverlap;
    default: return rsqrtf(2);
  }
}
"""
    ).files
    assert file.compiled, file.diagnostics


def test_a_programs_own_types_and_operators_compile(each_hipcc):
    [file] = migrate_text(
        """#include <cuComplex.h>
#include <cuda_fp16.h>
typedef float4 Row;
using Wide = cuDoubleComplex;
struct __builtin_align__(8) Sum { int n = 0; };
__device__ cuFloatComplex operator*(cuFloatComplex a, cuFloatComplex b) { return cuCmulf(a, b); }
__device__ Wide operator+(const Wide& a, const Wide& b) { return make_cuDoubleComplex(a.x + b.x, 0); }
__device__ void operator+=(Wide& a, Wide b) { a = a + b; }
__device__ Row operator*(Row a, Row b) { return b; }
__device__ void operator+=(Row& a, const Row& b) { a.x += b.x; }
template <class T> __global__ void k(cuComplex* c, Wide* w, Row* r, half* h) {
  __shared__ T sums[4][2], last;
  static __shared__ dim3 size;
  static_assert(sizeof sums == 64 && alignof(decltype(last)) == 8);
  c[0] = c[1] * c[2], w[0] += w[1] + w[2], r[0] += r[1] * r[2];
  h[sums[1][1].n + last.n + size.x] = __double2half(saturate(r->x));
}
void f(CUfunction g, CUstream s, int n) {
  k<Sum><<<{n, 2}, 32>>>(0, 0, 0, 0);
  cuStreamCreate(&s, 0), cuFuncGetAttribute(&n, CU_FUNC_ATTRIBUTE_NUM_REGS, g);
}
"""
    ).files
    assert file.state == "compiles", file.diagnostics


def test_declarations_come_to_agree_on_where_a_function_runs(hipcc, tmp_path):
    header = """struct Body { float4 at; __device__ Body* next(int); int size(void); };
struct Tally { int next(int); };
template <class T> struct Box { __host__ __device__ Box(T); T held; };
int twice(int);
__global__ void k(Body*);
"""
    source = """#include "a.cuh"
Body* Body::next(int n) { return this + n + threadIdx.x; }
__host__ __device__ int Body::size() { return 1; }
int Tally::next(int n) { return n; }
template <class T> Box<T>::Box(T v) : held(v) {}
__host__ __device__ int twice(int n) { return 2 * n; }
void k(Body* b) {
  Body none = {0};
  b->next(twice(Box<int>(b->size()).held))[0] = none;
  b->at = {0.f};
}
int main() { k<<<twice(Tally().next(1)), 1>>>(0); }
"""
    write(tmp_path / "in", {"a.cuh": header, "a.cu": source})
    report = migrate(tmp_path / "in", tmp_path / "out")
    assert [file.state for file in report.files] == ["compiles"] * 2, str(report)
    assert "struct Tally { int next(int); };" in (tmp_path / "out/a.cuh").read_text()


def test_what_cannot_be_ported_fails_whole(cli, hipcc, tmp_path):
    kept = 'asm("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(0), "l"(a));'
    source = write(tmp_path / "src", {"a.cu": f"__global__ void k(int* a) {{\n  {kept}\n}}\n"})
    report = migrate(source, tmp_path / "out")
    assert states(report) == {"a.hip": "failed"} and kept in report.files[0].after
    assert {(d.severity, d.line, d.source_line) for d in report.files[0].diagnostics} == {
        ("review", 3, 2),
        ("error", 3, 2),
    }
    cli("migrate", source, "--out", tmp_path / "again", status=1)


def test_a_missing_library_is_named(hipcc):
    include = "#include <thrust/not_installed.h>\n"
    report = migrate_text(include + "thrust::thing t;\n")
    assert states(report) == {"input.hip": "not checked"}
    assert "thrust/not_installed.h is not installed" in str(report)
    assert states(migrate_text(include + KERNEL)) == {"input.hip": "compiles"}


def test_a_missing_library_hides_no_error_in_a_kernel(hipcc):
    text = "#include <thrust/not_installed.h>\nthrust::thing t;\n__global__ void k(int* a) { *a = __unknown(a); }\n"
    [file] = migrate_text(text).files
    assert file.state == "failed"
    assert [d.source_line for d in file.diagnostics if d.severity == "error"] == [3]


def test_a_pytorch_extension_says_what_it_needs(cli, hipcc, tree, tmp_path):
    source = tree(
        {"a.cu": f"#include <torch/extension.h>\n#include <c10/cuda/CUDAGuard.h>\n{KERNEL}torch::Tensor t;"}
    )
    printed = cli("migrate", source, "--out", tmp_path / "out")
    assert "PyTorch for ROCm" in printed and printed.endswith("Nothing could be checked.\n")
    cli("migrate", source, "--out", tmp_path / "strict", "--strict", status=1)


def test_a_file_too_large_to_port_needs_review(no_hipcc, tree, tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "_LARGEST", 20)
    report = migrate(tree({"a.cu": KERNEL, "b.h": KERNEL}), tmp_path / "out")
    assert states(report) == {"a.hip": "needs review", "b.h": "needs review"}


def test_the_saved_report_opens_with_the_causes(no_hipcc, tree, tmp_path):
    ptx = '__device__ void f() {{ asm("{}.sync.aligned;"); }}\n'
    source = tree({"a.cu": ptx.format("mma"), "b.cu": ptx.format("wgmma"), "migration_report.txt": "mine"})
    report = migrate(source, tmp_path / "out")
    assert (tmp_path / "out/migration_report.txt").read_text() == "mine"
    title, first, *_ = saved = (tmp_path / "out/migration_report_new.txt").read_text().splitlines()
    assert title == "Summary by cause" and re.fullmatch(
        r" +2 review: Inline PTX .* \(a.hip:2, b.hip:2\)", first
    )
    assert saved[-1] == report.summary() and not report.succeeded(strict=True)


@pytest.mark.parametrize(("argument", "used"), [("auto", "gfx1100"), ("gfx90a", "gfx90a")])
def test_the_settings_choose_the_architecture_unless_the_argument_does(no_hipcc, argument, used):
    report = migrate_text("nvcc a.cu\n", "a.sh", argument, settings=MigrateSettings(arch="gfx1100"))
    assert report.arch == used and f"--offload-arch={used}" in report.files[0].after


def test_the_architecture_is_the_gpus_or_the_compilers(each_hipcc, monkeypatch, tmp_path):
    assert toolchain.choose_arch("auto") == each_hipcc.arch
    gpus = tuple(system.AmdGpu(gfx, 1, 64, 0) for gfx in ("gfx1036", "gfx950"))
    monkeypatch.setattr(system, "read_system", lambda: system.System(gpus))
    monkeypatch.setattr(toolchain, "KFD", tmp_path)
    assert toolchain.choose_arch("auto") == "gfx950"


def test_the_device_computes_as_cuda_does(each_hipcc, tmp_path):
    """Read from the assembly: the constants that `min` gives, and that no `_rn` operation is fused."""
    text = """#include <cuda_fp16.h>
__global__ void k(float* x, half* h, long long* out) {
  const int none = -1;
  const unsigned limit = 12345;
  out[0] = min(none, limit) / 2 * 2;
  x[3] = __fadd_rn(__fmul_rn(x[0], x[1]), x[2]), h[3] = __hadd_rn(__hmul_rn(h[0], h[1]), h[2]);
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(x[4]), "f"(x[5]));
  x[7] = product + x[6];
}
"""
    (tmp_path / "k.hip").write_text(rewrite(text, "k.cu"))
    command = [
        each_hipcc.program,
        f"--offload-arch={each_hipcc.arch}",
        "-S",
        "--cuda-device-only",
        "k.hip",
        "-o",
        "k.s",
    ]
    subprocess.run(["env", "HIP_PLATFORM=amd", *command], cwd=tmp_path, check=True)
    assembly = (tmp_path / "k.s").read_text()
    assert (
        hex(12344) in assembly
        and "mul_f32" in assembly
        and not re.search(r"v_(?:pk_)?(?:fma|mac|mad_f)", assembly)
    )


def test_the_views_show_text_as_text(no_hipcc):
    html = diff_view(
        "same\n" * 30 + "a <b> cudaFree\n", "same\n" * 30 + "a <b> hipFree\n", ("<i>", "new")
    ).data
    assert "<b>" not in html and "<i>" not in html
    assert ">hipFree</span>" in html and "24 unchanged lines" in html
    _, controls, view = paste_box("// <script>\ncudaFree(p);").children
    name, button, *_ = controls.children
    button.click()
    assert "hipFree" in view.value and "not checked" in view.value and "<script>" not in view.value
    name.value = "../<b>.cu"
    button.click()
    assert "&lt;b&gt;.cu" in view.value and "without a folder" in view.value
