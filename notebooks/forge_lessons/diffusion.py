"""Notebook 07: small models trained on one task with each objective, and how well each way of decoding does."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from html import escape
from itertools import cycle
from statistics import fmean
from typing import Any, Literal, NamedTuple

import ipywidgets
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from forge_lab import hardware
from forge_lab.data import Tokenizer, TrainingData, diffusion_data, mask_id_of
from forge_lab.decoding import Denoising, denoise, generate_batch
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig, Transformer
from forge_lab.recipes import modern
from forge_lab.recipes.generate import complete
from forge_lab.recipes.workspace import Workspace
from forge_lab.runs import run_of
from forge_lab.settings import GenerateSettings
from forge_lab.training.resume import settle
from forge_lab.widgets import Table, player
from forge_lab.widgets.display import literal_legend
from forge_lab.widgets.waiting import WaitingSign
from forge_lessons.puzzles import (
    MaskedWords,
    Problem,
    Sorting,
    Task,
    Words,
    draw_problem,
    is_digits,
    is_problem,
    puzzle_data,
)
from forge_lessons.settings import DenoiseSettings, SortingSettings

Objective = Literal["diffusion", "block", "autoregressive"]
OBJECTIVES: tuple[Objective, ...] = ("diffusion", "block", "autoregressive")
LLADA = "GSAI-ML/LLaDA-8B-Instruct"
LLADA_NEEDS_GB = 19  # 16 for its weights in bf16, and room to compute

_SORTING = {
    "max_steps": 4000,
    "batch_size": 16,
    "grad_accum": 1,
    "max_lr": 1e-3,
    "min_lr": 1e-5,
    "log_every": 25,
    "val_every": 250,
    "val_examples": 320,
    "save_every": 1000,
    "num_workers": 0,
    "dtype": "fp32",  # at this size, neither bf16 nor compiling is faster
    "compile": False,
}
_WORDS = _SORTING | {
    "max_steps": 2400,
    "optimizer": "muon",
    "muon_momentum": 0.9,
    "max_lr": 8e-3,
    "min_lr": 8e-5,
    "embedding_lr": 0.05,
    "schedule": "wsd",
    "decay_share": 0.65,
    "val_every": 400,
}
_SMOKE = {"val_every": 50, "val_examples": 64}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "words": {"smoke": _WORDS | _SMOKE | {"max_steps": 50}, "cpu": _WORDS, "gpu": _WORDS},
    "sorting": {
        "smoke": _SORTING | _SMOKE | {"digits": 8, "max_steps": 150},
        "cpu": _SORTING,
        "gpu": _SORTING,
    },
}


def choose_task(settings: SortingSettings, workspace: Workspace, prompt: str = "") -> SortingSettings:
    """Set `task` if the user did not: that of a named run, else sorting if digits are asked for, else words."""
    given = settings.given()
    if given.get("task") == "words" and "digits" in given:
        raise ForgeError("digits is a setting of the sorting task. Leave it out, or set task to sorting.")
    if "task" in given:
        return settings
    named = settings.run_name or settings.run_dir
    if named and (record := run_of(_named(settings, workspace, "diffusion")).record()):
        return settings.replace(task=record["settings"]["task"])
    return settings.replace(task="sorting" if "digits" in given or is_digits(prompt) else "words")


def resolve(settings: SortingSettings, workspace: Workspace, objective: str) -> SortingSettings:
    """Return the settings of one run, filled from the run being resumed and then from the preset.

    `objective` is the last part of the run's name: one of `OBJECTIVES`, or any other label.
    """
    return settle(_named(settings, workspace, objective), PRESETS[settings.task][workspace.preset])


def _named(settings: SortingSettings, workspace: Workspace, objective: str) -> SortingSettings:
    """Return `settings` with the name and folder of the run for `objective`."""
    name = f"{settings.run_name or settings.task}_{objective}"
    run_dir = settings.run_dir / objective if settings.run_dir else workspace.run_dir(name)
    return settings.replace(run_dir=run_dir, run_name=name, task=settings.task)


def resolve_decoding(settings: DenoiseSettings, workspace: Workspace) -> DenoiseSettings:
    """Fill what the user did not set. The `gpu` preset takes LLaDA-8B-Instruct, unless the card is too small."""
    defaults: dict[str, Any] = {}
    if not settings.given().keys() & {"steps", "factor", "remasking"}:
        defaults["threshold"] = 0.9
    if workspace.preset == "smoke":
        defaults["problems"] = 10
    if workspace.preset == "gpu" and not is_problem(settings.prompt):
        device = hardware.pick_device(settings.device)
        if device.type == "cpu" or torch.cuda.mem_get_info(device)[1] >= LLADA_NEEDS_GB * 1e9:
            defaults["pretrained"] = LLADA
    settings = settings.with_defaults(defaults)
    # Without a cache, each of LLaDA's passes would compute the whole row.
    return settings.with_defaults({"chat": True, "cache": "dual"} if settings.pretrained == LLADA else {})


def task_of(settings: SortingSettings) -> Task:
    """Return the task that `settings` name."""
    return Words() if settings.task == "words" else Sorting(settings.digits)


def load_data(settings: SortingSettings, objective: Objective) -> TrainingData:
    """Return the task's examples: masked for the two diffusion objectives, and next-token ones for the twin."""
    task = task_of(settings)
    data = puzzle_data(
        task, settings.seed, head_starts=objective == "diffusion" and isinstance(task, Sorting)
    )
    if objective == "autoregressive":
        return data
    block_size = task.block_size if objective == "block" else None
    masked = diffusion_data(data, mask_id := mask_id_of(data), settings.seed, block_size=block_size)
    if isinstance(task, Sorting):
        return masked
    return replace(masked, train=MaskedWords(data.train, mask_id, settings.seed, block_size=block_size))


def build_model(settings: SortingSettings, data: TrainingData, objective: Objective) -> Transformer:
    """Return an untrained model. One task's models differ only in their attention masks."""
    task = task_of(settings)
    config = ModelConfig(
        vocab_size=data.vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=task.prompt_length + task.answer_length,
        rope_theta=100.0,  # the usual 10,000 leaves most features too slow to tell so few positions apart
        mask_token_id=None if objective == "autoregressive" else mask_id_of(data),
        block_size=task.block_size if objective == "block" else None,
    )
    if isinstance(task, Sorting):
        return Transformer(config, seed=settings.seed)
    config = replace(config, qk_norm=True, tie_word_embeddings=False)
    return modern.initialise(Transformer(config, seed=settings.seed))


class Solution(NamedTuple):
    """A model's answer: its decoding, the prompt's ids, and a sentence that says whether it is right."""

    decoding: Denoising
    ids: list[int]
    verdict: str


def solve(
    task: Task, model: Transformer, tokenizer: Tokenizer, typed: str, settings: GenerateSettings
) -> Solution:
    """Answer a problem that a reader typed, and check the answer."""
    ids = tokenizer.encode(task.prompt_for(typed))
    [decoding] = denoise(model, [ids], settings.replace(gen_length=task.answer_length))
    return Solution(decoding, ids, task.verdict(typed, tokenizer.decode(decoding.tokens)))


def prompt_box(
    task: Task, model: Transformer, tokenizer: Tokenizer, settings: GenerateSettings
) -> ipywidgets.VBox:
    """Make a box that solves a typed problem, and shows the decoding in a player."""
    text = ipywidgets.Text(placeholder=task.example, continuous_update=False)  # its value changes on Enter
    button, view = ipywidgets.Button(description="Solve", button_style="primary"), ipywidgets.HTML()

    def show(_event: object) -> None:
        try:
            decoding, ids, verdict = solve(task, model, tokenizer, text.value, settings)
            view.value = Table([], [], [verdict]).html() + player(decoding, ids, tokenizer).data
        except ForgeError as error:
            view.value = escape(str(error))

    text.observe(show, "value")
    button.on_click(show)
    return ipywidgets.VBox([ipywidgets.HBox([text, button, WaitingSign(button)]), view])


def strategies(task: Task, model: Transformer) -> dict[str, tuple[str, GenerateSettings]]:
    """Return the ways to decode with this kind of model by name, each with its family: its line in the chart."""
    length = task.answer_length
    # No graphs: only the strategies with many passes would pay for a capture, on every problem.
    careful = GenerateSettings(gen_length=length, graph=False)
    if not model.config.bidirectional:
        return {"autoregressive": ("autoregressive twin", careful)}
    if model.config.block_size:
        exact, confident = "block model, exact cache", careful.replace(threshold=0.9)
        return {
            "block model, one token a step": (exact, careful),
            "block model, threshold 0.9": (exact, confident),
            "block model, threshold 0.9, no cache": (exact, confident.replace(cache="none")),
            "block model, threshold 0.9, two open": (exact, confident.replace(open_blocks=2)),
            "block model, a block a step": ("block model, blind", careful.replace(threshold=0)),
        }
    whole, blocks = careful.replace(block_length=length), careful.replace(block_length=task.block_size)
    blind, prefix, dual = "blind commits", "approximate prefix cache", "approximate dual cache"
    return {
        "one token a step": (blind, whole),
        "random order": ("", whole.replace(remasking="random")),
        "guidance 0.5": ("", whole.replace(cfg_scale=0.5)),
        "blocks, no cache": ("", blocks),
        "prefix cache": (prefix, blocks.replace(cache="prefix")),
        "dual cache": (dual, blocks.replace(cache="dual")),
        "two tokens a step": (blind, whole.replace(steps=-(-length // 2))),
        "four tokens a step": (blind, whole.replace(steps=-(-length // 4))),
        "all in one step": (blind, whole.replace(steps=1)),
        **{f"threshold {p}": ("thresholds", whole.replace(threshold=p)) for p in (0.99, 0.9, 0.5, 0.3)},
        "factor 1": ("", whole.replace(factor=1)),
        "blocks, no cache, threshold 0.9": ("", blocks.replace(threshold=0.9)),
        "prefix cache, threshold 0.9": (prefix, blocks.replace(cache="prefix", threshold=0.9)),
        "dual cache, threshold 0.9": (dual, blocks.replace(cache="dual", threshold=0.9)),
    }


@dataclass(frozen=True)
class StrategyScore:
    """A strategy's means over the problems. A partly right answer counts as wrong."""

    name: str
    accuracy: float
    passes: float
    seconds: float
    tokens: float
    family: str = ""

    @property
    def tokens_a_pass(self) -> float:
        return self.tokens / self.passes


def time_in_turns(solvers: Mapping[str, Callable[[str], object]], prompts: Sequence[str]) -> dict[str, float]:
    """Return each solver's mean seconds for a prompt. They take turns, so a busy machine slows them all alike."""
    for solver in solvers.values():
        solver(prompts[0])  # a first call pays for setting up
    seconds = dict.fromkeys(solvers, 0.0)
    for prompt in prompts:
        for name, solver in solvers.items():
            began = time.perf_counter()
            solver(prompt)
            seconds[name] += (time.perf_counter() - began) / len(prompts)
    return seconds


def score(
    task: Task, models: Sequence[Transformer], tokenizer: Tokenizer, problems: int, only: Collection[str] = ()
) -> list[StrategyScore]:
    """Score the strategies of each model, greedily, on the same unseen problems.

    Args:
        task: What the models were trained on.
        models: At most one each of a full diffusion, a block diffusion and an autoregressive model.
        tokenizer: That of their data.
        problems: How many problems each strategy solves.
        only: Families of strategies, such as "thresholds". By default all are scored.
    """
    prompts = [unseen(task, index).prompt for index in range(problems)]
    ids, solvers, scores = list(map(tokenizer.encode, prompts)), {}, []
    for model in models:
        for name, (family, settings) in strategies(task, model).items():
            if not only or family in only:
                solvers[name] = partial(complete, model, tokenizer, settings=settings)
                results = generate_batch(model, ids, settings, tokenizer=tokenizer, batch_size=100)
                right = fmean(map(task.is_right, prompts, (each.text or "" for each in results)))
                passes = fmean(each.forward_passes for each in results)
                scores.append(StrategyScore(name, right, passes, 0, task.answer_length, family))
    seconds = time_in_turns(solvers, prompts[::10])  # one at a time is slow, so only every tenth
    return [replace(each, seconds=seconds[each.name]) for each in scores]


def unseen(task: Task, index: int = 0) -> Problem:
    """Return a test problem. No order of its prompt was trained on."""
    return draw_problem(task, index, "test")


def variety(task: Task, models: Sequence[Transformer], tokenizer: Tokenizer, samples: int) -> Table:
    """Sample one unseen problem at temperature 1 with the main strategies, and count the different right answers.

    Accuracy alone would not tell a model that has learnt the task from one that always gives the same order.
    """
    main = (
        "one token a step",
        "all in one step",
        "threshold 0.9",
        "block model, one token a step",
        "block model, threshold 0.9",
        "autoregressive",
    )
    prompt, rows = unseen(task).prompt, []
    for model in models:
        for name, (_, settings) in strategies(task, model).items():
            if name in main:
                prompts, warm = [tokenizer.encode(prompt)] * samples, settings.replace(temperature=1)
                results = generate_batch(
                    model, prompts, warm, tokenizer=tokenizer, seeds=range(samples), batch_size=100
                )
                right = [each.text for each in results if task.is_right(prompt, each.text or "")]
                rows.append([name, len(right), len(set(right))])
    header = ["strategy", f"right, of {samples} samples", "different right answers"]
    return Table(header, rows, [f"Right answers to {prompt} in all: {task.right_answers}."])


def score_table(scores: Sequence[StrategyScore]) -> Table:
    """Tabulate each strategy's accuracy, passes and time. Speed is relative to the first of `scores`."""
    return Table(
        ["strategy", "right", "passes", "tokens a pass", "ms a problem", "speed"],
        [
            [
                s.name,
                f"{s.accuracy:.1%}",
                f"{s.passes:.1f}",
                f"{s.tokens_a_pass:.2f}",
                f"{s.seconds * 1e3:.1f}",
                f"{scores[0].seconds / s.seconds:.1f}×",
            ]
            for s in scores
        ],
    )


def score_chart(scores: Sequence[StrategyScore]) -> Figure:
    """Plot accuracy against tokens a pass and against speed, with a line for each family of strategies.

    Scores without a family are left out, unless none has one. Markers are hollow, because many coincide.
    """
    lines: dict[str, list[StrategyScore]] = {}
    for score in [score for score in scores if score.family] or scores:
        lines.setdefault(score.family or score.name, []).append(score)
    figure = Figure(figsize=(11, 4), layout="constrained")
    by_tokens, by_speed = figure.subplots(1, 2, sharey=True)
    for line, marker in zip(lines.values(), cycle("osDd^v<>pPXh*")):
        line.sort(key=lambda score: score.tokens_a_pass)
        right = [100 * score.accuracy for score in line]
        style = {"marker": marker, "markersize": 9, "markeredgewidth": 1.6, "fillstyle": "none"}
        by_tokens.plot([score.tokens_a_pass for score in line], right, **style)
        by_speed.plot([scores[0].seconds / score.seconds for score in line], right, **style)
    for axes, label in ((by_tokens, "tokens a pass"), (by_speed, "speed, relative to the table's first row")):
        axes.set(xscale="log", xlabel=label)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    by_tokens.set(ylabel="right answers (%)", ylim=(-4, 104))
    literal_legend(figure, list(by_tokens.lines), list(lines), loc="outside right center", labelspacing=0.8)
    return figure
