"""The validation loss: which examples it is measured on, and what is logged of it."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from forge_lab.data.examples import IGNORE, Examples, TrainingData
from forge_lab.errors import ForgeError
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.any_model import LanguageModel
from forge_lab.training.engine import Engine
from forge_lab.training.objectives import CrossEntropy

_TRAINING_FIELDS = ("loss", "lr", "grad_norm", "tok_per_sec", "tokens", "elapsed_s")


def validation_loss(model: LanguageModel | nn.Module, data: TrainingData, settings: TrainSettings) -> float:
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
        return self._engine.evaluate(self._batch, self.count) / self.targets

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


def as_metrics(returned: Any, row: Mapping[str, Any]) -> dict[str, float]:
    """Convert the result of `on_validation` to floats. Refuse a name that `row` or a training row already has."""
    try:
        metrics = {str(name): float(value) for name, value in ({} if returned is None else returned).items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise ForgeError("on_validation must return a dict from names to single numbers.") from None
    if clashes := sorted({*row, *_TRAINING_FIELDS} & metrics.keys()):
        raise ForgeError(f"on_validation returned {clashes[0]}, which the log already has. Rename it.")
    return metrics
