"""Notebook 07's experiment: small models trained on one task with each objective, and their decoding scores."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from forge_lab import hardware
from forge_lab.data.examples import TrainingData
from forge_lab.data.loaders.diffusion import diffusion_data, mask_id_of
from forge_lab.data.puzzles import WORDS, MaskedWords, Sorting, Task, Words, draw_problem, puzzle_data
from forge_lab.data.tokenizer import Tokenizer
from forge_lab.decoding import Denoising, denoise, generate_batch
from forge_lab.decoding.comparison import Score, block_strategies, compare, family, strategies
from forge_lab.errors import ForgeError
from forge_lab.models import ModelConfig, Transformer
from forge_lab.recipes import modern
from forge_lab.recipes.generate import complete
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import DenoiseSettings, GenerateSettings, SortingSettings
from forge_lab.training.resume import fill_settings, run_of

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
    "max_steps": 1200,
    "optimizer": "muon",
    "muon_momentum": 0.9,
    "max_lr": 8e-3,
    "min_lr": 8e-5,
    "embedding_lr": 0.05,
    "schedule": "wsd",
    "decay_share": 0.65,
    "val_every": 200,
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
    if settings.run_name or settings.run_dir:
        record = run_of(_named(settings, workspace, "diffusion")).record()
        if record:  # the first release knew only sorting, and recorded no task
            return settings.replace(task=record["settings"].get("task", "sorting"))
    return settings.replace(task="sorting" if "digits" in given or _is_digits(prompt) else "words")


def resolve(settings: SortingSettings, workspace: Workspace, objective: str) -> SortingSettings:
    """Return the settings of one run, filled from the run being resumed and then from the preset.

    `objective` is the last part of the run's name: one of `OBJECTIVES`, or any other label.
    """
    return fill_settings(_named(settings, workspace, objective), PRESETS[settings.task][workspace.preset])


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


def is_problem(prompt: str) -> bool:
    """Return whether a prompt is for a model trained here: digits such as `3141=`, or initials such as `AGLNS=`."""
    return _is_digits(prompt) or re.fullmatch(r"\s*[A-Za-z]+=\s*", prompt) is not None


def _is_digits(prompt: str) -> bool:
    return re.fullmatch(r"\s*[0-9][0-9\s]*=?\s*", prompt) is not None


def solve(
    task: Task, model: Transformer, tokenizer: Tokenizer, prompt: str, settings: GenerateSettings
) -> Solution:
    """Answer a prompt that the user typed, and check the answer."""
    settings = settings.replace(gen_length=task.answer_length)
    if isinstance(task, Sorting):
        return _sort(task, model, tokenizer, prompt, settings)
    initials = re.sub(r"[\s=]", "", prompt).upper()
    if not len(initials) == len(set(initials) & WORDS.keys()) == task.count:
        raise ForgeError(
            f"This model takes {task.count} different initials out of {''.join(WORDS)}, such as {task.example}. "
            "To sort digits, set task to sorting."
        )
    ids = tokenizer.encode(prompt := f"{initials}=")
    [decoding] = denoise(model, [ids], settings)
    answer = tokenizer.decode(decoding.tokens)
    words = ", ".join(WORDS[initial] for initial in initials)
    verdict = "That is right." if task.is_right(prompt, answer) else f"A right answer has {words}, each once."
    return Solution(decoding, ids, f"{initials} gives {answer}, says the model. {verdict}")


def _sort(
    task: Sorting, model: Transformer, tokenizer: Tokenizer, prompt: str, settings: GenerateSettings
) -> Solution:
    """Sort the prompt's digits. A short prompt is padded to the trained length, and the padding removed after."""
    digits, length = re.sub(r"\D", "", prompt), task.digits
    if not _is_digits(prompt) or len(digits) > length:
        raise ForgeError(
            f"This model sorts up to {length} digits, such as {task.example}. For more, raise digits."
        )
    padding = "".join(str(7 * index % 10) for index in range(length - len(digits)))
    ids = tokenizer.encode(f"{digits}{padding}=")
    [decoding] = denoise(model, [ids], settings)
    answer = tokenizer.decode(decoding.tokens)
    for digit in padding:
        answer = answer.replace(digit, "", 1)
    right = "".join(sorted(digits))
    verdict = f"{digits} sorts to {answer}, says the model. "
    verdict += "That is right." if answer == right else f"The right answer is {right}."
    if padding:
        verdict += f" It knows only problems of {length} digits, so {padding} was added and taken out again."
    return Solution(decoding, ids, verdict)


def strategies_for(task: Task, model: Transformer) -> dict[str, GenerateSettings]:
    """Return the decoding strategies that suit this kind of model, by name."""
    if model.config.block_size:
        return block_strategies(task.answer_length)
    if model.config.bidirectional:
        return strategies(task.answer_length, task.block_size)
    return {"autoregressive": GenerateSettings(gen_length=task.answer_length, graph=False)}


def score(
    task: Task, models: Sequence[Transformer], tokenizer: Tokenizer, problems: int, only: Collection[str] = ()
) -> list[Score]:
    """Score the strategies of each model, greedily, on the same unseen problems.

    Args:
        task: What the models were trained on.
        models: At most one each of a full diffusion, a block diffusion and an autoregressive model.
        tokenizer: That of their data.
        problems: How many problems each strategy solves.
        only: Families of strategies, such as "thresholds". By default all are scored.
    """
    solvers, families = {}, {}
    for model in models:
        for name, strategy in strategies_for(task, model).items():
            families[name] = family(model.config, strategy)
            if not only or families[name] in only:
                solvers[name] = partial(complete, model, tokenizer, settings=strategy)
    scores = compare(solvers, [draw_problem(task, index, "test") for index in range(problems)], task.is_right)
    return [replace(each, family=families[each.name]) for each in scores]


class Variety(NamedTuple):
    """How many of a strategy's samples for one problem are right, and how many of those differ."""

    name: str
    right: int
    different: int  # among the right answers


def variety(task: Task, models: Sequence[Transformer], tokenizer: Tokenizer, samples: int) -> list[Variety]:
    """Sample answers to one unseen problem at temperature 1, with the main strategies of each model.

    Accuracy alone would not tell a model that has learnt the task from one that always gives the same order.
    """
    main = (
        "one token a step",
        "all in one step",
        "threshold 0.9",
        "block model, threshold 0.9",
        "autoregressive",
    )
    prompt, rows = draw_problem(task, 0, "test").prompt, []
    for model in models:
        for name, strategy in strategies_for(task, model).items():
            if name in main:
                prompts, warm = [tokenizer.encode(prompt)] * samples, strategy.replace(temperature=1)
                results = generate_batch(model, prompts, warm, tokenizer=tokenizer, seeds=range(samples))
                right = [each.text for each in results if task.is_right(prompt, each.text or "")]
                rows.append(Variety(name, len(right), len(set(right))))
    return rows
