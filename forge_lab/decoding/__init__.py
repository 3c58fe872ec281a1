"""Drawing new tokens from a model."""

from forge_lab.decoding.autoregressive import Generation, generate
from forge_lab.decoding.diffusion import Denoising, denoise

__all__ = ["Denoising", "Generation", "denoise", "generate"]
