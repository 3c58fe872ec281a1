"""The validation loss: which examples it is measured on, and what is logged of it."""

import hashlib
import math

import numpy as np
import torch
from torch import nn

from forge_lab.data.examples import IGNORE, Examples, TrainingData
from forge_lab.errors import ForgeError
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.checks import check_validation
from forge_lab.training.loop import Batch, Engine
from forge_lab.training.objectives import CrossEntropy


def validation_loss(model: nn.Module, data: TrainingData, settings: TrainSettings) -> float:
    """Return the cross-entropy in nats per target, on the examples that `fit` would validate on.

    Args:
        model: Any model that `fit` takes. It is moved to the settings' device.
        data: Its `val` examples are used.
        settings: The device, the precision, `batch_size` and `val_examples`.
    """
    engine = Engine(CrossEntropy(model), settings, Accelerator.choose(settings.replace(compile=False)))
    examples = ValidationSet(engine, data.val, settings.val_examples)
    examples.require_targets()
    return examples.loss()


def validation_digest(examples: Examples, count: int) -> str:
    """Hash the first `count` examples. Two runs' validation losses can be compared only if this is equal."""
    digest = hashlib.sha256()
    for index in range(count):
        for part in examples[index]:
            digest.update(b"|" if part is None else b"|" + np.asarray(part, np.float64).tobytes())
    return digest.hexdigest()


def summed_loss(engine: Engine, batch: Batch, count: int = 0) -> float:
    """Return the summed cross-entropy. With several ranks, `batch` is this rank's slice of `count` examples."""
    device = engine.accelerator.device
    total = torch.zeros((), device=device, dtype=torch.float64)
    micro_batches = engine.rank_slice.split(batch, engine.settings.batch_size, count, device)
    check_validation(engine, micro_batches, bool(batch.lengths))
    with engine.evaluating(), engine.fast_path.active(bool(batch.lengths), compiled=False):
        for micro_batch in micro_batches:
            with engine.accelerator.autocast():
                total += engine.strategy.cross_entropy(**micro_batch)
    return engine.group.sum(total.item())[0]


class ValidationSet:
    """A validation set: the first `count` examples, of which this rank keeps its share as one batch."""

    def __init__(self, engine: Engine, examples: Examples, count: int) -> None:
        self._engine, self.count = engine, min(count, len(examples))
        self._batch = engine.rank_slice.batch(examples, range(self.count)) if self.count else None
        [self.targets] = engine.group.sum(self._batch.target_count if self._batch else 0)

    def require_targets(self) -> None:
        if not self.targets:
            raise ForgeError(
                f"The {self.count:,} validation examples have no target: every label in them is masked. "
                "Raise val_examples or the context, or hold out more of the data."
            )

    def loss(self) -> float:
        """Return the cross-entropy in nats per target, or NaN if there is no target."""
        if not (self._batch and self.targets):
            return math.nan
        return summed_loss(self._engine, self._batch, self.count) / self.targets

    def target_ids(self) -> list[int]:
        """Return the targets that this rank holds."""
        if not self._batch:
            return []
        targets = self._batch.tensors["targets"]
        return targets[targets != IGNORE].tolist()


class Validation:
    """A run's validation sets: the data's own, and one for each source of a mix."""

    def __init__(self, engine: Engine, data: TrainingData, count: int) -> None:
        self.main = ValidationSet(engine, data.val, count)
        self._sources = {
            name: ValidationSet(engine, examples, count) for name, examples in data.val_sources.items()
        }
        own_bytes = data.tokenizer.count_bytes(self.main.target_ids()) if data.tokenizer else 0
        [self._bytes] = engine.group.sum(own_bytes)

    def measure(self) -> dict[str, float | None]:
        """Return `val_loss`, `val_bpb` (bits per byte), and `val_loss_NAME` for each source of a mix.

        With no example held out there is nothing to measure.
        """
        if not self.main.count:
            return {}
        loss = self.main.loss()
        return {
            "val_loss": loss,
            "val_bpb": loss * self.main.targets / math.log(2) / self._bytes if self._bytes else None,
            **{f"val_loss_{name}": source.loss() for name, source in self._sources.items()},
        }
