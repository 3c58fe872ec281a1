"""Former home of this name."""

from forge_lab.recipes.generate import Answerer

__all__ = ["Answerer"]
