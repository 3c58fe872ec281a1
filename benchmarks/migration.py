"""hipify, the rules, and a model before and after tuning, on held-out families of pairs.

python benchmarks/migration.py [--run_dir work/migration] [--part test] [--per_family 6] [--json FILE]

A run in run_dir is scored as it is. Where there is none, an adapter is tuned there first.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration.scoring import score
from forge_lab.recipes import migration_scores
from forge_lab.recipes.tune import answerer, tune
from forge_lab.recipes.tune_base import MODELS
from forge_lab.runs import Run
from forge_lab.settings import TuneSettings
from forge_lab.storage import write_json

TUNING = {"batch_size": 2, "grad_accum": 1, "max_lr": 1e-3, "min_lr": 5e-5, "warmup_steps": 10}
TUNING |= {"lora_targets": "all", "lora_dropout": 0.0, "val_steps": 4, "val_every": 125}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run_dir", type=Path, default=Path("work/migration"))
    parser.add_argument("--model", default=MODELS["cpu"], help="the base of a new run")
    parser.add_argument("--max_steps", type=int, default=250, help="of a new run")
    parser.add_argument("--part", choices=("val", "test"), default="test")
    parser.add_argument("--per_family", type=int, default=6)
    parser.add_argument("--arch", default="gfx90a")
    parser.add_argument("--json", type=Path, help="where to write the scores and every answer")
    arguments = parser.parse_args()
    pairs = migration_scores.held_out(arguments.per_family, arguments.part)
    compiler = migration_scores.find_compiler(arguments.arch)
    run = Run(arguments.run_dir)
    if not run.record():
        tune(TuneSettings(run_dir=run.path, model=arguments.model, max_steps=arguments.max_steps, **TUNING))
    model, checkpoint = run.record()["settings"].get("model"), run.latest_checkpoint()
    if not model:
        raise ForgeError(f"{run.path} is not a run of `forge-lab tune`. Give one, or a new folder.")
    base, tuned = (answerer(one, gen_length=migration_scores.ANSWER_LENGTH) for one in (model, checkpoint))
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
    gain = 100 * (matches["tuned model"] - matches["base model"]) / len(pairs)
    print(f"The tuned model's match is {gain:+.0f} points from its base's.")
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
