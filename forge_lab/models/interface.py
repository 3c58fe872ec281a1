"""What every model has, and the wrapper that gives it to a module from elsewhere."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forge_lab.errors import ForgeError
from forge_lab.kernels.transformers_calls import without_hub_kernels
from forge_lab.models import custom_code, custom_modules
from forge_lab.models.config import CONFIG_FILE, PLAIN_TYPE, ModelConfig, stored_config
from forge_lab.models.custom_modules import BUILT_FROM
from forge_lab.models.logits import logits_of, loss_of
from forge_lab.models.weights import copy_tensors, first_names, named_tensors, save_tensors, stored_tensors
from forge_lab.storage import read_json

Builder = Callable[..., nn.Module]  # takes the standard model or nothing, and returns the user's model
# Saving or loading a transformers model changes these keys of its config, and not what it computes.
_INCIDENTAL = ("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache")


class LanguageModel(nn.Module):
    """The interface of `Transformer`, and of whatever `as_model` wraps.

    `model(input_ids)` maps ids [batch, tokens] to logits [batch, tokens, vocabulary].
    `model(input_ids, targets, weights)` returns their summed cross-entropy: see `logits.cross_entropy`.
    """

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        raise NotImplementedError

    @property
    def context(self) -> int:
        """The most tokens in a row, or `sys.maxsize` if the model names no limit."""
        raise NotImplementedError

    @property
    def end_ids(self) -> list[int]:
        """The tokens that end a text."""
        raise NotImplementedError

    @property
    def is_diffusion(self) -> bool:
        """Whether the model fills masks. If not, it predicts the next token."""
        return False

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def is_plain_module(self) -> bool:
        """Whether it has no checkpoint format, so that its `state_dict` is stored."""
        return False

    @property
    def skips_weights(self) -> bool:
        """Whether a pass may leave trained weights unused, which DDP must be told."""
        return False

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the weights, and whatever describes the model."""
        raise NotImplementedError

    def load_weights(self, folder: str | Path) -> None:
        """Copy in the weights of a checkpoint. Raise a ForgeError if it holds a different model."""
        raise NotImplementedError

    def stored_weights(self) -> dict[str, Tensor]:
        """Return the parameters and persistent buffers under their stored names. A tied one appears once."""
        raise NotImplementedError

    def set_grad_checkpoint(self, enabled: bool) -> None:
        """Turn on or off the recomputation of activations in the backward pass."""
        raise NotImplementedError

    def flops_per_token(self, context: int) -> int:
        """Return the FLOPs of a forward and a backward pass per token, in rows of `context` tokens; 0 if unknown."""
        raise NotImplementedError

    def activations_per_token(self) -> int:
        """Return a lower bound on the activations that an eager training pass stores per token; 0 if unknown."""
        raise NotImplementedError


class WrappedModel(LanguageModel):
    """A module from ids to logits, as `network`. Its own attributes and methods are used where it has them."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.training = network, network.training

    def forward(
        self, input_ids: Tensor, targets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if targets is None:
            return logits_of(self.network, input_ids)
        return loss_of(self.network, input_ids, targets, weights)

    @functools.cached_property
    def vocab_size(self) -> int:
        if isinstance(size := getattr(self.network, "vocab_size", None), int):
            return size
        with torch.no_grad():
            return self(torch.zeros(1, 2, dtype=torch.long, device=self.device)).shape[2]

    @functools.cached_property
    def context(self) -> int:
        config = config_of(self.network)
        limits = (
            config.get("max_position_embeddings"),
            config.get("n_positions"),
            getattr(self.network, "context", 0),
        )
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), sys.maxsize)

    @functools.cached_property
    def end_ids(self) -> list[int]:
        return list(getattr(self.network, "end_ids", ()))

    @property
    def is_plain_module(self) -> bool:
        return not (saves_itself(self.network) or custom_code.is_transformers_model(self.network))

    def save_pretrained(self, folder: str | Path, *, with_weights: bool = True) -> None:
        """Write the network in its own format, as a Hugging Face folder, or else as its `state_dict`.

        Without `with_weights`, the caller writes that `state_dict`.
        """
        network, folder = self.network, Path(folder)
        if saves_itself(network):
            network.save_pretrained(folder)
            return
        folder.mkdir(parents=True, exist_ok=True)
        if not self.is_plain_module:
            self._save_network(folder)
        elif with_weights:
            save_tensors(self.stored_weights(), folder)
        config = self._plain_config() if self.is_plain_module else read_json(folder / CONFIG_FILE)
        if modules := self._custom_modules():  # so that nothing loads it as the standard architecture
            config[custom_modules.KEY] = modules
        if built_from := getattr(network, BUILT_FROM, None):
            config[BUILT_FROM] = built_from
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))

    def _save_network(self, folder: Path) -> None:
        tensors = {name: tensor.detach() for name, tensor in first_names(named_tensors(self.network)).items()}
        self.network.save_pretrained(folder, state_dict=tensors)

    def _plain_config(self) -> dict[str, Any]:
        """Describe a plain module by its first embedding, or else its largest matrix. One rank cannot run it."""
        tables = [layer.weight.shape for layer in self.modules() if isinstance(layer, nn.Embedding)]
        shape = tables[0] if tables else max(self.parameters(), key=torch.numel).shape
        limit = {} if self.context == sys.maxsize else {"max_position_embeddings": self.context}
        return {"model_type": PLAIN_TYPE, "vocab_size": shape[0], "hidden_size": shape[-1], **limit}

    def _custom_modules(self) -> dict[str, str] | list[str]:
        """Name the user's changes to a transformers model, or describe every part of a plain module."""
        return (custom_modules.describe_modules if self.is_plain_module else custom_code.own_changes)(
            self.network
        )

    def load_weights(self, folder: str | Path) -> None:
        network, folder = self.network, Path(folder)
        if saves_itself(network):
            network.load_weights(folder)
            return
        if recorded := stored_config(folder / CONFIG_FILE).get(custom_modules.KEY):
            custom_modules.check_same_modules(recorded, self._custom_modules(), folder)
        stored = stored_tensors(folder)
        if (
            not self.is_plain_module
            and {name for name, _ in stored_tensors(folder)} != self.stored_weights().keys()
        ):
            # transformers renames and splits some weights as it saves them, and only its loader undoes that.
            with without_hub_kernels():
                loaded, report = type(network).from_pretrained(
                    folder, dtype=torch.float32, output_loading_info=True
                )
            if report["missing_keys"] or report["unexpected_keys"]:
                raise ForgeError(f"{folder} holds other layers than this model. Use those, or a new run_dir.")
            stored = iter(loaded.state_dict().items())
        copy_tensors(network.state_dict(keep_vars=True), stored, folder)

    def stored_weights(self) -> dict[str, Tensor]:
        return first_names(self.network.state_dict(keep_vars=True))

    def set_grad_checkpoint(self, enabled: bool) -> None:
        if hasattr(self.network, "set_grad_checkpoint"):
            self.network.set_grad_checkpoint(enabled)
        elif enabled:
            raise ForgeError(
                f"{type(self.network).__name__} cannot recompute its activations. Leave grad_checkpoint off, "
                "or give it a method set_grad_checkpoint(enabled)."
            )

    def flops_per_token(self, context: int) -> int:
        return getattr(self.network, "flops_per_token", lambda _: 0)(context)

    def activations_per_token(self) -> int:
        return getattr(self.network, "activations_per_token", lambda: 0)()


def apply_builder(build: Builder, standard: Callable[[], nn.Module], seed: int | None = None) -> nn.Module:
    """Return the module that a user's function builds. If it needs an argument, it gets `standard()`.

    `seed`, by default torch's current one, decides what it draws. The module's checkpoints record it and the standard
    config, so that `load_built` can call `build` in the same way.
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise ForgeError(f"build must be a function that returns the model, and is a {type(build).__name__}.")
    parameters = inspect.signature(build).parameters.values()
    needed = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if len(needed) > 1 or any(p.kind is p.KEYWORD_ONLY for p in needed):
        raise ForgeError(
            "build must take the standard model as its one argument, or no argument. "
            "Bind the others with functools.partial."
        )
    seed = torch.initial_seed() if seed is None else seed
    with torch.random.fork_rng(devices=[]):
        given = [standard()] if needed else []
        fields = _fields_of(given[0]) if given else {}
        torch.default_generator.manual_seed(seed)
        module = build(*given)
    if not isinstance(module, nn.Module):
        raise ForgeError(f"build returned {type(module).__name__}. End it with `return model`.")
    if hasattr(module, BUILT_FROM):  # it was in memory, and an earlier call made it
        return module
    # A Transformer stores its own config, which training may still change. Record only what that will not hold.
    kept = _fields_of(module) if isinstance(module, LanguageModel) else {}
    lost = {name: value for name, value in fields.items() if name not in kept or kept[name] != value}
    setattr(module, BUILT_FROM, {"seed": seed, "config": lost})
    return module


def _fields_of(module: nn.Module) -> dict[str, Any]:
    config = getattr(module, "config", None)
    return asdict(config) if isinstance(config, ModelConfig) else {}


def saves_itself(module: nn.Module) -> bool:
    """Return whether a module has a checkpoint format of its own, as every `LanguageModel` does."""
    return hasattr(module, "save_pretrained") and hasattr(module, "load_weights")


def config_of(module: nn.Module) -> dict[str, Any]:
    """Return the fields of the module's config, if that is a dataclass or one of transformers'."""
    config = getattr(getattr(module, "network", module), "config", None)
    if config is not None and hasattr(config, "to_diff_dict"):
        return {key: value for key, value in config.to_dict().items() if key not in _INCIDENTAL}
    return asdict(config) if is_dataclass(config) and not isinstance(config, type) else {}
