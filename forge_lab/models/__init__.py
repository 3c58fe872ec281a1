"""The transformer, its shapes, and its files."""

from forge_lab.models.config import ModelConfig, named_config
from forge_lab.models.transformer import KVCache, Transformer

__all__ = ["KVCache", "ModelConfig", "Transformer", "named_config"]
