import pytest

from forge_lab.migration.pairs import PORT_INSTRUCTION, Pair
from forge_lab.migration.pairs.scoring import Rate, keeps_functions, normalise, score
from forge_lab.migration.toolchain import Compiler

HIP = "#include <hip/hip_runtime.h>\n"
KERNEL = "__global__ void fill(int* x) { x[threadIdx.x] = 1; }"


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        (
            "a.cu",
            "int f(int a){return a+1;}",
            "// adds\r\nint f( int a )\r\n{\r\n\treturn a /* one */ + 1;\r\n}",
        ),
        ("a.cu", "#define F(x) x + \\\n 1", "#  define F(x) x+1  // note"),
        ("a.py", "if a:\n    f('x')  # note\n", 'if a:\n\n  f( "x" )'),
        ("run.sh", "hipcc  a.hip \\\n  -o a # builds\n\n", "# note\n  hipcc a.hip -o a"),
        ("Makefile", "a: b\n\tcc  b", "# note\na:  b\n\n\tcc b\n"),
    ],
)
def test_layout_and_comments_do_not_count(name, one, other):
    assert normalise(one, name) == normalise(other, name)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("a.cu", "__shfl(v, 0, 32);", "__shfl(v, 0);"),
        ("a.cu", 'puts("a  b");', 'puts("a b");'),
        ("a.cu", 'puts("http://cuda");', 'puts("http://hip");'),
        ("a.cu", 'R"(" // a)";', 'R"(" // b)";'),
        ("a.cu", "a + +b", "a++b"),
        ("a.cu", "unsigned x;", "unsignedx;"),
        ("a.cu", "#define F(x) 1", "#define F (x) 1"),
        ("a.cu", "#define A 1\nint b;", "#define A 1 int b;"),
        ("a.cu", "#include <hip/a.h>", "#include <hip / a.h>"),
        ("a.cu", "f(); // g();", "f();\ng();"),
        ("a.py", "if a:\n    f()\n    g()", "if a:\n    f()\ng()"),
        ("a.py", "f('# cuda')", "f('# hip')"),
        ("a.py", "f(", "g("),
        ("run.sh", "a\nb", "a b"),
        ("run.sh", 'echo "a # b"', 'echo "a # c"'),
        ("run.sh", "echo $# 1", "echo $# 2"),
        ("run.sh", "#!/bin/bash\na", "a"),
        ("run.sh", "#SBATCH --gres=gpu:1\na", "#SBATCH --gres=gpu:2\na"),
        ("Makefile", "a:\n\tcc b", "a:\n    cc b"),
        ("compose.yaml", "a:\n  b: 1", "a:\nb: 1"),
    ],
)
def test_what_changes_the_meaning_counts(name, one, other):
    assert normalise(one, name) != normalise(other, name)


@pytest.mark.parametrize(
    "answer",
    [
        "",
        HIP,
        f"// {KERNEL}",
        "__global__ void fill(int* x);",
        "__global__ void fill(int* x) { /* to do */ }",
        KERNEL.replace("fill", "other"),
        KERNEL.replace("__global__", "__device__"),
    ],
)
def test_a_kernel_that_is_gone_or_emptied_has_not_survived(answer):
    assert not keeps_functions(KERNEL, answer)


def test_a_kernel_survives_changes_and_helpers():
    assert keeps_functions(
        KERNEL, f"{HIP}__device__ int one() {{ return 1; }}\n{KERNEL.replace('= 1', '= one()')}"
    )


def test_each_rate_has_its_own_pairs(program):
    program("hipcc")
    pairs = [
        Pair(PORT_INSTRUCTION, KERNEL, HIP + KERNEL, "a", "kernel", "a.cu"),
        Pair(PORT_INSTRUCTION, "x.cuda()", "x.cuda()", "b", "portable", "b.py"),
        Pair(PORT_INSTRUCTION, "nvidia-smi", "amd-smi", "c", "shell", "c.sh"),
    ]
    answers = {
        "right": [pair.output for pair in pairs],
        "copied": [pair.input for pair in pairs],
        "chatty": [HIP, "x.cuda()  # ported", "amd-smi"],
    }
    right, copied, chatty = score(pairs, answers, Compiler.find())
    assert (right.compiles, right.match, right.unchanged) == ((1, 1), (3, 3), (1, 1))
    assert (copied.compiles, copied.match, copied.unchanged) == ((0, 1), (1, 3), (1, 1))
    assert (chatty.compiles, chatty.match, chatty.unchanged) == ((0, 1), (2, 3), (0, 1))
    assert chatty.match_by_kind == {"kernel": (0, 1), "portable": (1, 1), "shell": (1, 1)}
    assert score(pairs, answers, None)[0].compiles is None


def test_a_rate_shows_its_counts():
    assert (str(Rate(2, 3)), str(Rate(0, 0))) == ("67% (2/3)", "no pairs")
