"""Group relative policy optimisation (Shao et al. 2024, arXiv:2402.03300), with the loss that TRL has by default.

That is the mean over a step's answer tokens from DAPO (Yu et al. 2025, arXiv:2503.14476), without a KL term. Each
sample is trained on once, by the weights that drew it, so no ratio is ever clipped.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor, nn

from forge_lab import decoding
from forge_lab.data.examples import IGNORE, TrainingData
from forge_lab.data.feedback import Fork, Question, digest_of
from forge_lab.errors import ForgeError, RewardError
from forge_lab.feedback.answers import AnswerObjective
from forge_lab.feedback.rewards import Judgement, load_reward
from forge_lab.feedback.sampler import sampler_config, sampler_of
from forge_lab.models import as_model
from forge_lab.models.custom_code import describe_values
from forge_lab.runs import Run
from forge_lab.settings import TuneSettings
from forge_lab.settings.generate import DrawSettings
from forge_lab.storage import write_json
from forge_lab.training.feed import Feed
from forge_lab.training.loop import Batch, Engine

logger = logging.getLogger(__name__)
DECODED_ROWS = {"cpu": 64, "cuda": 256}  # answers that are sampled together
# The answers' tokens in one row, unless their prompt is longer. Attention costs the square of a row.
ROW_TOKENS = 256
WATCHED_STEPS = 5  # over which groups with equal rewards are counted
KEPT_CHARACTERS = 4000  # of a text in answers.json


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Standardise rewards [groups, answers] within each group. A skipped answer, which is NaN, gets 0."""
    scored = np.ma.masked_invalid(rewards)
    found = (scored - scored.mean(1, keepdims=True)) / (scored.std(1, ddof=1, keepdims=True) + 1e-4)
    return np.ma.where(scored.ptp(1, keepdims=True) > 0, found, 0).filled(0)


class GRPO(AnswerObjective):
    """The policy gradient, summed over answer tokens. The loop divides by all the answer tokens of a step.

    Constructing it runs the files that `settings.reward` names.
    """

    def __init__(self, model: nn.Module, settings: TuneSettings) -> None:
        super().__init__(model)
        if not settings.reward:
            raise ForgeError("GRPO needs a reward. Set reward to a function, or to FILE.py:FUNCTION.")
        self.temperature, self.rewards = settings.temperature, load_reward(settings.reward).functions
        self.unsharded_config = sampler_config(as_model(model))

    def forward(self, input_ids: Tensor, targets: Tensor, branches: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        log_probs = self.log_probs(input_ids, targets, branches)
        ratios = (log_probs - log_probs.detach()).exp()  # 1, with the gradient of the log-probability
        return -(scores * ratios * (targets != IGNORE)).sum()

    def feed(self, engine: Engine, data: TrainingData, val_count: int) -> Feed:
        return _Rollouts(engine, data, val_count)


class _Answer(NamedTuple):
    ids: list[int]
    text: str
    cut_off: bool
    reward: float
    extras: dict[str, str]


class _Rollouts(Feed):
    """Samples a group of answers to each of a step's prompts from the current weights, and has them judged.

    Validation samples one answer to each held-out prompt. Its `val_loss` is minus the mean reward.
    """

    @property
    def _objective(self) -> GRPO:
        return cast(GRPO, self.engine.objective)

    @property
    def _settings(self) -> TuneSettings:
        return cast(TuneSettings, self.engine.settings)

    def digest(self) -> str:
        return digest_of(self._held_out(), describe_values({"reward": self._objective.rewards}))

    def check(self, resumed: bool) -> None:
        self._objective.choose_layout(self.engine, (self._settings.context or 0) + self._settings.gen_length)
        sampler_of(self.engine)

    def prepare(self, run: Run, steps: range, stopping: Callable[[], bool]) -> None:
        self._run, self._step, self._fields = run, steps.start, dict[str, float]()
        self._equal: deque[float] | None = deque(maxlen=min(len(steps), WATCHED_STEPS))

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        size, group = self._settings.examples_per_step, self._settings.group_size
        for step in steps:
            asked: list[Any] = [self.data.train[index] for index in range(step * size, (step + 1) * size)]
            asked = [question for question in asked if len(question.input_ids)]
            repeated = [question for question in asked for _ in range(group)]
            answers, metrics = self._answer(repeated, step + 1)
            weights = advantages(np.reshape([answer.reward for answer in answers], (-1, group)))
            self._step = step + 1
            self._fields = _summary(answers, metrics) | {"equal_groups": float((~weights.any(1)).mean())}
            self._report(repeated, answers)
            rows: list[Any] = [
                row
                for number, question in enumerate(asked)
                for row in self._rows(question, answers[number * group :][:group], weights[number])
            ]
            rows.sort(key=lambda row: -len(row.input_ids))
            # With nothing to learn, the optimizer still takes its step, as in TRL.
            rows = rows or [Fork.of([0], [[0]])._replace(scores=np.zeros(1, np.float32))]
            tokens = 0 if self.engine.group.rank else sum(len(answer.ids) for answer in answers)
            yield self.engine.rank_slice.batch(rows, range(len(rows)))._replace(target_count=tokens)

    def log_fields(self, parts: Mapping[str, float]) -> Mapping[str, float]:
        return {**super().log_fields(parts), **self._fields}

    def validate(self) -> dict[str, float]:
        if not self.val_count:
            return {}
        summary = _summary(*self._answer(self._held_out(), 0))
        return {f"val_{name}": value for name, value in summary.items()} | {"val_loss": -summary["reward"]}

    def _held_out(self) -> list[Any]:
        return [self.data.val[index] for index in range(self.val_count)]

    def _answer(
        self, questions: Sequence[Question], step: int
    ) -> tuple[list[_Answer], dict[str, list[float]]]:
        """Sample and judge an answer to each question. The ranks share the work, and all get every result."""
        (rank, world), settings = self.engine.group, self._settings
        own = range(len(questions) * rank // world, len(questions) * (rank + 1) // world)
        samples = self._sample([questions[index] for index in own], [(settings.seed, step, i) for i in own])
        ids, tokenizer = [sample.tokens for sample in samples], self.data.tokenizer
        assert tokenizer
        texts = tokenizer.backend.decode_batch(ids, skip_special_tokens=True)
        epoch = self._step * settings.examples_per_step / len(self.data.train)
        state = SimpleNamespace(global_step=self._step, max_steps=settings.max_steps, epoch=epoch)
        result: Any
        try:
            judged = Judgement(self._objective.rewards, [questions[i] for i in own], ids, texts, state)
            extras = [{k: str(v[n]) for k, v in judged.extras.items() if n < len(v)} for n in range(len(ids))]
            cut_off = [sample.finish_reason != "end" for sample in samples]
            result = list(map(_Answer, ids, texts, cut_off, judged.rewards.tolist(), extras)), judged.metrics
        except RewardError as error:  # every rank must raise it, since all take part in saving
            result = error
        answers, metrics = [], dict[str, list[float]]()
        for each in self.engine.group.gather(result):
            if isinstance(each, RewardError):
                raise each
            answers += each[0]
            for name, values in each[1].items():
                metrics.setdefault(name, []).extend(values)
        return answers, metrics

    def _sample(self, questions: list[Question], keys: list[tuple[int, ...]]) -> list[decoding.Generation]:
        """Sample from this step's weights. Each answer's noise comes from its own key, and from nothing else."""
        engine, model, tokenizer = self.engine, sampler_of(self.engine), self.data.tokenizer
        with engine.accelerator.autocast() if model is engine.model else nullcontext():
            return decoding.generate_batch(
                model,
                [question.input_ids.tolist() for question in questions],
                DrawSettings(gen_length=self._settings.gen_length, temperature=self._objective.temperature),
                end_ids={*engine.model.end_ids, *([tokenizer.eos_id] if tokenizer else [])},
                seeds=[int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]) for key in keys],
                batch_size=DECODED_ROWS[engine.accelerator.device.type],
            )

    def _rows(self, question: Question, answers: list[_Answer], weights: np.ndarray) -> Iterator[Fork]:
        """Lay a group's answers out in rows. One without an advantage has no gradient, and is left out."""
        room = max(ROW_TOKENS, len(question.input_ids)) if self._objective.shares_prompts else 0
        rows: list[list[int]] = []
        for index in sorted(np.flatnonzero(weights).tolist(), key=lambda index: -len(answers[index].ids)):
            fitting = (row for row in rows if sum(len(answers[i].ids) for i in (*row, index)) <= room)
            if (row := next(fitting, None)) is None:
                rows.append(row := [])
            row.append(index)
        for row in rows:
            fork = Fork.of(question.input_ids.tolist(), [answers[index].ids for index in row])
            yield fork._replace(scores=np.array([0, *weights[row]], np.float32)[fork.branches])

    def _report(self, questions: list[Question], answers: list[_Answer]) -> None:
        """Store the step's answers for the dashboard, and warn once if most recent groups taught nothing."""
        if self.engine.group.rank:
            return
        shown = [
            {
                "prompt": (q.prompt if isinstance(q.prompt, str) else q.prompt[-1]["content"])[
                    -KEPT_CHARACTERS:
                ],
                "answer": answer.text[:KEPT_CHARACTERS],
                "reward": None if math.isnan(answer.reward) else answer.reward,
                "cut_off": answer.cut_off,
                "extras": {name: text[:KEPT_CHARACTERS] for name, text in answer.extras.items()},
            }
            for q, answer in zip(questions, answers, strict=True)
        ]
        write_json(self._run.answers_path, {"step": self._step, "answers": shown})
        if self._equal is not None:
            self._equal.append(self._fields["equal_groups"])
            if len(self._equal) == self._equal.maxlen and (share := np.mean(self._equal)) > 0.5:
                self._equal = None
                logger.warning(
                    "By step %d, the answers to %.0f%% of recent prompts had equal rewards, and so taught nothing. "
                    "If the task is not learnt yet, give partial credit, or raise group_size or temperature.",
                    *(self._step, 100 * share),
                )


def _summary(answers: list[_Answer], metrics: dict[str, list[float]]) -> dict[str, float]:
    """Return what is logged of some answers. A figure without a value is NaN, which the log has as null."""
    rewards = np.ma.masked_invalid([answer.reward for answer in answers])
    figures = {name: np.ma.masked_invalid(values).mean() for name, values in metrics.items()} | {
        "reward": rewards.mean(),
        "reward_std": rewards.std(ddof=1),
        "length": np.mean([len(answer.ids) for answer in answers]),
        "cut_off": np.mean([answer.cut_off for answer in answers]),
    }
    return {name: float(np.ma.filled(value, math.nan)) for name, value in figures.items()}
