"""Direct preference optimisation (Rafailov et al. 2023, arXiv:2305.18290), with the reference's scores stored."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from forge_lab.data.examples import IGNORE, TrainingData
from forge_lab.data.instructions import content_of
from forge_lab.errors import ForgeError, first_line
from forge_lab.feedback.answers import AnswerObjective
from forge_lab.runs import Run
from forge_lab.settings import TuneSettings
from forge_lab.storage import PARTIAL, fsync
from forge_lab.training.checks import check_validation
from forge_lab.training.feed import Feed
from forge_lab.training.loop import Batch, Engine
from forge_lab.training.objectives import loss_parts
from forge_lab.training.parallel import local_part

logger = logging.getLogger(__name__)
SCORES_FILE, WEIGHTS_FILE = "reference_scores.safetensors", "reference_weights.safetensors"


class DPO(AnswerObjective):
    """The loss -log sigmoid(margin), summed over pairs. The loop divides by the pairs in a step.

    An answer's implicit reward is `beta` times the log of its probability over the reference's, and the margin is the
    chosen answer's less the rejected one's. The reference is the model as it is before the first step.
    """

    def __init__(self, model: nn.Module, settings: TuneSettings) -> None:
        super().__init__(model)
        self.beta = settings.beta

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, targets: Tensor, branches: Tensor, scores: Tensor
    ) -> dict[str, Tensor]:
        chosen, rejected = (self.beta * (self.answer_log_probs(input_ids, targets, branches) - scores)).T
        margins = chosen - rejected
        terms = {"loss": self.pair_losses(margins), "accuracy": margins > 0, "margin": margins}
        terms |= {"chosen_reward": chosen, "rejected_reward": rejected}
        counts = (targets != IGNORE).any(1)  # a rank without a pair runs a row without targets
        return {name: (values * counts).sum(dtype=torch.float32) for name, values in terms.items()}

    def pair_losses(self, margins: Tensor) -> Tensor:
        """Return the loss of each margin. Override this for another loss, such as IPO's or a hinge."""
        return -F.logsigmoid(margins)

    def answer_log_probs(self, input_ids: Tensor, targets: Tensor, branches: Tensor, **_: Tensor) -> Tensor:
        """Return the log-probabilities of each pair's chosen and rejected answer, as [pairs, 2]."""
        log_probs = self.log_probs(input_ids, targets, branches)
        return torch.stack([(log_probs * (branches == side)).sum(1) for side in (1, 2)], dim=1)

    def feed(self, engine: Engine, data: TrainingData, val_count: int) -> Feed:
        return _Pairs(engine, data, val_count)


class _Pairs(Feed):
    """Supplies pairs with the reference's scores, which it computes before the first step and stores in the run.

    Only the pairs that the run will reach are scored. While others are left, the run also keeps the first values of
    the trained weights, so that a lengthened run can score them too.
    """

    @property
    def _objective(self) -> DPO:
        return cast(DPO, self.engine.objective)

    def digest(self) -> str:
        """Include `beta`, with which the loss of one and the same model changes."""
        return hashlib.sha256(f"{super().digest()} {self._objective.beta}".encode()).hexdigest()

    def check(self, resumed: bool) -> None:
        self._objective.choose_layout(self.engine, getattr(self.engine.settings, "context", 0) or 0)
        self._scores: dict[bytes, np.ndarray] = {}  # by the pair's content
        self.has_val_loss = bool(self.val_count)

    def prepare(self, run: Run, steps: range, stopping: Callable[[], bool]) -> None:
        size, resumed = self.engine.settings.examples_per_step, steps.start > 0
        if resumed:
            stored = _read(run.path / SCORES_FILE)
            self._scores = dict(
                zip(map(bytes, stored["pairs"].numpy()), stored["scores"].numpy(), strict=True)
            )
        epoch = math.ceil(len(self.data.train) / size)
        rest_of_epoch = -steps.start % epoch
        reached = [
            self._step(step) for step in steps[: rest_of_epoch + epoch]
        ]  # later steps repeat these pairs
        if due := [pairs for pairs in (self._held_out(), *reached) if self._lacks(pairs)]:
            logger.info("Scoring the pairs with the starting model, which is the reference.")
            hidden = True if self.engine.group.rank else None
            with self._first_weights(run) if resumed else nullcontext():
                for place, pairs in enumerate(tqdm(due, unit="batch", disable=hidden, leave=False)):
                    if self._lacks(pairs):
                        self._score(pairs)
                    if place and stopping():  # a stopped run still validates, and takes one step
                        break
        unfinished = any(self._lacks(self._step(step)) for step in reversed(range(epoch)))
        if unfinished and not resumed:
            self._write(run.path / WEIGHTS_FILE, self.engine.strategy.gather(self._trained()))
        if due:
            keys = np.frombuffer(b"".join(self._scores), np.uint8).reshape(len(self._scores), -1)
            scores = np.stack([*self._scores.values()])
            self._write(run.path / SCORES_FILE, {"pairs": torch.tensor(keys), "scores": torch.tensor(scores)})
        if not (unfinished or self.engine.group.rank):
            (run.path / WEIGHTS_FILE).unlink(missing_ok=True)

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        return (self._batch(self._with_scores(self._step(step))) for step in steps)

    def log_fields(self, parts: Mapping[str, float]) -> Mapping[str, float]:
        return parts

    def validate(self) -> dict[str, float]:
        totals: Counter[str] = Counter()
        if pairs := self._with_scores(self._held_out()):
            results = self._passes(pairs, lambda inputs: loss_parts(self._objective(**inputs)))
            for rank in self.engine.group.gather([{k: float(v) for k, v in x.items()} for x in results]):
                for sums in rank:
                    totals.update(sums)
        return {f"val_{name}": total / len(pairs) for name, total in totals.items()}

    def _step(self, step: int) -> list[Any]:
        size = self.engine.settings.examples_per_step
        pairs = (self.data.train[index] for index in range(step * size, (step + 1) * size))
        return [pair for pair in pairs if len(pair.input_ids)]

    def _held_out(self) -> list[Any]:
        return sorted(
            (self.data.val[i] for i in range(self.val_count)), key=lambda pair: -len(pair.input_ids)
        )

    def _lacks(self, pairs: list[Any]) -> bool:
        return any(content_of(pair) not in self._scores for pair in pairs)

    def _with_scores(self, pairs: list[Any]) -> list[Any]:
        return [pair._replace(scores=self._scores[content_of(pair)]) for pair in pairs]

    def _batch(self, pairs: list[Any]) -> Batch:
        batch = self.engine.rank_slice.batch(pairs, range(len(pairs)))
        return batch._replace(target_count=0 if batch.idling else len(batch.tensors["targets"]))

    def _passes(self, pairs: list[Any], function: Callable[[dict[str, Tensor]], Any]) -> list[Any]:
        """Call `function` on each of this rank's micro-batches, without gradients. They are those of a step."""
        engine, device = self.engine, self.engine.accelerator.device
        micro_batches = engine.rank_slice.split(
            self._batch(pairs), engine.settings.batch_size, len(pairs), device
        )
        check_validation(engine, micro_batches, True)
        with (
            engine.evaluating(),
            engine.fast_path.active(True, compiled=False),
            engine.accelerator.autocast(),
        ):
            return [function(inputs) for inputs in micro_batches]

    def _score(self, pairs: list[Any]) -> None:
        def score(inputs: dict[str, Tensor]) -> Tensor:
            found = self.engine.strategy.call(partial(self._objective.answer_log_probs, **inputs))
            return torch.cat([inputs["scores"], found], dim=1)[(inputs["targets"] != IGNORE).any(1)].cpu()

        # Each row carries its place in the list, since the ranks take turns.
        numbered = [pair._replace(scores=np.array([place], np.float32)) for place, pair in enumerate(pairs)]
        for row in torch.cat(self.engine.group.gather(torch.cat(self._passes(numbered, score)))).numpy():
            self._scores.setdefault(content_of(pairs[int(row[0])]), row[1:])

    def _trained(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self._objective.named_parameters() if weight.requires_grad}

    @contextmanager
    def _first_weights(self, run: Run) -> Iterator[None]:
        """Give the model the weights that it began with, inside this block."""
        first, weights = _read(run.path / WEIGHTS_FILE), self._trained()
        current = [local_part(weight.detach()).to("cpu", copy=True) for weight in weights.values()]
        try:
            with torch.no_grad(), self.engine.strategy.loading():
                for name, weight in weights.items():
                    weight.copy_(first.pop(name))
            yield
        finally:
            for weight, values in zip(weights.values(), current, strict=True):
                local_part(weight.detach()).copy_(values)

    def _write(self, path: Path, tensors: dict[str, Tensor]) -> None:
        if self.engine.group.rank:
            return
        try:
            save_file(tensors, aside := path.with_name(path.name + PARTIAL))
            fsync(aside)
            aside.replace(path)
        except (OSError, SafetensorError) as error:
            raise ForgeError(f"Cannot save {path} ({first_line(error)}). Make room on the disk.") from None


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise ForgeError(
            f"Cannot read {path} ({first_line(error)}), which resuming needs. Restore it, or start a new run."
        ) from None
