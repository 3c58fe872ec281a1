"""The one training loop. It knows no particular model or data set."""

from forge_lab.training.evaluation import validation_loss
from forge_lab.training.loop import FitResult, fit
from forge_lab.training.objectives import CrossEntropy, Distillation

__all__ = ["CrossEntropy", "Distillation", "FitResult", "fit", "validation_loss"]
