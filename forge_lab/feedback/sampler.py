"""The model that samples during training: our `Transformer` around the weights that are being trained."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from forge_lab.decoding.graphs import is_observed
from forge_lab.errors import ForgeError
from forge_lab.models import LanguageModel, ModelConfig, Transformer
from forge_lab.models.lora import LoraModel
from forge_lab.models.projections import AdaptedLinear
from forge_lab.training.loop import Engine
from forge_lab.training.parallel import Sharded, full_tensor


def sampler_of(engine: Engine) -> LanguageModel:
    """Return a model that decodes quickly with the engine's current weights, or else the engine's own.

    It shares the weights, but for those that are sharded or are rounded to bf16. So make a new one for each step.
    """
    objective: Any = engine.objective
    model: Any = engine.model
    sharded = isinstance(engine.strategy, Sharded)  # FSDP's hooks would pass for a user's
    if (config := objective.unsharded_config if sharded else sampler_config(model)) is None:
        if sharded:
            raise ForgeError("With fsdp, a reward needs a Llama, Mistral or Qwen. Set parallel to ddp.")
        return model
    modules = dict((model.unwrapped if isinstance(model, LoraModel) else model).named_modules())
    in_bf16 = engine.accelerator.dtype == torch.bfloat16
    dtype = torch.bfloat16 if in_bf16 else modules["model.norm"].weight.dtype

    def values(weight: Tensor) -> Tensor:
        return full_tensor(weight.detach()).to(dtype, copy=sharded)  # FSDP frees what it gathered

    def weight_of(name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        return values(getattr(modules[path], leaf))  # PEFT's wrappers pass on their layer's weight and bias

    with engine.evaluating():
        sampler = Transformer.from_weights(config, weight_of)
        for name, layer in modules.items():
            if hasattr(layer, "lora_B"):
                down, up = (values(half["default"].weight) for half in (layer.lora_A, layer.lora_B))
                parent, _, leaf = name.rpartition(".")
                adapted = AdaptedLinear(sampler.get_submodule(name), down, up * layer.scaling["default"])
                setattr(sampler.get_submodule(parent), leaf, adapted)
    return sampler


def sampler_config(model: LanguageModel) -> ModelConfig | None:
    """Return the config with which our `Transformer` computes what `model` does, if there is one."""
    if type(model) is Transformer:
        return None if model.custom_modules() or is_observed(model) else model.config
    if isinstance(model, LoraModel) and not (model.use_4bit or is_observed(model)):
        with suppress(ForgeError):
            config = ModelConfig.from_pretrained(model.base.folder)
            return replace(config, max_position_embeddings=model.context)
    return None
