"""The transformer, its shapes and its files, and the interface that it shares with every other model."""

from forge_lab.models.block_attention import training_mask
from forge_lab.models.config import ModelConfig, depth_config, named_config
from forge_lab.models.families import RopeScaling
from forge_lab.models.interface import LanguageModel
from forge_lab.models.own_model import as_model
from forge_lab.models.ternary import TernaryLinear, ternarize, warm_up
from forge_lab.models.transformer import KVCache, Transformer

__all__ = [
    "KVCache",
    "LanguageModel",
    "ModelConfig",
    "RopeScaling",
    "TernaryLinear",
    "Transformer",
    "as_model",
    "depth_config",
    "named_config",
    "ternarize",
    "training_mask",
    "warm_up",
]
