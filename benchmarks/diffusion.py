"""Accuracy and time of every diffusion decoding strategy, on the sorting model of notebook 07.

Trains that model and its autoregressive twin, unless the work folder holds them already.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from forge_lab import ForgeError, hardware
from forge_lab.recipes import sorting
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import DenoiseSettings, SortingSettings
from forge_lab.training import CrossEntropy, fit

LEAST_ACCURACY, LEAST_SPEEDUP, MOST_POINTS_LOST = 0.9, 4, 1


def measure(workspace: Workspace, device: str, problems: int) -> dict[str, Any]:
    models, given = [], SortingSettings(resume=True, seed=workspace.seed, device=device)
    for objective in ("diffusion", "autoregressive"):
        settings = sorting.resolve(given, workspace, objective)
        data = sorting.load_data(settings, objective)
        models.append(sorting.build_model(settings, data, objective))
        if fit(CrossEntropy(models[-1]), data, settings).state != "finished":
            raise ForgeError("Training was stopped. Run this again to continue it.")
    scores = sorting.score(*models, data.tokenizer, settings.digits, problems)
    baseline = scores[0]
    close = [s for s in scores[:-1] if round(100 * (baseline.accuracy - s.accuracy), 6) <= MOST_POINTS_LOST]
    best = min(close, key=lambda score: score.seconds)
    target = hardware.pick_device(device)
    return {
        "device": torch.cuda.get_device_name(target) if target.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "problems": problems,
        "scores": [asdict(score) | {"speedup": baseline.seconds / score.seconds} for score in scores],
        "best": best.name,
        "target_met": baseline.accuracy >= LEAST_ACCURACY
        and baseline.seconds >= LEAST_SPEEDUP * best.seconds,
    }


def describe(report: dict[str, Any]) -> str:
    return "\n".join(
        [
            "{problems} unseen problems, one at a time; {device}, {threads} thread(s), torch {torch}".format(
                **report
            ),
            f"{'':28}{'right':>7}{'passes':>8}{'ms':>8}{'CPU ms':>8}{'speed':>8}",
            *(
                f"{s['name']:28}{s['accuracy']:7.1%}{s['passes']:8.2f}{s['seconds'] * 1e3:8.2f}"
                f"{s['cpu_seconds'] * 1e3:8.2f}{s['speedup']:7.1f}×"
                for s in report["scores"]
            ),
            f"Fastest within {MOST_POINTS_LOST} point of the first: {report['best']}.",
            f"Target ({LEAST_SPEEDUP}× on a model that is {LEAST_ACCURACY:.0%} right): "
            + ("met." if report["target_met"] else "missed."),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work_dir", type=Path, default=Path("work"))
    parser.add_argument("--preset", choices=sorting.PRESETS, default="cpu")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0, help="of training; another needs another work_dir")
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    try:
        workspace = Workspace(arguments.work_dir, arguments.preset, arguments.seed)
        report = measure(workspace, arguments.device, DenoiseSettings(problems=arguments.problems).problems)
    except ForgeError as error:
        sys.exit(str(error))
    print(json.dumps(report, indent=2) if arguments.json else describe(report))


if __name__ == "__main__":
    main()
