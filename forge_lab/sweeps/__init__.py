"""A sweep: a grid of runs of one job. Each is named for its values, and all are checked before the first starts."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from forge_lab.errors import ForgeError
from forge_lab.feedback.rewards import load_reward
from forge_lab.launch.queue import cards_for, run_queue
from forge_lab.models.custom_code import describe_values
from forge_lab.recipes import any_job, llm, origins
from forge_lab.run_list import NOT_COMPARED
from forge_lab.runs import Run, run_of
from forge_lab.settings import LaunchSettings, TrainSettings
from forge_lab.sweeps.grid import CODE, combinations, run_dirs, take_code
from forge_lab.sweeps.trials import Trial, blaming, checked, pending


def sweep(
    kind: type[TrainSettings], vary: Mapping[str, Any], flags: Mapping[str, Any], how: LaunchSettings
) -> Path:
    """Check and train the runs of a sweep, as `forge_lab.sweep` describes. Return its folder."""
    folder = run_of(kind(run_dir=flags.get("run_dir"))).path.resolve()
    if Run(folder).exists():
        raise ForgeError(f"{folder} holds a run. Give a sweep a run_dir of its own.")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ForgeError("A sweep starts its own processes. Leave out torchrun, and set nproc.")
    for name in ("run_name", "extra_steps"):
        if flags.get(name):
            raise ForgeError(f"A sweep takes no {name}. It names its runs, and max_steps gives their length.")
    fixed = {name: value for name, value in flags.items() if name not in NOT_COMPARED}
    points = combinations(vary, kind, CODE)
    if both := vary.keys() & fixed.keys():
        raise ForgeError(f"{min(both)} is both varied and set. Leave one of them out.")
    own_model = any(callable((fixed | given).get("build")) for _, given in points)
    stored: dict[int, tuple[Path, Any]] = {}  # for each model in memory, its one copy and any builder

    def trial(values: dict[str, Any], given: dict[str, Any], run_dir: Path) -> Trial:
        code = take_code(given)
        described = describe_values(code)
        for role in ("init", "model"):
            if isinstance(model := given.get(role), llm.LLM | nn.Module):
                if id(model) not in stored:
                    loaded = llm.load(model, build=fixed.get("build"))
                    stored[id(model)] = origins.store(loaded.model, loaded.tokenizer, Run(folder))
                given[role], build = stored[id(model)]
                if build and "build" in vary:
                    raise ForgeError(
                        f"{role} is a model of your own, which build cannot replace. Vary {role}."
                    )
                code = code if "build" in vary else code | {"build": build}
        settings = any_job.resolve(kind(**given, run_dir=run_dir, resume=True), own_model=own_model)
        if reward := getattr(settings, "reward", None):
            described |= describe_values({"reward": load_reward(reward).functions})
        return Trial(values, settings, partial(any_job.run, **code), described)

    trials, folders = [], run_dirs(folder, [values for values, _ in points])
    for (values, given), run_dir in zip(points, folders, strict=True):
        with blaming(run_dir):
            trials.append(trial(values, fixed | given, run_dir))
    trials = checked(trials)
    if len(devices := {each.settings.device for each in trials}) > 1:
        raise ForgeError("A sweep's runs share one kind of device. Sweep each device in a call of its own.")
    cards = cards_for(devices.pop(), how.nproc)
    run_queue(folder, [(each.job, each.settings) for each in pending(trials)], how, cards)
    return folder
