"""`--run`, and the emulation of 64-lane wavefronts that it uses without a GPU."""

import pytest

from forge_lab.migration import migrate, migrate_text, toolchain
from forge_lab.migration.running import programs
from forge_lab.settings import MigrateSettings

RUN = MigrateSettings(run_programs=True)

# Each kernel leaves in out[threadIdx.x] what CUDA defines, which is the Python beside it, for 128 threads.
KERNELS = {
    # Lanes that took a branch, or went round a loop more often, are waited for.
    "int v = t; if (t % 3) v = __popc(__activemask()); out[t] = __shfl_xor_sync(~0u, v, 1);": lambda t: (
        sum(n % 3 > 0 for n in range(t & ~31, (t & ~31) + 32)) if (t ^ 1) % 3 else t ^ 1
    ),
    "int n = 0; for (int i = 0; i < 3; ++i) { n += __popc(__ballot_sync(~0u, 1)); if (t % 2) atomicAdd(out + t, 0); }"
    " out[t] = n;": lambda t: 96,
    "int n = t % 5; do __threadfence(); while (n--); out[t] = __popc(__activemask());": lambda t: 32,
    # A reduction that counts on lanes in step, with no barrier in its last rounds.
    "extern __shared__ int sums[]; sums[t] = t; __syncthreads(); if (t < 64) sums[t] += sums[t + 64]; __syncthreads();"
    " volatile int* v = sums; if (t < 32) for (int d = 32; d; d /= 2) v[t] += v[t + d];"
    " __syncthreads(); out[t] = sums[0];": lambda t: 127 * 64,
    "if (t >= 70) { out[t] = 0; return; } out[t] = __syncthreads_count(t % 2);": lambda t: 35 * (t < 70),
    "static __shared__ volatile int flag; if (!t) flag = 0; __syncthreads(); if (t == 127) flag = 7;"
    " if (t < 64) while (!flag) {} out[t] = t < 64 ? flag : 7;": lambda t: 7,
}


@pytest.fixture(autouse=True)
def compiler_for_the_cpu(program):
    program("g++")


def test_divergent_lanes_run_as_on_a_wavefront(no_hipcc):
    bodies = list(KERNELS)
    text = "".join(
        f"template <int> __global__ void k{n}(int* out, int*) {{ const int t = threadIdx.x; {body} }}\n"
        for n, body in enumerate(bodies)
    )
    text += "int main() {\n  int *out, launches = 0; cudaMallocManaged(&out, 512);\n"
    for n in range(len(bodies)):
        text += f"  k{n}<0><<<1, 128, 512>>>(out + 0 * launches++, 0);\n"
        text += '  for (int t = 0; t < 128; ++t) printf("%c", 48 + out[t] % 71);\n  puts("");\n'
    [run] = migrate_text(text + f"  return launches != {len(bodies)};\n}}\n", settings=RUN).runs
    assert run.outcome == "runs" and run.where == programs.EMULATION, str(run)
    assert run.output.split("\n") == [
        "".join(chr(48 + value(t) % 71) for t in range(128)) for value in KERNELS.values()
    ]


CHECKED = """#include <cstdio>
void fill(int*);
int main(int count, char** words) {
  int value = 0, expected = 0;
  fill(&value);
  fscanf(fopen("expected.txt", "r"), "%d", &expected);
  fclose(fopen("litter", "w"));
  printf("%s: 0 failed, mismatches: 0\\n", words[1]);
  return value != expected;
}
"""
FILL = """__global__ void k(int* a) { atomicAdd(a, VALUE); }
void fill(int* a) { int* d; cudaMalloc(&d, 4); k<<<dim3(2, 3), 7>>>(d); cudaMemcpy(a, d, 4, cudaMemcpyDeviceToHost); }
"""


def test_a_program_of_several_sources_runs_in_a_copy(cli, hipcc, tree, tmp_path):
    source, out = tree({"main.cpp": CHECKED, "fill.cu": FILL, "expected.txt": "84"}), tmp_path / "out"
    printed = cli("migrate", source, "--out", out, "--run", "--run_args", "'a b'", "-DVALUE=2", "--strict")
    assert "runs         main.cpp on a CPU emulation" in printed and "| a b: 0 failed" in printed
    assert "emulation" in printed.splitlines()[-1] and not (out / "litter").exists()


def test_each_way_to_fail_is_reported(no_hipcc, tree, tmp_path):
    expected = {
        "return 3;": ("failed", "status 3"),
        'puts("Test FAILED");': ("failed", "printed 'Test FAILED'"),
        'puts("so far"); k<<<1, 1>>>(0);': ("failed", "Segmentation fault"),
        "int* lock = new int(); k<<<1, 2>>>(lock);": ("timed out", "did not end in 2 s"),
        "apart<<<1, 64>>>();": ("failed", "different barriers"),
        "cudaGraph_t graph;": ("not run", "hipGraph_t"),
    }
    # The first lane to get the lock waits, after the loop, for the other: for ever.
    kernel = "__global__ void k(int* lock) { while (atomicCAS(lock, 0, 1)) {} atomicExch(lock, 0); }\n"
    kernel += "__global__ void apart() { if (threadIdx.x < 32) __syncthreads(); else __syncthreads(); }\n"
    source = tree({f"{n}.cu": f"{kernel}int main() {{ {body} }}" for n, body in enumerate(expected)})
    assert not migrate(source, tmp_path / "plain").runs
    report = migrate(source, tmp_path / "out", settings=RUN.replace(run_seconds=2))
    for run, file, (outcome, said) in zip(report.runs, report.files, expected.values(), strict=True):
        assert run.outcome == outcome and said in str(run)
        assert (file.state == "failed") == (outcome != "not run")
    assert report.runs[2].output == "so far" and not report.succeeded()


@pytest.mark.parametrize(
    "line", ["Test 0 FAILED", "Mismatch at i = 0", "CUDA error: invalid argument", "max error: nan"]
)
def test_a_printed_failure_is_told_from_a_count_of_none(line):
    assert programs._failure_in(f"a: 0 failed, mismatches: 0\nMax error: 0.001\nno errors\n{line}") == line


def test_with_a_gpu_the_real_program_is_run(hipcc, monkeypatch):
    """It makes no call that needs a device, so that it also ends well on a machine without one."""
    monkeypatch.setattr(toolchain, "present_gpu", lambda: "gfx90a")
    text = '__global__ void k() {}\nint main() { printf("%s", __clang_version__); }'
    report = migrate_text(text, settings=RUN)
    assert report.files[0].state == "runs" and report.runs[0].where == "this machine's gfx90a GPU", str(
        report
    )
