"""Each job's settings, declared once. Nothing here imports torch, so the command line starts quickly."""

from forge_lab.settings.base import Settings
from forge_lab.settings.notebook import NotebookSettings

__all__ = ["NotebookSettings", "Settings"]
