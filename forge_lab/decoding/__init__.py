"""Drawing new tokens from a model."""

from forge_lab.decoding.autoregressive import Generation, generate

__all__ = ["Generation", "generate"]
