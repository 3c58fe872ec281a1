"""The training loop that every recipe uses. It depends on no particular model or data set."""

from forge_lab.training.objectives import CrossEntropy, Distillation
from forge_lab.training.trainer import FitResult, fit
from forge_lab.training.validation import validation_loss

__all__ = ["CrossEntropy", "Distillation", "FitResult", "fit", "validation_loss"]
