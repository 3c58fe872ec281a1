"""Compare hipify, the rules, and a model before and after tuning, on held-out families of pairs."""

import shutil
from collections.abc import Sequence

from forge_lab.errors import ForgeError, suggestion
from forge_lab.migration import hipify, migrate_text, rewrite
from forge_lab.migration.pairs import Pair, generate, leftovers, split
from forge_lab.migration.pairs.scoring import MethodScore, is_cpp, score
from forge_lab.migration.repair import extract_code
from forge_lab.migration.toolchain import Compiler, NoCompilerError, hipify_perl
from forge_lab.recipes.generate import Answerer
from forge_lab.settings import MigrateSettings

ANSWER_LENGTH = 256  # tokens: more than any generated target has
Answers = dict[str, list[str]]


def held_out(per_family: int = 6, part: str = "test", *, repairs: bool = False) -> list[Pair]:
    """Return pairs from families that are never trained on.

    Args:
        per_family: How many pairs to draw from each family.
        part: `val` for choosing settings, or `test` for the final result.
        repairs: Return errors that the rules cannot fix, for `compare_repairs`.
    """
    parts = split((leftovers if repairs else generate)(per_family=per_family))
    if part not in parts:
        raise ForgeError(f"The pairs have no part {part}. {suggestion(part, parts)}")
    return parts[part]


def compare(
    pairs: Sequence[Pair], base: Answerer | None = None, tuned: Answerer | None = None, arch: str = "auto"
) -> list[MethodScore]:
    """Score hipify, the rules, and each model that is given. Without hipcc, nothing is compiled.

    Args:
        pairs: Usually from `held_out`.
        base: The model before tuning, from `recipes.tune.answerer`.
        tuned: The model after tuning.
        arch: The AMD architecture to compile for.
    """
    compiler = find_compiler(arch)
    return score(pairs, answer(pairs, base, tuned, compiler), compiler)


def compare_repairs(
    pairs: Sequence[Pair], base: Answerer, tuned: Answerer, compiler: Compiler, tries: int = 3
) -> tuple[list[MethodScore], Answers]:
    """Score `forge-lab migrate` alone and with each model. Return the scores and the migrated texts.

    Args:
        pairs: From `held_out(repairs=True)`.
        base: The model before tuning, from `recipes.tune.answerer`.
        tuned: The model after tuning.
        compiler: The hipcc to check with, from `find_compiler`.
        tries: How many answers a model may give to each error.
    """
    settings = MigrateSettings(repair_tries=tries)
    prompts = [(pair.instruction, pair.input) for pair in pairs]

    def migrated(model: Answerer | None) -> list[str]:
        # The first question about each pair is known, so those are answered in batches.
        first = dict(zip(prompts, model.answers(prompts), strict=True)) if model else {}
        propose = model and (lambda *prompt: first[prompt] if prompt in first else model(*prompt))
        reports = (migrate_text(pair.input, "input.cu", compiler.arch, propose, settings) for pair in pairs)
        return [report.files[0].after for report in reports]

    rows = {"rules alone": None, "rules + base model": base, "rules + tuned model": tuned}
    answers = {name: migrated(model) for name, model in rows.items()}
    return score(pairs, answers, compiler), answers


def find_compiler(arch: str) -> Compiler | None:
    """Return the hipcc for `arch`, or None if there is none."""
    try:
        return Compiler.find(arch)
    except NoCompilerError:
        return None


def answer(
    pairs: Sequence[Pair], base: Answerer | None, tuned: Answerer | None, compiler: Compiler | None
) -> Answers:
    """Return each method's answers to `pairs`, by the method's name."""
    rules = [rewrite(pair.input, pair.name) for pair in pairs]  # for gfx90a, which the targets name
    sources = [text for pair, text in zip(pairs, rules, strict=True) if is_cpp(pair.name)]
    errors = compiler.errors_of(sources) if compiler else {}

    def migrated(model: Answerer | None) -> list[str]:
        """Return what `forge-lab migrate` writes. It differs from `rewrite` only where that fails to compile."""
        return [
            migrate_text(pair.input, pair.name, compiler.arch, model).files[0].after
            if compiler and errors.get(text)
            else text
            for pair, text in zip(pairs, rules, strict=True)
        ]

    # hipify is for C++. Run on a script, it would rename what must stay.
    cpp = [pair.input for pair in pairs if is_cpp(pair.name)]
    perl = shutil.which("hipify-perl")
    baseline = dict(zip(cpp, hipify_perl(cpp) if perl else map(hipify, cpp), strict=True))
    hipified = [baseline.get(pair.input, pair.input) for pair in pairs]
    answers = {"hipify-perl alone" if perl else "hipify alone": hipified, "our rules": migrated(None)}
    prompts = [(pair.instruction, pair.input) for pair in pairs]
    for name, model in (("base model", base), ("tuned model", tuned)):
        if model:
            answers[name] = [extract_code(text) for text in model.answers(prompts, batch_size=32)]
    if tuned:
        answers["rules + tuned model"] = migrated(tuned)
    return answers


def table(scores: Sequence[MethodScore]) -> tuple[list[str], list[list[str]]]:
    """Format `scores` as the header and rows of a table."""
    return ["", "compiles", "match", "portable code unchanged"], [
        [one.name, str(one.compiles or "not checked"), str(one.match), str(one.unchanged)] for one in scores
    ]
