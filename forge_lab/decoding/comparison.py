"""Compare decoding strategies on problems whose answers can be checked."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from forge_lab.decoding.continuations import Generation
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig
from forge_lab.settings import GenerateSettings


@dataclass(frozen=True)
class Score:
    """A strategy's means over the problems, each decoded alone. A partly right answer counts as wrong."""

    name: str
    accuracy: float
    passes: float
    seconds: float
    cpu_seconds: float  # if this is far below `seconds` times the threads, the machine was busy
    tokens: float = 1.0
    family: str = ""  # a chart joins the scores of one family with a line

    @property
    def tokens_a_pass(self) -> float:
        return self.tokens / self.passes


def strategies(length: int, block_length: int) -> dict[str, GenerateSettings]:
    """Return the usual strategies for a full-attention model to fill `length` masks. The first is the baseline."""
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
        "two tokens a step": whole.replace(steps=-(-length // 2)),
        "four tokens a step": whole.replace(steps=-(-length // 4)),
        "all in one step": whole.replace(steps=1),
        **{f"threshold {least}": whole.replace(threshold=least) for least in (0.99, 0.9, 0.5, 0.3)},
        "factor 1": whole.replace(factor=1),
        "blocks, no cache, threshold 0.9": blocks.replace(threshold=0.9),
        "prefix cache, threshold 0.9": blocks.replace(cache="prefix", threshold=0.9),
        "dual cache, threshold 0.9": blocks.replace(cache="dual", threshold=0.9),
    }


def block_strategies(length: int) -> dict[str, GenerateSettings]:
    """Return the usual strategies for a block model to fill `length` masks. All but one use its exact cache."""
    careful = GenerateSettings(gen_length=length, graph=False)
    confident = careful.replace(threshold=0.9)
    return {
        "block model, one token a step": careful,
        "block model, threshold 0.9": confident,
        "block model, threshold 0.9, no cache": confident.replace(cache="none"),
        "block model, threshold 0.9, two open": confident.replace(open_blocks=2),
        "block model, a block a step": careful.replace(threshold=0),
    }


def family(config: ModelConfig, settings: GenerateSettings) -> str:
    """Name the line of a chart to which a strategy belongs."""
    if not config.bidirectional:
        return "autoregressive twin"
    if config.block_size:
        return "block model, blind" if settings.threshold == 0 else "block model, exact cache"
    if settings.cache in ("prefix", "dual"):
        return f"approximate {settings.cache} cache"
    in_blocks = settings.block_length < settings.gen_length
    if in_blocks or settings.cfg_scale or settings.factor or settings.remasking == "random":
        return ""
    return "blind commits" if settings.threshold is None else "thresholds"


def compare(
    solvers: Mapping[str, Callable[[str], Generation]],
    problems: Sequence[tuple[str, str]],
    is_right: Callable[[str, str], bool] | None = None,
) -> list[Score]:
    """Score each solver. They take turns on each problem, so a busy machine slows them all alike.

    Args:
        solvers: Functions from a prompt to its generation, by name.
        problems: Pairs of a prompt and a right answer.
        is_right: Judges a prompt's answer, where several are right. By default only the pair's is right.
    """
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
            right = is_right(prompt, result.text or "") if is_right else result.text == answer
            figures[name].append([right, result.forward_passes, *times, len(result.tokens)])
    return [Score(name, *np.mean(rows, axis=0).tolist()) for name, rows in figures.items()]
