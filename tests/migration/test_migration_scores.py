import pytest

from forge_lab.errors import ForgeError
from forge_lab.migration.pairs import KINDS, PORT_INSTRUCTION, Pair
from forge_lab.recipes import migration_scores

ROWS = ["hipify alone", "our rules", "base model", "tuned model", "rules + tuned model"]


class Scripted:
    """Stands in for a model."""

    def __init__(self, reply):
        self.reply = reply

    def __call__(self, instruction, text):
        return self.reply(text)

    def answers(self, prompts, batch_size=16):
        return [self(*prompt) for prompt in prompts]


def test_the_model_mends_what_the_rules_leave(program):
    program("hipcc")
    kernel = "#include <hip/hip_runtime.h>\n__global__ void k(float* x) { *x = %s(*x); }"
    pair = Pair(PORT_INSTRUCTION, kernel % "square_root", kernel % "sqrtf", name="k.hip")
    base, tuned = Scripted(lambda text: ""), Scripted(lambda text: text.replace("square_root", "sqrtf"))
    scores = migration_scores.compare([pair], base, tuned)
    assert [one.name for one in scores][1:] == ROWS[1:]
    assert [one.compiles.hits for one in scores] == [one.match.hits for one in scores] == [0, 0, 0, 1, 1]


def test_repairs_are_scored_through_the_migrator(hipcc):
    [pair] = (p for p in migration_scores.held_out(1, repairs=True) if p.family == "again_clamp")
    base, tuned = Scripted(str), Scripted(lambda text: pair.output)
    scores, _ = migration_scores.compare_repairs([pair], base, tuned, hipcc, tries=1)
    assert [one.compiles.hits for one in scores] == [one.match.hits for one in scores] == [0, 0, 1]


def test_the_table_needs_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    pairs = migration_scores.held_out(per_family=1)
    assert {pair.kind for pair in pairs} == set(KINDS)
    targets = {pair.input: pair.output for pair in pairs}
    _, rows = migration_scores.table(migration_scores.compare(pairs, Scripted(str), Scripted(targets.get)))
    assert rows[2:4] == [
        ["base model", "not checked", "12% (2/16)", "100% (2/2)"],
        ["tuned model", "not checked", "100% (16/16)", "100% (2/2)"],
    ]


@pytest.mark.parametrize(
    "text",
    ["# a\nb", "\n# a\nb\n\n### Instruction:\nc", "Here:\n```sh\n# a\nb\n```\nDone.", "```\n# a\nb"],
)
def test_a_base_model_is_not_marked_down_for_its_manners(text):
    assert migration_scores.extract_code(text) == "# a\nb"


def test_the_first_closing_tag_ends_the_thinking():
    assert migration_scores.extract_code('<think>a</think>puts("</think>");') == 'puts("</think>");'


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("[THINK]```\na\n```[/THINK]```\nb\n```", "b"),
        ("<|channel|>analysis<|message|>a<|channel|>final<|message|>  b", "  b"),
        ("<think>```\na\n```", ""),
    ],
)
def test_code_in_any_kind_of_thinking_is_not_the_answer(text, code):
    assert migration_scores.extract_code(text) == code


def test_an_unknown_part_is_refused():
    with pytest.raises(ForgeError, match="Did you mean test"):
        migration_scores.held_out(part="tests")
