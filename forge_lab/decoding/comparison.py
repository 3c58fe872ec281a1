"""Ways of decoding, scored side by side on problems with known answers."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from forge_lab.decoding.continuations import Generation
from forge_lab.errors import ForgeError
from forge_lab.settings import GenerateSettings


@dataclass(frozen=True)
class Score:
    """Means over the problems, each decoded alone. An answer is right only if all of it is."""

    name: str
    accuracy: float
    passes: float
    seconds: float
    cpu_seconds: float  # far below `seconds` times the threads, it shows that the machine was busy


def strategies(length: int, block_length: int) -> dict[str, GenerateSettings]:
    """The usual ways to fill `length` masks. The first is the baseline."""
    # No graphs: only the strategies with many passes would pay for a capture, on every problem.
    whole = GenerateSettings(gen_length=length, block_length=length, graph=False)
    blocks = whole.replace(block_length=block_length)
    return {
        "one token a step": whole,
        "random order": whole.replace(remasking="random"),
        "guidance 0.5": whole.replace(cfg_scale=0.5),
        "blocks, no cache": blocks,
        "prefix cache": blocks.replace(cache="prefix"),
        "dual cache": blocks.replace(cache="dual"),
        "four tokens a step": whole.replace(steps=-(-length // 4)),
        "all in one step": whole.replace(steps=1),
        "threshold 0.9": whole.replace(threshold=0.9),
        "factor 1": whole.replace(factor=1),
        "prefix cache, threshold 0.9": blocks.replace(cache="prefix", threshold=0.9),
        "dual cache, threshold 0.9": blocks.replace(cache="dual", threshold=0.9),
    }


def compare(
    solvers: Mapping[str, Callable[[str], Generation]], problems: Sequence[tuple[str, str]]
) -> list[Score]:
    """Score each solver on (prompt, answer) pairs. They take turns, so a busy machine slows them all alike."""
    if not problems:
        raise ForgeError("There is nothing to compare on. Give at least one problem.")
    for solve in solvers.values():
        solve(problems[0][0])  # a first call pays for setting up
    figures: dict[str, list[list[float]]] = {name: [] for name in solvers}
    for prompt, answer in problems:
        for name, solve in solvers.items():
            began, cpu_began = time.perf_counter(), time.process_time()
            result = solve(prompt)
            times = [time.perf_counter() - began, time.process_time() - cpu_began]
            figures[name].append([result.text == answer, result.forward_passes, *times])
    return [Score(name, *np.mean(rows, axis=0).tolist()) for name, rows in figures.items()]
