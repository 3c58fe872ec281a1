"""Build files: their port, the flags that are read from them, and `--build`."""

import json

import pytest

from forge_lab.migration import migrate, review, rewrite
from forge_lab.migration.toolchain import Flags
from forge_lab.migration.tree import read_tree
from forge_lab.settings import MigrateSettings

HIPCC = "hipcc --offload-arch=gfx942 -std=c++17"


@pytest.mark.parametrize(
    ("name", "cuda", "rocm"),
    [
        ("Makefile", "a:\n\t@nvcc -O2 a.cu", f"a:\n\t@{HIPCC} -O2 a.hip"),
        ("Makefile", "NVCC := $(CUDA_PATH)/bin/nvcc -ccbin $(CXX)", f"NVCC := {HIPCC}"),
        (
            "Makefile",
            "N = $(shell which nvcc)\na:\n\t$(N) a.cu",
            f"N = $(shell which hipcc)\na:\n\t$(N){HIPCC[5:]} a.hip",
        ),
        ("Makefile", "a: a.cu b.o\n\tnvcc $^", f"a: a.hip b.o\n\t{HIPCC} -x hip -x none $^"),
        ("Makefile", "a:\n\tnvcc a.cu b.c", "a:\n\thipcc --offload-arch=gfx942 a.hip b.c"),
        ("Makefile", "F = --use_fast_math", "F = -fgpu-flush-denormals-to-zero"),
        ("Makefile", "F = -Xcompiler -ffast-math,-g", "F = -Xarch_host -ffast-math -g"),
        (
            "Makefile",
            "NVCCFLAGS = -g -G --ptxas-options=-v -maxrregcount 64 --threads 0 -O3",
            "NVCCFLAGS = -g -O3",
        ),
        (
            "Makefile",
            "ARGS = --threads 4 --keep\nGEN = -G Ninja",
            "ARGS = --threads 4 --keep\nGEN = -G Ninja",
        ),
        (
            "a.sh",
            "nvcc --version; /usr/local/cuda/bin/nvcc -ptx a.cu",
            f"hipcc --version; {HIPCC} --genco a.hip",
        ),
        ("a.sh", 'CC=nvcc\n"$CC" a.cu', f'CC=hipcc\n"$CC"{HIPCC[5:]} a.hip'),
        ("a.cmake", "set(CMAKE_CUDA_ARCHITECTURES 70 ${MORE})", "set(CMAKE_HIP_ARCHITECTURES gfx942)"),
        (
            "a.cmake",
            "set(CUDA_NVCC_FLAGS -O3;-gencode;arch=compute_70,code=sm_70) # -G",
            "set(HIP_HIPCC_FLAGS -O3;--offload-arch=gfx942) # -G",
        ),
        (
            "setup.py",
            "cpp_extension, ['-G', 'Ninja'], ['-G', '-g']",
            "cpp_extension, ['-G', 'Ninja'], ['-g']",
        ),
        (
            "a.cmake",
            "set_target_properties(a LINKER_LANGUAGE CUDA)",
            "set_target_properties(a LINKER_LANGUAGE HIP)",
        ),
        (
            "Makefile",
            "NVCCFLAGS = -DA=1,B -Ix,y -Xcompiler -Wl,-rpath,x",
            "NVCCFLAGS = -DA=1 -DB -Ix -Iy -Wl,-rpath,x",
        ),
        ("a.cmake", "set(CMAKE_CUDA_COMPILER nvcc)", "# Not needed for HIP: set(CMAKE_CUDA_COMPILER nvcc)"),
        ("a.cmake", "target_link_libraries(a\n  CUDA::cudart)", "target_link_libraries(a\n  hip::host)"),
        (
            "setup.py",
            "cpp_extension.load(f=['-gencode', 'arch=compute_80', '--use_fast_math', '-Xcompiler', '-g'])",
            "cpp_extension.load(f=['-fgpu-flush-denormals-to-zero', '-g', ])",
        ),
    ],
)
def test_a_build_file_is_ported(name, cuda, rocm):
    assert (rewrite(cuda, name, "gfx942"), review(cuda, name, "gfx942")) == (rocm, [])


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("Makefile", "F = -Xptxas -dlcm=cg", "does not take"),
        ("Makefile", "l.o:; $(N) -dlink a.o", "whole program"),
        ("a.cmake", "cuda_compile_ptx(out a.cu)", "No rule ports cuda_compile_ptx"),
        ("a.cmake", "if(CUDA_VERSION VERSION_LESS 11)", "CUDA 11.8"),
        ("setup.py", "gpu = cpp_extension.CUDA_HOME is not None", "ROCM_HOME"),
    ],
)
def test_what_a_build_file_cannot_keep_is_flagged(name, text, reason):
    [finding] = review(text, name)
    assert reason in finding.reason


MAKEFILE = """include common.mk
GPU ?= 1
ifeq ($(GPU), 1)
  FLAGS += -DTILE=$(TILE) \\
           -D 'NAME="a b"'
else
  FLAGS += -DCPU
endif
other.o: other.cu
\tnvcc -DOTHER -c $<
%.o: %.cu
\tnvcc $(FLAGS) $(addprefix -I,inc) -std=c++20 -c $< # -DCOMMENT
"""
CMAKE = """option(FAST "Be fast" ON)
set(TILE 8)
if(FAST)
  add_definitions(-DTILE=${TILE})
else()
  add_definitions(-DCPU)
endif()
set(CMAKE_CUDA_STANDARD 20)
add_executable(a a.cu)
add_executable(other other.cu)
target_compile_definitions(a PRIVATE NAME=1)
target_compile_definitions(other PRIVATE OTHER)
target_include_directories(a PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/inc)
"""


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({"Makefile": MAKEFILE, "common.mk": "TILE = 8\n"}, '"a b"'),
        ({"Makefile": "\ufeff" + MAKEFILE.replace("\n", "\r\n"), "common.mk": "\ufeffTILE = 8\r\n"}, '"a b"'),
        ({"CMakeLists.txt": CMAKE}, "1"),
        ({"CMakeLists.txt": "\ufeff" + CMAKE.replace("\n", "\r\n")}, "1"),
        ({"build.sh": 'T=8\nF="-DTILE=$T -DNAME=1"\nnvcc $F -I inc --std=c++20 a.cu'}, "1"),
        (
            {
                "setup.py": "Extension(['-DTILE=8', '-std=c++20'], include_dirs=['inc'],"
                "define_macros=[('NAME', None)])"
            },
            "1",
        ),
    ],
)
def test_flags_are_read_from_the_build(tree, tmp_path, files, name):
    headers = {"inc/k.h": "", "aaa/k.h": ""}
    source = tree(files | headers | {"a.cu": '#include "k.h"\n', "other.cu": ""})
    [unit] = (file for file in read_tree(source, tmp_path / "out") if file.source == "a.cu")
    assert unit.flags == Flags(("inc",), ("TILE=8", f"NAME={name}"), "20")
    assert unit.includes["k.h"].source == "inc/k.h"


def test_variables_that_name_each_other_end(tree, tmp_path):
    source = tree(
        {"Makefile": "include Makefile\nA = $(B) $(B)\nB = $(A) $(A) -DX\na:\n\tnvcc $(A) a.cu", "a.cu": ""}
    )
    assert read_tree(source, tmp_path / "out")[1].flags.defines == ("X",)


def test_flags_can_be_given(cli, hipcc, tree, tmp_path):
    source = tree(
        {"a.cu": '#include "k.h"\n#include <plain.h>\n__global__ void k(int* a) { *a = N + M + lanes(); }'}
    )
    headers = tree(
        {"k.h": "__device__ int lanes() { return warpSize; }", "plain.h": "#define M 1"}, "elsewhere"
    )
    cli("migrate", source, "--out", tmp_path / "out", f"-I{headers}", "-D", "N=max(1, 2)", "--strict")
    assert "return 32" in (tmp_path / "out/_outside/elsewhere/k.h").read_text()
    assert not (tmp_path / "out/_outside/elsewhere/plain.h").exists()
    assert "is not a folder" in cli("migrate", source, "--out", tmp_path / "again", "-I", "nowhere", status=1)


SEPARATE = {
    "twice.cu": "__device__ int twice(int n) { return 2 * n; }\n",
    "kernel.cu": "__device__ int twice(int);\n__global__ void k(int* a) { if constexpr (SIZE > 1) *a = twice(*a); }\n"
    "void launch() { k<<<1, 1>>>(nullptr); }\n",
    "main.cpp": "#include <cuda_runtime_api.h>\nvoid launch();\n"
    "int main() { launch(); return cudaDeviceSynchronize(); }\n",
}


def test_a_ported_makefile_links(cli, hipcc, program, tree, tmp_path):
    program("make")
    makefile = """NVCC = /usr/local/cuda/bin/nvcc
app: kernel.o main.o
\t$(NVCC) -rdc=true twice.cu $^ -o $@ -lcudart
kernel.o: kernel.cu
\t$(NVCC) -DSIZE=2 --use_fast_math -Xptxas -v -dc $<
"""
    out = tmp_path / "out"
    printed = cli("migrate", tree(SEPARATE | {"Makefile": makefile}), "--out", out, "--build", "--strict")
    assert "It made app." in printed and printed == (out / "migration_report.txt").read_text()
    assert json.loads((out / "migration_report.json").read_text())["builds"][0]["outcome"] == "links"


def test_find_package_cuda_links_for_gfx942(current_hipcc, tree, tmp_path):
    cmake = """cmake_minimum_required(VERSION 2.8)
project(app CXX)
find_package(CUDA 10.0 REQUIRED)
include_directories(${CUDA_INCLUDE_DIRS})
set(CMAKE_CXX_FLAGS "-DSIZE=2")
set(CUDA_NVCC_FLAGS "${CUDA_NVCC_FLAGS} -gencode arch=compute_70,code=sm_70 --use_fast_math")
set(CUDA_SEPARABLE_COMPILATION ON)
file(GLOB KERNELS *.cu)
CUDA_ADD_EXECUTABLE(app main.cpp ${KERNELS} OPTIONS -lineinfo)
target_link_libraries(app ${CUDA_LIBRARIES} ${CUDA_CUBLAS_LIBRARIES} ${CUDA_curand_LIBRARY})
"""
    report = migrate(
        tree(SEPARATE | {"CMakeLists.txt": cmake}), tmp_path / "out", settings=MigrateSettings(build=True)
    )
    assert report.arch == "gfx942" and report.succeeded(strict=True), str(report)
    assert b"amdhsa--gfx942" in (tmp_path / "out/build/app").read_bytes()


def test_a_build_runs_only_on_request_and_must_make_gpu_code(hipcc, program, tree, tmp_path):
    program("make")
    source = tree(
        {"a.cu": "__global__ void k() {}", "Makefile": "cpu:\n\ttouch made\nbroken:\n\tnvcc absent.cu"}
    )
    assert not migrate(source, tmp_path / "plain").builds and not (tmp_path / "plain/made").exists()
    for target, cause in ((None, "made no code for gfx90a"), ("broken", "absent.hip")):
        report = migrate(
            source, tmp_path / str(target), settings=MigrateSettings(build=True, build_target=target)
        )
        assert not report.succeeded() and cause in str(report.builds[0])
