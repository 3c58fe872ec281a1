"""Former home of this name."""

from forge_lab.recipes.tune import AnswerLoss

__all__ = ["AnswerLoss"]
