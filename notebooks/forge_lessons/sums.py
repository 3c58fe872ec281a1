"""Notebook 10: questions whose answers can be checked, and what a model answers to them."""

import hashlib
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forge_lab.data.feedback import Fork, Question
from forge_lab.decoding import generate_batch
from forge_lab.feedback import DPO, GRPO, advantages
from forge_lab.feedback.rewards import Judgement, load_reward
from forge_lab.models.custom_code import describe_values
from forge_lab.recipes import tune
from forge_lab.recipes.llm import LLM
from forge_lab.recipes.workspace import Workspace
from forge_lab.settings import GenerateSettings, TuneSettings
from forge_lab.settings.tune import Reward
from forge_lab.storage import atomic_write
from forge_lab.training.resume import settle

__all__ = ["DPO", "GRPO", "advantages", "as_row", "plan", "sample"]

RUN_NAME = "rewarded"
LARGEST = {"smoke": 9, "cpu": 20, "gpu": 999}  # of the numbers that are added
MOST_QUESTIONS = 5000
# Without a model, the base is notebook 04's.
PRESETS: dict[str, dict[str, Any]] = {
    "smoke": {"max_steps": 4, "gen_length": 8, "val_every": 2},
    "cpu": {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "max_steps": 12,
        "batch_size": 4,
        "gen_length": 16,
        "val_every": 4,
        "val_examples": 64,
    },
    "gpu": {
        "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "max_steps": 150,
        "batch_size": 16,
        "grad_accum": 1,
        "gen_length": 32,
        "val_every": 10,
        "val_examples": 256,
    },
}


class Answers(NamedTuple):
    """Sampled answers. Their `ids` include any end token, and a skipped one's reward is NaN."""

    ids: list[list[int]]
    texts: list[str]
    rewards: Tensor


def plan(settings: TuneSettings, rewards: Sequence[Callable[..., Any]], workspace: Workspace) -> TuneSettings:
    """Return the settings for learning from `rewards`, by default on the preset's sums.

    The run's folder ends in a hash of the rewards' code, so an edit starts a new run.
    """
    reward = load_reward(settings.reward) if settings.reward else Reward.of(rewards)
    code = json.dumps(describe_values({"reward": reward.functions}), sort_keys=True)
    parts = settings.run_name, RUN_NAME, hashlib.sha256(code.encode()).hexdigest()[:6]
    chosen = workspace.with_run_dir(settings.replace(reward=reward), "_".join(filter(None, parts)))
    if "epochs" in chosen.given():  # they replace the preset's length
        chosen = chosen.with_defaults({"max_steps": None})
    defaults = {"dataset": str(_write_sums(workspace)), "chat": True, "val_fraction": 0.2}
    return tune.resolve(settle(chosen, defaults | PRESETS[workspace.preset]), workspace)


def _write_sums(workspace: Workspace) -> Path:
    """Return a JSON Lines file of sums and their answers, writing it once."""
    largest = LARGEST[workspace.preset]
    if not (path := workspace.shards_dir.with_name(f"sums_to_{largest}.jsonl")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            for number in random.Random(0).sample(range(largest**2), min(largest**2, MOST_QUESTIONS)):
                first, second = (1 + each for each in divmod(number, largest))
                row = {"prompt": f"What is {first} + {second}?", "answer": first + second}
                file.write(json.dumps(row).encode() + b"\n")
    return path


def sample(llm: LLM, questions: Sequence[Question], settings: TuneSettings) -> Answers:
    """Sample an answer to each question and have it judged, as training does."""
    assert llm.tokenizer
    results = generate_batch(
        llm.model,
        [question.input_ids.tolist() for question in questions],
        GenerateSettings(gen_length=settings.gen_length, temperature=settings.temperature),
        end_ids={*llm.model.end_ids, llm.tokenizer.eos_id},
        seeds=range(settings.seed, settings.seed + len(questions)),
    )
    ids = [result.tokens for result in results]
    texts = llm.tokenizer.backend.decode_batch(ids, skip_special_tokens=True)
    state = SimpleNamespace(global_step=0, max_steps=settings.max_steps, epoch=0)
    judged = Judgement(load_reward(settings.reward or "").functions, questions, ids, texts, state)
    return Answers(ids, texts, torch.tensor(judged.rewards, dtype=torch.float32))


def as_row(prompt: list[int], answers: Sequence[list[int]]) -> tuple[Tensor, ...]:
    """Lay out a prompt and its answers for the package's losses: `input_ids`, `targets` and `branches`.

    Each is [1, tokens]. A token's branch is 0 in the prompt, 1 in the first answer, and so on.
    """
    return tuple(torch.tensor(part)[None] for part in Fork.of(prompt, answers)[:3])
