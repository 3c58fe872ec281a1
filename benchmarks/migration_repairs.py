"""How many held-out failures `forge-lab migrate` mends: by its rules alone, with a base model, and with a tuned one.

python benchmarks/migration_repairs.py [--run_dir work/repairs] [--per_family 2] [--tries 2] [--json FILE]

A run in run_dir is scored as it is. Where there is none, an adapter is tuned there first, on the training families
of `pairs.leftovers`.
"""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from forge_lab.errors import ForgeError
from forge_lab.migration import pairs
from forge_lab.migration.compiler import Compiler
from forge_lab.recipes import migration_scores
from forge_lab.recipes.tune import answerer, tune
from forge_lab.runs import Run
from forge_lab.settings import TuneSettings
from forge_lab.storage import write_json

TUNING = {"batch_size": 2, "grad_accum": 1, "max_lr": 1e-3, "min_lr": 5e-5, "warmup_steps": 10}
TUNING |= {"lora_targets": "all", "lora_dropout": 0.0, "val_steps": 2, "val_every": 150, "val_fraction": 0.02}
ANSWER_LENGTH = 160  # tokens: more than any target has


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run_dir", type=Path, default=Path("work/repairs"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the base of a new run")
    parser.add_argument("--max_steps", type=int, default=150, help="of a new run")
    parser.add_argument("--per_family", type=int, default=2)
    parser.add_argument("--tries", type=int, default=2)
    parser.add_argument("--arch", default="auto")
    parser.add_argument("--json", type=Path, help="where to write every result")
    arguments = parser.parse_args()
    compiler, run = Compiler.find(arguments.arch), Run(arguments.run_dir)
    if not run.record():
        dataset = pairs.write(pairs.split(pairs.leftovers())["train"], f"{run.path}_pairs.jsonl")
        steps = dict.fromkeys(["max_steps", "schedule_steps"], arguments.max_steps)
        tune(TuneSettings(run_dir=run.path, model=arguments.model, dataset=dataset, **steps, **TUNING))
    if not (model := run.record()["settings"].get("model")):
        raise ForgeError(f"{run.path} is not a run of `forge-lab tune`. Give one, or a new folder.")
    base, tuned = (answerer(one, gen_length=ANSWER_LENGTH) for one in (model, run.path))
    tests = migration_scores.held_out(arguments.per_family, repairs=True)
    scores, answers = migration_scores.compare_repairs(tests, base, tuned, compiler, arguments.tries)
    print(f"{len(tests)} failures; {model}; {compiler.version} for {compiler.arch}\n")
    print("| | compiles | is the target |\n|---|---|---|")
    for one in scores:
        print(f"| {one.name} | {one.compiles} | {one.match} |")
    if arguments.json:
        write_json(arguments.json, {"pairs": [asdict(pair) for pair in tests], "answers": answers})


if __name__ == "__main__":
    try:
        main()
    except ForgeError as error:
        sys.exit(str(error))
