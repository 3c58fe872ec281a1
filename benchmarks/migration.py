"""Score hipify, the rules, and a model before and after tuning, on held-out families of pairs.

python benchmarks/migration.py [--repairs] [--run_dir DIR] [--part test] [--per_family N] [--json FILE]

With --repairs, the pairs are compile errors that the rules cannot fix (`pairs.leftovers`), and each model patches
them inside `forge-lab migrate`. An existing run in run_dir is scored as it is. Otherwise an adapter is tuned there.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration.pairs import leftovers, split, write
from forge_lab.migration.pairs.scoring import score
from forge_lab.migration.toolchain.compiler import Compiler
from forge_lab.recipes import migration_scores
from forge_lab.recipes.tune import answerer, tune
from forge_lab.runs import Run
from forge_lab.settings import TuneSettings
from forge_lab.storage import write_json

DEFAULTS = {"run_dir": Path("work/migration"), "max_steps": 250, "per_family": 6, "arch": "gfx90a"}
REPAIR_DEFAULTS = {"run_dir": Path("work/repairs"), "max_steps": 150, "per_family": 2, "arch": "auto"}
REPAIR_LENGTH = 160  # tokens: more than any repair's target has


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repairs", action="store_true", help="score repairs of what the rules cannot fix")
    parser.add_argument("--run_dir", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the base model of a new run")
    parser.add_argument("--max_steps", type=int, help="the length of a new run")
    parser.add_argument("--part", choices=("val", "test"), default="test")
    parser.add_argument("--per_family", type=int)
    parser.add_argument("--tries", type=int, default=2, help="with --repairs: answers allowed for each error")
    parser.add_argument("--arch")
    parser.add_argument("--json", type=Path, help="where to write the scores and every answer")
    parser.set_defaults(**(REPAIR_DEFAULTS if parser.parse_args().repairs else DEFAULTS))
    return parser.parse_args()


def tuning_settings(arguments: argparse.Namespace) -> TuneSettings:
    """Return the settings of a new run. With --repairs, also write its training pairs."""
    data = {"val_examples": 8, "val_every": 125}
    if arguments.repairs:
        data = {
            "dataset": write(split(leftovers())["train"], f"{arguments.run_dir}_pairs.jsonl"),
            "schedule_steps": arguments.max_steps,
            "val_examples": 4,
            "val_every": 150,
            "val_fraction": 0.02,
        }
    return TuneSettings(
        run_dir=arguments.run_dir,
        model=arguments.model,
        max_steps=arguments.max_steps,
        batch_size=2,
        grad_accum=1,
        max_lr=1e-3,
        min_lr=5e-5,
        warmup_steps=10,
        lora_targets="all",
        lora_dropout=0.0,
        **data,
    )


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")


def main() -> None:
    arguments = parse_arguments()
    pairs = migration_scores.held_out(arguments.per_family, arguments.part, repairs=arguments.repairs)
    # Repairs need hipcc. The other scores only lose a column without it.
    compiler = (Compiler.find if arguments.repairs else migration_scores.find_compiler)(arguments.arch)
    run = Run(arguments.run_dir)
    if not run.record():
        tune(tuning_settings(arguments))
    model, checkpoint = run.record()["settings"].get("model"), run.latest_checkpoint()
    if not model:
        raise ForgeError(f"{run.path} is not a run of `forge-lab tune`. Give one, or a new folder.")
    length = REPAIR_LENGTH if arguments.repairs else migration_scores.ANSWER_LENGTH
    base, tuned = (answerer(one, gen_length=length) for one in (model, checkpoint))
    if arguments.repairs:
        scores, answers = migration_scores.compare_repairs(pairs, base, tuned, compiler, arguments.tries)
    else:
        answers = migration_scores.answer(pairs, base, tuned, compiler)
        scores = score(pairs, answers, compiler)

    checked = f"{compiler.version} for {compiler.arch}" if compiler else "no compiler"
    families = len({pair.family for pair in pairs})
    print(
        f"{len(pairs)} pairs of {families} {arguments.part} families; {model}, {checkpoint.name}; {checked}\n"
    )
    print_table(*migration_scores.table(scores))
    print_table(
        ["match", *(one.name for one in scores)],
        [
            [kind, *("{}/{}".format(*one.match_by_kind[kind]) for one in scores)]
            for kind in scores[0].match_by_kind
        ],
    )
    matches = {one.name: one.match.hits for one in scores}
    prefix = "rules + " if arguments.repairs else ""
    gain = 100 * (matches[f"{prefix}tuned model"] - matches[f"{prefix}base model"]) / len(pairs)
    print(f"Tuning changes match by {gain:+.0f} points.")
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        about = {"model": model, "checkpoint": checkpoint.name, "part": arguments.part, "compiler": checked}
        details = {"pairs": [asdict(pair) for pair in pairs], "answers": answers}
        write_json(
            arguments.json, about | {"gain": gain, "scores": [asdict(one) for one in scores]} | details
        )


if __name__ == "__main__":
    try:
        main()
    except ForgeError as error:
        sys.exit(str(error))
