"""The commands that train. Imports stand inside the functions, so that `--help` loads no torch."""

import signal
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from forge_lab.settings import LaunchSettings

if TYPE_CHECKING:
    from forge_lab.training import FitResult


def pretrain(arguments: Namespace) -> int:
    """Pretrain a small language model on shards."""
    from forge_lab.recipes.pretrain import pretrain

    return _train(pretrain, arguments.settings, arguments.launch)


def qat(arguments: Namespace) -> int:
    """Train a ternary model: on text (stage 1), then on instructions (stage 2)."""
    from forge_lab.recipes.qat import qat, resolve

    settings = arguments.settings
    if settings.stage == 2 and not arguments.launch.in_process:
        settings = resolve(settings)  # stage 2's folder may be inside run_dir
    return _train(qat, settings, arguments.launch)


def tune(arguments: Namespace) -> int:
    """Tune a LoRA adapter on instructions, by default for CUDA-to-ROCm migration."""
    from forge_lab.recipes.tune import tune

    return _train(tune, arguments.settings, arguments.launch)


def _train(job: Callable[[Any], "FitResult"], settings: Any, how: LaunchSettings) -> int:
    """Run `job` here or in fresh processes, as `how` says, and return the exit status."""
    from forge_lab.launch.rank import as_rank
    from forge_lab.launch.trainers import launch
    from forge_lab.runs import Run

    if how.in_process:
        with as_rank(settings.device):
            return _report(job(settings))
    result, run = launch(job, settings, how), Run(settings.run_dir)
    if result or not how.detach:
        return _report(result)
    print(f"Training in the background, in {run.path}. It prints to {run.output_path.name} there.")
    print(f"To save and stop, create the file {run.stop_path}.")
    return 0


def _report(result: "FitResult | None") -> int:
    """Print the result, and return the exit status: 0 if the run finished, 130 if it was stopped."""
    print(result or "Stopped before the first step.")
    return 0 if result and result.state == "finished" else 128 + signal.SIGINT
