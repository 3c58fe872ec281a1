"""The rules, without a compiler."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forge_lab.migration import hipify, review, rewrite


def body(statements, name="a.cu"):
    """`statements` as they come out of a kernel."""
    ported = rewrite(f"#include <cuda_runtime.h>\n__global__ void k() {{ {statements} }}\n", name)
    return ported.rpartition("__global__ void k() { ")[2].removesuffix(" }\n")


@pytest.mark.parametrize(
    ("cuda", "hip"),
    [
        ("v = __shfl_down_sync(m, f<1, 2>(v), d);", "v = __shfl_down(f<1, 2>(v), d, 32);"),
        ("v = __shfl_xor_sync(m /* all */, v, 1, 16);", "v = __shfl_xor(/* all */v, 1, 16);"),
        ("return __shfl_sync(m, v, a < b);", "return __shfl(v, (a < b) & 31, 32);"),
        ("n = p[i]->warpSize * warpSize;", "n = 32 * 32;"),
        ("{ int warpSize = 4; f(warpSize); } g(warpSize);", "{ int warpSize = 4; f(warpSize); } g(32);"),
        ('printf("%d", p.warpSize);', 'printf("%d", p.warpSize);'),
        ("k << <1, f<g<2> >()>> > (a);", "k <<<1, f<g<2> >()>>> (a);"),
        (
            "cudaEventCreate(&e, cudaEventDisableTiming);",
            "hipEventCreateWithFlags(&e, hipEventDisableTiming);",
        ),
        ("cudaFuncSetCacheConfig(k<1, 2>, c);", "hipFuncSetCacheConfig((const void*)k<1, 2>, c);"),
        (
            "float3 v{1.f}; int2 w = {v}; int2 z[2] = {0};",
            "float3 v{1.f, 0, 0}; int2 w = {v}; int2 z[2] = {};",
        ),
        ("cuFloatComplex z = make_cuComplex(1, 2);", "hipFloatComplex z = make_hipComplex(1, 2);"),
        ("k<<<{n, 2}, 32>>>(a);", "k<<<dim3(n, 2), 32>>>(a);"),
        ("typedef float4 vec; vec v{1};", "typedef float4 vec; vec v{1, 0, 0, 0};"),
        ("float3 v = {.x = a, .y = .5};", "float3 v = {a, .5, 0};"),
        ("y += 32 - 2 * __popc(a ^ b);", "y += 32 - 2 * (int)__popc(a ^ b);"),
        ('asm volatile("bar.warp.sync %0;" ::"r"(m));', "forge_syncwarp((unsigned)m);"),
        ("cuMemsetD32(p, 1, n); cuCtxSynchronize();", "hipMemsetD32(p, 1, n); hipDeviceSynchronize();"),
        ("cudaStreamWaitEvent(s, e);", "hipStreamWaitEvent(s, e, 0);"),
        ("cub::BlockReduce<int, 4> r; cuCdiv(a, b);", "hipcub::BlockReduce<int, 4> r; hipCdiv(a, b);"),
        ('asm volatile("membar.sys;" ::: "memory");', "__threadfence_system();"),
        ('asm("ld.global.cg.f32 %0, [%1];" : "=f"(x) : "l"(p + 1));', "x = ((volatile float*)(p + 1))[0];"),
        ("x = 1'000 + cudaSuccess + '\"' + cudaSuccess;", "x = 1'000 + hipSuccess + '\"' + hipSuccess;"),
    ],
)
def test_a_statement_is_ported(cuda, hip):
    assert body(cuda) == hip


@pytest.mark.parametrize(
    "kept",
    [
        '/* cudaMalloc warpSize */ puts("cudaFree \\" __shfl_sync(m, v, 0)");',
        'puts(R"x(cudaFree " )" cudaFree)x");',
        "int MAJOR_VERSION = USE_CUDA, cudaStreamCount = std::max(1, 2); HIP_CHECK(cudaStreamCount);",
        "int first = __ffs(m) - 1; n += __popc(m - 1); float2 v = {.y = 1};",
        "int a = 1, warpSize = 8; f(warpSize);",
        "\n#ifdef __HIPCC__\nhipFree(p);\n#else\ncudaFree(p);\n#endif\n",
        'asm volatile("" ::: "memory"); asm("rdtsc" : "=a"(low));',
        "\n#ifdef USE_ROCM\nf(warpSize);\n#else\ncudaFree(p);\n#endif\n",
    ],
)
def test_what_is_not_cuda_stays(kept):
    assert body(kept) == kept


def test_hipify_alone_is_the_real_one():
    assert hipify('cudaFree(p); puts(" cudaFree ");') == 'hipFree(p); puts(" hipFree ");'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.cpp", "#include <vector>\nint warpSize = max(1.0, 2);\n"),
        ("a.cu", "int twice(int x) { return 2 * x; }\n"),
        (
            "a.hip",
            "#include <hip/hip_runtime.h>\n__device__ int f(int v) { return __shfl_down(v, warpSize / 2); }",
        ),
        (
            "a.py",
            'import torch\nprint("nvidia-smi", torch.version.cuda, torch.ones(1, device="cuda").cuda())\n',
        ),
        ("a.py", "ok = torch.version.cuda is not None or torch.version.hip is not None\n"),
        ("a.sh", 'CUDA_VISIBLE_DEVICES=0 python a.py  # nvcc a.cu\necho "run nvidia-smi; nvcc"\n'),
        ("a.sh", "gzip -dc a.gz | tr -dc a-z\nx=$(xz -dc a)\ncc -arch $A a.c && usermod -G video me\n"),
        ("a.sh", "srun --gpus=all a\npython a.py \\\n  --gpus all --threads 4\n"),
        ("Makefile", "all:\n\tcc -arch x86_64 a.c\n"),
        ("notes.md", "Call cudaMalloc, and build with nvcc a.cu\n"),
    ],
)
def test_portable_code_is_left_alone(name, text):
    assert (rewrite(text, name), review(text, name)) == (text, [])


@pytest.mark.parametrize(
    ("name", "cuda", "rocm"),
    [
        ("a.py", "assert torch.version.cuda, 'é'", "assert (torch.version.cuda or torch.version.hip), 'é'"),
        ("a.py", "os.environ['TORCH_CUDA_ARCH_LIST'] = '8.0'", "os.environ['PYTORCH_ROCM_ARCH'] = 'gfx942'"),
        ("a.py", "cpp_extension.load('é', ['k.cu'])", "cpp_extension.load('é', ['k.hip'])"),
        (
            "a.py",
            "assert pose.hip, bool(torch.version.cuda)",
            "assert pose.hip, bool((torch.version.cuda or torch.version.hip))",
        ),
        (
            "a.sh",
            "which nvidia-smi && nvcc \\\n -dc a.cu",
            "which amd-smi && hipcc --offload-arch=gfx942 -std=c++17 \\\n -fgpu-rdc -c a.hip",
        ),
        ("Makefile", "F = -dc\n.cu.o:\n\t$(CC) -dc $<", "F = -fgpu-rdc -c\n.hip.o:\n\t$(CC) -fgpu-rdc -c $<"),
        ("a.sh", 'export TORCH_CUDA_ARCH_LIST="8.0;9.0" # x', 'export PYTORCH_ROCM_ARCH="gfx942" # x'),
        (
            "a.sh",
            "docker run --gpus all nvidia/cuda:12.4.1-devel nvidia-smi",
            "docker run --device=/dev/kfd --device=/dev/dri --group-add video rocm/pytorch:latest amd-smi monitor",
        ),
        (
            "Makefile",
            "NVCC = nvcc -gencode arch=compute_80,code=sm_80 -arch=sm_90 -Xcompiler -fPIC,-Wall\n%.o: %.cu a.cuh",
            "NVCC = hipcc -std=c++17 --offload-arch=gfx942 -fPIC -Wall\n%.o: %.hip a.cuh",
        ),
        (
            "Makefile",
            'A = -gencode arch=compute_70,code=\\"sm_70,compute_70\\" -O3',
            "A = --offload-arch=gfx942 -O3",
        ),
        ("Makefile", "LIBS = -L/usr/local/cuda/lib64 -lcublas", "LIBS = -L/opt/rocm/lib -lhipblas"),
        (
            "requirements.txt",
            "-i https://download.pytorch.org/whl/cu124\ntorch==2.8.0+cu124\nnvidia-cublas-cu12==1",
            "-i https://download.pytorch.org/whl/rocm6.4\ntorch==2.8.0\n# Not needed on ROCm: nvidia-cublas-cu12==1",
        ),
    ],
)
def test_other_files_are_ported(name, cuda, rocm):
    assert rewrite(cuda, name, "gfx942") == rocm


@pytest.mark.parametrize(
    ("name", "line", "reason"),
    [
        ("a.cu", 'void f() { asm("cp.async.wait_all;"); }', "PTX"),
        ("a.cu", 'void f() { asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(real)); }', "PTX"),
        ("a.cu", "#include <mma.h>", "64 lanes"),
        ("a.cu", "__global__ void k() { k<<<1, 1>>>(); }", "cannot launch"),
        ("a.cu", "__device__ void f() { while (atomicCAS(lock, 0, 1) != 0); }", "for ever"),
        ("a.cu", "__device__ float f() { return tex2D<float>(t, 0, 0); }", "no texture units"),
        ("a.cu", "__device__ void f() { while (!ready[0]) {} do g(); while (i--); }", "for ever"),
        ("a.cu", "__device__ void f() { do { old = atomicExch(lock, 1); } while (old); }", "for ever"),
        ("a.cu", "__device__ void f() { for (;;) { if (!atomicCAS(lock, 0, 1)) break; } }", "for ever"),
        (
            "a.cu",
            "__global__ void k() { int w = threadIdx.x / 32; if (w) __syncthreads(); else __syncthreads(); }",
            "in turn",
        ),
        (
            "a.cu",
            "__device__ void f() { __syncthreads(); } __device__ void g(int tid) { if (tid) { f(); return; } f(); }",
            "in turn",
        ),
        (
            "a.cu",
            '__global__ void k() { switch (threadIdx.y) { case 0: asm("bar.sync 0;"); default: __syncthreads(); } }',
            "in turn",
        ),
        ("a.cu", "__device__ int f(int v) { return __reduce_add_sync(0xffffu, v); }", "leaves out lanes"),
        (
            "a.cu",
            "const unsigned m = (1 << 8) - 1; __device__ void f(int lane) { if (lane < 16) __syncwarp(m); }",
            "leaves out lanes",
        ),
        ("a.sh", "wget https://example.org/a.cu", "fetched"),
        ("a.sh", "cmake -DCMAKE_CUDA_ARCHITECTURES=80 ..", "CMAKE_HIP_ARCHITECTURES"),
        ("a.py", "subprocess.run(['nvcc', '-arch', 'sm_80'])", "--offload-arch"),
        ("a.cu", "typedef cub::WarpReduce<int> Sum;", "64 lanes"),
        ("a.cu", "int v = __shfl_sync(masks[i++], v, 0);", "side effect"),
        ("a.hip", "unsigned votes = __ballot(p);", "only 32 are kept"),
        ("a.hip", "void f() { for (int d = 16; d; d /= 2) v += __shfl_down(v, d); }", "all 64 lanes"),
        ("a.py", "import pynvml", "amdsmi"),
        ("a.py", "major = torch.version.cuda.split('.')[0]", "None on ROCm"),
        ("a.py", "run(['nvidia-smi', '-q'])", "other options"),
        ("a.sh", "nvidia-smi --query-gpu=name --format=csv", "other options"),
        ("compose.yaml", "  gpus: all", "/dev/kfd"),
    ],
)
def test_what_is_not_preserved_is_flagged_at_its_line(name, line, reason):
    [finding] = review(f"\n\n{line}\n", name, "gfx942")
    assert finding.line == 3 and reason in finding.reason


@pytest.mark.parametrize(
    "statements",
    [
        "if (blockIdx.x) __syncthreads(); else __syncthreads();",
        "__syncthreads(); if (threadIdx.x < n) { __syncthreads(); f(); __syncthreads(); }",
        "for (int d = 64; d; d /= 2) { if (threadIdx.x < d) f(); __syncthreads(); } __syncthreads();",
        "if (threadIdx.x < 16) v = __shfl_sync(0xffff, v, 0); v = __any_sync(m, v) + __all_sync(0xFFFFFFFFu, v);",
    ],
)
def test_lanes_that_agree_need_no_review(statements):
    assert review(f"__global__ void k() {{ {statements} }}", "a.cu") == []


@pytest.mark.parametrize(
    ("size", "flagged"), [("#define WAVE 64", True), ("const int wave = warpSize;", True), ("", False)]
)
def test_an_arm_for_rocm_with_64_lanes_needs_review(size, flagged):
    text = (
        f"#ifdef USE_ROCM\n{size}\n#endif\n__device__ int f(int v) {{ return __shfl_down_sync(~0u, v, 1); }}"
    )
    assert [finding.line for finding in review(text, "a.cu")] == [4] * flagged


@pytest.mark.parametrize(
    ("before", "statements", "reason"),
    [
        ('#define BAR() asm("bar.sync 0;")', "if (threadIdx.x < 32) BAR(); else BAR();", "in turn"),
        (
            "__device__ int warp() { return threadIdx.x / 32; }",
            "if (warp()) __syncthreads(); __syncthreads();",
            "in turn",
        ),
        ("", "auto g = cg::this_thread_block(); if (g.thread_rank()) g.sync(); else g.sync();", "in turn"),
        ("constexpr int N{16};", "v = __ballot_sync((1u << N) - 1, v);", "leaves out lanes"),
        ("__device__ int f(unsigned m) { return __any_sync(m, 1); }", "f(~0u >> 16);", "leaves out lanes"),
        ("#ifdef USE_ROCM\n#define SHFL(v) __shfl_xor(v, 1)\n#endif", "v = SHFL(v) % warpSize;", "64 lanes"),
    ],
)
def test_a_hazard_is_seen_through_macros_and_helpers(before, statements, reason):
    [finding] = review(f"{before}\n__global__ void k() {{ {statements} }}", "a.cu")
    assert reason in finding.reason


def test_a_programs_arm_for_rocm_is_switched_on():
    text = (
        "__global__ void k(int* a) {\n#if defined(USE_HIP)\n*a = 1;\n#elif __CUDA_ARCH__\n*a = 2;\n#endif\n}"
    )
    assert "#define USE_HIP 1" in rewrite(text, "a.cu")


@pytest.mark.parametrize(("rest", "capability"), [("#endif", 800), ("#else\nslow();\n#endif", 700)])
def test_a_guard_never_empties_a_kernel(rest, capability):
    assert f"(__HIP_DEVICE_COMPILE__ * {capability}) >= 800" in body(
        f"\n#if __CUDA_ARCH__ >= 800\nf();\n{rest}\n"
    )


def test_windows_text_keeps_its_mark_and_line_endings():
    text = "// Sums.\n\n#define SUM(v) __shfl_down_sync(~0u, \\\n  v, 1)\n__device__ void f() { __syncwarp(); }\n"
    ported = rewrite(text, "a.cu")
    assert rewrite("\ufeff" + text.replace("\n", "\r\n"), "a.cu") == "\ufeff" + ported.replace("\n", "\r\n")
    assert (
        ported.startswith("// Sums.\n#include <hip/hip_runtime.h>\n")
        and "__shfl_down(\\\n  v, 1, 32)" in ported
    )


def test_a_member_called_warp_size_is_not_the_devices():
    text = "struct Plan { int warpSize; };\nint f(Plan a, cudaDeviceProp& p) { return a.warpSize * p.warpSize; }\n"
    assert "return a.warpSize * 32;" in rewrite(text, "a.cu")


def test_a_programs_own_lane_id_does_not_call_itself():
    own = '__device__ int __lane_id() { int n; asm("mov.u32 %0, %%laneid;" : "=r"(n)); return n; }\n'
    ported = rewrite(own + "__global__ void k(int* a) { *a = __lane_id(); }\n", "a.cu")
    assert "int own_lane_id() { int n; n = (unsigned)(__lane_id() & 31);" in ported
    assert "*a = own_lane_id();" in ported


def test_porting_again_changes_nothing():
    ported = rewrite(
        "__global__ void k(float* a) { *a = 1 - __popc(__ballot_sync(~0u, __hadd(1, 2))); }\n", "a.cu"
    )
    assert rewrite(ported, "a.hip") == ported


def test_a_banner_of_slashes_is_one_comment():
    banner = "/" * 100 + "\n"
    assert rewrite(banner + "__global__ void k() {}", "a.cu").endswith(banner + "__global__ void k() {}")


PIECES = [
    "__shfl_sync(",
    "__ballot(",
    "asm(",
    '"mov.u32 %0, %1;"',
    "warpSize",
    "p.",
    "cudaFree",
    "min(",
    "int ",
]
PIECES += [
    "#if __CUDA_ARCH__",
    "#else",
    "#endif",
    "#include <",
    "__global__ ",
    "/*",
    "*/",
    "<<<",
    *"(){},:;\"'\\\n ",
]


@given(st.lists(st.sampled_from(PIECES), max_size=30), st.sampled_from(["a.cu", "a.h", "a.py", "Makefile"]))
def test_broken_code_loses_no_line(pieces, name):
    text = "".join(pieces)
    assert rewrite(text, name).count("\n") >= text.count("\n")
