"""Former home of this name."""

from forge_lab.recipes.merge import merge

__all__ = ["merge"]
