"""Former home of these names."""

from forge_lab.models.causal import quietly
from forge_lab.models.files import ModelFiles as Base

__all__ = ["Base", "quietly"]
