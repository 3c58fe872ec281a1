"""Generate tokens from a model, autoregressively or by masked diffusion."""

from forge_lab.decoding.continuations import Generation, PrefixCache
from forge_lab.decoding.diffusion import Denoising
from forge_lab.decoding.generation import denoise, generate, generate_batch, stream
from forge_lab.decoding.graphs import release_graphs

__all__ = [
    "Denoising",
    "Generation",
    "PrefixCache",
    "denoise",
    "generate",
    "generate_batch",
    "release_graphs",
    "stream",
]
