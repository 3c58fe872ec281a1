"""A model's validation loss, outside a run."""

from forge_lab.data.examples import TrainingData
from forge_lab.settings import TrainSettings
from forge_lab.training.accelerator import Accelerator
from forge_lab.training.batches import make_batch
from forge_lab.training.engine import Engine
from forge_lab.training.objectives import CrossEntropy, LanguageModel


def validation_loss(model: LanguageModel, data: TrainingData, settings: TrainSettings) -> float:
    """In nats a target, on the examples that `fit` would validate on. The model moves to the settings' device."""
    batch = make_batch(data.val, range(min(settings.val_steps * settings.batch_size, len(data.val))))
    engine = Engine(CrossEntropy(model), settings, Accelerator.choose(settings.replace(compile=False)))
    return engine.evaluate(batch) / max(batch.target_count, 1)
