"""Former home of this name."""

from forge_lab.recipes.loading import base_of

__all__ = ["base_of"]
