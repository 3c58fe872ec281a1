"""The work of a port grows in proportion to the file. It is counted here, and timed by the benchmark."""

import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from forge_lab.migration import diff, review
from forge_lab.migration.repair.checks import rejection_reason
from forge_lab.migration.report import Diagnostic
from forge_lab.migration.rules.code import Code
from forge_lab.migration.rules.cuda.error_fixes import fix_errors
from forge_lab.migration.toolchain.compiler import Verdict

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/migration_scaling.py"))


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


@pytest.mark.parametrize("shape", BENCHMARK["SHAPES"])
def test_three_times_the_file_is_three_times_the_work(growth, shape):
    assert growth(lambda count: BENCHMARK["port"](*BENCHMARK["generate"](shape, count))) < 3.4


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
    name, text = BENCHMARK["generate"]("else if", 1200)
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
