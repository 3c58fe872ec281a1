"""Time the port of generated files of many shapes at two sizes. Linear time gives a ratio of 8.

It times all but hipcc: the rules, the report, the line numbers and the notebook's diff.
"""

# ruff: noqa: E501
import argparse
import gc
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from forge_lab.migration import Report
from forge_lab.migration.draft import Draft
from forge_lab.migration.project import _FileReporter
from forge_lab.migration.tree import read_tree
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


def generate(shape: str, count: int) -> tuple[str, str]:
    """Return the name and the text of a file of `count` parts."""
    name, start, part, end = SHAPES[shape]
    return name, start + "".join(
        part.replace("~@", str(n)).replace("@", str(n + 1)) for n in range(count)
    ) + end


def port(name: str, text: str) -> Report:
    with TemporaryDirectory() as folder:
        (source := Path(folder, "in")).mkdir()
        (source / "other.cu").write_text("int other;\n")
        (source / name).write_text(text)
        draft = Draft(read_tree(source, Path(folder, "out")), source, "gfx90a", Path(folder, "port"))
        report = Report("gfx90a", None, _FileReporter(draft, {}, None, [], "").reports())
    str(report), report.as_json(), report_view(report)
    return report


def seconds(shape: str, count: int) -> float:
    name, text = generate(shape, count)
    gc.collect()
    began = time.process_time()
    port(name, text)
    return time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--count", type=int, default=500, help="the parts of the smaller file")
    arguments = parser.parse_args()
    gc.freeze()
    for shape in arguments.shapes:
        _, small, large = (seconds(shape, count) for count in (2, arguments.count, 8 * arguments.count))
        print(f"{shape:<14}{small:6.2f} s {large:6.2f} s {large / small:5.1f} times", flush=True)
