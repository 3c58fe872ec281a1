"""The one training loop. It knows no particular model or data set."""

from forge_lab.training.loop import FitResult, fit
from forge_lab.training.objectives import CrossEntropy

__all__ = ["CrossEntropy", "FitResult", "fit"]
