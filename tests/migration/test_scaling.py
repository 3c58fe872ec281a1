"""The work of a port grows in proportion to the file. It is counted, not timed."""

# ruff: noqa: E501
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from forge_lab.migration import diff, migrate, review
from forge_lab.migration.repair import rejection_reason
from forge_lab.migration.report import Diagnostic
from forge_lab.migration.rules.code import Code
from forge_lab.migration.rules.cuda.error_fixes import fix_errors
from forge_lab.migration.toolchain import Verdict
from forge_lab.widgets.diff import report_view

KERNEL = "__global__ void k(int* a) {\n", "}\n"
# A file's name, its start, the part that is repeated with @ as its number and ~@ as the one before, and its end.
SHAPES = {
    "kernels": ("k.cu", "", "__global__ void k@(int* a) {\n  int v = __shfl_down_sync(~0u, *a, 1);\n  if (threadIdx.x < 3) { __syncthreads(); }\n  *a = min(v, 2);\n}\n", ""),
    "barriers": ("k.cu", "", "__device__ void f@(int t) {\n  f~@(threadIdx.x);\n  if (t) __syncthreads();\n  __syncthreads();\n}\n", ""),
    "overloads": ("k.cu", "", "__device__ int f(T@ t, unsigned m) { __syncthreads(); __syncthreads();\n  return f(t.x, 3) + __any_sync(m, t); }\n", ""),
    "one kernel": ("k.cu", KERNEL[0] + "int v0 = threadIdx.x;\n", "  int v@ = v~@ + 1; unsigned m@ = 0xff;\n  for (;;) { __syncthreads(); }\n  if (v@ < 8) { a[@] = __shfl_sync(m@, min(v@, 1), 0); }\n", KERNEL[1]),
    "else if": ("k.cu", KERNEL[0] + "__syncthreads(); __syncthreads();\n", "  if (threadIdx.x == @) a[0] = __popc(@) - 1; else\n", ";}\n"),
    "launches": ("k.cu", "int main() {\n", "  k@<< <{1, 2}, 32>> >(a);\n  cudaMalloc(&a, p.warpSize + p.sharedMemPerBlockOptin);\n  while (*a);\n", "}\n"),
    "ptx": ("k.cu", KERNEL[0], '  asm("add.s32 %0, %1, @;" : "=r"(a[0]) : "r"(a[1]));\n  asm("wgmma.sync.aligned @;");\n', KERNEL[1]),
    "macros": ("k.cu", "", "#define M@(x) __shfl_sync(0xf, M~@(x), 0); __syncthreads()\ntypedef float4 V@;\nV@ v@ = {1};\n", ""),
    "one macro": ("k.cu", "#define ALL \\\n", "  cudaFree(p@); __ldg(p@); \\\n", "\n"),
    "launch macros": ("k.cu", "", "#define L@ k@<<<1, 2>>>\n#define W@ while (x) a\n", ""),
    "long name": ("k.cu", KERNEL[0] + "int ", "abcdef@ghijklmnop", " = __any(1);}\n"),
    "guards": ("k.cu", "", "#if __CUDA_ARCH__ > @ && CUDA_VERSION\nint a@;\n#endif\n#ifdef USE_ROCM\nint b@;\n#else\nint c@;\n#endif\n", ""),
    "scopes": ("k.cu", "", "__device__ int f@(int a) { int warpSize = 32; half h; return __hadd(h, a) + warpSize; }\n", ""),
    "comment": ("k.cu", KERNEL[0] + "do { /*\n", " line @ of a long comment\n", "*/ a++; } while (*a); }\n"),
    "table": ("k.cu", "__constant__ int t[] = {\n", "  1 << @, A@ < 3, cudaSuccess,\n", "};\n"),
    "one line": ("k.cu", KERNEL[0], "cudaFree(a); a[@] = __ballot_sync(3, warpSize); ", KERNEL[1]),
    "one statement": ("k.cu", KERNEL[0] + "a[0] = 1", " - __popc(a[@]) + p.warpSize", ";}\n"),
    "same lines": ("k.cu", KERNEL[0], "  cudaFree(a);\n  a++;\n  __syncwarp(3);\n", KERNEL[1]),
    "hip": ("k.hip", "", "__global__ void k@(int* a) { int b = __ballot(*a % 32); *a = __shfl(b, 1); }\n", ""),
    "cmake": ("CMakeLists.txt", "project(p CUDA)\n", 'find_package(CUDA)\nadd_executable(t@ k@.cu)\ntarget_link_libraries(t@ cublas ${CUDA_X@})\nset(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} -DA@")\n', ""),
    "cmake list": ("CMakeLists.txt", "add_executable(t\n", "  k@.cu -DA@ ${CUDA_X@}\n", ")\n"),
    "make": ("Makefile", "", "N@ = $(X) nvcc\nS += k@.cu\nT := $(T) k@.o\nk@.o: k@.cu\n\t$(N@) -arch=sm_80 -c $<\n", ""),
    "make list": ("Makefile", "all:\n\tnvcc \\\n", "\t  -G -DFLAGS@ source@.cu \\\n", "\n"),
    "shell": ("a.sh", "", "V@=$(a)$(b)\nnvcc -arch=sm_80 $V@ k@.cu\nnvidia-smi -q\n", ""),
    "shell line": ("a.sh", "", "gzip -dc f@ && nvcc -G k@.cu && docker run x; ", "\n"),
    "shell word": ("a.sh", "nvcc k.cu\nX=", "QUJD@QUJDQUJDQUJD", " run\n"),
    "shell values": ("a.sh", "nvcc k.cu\n", "a@=1;", "\n"),
    "shell calls": ("a.sh", "nvcc k.cu\nX=", "$(a@)", " run\n"),
    "python": ("a.py", "", "if torch.version.cuda:\n    os.system('nvcc k@.cu')\n", ""),
    "python list": ("setup.py", "import cpp_extension\nExtension([", "'-lineinfo', '-DA@', 'k@.cu', torch.version.cuda, ", "].copy())\n"),
    "requirements": ("requirements.txt", "", "nvidia-cublas-cu@\ntorch==2.@+cu121\n", ""),
}  # fmt: skip


def generate(shape, count):
    """Return the name and the text of a file of `count` parts."""
    name, start, part, end = SHAPES[shape]
    parts = (part.replace("~@", str(n)).replace("@", str(n + 1)) for n in range(count))
    return name, start + "".join(parts) + end


def port(name, text):
    with TemporaryDirectory() as folder:
        (source := Path(folder, "in")).mkdir()
        (source / "other.cu").write_text("int other;\n")
        (source / name).write_text(text)
        report_view(migrate(source, Path(folder, "out"), "gfx90a"))


@pytest.fixture
def growth(monkeypatch):
    """Returns by what factor the steps of Python, or the characters searched, grow from `job(30)` to `job(90)`."""
    work, find = [0, 0], Code.find

    def counted_find(code, pattern, span=None):
        work[1] += span[1] - span[0] if span else len(code.mask)
        return find(code, pattern, span)

    def step(frame, *_):
        if (module := frame.f_globals.get("__name__", "")) == "re":
            work[1] += len(frame.f_locals.get("string", ""))
        if not module.startswith(("forge_lab", "difflib", "shlex", "ast")):
            return None  # the steps of `re` depend on what earlier tests left in its cache
        work[0] += 1
        return step

    def measure(job, count):
        work[:], tracer = [1, 1], sys.gettrace()
        sys.settrace(step)
        try:
            job(count)
        finally:
            sys.settrace(tracer)
        return list(work)

    def factor(job):
        job(2)  # fills the caches
        return max(large / small for small, large in zip(measure(job, 30), measure(job, 90), strict=True))

    monkeypatch.setattr(Code, "find", counted_find)
    monkeypatch.setattr(diff, "_SHORT", 5)
    for module in ("code", "builds.commands"):  # so that small files reach these bounds
        monkeypatch.setattr(f"forge_lab.migration.rules.{module}._REACH", 50)
    return factor


@pytest.mark.parametrize("shape", SHAPES)
def test_three_times_the_file_is_three_times_the_work(growth, no_hipcc, shape):
    assert growth(lambda count: port(*generate(shape, count))) < 3.4


def test_so_it_is_for_the_compilers_errors_and_a_models_patch(growth):
    def job(count):
        row = "__device__ void f@(); void f@() { __shared__ T t; uint3 i = threadIdx; cudaNew@(); }\n"
        text = "".join(row.replace("@", str(line)) for line in range(count))
        messages = [
            "initialization is not supported for __shared__",
            "from '__hip_builtin_threadIdx_t' to 'uint3'",
            "function 'f@' cannot overload",
            "identifier 'cudaNew@'; did you mean 'hipNew@'",
        ]
        errors = [
            Diagnostic("k", n + 1, "error", m.replace("@", str(n))) for n in range(count) for m in messages
        ]
        fixed = fix_errors({"k": text}, "k", Verdict(False, errors, ""))["k"]
        for part in ("auto& t", "make_uint3", "void __device__ f", "hipNew"):
            assert fixed.count(part) == count
        assert not rejection_reason(text, text)

    assert growth(job) < 3.4


def test_a_long_chain_of_else_if_is_read():
    name, text = generate("else if", 1200)
    [finding] = review(text.replace(";}\n", "__syncthreads(); __syncthreads(); }"), name)
    assert "Only some threads" in finding.reason


@pytest.mark.parametrize("words", [3, 1000])
def test_patch_accepts_the_diff_of_long_texts(program, tmp_path, words):
    draw = random.Random(0)
    old = [str(draw.randrange(words)) for _ in range(900)]
    new = [part for line in old for part in draw.choices([[line], [], [line, "new"]], [98, 1, 1])[0]]
    before, after = ("\n".join([*lines, *"end."]) for lines in (old, new))
    (tmp_path / "a").write_text(f"{before}\n")
    changes = diff.unified(before, after, "a")
    subprocess.run([program("patch"), "-sF0", "a"], cwd=tmp_path, input=f"{changes}\n", text=True, check=True)
    assert (tmp_path / "a").read_text() == f"{after}\n"
    assert words == 3 or changes.count("\n-") < 20
