"""The transformer, its shapes, and its files."""

from forge_lab.models.config import ModelConfig, depth_config, named_config
from forge_lab.models.families import RopeScaling
from forge_lab.models.interface import LanguageModel, as_model
from forge_lab.models.transformer import KVCache, Transformer

__all__ = [
    "KVCache",
    "LanguageModel",
    "ModelConfig",
    "RopeScaling",
    "Transformer",
    "as_model",
    "depth_config",
    "named_config",
]
