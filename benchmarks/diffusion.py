"""Accuracy, tokens a pass and time of every decoding strategy, on the three models of notebook 07.

Trains them first, unless the work folder holds them already.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from forge_lab import ForgeError, hardware
from forge_lab.data.puzzles import draw_problem
from forge_lab.recipes import puzzles
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import DenoiseSettings, SortingSettings
from forge_lab.training import CrossEntropy, fit


def measure(workspace: Workspace, given: SortingSettings, problems: int) -> dict[str, Any]:
    models = []
    for objective in puzzles.OBJECTIVES:
        settings = puzzles.resolve(given, workspace, objective)
        data = puzzles.load_data(settings, objective)
        models.append(puzzles.build_model(settings, data, objective))
        if fit(CrossEntropy(models[-1]), data, settings).state != "finished":
            raise ForgeError("Training was stopped. Run this again to continue it.")
    task, device = puzzles.task_of(settings), hardware.pick_device(given.device)
    return {
        "task": str(task),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "problems": problems,
        "different_items": len(
            {"".join(sorted(draw_problem(task, i, "test").prompt)) for i in range(problems)}
        ),
        "scores": [asdict(each) for each in puzzles.score(task, models, data.tokenizer, problems)],
        "variety": [each._asdict() for each in puzzles.variety(task, models, data.tokenizer, problems)],
    }


def describe(report: dict[str, Any]) -> str:
    heading = (
        "{task}: {problems} unseen problems ({different_items} if order is ignored), one at a time; "
        "{device}, {threads} thread(s), torch {torch}"
    )
    lines = [heading.format(**report), f"{'':38}{'right':>7}{'tokens a pass':>15}{'ms':>8}{'CPU ms':>8}"]
    lines += [
        f"{s['name']:38}{s['accuracy']:7.1%}{s['tokens'] / s['passes']:15.2f}{s['seconds'] * 1e3:8.2f}"
        f"{s['cpu_seconds'] * 1e3:8.2f}"
        for s in report["scores"]
    ]
    lines += ["", f"{report['problems']} samples of one problem at temperature 1"]
    lines += ["{name:38}{right:7} right,{different:4} different".format(**each) for each in report["variety"]]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=Path, default=Path("work"))
    parser.add_argument("--task", choices=puzzles.PRESETS, default="words")
    parser.add_argument("--preset", choices=puzzles.PRESETS["words"], default="cpu")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0, help="of training; another needs another work_dir")
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    try:
        workspace = Workspace(arguments.work_dir, arguments.preset, arguments.seed)
        given = SortingSettings(
            task=arguments.task, resume=True, seed=arguments.seed, device=arguments.device
        )
        report = measure(workspace, given, DenoiseSettings(problems=arguments.problems).problems)
    except ForgeError as error:
        sys.exit(str(error))
    print(json.dumps(report, indent=2) if arguments.json else describe(report))


if __name__ == "__main__":
    main()
