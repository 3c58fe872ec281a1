"""Release 0.1's import path of `AnswerLoss`."""

from forge_lab.recipes.tune import AnswerLoss

__all__ = ["AnswerLoss"]
