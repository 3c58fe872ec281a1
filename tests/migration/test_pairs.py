import ast
import json
import os
import re
import subprocess
from collections import Counter

import pytest
import yaml

from forge_lab.errors import ForgeError
from forge_lab.migration import pairs, rewrite
from forge_lab.migration.pairs.scoring import is_cpp, keeps_functions, normalise
from forge_lab.migration.rules.code import Code
from forge_lab.migration.toolchain import Compiler

HIP = "#include <hip/hip_runtime.h>\n"


@pytest.fixture(scope="module")
def generated():
    return pairs.generate()


@pytest.fixture(scope="module")
def compiler(program):
    program("hipcc")
    return Compiler.find()


def sides(generated, name):
    texts = {
        text for pair in generated if re.fullmatch(name, pair.name) for text in (pair.input, pair.output)
    }
    assert texts
    return sorted(texts)


def test_there_are_enough_distinct_pairs_and_families(generated):
    assert len({normalise(pair.input, pair.name) for pair in generated}) >= 2000
    assert len({pair.input for pair in generated}) == len(generated)
    sizes = Counter(pair.family for pair in generated)
    assert len(sizes) >= 100 and set(sizes.values()) == {24}


def test_a_seed_decides_the_pairs(generated):
    assert pairs.generate() == generated
    assert pairs.generate(per_family=1) == generated[::24]
    assert len(set(pairs.generate(seed=1, per_family=1)) & set(generated)) < 20
    with pytest.raises(ForgeError, match="at least 1"):
        pairs.generate(per_family=0)


def test_no_notation_is_left(generated):
    assert [
        pair.family for pair in generated if not (pair.instruction + pair.input + pair.output).isascii()
    ] == []


def test_only_portable_code_stays_and_the_instruction_does_not_say_so(generated):
    for pair in generated:
        assert (pair.input == pair.output) == (pair.kind == "portable")
        assert (pair.instruction == pairs.PORT_INSTRUCTION) == (pair.kind != "repair")
        assert "HSA_OVERRIDE" not in pair.output


def test_families_are_split_whole_and_each_part_has_every_kind(generated):
    own = pairs.Pair("Port.", "a", "b")
    parts = pairs.split([*generated, own])
    assert parts["train"].pop() == own
    assert sum(map(len, parts.values())) == len(generated)
    families = [family for part in parts.values() for family in {pair.family for pair in part}]
    assert len(families) == len(set(families))
    assert all({pair.kind for pair in part} == set(pairs.KINDS) for part in parts.values())


def test_no_held_out_program_is_a_training_program_with_other_names(generated):
    def shape(pair):
        """With every name and number made the same."""
        return tuple(re.findall(r"\S", re.sub(r"\w+", "x", normalise(pair.input, pair.name))))

    parts = pairs.split(pair for pair in generated if pair.name != "requirements.txt")  # which are only names
    seen = {shape(pair) for pair in parts["train"]}
    assert {pair.family for pair in parts["val"] + parts["test"] if shape(pair) in seen} == set()


def test_targets_keep_their_functions_strings_and_comments(generated):
    for pair in (pair for pair in generated if is_cpp(pair.name)):
        assert keeps_functions(pair.input, pair.output)
        plain = re.sub(r'#include ".*"|asm.*', "", pair.input)
        assert re.findall(r'".*?"|//.*', plain) == re.findall(r'".*?"|//.*', pair.output)


def test_targets_keep_to_groups_of_32_lanes(generated):
    seen = Counter()
    for code in (Code(pair.output) for pair in generated if is_cpp(pair.name)):
        assert not code.has(r"warpSize|_sync\b|\basm\b|__any|__all|__lane_id\(\)(?! % 32| & 32)")
        for call in code.calls(r"__shfl\w*|__ballot"):
            seen[call.name] += 1
            if call.name == "__ballot":
                assert code.text[: call.start].endswith("(unsigned)(")
                assert code.text[call.end :].startswith(" >> (__lane_id() & 32))")
            else:
                assert code[call.arguments[2]] in ("2", "4", "8", "16", "32")
    assert len(seen) == 5


def test_every_hip_target_compiles(generated, compiler):
    if not os.environ.get("CI") and not compiler.check("#include <hiprand/hiprand.h>").compiled:
        pytest.skip("hipRAND's headers are not installed")
    errors = compiler.errors_of(pair.output for pair in generated if is_cpp(pair.name))
    assert len(errors) > 1400
    assert {target: error for target, error in errors.items() if error} == {}


def test_repairs_quote_the_compiler(generated, compiler):
    if compiler.version != "hipcc of HIP 5.2":
        pytest.skip("the errors are those of HIP 5.2")
    repairs = {(p.family, p.instruction): p for p in generated if p.kind == "repair"}.values()
    errors = compiler.errors_of(pair.input for pair in repairs)
    for pair in repairs:
        assert pairs.repair_prompt(pair.input, errors[pair.input]) == (pair.instruction, pair.input)


def test_leftovers_are_errors_that_the_rules_leave(current_hipcc):
    drawn = pairs.leftovers(per_family=2)
    assert all(
        rewrite(pair.input, "a.cu") == pair.input and keeps_functions(pair.input, pair.output)
        for pair in drawn
    )
    errors = current_hipcc.errors_of(text for pair in drawn for text in (pair.input, pair.output))
    for pair in drawn:
        assert not errors[pair.output]
        assert pairs.repair_prompt(pair.input, errors[pair.input]) == (pair.instruction, pair.input)
    assert all(pairs.split(drawn).values())


def test_a_repair_prompt_takes_a_bare_message_too():
    output = (
        "a.hip:1:1: warning: w\n/b/a.hip:3:5: error: no 'x'; did you mean 'y'?\n  x;\na.hip:4:1: error: z"
    )
    assert (
        pairs.repair_prompt("x;", output)
        == pairs.repair_prompt("x;", "no 'x'")
        == ("Fix this error: no 'x'", "x;")
    )


def test_scripts_parse(generated, program):
    for text in sides(generated, r".*\.py"):
        ast.parse(text)
    for text in sides(generated, r".*\.yaml"):
        assert yaml.safe_load(text)["services"]
    functions = "".join(f"f() {{\n{text}\n}}\n" for text in sides(generated, r".*\.sh"))
    subprocess.run([program("bash"), "-n"], input=functions, text=True, check=True)


def test_requirements_parse(generated):
    from packaging.requirements import Requirement

    for line in {line for text in sides(generated, "requirements.txt") for line in text.split("\n")}:
        if not line.startswith(("-", "#")):
            Requirement(line.partition(" #")[0])


def test_a_batch_gives_each_snippet_its_own_verdict(compiler):
    good = [
        HIP + "#define N 4\n__device__ int f() { return N; }",
        HIP + "__device__ int f() { int N = 5; return N; }",
        HIP + "int main() { return hipDeviceSynchronize(); }",
    ]
    bad = [
        HIP + "__device__ int g() { return N + f(); }",
        HIP + "void open_() {",
        HIP + "}",
        "__global__ void k(int* x) { *x = threadIdx.x; }",
        HIP + '__global__ void k() { asm volatile("membar.gl;"); }',
    ]
    errors = compiler.errors_of([good[0], *bad, *good[1:]])
    assert {snippet for snippet, error in errors.items() if not error} == set(good)


def test_written_pairs_are_read_as_instructions(generated, tmp_path):
    from forge_lab.data.text.corpus import Corpus

    chosen = generated[::100]
    path = pairs.write(chosen, tmp_path / "new" / "pairs.jsonl")
    assert [pairs.Pair(**json.loads(line)) for line in path.read_text().splitlines()] == chosen
    assert [turns[-1][1] for turns in Corpus([str(path)])] == [pair.output for pair in chosen]


TREE = """#include <cuda_runtime.h>
#include "own.h"
#define SCALE 2
#define UNUSED 3
__device__ float twice(float x) { return SCALE * x; }  // caf\xe9
__global__ void scale(float* x) { x[threadIdx.x] = twice(x[threadIdx.x]); }
void release(Own* own) { cudaFree(own->data); }
__global__ void unknown(int* x) { asm volatile("tcgen05.fence::before_thread_sync;"); }
"""


def test_mining_keeps_what_compiles_and_needs_no_review(compiler, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "a.cu").write_bytes(TREE.replace("\n", "\r\n").encode("latin-1"))
    (tmp_path / "src" / "own.h").write_text("struct Own { float* data; };\n")
    mined = pairs.mine(tmp_path)
    assert [[f.name for f in Code(pair.output).functions] for pair in mined] == [
        ["twice"],
        ["twice", "scale"],
    ]
    for pair in mined:
        assert pair.input.startswith("#include <cuda_runtime.h>\n#define SCALE 2\n__device__")
        assert pair.output == pair.input.replace("cuda_runtime", "hip/hip_runtime")
    assert pairs.split(mined)["train"] == mined


def test_mining_says_why_it_found_nothing(compiler, tmp_path):
    with pytest.raises(ForgeError, match="not a file or a folder"):
        pairs.mine(tmp_path / "absent")
    (tmp_path / "a.cu").write_text("void release(Own* own) { cudaFree(own->data); }")
    with pytest.raises(ForgeError, match="1 do not compile alone"):
        pairs.mine(tmp_path)
